//! Each Raft group's last checkpoint, and the changes that are not yet written to the database.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;

use super::{BatchKey, CheckpointTables, LastApplied, Layer};
use crate::group_id::{GroupSerial, RaftGroupId};
use crate::segment::BatchLocation;

/// Maps each retained batch to its location, and each freed batch to `None`.
pub(crate) type BatchChanges = BTreeMap<BatchKey, Option<BatchLocation>>;

/// An immutable layer with the changes between two [`crate::State::freeze`] calls.
pub(crate) struct FrozenChanges {
    pub freeze_number: u64,
    pub rows: Layer,
    pub batches: BatchChanges,
    pub applied: LastApplied,
    pub size_bytes: u64,
}

/// The last checkpoint, and the frozen changes that are not yet written, oldest first.
#[derive(Clone)]
pub(crate) struct StateView {
    pub tables: Arc<CheckpointTables>,
    pub applied: Option<LastApplied>,
    pub frozen: Vec<Arc<FrozenChanges>>,
}

pub(crate) struct PendingChanges {
    pub view: Arc<StateView>,
    /// `batches`, `changed_bytes` and `changed_since` cover the changes since the last freeze.
    pub batches: BatchChanges,
    pub changed_bytes: u64,
    pub changed_since: Option<Duration>,
    pub freeze_count: u64,
    pub appended_bytes_at_freeze: u64,
    pub active_checkpoint_count: u32,
    pub has_state_handle: bool,
}

pub(crate) struct GroupState {
    pub id: RaftGroupId,
    pub serial: GroupSerial,
    pub pending: Mutex<PendingChanges>,
    pub is_removed: AtomicBool,
}

impl GroupState {
    pub(super) fn new(
        id: RaftGroupId,
        serial: GroupSerial,
        tables: Arc<CheckpointTables>,
        applied: Option<LastApplied>,
    ) -> Self {
        let pending = PendingChanges {
            view: Arc::new(StateView { tables, applied, frozen: Vec::new() }),
            batches: BatchChanges::new(),
            changed_bytes: 0,
            changed_since: None,
            freeze_count: 0,
            appended_bytes_at_freeze: 0,
            active_checkpoint_count: 0,
            has_state_handle: false,
        };
        Self { id, serial, pending: Mutex::new(pending), is_removed: AtomicBool::new(false) }
    }

    pub fn view(&self) -> Arc<StateView> {
        self.pending.lock().view.clone()
    }

    /// The applied log index of the last checkpoint.
    pub fn checkpoint_index(&self) -> Option<u64> {
        self.pending.lock().view.applied.as_ref().map(|applied| applied.index)
    }

    pub(super) fn set_checkpoint(
        &self,
        tables: Arc<CheckpointTables>,
        applied: Option<LastApplied>,
    ) {
        let mut pending = self.pending.lock();
        let view = Arc::make_mut(&mut pending.view);
        (view.tables, view.applied) = (tables, applied);
    }
}
