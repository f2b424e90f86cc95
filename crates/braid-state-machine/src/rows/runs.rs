//! Run tables, in which each row covers a range of consecutive IDs and no two rows overlap.
//!
//! A row's key ends with its last ID. So a scan from any ID starts at the run that contains it, and
//! removing a run's prefix, as trims and acknowledgements do, rewrites the row in place.

use std::ops::{ControlFlow, Range};

use braid_protocol::EntryId;
use braid_protocol::command::IdRun;
use serde::de::DeserializeOwned;

use super::{RowKey, TypedStore};
use crate::{Direction, Store, StoreError};

/// The inclusive ID range from `low` to `high`. It is empty if `low > high`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub low: EntryId,
    pub high: EntryId,
}

impl Span {
    pub const ALL: Self = Self { low: EntryId::MIN, high: EntryId::MAX };
    const EMPTY: Self = Self { low: EntryId::MAX, high: EntryId::MIN };

    pub fn from_exclusive_low(id: EntryId) -> Self {
        id.checked_next().map_or(Self::EMPTY, |low| Self { low, ..Self::ALL })
    }

    pub fn from_exclusive_high(id: EntryId) -> Self {
        id.checked_previous().map_or(Self::EMPTY, |high| Self { high, ..Self::ALL })
    }

    pub fn intersect(self, other: Self) -> Self {
        Self { low: self.low.max(other.low), high: self.high.min(other.high) }
    }

    /// Returns the intersection of `run` with this span.
    pub fn intersect_run(self, run: IdRun) -> Option<IdRun> {
        let (first, last) = (run.first.max(self.low), run.last_id().min(self.high));
        (first <= last).then(|| IdRun { first, count: compute_id_offset(first, last) + 1 })
    }
}

impl From<IdRun> for Span {
    fn from(run: IdRun) -> Self {
        Self { low: run.first, high: run.last_id() }
    }
}

/// Returns `to - from`. Both IDs must be in the same run.
pub(crate) fn compute_id_offset(from: EntryId, to: EntryId) -> u64 {
    (to.to_bits() - from.to_bits()) as u64
}

pub(crate) trait Run: Sized {
    fn id_run(&self) -> IdRun;

    /// Returns a copy of the row restricted to `ids`, which must be a subrange of its IDs.
    fn restrict_to_ids(&self, ids: IdRun) -> Self;

    fn restrict_to_span(&self, span: Span) -> Option<Self> {
        span.intersect_run(self.id_run()).map(|ids| self.restrict_to_ids(ids))
    }

    /// Splits the row into the parts before, inside and after `span`.
    fn split_at_span(&self, span: Span) -> [Option<Self>; 3] {
        [Span::from_exclusive_high(span.low), span, Span::from_exclusive_low(span.high)]
            .map(|part| self.restrict_to_span(part))
    }
}

/// A set of disjoint runs, sorted by ID.
pub(crate) trait RunTable<T> {
    /// Visits the runs whose last ID is at least `low`, in ascending order.
    fn scan_forward(
        &self,
        store: &dyn Store,
        low: EntryId,
        visit: impl FnMut(T) -> ControlFlow<()>,
    ) -> Result<(), StoreError>;

    /// Visits the runs whose last ID is in `last_ids`, in descending order.
    fn scan_backward(
        &self,
        store: &dyn Store,
        last_ids: Range<EntryId>,
        visit: impl FnMut(T) -> ControlFlow<()>,
    ) -> Result<(), StoreError>;
}

/// The table with this key prefix, which stores one run per row.
impl<T: DeserializeOwned> RunTable<T> for RowKey {
    fn scan_forward(
        &self,
        store: &dyn Store,
        low: EntryId,
        mut visit: impl FnMut(T) -> ControlFlow<()>,
    ) -> Result<(), StoreError> {
        store.visit_rows(&build_key_range(self, low), Direction::Forward, |_, row| visit(row))
    }

    fn scan_backward(
        &self,
        store: &dyn Store,
        last_ids: Range<EntryId>,
        mut visit: impl FnMut(T) -> ControlFlow<()>,
    ) -> Result<(), StoreError> {
        let keys =
            self.clone().with_entry_id(last_ids.start)..self.clone().with_entry_id(last_ids.end);
        store.visit_rows(&keys, Direction::Backward, |_, row| visit(row))
    }
}

/// Returns the key range of the rows in `table` whose last ID is at least `low`.
pub(crate) fn build_key_range(table: &RowKey, low: EntryId) -> Range<RowKey> {
    table.clone().with_entry_id(low)..table.clone().into_prefix_range().end
}

/// Loads the unclipped rows that overlap `span`, in ID order.
pub(crate) fn load_overlapping_runs<T: Run>(
    store: &dyn Store,
    table: &impl RunTable<T>,
    span: Span,
) -> Result<Vec<T>, StoreError> {
    let mut rows: Vec<T> = Vec::new();
    visit_runs_forward(store, table, span, |row| {
        rows.push(row);
        ControlFlow::Continue(())
    })?;
    Ok(rows)
}

