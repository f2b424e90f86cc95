//! `XADD`: assigns IDs to the entries of an order record.
//!
//! Invariant: appending a run has the same effect as one `XADD` for each of its entries.

use braid_protocol::command::{NewId, References, Setting, Threshold, Trim};
use braid_protocol::{
    BatchRef, BatchSlice, CommandError, EntryId, EntryPlacement, Extent, OrderRecord, Output, Reply,
};

use super::trim::{self, compute_trim_limit};
use super::{Stream, idempotency, retention};
use crate::context::{Context, ExecutionError};
use crate::keyspace::build_error;
use crate::keyspace::config::Config;

pub(crate) fn add_entries(
    cx: &mut Context<'_>,
    OrderRecord { key, options, layout, placement: batch_refs }: &OrderRecord,
    mut placement: EntryPlacement,
) -> Result<Output, ExecutionError> {
    let existing_stream = Stream::open(cx, key)?;
    if existing_stream.is_none() && options.no_create {
        return Ok(Reply::Nil.into());
    }
    if let (Some(stream), Some(idempotency_key)) = (&existing_stream, &options.idempotency)
        && let Some(first) = idempotency::find_duplicate(cx, &stream.header, idempotency_key)?
    {
        return Ok(Reply::Added { first, count: placement.entry_count() }.into());
    }
    if let NewId::AfterSequence(previous_sequence) = options.id {
        let (stream, idempotency_key) = existing_stream
            .as_ref()
            .zip(options.idempotency.as_ref())
            .ok_or_else(CommandError::untracked_sequence)?;
        idempotency::require_sequence(
            cx,
            &stream.header,
            &idempotency_key.producer,
            previous_sequence,
        )?;
    }
    let last = existing_stream.as_ref().map_or(EntryId::MIN, |stream| stream.header.last_generated);
    let first = generate_next_id(last, options.id, cx.leader_context.wall_ms)?;
    let available_id_count = (EntryId::MAX.to_bits() - first.to_bits()).saturating_add(1);
    let capacity = existing_stream.as_ref().map_or(Ok(u32::MAX), |stream| {
        retention::count_admissible_entries(cx, stream, &placement)
    })?;
    if capacity == 0 {
        return Err(CommandError::stream_full().into());
    }
    let accepted_count = available_id_count.min(capacity.into());
    if accepted_count < placement.entry_count().into() {
        // An idempotency key covers the whole run, so a partial append is not allowed.
        if options.idempotency.is_some() {
            return Err(CommandError::from_partial_append(first, accepted_count as u32).into());
        }
        placement = placement.slice(0..accepted_count as u32);
    }
    let (count, extent) = (placement.entry_count(), Extent { first, placement });

    let mut stream = existing_stream.map_or_else(|| Stream::create(cx, key), Ok)?;
    stream.unshare_header(cx)?;
    let is_shared =
        matches!(&batch_refs.slices[..], [BatchSlice { batch: BatchRef::Shared(_), .. }]);
    if is_shared {
        stream.header.record_shared_append(cx, key, first)?;
    }
    let config = Config::load(cx)?;
    let block_size = compute_block_size(&config, &extent.placement);
    match &options.trim {
        None => stream.header.append_extent(cx, extent, block_size, is_shared)?,
        Some(trim)
            if can_defer_trim(
                trim,
                &stream,
                first,
                compute_trim_limit(trim, &config) >= block_size,
            ) =>
        {
            stream.header.append_extent(cx, extent, block_size, is_shared)?;
            // The trim limit applies per command, so trim up to once for each entry.
            for _ in 0..count {
                if trim::trim_stream(cx, &mut stream, trim, &config)? == 0 {
                    break;
                }
            }
        }
        Some(trim) => {
            for position in 0..count {
                stream.header.append_extent(
                    cx,
                    extent.slice(position..position + 1),
                    block_size,
                    is_shared,
                )?;
                trim::trim_stream(cx, &mut stream, trim, &config)?;
            }
        }
    }
    if let Some(idempotency_key) = &options.idempotency {
        idempotency::record_key(cx, &stream.header, idempotency_key, first)?;
    }
    // An earlier step of the same request may have changed the `PARTITION-BY` field.
    if layout.partition_by != stream.header.layout.partition_by {
        stream.header.extension.options.stale_hashes_through = stream.header.last_generated;
    }
    retention::enforce_after_append(cx, &mut stream)?;
    stream.is_modified = true;
    stream.save(cx)?;
    cx.notify_readers(key);
    Ok(Reply::Added { first, count }.into())
}

fn generate_next_id(
    last: EntryId,
    requested_id: NewId,
    wall_ms: u64,
) -> Result<EntryId, ExecutionError> {
    let next = last.checked_next().ok_or_else(CommandError::ids_exhausted)?;
    match requested_id {
        NewId::Auto | NewId::AfterSequence(_) => Ok(next.max(EntryId::new(wall_ms, 0))),
        NewId::InMillisecond(ms) if ms >= next.ms => Ok(next.max(EntryId::new(ms, 0))),
        NewId::Exact(id) if id >= next => Ok(id),
        _ => Err(build_error(
            "The ID specified in XADD is equal or smaller than the target stream top item",
        )),
    }
}

/// Returns whether trimming after the whole run is equivalent to trimming after each entry. It is
/// if the newest entry is always retained, every block fits in the limit, and no entry is skipped.
fn can_defer_trim(
    trim: &Trim,
    stream: &Stream<'_>,
    first: EntryId,
    is_block_within_limit: bool,
) -> bool {
    let keeps_newest = match trim.threshold {
        Threshold::MaxLen(length) => length > 0,
        Threshold::MinId(id) => id <= first,
    };
    keeps_newest
        && is_block_within_limit
        && (trim.references != References::Acked || stream.header.group_count == 0)
}

fn compute_block_size(config: &Config, placement: &EntryPlacement) -> u64 {
    let get_limit =
        |setting: Setting| Some(config.get_value(setting)).filter(|&get_limit| get_limit > 0);
    let entry_bytes = (placement.size_bytes() / u64::from(placement.entry_count())).max(1);
    let size_from_bytes =
        get_limit(Setting::NodeMaxBytes).map(|bytes| (bytes / entry_bytes).max(1));
    size_from_bytes
        .into_iter()
        .chain(get_limit(Setting::NodeMaxEntries))
        .min()
        .unwrap_or(i64::MAX as u64)
}
