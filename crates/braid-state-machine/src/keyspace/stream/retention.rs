//! Automatic retention: `MAX-AGE`, `MAX-BYTES` and `KEEP-UNREAD`.
//!
//! Only the oldest entries are removed. A home shard stores sizes per run, not per entry, so it
//! assumes that the entries of a run have equal sizes.

use braid_protocol::{EntryId, EntryPlacement};

use super::index::IndexCursor;
use super::{Stream, StreamHeader};
use crate::StoreError;
use crate::context::Context;
use crate::keyspace::group::ConsumerGroup;
use crate::keyspace::{MAX_ROWS_PER_TICK, timers};
use crate::rows::Timestamp;
use crate::rows::runs::{Run, Span};

/// Age deadlines are rounded up to a multiple of this, so that entries expire in bulk.
const AGE_RESOLUTION_MS: i64 = 500;

/// The prefix of the stream that exceeds a retention limit.
#[derive(Default)]
struct ExcessEntries {
    last_id: Option<EntryId>,
    bytes: u64,
    /// The time at which more entries may exceed a limit.
    next_check_ms: Option<i64>,
}

/// Returns the ID range that a trim may remove.
pub(super) fn find_removable_span(
    cx: &Context<'_>,
    stream: &Stream<'_>,
) -> Result<Span, StoreError> {
    let mut span = Span::ALL;
    if stream.header.extension.options.keep_unread {
        for (_, group) in ConsumerGroup::load_all(cx, stream)? {
            if let Some(first_unacknowledged) = group.find_first_unacknowledged(cx)? {
                span = span.intersect(Span::from_exclusive_high(first_unacknowledged));
            }
        }
    }
    Ok(span)
}

impl StreamHeader {
    pub(super) fn can_be_full(&self) -> bool {
        self.extension.options.keep_unread
            && self.extension.options.max_bytes.is_some()
            && self.group_count > 0
    }
}

/// Returns how many of the new `entries` fit within `MAX-BYTES`.
pub(super) fn count_admissible_entries(
    cx: &Context<'_>,
    stream: &Stream<'_>,
    entries: &EntryPlacement,
) -> Result<u32, StoreError> {
    let (header, incoming_bytes) = (&stream.header, entries.size_bytes());
    let excess_bytes = header.compute_excess_bytes(incoming_bytes);
    if excess_bytes == 0 || !header.can_be_full() {
        return Ok(entries.entry_count());
    }
    let overflow_bytes = excess_bytes.saturating_sub(
        find_excess_entries(cx, header, find_removable_span(cx, stream)?, excess_bytes)?.bytes,
    );
    Ok((u64::from(entries.entry_count()) * incoming_bytes.saturating_sub(overflow_bytes)
        / incoming_bytes.max(1)) as u32)
}

/// Enforces retention after an append if `MAX-BYTES` is exceeded or `MAX-AGE` has no timer yet.
pub(super) fn enforce_after_append(
    cx: &mut Context<'_>,
    stream: &mut Stream<'_>,
) -> Result<(), StoreError> {
    let options = &stream.header.extension.options;
    let needs_timer = options.max_age_ms.is_some() && options.timer_due_ms.is_none();
    if needs_timer || stream.header.compute_excess_bytes(0) > 0 {
        enforce_limits(cx, stream)
    } else {
        Ok(())
    }
}

pub(in crate::keyspace) fn run_retention_timer(
    cx: &mut Context<'_>,
    stream: &mut Stream<'_>,
) -> Result<(), StoreError> {
    stream.is_dirty |= stream.header.extension.options.timer_due_ms.take().is_some();
    enforce_limits(cx, stream)
}

/// Removes a bounded number of entries that exceed the limits, and sets a timer for the rest.
pub(super) fn enforce_limits(
    cx: &mut Context<'_>,
    stream: &mut Stream<'_>,
) -> Result<(), StoreError> {
    let (excess_bytes, has_max_age) = (
        stream.header.compute_excess_bytes(0),
        stream.header.extension.options.max_age_ms.is_some(),
    );
    if excess_bytes == 0 && !has_max_age {
        return Ok(());
    }
    let ExcessEntries { last_id, next_check_ms, .. } =
        find_excess_entries(cx, &stream.header, find_removable_span(cx, stream)?, excess_bytes)?;
    let header = &mut *stream.header;
    if let Some(last_id) = last_id {
        header.remove_span(cx, Span { high: last_id, ..Span::ALL })?;
        header.trimmed_through = header.trimmed_through.max(last_id);
        stream.is_modified = true;
    }
    // Entries retained for a group can become removable at any time, so check periodically.
    let is_retained = header.length > 0
        && (has_max_age || (header.length > 1 && header.compute_excess_bytes(0) > 0));
    let recheck_ms =
        Timestamp::from_leader_context(cx.leader_context).elapsed_ms + AGE_RESOLUTION_MS;
    if let Some(due_ms) = next_check_ms.or(is_retained.then_some(round_up_deadline(recheck_ms))) {
        stream.is_dirty = true;
        timers::schedule_timer_if_earlier(
            cx,
            stream.key,
            &mut header.extension.options.timer_due_ms,
            due_ms,
        )?;
    }
    Ok(())
}

/// Finds the entries of `span` that exceed `MAX-AGE`, or must be removed to free `excess_bytes`.
fn find_excess_entries(
    cx: &Context<'_>,
    header: &StreamHeader,
    span: Span,
    excess_bytes: u64,
) -> Result<ExcessEntries, StoreError> {
    let (mut excess_entries, mut rows, now) = (
        ExcessEntries::default(),
        IndexCursor::new(header),
        Timestamp::from_leader_context(cx.leader_context),
    );
    for _ in 0..MAX_ROWS_PER_TICK {
        let Some(row) = rows.next_row(cx.store)?.and_then(|row| row.restrict_to_span(span)) else {
            return Ok(excess_entries);
        };
        let due_ms = header
            .extension
            .options
            .max_age_ms
            .map(|age_ms| row.added_ms().saturating_add_unsigned(age_ms));
        let (count, bytes) = (row.id_run().count, row.extent.size_bytes());
        let removal_count = if due_ms.is_some_and(|due_ms| due_ms <= now.elapsed_ms) {
            count
        } else {
            // The newest entry is retained regardless of size, unless appends can be rejected.
            let keeps_newest =
                row.extent.last_id() == header.last_generated && !header.can_be_full();
            let bytes_to_free = excess_bytes.saturating_sub(excess_entries.bytes).min(bytes);
            (bytes_to_free * count).div_ceil(bytes.max(1)).min(count - u64::from(keeps_newest))
        };
        if removal_count > 0 {
            let removed_extent = row.extent.slice(0..removal_count as u32);
            (excess_entries.last_id, excess_entries.bytes) = (
                Some(removed_extent.last_id()),
                excess_entries.bytes + removed_extent.size_bytes(),
            );
        }
        if removal_count < count {
            return Ok(ExcessEntries {
                next_check_ms: due_ms.map(round_up_deadline),
                ..excess_entries
            });
        }
    }
    Ok(ExcessEntries { next_check_ms: Some(now.elapsed_ms - AGE_RESOLUTION_MS), ..excess_entries })
}

fn round_up_deadline(ms: i64) -> i64 {
    ms.saturating_add(AGE_RESOLUTION_MS - 1) / AGE_RESOLUTION_MS * AGE_RESOLUTION_MS
}
