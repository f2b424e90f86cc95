//! Copies the entries that have outlived their shared batches into one batch per stream.

use std::sync::Arc;

use braid_protocol::{
    Action, Batch, BatchBuilder, Compaction, CompactionTask, Output, Proposal, Query, QueryResult,
    Reply, ShardId,
};

use super::pacing::{MAX_PAUSE_FACTOR, PacedStep};
use super::propose_with_timeout;
use crate::read::resolve_read_output;
use crate::shard_client::ShardClients;

/// Runs one step. Returns whether it compacted any stream.
pub(super) async fn compact_streams(shard_clients: Arc<ShardClients>, shard: ShardId) -> bool {
    let shards = shard_clients.shards();
    let Some(QueryResult::CompactionTasks(tasks)) =
        shards.query_local_replica(shard, &Query::CompactionTasks)
    else {
        return false;
    };
    if tasks.is_empty() {
        return false;
    }
    let step = PacedStep::start(shards, shard);
    let Some(batches) = copy_entries(&shard_clients, &tasks).await else { return false };
    let action = Action::Compact(tasks.into_iter().map(Compaction::from).collect());
    let proposal = Proposal { action, batches };
    let is_applied = propose_with_timeout(shards, shard, proposal).await.is_some();
    step.pause_if_busy(1, MAX_PAUSE_FACTOR).await;
    is_applied
}

/// Returns one batch for each of `tasks` that has extents.
async fn copy_entries(
    shard_clients: &ShardClients,
    tasks: &[CompactionTask],
) -> Option<Vec<Batch>> {
    let extents = tasks.iter().flat_map(|task| task.extents.iter().cloned()).collect();
    let (output, deadline) = (Output { reply: Reply::Ok, extents }, shard_clients.new_deadline());
    let response = resolve_read_output(shard_clients, output, deadline).await.ok()?;
    let mut entries = response.entries.iter();
    let build_batch = |task: &CompactionTask| {
        let mut builder = BatchBuilder::default();
        for _ in task.extents.iter().flat_map(|extent| 0..extent.entry_count()) {
            builder.push_encoded(entries.next()?.1);
        }
        Some(builder.finish())
    };
    tasks.iter().filter(|task| !task.extents.is_empty()).map(build_batch).collect()
}
