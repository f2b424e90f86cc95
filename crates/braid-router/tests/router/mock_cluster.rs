//! A mock cluster whose shards commit immediately, with fault injection.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use braid_cluster::{
    CallError, CatalogChange, CatalogChangeError, Changes, ClusterStatus, FetchError, FetchRange,
    Shards, Topology, Users,
};
use braid_memory::MemoryBudget;
use braid_protocol::{
    Action, Batch, BatchName, Key, LeaderContext, LogIndex, NodeId, Proposal, ProposalOutcome,
    Query, QueryResult, ShardId, Step,
};
use braid_router::{Options, RequestTimeout, Router};
use braid_state_machine::{ChangeNotifications, MemoryStore, StateMachine};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

const NETWORK_DELAY: Duration = Duration::from_millis(1);

#[derive(Clone)]
pub struct MockCluster {
    topology: Arc<Topology>,
    pub state: Arc<Mutex<MockState>>,
}

pub struct MockState {
    shards: Vec<MockShard>,
    started_at: Instant,
    rng: StdRng,
    pub batches: BTreeMap<BatchName, Batch>,
    /// Shards with no leader and no readable replica.
    pub unavailable_shards: BTreeSet<ShardId>,
    /// Shards that apply proposals, but whose replies are lost.
    pub reply_dropping_shards: BTreeSet<ShardId>,
    pub disk_full_shards: BTreeSet<ShardId>,
    /// The probability that a proposal is lost, is delayed past its retry, or loses its reply.
    pub fault_rate: f64,
    /// Added to the shards' clocks.
    pub clock_offset: Duration,
    /// Rejects proposals that contain order records, as if the home shard had no leader.
    pub should_reject_order_records: bool,
    /// If set, collects proposals uncommitted, like a leader that serves reads but cannot commit.
    pub uncommitted_proposals: Option<Vec<(ShardId, Arc<Proposal>)>>,
    pub query_count: usize,
    /// The delay before the reply to a proposal.
    pub commit_latency: Duration,
    /// Queries never complete.
    pub should_hang_queries: bool,
    /// The leader of every shard. Routers run on node 1.
    pub leader: NodeId,
}

struct MockShard {
    state_machine: StateMachine,
    store: MemoryStore,
    notifications: Vec<ChangeNotifications>,
}

impl MockCluster {
    pub fn new(shard_count: u16, seed: u64) -> Self {
        let ids: Vec<ShardId> = (0..shard_count).map(ShardId).collect();
        let replicas = ids.iter().map(|&id| (id, vec![NodeId(1)])).collect();
        let create_shard = |&id| MockShard {
            state_machine: StateMachine::new(id),
            store: <_>::default(),
            notifications: vec![],
        };
        let state = MockState {
            shards: ids.iter().map(create_shard).collect(),
            started_at: Instant::now(),
            rng: StdRng::seed_from_u64(seed),
            batches: BTreeMap::new(),
            unavailable_shards: BTreeSet::new(),
            reply_dropping_shards: BTreeSet::new(),
            disk_full_shards: BTreeSet::new(),
            fault_rate: 0.0,
            clock_offset: Duration::ZERO,
            should_reject_order_records: false,
            uncommitted_proposals: None,
            query_count: 0,
            commit_latency: NETWORK_DELAY,
            should_hang_queries: false,
            leader: NodeId(1),
        };
        let topology = Arc::new(Topology::new(ids, replicas, shard_count));
        Self { topology, state: Arc::new(Mutex::new(state)) }
    }

    /// Gives every node a replica of every shard. Otherwise each shard has one replica.
    pub fn with_full_replication(self) -> Self {
        let homes = self.topology.home_shards().to_vec();
        let nodes: Vec<NodeId> = (1..=homes.len() as u32).map(NodeId).collect();
        let replicas = homes.iter().map(|&shard| (shard, nodes.clone())).collect();
        Self { topology: Arc::new(Topology::new(homes, replicas, nodes.len() as u16)), ..self }
    }

    pub fn start_router(&self) -> Router {
        Router::start(Arc::new(self.clone()), Options::default())
    }

    pub fn start_router_with_memory(&self, memory: MemoryBudget) -> Router {
        Router::start(Arc::new(self.clone()), Options { memory, ..Options::default() })
    }

    pub fn start_router_with_timeout(&self, timeout: Duration) -> Router {
        let request_timeout = RequestTimeout::new(Some(timeout), NETWORK_DELAY).unwrap();
        Router::start(Arc::new(self.clone()), Options { request_timeout, ..Options::default() })
    }

