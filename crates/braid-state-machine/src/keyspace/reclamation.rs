//! Deletes unreachable rows in bounded steps: those of deleted objects, those that a trim detached
//! from a live object, and those of flushed databases.
//!
//! Invariant: a step changes no reply, except for the estimate of `MEMORY USAGE`.

use braid_protocol::EntryId;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{ObjectLockCheck, collection, deletion, flush, stream};
use crate::StoreError;
use crate::context::Context;
use crate::rows::objects::ObjectId;
use crate::rows::{RowKey, Table, TypedStore};

/// The value at which the count of queued reclamation tasks saturates.
pub const MAX_RECLAMATION_BACKLOG: u32 = 512;
/// The number of tasks that one step loads from each queue.
pub(super) const MAX_TASKS_PER_STEP: usize = 256;
/// The number of rows that a task loads with one scan.
pub(super) const ROWS_PER_SCAN: usize = 64;

/// The amount of work that a step may still do, in rows.
pub(super) struct RowBudget(usize);

impl RowBudget {
    pub const STEP: Self = Self(1024);
    pub const UNLIMITED: Self = Self(usize::MAX);

    pub fn is_exhausted(&self) -> bool {
        self.0 == 0
    }

    /// Subtracts `row_count`, plus one row for each KiB of `size_bytes`.
    pub fn consume(&mut self, row_count: usize, size_bytes: usize) {
        self.0 = self.0.saturating_sub(row_count + (size_bytes >> 10));
    }
}

/// The rows that a live object no longer uses.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum DetachedRows {
    /// The subtrees of a list or a sorted set that have a row in `ObjectTable::DetachedPage`.
    Pages,
    /// A stream's index nodes and summaries that end below `below`. The nodes before the row key
    /// suffix `cursor` are already deleted.
    Extents { below: EntryId, cursor: Bytes },
}

impl DetachedRows {
    /// Queues these rows of `object` for deletion, and replaces its previous task.
    pub fn enqueue(&self, cx: &mut Context<'_>, object: ObjectId) -> Result<(), StoreError> {
        cx.store.save_row(&build_queue_key(object), &(object, self))
    }

    pub fn load(cx: &Context<'_>, object: ObjectId) -> Result<Option<Self>, StoreError> {
        let task: Option<(ObjectId, Self)> = cx.store.load_row(&build_queue_key(object))?;
        Ok(task.map(|(_, rows)| rows))
    }

    /// Deletes rows within `budget`, and then updates or removes the task of `object`.
    pub fn delete(
        mut self,
        cx: &mut Context<'_>,
        object: ObjectId,
        budget: &mut RowBudget,
    ) -> Result<(), StoreError> {
        let is_finished = match &mut self {
            Self::Pages => collection::delete_detached_pages(cx, object, budget)?,
            Self::Extents { below, cursor } => {
                stream::delete_detached_extents(cx, object, *below, cursor, budget)?
            }
        };
        budget.consume(1, 0);
        match is_finished {
            true => cx.store.remove_row(&build_queue_key(object)),
            false => self.enqueue(cx, object),
        }
    }
}

/// Runs one step. Writes nothing if no task can run.
pub(crate) fn run_reclamation_step(
    cx: &mut Context<'_>,
    is_object_locked: ObjectLockCheck,
) -> Result<(), StoreError> {
    let mut budget = RowBudget::STEP;
    // The detached rows of a partly deleted object may reference missing rows.
    if !deletion::delete_newest_objects(cx, &mut budget)? {
        return Ok(());
    }
    let queue = RowKey::new(Table::DetachedQueue).into_prefix_range();
    for (_, (object, rows)) in
        cx.store.load_range::<(ObjectId, DetachedRows)>(&queue, MAX_TASKS_PER_STEP)?
    {
        if budget.is_exhausted() {
            break;
        }
        // A value transfer reads or writes the rows of a locked object over several log entries.
        if !is_object_locked(cx, object)? {
            rows.delete(cx, object, &mut budget)?;
        }
    }
    flush::delete_flushed_keys(cx, &mut budget)
}

pub(crate) fn count_reclamation_tasks(cx: &Context<'_>) -> Result<u32, StoreError> {
    let mut task_count = 0;
    for table in [Table::DeletionQueue, Table::DetachedQueue, Table::FlushedGeneration] {
        let limit = (MAX_RECLAMATION_BACKLOG - task_count) as usize;
        let tasks = cx.store.load_range::<()>(&RowKey::new(table).into_prefix_range(), limit)?;
        task_count += tasks.len() as u32;
    }
    Ok(task_count)
}

fn build_queue_key(object: ObjectId) -> RowKey {
    object.append_to_key(RowKey::new(Table::DetachedQueue))
}
