//! Defines the crash points of a transaction, and matches shard requests against them.

use std::time::Duration;

use braid_protocol::{Key, RequestOutcome, ShardRequest, Step, TransactionId, TransactionStep};
use braid_state_machine::LOCK_LEASE_TTL;

use crate::coverage::CoverageKey;

/// A [`TransactionStep`], with `Finish` split into `Finish` and `Abort` by its `commit` flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionStage {
    Begin,
    Join,
    Prepare,
    Import,
    Renew,
    Commit,
    Finish,
    Abort,
    Forget,
}

impl TransactionStage {
    /// For a rare stage, returns the stage to delay in order to trigger it, and the delay.
    pub fn get_trigger_delay(self) -> Option<(Self, Duration)> {
        match self {
            Self::Renew => Some((Self::Join, LOCK_LEASE_TTL / 2)),
            // Renewals queue behind the delayed commit, so the lease expires.
            Self::Abort => Some((Self::Commit, LOCK_LEASE_TTL * 5 / 4)),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CrashTarget {
    /// The node that sends the step.
    Router,
    /// The leader of the shard that receives the step.
    Leader,
    /// The dead-letter mover: the node that sends a step of a dead-letter transaction.
    Mover,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CrashTiming {
    /// The step is about to be sent.
    Before,
    /// The step has been applied, but its router has not received the reply.
    After,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CrashPoint {
    pub target: CrashTarget,
    pub timing: CrashTiming,
    pub stage: TransactionStage,
}

impl CrashPoint {
    pub fn list_for_target(target: CrashTarget) -> Vec<Self> {
        use TransactionStage::*;
        let stages: &[_] = match target {
            CrashTarget::Mover => &[Begin, Join, Prepare, Commit, Finish, Forget],
            _ => &[Begin, Join, Prepare, Import, Renew, Commit, Finish, Abort, Forget],
        };
        let build_points = |&stage| {
            [CrashTiming::Before, CrashTiming::After].map(|timing| Self { target, timing, stage })
        };
        stages.iter().flat_map(build_points).collect()
    }

    pub fn list_all() -> Vec<Self> {
        [CrashTarget::Router, CrashTarget::Leader, CrashTarget::Mover]
            .map(Self::list_for_target)
            .concat()
    }

    pub fn matches_request(self, request: &ShardRequest, dead_letters: &DeadLetterTracker) -> bool {
        get_stage(request).is_some_and(|(stage, _)| stage == self.stage)
            && (self.target != CrashTarget::Mover || dead_letters.is_dead_letter_request(request))
    }
}

impl CoverageKey for CrashPoint {
    fn name(&self) -> String {
        format!("{:?}-died-{:?}-{:?}", self.target, self.timing, self.stage).to_lowercase()
    }
}

/// Returns the stage and transaction ID of `request`. `Begin` has no ID yet.
pub fn get_stage(request: &ShardRequest) -> Option<(TransactionStage, Option<TransactionId>)> {
    let Some(Step::Transaction(step)) = request.steps.first() else { return None };
    let (stage, id) = match *step {
        TransactionStep::Begin { .. } => return Some((TransactionStage::Begin, None)),
        TransactionStep::Join { id, .. } => (TransactionStage::Join, id),
        TransactionStep::Prepare(id) => (TransactionStage::Prepare, id),
        TransactionStep::Import { id, .. } => (TransactionStage::Import, id),
        TransactionStep::Renew(id) => (TransactionStage::Renew, id),
        TransactionStep::Commit(id) => (TransactionStage::Commit, id),
        TransactionStep::Finish { id, commit: true } => (TransactionStage::Finish, id),
        TransactionStep::Finish { id, commit: false } => (TransactionStage::Abort, id),
        TransactionStep::Forget(id) => (TransactionStage::Forget, id),
    };
    Some((stage, Some(id)))
}

/// Tracks the transactions that move dead letters. During fault injection, no other transaction
/// locks the task stream or its dead-letter stream.
#[derive(Default)]
pub struct DeadLetterTracker {
    pub keys: Vec<Key>,
    transaction_ids: Vec<TransactionId>,
}

impl DeadLetterTracker {
    fn is_dead_letter_request(&self, request: &ShardRequest) -> bool {
        match request.steps.first() {
            Some(Step::Transaction(TransactionStep::Begin { keys, .. })) => {
                keys.iter().flatten().any(|key| self.keys.contains(key))
            }
            _ => get_stage(request)
                .and_then(|(_, id)| id)
                .is_some_and(|id| self.transaction_ids.contains(&id)),
        }
    }

    pub fn record_outcome(&mut self, request: &ShardRequest, outcome: &RequestOutcome) {
        if let RequestOutcome::Begun(id, _) = outcome
            && self.is_dead_letter_request(request)
        {
            self.transaction_ids.push(*id);
        }
    }
}
