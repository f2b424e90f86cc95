//! Resolves the extents that home shards returned into entries, fetching partitions concurrently.

use std::collections::BTreeMap;

use braid_cluster::{FetchError, FetchRange};
use braid_protocol::{Batch, BatchSlice, Output, ShardId};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout_at};

use crate::error::Error;
use crate::response::{Entries, Response, take_last_result};
use crate::shard_client::ShardClients;
use crate::timeout::RETRY_DELAY;

/// A fetch call stops adding ranges once it has reached this size.
const MAX_FETCH_BYTES: u32 = 2 << 20;

/// A slice's batch and its offset in that batch, or the error from the shard that stores it.
type FetchResult = Result<(Batch, u32), PartitionError>;

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("failed to fetch entries from shard {shard}: {cause}")]
pub struct PartitionError {
    pub shard: ShardId,
    pub cause: FetchError,
}

/// Returns one result per output. An output fails if any of its entries cannot be fetched.
pub(crate) async fn resolve_outputs(
    shard_clients: &ShardClients,
    outputs: Vec<Output>,
    deadline: Instant,
) -> Vec<Result<Response, PartitionError>> {
    let mut fetch_results: Vec<FetchResult> = Vec::new();
    let mut uncached_by_shard: BTreeMap<ShardId, Vec<(usize, &BatchSlice)>> = BTreeMap::new();
    for slice in outputs.iter().flat_map(iter_batch_slices) {
        let shard = slice.batch.shard;
        fetch_results.push(
            shard_clients
                .shards()
                .get_cached_batch(slice.batch)
                .map(|batch| (batch, slice.start))
                .ok_or_else(|| {
                    uncached_by_shard.entry(shard).or_default().push((fetch_results.len(), slice));
                    PartitionError { shard, cause: FetchError::Unreachable }
                }),
        );
    }
    if !uncached_by_shard.is_empty() {
        let deadline = shard_clients.request_timeout().completion_deadline(deadline);
        let calls = uncached_by_shard.iter().map(|(&shard, indexed_slices)| {
            fetch_from_shard(shard_clients, shard, indexed_slices, deadline)
        });
        for (results, indexed_slices) in
            join_all(calls).await.into_iter().zip(uncached_by_shard.values())
        {
            indexed_slices
                .iter()
                .zip(results)
                .for_each(|(&(result_index, _), result)| fetch_results[result_index] = result);
        }
    }
    let mut fetch_results = fetch_results.into_iter();
    (outputs.into_iter())
        .map(|output| {
            let output_slices: Vec<FetchResult> =
                fetch_results.by_ref().take(iter_batch_slices(&output).count()).collect();
            let output_slices = output_slices.into_iter().collect::<Result<_, PartitionError>>()?;
            let entries =
                Entries::from_extents(&output.extents, output_slices, output.reply.is_descending());
            Ok(Response::new(output.reply, entries))
        })
        .collect()
}

/// Resolves the single `output` of a read. A failure is reported as safe to retry.
pub(crate) async fn resolve_read_output(
    shard_clients: &ShardClients,
    output: Output,
    deadline: Instant,
) -> Result<Response, Error> {
    let result = take_last_result(resolve_outputs(shard_clients, vec![output], deadline).await)?;
    result.map_err(|error| Error::Unavailable(error.shard))
}

fn iter_batch_slices(output: &Output) -> impl Iterator<Item = &BatchSlice> {
    output.extents.iter().flat_map(|extent| &extent.placement.slices)
}

/// Returns one result per slice. Each successful call restarts the timeout, so a large fetch fails
/// only when it stops making progress.
async fn fetch_from_shard(
    shard_clients: &ShardClients,
    shard: ShardId,
    indexed_slices: &[(usize, &BatchSlice)],
    mut deadline: Instant,
) -> Vec<FetchResult> {
    let mut results: Vec<FetchResult> = Vec::with_capacity(indexed_slices.len());
    while results.len() < indexed_slices.len() {
        let mut bytes: u32 = 0;
        let ranges = indexed_slices[results.len()..].iter().map_while(|(_, slice)| {
            let has_capacity = bytes < MAX_FETCH_BYTES;
            bytes = bytes.saturating_add(slice.size_bytes);
            let positions = slice.start..slice.start + slice.count;
            has_capacity.then_some(FetchRange { batch: slice.batch, positions })
        });
        let cause = match timeout_at(
            deadline,
            shard_clients.shards().fetch_batches(shard, ranges.collect()),
        )
        .await
        {
            Ok(Ok(batches)) => {
                results.extend(batches.into_iter().map(Ok));
                deadline = shard_clients.new_deadline();
                continue;
            }
            Ok(Err(FetchError::Unreachable)) if Instant::now() < deadline => {
                sleep(RETRY_DELAY).await;
                continue;
            }
            Ok(Err(cause)) => cause,
            Err(_) => FetchError::Unreachable,
        };
        results.resize(indexed_slices.len(), Err(PartitionError { shard, cause }));
    }
    results
}
