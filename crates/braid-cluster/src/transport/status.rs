//! The status that nodes broadcast to each other on the control channel.

use std::collections::BTreeMap;

use braid_protocol::ClusterVersion;
use braid_storage::RaftGroupId;
use serde::{Deserialize, Serialize};

use crate::catalog::ClusterId;
use crate::identity::history::Progress;

/// The disk latency that a node broadcasts to its peers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct DiskLatency {
    /// The duration of the longest recent sync, rounded down to ticks.
    pub max_ticks: u32,
    /// The current sync has taken at least one election timeout.
    pub is_stalled: bool,
    /// The disk is much slower than the peers' disks, so the node should not lead.
    pub is_slow: bool,
}

/// The status that a node periodically broadcasts to its peers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PeerStatus {
    /// The cluster ID and the version of the catalog that the node has stored.
    pub catalog_version: Option<(ClusterId, u64)>,
    /// The incarnation of each replica that the node runs.
    pub replicas: BTreeMap<RaftGroupId, u64>,
    /// The groups that the node leads and can serve, each with its term.
    pub leader_terms: BTreeMap<RaftGroupId, u64>,
    /// The node is neither stopping nor damaged, and its clock agrees with the majority's.
    pub can_lead: bool,
    pub is_disk_full: bool,
    /// The node's scrubber has detected damage, and the node is awaiting repair.
    pub is_damaged: bool,
    /// Every replica on the node is a voter.
    pub is_voter: bool,
    pub disk_latency: DiskLatency,
    /// A group that the node leads and whose move has completed, with the catalog version checked.
    pub completed_move: Option<(RaftGroupId, u64)>,
    /// The lowest maximum cluster version among the edges that are connected to the node.
    pub edge_max_version: Option<ClusterVersion>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StatusBroadcast {
    pub status: PeerStatus,
    pub wall_ms: u64,
    pub progress: Option<Progress>,
}
