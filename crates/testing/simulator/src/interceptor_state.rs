//! The faults that the runner configures for the interceptors, and what the interceptors observed.

use std::collections::{BTreeMap, BTreeSet};

use braid_protocol::{
    BatchRef, LogIndex, NodeId, RequestOutcome, SessionId, SessionRequest, ShardId, Step,
};
use clap::ValueEnum;

use crate::crash_points::{CrashPoint, CrashTiming, DeadLetterTracker};

/// A bug to inject, to verify that the checks detect it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Bug {
    /// The disks stop syncing shortly before a power cut.
    SkippedFsync,
    /// A proposal whose reply was lost is retried under a new session.
    RetryAppliedTwice,
    /// A node that believes it is the leader reads without the read barrier.
    StaleRead,
    /// A transaction's commit decision is deleted before its other home shards have finished.
    EarlyForget,
}

/// The point at which the interceptor blocks a router's request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Breakpoint {
    /// Before an order record whose batches were staged in another shard.
    OrderRecord,
    /// Before the reply to a session request that was applied.
    Reply,
    /// At a crash point of a transaction.
    CrashPoint(CrashPoint),
}

impl Breakpoint {
    pub fn is_hit_before_apply(
        self,
        session_request: &SessionRequest,
        dead_letters: &DeadLetterTracker,
    ) -> bool {
        match self {
            Self::OrderRecord => find_staging_shard(session_request).is_some(),
            Self::Reply => false,
            Self::CrashPoint(it) => {
                it.timing == CrashTiming::Before
                    && session_request
                        .requests
                        .iter()
                        .any(|request| it.matches_request(request, dead_letters))
            }
        }
    }

    pub fn is_hit_after_apply(
        self,
        session_request: &SessionRequest,
        outcomes: &[RequestOutcome],
        dead_letters: &DeadLetterTracker,
    ) -> bool {
        let mut applied_requests =
            (session_request.requests.iter().zip(outcomes)).filter(|(_, outcome)| {
                matches!(outcome, RequestOutcome::Executed(_) | RequestOutcome::Begun(..))
            });
        match self {
            Self::OrderRecord => false,
            Self::Reply => true,
            Self::CrashPoint(it) => {
                it.timing == CrashTiming::After
                    && applied_requests
                        .any(|(request, _)| it.matches_request(request, dead_letters))
            }
        }
    }
}

/// A breakpoint that was hit. It blocks the requests of the router on `node` to `shard`.
#[derive(Clone, Copy)]
pub struct BreakpointHit {
    pub node: NodeId,
    pub shard: ShardId,
    /// The shard that stores the order record's batches.
    pub partition: Option<ShardId>,
}

/// The faults that the runner has configured for the interceptors.
#[derive(Default)]
pub struct InjectedFaults {
    pub breakpoint: Option<Breakpoint>,
    pub hit: Option<BreakpointHit>,
    pub replies_to_drop: u32,
    pub is_blocking_fetches: bool,
    pub has_delayed: bool,
}

pub type SessionRequestId = (ShardId, SessionId, u64);

#[derive(Default)]
pub struct InterceptorState {
    pub faults: InjectedFaults,
    pub bug: Option<Bug>,
    /// The maximum number of batches in any proposal.
    pub max_batch_count: usize,
    /// For each shard, the highest log index of a request that was acknowledged to a router.
    pub acknowledged_indexes: BTreeMap<ShardId, LogIndex>,
    pub dead_letters: DeadLetterTracker,
    /// Session requests that were applied, but whose replies were dropped.
    pub dropped_replies: BTreeSet<SessionRequestId>,
}

pub fn find_staging_shard(session_request: &SessionRequest) -> Option<ShardId> {
    session_request.requests.iter().flat_map(|request| &request.steps).find_map(|step| {
        let Step::Order(order) = step else { return None };
        order.placement.slices.iter().find_map(|slice| match slice.batch {
            BatchRef::Staged(name) => Some(name.shard),
            BatchRef::Inline(_) | BatchRef::Shared(_) => None,
        })
    })
}