    /// Returns a key whose home shard is `shard`.
    pub fn find_key_in_shard(&self, shard: u16) -> Key {
        let mut keys = (0..).map(|n| Key::new(0, format!("key-{n}")));
        keys.find(|key| self.topology.home_shard(key) == ShardId(shard)).unwrap()
    }

    pub fn commit_pending_proposals(&self) {
        let mut state = self.state.lock();
        for (shard, proposal) in state.uncommitted_proposals.take().unwrap_or_default() {
            state.apply_proposal(shard, &proposal);
        }
    }

    pub fn count_log_entries(&self) -> usize {
        self.state.lock().shards.iter().map(|shard| shard.notifications.len()).sum()
    }

    pub fn count_store_rows(&self) -> usize {
        self.state.lock().shards.iter().map(|shard| shard.store.0.len()).sum()
    }
}

impl MockState {
    fn build_leader_context(&self, shard: ShardId) -> LeaderContext {
        let now_ms =
            1_800_000_000_000 + (self.started_at.elapsed() + self.clock_offset).as_millis() as u64;
        let is_disk_full = self.disk_full_shards.contains(&shard);
        LeaderContext {
            wall_ms: now_ms,
            elapsed_ms: now_ms,
            is_disk_full,
            ..LeaderContext::default()
        }
    }

    fn apply_proposal(&mut self, id: ShardId, proposal: &Proposal) -> ProposalOutcome {
        let leader_context = self.build_leader_context(id);
        let shard = &mut self.shards[usize::from(id.0)];
        let index = LogIndex(shard.notifications.len() as u64 + 1);
        let apply_result = shard
            .state_machine
            .apply(&mut shard.store, index, leader_context, &proposal.action)
            .unwrap();
        shard.notifications.push(apply_result.notifications);
        for (ordinal, batch) in (0..).zip(&proposal.batches).filter(|_| apply_result.keep_batches) {
            self.batches.insert(BatchName { shard: id, index, ordinal }, batch.clone());
        }
        self.batches.retain(|name, _| !apply_result.freed.contains(name));
        apply_result.outcome
    }

    fn run_query(&mut self, id: ShardId, query: &Query) -> Option<QueryResult> {
        let leader_context = self.build_leader_context(id);
        let shard = &mut self.shards[usize::from(id.0)];
        let applied_index = LogIndex(shard.notifications.len() as u64);
        (!self.unavailable_shards.contains(&id)).then(|| {
            shard
                .state_machine
                .execute_query(&shard.store, applied_index, leader_context, query)
                .unwrap()
        })
    }
}

fn has_order_record(proposal: &Proposal) -> bool {
    let Action::SessionRequest(session_request) = &proposal.action else { return false };
    session_request
        .requests
        .iter()
        .flat_map(|shard_request| &shard_request.steps)
        .any(|step| matches!(step, Step::Order(_)))
}

impl Shards for MockCluster {
    fn topology(&self) -> Arc<Topology> {
        self.topology.clone()
    }

    fn local_node_id(&self) -> NodeId {
        NodeId(1)
    }

    fn leader(&self, shard: ShardId) -> Option<NodeId> {
        let state = self.state.lock();
        (!state.unavailable_shards.contains(&shard)).then_some(state.leader)
    }

