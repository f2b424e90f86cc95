//! Intercepts a router's calls to its cluster, to count races and to force them by delaying calls.
//! Unless `--plant` is set, it only does what a slow or faulty network could do.

use std::sync::Arc;
use std::time::Duration;

use braid_cluster::{
    CallError, CatalogChange, CatalogChangeError, Changes, Cluster, ClusterStatus, FetchError,
    FetchRange, ReplicaDigest, Shards, Topology, Users,
};
use braid_protocol::{
    Action, Batch, BatchName, ClusterVersion, LogIndex, NodeId, Proposal, ProposalOutcome, Query,
    QueryResult, RequestOutcome, SessionRequest, ShardId, ShardRequest, Step, TransactionStep,
};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, ready};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::coverage::Event;
use crate::crash_points::{TransactionStage, get_stage};
use crate::interceptor_state::{
    Breakpoint, BreakpointHit, Bug, InjectedFaults, InterceptorState, find_staging_shard,
};
use crate::run_state::{RunState, SharedState};

#[derive(Clone)]
pub struct Interceptor {
    pub node: NodeId,
    pub cluster: Arc<Cluster>,
    pub state: SharedState,
}

impl Interceptor {
    async fn wait_while(&self, predicate: impl Fn(&InjectedFaults) -> bool) {
        while predicate(&self.state.lock().interceptor.faults) {
            sleep(Duration::from_millis(10)).await;
        }
    }

    fn is_shard_blocked(&self, faults: &InjectedFaults, shard: ShardId) -> bool {
        faults.hit.is_some_and(|it| (it.node, it.shard) == (self.node, shard))
    }

    /// Checks the breakpoint before `session_request` is proposed. Returns whether it must wait.
    fn intercept_request(
        &self,
        shard: ShardId,
        session_request: &SessionRequest,
        batch_count: usize,
    ) -> bool {
        let interceptor = &mut self.state.lock().interceptor;
        interceptor.max_batch_count = interceptor.max_batch_count.max(batch_count);
        if interceptor
            .faults
            .breakpoint
            .take_if(|it| it.is_hit_before_apply(session_request, &interceptor.dead_letters))
            .is_some()
        {
            let partition = find_staging_shard(session_request);
            interceptor.faults.hit = Some(BreakpointHit { node: self.node, shard, partition });
        }
        self.is_shard_blocked(&interceptor.faults, shard)
    }

    /// Returns a one-time delay, if the breakpoint is at a stage that only slow transactions reach.
    fn take_trigger_delay(&self, session_request: &SessionRequest) -> Option<Duration> {
        let faults = &mut self.state.lock().interceptor.faults;
        let Some(Breakpoint::CrashPoint(crash_point)) = faults.breakpoint else { return None };
        let (stage, delay) = crash_point.stage.get_trigger_delay()?;
        let is_trigger_stage =
            session_request.requests.iter().filter_map(get_stage).any(|(it, _)| it == stage);
        (is_trigger_stage && !std::mem::replace(&mut faults.has_delayed, true)).then_some(delay)
    }

    /// Counts the races that `outcome` shows. Returns whether to deliver it to the router.
    fn intercept_outcome(
        &self,
        shard: ShardId,
        session_request: &SessionRequest,
        outcome: &ProposalOutcome,
    ) -> bool {
        let (state, request_id) =
            (&mut *self.state.lock(), (shard, session_request.session, session_request.seq));
        let is_retry = state.interceptor.dropped_replies.contains(&request_id);
        match outcome {
            ProposalOutcome::OutOfSequence => state.count_event(Event::ProposalOutOfSequence),
            ProposalOutcome::SessionExpired if is_retry => {
                state.count_event(Event::SessionExpiredInDoubt)
            }
            ProposalOutcome::Executed(_, _) if is_retry => {
                state.count_event(Event::RetryOfAppliedProposal)
            }
            ProposalOutcome::Executed(index, outcomes) => {
                count_rejections(state, outcomes);
                let InterceptorState {
                    faults,
                    acknowledged_indexes,
                    dropped_replies,
                    dead_letters,
                    ..
                } = &mut state.interceptor;
                session_request
                    .requests
                    .iter()
                    .zip(outcomes)
                    .for_each(|(request, outcome)| dead_letters.record_outcome(request, outcome));
                if faults
                    .breakpoint
                    .take_if(|it| it.is_hit_after_apply(session_request, outcomes, dead_letters))
                    .is_some()
                {
                    faults.hit = Some(BreakpointHit { node: self.node, shard, partition: None });
                } else if faults.replies_to_drop > 0 {
                    faults.replies_to_drop -= 1;
                } else {
                    let max_index = acknowledged_indexes.entry(shard).or_default();
                    *max_index = (*index).max(*max_index);
                    return true;
                }
                dropped_replies.insert(request_id);
                return false;
            }
            _ => {}
        }
        true
    }

