//! Deletes the rows that removals have left behind, in paced steps.

use std::sync::Arc;

use braid_protocol::{Action, Query, QueryResult, ShardId};
use braid_state_machine::MAX_RECLAMATION_BACKLOG;

use super::pacing::{BacklogCounters, MAX_PAUSE_FACTOR, PacedStep};
use super::propose_action;
use crate::shard_client::ShardClients;

/// The pause factor of reclamation falls by one for each increase of its backlog by this many tasks.
const TASKS_PER_PAUSE_DECREMENT: u32 = 8;

/// Runs one reclamation step. The pause after it shrinks as the backlog grows beyond its value in
/// `lowest_backlogs`, so one large deletion is paced, and a sustained load cannot outrun it.
pub(super) async fn reclaim_rows(
    shard_clients: Arc<ShardClients>,
    shard: ShardId,
    lowest_backlogs: BacklogCounters,
) -> bool {
    let shards = shard_clients.shards();
    let Some(QueryResult::ReclamationBacklog(backlog @ 1..)) =
        shards.query_local_replica(shard, &Query::ReclamationBacklog)
    else {
        lowest_backlogs.lock().remove(&shard);
        return false;
    };
    let lowest_backlog = *(lowest_backlogs.lock().entry(shard))
        .and_modify(|lowest_backlog| *lowest_backlog = backlog.min(*lowest_backlog))
        .or_insert(backlog);
    let step = PacedStep::start(shards, shard);
    let is_applied = propose_action(shards, shard, Action::Reclaim).await.is_some();
    step.pause_if_busy(1, compute_reclamation_pause_factor(backlog, lowest_backlog)).await;
    is_applied
}

fn compute_reclamation_pause_factor(backlog: u32, lowest_backlog: u32) -> u32 {
    match backlog {
        // The count has saturated, so its growth is unknown.
        MAX_RECLAMATION_BACKLOG.. => 0,
        _ => {
            MAX_PAUSE_FACTOR.saturating_sub((backlog - lowest_backlog) / TASKS_PER_PAUSE_DECREMENT)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reclamation_pause_shrinks_only_when_backlog_grows_or_saturates() {
        let cases = [(1, 1), (100, 100), (33, 1), (57, 1), (MAX_RECLAMATION_BACKLOG, 510)];
        let pause_factors =
            cases.map(|(backlog, lowest)| compute_reclamation_pause_factor(backlog, lowest));
        assert_eq!(pause_factors, [7, 7, 3, 0, 0]);
    }
}
