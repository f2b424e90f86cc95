//! Fetches a large read in chunks.
//!
//! Invariant: the chunks add up to the reply at the time that the read ran, or one of them fails.
//! Batches are immutable, and a range whose extents are listed later can only have lost entries.

use std::mem;

use braid_memory::MemoryPool;
use braid_protocol::command::{StreamOp, Tail, TailSelection};
use braid_protocol::reply::UnlistedRange;
use braid_protocol::{Command, EntryId, Extent, Output, Reply};

use super::fetch::{PartitionError, resolve_outputs};
use crate::error::Error;
use crate::response::{ChunkedRead, Entries, take_last_result};
use crate::shard_client::{RequestPreamble, ShardClients, extract_results, run_commands};

/// A chunk of a reply ends with the extent that takes its estimated memory past this size.
pub(crate) const CHUNK_BYTES: u64 = 8 << 20;
/// The chunk size once half of the pool is reserved, so that many readers can share the rest.
const SMALL_CHUNK_BYTES: u64 = 128 << 10;
/// The approximate memory overhead of a fetch, in addition to the entries' own bytes.
const BATCH_OVERHEAD_BYTES: u64 = 256;
const ENTRY_OVERHEAD_BYTES: u64 = 32;

/// How much of a large read is fetched before its response is returned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReadLimit {
    Unlimited,
    FirstChunk,
}

/// Why the remaining chunks of a reply cannot be fetched.
#[derive(Debug, thiserror::Error)]
pub enum ChunkedReadError {
    #[error(transparent)]
    Partition(#[from] PartitionError),
    #[error(transparent)]
    Home(#[from] Error),
    #[error("entries were removed before their chunk was fetched")]
    EntriesRemoved,
}

pub(crate) fn select_chunk_bytes(memory_pool: &MemoryPool) -> u64 {
    if memory_pool.is_mostly_free() { CHUNK_BYTES } else { SMALL_CHUNK_BYTES }
}

/// Keeps in `output` the extents that fit in `first_chunk_bytes`, possibly none. Returns the rest.
pub(crate) fn split_first_chunk(
    output: &mut Output,
    first_chunk_bytes: u64,
    chunk_bytes: u64,
) -> Option<Box<ChunkedRead>> {
    let (first_extent_count, mut unlisted_range) =
        (count_chunk_extents(&output.extents, first_chunk_bytes), None);
    if let Reply::LongRange(range) = &output.reply {
        unlisted_range = Some(range.unlisted.clone());
        output.reply = Reply::Entries { count: range.count, descending: range.unlisted.descending };
    } else if first_extent_count == output.extents.len() {
        return None;
    }
    let mut listed_extents = mem::take(&mut output.extents).into_iter();
    output.extents = listed_extents.by_ref().take(first_extent_count).collect();
    Some(Box::new(ChunkedRead { listed_extents, unlisted_range, chunk_bytes }))
}

/// Replaces `entries` with the next chunk. Returns false if there is none.
pub(crate) async fn fetch_next_chunk(
    shard_clients: &ShardClients,
    entries: &mut Entries,
) -> Result<bool, ChunkedReadError> {
    let Entries { remaining_chunks: Some(mut chunked_read), is_descending, reservation, .. } =
        mem::take(entries)
    else {
        return Ok(false);
    };
    if chunked_read.listed_extents.len() == 0 {
        let Some(unlisted_range) = chunked_read.unlisted_range.as_mut().filter(|it| it.count > 0)
        else {
            return Ok(false);
        };
        chunked_read.listed_extents =
            list_next_extents(shard_clients, unlisted_range).await?.into_iter();
    }
    let extent_count =
        count_chunk_extents(chunked_read.listed_extents.as_slice(), chunked_read.chunk_bytes);
    let extents: Vec<Extent> = chunked_read.listed_extents.by_ref().take(extent_count).collect();
    let count = extents.iter().map(|extent| u64::from(extent.entry_count())).sum();
    let output = Output { reply: Reply::Entries { count, descending: is_descending }, extents };
    let fetch_results =
        resolve_outputs(shard_clients, vec![output], shard_clients.new_deadline()).await;
    *entries = take_last_result(fetch_results)??.entries;
    (entries.remaining_chunks, entries.reservation) = (Some(chunked_read), reservation);
    Ok(true)
}

/// Reads the next extents from the home shard, and advances `unlisted_range` past them.
async fn list_next_extents(
    shard_clients: &ShardClients,
    unlisted_range: &mut UnlistedRange,
) -> Result<Vec<Extent>, ChunkedReadError> {
    let UnlistedRange { low, high, descending: is_descending, .. } = *unlisted_range;
    let expected_count = unlisted_range.count.min(UnlistedRange::MAX_PAGE_ENTRIES);
    let position_query = Tail {
        after: EntryId::MAX,
        selection: TailSelection::PositionOnly,
        count: 0,
        max_bytes: 0,
    };
    let range =
        StreamOp::Range { low, high, count: Some(expected_count), descending: is_descending };
    let commands = [StreamOp::Tail(Box::new(position_query)), range]
        .map(|op| Command::Stream { key: unlisted_range.key.clone(), op });
    let (home, deadline) =
        (shard_clients.topology().home_shard(&unlisted_range.key), shard_clients.new_deadline());
    let (_, outcome) =
        run_commands(shard_clients, home, RequestPreamble::default(), commands, deadline).await?;
    match &mut extract_results(home, outcome)?[..] {
        [Ok(Output { reply: Reply::Tail(tail_info), .. }), Ok(Output { reply, extents })]
            if tail_info.lineage == Some(unlisted_range.lineage)
                && *reply
                    == (Reply::Entries { count: expected_count, descending: is_descending }) =>
        {
            unlisted_range.skip_extents(extents);
            Ok(mem::take(extents))
        }
        _ => Err(ChunkedReadError::EntriesRemoved),
    }
}

/// Returns how many of `extents` form a chunk of about `chunk_bytes`.
fn count_chunk_extents(extents: &[Extent], chunk_bytes: u64) -> usize {
    let mut bytes: u64 = 0;
    let has_capacity = |extent: &&Extent| {
        let has_capacity = bytes < chunk_bytes;
        bytes += estimate_memory_bytes(extent);
        has_capacity
    };
    extents.iter().take_while(has_capacity).count()
}

pub(crate) fn estimate_memory_bytes(extent: &Extent) -> u64 {
    extent.size_bytes()
        + extent.placement.slices.len() as u64 * BATCH_OVERHEAD_BYTES
        + u64::from(extent.entry_count()) * ENTRY_OVERHEAD_BYTES
}
