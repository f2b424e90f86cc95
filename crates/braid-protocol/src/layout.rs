//! A stream's partition layout and retention limits.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// The maximum partition count of a stream.
pub const MAX_PARTITIONS: u16 = 1024;

/// A stream's partition settings. They affect only new batches, and never entry order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// An explicit partition count, or `None` for one partition per storage node.
    pub partitions: Option<u16>,
    /// The field whose value determines an entry's partition.
    pub partition_by: Option<Bytes>,
}

impl Layout {
    /// The maximum length of a `PARTITION-BY` field name, which every order record contains.
    pub const MAX_FIELD_BYTES: usize = 256;
}

/// The initial `MAX-AGE` and `MAX-BYTES` of a new stream. Both are nonzero if set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub max_age_ms: Option<u64>,
    pub max_bytes: Option<u64>,
}
