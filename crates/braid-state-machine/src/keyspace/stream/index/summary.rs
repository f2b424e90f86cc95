//! Summaries of a long stream's index, which let a trim detach a prefix without reading it.
//!
//! A summary holds the totals of consecutive stored nodes, and its key ends with their last ID. A
//! trim subtracts totals from the header, and raises the index's lower bound. Reclamation steps
//! then delete the nodes and summaries below that bound.
//!
//! Invariant: a summary whose `low` is at least the stream's first ID has exact totals. Removing a
//! prefix therefore updates no summary. Nodes that no exact summary covers must be scanned.

use std::ops::{ControlFlow, Range};

use braid_protocol::reply::Usage;
use braid_protocol::{EntryId, EntryPlacement};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::StreamHeader;
use super::row::IndexRow;
use crate::context::Context;
use crate::keyspace::deletion;
use crate::keyspace::reclamation::{DetachedRows, RowBudget};
use crate::rows::objects::{ObjectId, ObjectTable};
use crate::rows::runs::{self, RunTable, Span};
use crate::rows::{RowCursor, RowKey, TypedStore};
use crate::{Direction, Store, StoreError, release_0_1};

/// A summary is written after this many appends. A trim of fewer extents detaches nothing.
const EXTENTS_PER_SUMMARY: u64 = 1024;
/// Twice the append count, so that summaries catch up with older extents that have none. A stream
/// with fewer extents gets no summaries.
const MAX_EXTENTS_PER_SUMMARY: u64 = 2 * EXTENTS_PER_SUMMARY;

/// The summary state that is stored in the stream's header.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct SummaryState {
    /// The nodes and summaries that end below this ID are detached.
    pub lower_bound: EntryId,
    /// At most the `high` of the first summary that is not detached, or `None` if there is none.
    first_high: Option<EntryId>,
    /// The `low` of the next summary.
    next_low: EntryId,
    append_count: u64,
}

#[derive(Serialize, Deserialize)]
struct Summary {
    low: EntryId,
    high: EntryId,
    totals: Totals,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
struct Totals {
    extent_count: u64,
    entry_count: u64,
    /// Indexed by partition.
    usage: Vec<Usage>,
}

/// Whole nodes from the start of the index, up to the ID `high`.
#[derive(Default)]
struct Prefix {
    high: Option<EntryId>,
    totals: Totals,
}

/// A prefix must end below the ID `below`, and have at most `max_count` entries.
#[derive(Clone, Copy)]
struct PrefixLimits {
    below: EntryId,
    max_count: u64,
}

/// The change to a summary when entries of one index row are removed.
pub(super) struct RowRemoval {
    pub removed: IndexRow,
    /// The number of rows that hold the row's other entries.
    pub remainder_count: u64,
}

impl Totals {
    fn from_rows(rows: &[IndexRow]) -> Self {
        let mut totals = Self { extent_count: rows.len() as u64, ..Self::default() };
        for row in rows {
            totals.update_usage(&row.extent.placement, u64::saturating_add);
        }
        totals
    }

    fn update_usage(&mut self, placement: &EntryPlacement, apply_delta: fn(u64, u64) -> u64) {
        self.entry_count = apply_delta(self.entry_count, placement.entry_count().into());
        super::update_partition_usage(&mut self.usage, placement, apply_delta);
    }

