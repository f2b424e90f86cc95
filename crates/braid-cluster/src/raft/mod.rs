//! The openraft integration: type configuration, log store, state machine and network.

mod committed;
#[cfg(test)]
mod conformance_tests;
mod log;
mod network;
pub(crate) mod notifications;
mod pacing;
mod pipeline;
mod repair;
mod single_voter;
mod snapshot;
mod snapshot_receiver;
mod state;

use std::time::Duration;

use openraft::{SnapshotPolicy, StepDownPolicy};

use crate::config::{LEASE_TICKS, TICKS_PER_TIMEOUT};
use crate::identity::RaftId;
use crate::messages::raft_types::{TypeConfig, Voters};
pub(crate) use log::LogStore;
pub(crate) use network::RaftClientFactory;
pub(crate) use repair::PROGRESS_TIMEOUT;
pub(crate) use single_voter::advance_to_next_epoch;
pub(crate) use snapshot::{Snapshot, SnapshotData, SnapshotOffer};
pub(crate) use snapshot_receiver::receive_chunks;
pub(crate) use state::{ReplicaState, ReplicaStateMachine};

pub(crate) type Raft = openraft::Raft<TypeConfig, ReplicaStateMachine>;
pub(crate) type Metrics = openraft::RaftMetrics<TypeConfig>;

/// Whether `is_counted` holds for a majority of each set of voters.
pub(crate) fn has_majority(voter_sets: &[Voters], is_counted: impl Fn(RaftId) -> bool) -> bool {
    let count_matching = |voters: &Voters| voters.iter().filter(|&&id| is_counted(id)).count();
    !voter_sets.is_empty()
        && voter_sets.iter().all(|voters| count_matching(voters) > voters.len() / 2)
}

/// Builds the openraft config for a group whose controller runs once per `tick_interval`.
pub(crate) fn build_raft_config(tick_interval: Duration) -> openraft::Config {
    let tick_ms = tick_interval.as_millis() as u64;
    openraft::Config {
        // The replica controller triggers heartbeats, so that all groups share one wake-up.
        enable_heartbeat: false,
        heartbeat_interval: tick_ms,
        heartbeat_min_interval: Some(tick_ms / 2),
        // The replica controller starts elections, so these only set the leader lease and the
        // timeouts of votes and leadership transfers.
        enable_elect: false,
        election_timeout_min: u64::from(TICKS_PER_TIMEOUT) * tick_ms,
        election_timeout_max: u64::from(LEASE_TICKS) * tick_ms,
        enable_pre_vote: Some(true),
        // A restarted leader would raise its term without a pre-vote, and depose its successor.
        enable_leader_restore: Some(false),
        // A leader transfers leadership before its removal, and the watcher wakes on every append.
        removed_leader_step_down: StepDownPolicy::Never,
        // The storage decides when to checkpoint and how far to purge.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        // A follower whose rollback was too short to be detected would otherwise never catch up.
        allow_log_reversion: Some(true),
        max_payload_entries: 1024,
        api_channel_size: Some(8 << 10),
        backoff: Some("10ms 20ms ...200ms".to_owned()),
        ..openraft::Config::default()
    }
}
