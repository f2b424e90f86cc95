//! Replica identity: Raft IDs, and the stored history that detects a rolled-back data directory.

pub(crate) mod history;

use std::fmt;

use braid_protocol::NodeId;
use serde::{Deserialize, Serialize};

/// Identifies one replica lifetime. A replica that loses its log and vote must use a new ID.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub(crate) struct RaftId {
    pub node: NodeId,
    /// The disk ID for one of a group's initial members, and otherwise a random value.
    pub incarnation: u64,
}

impl fmt::Display for RaftId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{:x}", self.node, self.incarnation)
    }
}
