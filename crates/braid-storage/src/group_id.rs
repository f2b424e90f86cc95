//! The identifiers of a Raft group.

use std::fmt;

use braid_protocol::ShardId;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum RaftGroupId {
    Catalog,
    Shard(ShardId),
}

impl fmt::Display for RaftGroupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Catalog => f.write_str("the catalog"),
            Self::Shard(shard) => write!(f, "shard {shard}"),
        }
    }
}

/// Identifies a Raft group in log records. A removed and recreated group gets a new serial.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct GroupSerial(pub u32);
