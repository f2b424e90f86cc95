//! `MAXLEN` and `MINID`: selects and removes the entries to trim.

use braid_protocol::command::{IdRun, Precision, References, Setting, Threshold, Trim};

use super::index::{TrimBlockBounds, TrimBlockCursor};
use super::removal::ReferencingGroups;
use super::{Stream, StreamHeader, retention};
use crate::context::Context;
use crate::keyspace::config::Config;
use crate::rows::runs::Span;
use crate::{Direction, StoreError, release_0_1};

/// Applies `trim` to `stream`. Returns the number of entries removed.
pub(super) fn trim_stream(
    cx: &mut Context<'_>,
    stream: &mut Stream<'_>,
    trim: &Trim,
    config: &Config,
) -> Result<u64, StoreError> {
    if is_first_block_retained(&stream.header, trim) {
        return Ok(0);
    }
    let header = &mut *stream.header;
    let needs_trim = match trim.threshold {
        Threshold::MaxLen(length) => header.length > length,
        Threshold::MinId(id) => header.length > 0 && header.first < id,
    };
    // `MINID` drops the last block only if it ends below `id`. Otherwise appends continue in it.
    let retained_tail = match trim.threshold {
        Threshold::MinId(id) if needs_trim || header.length == 0 => {
            let is_kept = header.find_last_block_end(cx)? >= id;
            stream.is_dirty |= header.tail.take_if(|_| header.length == 0 && !is_kept).is_some();
            header.tail.filter(|_| is_kept)
        }
        _ => None,
    };
    if !needs_trim {
        return Ok(0);
    }
    let removable_span = match trim.threshold {
        Threshold::MaxLen(_) => retention::find_removable_span(cx, stream)?,
        Threshold::MinId(id) => {
            retention::find_removable_span(cx, stream)?.intersect(Span::from_exclusive_high(id))
        }
    };
    let mut referencing_groups = ReferencingGroups::load(cx, stream, trim.references)?;
    let header = &mut *stream.header;
    let (previous_length, mut retained_block) = (header.length, TrimBlockBounds::default());
    let selects_blocks = trim.precision != Precision::Exact || trim.references == References::Acked;
    let limit = compute_trim_limit(trim, config);
    if trim.references == References::Keep || header.group_count == 0 {
        let max_count = count_excess_entries(header, trim).min(limit);
        header.detach_prefix(cx, removable_span, max_count, selects_blocks)?;
    }
    let spans = match trim.threshold {
        _ if selects_blocks => {
            let spans;
            (spans, retained_block) = select_spans_by_block(
                cx,
                header,
                (trim, removable_span),
                limit - (previous_length - header.length),
                &referencing_groups,
            )?;
            spans
        }
        Threshold::MinId(_) => vec![removable_span],
        Threshold::MaxLen(length) => {
            let excess_extents = header.select_extents(
                cx,
                removable_span,
                Direction::Forward,
                header.length - length,
            )?;
            excess_extents
                .last()
                .map(|last| Span { high: last.last_id(), ..Span::ALL })
                .into_iter()
                .collect()
        }
    };
    for span in spans {
        for ids in header.remove_span(cx, span)? {
            header.trimmed_through = header.trimmed_through.max(ids.last_id());
            referencing_groups.delete_references(cx, ids)?;
        }
    }
    header.tail = retained_tail.or(header.tail);
    if !release_0_1::stores_single_index_rows(cx.leader_context) {
        header.index_mut().first_trim_block = retained_block;
    }
    stream.is_modified |= header.length < previous_length;
    Ok(previous_length - header.length)
}

/// Returns true only if `trim` removes whole blocks, and does not cover the first one.
fn is_first_block_retained(header: &StreamHeader, trim: &Trim) -> bool {
    let block = header.index().first_trim_block;
    let exceeds_threshold = match trim.threshold {
        Threshold::MaxLen(length) => block.entry_count > header.length.saturating_sub(length),
        Threshold::MinId(id) => block.entry_count > 0 && block.last >= id,
    };
    exceeds_threshold && trim.precision != Precision::Exact && trim.references == References::Keep
}

/// Returns the maximum number of entries that one command may remove.
pub(super) fn compute_trim_limit(trim: &Trim, config: &Config) -> u64 {
    match trim.precision {
        Precision::Exact | Precision::Blocks { limit: Some(0) } => u64::MAX,
        Precision::Blocks { limit: Some(limit) } => limit,
        Precision::Blocks { limit: None } => match config.get_value(Setting::NodeMaxEntries) {
            0 => 10_000,
            block_size => block_size.saturating_mul(100).min(1_000_000),
        },
    }
}

/// Returns an upper bound on the number of entries that exceed the threshold of `trim`.
fn count_excess_entries(header: &StreamHeader, trim: &Trim) -> u64 {
    match trim.threshold {
        Threshold::MaxLen(length) => header.length - length,
        Threshold::MinId(_) => header.length,
    }
}

/// Selects blocks up to the first one that the threshold does not fully cover. `KEEPREF` with `~`
/// retains that block; every other trim removes its eligible entries. Also returns the bounds of a
/// block that is retained in this way, which will be the first one.
fn select_spans_by_block(
    cx: &Context<'_>,
    header: &StreamHeader,
    (trim, removable_span): (&Trim, Span),
    mut remaining_limit: u64,
    referencing_groups: &ReferencingGroups,
) -> Result<(Vec<Span>, TrimBlockBounds), StoreError> {
    let (mut excess_count, mut blocks) =
        (count_excess_entries(header, trim), TrimBlockCursor::new(header));
    let mut spans: Vec<Span> = Vec::new();
    // Whether the last span has no skipped entry after its start, so that it can be extended.
    let mut is_contiguous = false;
    while excess_count > 0
        && let Some(block) = blocks.next_block(cx.store)?
        && block.entry_count <= remaining_limit
        && !referencing_groups.is_unread_from(block.runs[0].first)
    {
        let is_covered = block.entry_count <= excess_count && block.last <= removable_span.high;
        if !is_covered && trim.references == References::Keep {
            return Ok((
                spans,
                TrimBlockBounds { entry_count: block.entry_count, last: block.last },
            ));
        }
        for run in block.runs.iter().filter_map(|&run| removable_span.intersect_run(run)) {
            for (ids, is_referenced) in referencing_groups.split_by_referenced(cx, run)? {
                let count = if is_referenced { 0 } else { ids.count.min(excess_count) };
                let selected_span = Span::from(IdRun { count, ..ids });
                match spans.last_mut() {
                    _ if count == 0 => {}
                    Some(span) if is_contiguous => span.high = selected_span.high,
                    _ => spans.push(selected_span),
                }
                is_contiguous = count == ids.count;
                (excess_count, remaining_limit) = (excess_count - count, remaining_limit - count);
            }
        }
        if !is_covered {
            break;
        }
    }
    Ok((spans, TrimBlockBounds::default()))
}
