//! Commits batches at their partitions' shards, before the home shard orders them.

use std::collections::BTreeMap;
use std::time::Duration;

use braid_protocol::{Batch, BatchName, BatchRef, RequestOutcome, ShardId, ShardRequest, Step};
use futures_util::future::try_join_all;
use tokio::time::Instant;

use super::batch_planner::RoutedBatch;
use crate::error::Error;
use crate::shard_client::ShardClients;

/// How long an unkeyed batch waits for its partition before falling back to the home shard.
const STAGE_TIMEOUT: Duration = Duration::from_secs(1);

/// Commits the batches that belong to shards other than `home`. Returns a reference to each batch
/// for the order records, and the batches to send inline with those records.
pub(crate) async fn stage_batches(
    shard_clients: &ShardClients,
    home: ShardId,
    batches: Vec<RoutedBatch>,
    deadline: Instant,
) -> Result<(Vec<BatchRef>, Vec<Batch>), Error> {
    let mut batch_refs: Vec<BatchRef> = Vec::with_capacity(batches.len());
    let mut inline_batches: Vec<Batch> = Vec::new();
    let mut remote_batches: BTreeMap<ShardId, Vec<(usize, RoutedBatch)>> = BTreeMap::new();
    for (batch_index, routed_batch) in batches.into_iter().enumerate() {
        let inline_index = inline_batches.len() as u32;
        batch_refs.push(match routed_batch.is_shared {
            true => BatchRef::Shared(inline_index),
            false => BatchRef::Inline(inline_index),
        });
        match routed_batch.shard == home {
            true => inline_batches.push(routed_batch.batch),
            false => remote_batches
                .entry(routed_batch.shard)
                .or_default()
                .push((batch_index, routed_batch)),
        }
    }
    let stage_calls = remote_batches.into_iter().map(|(shard, routed_batches)| async move {
        let deadline = match routed_batches.iter().any(|(_, routed_batch)| routed_batch.is_keyed) {
            true => deadline,
            false => deadline.min(Instant::now() + STAGE_TIMEOUT),
        };
        let (batch_indexes, batches): (Vec<usize>, Vec<Batch>) = routed_batches
            .into_iter()
            .map(|(batch_index, routed_batch)| (batch_index, routed_batch.batch))
            .unzip();
        let steps = vec![Step::Stage { home }];
        let shard_request =
            ShardRequest { batch_count: batches.len() as u32, watched_keys: Vec::new(), steps };
        match shard_clients
            .get_or_start(shard)
            .session
            .submit(shard_request, batches, deadline)
            .await
        {
            Ok((_, RequestOutcome::Staged(first_name))) => Ok((first_name, batch_indexes)),
            Ok((_, RequestOutcome::DiskFull)) => Err(Error::DiskFull(shard)),
            // Even if the batches were staged, no order record will reference them.
            _ => Err(Error::Unavailable(shard)),
        }
    });
    for (first_name, batch_indexes) in try_join_all(stage_calls).await? {
        for (ordinal, batch_index) in (first_name.ordinal..).zip(batch_indexes) {
            batch_refs[batch_index] = BatchRef::Staged(BatchName { ordinal, ..first_name });
        }
    }
    Ok((batch_refs, inline_batches))
}
