//! Deletes the rows of unreferenced objects, a bounded number per log entry.

use std::ops::{ControlFlow, Range};

use braid_protocol::Extra;
use bytes::Bytes;

use super::MAX_ROWS_PER_TICK;
use super::group::ConsumerGroup;
use super::reclamation::{MAX_TASKS_PER_STEP, ROWS_PER_SCAN, RowBudget};
use super::stream::decode_index_rows;
use crate::context::Context;
use crate::rows::objects::{
    OBJECT_TABLE_OFFSET, ObjectId, ObjectTable, is_in_table, load_raw_rows,
};
use crate::rows::{RowKey, Table, TypedStore};
use crate::{Direction, StoreError, batch_references};

/// A row of the deletion queue: an object, and the cursor of [`delete_rows`].
type DeletionTask = (ObjectId, Extra<Bytes>);

/// Queues `object`, which is no longer referenced, for deletion by later reclamation steps.
pub(crate) fn schedule_deletion(cx: &mut Context<'_>, object: ObjectId) -> Result<(), StoreError> {
    cx.store.save_row(&build_queue_key(object), &object)
}

/// Deletes queued objects within `budget`. Returns whether none of them remains.
///
/// The newest come first, so that short-lived keys do not accumulate behind a large object.
pub(super) fn delete_newest_objects(
    cx: &mut Context<'_>,
    budget: &mut RowBudget,
) -> Result<bool, StoreError> {
    let (queue, mut tasks) = (RowKey::new(Table::DeletionQueue).into_prefix_range(), Vec::new());
    cx.store.visit_rows(&queue, Direction::Backward, |_, task: DeletionTask| {
        tasks.push(task);
        match tasks.len() < MAX_TASKS_PER_STEP {
            true => ControlFlow::Continue(()),
            false => ControlFlow::Break(()),
        }
    })?;
    let is_whole_queue = tasks.len() < MAX_TASKS_PER_STEP;
    for (object, Extra(cursor)) in tasks {
        if !delete_object(cx, object, cursor, budget)? {
            return Ok(false);
        }
        cx.store.remove_row(&build_queue_key(object))?;
    }
    Ok(is_whole_queue)
}

/// Returns whether `budget` sufficed to delete `object`. If not, queues the remainder.
pub(super) fn delete_object(
    cx: &mut Context<'_>,
    object: ObjectId,
    mut cursor: Bytes,
    budget: &mut RowBudget,
) -> Result<bool, StoreError> {
    let (keys, is_resumed) = (object.key_prefix().into_prefix_range(), !cursor.is_empty());
    let mut is_deleted = delete_rows(cx, object, &mut cursor, &keys, budget)?;
    if is_deleted && is_resumed {
        // The expiry of an idempotency key may have written a row before the cursor.
        cursor.clear();
        is_deleted = delete_rows(cx, object, &mut cursor, &keys, budget)?;
    }
    budget.consume(1, 0);
    if !is_deleted {
        cx.store.save_row::<DeletionTask>(&build_queue_key(object), &(object, Extra(cursor)))?;
    }
    Ok(is_deleted)
}

/// Deletes the rows of `object` in `keys` within `budget`. Returns whether none remains.
///
/// `cursor` is the row key suffix at which to resume, or empty at the start. Without it, each scan
/// would skip the store's tombstones of all rows that were deleted since its last checkpoint.
pub(super) fn delete_rows(
    cx: &mut Context<'_>,
    object: ObjectId,
    cursor: &mut Bytes,
    keys: &Range<RowKey>,
    budget: &mut RowBudget,
) -> Result<bool, StoreError> {
    while !budget.is_exhausted() {
        let start = match cursor.is_empty() {
            true => keys.start.clone(),
            false => object.key_prefix().with_bytes(cursor),
        };
        let rows = load_raw_rows(cx.store, &(start..keys.end.clone()), ROWS_PER_SCAN)?;
        let Some(mut last_row) = rows.first().map(|(row, _)| row) else { return Ok(true) };
        for (row, value) in &rows {
            budget.consume(delete_row(cx, row, value)?, value.len());
            last_row = row;
            if budget.is_exhausted() {
                break;
            }
        }
        *cursor = [&last_row.as_ref()[OBJECT_TABLE_OFFSET..], &[0]].concat().into();
    }
    Ok(false)
}

/// The deletion work of a tick of release 0.1.0.
pub(super) fn delete_oldest_objects(cx: &mut Context<'_>) -> Result<(), StoreError> {
    let mut row_budget = MAX_ROWS_PER_TICK;
    for (queue_key, object) in cx.store.load_range::<ObjectId>(
        &RowKey::new(Table::DeletionQueue).into_prefix_range(),
        row_budget,
    )? {
        let rows = load_raw_rows(cx.store, &object.key_prefix().into_prefix_range(), row_budget)?;
        for (row, value) in &rows {
            if row_budget == 0 {
                break;
            }
            row_budget = row_budget.saturating_sub(delete_row(cx, row, value)?);
        }
        if !load_raw_rows(cx.store, &object.key_prefix().into_prefix_range(), 1)?.is_empty() {
            break;
        }
        cx.store.remove_row(&queue_key)?;
        if row_budget == 0 {
            break;
        }
    }
    Ok(())
}

/// Deletes an object's `row`, and releases what it references. Returns its cost in rows.
fn delete_row(cx: &mut Context<'_>, row: &RowKey, value: &[u8]) -> Result<usize, StoreError> {
    let mut index_rows = Vec::new();
    if is_in_table(row, ObjectTable::Extent) {
        index_rows = decode_index_rows(row, value)?;
    } else if is_in_table(row, ObjectTable::Group) {
        schedule_deletion(cx, postcard::from_bytes::<ConsumerGroup>(value)?.object)?;
    }
    for index_row in &index_rows {
        batch_references::release_batches(cx, &index_row.extent.placement)?;
    }
    cx.store.remove_row(row)?;
    Ok(index_rows.len().max(1))
}

fn build_queue_key(object: ObjectId) -> RowKey {
    object.append_to_key(RowKey::new(Table::DeletionQueue))
}
