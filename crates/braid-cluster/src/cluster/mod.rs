//! The public handle to a running node, used by the binary and the router.

pub(crate) mod fetch;
pub(crate) mod invariants;
pub(crate) mod relay;
pub(crate) mod status;

use std::sync::Arc;
use std::time::Duration;

use braid_protocol::{
    Batch, BatchName, ClusterVersion, LogIndex, NodeId, Proposal, ProposalOutcome, Query,
    QueryResult, ShardId,
};
use braid_storage::RaftGroupId;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all, ready};
use serde::de::DeserializeOwned;
use tokio::net::TcpListener;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::timeout;
use tokio_util::sync::DropGuard;

use crate::catalog::recovery::RecoveryPlan;
use crate::controller::{self, ReplicationLag};
use crate::encoding::encode_value;
use crate::error::FatalErrorCell;
use crate::membership::{change, lease};
use crate::messages::{PeerRequest, ReplicaCall};
use crate::node::discovery::discover_addresses;
use crate::node::{Addresses, Node};
use crate::replica::Replica;
use crate::service::create_peer_service;
use crate::startup::{self, join};
use crate::transport::{ChannelKind, LeaderClaim, Link, PendingReply, decode_header};
use crate::{
    CallError, CatalogChange, CatalogChangeError, Changes, ClusterStatus, Config, FatalError,
    FetchError, FetchRange, Platform, ReplicaDigest, ShardStatus, Shards, StartError, Topology,
    Users, maintenance,
};

pub struct Cluster {
    pub(crate) node: Arc<Node>,
    _shutdown_guard: DropGuard,
}

enum LeaderHandle {
    Local(Arc<Replica>),
    Remote(Arc<Link>),
}

type LeaderWatch = watch::Receiver<Option<LeaderClaim>>;

impl Cluster {
    /// Returns once the node has its topology: immediately on a restart, and otherwise after
    /// bootstrap or after fetching the catalog from a peer. Dropping the future stops the node.
    pub async fn start(
        config: Config,
        peer_listener: TcpListener,
    ) -> Result<Arc<Self>, StartError> {
        let platform = Platform::from_system(&config, peer_listener);
        Self::start_on_platform(config, platform).await
    }