/// Returns the rows for the first `limit` existing IDs of `span`, scanning in `direction`.
pub(crate) fn select_runs<T: Run>(
    store: &dyn Store,
    table: &impl RunTable<T>,
    span: Span,
    direction: Direction,
    limit: u64,
) -> Result<Vec<T>, StoreError> {
    let mut rows: Vec<T> = Vec::new();
    visit_runs(store, table, span, direction, limit, |row| {
        rows.push(row);
        ControlFlow::Continue(())
    })?;
    Ok(rows)
}

/// Calls `visit` on each row that [`select_runs`] would return, without collecting them.
pub(crate) fn visit_runs<T: Run>(
    store: &dyn Store,
    table: &impl RunTable<T>,
    span: Span,
    direction: Direction,
    mut limit: u64,
    mut visit: impl FnMut(T) -> ControlFlow<()>,
) -> Result<(), StoreError> {
    if limit == 0 {
        return Ok(());
    }
    let mut visit_clipped = |row: T| {
        let Some(ids) = span.intersect_run(row.id_run()) else { return ControlFlow::Break(()) };
        let count = ids.count.min(limit);
        let skipped_count = if direction == Direction::Forward { 0 } else { ids.count - count };
        let ids = IdRun { first: ids.first.saturating_add(skipped_count), count };
        visit(if ids == row.id_run() { row } else { row.restrict_to_ids(ids) })?;
        limit -= count;
        if limit == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    if direction == Direction::Forward {
        return visit_runs_forward(store, table, span, visit_clipped);
    }
    let mut flow: ControlFlow<()> = ControlFlow::Continue(());
    visit_runs_forward(store, table, Span { low: span.high, ..span }, |row| {
        flow = visit_clipped(row);
        ControlFlow::Break(())
    })?;
    if flow.is_continue() {
        table.scan_backward(store, span.low..span.high, visit_clipped)?;
    }
    Ok(())
}

/// Returns the row, clipped to one ID, for the first existing ID of `span` in `direction`.
pub(crate) fn find_first_run<T: Run>(
    store: &dyn Store,
    table: &impl RunTable<T>,
    span: Span,
    direction: Direction,
) -> Result<Option<T>, StoreError> {
    Ok(select_runs(store, table, span, direction, 1)?.pop())
}

/// Splits `ids` into the runs that exist in `table`, with their rows, and the gaps between them.
pub(crate) fn split_by_presence<T: Run>(
    store: &dyn Store,
    table: &impl RunTable<T>,
    ids: IdRun,
) -> Result<Vec<(IdRun, Option<T>)>, StoreError> {
    let mut parts: Vec<(IdRun, Option<T>)> = Vec::new();
    let mut remaining_ids: Option<IdRun> = Some(ids);
    for row in select_runs(store, table, ids.into(), Direction::Forward, u64::MAX)? {
        let row_ids = row.id_run();
        parts.extend(
            remaining_ids
                .and_then(|remaining_ids| {
                    Span::from_exclusive_high(row_ids.first).intersect_run(remaining_ids)
                })
                .map(|gap| (gap, None)),
        );
        parts.push((row_ids, Some(row)));
        remaining_ids = Span::from_exclusive_low(row_ids.last_id()).intersect_run(ids);
    }
    parts.extend(remaining_ids.map(|gap| (gap, None)));
    Ok(parts)
}

/// Loads every row of `table`. Panics if a row is empty, overlaps another, or has the wrong key.
pub(crate) fn load_disjoint_runs<T: Run + DeserializeOwned>(
    store: &dyn Store,
    table: RowKey,
) -> Result<Vec<T>, StoreError> {
    let mut rows: Vec<T> = Vec::new();
    for (key, row) in store.load_all::<T>(table.clone())? {
        let (ids, previous) = (row.id_run(), rows.last().map(Run::id_run));
        assert!(
            ids.count > 0 && key == table.clone().with_entry_id(ids.last_id()),
            "run {ids:?} is empty or has the wrong row key {key:?}"
        );
        assert!(
            previous.is_none_or(|it| it.last_id() < ids.first),
            "{ids:?} overlaps {previous:?}"
        );
        rows.push(row);
    }
    Ok(rows)
}

fn visit_runs_forward<T: Run>(
    store: &dyn Store,
    table: &impl RunTable<T>,
    span: Span,
    mut visit: impl FnMut(T) -> ControlFlow<()>,
) -> Result<(), StoreError> {
    if span.low > span.high {
        return Ok(());
    }
    table.scan_forward(store, span.low, |row: T| {
        let ids = row.id_run();
        if ids.first > span.high {
            return ControlFlow::Break(());
        }
        visit(row)?;
        if ids.last_id() < span.high { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })
}
