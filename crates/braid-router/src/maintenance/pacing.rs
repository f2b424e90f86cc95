//! Limits background work to a small share of the time while clients write to its shard.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use braid_cluster::Shards;
use braid_protocol::{LogIndex, Query, QueryResult, ShardId};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

/// While clients write to a shard, a paced step is followed by a pause of this many times its
/// duration.
pub(super) const MAX_PAUSE_FACTOR: u32 = 7;
/// Limits the pause after a step that waited for an election or a timeout.
const MAX_PAUSE: Duration = Duration::from_secs(1);

/// One value for each shard that has a backlog.
pub(super) type BacklogCounters = Arc<Mutex<BTreeMap<ShardId, u32>>>;

/// A maintenance step in progress, which yields to the clients of its shard afterwards.
pub(super) struct PacedStep<'a> {
    shards: &'a dyn Shards,
    shard: ShardId,
    started_at: Instant,
    start_index: LogIndex,
}

impl<'a> PacedStep<'a> {
    pub fn start(shards: &'a dyn Shards, shard: ShardId) -> Self {
        let start_index = get_applied_index(shards, shard);
        Self { shards, shard, started_at: Instant::now(), start_index }
    }

    /// Sleeps for `pause_factor` times the step's duration, if the shard applied more than
    /// `own_entry_count` log entries during the step.
    pub async fn pause_if_busy(self, own_entry_count: u64, pause_factor: u32) {
        if get_applied_index(self.shards, self.shard).0 > self.start_index.0 + own_entry_count {
            sleep((self.started_at.elapsed() * pause_factor).min(MAX_PAUSE)).await;
        }
    }
}

fn get_applied_index(shards: &dyn Shards, shard: ShardId) -> LogIndex {
    match shards.query_local_replica(shard, &Query::Requests(Vec::new())) {
        Some(QueryResult::Requests(index, _)) => index,
        _ => LogIndex::default(),
    }
}