    /// Like [`Self::start`], but uses the network, clock and disk of `platform`.
    pub fn start_on_platform(
        config: Config,
        platform: Platform,
    ) -> BoxFuture<'static, Result<Arc<Self>, StartError>> {
        // Boxed, or every crate that awaits this future would monomorphize openraft again.
        Self::open(config, platform).boxed()
    }

    async fn open(mut config: Config, mut platform: Platform) -> Result<Arc<Self>, StartError> {
        config.validate()?;
        let write_queued = Arc::new(Notify::new());
        if !platform.storage.use_threads {
            let write_queued = write_queued.clone();
            platform.storage.on_queued = Some(Arc::new(move || write_queued.notify_one()));
        }
        let join_contact = config.join.as_ref().map(|join| join.contact.clone());
        let mut member_addresses = match config.join.clone() {
            Some(join) => join::join_cluster(&join, &mut config, &mut platform).await?,
            None => Addresses::new(),
        };
        let fatal_error = FatalErrorCell::default();
        let storage = match config.is_edge {
            true => None,
            false => Some(
                startup::open_storage(&config, &platform, &mut member_addresses, &fatal_error)
                    .await?,
            ),
        };
        let node = Node::new(config, &platform, storage, fatal_error, create_peer_service);
        let _shutdown_guard = node.shutdown_token.clone().drop_guard();
        node.spawn_storage_driver(write_queued);
        node.spawn(discover_addresses(node.clone(), join_contact));
        let init_result = tokio::select! {
            biased;
            error = node.fatal_error.wait_for_error() => Err(error.into()),
            result = startup::initialize_node(&node, &platform, &member_addresses) => result,
        };
        if let Err(error) = init_result {
            node.shutdown().await;
            return Err(error);
        }
        Ok(Arc::new(Self { node, _shutdown_guard }))
    }

    /// Transfers leadership of every group that this node leads and that has a transfer candidate.
    /// The node keeps serving clients and replicating, but starts no more elections.
    pub async fn transfer_leadership(&self) {
        let node = &self.node;
        let replicas = node.list_replicas();
        let mut led_replicas: Vec<_> =
            replicas.iter().filter(|replica| replica.raft.is_leader()).collect();
        node.mark_leaving();
        let transfers = async {
            while !led_replicas.is_empty() {
                tokio::time::sleep(Duration::from_millis(2)).await;
                led_replicas.retain(|replica| {
                    node.peers
                        .leader(replica.group_id)
                        .is_none_or(|leader| node.peers.is_local(leader))
                        && controller::iter_transfer_candidates(replica, &replica.metrics())
                            .next()
                            .is_some()
                });
            }
        };
        if timeout(2 * node.config.election_timeout, transfers).await.is_err() {
            tracing::warn!("leadership transfer timed out; stopping anyway");
        }
    }

    /// Closes the node's connections and storage. Unless [`Self::transfer_leadership`] was called
    /// first, peers observe a crash.
    pub async fn shutdown(&self) {
        self.node.shutdown().await;
    }

    /// Waits for an unrecoverable error.
    pub async fn wait_for_fatal_error(&self) -> FatalError {
        self.node.fatal_error.wait_for_error().await
    }

    fn resolve_leader(&self, group: RaftGroupId) -> Result<(LeaderHandle, LeaderWatch), CallError> {
        let mut leader_watch = self.node.peers.subscribe_leader(group);
        let claim = *leader_watch.borrow_and_update();
        let leader =
            claim.and_then(|LeaderClaim { node, .. }| match self.node.peers.is_local(node) {
                true => self.node.replica(group).map(LeaderHandle::Local),
                false => {
                    self.node.peers.get_link(node, ChannelKind::Data).map(LeaderHandle::Remote)
                }
            });
        Ok((leader.ok_or(CallError::NoLeader)?, leader_watch))
    }

    /// Runs the read-only `call` on the leader of `shard`, or `run_locally` if this node leads.
    async fn call_leader<T: DeserializeOwned, F: Future<Output = Result<T, CallError>>>(
        &self,
        shard: ShardId,
        call: ReplicaCall,
        run_locally: impl FnOnce(Arc<Replica>) -> F,
    ) -> Result<T, CallError> {
        let group = RaftGroupId::Shard(shard);
        match self.resolve_leader(group)? {
            (LeaderHandle::Local(replica), leader_watch) => {
                run_until_leader_changes(leader_watch, run_locally(replica)).await
            }
            (LeaderHandle::Remote(link), leader_watch) => {
                run_until_leader_changes(
                    leader_watch,
                    receive_reply(link.start_call(&PeerRequest::Group(group, call), [])),
                )
                .await
            }
        }
    }

    async fn get_shard_status(&self, shard: ShardId, nodes: &[NodeId]) -> ShardStatus {
        let leader = self.leader(shard);
        let request = self.call_leader(shard, ReplicaCall::ReplicationLag, |replica| {
            ready(controller::get_replication_lag(&replica))
        });
        let replication_lag =
            timeout(self.node.config.election_timeout, request).await.ok().and_then(Result::ok);
        let ReplicationLag { term, applied, lag_by_replica } =
            replication_lag.unwrap_or_else(|| {
                let local_replica = self.node.replica(RaftGroupId::Shard(shard));
                local_replica
                    .map(|replica| ReplicationLag::from_metrics(&replica, &replica.metrics()))
                    .unwrap_or_default()
            });
        let peers = &self.node.peers;
        let get_lag = |node: NodeId| match peers.is_up(node) {
            true => {
                lag_by_replica.get(&peers.find_raft_id(RaftGroupId::Shard(shard), node)?).copied()
            }
            false => {
                lag_by_replica.iter().filter(|(id, _)| id.node == node).map(|(_, &lag)| lag).max()
            }
        };
        let replicas = nodes.iter().map(|&node| (node, get_lag(node))).collect();
        ShardStatus { id: shard, leader, term, applied, replicas }
    }
}

/// Awaits `call`, but fails as soon as its leader is lost or replaced.
async fn run_until_leader_changes<T>(
    mut leader_watch: LeaderWatch,
    call: impl Future<Output = Result<T, CallError>>,
) -> Result<T, CallError> {
    tokio::select! {
        biased;
        result = call => result,
        _ = leader_watch.changed() => Err(CallError::NoResponse),
    }
}

async fn receive_reply<T: DeserializeOwned>(pending: Option<PendingReply>) -> Result<T, CallError> {
    let parts = pending.ok_or(CallError::NoLeader)?.await;
    parts.and_then(|parts| decode_header(&parts)).unwrap_or(Err(CallError::NoResponse))
}

impl Shards for Cluster {
    fn topology(&self) -> Arc<Topology> {
        self.node.topology()
    }

    fn local_node_id(&self) -> NodeId {
        if self.node.config.is_edge { Config::EDGE_NODE_ID } else { self.node.config.node_id }
    }

    fn cluster_version(&self) -> ClusterVersion {
        self.node.peers.cluster_version()
    }

    fn leader(&self, shard: ShardId) -> Option<NodeId> {
        self.node.peers.leader(RaftGroupId::Shard(shard))
    }

