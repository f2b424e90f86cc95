//! Writes frozen changes to the database, concurrently with the application of later entries.

use std::sync::Arc;

use super::{RaftGroup, Snapshot};
use crate::Result;
use crate::checkpoint::GroupRow;

/// The state as of a [`super::State::freeze`] call, which is not yet written.
pub struct Checkpoint {
    pub(super) group: RaftGroup,
    /// The checkpoint covers all frozen changes up to and including this number.
    pub(super) freeze_number: u64,
}

impl Checkpoint {
    /// Blocking. Returns a snapshot of the group's latest checkpoint: this one, unless a later
    /// checkpoint or a snapshot installation superseded it. `None` only if nothing was applied.
    pub fn write(self) -> Result<Option<Snapshot>> {
        let RaftGroup { context, state } = &self.group;
        self.group.check_usable()?;
        // Entries may be applied before they are synced locally, so sync the log first.
        context.wal.journal.lock().push_committed(state.serial);
        context.wal.flush()?;
        let mut database = context.checkpoints.lock_database()?;
        self.group.check_usable()?;
        let view = state.view();
        let covered_layers = &view.frozen
            [..view.frozen.partition_point(|it| it.freeze_number <= self.freeze_number)];
        if let Some(last) = covered_layers.last() {
            let generation = view.tables.generation;
            let row = GroupRow { id: state.id, generation, applied: Some(last.applied.clone()) };
            context.checkpoints.commit(&mut database, |writer| {
                for frozen in covered_layers {
                    writer.write_rows(generation, &frozen.rows)?;
                    writer.write_batches(
                        generation,
                        frozen.batches.iter().map(|(&key, &location)| (key, location)),
                    )?;
                }
                writer.set_group(state.serial, Some(row))
            })?;
            // Until removed, the layers duplicate the new checkpoint, which does not affect reads.
            let mut pending = state.pending.lock();
            Arc::make_mut(&mut pending.view)
                .frozen
                .retain(|it| it.freeze_number > self.freeze_number);
        }
        drop(database);
        self.group.create_snapshot()
    }
}

impl Drop for Checkpoint {
    fn drop(&mut self) {
        self.group.state.pending.lock().active_checkpoint_count -= 1;
    }
}
