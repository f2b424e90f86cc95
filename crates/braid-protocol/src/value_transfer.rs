//! The types for transferring a key's value to another home shard, one page at a time.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{BatchName, EntryPlacement};

/// Identifies a row of a value, independently of the shard that stores it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RowName {
    /// The consumer group that the row belongs to, if any.
    pub group: Option<Bytes>,
    pub name: Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TransferRow<B = BatchName> {
    pub name: RowName,
    pub value: Bytes,
    /// For a stream index row, the location of its entries. The destination needs new batches.
    pub placement: Option<EntryPlacement<B>>,
}

/// One page of an exported value. Consumes the entries of each row that has a `placement`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TransferPage {
    pub rows: Vec<TransferRow>,
    /// The first row of the next page, or `None` on the last page.
    pub next: Option<RowName>,
    pub value_header: ValueHeader,
}

/// The contents of the key's directory row.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ValueHeader {
    pub value: Bytes,
    /// The key's remaining TTL, and the Unix expiry time that is reported to clients.
    pub expiry_ms: Option<(i64, i64)>,
}
