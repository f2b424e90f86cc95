//! The requests that nodes send to each other, and the log entries that they carry.
//!
//! Every type here is positional postcard. Variants are only appended, and a node sends a new one
//! only once the cluster version permits it.

pub(crate) mod append;
pub(crate) mod entry;
pub(crate) mod raft_types;

use std::sync::Arc;

use braid_protocol::{LogIndex, Query};
use braid_storage::RaftGroupId;
use openraft::raft::{TransferLeaderRequest, VoteRequest};
use serde::{Deserialize, Serialize};

use crate::FetchRange;
use crate::catalog::change::CatalogChange;
use crate::catalog::encoded::EncodedCatalog;
use crate::identity::RaftId;
use append::AppendHeader;
use raft_types::{TypeConfig, Vote};

/// The vote of the requesting node's replica, sampled after the read began. With the leader it
/// forms a majority of three, which avoids a heartbeat round trip.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct FollowerVote {
    pub id: RaftId,
    pub vote: Vote,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum MaintenanceOperation {
    /// Returns the digest that the replica computed when it applied the entry at this index.
    ReadDigest(LogIndex),
    /// Deletes the replica, and starts an empty one under a new Raft ID.
    Replace,
    /// Returns the replica's state for a recovery plan.
    Report,
    /// Makes the replica its group's only voter. For the catalog's group, also stores the catalog.
    Rebuild(Option<EncodedCatalog>),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum PeerRequest {
    /// Returns the node's catalog, if it has one.
    Catalog,
    /// A call to the node's replica of the group, regardless of its Raft ID.
    Group(RaftGroupId, ReplicaCall),
    /// A call to the replica with this Raft ID only, never to its successor on the same node.
    Replica(RaftGroupId, RaftId, ReplicaCall),
    /// A call to the node's [`crate::Relay`]. The request and response payloads are message parts.
    Relay,
    /// Proposes a catalog change. Sent to the catalog leader.
    ChangeCatalog(CatalogChange),
    /// Returns the committed catalog version. Sent to the catalog leader.
    CatalogVersion,
    Maintenance(RaftGroupId, RaftId, MaintenanceOperation),
    /// Returns the advertised address of each peer that the node is connected to.
    Addresses,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ReplicaCall {
    Append(AppendHeader),
    Vote(VoteRequest<TypeConfig>),
    PreVote(VoteRequest<TypeConfig>),
    TransferLeader(TransferLeaderRequest<TypeConfig>),
    /// The action and the batches follow as message parts.
    Propose,
    Query(Arc<Query>, Option<FollowerVote>),
    Changes(LogIndex),
    Fetch(Vec<FetchRange>),
    ReplicationLag,
}
