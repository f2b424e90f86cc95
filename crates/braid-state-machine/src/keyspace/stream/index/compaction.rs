//! Moves a stream's entries out of shared batches, into batches of its own.
//!
//! A shared batch is freed only when all of its streams have removed their entries, and reading a
//! stream from shared batches takes one disk read per entry. So entries that outlive
//! [`COMPACTION_DELAY`] are copied: a query lists them, and the leader's router proposes the copies.
//!
//! Invariant: a stream with an entry in a shared batch has a row in the compaction queue, and
//! `shared_from` is at most that entry's ID.

use std::ops::ControlFlow;
use std::time::Duration;

use braid_protocol::command::IdRun;
use braid_protocol::{
    BatchName, BatchSlice, Compaction, CompactionTask, EntryId, EntryPlacement, Extent, Key,
};

use super::StreamHeader;
use super::row::IndexRow;
use crate::context::Context;
use crate::keyspace::directory::{self, KeyRecord, Value};
use crate::keyspace::split_store_error;
use crate::keyspace::stream::Stream;
use crate::rows::runs::{RunTable, Span, compute_id_offset};
use crate::rows::{RowCursor, RowKey, Table, TypedStore};
use crate::{StoreError, batch_references, locks};

/// A stream is compacted once its oldest entry in a shared batch has reached this age. Entries of
/// at least half this age are copied together.
pub const COMPACTION_DELAY: Duration = Duration::from_secs(20);
const COMPACTION_DELAY_MS: u64 = COMPACTION_DELAY.as_millis() as u64;
/// The delay after which a stream that a transaction had locked is checked again.
const LOCKED_RETRY_DELAY_MS: u64 = 1000;

/// The limits of one stream's task, and so of the batch that it creates.
const MAX_ROWS_PER_TASK: usize = 1024;
const MAX_BYTES_PER_TASK: u64 = 128 << 10;
/// One log entry stops adding tasks at either of these limits.
const MAX_TASKS_PER_STEP: usize = 256;
const MAX_ROWS_PER_STEP: usize = 2048;

impl StreamHeader {
    /// Records that the entries from `first` on were just added in a shared batch.
    pub(in crate::keyspace::stream) fn record_shared_append(
        &mut self,
        cx: &mut Context<'_>,
        key: &Key,
        first: EntryId,
    ) -> Result<(), StoreError> {
        let shared_from = &mut self.index_mut().shared_from;
        match shared_from.replace(shared_from.map_or(first, |id| id.min(first))) {
            Some(_) => Ok(()),
            None => self.schedule_compaction(cx, key),
        }
    }

    /// Queues the stream under `key`, if it may have entries in shared batches.
    pub fn schedule_compaction(&self, cx: &mut Context<'_>, key: &Key) -> Result<(), StoreError> {
        match self.index().shared_from {
            Some(_) => enqueue_stream(cx, key, cx.leader_context.elapsed_ms + COMPACTION_DELAY_MS),
            None => Ok(()),
        }
    }

