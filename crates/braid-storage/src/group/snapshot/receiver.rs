//! Stages a snapshot's chunks in new tables and packs, and switches a group to them in one commit.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;

use braid_protocol::Batch;

use super::{NextItem, SnapshotChunk, SnapshotCursor};
use crate::checkpoint::{BatchKey, Generation, GroupRow, LastApplied, Layer};
use crate::segment::PackWriter;
use crate::{Error, RaftGroup, Result};

/// Stages an incoming snapshot. Dropping it is cheap, and its staged data is then reclaimed, as it
/// is after a crash.
pub struct SnapshotReceiver {
    group: RaftGroup,
    pack_writer: PackWriter,
    generation: Option<Generation>,
    /// The snapshot that was last passed to [`Self::resume`].
    snapshot: Option<LastApplied>,
    /// The start of the next chunk. `None` after a failure, which may have staged a partial chunk.
    cursor: Option<SnapshotCursor>,
    /// The total size of the staged batches, and of those that a later snapshot no longer contains.
    packed_bytes: u64,
    freed_bytes: u64,
}

impl SnapshotReceiver {
    pub(crate) fn new(group: RaftGroup) -> Self {
        Self {
            pack_writer: PackWriter::new(group.context.segments.clone()),
            group,
            generation: None,
            snapshot: None,
            cursor: Some(SnapshotCursor::default()),
            packed_bytes: 0,
            freed_bytes: 0,
        }
    }

    /// Non-blocking. Returns the cursor from which to send the snapshot taken at `applied`.
    ///
    /// The same snapshot resumes after the last staged chunk. A later snapshot reuses the staged
    /// batches, unless more than half of their bytes have been freed.
    pub fn resume(&mut self, applied: &LastApplied) -> SnapshotCursor {
        let is_reusable = self.freed_bytes <= self.packed_bytes / 2;
        let cursor = match (self.snapshot.take(), self.cursor.take()) {
            (Some(previous), Some(cursor)) if previous == *applied => cursor,
            (Some(previous), Some(cursor)) if previous.index < applied.index && is_reusable => {
                SnapshotCursor { next: NextItem::default(), ..cursor }
            }
            _ => {
                *self = Self::new(self.group.clone());
                SnapshotCursor::default()
            }
        };
        (self.snapshot, self.cursor) = (Some(applied.clone()), Some(cursor.clone()));
        cursor
    }

    /// Blocking. Chunks must be staged in the order in which they were read. Returns
    /// [`Error::DiskFull`] if the storage is full.
    pub fn stage_chunk(&mut self, chunk: SnapshotChunk) -> Result<()> {
        let context = self.group.context.clone();
        self.group.check_usable()?;
        if self.cursor.as_ref() != Some(&chunk.start) {
            return Err(Error::InvalidCall("the snapshot chunk is out of order"));
        }
        context.health.stop_if_fatal(context.segments.update_disk_usage())?;
        if context.segments.disk_monitor.is_full() {
            return Err(Error::DiskFull);
        }
        self.cursor = None;
        let freed = context.health.stop_if_fatal(self.collect_freed_batches(&chunk))?;
        let mut rows = Layer::default();
        chunk.rows.into_iter().for_each(|(key, value)| rows.put(&key, value));
        let append_to_pack = |(key, batch): &(BatchKey, Batch)| {
            self.packed_bytes += batch.as_bytes().len() as u64;
            Ok((*key, Some(self.pack_writer.append_batch(batch)?)))
        };
        let added: Vec<_> =
            context.health.stop_if_fatal(chunk.batches.iter().map(append_to_pack).collect())?;
        if chunk.end.next == NextItem::End {
            context.health.stop_if_fatal(self.pack_writer.sync())?;
        }
        context.checkpoints.commit(&mut *context.checkpoints.lock_database()?, |writer| {
            let generation = self.generation.map_or_else(|| writer.create_generation(), Ok)?;
            self.generation = Some(generation);
            if chunk.start.next == NextItem::default() {
                writer.clear_rows(generation)?;
            }
            writer.write_rows(generation, &rows)?;
            writer.write_batches(generation, freed.into_iter().map(|key| (key, None)).chain(added))
        })?;
        self.cursor = Some(chunk.end);
        Ok(())
    }

    /// Returns the staged batches in the key range of `chunk` that it does not list as reused.
    fn collect_freed_batches(&mut self, chunk: &SnapshotChunk) -> Result<Vec<BatchKey>> {
        let (mut reused, mut freed) = (chunk.reused_batches.iter().peekable(), Vec::new());
        if let (Some(generation), &NextItem::Batch(start)) = (self.generation, &chunk.start.next)
            && start < chunk.start.staged_below
        {
            let tables = self.group.context.checkpoints.lock_database()?.open_tables(generation)?;
            tables.scan_batches(start, |key, location| {
                if matches!(chunk.end.next, NextItem::Batch(end) if key >= end) {
                    return Break(());
                }
                if reused.next_if_eq(&&(key, location.crc)).is_none() {
                    self.freed_bytes += u64::from(location.span.length);
                    freed.push(key);
                }
                Continue(())
            })?;
        }
        match reused.next() {
            Some(_) => Err(Error::InvalidCall("the snapshot chunk reuses an unstaged batch")),
            None => Ok(freed),
        }
    }

    /// Whether the last chunk was staged. [`crate::State::install_snapshot`] fails until then.
    pub fn is_complete(&self) -> bool {
        self.cursor.as_ref().is_some_and(|cursor| cursor.next == NextItem::End)
    }

    pub(crate) fn install_into(mut self, group: &RaftGroup, applied: LastApplied) -> Result<()> {
        let RaftGroup { context, state } = group;
        let is_ready = self.is_complete() && Arc::ptr_eq(state, &self.group.state);
        let generation = (self.generation.filter(|_| is_ready))
            .ok_or(Error::InvalidCall("the snapshot is incomplete or for another group"))?;
        // Syncs the log first, so that a crash cannot keep the snapshot but lose a log truncation
        // that preceded it.
        context.wal.flush()?;
        let mut database = context.checkpoints.lock_database()?;
        group.check_usable()?;
        self.pack_writer.register_packs();
        self.generation = None;
        let row = GroupRow { id: state.id, generation, applied: Some(applied) };
        context
            .checkpoints
            .commit(&mut database, |writer| writer.set_group(state.serial, Some(row)))?;
        group.discard_changes();
        Ok(())
    }
}

impl Drop for SnapshotReceiver {
    fn drop(&mut self) {
        self.group.context.checkpoints.abandoned_generations.lock().extend(self.generation);
    }
}
