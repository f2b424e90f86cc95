//! Startup errors and fatal runtime errors. Each message includes the remedy.

use std::ops::RangeInclusive;
use std::time::Duration;

use braid_protocol::{ClusterVersion, NodeId};
use braid_storage::{Damage, RaftGroupId, Storage};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("the peer list does not contain this node's ID, {0}: add it, or correct the node ID")]
    NotInPeers(NodeId),
    #[error("the peer list contains node ID 0, which is reserved: node IDs start at 1")]
    ReservedNodeId,
    #[error("an edge needs a peer list: specify the address of at least one storage node")]
    EdgeWithoutPeers,
    #[error(
        "node {node} has the invalid address {address:?} in the peer list: write it as host:port"
    )]
    InvalidAddress { node: NodeId, address: String },
    #[error("nodes {first} and {second} both have the address {address}: addresses must be unique")]
    DuplicateAddress { first: NodeId, second: NodeId, address: String },
    #[error("the cluster secret is empty: use the same long random secret on every node")]
    EmptySecret,
    #[error("the election timeout of {0:?} is outside the range of 100 ms to 60 s")]
    ElectionTimeout(Duration),
    #[error(
        "the data directory belongs to a cluster of nodes {}, but the peer list has {}: \
         correct the peer list, or choose another data directory",
        format_node_ids(.stored), format_node_ids(.listed)
    )]
    MemberListMismatch { stored: Vec<NodeId>, listed: Vec<NodeId> },
    #[error("node {node} at {address} {mismatch}")]
    Peer { node: NodeId, address: String, mismatch: PeerMismatch },
    #[error(
        "{0}. No majority of peers holds a copy to repair it from, so it was left unchanged: \
         restore the data from a backup or, if the cluster has grown to three nodes, add --join"
    )]
    Damaged(Damage),
    #[error("the node at {address} {mismatch}")]
    Contact { address: String, mismatch: PeerMismatch },
    #[error("this node cannot join the cluster: {0}")]
    Join(CatalogChangeError),
    #[error("{0:?} is not a valid peer address: write it as host:port")]
    JoinAddress(String),
    #[error("the zone {0:?} must be 1 to 64 letters, digits, dots, dashes or underscores")]
    Zone(String),
    #[error("the range of supported cluster versions, {} to {}, is empty", .0.start(), .0.end())]
    EmptyVersionRange(RangeInclusive<ClusterVersion>),
    #[error(transparent)]
    Storage(#[from] braid_storage::Error),
    #[error(transparent)]
    Fatal(#[from] FatalError),
}

/// Why the process that responded at a peer's address is not accepted as that peer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PeerMismatch {
    #[error(
        "uses peer protocol {}, but this node uses {}: run releases of Braid that have a version \
         in common",
        format_version_range(.remote), format_version_range(.local)
    )]
    Protocol { remote: RangeInclusive<ClusterVersion>, local: RangeInclusive<ClusterVersion> },
    #[error(
        "is at cluster version {version}, but this node supports at most version {max_version}: \
         upgrade Braid on this node"
    )]
    LocalNodeTooOld { version: ClusterVersion, max_version: ClusterVersion },
    #[error(
        "supports at most version {max_version}, but the cluster version is {version}: upgrade \
         Braid on that node"
    )]
    RemoteNodeTooOld { version: ClusterVersion, max_version: ClusterVersion },
    #[error("does not share this node's cluster secret: use the same secret on every node")]
    Secret,
    #[error("identifies itself as node {0}: correct the peer list")]
    Node(NodeId),
    #[error("belongs to another cluster: correct the peer list or the data directory")]
    Cluster,
    #[error(
        "lists nodes {}, but this node lists {}: use the same peer list on every node",
        format_node_ids(.remote), format_node_ids(.local)
    )]
    Members { remote: Vec<NodeId>, local: Vec<NodeId> },
    #[error("reports that this node was removed: join with an empty data directory and a new ID")]
    LocalNodeRemoved,
    #[error("was removed from the cluster")]
    RemoteNodeRemoved,
}

/// The cluster version is outside the range that a node supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum VersionError {
    #[error(
        "the cluster version is {version}, but this node supports at most version {max_version}: \
         upgrade Braid on this node"
    )]
    NodeTooOld { version: ClusterVersion, max_version: ClusterVersion },
    #[error(
        "the cluster version is {version}, but this node needs at least version {min_version}: \
         first upgrade every node to a release of Braid that supports both"
    )]
    NodeTooNew { version: ClusterVersion, min_version: ClusterVersion },
}

