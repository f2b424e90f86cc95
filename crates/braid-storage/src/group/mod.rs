//! The handles of one Raft group: its [`Log`], its [`State`], and its checkpoints and snapshots.
//!
//! [`RaftGroup`] has the operations that do not need the [`State`]: batch reads, snapshots, and the
//! checkpoint and log purge policies.

mod checkpoint;
mod context;
mod digest;
mod log;
mod snapshot;
mod state;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use braid_protocol::{Batch, BatchName};
pub use checkpoint::Checkpoint;
use context::compute_cache_weight;
pub(crate) use context::{GroupContext, PurgeRequest};
pub use digest::{DigestCursor, RangeDigest};
pub use log::Log;
pub use snapshot::{Snapshot, SnapshotChunk, SnapshotCursor, SnapshotReceiver};
pub use state::State;

use crate::checkpoint::GroupState;
use crate::wal::GroupLog;
use crate::{Error, RaftGroupId, Result};

/// Bounds a log's in-memory offset index, which uses 12 bytes per entry.
const MAX_RETAINED_ENTRIES: usize = 200_000;
/// Replaces [`MAX_RETAINED_ENTRIES`] while a follower is being repaired from a snapshot.
const MAX_REPAIR_ENTRIES: u64 = 2_000_000;
/// A group applies backpressure when its unwritten changes exceed the size of this many
/// checkpoints.
const MAX_UNWRITTEN_CHECKPOINTS: u64 = 4;

#[derive(Clone)]
pub struct RaftGroup {
    pub(crate) context: Arc<GroupContext>,
    pub(crate) state: Arc<GroupState>,
}

impl RaftGroup {
    pub fn id(&self) -> RaftGroupId {
        self.state.id
    }

    pub fn log(&self) -> Log {
        Log(self.clone())
    }

    /// Looks up a batch in the caches only. Ignores `name.shard`.
    pub fn get_cached_batch(&self, name: BatchName) -> Option<Batch> {
        let (serial, index) = (self.state.serial, name.index.0);
        if let Some(batches) = self.context.applied_batch_cache.lock().get(&(serial, index)) {
            return batches.get(name.ordinal as usize).cloned();
        }
        self.context.read_batch_cache.lock().get(&(serial, (index, name.ordinal))).cloned()
    }

    /// Blocking. Returns `Ok(None)` if the batch was freed, never retained, or not yet applied.
    pub fn read_batch(&self, name: BatchName) -> Result<Option<Batch>> {
        let (context, key) = (&self.context, (name.index.0, name.ordinal));
        self.check_usable()?;
        if let Some(batch) = self.get_cached_batch(name) {
            return Ok(Some(batch));
        }
        loop {
            let pending = self.state.pending.lock();
            // Pinning after reading `synced` covers every segment before `synced`. Pinning under
            // the lock covers every segment of `view`, unless the group was removed, which the
            // check below detects.
            let synced = context.wal.journal.lock().synced;
            let (pin, view) = (context.segments.pin(), pending.view.clone());
            let pending_location = pending.batches.get(&key).copied();
            drop(pending);
            self.check_usable()?;
            let find_in_frozen =
                || view.frozen.iter().rev().find_map(|it| it.batches.get(&key).copied());
            let location = match pending_location.or_else(find_in_frozen) {
                Some(location) => location,
                None => context.health.stop_if_fatal(view.tables.get_batch_location(key))?,
            };
            let Some(location) = location else { return Ok(None) };
            if location.span.is_before(synced) {
                let batch =
                    context.health.check_batch_read(pin.read_batch(&context.segments, location))?;
                let (key, weight) = ((self.state.serial, key), compute_cache_weight(&batch));
                context.read_batch_cache.lock().insert(key, batch.clone(), weight);
                return Ok(Some(batch));
            }
            context.wal.flush()?;
        }
    }

    /// Non-blocking. Poll it after applying entries, and about once per second. Returns false while
    /// a checkpoint is being written, and if nothing was applied since the last checkpoint.
    pub fn is_checkpoint_due(&self) -> bool {
        let options = &self.context.options;
        let appended_bytes = self.inspect_log(|log| log.appended_bytes);
        let pending = self.state.pending.lock();
        let is_due = |changed_since| {
            let log_bytes = appended_bytes.saturating_sub(pending.appended_bytes_at_freeze);
            pending.changed_bytes >= options.checkpoint_overlay_bytes
                || log_bytes >= options.checkpoint_log_bytes
                || self.context.now() >= changed_since + options.checkpoint_interval
        };
        pending.active_checkpoint_count == 0
            && (!pending.view.frozen.is_empty() || pending.changed_since.is_some_and(is_due))
    }

