//! The format of a catalog on disk, in the catalog's Raft log, and in peer messages.
//!
//! ```text
//! MARKER  postcard(cluster_version, cluster_id, version, the remaining fields)
//! ```
//!
//! Invariant: the marker and the first three fields never change. So a node can order, replicate
//! and reject a catalog whose remaining fields it cannot decode.

use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;

use braid_protocol::ClusterVersion;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Catalog, ClusterId};
use crate::encoding::{decode_value, encode_value};
use crate::error::{FatalError, check_cluster_version};
use crate::legacy;

/// An invalid varint. A catalog without this prefix starts with a valid one, its cluster ID.
const MARKER: [u8; 10] = [0xff; 10];

/// The leading fields of [`Catalog`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub(crate) struct CatalogHeader {
    pub cluster_version: ClusterVersion,
    pub cluster_id: ClusterId,
    pub version: u64,
}

/// A catalog of any cluster version, of which only the header has been decoded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Bytes", into = "Bytes")]
pub(crate) struct EncodedCatalog {
    pub header: CatalogHeader,
    bytes: Bytes,
}

impl Catalog {
    pub fn encode(&self) -> EncodedCatalog {
        let Self { cluster_version, cluster_id, version, .. } = *self;
        let header = CatalogHeader { cluster_version, cluster_id, version };
        EncodedCatalog { header, bytes: prepend_marker(&encode_value(self)) }
    }
}

impl EncodedCatalog {
    /// Fails, without reading past the header, if the cluster version is not in `supported`.
    pub fn decode(
        &self,
        supported: &RangeInclusive<ClusterVersion>,
    ) -> Result<Arc<Catalog>, FatalError> {
        check_cluster_version(self.header.cluster_version, supported)?;
        decode_value(&self.bytes[MARKER.len()..]).map_err(|_| FatalError::UndecodableCatalog)
    }
}

impl TryFrom<Bytes> for EncodedCatalog {
    type Error = io::Error;

    fn try_from(mut bytes: Bytes) -> io::Result<Self> {
        if !bytes.starts_with(&MARKER) {
            bytes = prepend_marker(&legacy::upgrade_catalog(&bytes));
        }
        Ok(Self { header: decode_value(&bytes[MARKER.len()..])?, bytes })
    }
}

impl From<EncodedCatalog> for Bytes {
    fn from(catalog: EncodedCatalog) -> Self {
        catalog.bytes
    }
}

fn prepend_marker(fields: &[u8]) -> Bytes {
    [&MARKER[..], fields].concat().into()
}