    fn add_totals(&mut self, other: &Self) {
        self.extent_count += other.extent_count;
        self.entry_count += other.entry_count;
        self.usage.resize(self.usage.len().max(other.usage.len()), Usage::default());
        for (usage, other) in self.usage.iter_mut().zip(&other.usage) {
            (usage.entries, usage.bytes) =
                (usage.entries + other.entries, usage.bytes + other.bytes);
        }
    }
}

impl Prefix {
    /// Adds the nodes up to `high`, which have `totals`, if the result is within `limits`.
    fn try_extend(&mut self, high: EntryId, totals: &Totals, limits: PrefixLimits) -> bool {
        let is_within_limits =
            high < limits.below && self.totals.entry_count + totals.entry_count <= limits.max_count;
        if is_within_limits {
            self.high = Some(high);
            self.totals.add_totals(totals);
        }
        is_within_limits
    }
}

impl StreamHeader {
    /// Removes a large prefix of the first `max_count` entries of `span`, which must start at the
    /// minimum ID. The caller must then remove at least one more entry with [`Self::remove_span`].
    /// If `is_block_aligned`, that entry's trim block is entirely within `span` and `max_count`.
    pub(in crate::keyspace::stream) fn detach_prefix(
        &mut self,
        cx: &mut Context<'_>,
        span: Span,
        max_count: u64,
        is_block_aligned: bool,
    ) -> Result<(), StoreError> {
        if max_count <= EXTENTS_PER_SUMMARY
            || self.extent_count < MAX_EXTENTS_PER_SUMMARY
            || self.index().summaries.first_high.is_some_and(|high| span.high <= high)
            || release_0_1::deletes_rows_eagerly(cx.leader_context)
        {
            return Ok(());
        }
        // After a rewind, the deleted end of a trim block can exceed later IDs, and so stop a trim.
        if is_block_aligned && self.rewind_count > 0 && span.high < EntryId::MAX {
            return Ok(());
        }
        let span = span.intersect(self.id_span());
        let last_row: Option<IndexRow> =
            runs::find_first_run(cx.store, self, span, Direction::Backward)?;
        let Some(last_row) = last_row else { return Ok(()) };
        let limits = PrefixLimits { below: last_row.extent.first, max_count: max_count - 1 };
        let mut prefix = self.measure_prefix(cx.store, limits)?;
        if is_block_aligned && prefix.totals.extent_count >= EXTENTS_PER_SUMMARY {
            let next_row = self.find_row_after(cx, &prefix)?;
            let below = self.find_id_in_earlier_block(cx.store, &next_row)?;
            prefix = self.measure_prefix(cx.store, PrefixLimits { below, ..limits })?;
        }
        if prefix.totals.extent_count < EXTENTS_PER_SUMMARY {
            return Ok(());
        }
        self.first = self.find_row_after(cx, &prefix)?.extent.first;
        self.length -= prefix.totals.entry_count;
        self.extent_count -= prefix.totals.extent_count;
        for (usage, removed) in self.usage.iter_mut().zip(&prefix.totals.usage) {
            (usage.entries, usage.bytes) =
                (usage.entries - removed.entries, usage.bytes - removed.bytes);
        }
        self.index_mut().summaries.lower_bound = self.first;
        self.reload_first_summary(cx.store)?;
        DetachedRows::Extents { below: self.first, cursor: Bytes::new() }.enqueue(cx, self.object)
    }

    /// Counts one appended extent, and writes a summary if one is due.
    pub(super) fn summarize_if_due(&mut self, cx: &mut Context<'_>) -> Result<(), StoreError> {
        if self.extent_count < MAX_EXTENTS_PER_SUMMARY
            || release_0_1::deletes_rows_eagerly(cx.leader_context)
        {
            return Ok(());
        }
        let state = &mut self.index_mut().summaries;
        state.append_count = (state.append_count + 1) % EXTENTS_PER_SUMMARY;
        if state.append_count != 1 {
            return Ok(());
        }
        let low = state.next_low.max(self.first);
        let mut summary = Summary { low, high: low, totals: Totals::default() };
        self.visit_stored_rows(cx.store, low, |high, rows| {
            summary.high = high;
            summary.totals.add_totals(&Totals::from_rows(rows));
            summary.totals.extent_count < MAX_EXTENTS_PER_SUMMARY
        })?;
        if summary.totals.extent_count == 0 {
            return Ok(());
        }
        let state = &mut self.index_mut().summaries;
        state.first_high.get_or_insert(summary.high);
        state.next_low = summary.high.saturating_add(1);
        cx.store.insert_row(&build_summary_key(self.object, summary.high), &summary)
    }