    /// Non-blocking. Whether checkpoints lag, so that the caller must pause applies or proposals.
    pub fn has_checkpoint_backlog(&self) -> bool {
        let pending = self.state.pending.lock();
        let frozen_bytes: u64 = pending.view.frozen.iter().map(|frozen| frozen.size_bytes).sum();
        (pending.changed_bytes + frozen_bytes) / MAX_UNWRITTEN_CHECKPOINTS
            > self.context.options.checkpoint_overlay_bytes
    }

    /// Non-blocking. Returns the index through which to purge the log now, if any. It never exceeds
    /// the last checkpoint. Poll it after each checkpoint, and about once per second.
    ///
    /// Purging bounds the log's size and entry count, and releases segments that only the log
    /// references. `needed_from` is the lowest index that a follower lacks, if known. Entries from
    /// that index on are retained while those bounds and the free disk space allow.
    pub fn get_purge_index(&self, needed_from: Option<u64>) -> Option<u64> {
        let checkpoint_index = self.state.checkpoint_index()?;
        let request = *self.context.purge_request.lock();
        self.inspect_log(|GroupLog { index, .. }| {
            let limit_index = index
                .compute_purge_index(self.context.options.retained_log_bytes, MAX_RETAINED_ENTRIES);
            let mut requested_index = index.find_last_index_through(request.last_segment);
            if let Some(needed_index) = needed_from.filter(|_| !request.is_urgent) {
                requested_index = requested_index.min(needed_index.checked_sub(1));
            }
            Some(limit_index.max(requested_index)?.min(checkpoint_index))
                .filter(|it| index.index_range().contains(it))
        })
    }

    /// Non-blocking. Whether the log from `first_index` on may be retained for a follower's repair.
    ///
    /// Its size may exceed the normal limit by `extra_bytes`, but may not exceed the remaining disk
    /// space. It therefore uses at most half of the free space, or one segment of the reserve.
    pub fn can_retain_log(&self, first_index: u64, extra_bytes: u64) -> bool {
        let (options, disk_monitor) = (&self.context.options, &self.context.segments.disk_monitor);
        let max_bytes = (options.retained_log_bytes + options.checkpoint_log_bytes + extra_bytes)
            .min(disk_monitor.available_bytes().max(disk_monitor.max_segment_bytes().into()));
        self.inspect_log(|GroupLog { index, .. }| {
            index.index_range().end.saturating_sub(first_index) <= MAX_REPAIR_ENTRIES
                && index.compute_size_from(first_index) <= max_bytes
        })
    }

    /// Non-blocking. Returns a snapshot of the last checkpoint, or `None` if there is none.
    pub fn create_snapshot(&self) -> Result<Option<Snapshot>> {
        let pending = self.state.pending.lock();
        let (view, pin) = (pending.view.clone(), self.context.segments.pin());
        drop(pending);
        self.check_usable()?;
        let make_snapshot =
            |applied| Snapshot::new(self.clone(), applied, view.tables.clone(), pin);
        Ok(view.applied.clone().map(make_snapshot))
    }

    /// Non-blocking. Returns a receiver that stages an incoming snapshot.
    pub fn receive_snapshot(&self) -> Result<SnapshotReceiver> {
        self.check_usable().map(|()| SnapshotReceiver::new(self.clone()))
    }

    fn check_usable(&self) -> Result<()> {
        self.context.health.check_running()?;
        if self.state.is_removed.load(Relaxed) {
            Err(Error::GroupRemoved(self.id()))
        } else {
            Ok(())
        }
    }

    /// Calls `inspect` on the group's log. Returns `T::default()` if the group was removed.
    fn inspect_log<T: Default>(&self, inspect: impl FnOnce(&GroupLog) -> T) -> T {
        self.context
            .wal
            .journal
            .lock()
            .logs
            .get(&self.state.serial)
            .map(inspect)
            .unwrap_or_default()
    }

    /// Reverts to the last checkpoint. The caller must hold the database lock.
    pub(crate) fn discard_changes(&self) {
        let mut pending = self.state.pending.lock();
        Arc::make_mut(&mut pending.view).frozen.clear();
        (pending.batches, pending.changed_bytes, pending.changed_since) = Default::default();
        drop(pending);
        self.context.applied_batch_cache.lock().retain(|&(serial, _)| serial != self.state.serial);
        self.context.read_batch_cache.lock().retain(|&(serial, _)| serial != self.state.serial);
    }
}
