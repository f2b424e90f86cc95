//! A stream's index: its extents, sorted by ID.

mod block;
mod compaction;
mod cursor;
mod row;
mod summary;
mod table;

use std::ops::ControlFlow;

use braid_protocol::command::IdRun;
use braid_protocol::reply::Usage;
use braid_protocol::{EntryId, EntryPlacement, Extent, Extra};
use serde::{Deserialize, Serialize};

use self::block::IndexBlock;
pub use self::compaction::COMPACTION_DELAY;
pub(super) use self::compaction::assert_compaction_scheduled;
pub(crate) use self::compaction::{apply_compactions, list_compaction_tasks};
pub(super) use self::cursor::{IndexCursor, TrimBlockCursor};
pub(super) use self::row::BlockOffset;
pub(in crate::keyspace) use self::row::IndexRow;
use self::row::RowOrigin;
pub(in crate::keyspace) use self::summary::delete_detached_extents;
use self::summary::{RowRemoval, SummaryState};
pub(in crate::keyspace) use self::table::{build_single_row_key, decode_index_rows};
use super::StreamHeader;
use crate::context::Context;
use crate::rows::runs::{self, Run, RunTable, Span, compute_id_offset};
use crate::{Direction, StoreError, batch_references};

/// The part of the index that is stored in the stream's header.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct IndexHeader {
    open_block: IndexBlock,
    /// No entry below this ID is in a shared batch. `None` means that no entry is.
    shared_from: Option<EntryId>,
    /// Lets a `~` trim that removes nothing skip the index. Any removal resets it.
    pub first_trim_block: TrimBlockBounds,
    summaries: Extra<SummaryState>,
}

/// Lower bounds on the entry count and the last ID of a trim block.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct TrimBlockBounds {
    pub entry_count: u64,
    pub last: EntryId,
}

impl IndexHeader {
    pub fn heap_bytes(&self) -> usize {
        self.open_block.heap_bytes()
    }
}

impl StreamHeader {
    /// Returns the extents of the first `limit` entries of `span`, scanning in `direction`.
    pub fn select_extents(
        &self,
        cx: &Context<'_>,
        span: Span,
        direction: Direction,
        limit: u64,
    ) -> Result<Vec<Extent>, StoreError> {
        let mut extents: Vec<Extent> = Vec::new();
        self.visit_extents(cx, span, direction, limit, |extent| {
            extents.push(extent);
            ControlFlow::Continue(())
        })?;
        Ok(extents)
    }

    /// Calls `visit` on each extent that [`Self::select_extents`] would return.
    pub(super) fn visit_extents(
        &self,
        cx: &Context<'_>,
        span: Span,
        direction: Direction,
        limit: u64,
        mut visit: impl FnMut(Extent) -> ControlFlow<()>,
    ) -> Result<(), StoreError> {
        // Clamp to the stream's ID range, so that tail reads and trimmed ranges need no scan.
        let span = span.intersect(self.id_span());
        runs::visit_runs(cx.store, self, span, direction, limit, |row: IndexRow| visit(row.extent))
    }

    /// Returns the ID range that contains all of the stream's entries.
    pub(super) fn id_span(&self) -> Span {
        Span { low: self.first, high: self.last_generated }
    }

    pub fn find_last_entry(&self, cx: &Context<'_>) -> Result<Option<Extent>, StoreError> {
        Ok(self.select_extents(cx, Span::ALL, Direction::Backward, 1)?.pop())
    }

    /// Splits `ids` into runs that have entries and runs that do not.
    pub fn split_by_presence(
        &self,
        cx: &Context<'_>,
        ids: IdRun,
    ) -> Result<Vec<(IdRun, Option<Extent>)>, StoreError> {
        let parts = runs::split_by_presence(cx.store, self, ids)?;
        Ok(parts.into_iter().map(|(ids, row)| (ids, row.map(|row| row.extent))).collect())
    }

    /// Returns the last ID assigned in the last trim block, even if that entry was deleted.
    pub(super) fn find_last_block_end(&self, cx: &Context<'_>) -> Result<EntryId, StoreError> {
        let row: Option<IndexRow> =
            runs::find_first_run(cx.store, self, self.id_span(), Direction::Backward)?;
        Ok(row.map_or(self.last_generated, |row| row.get_block_end().last))
    }

    /// Returns the extents that exist among the ascending `requested_ids`. Reads each row once.
    pub fn select_extents_by_ids(
        &self,
        cx: &Context<'_>,
        requested_ids: &[IdRun],
    ) -> Result<Vec<Extent>, StoreError> {
        let (mut extents, mut remaining_ids, mut unscanned_span): (Vec<Extent>, &[IdRun], Span) =
            (Vec::with_capacity(requested_ids.len()), requested_ids, Span::ALL);
        while let Some(next) = remaining_ids.first()
            && let Some(row) = self.find_row_from(cx, next.first.max(unscanned_span.low))?
        {
            let (row_extent, row_span) = (&row.extent, Span::from(row.id_run()));
            let overlapping_ids = remaining_ids
                .iter()
                .take_while(|ids| ids.first <= row_span.high)
                .filter_map(|&ids| row_span.intersect_run(ids));
            extents.extend(row_extent.slice_ranges(overlapping_ids.map(|ids| {
                let start = compute_id_offset(row_extent.first, ids.first) as u32;
                start..start + ids.count as u32
            })));
            remaining_ids = &remaining_ids
                [remaining_ids.partition_point(|ids| ids.last_id() <= row_span.high)..];
            unscanned_span = Span::from_exclusive_low(row_span.high);
        }
        Ok(extents)
    }

