//! Computes the replication lag of a group's replicas, for the cluster status.

use std::collections::BTreeMap;

use braid_protocol::LogIndex;
use serde::{Deserialize, Serialize};

use super::{get_log_length, get_matched_count};
use crate::CallError;
use crate::identity::RaftId;
use crate::raft::Metrics;
use crate::replica::Replica;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ReplicationLag {
    pub term: u64,
    pub applied: LogIndex,
    /// The lag in log entries. It is at least 1 for a learner, which is not yet a voter.
    pub lag_by_replica: BTreeMap<RaftId, u64>,
}

impl ReplicationLag {
    pub fn from_metrics(replica: &Replica, metrics: &Metrics) -> Self {
        let lag_by_replica = metrics.replication.iter().flat_map(BTreeMap::keys).map(|&id| {
            let voter_sets = metrics.committed_membership_config.get_joint_config();
            let is_learner = !voter_sets.iter().all(|voters| voters.contains(&id));
            (
                id,
                get_log_length(metrics)
                    .saturating_sub(get_matched_count(metrics, id))
                    .max(is_learner.into()),
            )
        });
        let applied = *replica.state.applied_index.borrow();
        Self { term: metrics.current_term, applied, lag_by_replica: lag_by_replica.collect() }
    }
}

pub(crate) fn get_replication_lag(replica: &Replica) -> Result<ReplicationLag, CallError> {
    let metrics = replica.metrics();
    metrics
        .state
        .is_leader()
        .then(|| ReplicationLag::from_metrics(replica, &metrics))
        .ok_or(CallError::NoLeader)
}