    /// Visits up to [`MAX_ROWS_PER_TASK`] rows from `shared_from` on, with their positions.
    fn scan_shared_range(
        &self,
        cx: &Context<'_>,
        mut visit: impl FnMut(usize, IndexRow) -> ControlFlow<()>,
    ) -> Result<(), StoreError> {
        let Some(low) = self.index().shared_from else { return Ok(()) };
        let mut position = 0;
        self.scan_forward(cx.store, low, |row| {
            visit(position, row)?;
            position += 1;
            if position < MAX_ROWS_PER_TASK {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        })
    }
}

/// Returns the tasks of the streams that are due, longest overdue first.
pub(crate) fn list_compaction_tasks(cx: &Context<'_>) -> Result<Vec<CompactionTask>, StoreError> {
    let (queue, now_ms) = (RowKey::new(Table::CompactionQueue), cx.leader_context.elapsed_ms);
    let mut due_streams: RowCursor<(u64, Key)> =
        RowCursor::new(queue.clone()..queue.with_number(now_ms));
    let max_added_ms = now_ms.saturating_sub(COMPACTION_DELAY_MS / 2).cast_signed();
    let (mut tasks, mut row_count): (Vec<CompactionTask>, usize) = (Vec::new(), 0);
    while !cx.leader_context.is_disk_full
        && tasks.len() < MAX_TASKS_PER_STEP
        && row_count < MAX_ROWS_PER_STEP
        && let Some((due_ms, key)) = due_streams.next_value(cx.store)?
    {
        let (mut lineage, mut extents, mut size_bytes) = ((0, 0), Vec::<Extent>::new(), 0);
        if let Some(KeyRecord { value: Value::Stream(header), .. }) =
            directory::load_record(cx, &key)?
        {
            lineage = header.lineage();
            header.scan_shared_range(cx, |_, row| {
                row_count += 1;
                if !row.is_shared() {
                    return ControlFlow::Continue(());
                }
                if row.added_ms() > max_added_ms || size_bytes >= MAX_BYTES_PER_TASK {
                    return ControlFlow::Break(());
                }
                size_bytes += row.extent.size_bytes();
                extents.push(row.extent);
                ControlFlow::Continue(())
            })?;
        }
        tasks.push(CompactionTask { key, due_ms, lineage, extents });
    }
    Ok(tasks)
}

/// Applies `compactions`. Each that has IDs owns one batch, and these start at `first_batch`.
pub(crate) fn apply_compactions(
    cx: &mut Context<'_>,
    compactions: &[Compaction],
    first_batch: BatchName,
) -> Result<(), StoreError> {
    let mut batch = first_batch;
    for compaction in compactions {
        apply_compaction(cx, compaction, batch)?;
        if !compaction.ids.is_empty() {
            batch_references::discard_if_unreferenced(cx, batch)?;
            batch.ordinal += 1;
        }
    }
    Ok(())
}

fn apply_compaction(
    cx: &mut Context<'_>,
    Compaction { key, due_ms, lineage, ids }: &Compaction,
    batch: BatchName,
) -> Result<(), StoreError> {
    let now_ms = cx.leader_context.elapsed_ms;
    cx.store.remove_row(&build_queue_key(*due_ms, key))?;
    if locks::is_locked(cx, key)? {
        return enqueue_stream(cx, key, now_ms + LOCKED_RETRY_DELAY_MS);
    }
    let Ok(Some(mut stream)) = split_store_error(Stream::open(cx, key))? else { return Ok(()) };
    let header = &mut *stream.header;
    if header.lineage() == *lineage {
        relocate_rows(cx, header, ids, batch)?;
    }
    let mut next_row: Option<IndexRow> = None;
    header.scan_shared_range(cx, |position, row| {
        if !row.is_shared() && position + 1 < MAX_ROWS_PER_TASK {
            return ControlFlow::Continue(());
        }
        next_row = Some(row);
        ControlFlow::Break(())
    })?;
    header.index_mut().shared_from = next_row.as_ref().map(|row| row.extent.first);
    if let Some(row) = next_row {
        enqueue_stream(cx, key, row.added_ms().cast_unsigned().min(now_ms) + COMPACTION_DELAY_MS)?;
    }
    stream.save(cx)
}

/// Points the shared rows within `copied_ids` at `batch`, which holds those entries in order.
fn relocate_rows(
    cx: &mut Context<'_>,
    header: &mut StreamHeader,
    copied_ids: &[IdRun],
    batch: BatchName,
) -> Result<(), StoreError> {
    let (Some(first), Some(last)) = (copied_ids.first(), copied_ids.last()) else { return Ok(()) };
    let span = Span { low: first.first, high: last.last_id() };
    let (mut runs, mut run_start) = (copied_ids.iter().peekable(), 0);
    let mut moves: Vec<(EntryPlacement, EntryPlacement)> = Vec::with_capacity(copied_ids.len());
    // Rows can only have shrunk since they were listed, so each is within one run or in none.
    header.rewrite_rows(cx, span, |mut row| {
        let first = row.extent.first;
        while let Some(run) = runs.next_if(|run| run.last_id() < first) {
            run_start += run.count;
        }
        if let Some(run) = runs.peek().filter(|run| run.first <= first && row.is_shared()) {
            let old_placement = row.extent.placement.clone();
            let start = (run_start + compute_id_offset(run.first, first)) as u32;
            let slice = BatchSlice { batch, start, ..old_placement.slices[0] };
            row.relocate(EntryPlacement::from_slice(slice));
            moves.push((old_placement, row.extent.placement.clone()));
        }
        [Some(row), None]
    })?;
    moves.iter().try_for_each(|(old_placement, new_placement)| {
        batch_references::retain_batches(cx, new_placement)?;
        batch_references::release_batches(cx, old_placement)
    })
}

/// Asserts this module's invariant for the stream at `key`, whose index has `rows`.
pub(in crate::keyspace::stream) fn assert_compaction_scheduled(
    cx: &Context<'_>,
    key: &Key,
    header: &StreamHeader,
    rows: &[IndexRow],
) -> Result<(), StoreError> {
    if let Some(row) = rows.iter().find(|row| row.is_shared()) {
        let shared_from = header.index().shared_from;
        assert!(
            shared_from.is_some_and(|id| id <= row.extent.first),
            "{row:?} is below {shared_from:?}"
        );
        let queue = cx.store.load_all::<(u64, Key)>(RowKey::new(Table::CompactionQueue))?;
        assert!(queue.iter().any(|(_, (_, queued))| queued == key), "{key:?} is not queued");
    }
    Ok(())
}

fn enqueue_stream(cx: &mut Context<'_>, key: &Key, due_ms: u64) -> Result<(), StoreError> {
    cx.store.save_row(&build_queue_key(due_ms, key), &(due_ms, key))
}

fn build_queue_key(due_ms: u64, key: &Key) -> RowKey {
    RowKey::new(Table::CompactionQueue).with_number(due_ms).with_key(key)
}