    pub(super) fn append_extent(
        &mut self,
        cx: &mut Context<'_>,
        extent: Extent,
        block_size: u64,
        is_shared: bool,
    ) -> Result<(), StoreError> {
        batch_references::retain_batches(cx, &extent.placement)?;
        if self.length == 0 {
            self.first = extent.first;
        }
        self.update_usage(&extent.placement, u64::saturating_add);
        let start = match self.tail.unwrap_or_default() {
            tail if tail.offset < block_size => tail,
            full_block => BlockOffset { block: full_block.block + 1, offset: 0 },
        };
        self.last_generated = extent.last_id();
        self.entries_added = self.entries_added.wrapping_add(extent.entry_count().into());
        let row = IndexRow {
            extent,
            start,
            block_size,
            deleted_end: None,
            origin: Extra(RowOrigin {
                added_ms: cx.leader_context.elapsed_ms,
                is_shared: Extra(is_shared),
            }),
        };
        self.tail = Some(row.get_block_end().next_offset);
        self.extent_count += 1;
        self.push_row(cx, &row)?;
        self.summarize_if_due(cx)
    }

    /// Removes the entries in `span`, and returns their IDs.
    pub(super) fn remove_span(
        &mut self,
        cx: &mut Context<'_>,
        span: Span,
    ) -> Result<Vec<IdRun>, StoreError> {
        let span = Span { low: span.low.max(self.first), ..span };
        let (mut removals, mut next): (Vec<RowRemoval>, Option<IndexRow>) = (Vec::new(), None);
        self.rewrite_rows(cx, span, |row| {
            let [before, within, after] = row.split_at_span(span);
            let remainder_count = u64::from(before.is_some()) + u64::from(after.is_some());
            removals.extend(within.map(|removed| RowRemoval { removed, remainder_count }));
            next.clone_from(&after);
            [before, after]
        })?;
        for RowRemoval { removed, remainder_count } in &removals {
            batch_references::release_batches(cx, &removed.extent.placement)?;
            self.update_usage(&removed.extent.placement, u64::saturating_sub);
            self.extent_count = self.extent_count + remainder_count - 1;
        }
        if let Some(RowRemoval { removed: last, .. }) = removals.last() {
            self.removed_through = self.removed_through.max(last.extent.last_id());
            self.index_mut().first_trim_block = TrimBlockBounds::default();
            if next.is_none() {
                next = runs::find_first_run(
                    cx.store,
                    self,
                    Span::from_exclusive_low(span.high),
                    Direction::Forward,
                )?;
            }
            self.update_bounds_after_removal(cx, &removals, next)?;
        }
        Ok(removals.iter().map(|removal| removal.removed.id_run()).collect())
    }

    /// Updates `first`, `tail`, the summaries and the block ends after `removals`.
    fn update_bounds_after_removal(
        &mut self,
        cx: &mut Context<'_>,
        removals: &[RowRemoval],
        next: Option<IndexRow>,
    ) -> Result<(), StoreError> {
        let first_removed = removals[0].removed.extent.first;
        if first_removed == self.first {
            self.first = next.as_ref().map_or(EntryId::MIN, |next| next.extent.first);
            self.tail = next.and(self.tail);
            return self.delete_obsolete_summaries(cx);
        }
        self.subtract_from_summaries(cx, removals)?;
        let mut previous: Option<IndexRow> = None;
        self.scan_backward(cx.store, self.first..first_removed, |row| {
            previous = Some(row);
            ControlFlow::Break(())
        })?;
        let Some(mut previous) = previous else {
            return Err(StoreError::Damaged(
                "missing index row for the stream's first entry".into(),
            ));
        };
        let block = previous.get_block_end().next_offset.block;
        let is_in_block = |row: &&IndexRow| row.start.block == block;
        if next.as_ref().filter(is_in_block).is_none()
            && let Some(last) = removals.iter().map(|removal| &removal.removed).rfind(is_in_block)
        {
            previous.deleted_end = Some(last.get_block_segment(0).1);
            self.rewrite_rows(cx, previous.id_run().into(), |_| [Some(previous.clone()), None])?;
        }
        if next.is_none() {
            self.tail = Some(previous.get_block_end().next_offset);
        }
        Ok(())
    }

    fn update_usage(&mut self, placement: &EntryPlacement, apply_delta: fn(u64, u64) -> u64) {
        self.length = apply_delta(self.length, placement.entry_count().into());
        update_partition_usage(&mut self.usage, placement, apply_delta);
    }

    /// Returns the first row whose last ID is at least `low`.
    fn find_row_from(
        &self,
        cx: &Context<'_>,
        low: EntryId,
    ) -> Result<Option<IndexRow>, StoreError> {
        let mut first_row: Option<IndexRow> = None;
        self.scan_forward(cx.store, low, |row| {
            first_row = Some(row);
            ControlFlow::Break(())
        })?;
        Ok(first_row)
    }
}

/// Applies the slices of `placement` to `usage`, which is indexed by partition.
fn update_partition_usage(
    usage: &mut Vec<Usage>,
    placement: &EntryPlacement,
    apply_delta: fn(u64, u64) -> u64,
) {
    for slice in &placement.slices {
        let partition = usize::from(slice.partition);
        if usage.len() <= partition {
            usage.resize(partition + 1, Usage::default());
        }
        let usage = &mut usage[partition];
        usage.entries = apply_delta(usage.entries, slice.count.into());
        usage.bytes = apply_delta(usage.bytes, slice.size_bytes.into());
    }
}
