//! Converts the formats of Braid 0.1.0 to the current ones. No other module here reads them.

use braid_protocol::ClusterVersion;

use crate::encoding::encode_value;

/// Prepends the `cluster_version` field, which a 0.1.0 catalog lacks. Its cluster continues at the
/// first version that has rolling upgrades.
pub(crate) fn upgrade_catalog(catalog: &[u8]) -> Vec<u8> {
    [&encode_value(&ClusterVersion::V4)[..], catalog].concat()
}