    fn propose(
        &self,
        shard: ShardId,
        proposal: Arc<Proposal>,
    ) -> BoxFuture<'static, Result<ProposalOutcome, CallError>> {
        let group = RaftGroupId::Shard(shard);
        match self.resolve_leader(group) {
            Ok((LeaderHandle::Local(replica), leader_watch)) => {
                let (sender, result) = oneshot::channel();
                let on_complete = move |result| drop(sender.send(result));
                replica.propose(
                    encode_value(&proposal.action),
                    proposal.batches.clone(),
                    on_complete,
                );
                run_until_leader_changes(
                    leader_watch,
                    result.map(|it| it.unwrap_or(Err(CallError::NoResponse))),
                )
                .boxed()
            }
            Ok((LeaderHandle::Remote(link), leader_watch)) => {
                let batches = proposal.batches.iter().map(|batch| batch.as_bytes().clone());
                let parts = std::iter::once(encode_value(&proposal.action)).chain(batches);
                run_until_leader_changes(
                    leader_watch,
                    receive_reply(
                        link.start_call(&PeerRequest::Group(group, ReplicaCall::Propose), parts),
                    ),
                )
                .boxed()
            }
            Err(error) => ready(Err(error)).boxed(),
        }
    }

    fn query(
        &self,
        shard: ShardId,
        query: Arc<Query>,
    ) -> BoxFuture<'_, Result<QueryResult, CallError>> {
        let follower_vote = self
            .node
            .replica(RaftGroupId::Shard(shard))
            .map(|replica| replica.create_follower_vote());
        let call = ReplicaCall::Query(query.clone(), follower_vote);
        self.call_leader(shard, call, move |replica| async move {
            replica.query(&query, follower_vote).await
        })
        .boxed()
    }

    fn query_local_replica(&self, shard: ShardId, query: &Query) -> Option<QueryResult> {
        self.node.replica(RaftGroupId::Shard(shard))?.query_local_state(query)
    }

    fn wait_for_changes(
        &self,
        shard: ShardId,
        after: LogIndex,
    ) -> BoxFuture<'_, Result<Changes, CallError>> {
        let run_locally =
            move |replica: Arc<Replica>| async move { replica.wait_for_changes(after).await };
        self.call_leader(shard, ReplicaCall::Changes(after), run_locally).boxed()
    }

    fn get_cached_batch(&self, batch: BatchName) -> Option<Batch> {
        self.node.replica(RaftGroupId::Shard(batch.shard))?.state.group.get_cached_batch(batch)
    }

    fn fetch_batches(
        &self,
        shard: ShardId,
        ranges: Vec<FetchRange>,
    ) -> BoxFuture<'_, Result<Vec<(Batch, u32)>, FetchError>> {
        fetch::fetch_batches(&self.node, shard, ranges).boxed()
    }

    fn get_status(&self) -> BoxFuture<'_, ClusterStatus> {
        let status = async {
            let (node, topology) = (&self.node, self.topology());
            let shards =
                topology.shards().map(|it| self.get_shard_status(it, topology.replicas(it)));
            let shards = join_all(shards).await;
            status::build_cluster_status(node, self.local_node_id(), shards)
        };
        status.boxed()
    }

    fn change_catalog(
        &self,
        change: CatalogChange,
    ) -> BoxFuture<'_, Result<(), CatalogChangeError>> {
        let task = async move {
            let result = change::submit_change(&self.node, &change).await;
            if result == Err(CatalogChangeError::Conflict) {
                change::wait_for_latest_catalog(&self.node).await;
            }
            let version = result?.header.version;
            // Wait for the local catalog, so that this node's status reflects the change.
            let mut changes = self.node.peers.subscribe_changes();
            while self.node.catalog().is_none_or(|local_catalog| local_catalog.version < version) {
                timeout(change::CATALOG_CHANGE_TIMEOUT, changes.changed())
                    .await
                    .ok()
                    .and_then(Result::ok)
                    .ok_or(CatalogChangeError::Unconfirmed)?;
            }
            change::wait_for_propagation(&self.node, version).await;
            Ok(())
        };
        task.boxed()
    }

    fn recover_groups(
        &self,
        confirmation: Option<u64>,
    ) -> BoxFuture<'_, Result<RecoveryPlan, CatalogChangeError>> {
        match confirmation {
            Some(token) => maintenance::execute_recovery(&self.node, token).boxed(),
            None => maintenance::plan_recovery(&self.node).map(Ok).boxed(),
        }
    }

    fn subscribe_users(&self) -> watch::Receiver<Arc<Users>> {
        self.node.users.subscribe()
    }

    fn confirm_catalog(&self) -> BoxFuture<'_, Option<tokio::time::Instant>> {
        lease::acquire_lease(&self.node).boxed()
    }

    fn wait_for_latest_catalog(&self) -> BoxFuture<'_, ()> {
        change::wait_for_latest_catalog(&self.node).boxed()
    }

    fn compute_digests(&self) -> BoxFuture<'_, Vec<ReplicaDigest>> {
        let digests = async {
            let mut digests = Vec::new();
            for replica in self.node.list_replicas() {
                digests.extend(replica.compute_digest().await);
            }
            digests
        };
        digests.boxed()
    }
}