    async fn forget_decisions(&self, shard: ShardId, session_request: &SessionRequest) {
        for stage in session_request.requests.iter().filter_map(get_stage) {
            let (TransactionStage::Commit, Some(id)) = stage else { continue };
            let steps = vec![Step::Transaction(TransactionStep::Forget(id))];
            let requests = vec![ShardRequest { steps, ..ShardRequest::default() }];
            self.apply_in_new_session(shard, &SessionRequest { requests, ..*session_request }, &[])
                .await;
        }
    }

    async fn apply_in_new_session(
        &self,
        shard: ShardId,
        session_request: &SessionRequest,
        batches: &[Batch],
    ) {
        let open_result = self.cluster.propose(shard, Arc::new(Action::OpenSession.into())).await;
        let Ok(ProposalOutcome::Opened(session)) = open_result else { return };
        let action = Action::SessionRequest(SessionRequest {
            session,
            seq: 0,
            received_below: 0,
            ..session_request.clone()
        });
        let proposal = Proposal { action, batches: batches.to_vec() };
        let _ = self.cluster.propose(shard, Arc::new(proposal)).await;
    }

    /// Whether the local replica lacks an acknowledged entry, which the current leader never does.
    fn is_deposed(&self, shard: ShardId) -> bool {
        let local_result = self.cluster.query_local_replica(shard, &Query::Requests(Vec::new()));
        let acknowledged_index =
            self.state.lock().interceptor.acknowledged_indexes.get(&shard).copied();
        matches!(local_result, Some(QueryResult::Requests(applied_index, _)) if Some(applied_index) < acknowledged_index)
    }
}

fn count_rejections(state: &mut RunState, outcomes: &[RequestOutcome]) {
    for outcome in outcomes {
        match outcome {
            RequestOutcome::Fenced => state.count_event(Event::FenceOvertookOrder),
            RequestOutcome::StaleLayouts(_) => state.count_event(Event::LayoutChangedUnderWrite),
            _ => {}
        }
    }
}

