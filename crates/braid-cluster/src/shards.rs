//! The interface through which a router accesses the cluster.
//!
//! Each call is a single attempt: the router handles retries and deadlines. A call fails soon after
//! its target is known to be down or no longer the leader. All futures are cancel-safe.

use std::ops::Range;
use std::sync::Arc;

use braid_protocol::{
    Batch, BatchName, ClusterVersion, LogIndex, NodeId, Proposal, ProposalOutcome, Query,
    QueryResult, ShardId,
};
use braid_state_machine::ChangeNotifications;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::{CatalogChange, CatalogChangeError, RecoveryPlan, Topology, Users};

/// Why a call to a shard's leader returned no result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum CallError {
    /// The call definitely did not reach the log.
    #[error("the shard has no leader that this node can reach")]
    NoLeader,
    /// The call was sent. It may have been committed, or may be committed later.
    #[error("the shard's leader did not respond")]
    NoResponse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum FetchError {
    /// No replica that has applied the batch could be reached.
    #[error("no replica of the partition can be reached")]
    Unreachable,
    /// A replica that has applied the batch has since freed it.
    #[error("the batch has been freed")]
    Freed,
}

/// A range of entries within one batch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FetchRange {
    pub batch: BatchName,
    pub positions: Range<u32>,
}

/// The change notifications of a shard after a given log index.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Changes {
    /// The index to pass to the next poll.
    pub index: LogIndex,
    /// [`ChangeNotifications::AllKeys`] if the leader no longer retains notifications for that index.
    pub notifications: ChangeNotifications,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterStatus {
    pub cluster_id: String,
    pub cluster_version: ClusterVersion,
    /// The lowest maximum version among the connected edges, which the cluster version cannot pass.
    pub edge_max_version: Option<ClusterVersion>,
    pub this_node: NodeId,
    pub nodes: Vec<NodeStatus>,
    pub shards: Vec<ShardStatus>,
    /// `None` while the placement is balanced.
    pub rebalancing: Option<RebalancingStatus>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RebalancingStatus {
    pub steps_left: u32,
    /// A human-readable description of the current step, or of what blocks it.
    pub activity: String,
    /// The node that is receiving a replica.
    pub receiver: Option<NodeId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeState {
    Active,
    Draining,
    Drained,
    Removing,
}

impl NodeState {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Active => "active",
            Self::Draining => "draining",
            Self::Drained => "drained",
            Self::Removing => "removing",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeStatus {
    pub id: NodeId,
    pub peer_address: String,
    pub is_reachable: bool,
    pub zone: Option<String>,
    pub state: NodeState,
    /// The highest cluster version that the node supports. `None` if it is unreachable.
    pub max_version: Option<ClusterVersion>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardStatus {
    pub id: ShardId,
    pub leader: Option<NodeId>,
    pub term: u64,
    pub applied: LogIndex,
    /// Each replica's node, and its lag in log entries if the leader knows it.
    pub replicas: Vec<(NodeId, Option<u64>)>,
}

/// Replicas that have applied the same entries have the same digest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplicaDigest {
    pub shard: ShardId,
    pub applied: LogIndex,
    pub digest: u64,
}

pub trait Shards: Send + Sync + 'static {
    fn topology(&self) -> Arc<Topology>;

    fn local_node_id(&self) -> NodeId;

    /// Returns the cluster version in this node's copy of the catalog. It never decreases.
    fn cluster_version(&self) -> ClusterVersion {
        ClusterVersion::MAX
    }

    /// Returns the leader of `shard`, if it is known and reachable from this node.
    fn leader(&self, shard: ShardId) -> Option<NodeId>;

    /// Commits and applies `proposal`. It is sent before this method returns, so proposals reach a
    /// given leader's log in call order.
    fn propose(
        &self,
        shard: ShardId,
        proposal: Arc<Proposal>,
    ) -> BoxFuture<'static, Result<ProposalOutcome, CallError>>;

    /// Evaluates `query` on the leader, behind a read barrier that starts after this call. If all
    /// of its requests need the log, the result is returned without waiting for the barrier.
    fn query(
        &self,
        shard: ShardId,
        query: Arc<Query>,
    ) -> BoxFuture<'_, Result<QueryResult, CallError>>;

    /// Evaluates `query` on the local replica, if any. The result may be stale, so it is a hint.
    fn query_local_replica(&self, shard: ShardId, query: &Query) -> Option<QueryResult>;

    /// Long-polls, for about one second, until the leader applies an entry past index `after` that
    /// wakes blocked readers.
    fn wait_for_changes(
        &self,
        shard: ShardId,
        after: LogIndex,
    ) -> BoxFuture<'_, Result<Changes, CallError>>;

    /// Returns the whole batch, if this node has applied it and has it in memory.
    fn get_cached_batch(&self, batch: BatchName) -> Option<Batch>;

    /// Reads `ranges` from the local replica of `shard` if it has applied them, and otherwise from
    /// any replica that has. Each result is a batch, which may hold extra entries, and the position
    /// in it of the range's first entry.
    fn fetch_batches(
        &self,
        shard: ShardId,
        ranges: Vec<FetchRange>,
    ) -> BoxFuture<'_, Result<Vec<(Batch, u32)>, FetchError>>;

    fn get_status(&self) -> BoxFuture<'_, ClusterStatus>;

    /// Commits `change` to the catalog. Any replica moves that it requires run asynchronously.
    fn change_catalog(
        &self,
        change: CatalogChange,
    ) -> BoxFuture<'_, Result<(), CatalogChangeError>>;

    /// Plans the recovery of the groups that have lost their majority. If `confirmation` is the
    /// plan's token, also runs the plan.
    fn recover_groups(
        &self,
        confirmation: Option<u64>,
    ) -> BoxFuture<'_, Result<RecoveryPlan, CatalogChangeError>>;

    /// Subscribes to the users in this node's copy of the catalog.
    fn subscribe_users(&self) -> watch::Receiver<Arc<Users>>;

    /// Confirms with the catalog leader that this node's users are current. Returns the expiry of
    /// that lease.
    fn confirm_catalog(&self) -> BoxFuture<'_, Option<Instant>>;

    /// Waits, with a short timeout, until this node has the latest catalog that a peer reports.
    fn wait_for_latest_catalog(&self) -> BoxFuture<'_, ()>;

    /// Hashes the local replicas, except any that is installing a snapshot or is unreadable.
    fn compute_digests(&self) -> BoxFuture<'_, Vec<ReplicaDigest>>;
}
