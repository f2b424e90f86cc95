//! Turns the home shards' outputs into responses: reserves memory, and fetches the entries.

use std::sync::Arc;

use braid_cluster::FetchError;
use braid_protocol::{CommandAccess, Output};
use tokio::time::{Instant, timeout_at};

use super::executor::PipelineExecutor;
use crate::error::Error;
use crate::read::{
    CHUNK_BYTES, PartitionError, ReadLimit, estimate_memory_bytes, resolve_outputs,
    select_chunk_bytes, split_first_chunk,
};
use crate::response::{ChunkedRead, Response, take_last_result};
use crate::shard_client::ObservedIndexes;

#[derive(Default)]
pub(crate) struct PipelineResult {
    /// One result per request.
    pub results: Vec<Result<Response, Error>>,
    pub observed_indexes: ObservedIndexes,
    /// A batch was trimmed and freed after the home shard returned its extent and before the fetch.
    pub has_freed_batch: bool,
}

impl PipelineResult {
    /// Returns the result of a pipeline that had one request.
    pub fn into_single_result(self) -> Result<Response, Error> {
        take_last_result(self.results)?
    }
}

impl PipelineExecutor {
    /// Fetches the entries that each request's output references.
    pub async fn fetch_entries(
        &self,
        results: Vec<Result<(CommandAccess, Output), Error>>,
        read_limit: ReadLimit,
        deadline: Instant,
    ) -> PipelineResult {
        self.metrics.record_results(&results);
        let mut outputs: Vec<Output> = Vec::with_capacity(results.len());
        let (chunk_bytes, mut bytes, mut has_delivery) =
            (select_chunk_bytes(&self.memory_pool), 0, false);
        let slots = results.into_iter().map(|result| {
            result.map(|(access, mut output)| {
                let mut chunked_read = None;
                if read_limit == ReadLimit::FirstChunk && !output.extents.is_empty() {
                    // A delivery cannot be retried, so it is chunked only above `CHUNK_BYTES`.
                    let first_chunk_bytes =
                        if access == CommandAccess::Read { chunk_bytes } else { CHUNK_BYTES };
                    chunked_read = split_first_chunk(
                        &mut output,
                        first_chunk_bytes.saturating_sub(bytes),
                        chunk_bytes,
                    );
                    bytes += output.extents.iter().map(estimate_memory_bytes).sum::<u64>();
                    has_delivery |= access != CommandAccess::Read;
                }
                outputs.push(output);
                (access, chunked_read)
            })
        });
        let mut slots: Vec<Result<PendingFetch, Error>> = slots.collect();
        let queue_deadline = self.shard_clients.request_timeout().queue_deadline(deadline);
        let reservation = match bytes {
            0 => None,
            _ => {
                match Box::pin(timeout_at(queue_deadline, self.memory_pool.reserve(bytes))).await {
                    Ok(acquired) => acquired.map(Arc::new),
                    Err(_) if has_delivery => None,
                    Err(_) => {
                        reject_reads(&mut slots, &mut outputs);
                        None
                    }
                }
            }
        };
        let mut responses =
            resolve_outputs(&self.shard_clients, outputs, deadline).await.into_iter();
        let mut has_freed_batch = false;
        let results = slots.into_iter().filter_map(|slot| match slot {
            Err(error) => Some(Err(error)),
            Ok((access, chunked_read)) => Some(match responses.next()? {
                Ok(mut response) => {
                    (response.entries.remaining_chunks, response.entries.reservation) =
                        (chunked_read, reservation.clone());
                    Ok(response)
                }
                Err(PartitionError { shard, cause }) => {
                    has_freed_batch |= cause == FetchError::Freed;
                    Err(match access {
                        CommandAccess::Read => Error::Unavailable(shard),
                        _ => Error::Unknown(shard),
                    })
                }
            }),
        });
        PipelineResult {
            results: results.collect(),
            observed_indexes: ObservedIndexes::new(),
            has_freed_batch,
        }
    }
}

/// The access of a request whose entries are not fetched yet, and the part after its first chunk.
type PendingFetch = (CommandAccess, Option<Box<ChunkedRead>>);

/// Fails the requests that have entries to fetch. `outputs` has one item per `Ok` item of `slots`.
fn reject_reads(slots: &mut [Result<PendingFetch, Error>], outputs: &mut Vec<Output>) {
    let mut slots = slots.iter_mut().filter(|slot| slot.is_ok());
    outputs.retain(|output| match slots.next() {
        Some(slot) if !output.extents.is_empty() || matches!(slot, Ok((_, Some(_)))) => {
            *slot = Err(Error::Busy);
            false
        }
        _ => true,
    });
}
