//! Purges a replica's log, and prevents a stalled follower from blocking the purge.
//!
//! openraft defers a purge while any append stream is behind its index. A per-append timeout would
//! not catch a follower that is only slower than the write rate, and would fail large entries on
//! slow links. So the timeout applies to the purge: a follower must pass the purge index in time,
//! or its stream is aborted and it receives a snapshot.

use openraft::LogIdOptionExt;

use super::{ControllerContext, get_matched_count};
use crate::config::TICKS_PER_TIMEOUT;

const PURGE_TIMEOUT_TICKS: u32 = 4 * TICKS_PER_TIMEOUT;

#[derive(Default)]
pub(super) struct LogPurger {
    /// Its `index` is fixed while it waits, or a lagging follower might never pass it.
    pending: Option<PendingPurge>,
}

struct PendingPurge {
    index: u64,
    waited_ticks: u32,
}

impl LogPurger {
    /// Must be called once per tick.
    pub async fn purge_if_due(&mut self, context: &ControllerContext<'_>) {
        let (replica_state, metrics) = (&context.replica.state, context.metrics);
        let followers = metrics.replication.as_ref();
        replica_state
            .append_streams
            .lock()
            .retain(|id, _| followers.is_some_and(|it| it.contains_key(id)));
        let committed_index = metrics.local_committed.index().unwrap_or(0);
        (replica_state.repairs.lock())
            .update_progress(committed_index, |id| Some(followers?.get(&id)?.next_index()));

        self.pending.take_if(|purge| metrics.purged.index() >= Some(purge.index));
        if let Some(purge) = self.pending.take_if(|it| it.waited_ticks >= PURGE_TIMEOUT_TICKS) {
            let streams = replica_state.append_streams.lock();
            let blocking_streams =
                streams.iter().filter(|&(&id, _)| get_matched_count(metrics, id) <= purge.index);
            return blocking_streams.for_each(|(_, stream)| stream.abort());
        }
        if self.pending.is_none() {
            let next_indexes =
                followers.into_iter().flatten().map(|(_, last_log_id)| last_log_id.next_index());
            let due_index = replica_state.group.get_purge_index(next_indexes.min());
            let index = due_index
                .and_then(|it| replica_state.repairs.lock().limit_purge(&replica_state.group, it));
            self.pending = index.map(|index| PendingPurge { index, waited_ticks: 0 });
        }
        if let Some(purge) = &mut self.pending {
            purge.waited_ticks += 1;
            // Retried on every tick, because openraft may not have seen the newest checkpoint yet.
            let _ = context.replica.raft.trigger().purge_log(purge.index).await;
        }
    }
}
