//! Frees the batches that no stream references.

use std::sync::Arc;

use braid_cluster::Shards;
use braid_protocol::{Action, ProposalOutcome, Query, QueryResult, ShardId};
use futures_util::future::join_all;
use tokio::time::timeout;

use super::pacing::{BacklogCounters, MAX_PAUSE_FACTOR, PacedStep};
use super::propose_action;
use crate::shard_client::ShardClients;
use crate::timeout::SHARD_CALL_TIMEOUT;

/// A garbage collection step that processed at least this many batches is repeated immediately.
const MIN_BATCHES_TO_CONTINUE: usize = 1024;
/// The pause factor of garbage collection falls by one after this many consecutive full steps.
const STEPS_PER_PAUSE_DECREMENT: u32 = 128;

/// Runs one garbage collection step, and pauses if another one must follow.
pub(super) async fn collect_garbage_with_pause(
    shard_clients: Arc<ShardClients>,
    shard: ShardId,
    full_step_counts: BacklogCounters,
) -> bool {
    let step = PacedStep::start(shard_clients.shards(), shard);
    if !collect_garbage(shard_clients.clone(), shard).await {
        full_step_counts.lock().remove(&shard);
        return false;
    }
    let step_count = *(full_step_counts.lock().entry(shard))
        .and_modify(|step_count| *step_count = step_count.saturating_add(1))
        .or_insert(1);
    // The shard logs a `Free` for each home shard, and its own `Fence` and `Freed`.
    let own_entry_count = shard_clients.topology().home_shards().len() as u64 + 2;
    let pause_factor = MAX_PAUSE_FACTOR.saturating_sub(step_count / STEPS_PER_PAUSE_DECREMENT);
    step.pause_if_busy(own_entry_count, pause_factor).await;
    true
}

async fn collect_garbage(shard_clients: Arc<ShardClients>, shard: ShardId) -> bool {
    let topology = shard_clients.topology();
    let homes = topology
        .home_shards()
        .iter()
        .map(|&home| collect_garbage_for_home(shard_clients.shards(), shard, home));
    join_all(homes)
        .await
        .into_iter()
        .flatten()
        .any(|batch_count| batch_count >= MIN_BATCHES_TO_CONTINUE)
}

/// Runs one step for the batches that `shard` stores for `home`. Returns the number processed.
async fn collect_garbage_for_home(
    shards: &dyn Shards,
    shard: ShardId,
    home: ShardId,
) -> Option<usize> {
    // Any applied prefix of the log yields a valid fence, so the local replica is sufficient.
    let QueryResult::Fence(fence) =
        shards.query_local_replica(shard, &Query::NextFence { home })?
    else {
        return None;
    };
    if fence.staged.is_empty() {
        let query = Query::HasGarbage(shard);
        let query_result = match shards.query_local_replica(home, &query) {
            Some(query_result) => query_result,
            None => {
                timeout(SHARD_CALL_TIMEOUT, shards.query(home, Arc::new(query))).await.ok()?.ok()?
            }
        };
        (query_result == QueryResult::Flag(true)).then_some(())?;
    }
    let (below, staged_count) = (fence.below, fence.staged.len());
    let ProposalOutcome::Garbage(garbage) =
        propose_action(shards, home, Action::Fence(fence)).await?
    else {
        return None;
    };
    let processed_count = staged_count + garbage.len();
    propose_action(shards, shard, Action::Free { home, below, garbage: garbage.clone() }).await?;
    if !garbage.is_empty() {
        propose_action(shards, home, Action::Freed(garbage)).await?;
    }
    Some(processed_count)
}
