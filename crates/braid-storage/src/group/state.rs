//! A Raft group's rows and batches: an in-memory overlay of changes on the last checkpoint.

use std::ops::Range;
use std::sync::Arc;

use braid_protocol::{Batch, BatchName};
use braid_state_machine::{Direction, Row, Store, StoreError, Visitor};
use bytes::Bytes;

use super::{Checkpoint, RaftGroup, SnapshotReceiver, compute_cache_weight};
use crate::checkpoint::{
    BatchChanges, FrozenChanges, KeyRange, LastApplied, Layer, LayerStack, StateView,
};
use crate::wal::locate_batches;
use crate::{Error, Result};

/// The memory used by each retained or freed batch until it is checkpointed.
const BATCH_CHANGE_BYTES: u64 = 64;

/// A Raft group's mutable state. When opened, it equals the last checkpoint.
pub struct State {
    pub(super) group: RaftGroup,
    pub(super) rows: Layer,
    applied: Option<LastApplied>,
}

impl State {
    pub(crate) fn new(group: RaftGroup) -> Self {
        Self { applied: group.state.view().applied.clone(), rows: Layer::default(), group }
    }

    /// Retains `batches` beyond the purge of their log entry. They must be the batches of the entry
    /// at `index`, which must still be in the log.
    pub fn retain_batches(&mut self, index: u64, batches: &[Batch]) -> Result<()> {
        let RaftGroup { context, state } = &self.group;
        self.group.check_usable()?;
        let record = self.group.inspect_log(|log| log.index.get_span(index));
        let locations = (record.and_then(|record| locate_batches(record, batches)))
            .ok_or(Error::InvalidCall("the batches to retain are not in the log"))?;
        let retained =
            (0..).zip(locations).map(|(ordinal, location)| ((index, ordinal), Some(location)));
        state.pending.lock().batches.extend(retained);
        let weight = batches.iter().map(compute_cache_weight).sum();
        context.applied_batch_cache.lock().insert((state.serial, index), batches.into(), weight);
        Ok(())
    }

    pub fn free_batches(&mut self, names: &[BatchName]) {
        let RaftGroup { context, state } = &self.group;
        let keys = names.iter().map(|name| (name.index.0, name.ordinal));
        let mut pending = state.pending.lock();
        for key in keys.clone() {
            // A batch is retained only once, so one retained since the last freeze is in no lower
            // layer.
            if let Some(Some(_)) = pending.batches.insert(key, None) {
                pending.batches.remove(&key);
            }
        }
        drop(pending);
        let (mut applied_cache, mut read_cache) =
            (context.applied_batch_cache.lock(), context.read_batch_cache.lock());
        for key in keys {
            applied_cache.remove(&(state.serial, key.0));
            read_cache.remove(&(state.serial, key));
        }
    }

    /// Call it at an entry boundary, at least once before each [`Self::freeze`].
    pub fn set_applied(&mut self, index: u64, meta: Bytes) {
        self.applied = Some(LastApplied { index, meta });
        let mut pending = self.group.state.pending.lock();
        pending.changed_bytes = self.compute_changed_bytes(&pending.batches);
        pending.changed_since.get_or_insert_with(|| self.group.context.now());
    }

    fn compute_changed_bytes(&self, batches: &BatchChanges) -> u64 {
        self.rows.size_bytes + batches.len() as u64 * BATCH_CHANGE_BYTES
    }

    pub fn applied(&self) -> Option<&LastApplied> {
        self.applied.as_ref()
    }

    /// Non-blocking. Entries can be applied while the returned checkpoint is written. Dropping it
    /// unwritten is safe, because the next checkpoint covers its changes.
    pub fn freeze(&mut self) -> Checkpoint {
        let appended_bytes = self.group.inspect_log(|log| log.appended_bytes);
        let mut pending = self.group.state.pending.lock();
        pending.active_checkpoint_count += 1;
        if let (Some(_), Some(applied)) = (pending.changed_since.take(), self.applied.clone()) {
            pending.freeze_count += 1;
            pending.appended_bytes_at_freeze = appended_bytes;
            pending.changed_bytes = 0;
            let frozen = FrozenChanges {
                size_bytes: self.compute_changed_bytes(&pending.batches),
                freeze_number: pending.freeze_count,
                rows: std::mem::take(&mut self.rows),
                batches: std::mem::take(&mut pending.batches),
                applied,
            };
            Arc::make_mut(&mut pending.view).frozen.push(Arc::new(frozen));
        }
        Checkpoint { group: self.group.clone(), freeze_number: pending.freeze_count }
    }

    /// Blocking. Atomically and durably replaces the rows, the batches and `applied` with the
    /// snapshot in `receiver`. Does not modify the log.
    pub fn install_snapshot(
        &mut self,
        receiver: SnapshotReceiver,
        applied: LastApplied,
    ) -> Result<()> {
        receiver.install_into(&self.group, applied.clone())?;
        (self.rows, self.applied) = (Layer::default(), Some(applied));
        Ok(())
    }

    fn scan_keys(
        &self,
        keys: KeyRange<'_>,
        direction: Direction,
        visit: &mut Visitor,
    ) -> Result<()> {
        read_lower_layers(&self.group, |lower_layers| {
            self.rows.scan(lower_layers, keys, direction, visit).map(drop)
        })
    }
}

/// Calls `read` on the frozen layers and the checkpoint, which are below the mutable layer.
fn read_lower_layers<T>(
    group: &RaftGroup,
    read: impl FnOnce(LayerStack<'_>) -> Result<T>,
) -> Result<T> {
    group.check_usable()?;
    let StateView { frozen, tables, .. } = &*group.state.view();
    group.context.health.stop_if_fatal(read(LayerStack { frozen, tables }))
}

impl Store for State {
    fn get(&self, key: &[u8]) -> Result<Option<Row<'_>>, StoreError> {
        Ok(match self.rows.get(key) {
            Some(value) => value.map(Row::Borrowed),
            None => read_lower_layers(&self.group, |lower_layers| lower_layers.get(key))?
                .map(Row::Owned),
        })
    }

    fn scan(
        &self,
        keys: Range<&[u8]>,
        direction: Direction,
        visit: &mut Visitor<'_>,
    ) -> Result<(), StoreError> {
        Ok(self.scan_keys(KeyRange { start: keys.start, end: Some(keys.end) }, direction, visit)?)
    }

    fn put(&mut self, key: &[u8], value: Bytes) -> Result<(), StoreError> {
        self.rows.put(key, value);
        Ok(())
    }

    fn put_new(&mut self, key: &[u8], value: Bytes) -> Result<(), StoreError> {
        debug_assert!(!matches!(self.get(key), Ok(Some(_))), "row {key:?} already exists");
        self.rows.put_new(key, value);
        Ok(())
    }

    fn delete(&mut self, key: &[u8]) -> Result<(), StoreError> {
        Ok(read_lower_layers(&self.group, |lower_layers| self.rows.delete(key, lower_layers))?)
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.group.state.pending.lock().has_state_handle = false;
    }
}