pub(crate) fn check_cluster_version(
    version: ClusterVersion,
    supported: &RangeInclusive<ClusterVersion>,
) -> Result<(), VersionError> {
    match (*supported.start(), *supported.end()) {
        (_, max_version) if version > max_version => {
            Err(VersionError::NodeTooOld { version, max_version })
        }
        (min_version, _) if version < min_version => {
            Err(VersionError::NodeTooNew { version, min_version })
        }
        _ => Ok(()),
    }
}

/// An error that stopped a running node. The process should exit.
#[derive(Clone, Debug, thiserror::Error)]
pub enum FatalError {
    #[error("the storage has stopped: {0}")]
    Storage(braid_storage::Error),
    #[error("{group} has stopped: {cause}")]
    Raft { group: String, cause: String },
    /// `committed` and `conflict` are (index, term) pairs.
    #[error(
        "{group}: entry {} of term {} is committed on this node, but the leader, node {leader}, has \
         entry {} of term {}. Another node's data directory was rolled back, and this node's files \
         are unchanged: see \"Conflicting histories\" in docs/operations/running.md",
        .committed.0, .committed.1, .conflict.0, .conflict.1
    )]
    CommittedConflict {
        group: RaftGroupId,
        leader: NodeId,
        committed: (u64, u64),
        conflict: (u64, u64),
    },
    #[error(transparent)]
    Version(#[from] VersionError),
    #[error("the catalog cannot be decoded: run the version of Braid that wrote it")]
    UndecodableCatalog,
    #[error("the stored history record cannot be decoded: run the version of Braid that wrote it")]
    UndecodableHistory,
    #[error(
        "this node's peers {} belong to another cluster than its data directory: \
         correct the peer list, or use the correct data directory or an empty one",
        format_node_ids(.0)
    )]
    ClusterMismatch(Vec<NodeId>),
    #[error("this node was removed from its cluster: delete its data directory")]
    Removed,
    #[error("the peer listener has stopped: {0}")]
    Listener(String),
}

impl FatalError {
    /// Wraps a replica's failure, or returns the storage error if the storage has failed.
    pub(crate) fn from_replica_failure(
        storage: &Storage,
        group: RaftGroupId,
        cause: &dyn std::fmt::Display,
    ) -> Self {
        match storage.fatal_error() {
            Some(error) => Self::Storage(error),
            None => Self::Raft { group: group.to_string(), cause: cause.to_string() },
        }
    }

    /// Whether a restart repairs the node from its peers, provided that they are a majority.
    pub fn is_repairable(&self) -> bool {
        matches!(self, Self::Storage(braid_storage::Error::Damaged(_)))
    }
}

/// Not derived: `#[from]` would also set `source`, and error chains would print the cause twice.
impl From<braid_storage::Error> for FatalError {
    fn from(error: braid_storage::Error) -> Self {
        Self::Storage(error)
    }
}

fn format_version_range(versions: &RangeInclusive<ClusterVersion>) -> String {
    let (min_version, max_version) = (versions.start(), versions.end());
    if min_version == max_version {
        min_version.to_string()
    } else {
        format!("{min_version} to {max_version}")
    }
}

pub(crate) fn format_node_ids(nodes: &[NodeId]) -> String {
    nodes.iter().map(NodeId::to_string).collect::<Vec<_>>().join(", ")
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum CatalogChangeError {
    #[error("{0}")]
    Rejected(String),
    #[error("the catalog leader did not confirm the change; it is safe to retry")]
    Unconfirmed,
    #[error("the user was modified concurrently; nothing was applied")]
    Conflict,
}

/// Holds the first error that stopped the node.
#[derive(Clone, Default)]
pub(crate) struct FatalErrorCell(watch::Sender<Option<FatalError>>);

impl FatalErrorCell {
    pub fn set_error(&self, error: FatalError) {
        self.0.send_if_modified(|first_error| {
            first_error.is_none() && first_error.replace(error).is_none()
        });
    }

    pub async fn wait_for_error(&self) -> FatalError {
        let mut receiver = self.0.subscribe();
        loop {
            if let Some(error) = receiver.borrow_and_update().clone() {
                return error;
            }
            let _ = receiver.changed().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error;

    use super::*;

    #[test]
    fn storage_error_cause_is_reported_once() {
        let error = FatalError::from(braid_storage::Error::Closed);
        assert_eq!(error.to_string(), "the storage has stopped: the storage is closed");
        assert!(error.source().is_none());
    }
}