    /// Deletes the summaries that end below the first entry, after a prefix was removed.
    pub(super) fn delete_obsolete_summaries(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Result<(), StoreError> {
        let is_obsolete = |high: EntryId| self.length == 0 || high < self.first;
        let Some(first_high) = self.index().summaries.first_high.filter(|&it| is_obsolete(it))
        else {
            return Ok(());
        };
        let mut summaries = self.open_summary_cursor(first_high);
        while let Some((row, summary)) = summaries.next_row(cx.store)?
            && is_obsolete(summary.high)
        {
            cx.store.remove_row(&row)?;
        }
        self.reload_first_summary(cx.store)
    }

    /// Subtracts the ascending `removals`, which are not a prefix, from their summaries.
    pub(super) fn subtract_from_summaries(
        &self,
        cx: &mut Context<'_>,
        mut removals: &[RowRemoval],
    ) -> Result<(), StoreError> {
        let get_id = |removal: &RowRemoval| removal.removed.extent.first;
        while let Some(id) = removals.first().map(get_id)
            && id < self.index().summaries.next_low
            && let Some((row, mut summary)) = self.find_summary(cx.store, id)?
        {
            let count = removals.partition_point(|removal| get_id(removal) <= summary.high);
            for removal in removals[..count].iter().filter(|it| get_id(it) >= summary.low) {
                let totals = &mut summary.totals;
                totals.extent_count = totals.extent_count + removal.remainder_count - 1;
                totals.update_usage(&removal.removed.extent.placement, u64::saturating_sub);
            }
            match summary.totals.extent_count {
                0 => cx.store.remove_row(&row)?,
                _ => cx.store.save_row(&row, &summary)?,
            }
            removals = &removals[count..];
        }
        Ok(())
    }

    /// Makes the IDs above `last` usable again, for an `XSETID` that decreases the last ID.
    pub(in crate::keyspace::stream) fn rewind_index(
        &mut self,
        cx: &mut Context<'_>,
        last: EntryId,
    ) -> Result<(), StoreError> {
        let next_id = last.saturating_add(1);
        if next_id < self.index().summaries.lower_bound {
            // New nodes could have the keys of detached ones.
            if let Some(detached_rows) = DetachedRows::load(cx, self.object)? {
                detached_rows.delete(cx, self.object, &mut { RowBudget::UNLIMITED })?;
            }
            self.index_mut().summaries.lower_bound = EntryId::MIN;
        }
        if next_id < self.index().summaries.next_low {
            let mut summaries = self.open_summary_cursor(next_id);
            while let Some((row, _)) = summaries.next_row(cx.store)? {
                cx.store.remove_row(&row)?;
            }
            self.index_mut().summaries.next_low = next_id;
            self.reload_first_summary(cx.store)?;
        }
        Ok(())
    }

    /// Returns the key ranges of the detached rows.
    pub fn get_detached_ranges(&self) -> [Range<RowKey>; 2] {
        build_detached_ranges(self.object, self.index().summaries.lower_bound)
    }

    /// Asserts this module's invariant for the index `rows`, and that detached rows are queued.
    pub(in crate::keyspace::stream) fn assert_summaries(
        &self,
        cx: &Context<'_>,
        rows: &[IndexRow],
    ) -> Result<(), StoreError> {
        let (object, state) = (self.object, *self.index().summaries);
        for keys in self.get_detached_ranges() {
            let task = DetachedRows::load(cx, object)?;
            assert!(
                cx.store.load_range::<()>(&keys, 1)?.is_empty()
                    || matches!(task, Some(DetachedRows::Extents { below, .. }) if below == state.lower_bound),
                "{object:?} has detached rows, but the task {task:?}"
            );
        }
        let (mut summaries, mut previous_high) =
            (self.open_summary_cursor(state.lower_bound), None);
        while let Some(Summary { low, high, mut totals }) = summaries.next_value(cx.store)? {
            assert!(
                self.length > 0
                    && previous_high.replace(high) < Some(low)
                    && state.first_high.is_some_and(|first_high| first_high <= high)
                    && (self.first..=state.next_low).contains(&high),
                "the summary {low:?}..={high:?} of {object:?} is obsolete or out of order"
            );
            let start = rows.partition_point(|row| row.extent.first < low);
            let end = rows.partition_point(|row| row.extent.first <= high);
            let mut expected = Totals::from_rows(&rows[start..end]);
            for totals in [&mut totals, &mut expected] {
                totals.usage.resize(self.usage.len(), Usage::default());
            }
            assert!(
                low < self.first || totals == expected,
                "the summary {low:?}..={high:?} of {object:?} has {totals:?}, not {expected:?}"
            );
        }
        Ok(())
    }

    /// Returns the longest prefix within `limits`.
    fn measure_prefix(
        &self,
        store: &dyn Store,
        limits: PrefixLimits,
    ) -> Result<Prefix, StoreError> {
        let (mut prefix, mut summaries) = (Prefix::default(), self.open_summary_cursor(self.first));
        let get_next_id =
            |prefix: &Prefix| prefix.high.map_or(self.first, |high| high.saturating_add(1));
        let extend_by_nodes = |prefix: &mut Prefix, below: EntryId| {
            let mut is_within_limits = true;
            self.visit_stored_rows(store, get_next_id(prefix), |high, rows| {
                is_within_limits =
                    high >= below || prefix.try_extend(high, &Totals::from_rows(rows), limits);
                is_within_limits && high < below
            })?;
            Ok::<_, StoreError>(is_within_limits)
        };
        while let Some(summary) = summaries.next_value(store)? {
            if summary.low < self.first {
                continue;
            }
            if get_next_id(&prefix) < summary.low && !extend_by_nodes(&mut prefix, summary.low)? {
                return Ok(prefix);
            }
            if !prefix.try_extend(summary.high, &summary.totals, limits) {
                break;
            }
        }
        extend_by_nodes(&mut prefix, limits.below)?;
        Ok(prefix)
    }

    /// Returns the first row after `prefix`, which must not be the whole index.
    fn find_row_after(&self, cx: &Context<'_>, prefix: &Prefix) -> Result<IndexRow, StoreError> {
        let row = self.find_row_from(cx, prefix.high.unwrap_or_default().saturating_add(1))?;
        row.ok_or_else(|| StoreError::Damaged("missing index row after a trimmed prefix".into()))
    }

    /// Returns the first ID of the last row that starts in an earlier trim block than `row`, or the
    /// stream's first ID if there is none.
    fn find_id_in_earlier_block(
        &self,
        store: &dyn Store,
        row: &IndexRow,
    ) -> Result<EntryId, StoreError> {
        let mut id = self.first;
        self.scan_backward(store, self.first..row.extent.first, |earlier_row| {
            if earlier_row.start.block == row.start.block {
                return ControlFlow::Continue(());
            }
            id = earlier_row.extent.first;
            ControlFlow::Break(())
        })?;
        Ok(id)
    }

    fn reload_first_summary(&mut self, store: &dyn Store) -> Result<(), StoreError> {
        let first_summary = self.find_summary(store, self.index().summaries.lower_bound)?;
        self.index_mut().summaries.first_high = first_summary.map(|(_, summary)| summary.high);
        Ok(())
    }

    /// Returns the first summary that ends at or above `id`.
    fn find_summary(
        &self,
        store: &dyn Store,
        id: EntryId,
    ) -> Result<Option<(RowKey, Summary)>, StoreError> {
        Ok(store.load_range(&self.build_summary_range(id), 1)?.pop())
    }

    /// Iterates over the summaries that end at or above `id`.
    fn open_summary_cursor(&self, id: EntryId) -> RowCursor<Summary> {
        RowCursor::new(self.build_summary_range(id))
    }

    fn build_summary_range(&self, id: EntryId) -> Range<RowKey> {
        runs::build_key_range(&self.object.table_prefix(ObjectTable::Summary), id)
    }
}

/// Deletes the nodes and summaries of `stream` that end below `below`, within `budget`. Returns
/// whether none remains. `cursor` is the position among the nodes.
pub(in crate::keyspace) fn delete_detached_extents(
    cx: &mut Context<'_>,
    stream: ObjectId,
    below: EntryId,
    cursor: &mut Bytes,
    budget: &mut RowBudget,
) -> Result<bool, StoreError> {
    let [nodes, summaries] = build_detached_ranges(stream, below);
    Ok(deletion::delete_rows(cx, stream, cursor, &nodes, budget)?
        && deletion::delete_rows(cx, stream, &mut Bytes::new(), &summaries, budget)?)
}

fn build_detached_ranges(stream: ObjectId, below: EntryId) -> [Range<RowKey>; 2] {
    [ObjectTable::Extent, ObjectTable::Summary]
        .map(|table| stream.table_prefix(table)..stream.table_prefix(table).with_entry_id(below))
}

fn build_summary_key(stream: ObjectId, high: EntryId) -> RowKey {
    stream.table_prefix(ObjectTable::Summary).with_entry_id(high)
}