    fn propose(
        &self,
        shard: ShardId,
        proposal: Arc<Proposal>,
    ) -> BoxFuture<'static, Result<ProposalOutcome, CallError>> {
        let mut state = self.state.lock();
        if let Some(log) = &mut state.uncommitted_proposals {
            log.push((shard, proposal));
            return std::future::pending().boxed();
        }
        let fault_rate = state.fault_rate;
        let fault = state.rng.random_bool(fault_rate).then(|| state.rng.random_range(0..5));
        let result = match fault {
            _ if state.unavailable_shards.contains(&shard) => Err(CallError::NoLeader),
            _ if state.should_reject_order_records && has_order_record(&proposal) => {
                Err(CallError::NoLeader)
            }
            Some(0) => Err(CallError::NoLeader),
            Some(1) => Err(CallError::NoResponse),
            Some(2) => {
                let (shared_state, delay) =
                    (self.state.clone(), NETWORK_DELAY * state.rng.random_range(1..50));
                tokio::spawn(
                    sleep(delay)
                        .map(move |()| shared_state.lock().apply_proposal(shard, &proposal)),
                );
                Err(CallError::NoResponse)
            }
            _ => {
                let outcome = state.apply_proposal(shard, &proposal);
                if fault == Some(3) && state.rng.random_bool(0.02) {
                    return std::future::pending().boxed();
                }
                let is_reply_lost = fault.is_some() || state.reply_dropping_shards.contains(&shard);
                if is_reply_lost { Err(CallError::NoResponse) } else { Ok(outcome) }
            }
        };
        sleep(state.commit_latency).map(|()| result).boxed()
    }

    fn query(
        &self,
        shard: ShardId,
        query: Arc<Query>,
    ) -> BoxFuture<'_, Result<QueryResult, CallError>> {
        self.state.lock().query_count += 1;
        if self.state.lock().should_hang_queries {
            return std::future::pending().boxed();
        }
        let answer = self.query_local_replica(shard, &query).ok_or(CallError::NoLeader);
        sleep(NETWORK_DELAY).map(|()| answer).boxed()
    }

    fn query_local_replica(&self, shard: ShardId, query: &Query) -> Option<QueryResult> {
        self.state.lock().run_query(shard, query)
    }

    fn wait_for_changes(
        &self,
        id: ShardId,
        after: LogIndex,
    ) -> BoxFuture<'_, Result<Changes, CallError>> {
        let collect_changes = move |()| {
            let state = self.state.lock();
            let log = &state.shards[usize::from(id.0)].notifications;
            let notifications = log[after.0 as usize..].iter().fold(
                ChangeNotifications::default(),
                |merged, next| match (merged, next) {
                    (ChangeNotifications::Keys(merged), ChangeNotifications::Keys(next)) => {
                        ChangeNotifications::Keys([&merged[..], next].concat())
                    }
                    _ => ChangeNotifications::AllKeys,
                },
            );
            let changes = Changes { index: LogIndex(log.len() as u64), notifications };
            if state.unavailable_shards.contains(&id) {
                Err(CallError::NoLeader)
            } else {
                Ok(changes)
            }
        };
        sleep(NETWORK_DELAY * 3).map(collect_changes).boxed()
    }

    fn get_cached_batch(&self, _: BatchName) -> Option<Batch> {
        None
    }

    fn fetch_batches(
        &self,
        shard: ShardId,
        ranges: Vec<FetchRange>,
    ) -> BoxFuture<'_, Result<Vec<(Batch, u32)>, FetchError>> {
        let fetch_ranges = move |()| {
            let state = self.state.lock();
            let read_range = |range: FetchRange| match state.batches.get(&range.batch) {
                _ if state.unavailable_shards.contains(&shard) => Err(FetchError::Unreachable),
                Some(batch) => Ok((batch.slice(range.positions).unwrap(), 0)),
                None => Err(FetchError::Freed),
            };
            ranges.into_iter().map(read_range).collect()
        };
        sleep(NETWORK_DELAY).map(fetch_ranges).boxed()
    }

    fn recover_groups(
        &self,
        _: Option<u64>,
    ) -> BoxFuture<'_, Result<braid_cluster::RecoveryPlan, CatalogChangeError>> {
        std::future::ready(Ok(<_>::default())).boxed()
    }

    fn compute_digests(&self) -> BoxFuture<'_, Vec<braid_cluster::ReplicaDigest>> {
        std::future::ready(Vec::new()).boxed()
    }

    fn change_catalog(&self, _: CatalogChange) -> BoxFuture<'_, Result<(), CatalogChangeError>> {
        Box::pin(std::future::ready(Err(CatalogChangeError::Unconfirmed)))
    }

    fn subscribe_users(&self) -> watch::Receiver<Arc<Users>> {
        watch::Sender::default().subscribe()
    }

    fn confirm_catalog(&self) -> BoxFuture<'_, Option<Instant>> {
        Box::pin(std::future::ready(None))
    }

    fn wait_for_latest_catalog(&self) -> BoxFuture<'_, ()> {
        Box::pin(std::future::ready(()))
    }

    fn get_status(&self) -> BoxFuture<'_, ClusterStatus> {
        let (nodes, shards) = (Vec::new(), Vec::new());
        let status = ClusterStatus {
            cluster_id: "model".into(),
            this_node: NodeId(1),
            nodes,
            shards,
            rebalancing: None,
            cluster_version: self.cluster_version(),
            edge_max_version: None,
        };
        std::future::ready(status).boxed()
    }
}
