//! Defines the faults and events by name, and counts how often a run reached each.

use std::collections::BTreeMap;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// The injectable faults. Those from `RouterDies` onward force specific races.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Fault {
    Kill,
    PowerCutOne,
    PowerCutMajority,
    PowerCutAll,
    Pause,
    Isolate,
    OneWay,
    Bridge,
    Delay,
    ResetConnections,
    LoseReplies,
    ClockForward,
    ClockBack,
    FlipBits,
    TruncateLog,
    WipeDisk,
    FullDisk,
    FailSync,
    RollingRestart,
    Churn,
    SlowDisk,
    HangDisk,
    RollBack,
    Join,
    Drain,
    Remove,
    RouterDies,
    SlowOrder,
    SlowFetch,
    SlowReply,
    DeposeLeader,
    CrashInRepair,
    CrashInSnapshot,
    CompactInRepair,
    RouterDiesInTransaction,
    LeaderDiesInTransaction,
    DeadLetterMoverDies,
    StrandRouter,
    CrashInReplay,
    StaleVoter,
    RollBackVoter,
}

impl Fault {
    pub fn needs_queues(self) -> bool {
        matches!(
            self,
            Self::RouterDiesInTransaction
                | Self::LeaderDiesInTransaction
                | Self::DeadLetterMoverDies
                | Self::StrandRouter
        )
    }

    /// Whether a single-node cluster can recover from this fault.
    pub fn supports_single_node(self) -> bool {
        use Fault::*;
        matches!(
            self,
            Kill | PowerCutOne
                | PowerCutMajority
                | PowerCutAll
                | Pause
                | LoseReplies
                | ClockForward
                | ClockBack
                | FullDisk
                | FailSync
                | RollingRestart
                | Churn
                | SlowDisk
                | HangDisk
        )
    }
}

/// An event that was observed, as opposed to a fault that was injected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Event {
    RouterDiedBetweenSteps,
    FenceOvertookOrder,
    DeliveryRacedTrim,
    FetchMetFreedBatch,
    SessionExpiredInDoubt,
    DeposedLeaderAskedToRead,
    CrashInJointMembership,
    CrashInSnapshotTransfer,
    SnapshotDuringCompaction,
    RouterStrandedWithLocks,
    LeaderDiedDuringReplay,
    StaleVoterMetEmptyReplica,
    RetryOfAppliedProposal,
    ProposalOutOfSequence,
    LayoutChangedUnderWrite,
    IdempotentRetryOfAppliedWrite,
    AckHeldBackByFailedWrite,
    PowerCutInWrite,
    SyncFailureStoppedNode,
    DamageRepaired,
    ReplicaReplaced,
    RollbackDetected,
    GrewFromOneNode,
    NodeDrained,
    NodeRemoved,
    ClockDistrusted,
    WriteRefusedOnFullDisk,
    SnapshotSent,
    Compaction,
    BatchFreed,
    SharedExtentCompacted,
}

/// Names a row of the coverage report.
pub trait CoverageKey {
    fn name(&self) -> String;
}

impl<T: ValueEnum> CoverageKey for T {
    fn name(&self) -> String {
        self.to_possible_value().map(|it| it.get_name().to_owned()).unwrap_or_default()
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Coverage(BTreeMap<String, u64>);

impl Coverage {
    pub fn add_count(&mut self, key: impl CoverageKey, count: usize) {
        if count > 0 {
            *self.0.entry(key.name()).or_default() += count as u64;
        }
    }

    pub fn get_count(&self, key: &impl CoverageKey) -> u64 {
        self.0.get(&key.name()).copied().unwrap_or_default()
    }
}