impl Shards for Interceptor {
    fn propose(
        &self,
        shard: ShardId,
        proposal: Arc<Proposal>,
    ) -> BoxFuture<'static, Result<ProposalOutcome, CallError>> {
        let (is_blocked, delay) = match &proposal.action {
            Action::SessionRequest(session_request) => (
                self.intercept_request(shard, session_request, proposal.batches.len()),
                self.take_trigger_delay(session_request),
            ),
            _ => (false, None),
        };
        let is_blocked = is_blocked || delay.is_some();
        let (interceptor, response_future) =
            (self.clone(), (!is_blocked).then(|| self.cluster.propose(shard, proposal.clone())));
        let call = async move {
            if let Some(delay) = delay {
                sleep(delay).await;
            }
            interceptor
                .wait_while(|faults| is_blocked && interceptor.is_shard_blocked(faults, shard))
                .await;
            let response_future = response_future
                .unwrap_or_else(|| interceptor.cluster.propose(shard, proposal.clone()));
            let outcome = response_future.await?;
            match &proposal.action {
                Action::Compact(compactions) => {
                    let extent_count = compactions.iter().map(|it| it.ids.len()).sum();
                    interceptor
                        .state
                        .lock()
                        .coverage
                        .add_count(Event::SharedExtentCompacted, extent_count);
                }
                Action::Free { garbage, .. } => {
                    interceptor.state.lock().coverage.add_count(Event::BatchFreed, garbage.len());
                }
                Action::SessionRequest(session_request) => {
                    let bug = interceptor.state.lock().interceptor.bug;
                    if bug == Some(Bug::EarlyForget) {
                        interceptor.forget_decisions(shard, session_request).await;
                    }
                    if !interceptor.intercept_outcome(shard, session_request, &outcome) {
                        if bug == Some(Bug::RetryAppliedTwice) {
                            interceptor
                                .apply_in_new_session(shard, session_request, &proposal.batches)
                                .await;
                        }
                        return Err(CallError::NoResponse);
                    }
                }
                _ => {}
            }
            Ok(outcome)
        };
        match is_blocked {
            // Like an in-flight message, the proposal arrives even if the router stops waiting.
            true => tokio::spawn(call).map(|it| it.unwrap_or(Err(CallError::NoResponse))).boxed(),
            false => call.boxed(),
        }
    }

    fn query(
        &self,
        shard: ShardId,
        query: Arc<Query>,
    ) -> BoxFuture<'_, Result<QueryResult, CallError>> {
        if self.leader(shard) == Some(self.node) {
            if self.is_deposed(shard) {
                self.state.lock().count_event(Event::DeposedLeaderAskedToRead);
            }
            if self.state.lock().interceptor.bug == Some(Bug::StaleRead) {
                return ready(self.query_local_replica(shard, &query).ok_or(CallError::NoLeader))
                    .boxed();
            }
        }
        self.cluster.query(shard, query)
    }

    fn get_cached_batch(&self, batch: BatchName) -> Option<Batch> {
        self.cluster
            .get_cached_batch(batch)
            .filter(|_| !self.state.lock().interceptor.faults.is_blocking_fetches)
    }

    fn fetch_batches(
        &self,
        shard: ShardId,
        slices: Vec<FetchRange>,
    ) -> BoxFuture<'_, Result<Vec<(Batch, u32)>, FetchError>> {
        let fetch = async move {
            self.wait_while(|faults| faults.is_blocking_fetches).await;
            let result = self.cluster.fetch_batches(shard, slices).await;
            if let Err(FetchError::Freed) = result {
                self.state.lock().count_event(Event::FetchMetFreedBatch);
            }
            result
        };
        fetch.boxed()
    }

    fn topology(&self) -> Arc<Topology> {
        self.cluster.topology()
    }

    fn cluster_version(&self) -> ClusterVersion {
        self.cluster.cluster_version()
    }

    fn local_node_id(&self) -> NodeId {
        self.cluster.local_node_id()
    }

    fn leader(&self, shard: ShardId) -> Option<NodeId> {
        self.cluster.leader(shard)
    }

    fn query_local_replica(&self, shard: ShardId, query: &Query) -> Option<QueryResult> {
        self.cluster.query_local_replica(shard, query)
    }

    fn wait_for_changes(
        &self,
        shard: ShardId,
        after: LogIndex,
    ) -> BoxFuture<'_, Result<Changes, CallError>> {
        self.cluster.wait_for_changes(shard, after)
    }

    fn get_status(&self) -> BoxFuture<'_, ClusterStatus> {
        self.cluster.get_status()
    }

    fn change_catalog(
        &self,
        change: CatalogChange,
    ) -> BoxFuture<'_, Result<(), CatalogChangeError>> {
        self.cluster.change_catalog(change)
    }

    fn subscribe_users(&self) -> watch::Receiver<Arc<Users>> {
        self.cluster.subscribe_users()
    }

    fn confirm_catalog(&self) -> BoxFuture<'_, Option<tokio::time::Instant>> {
        self.cluster.confirm_catalog()
    }

    fn wait_for_latest_catalog(&self) -> BoxFuture<'_, ()> {
        self.cluster.wait_for_latest_catalog()
    }

    fn recover_groups(
        &self,
        confirmation: Option<u64>,
    ) -> BoxFuture<'_, Result<braid_cluster::RecoveryPlan, CatalogChangeError>> {
        self.cluster.recover_groups(confirmation)
    }

    fn compute_digests(&self) -> BoxFuture<'_, Vec<ReplicaDigest>> {
        self.cluster.compute_digests()
    }
}
