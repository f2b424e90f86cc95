//! Commits to the database, and keeps every Raft group's view of it current.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::writer::DatabaseWriter;
use super::{BatchKey, Database, Generation, GroupRow, GroupState, PageFile};
use crate::group_id::{GroupSerial, RaftGroupId};
use crate::health::Health;
use crate::segment::{BatchLocation, LogPosition, SegmentId};
use crate::wal::{GroupLog, Journal, Wal};
use crate::{Error, Result};

pub(crate) struct LiveBatch {
    pub generation: Generation,
    pub key: BatchKey,
    pub location: BatchLocation,
}

pub(crate) struct CheckpointStore {
    /// `None` once closed.
    database: Mutex<Option<Database>>,
    pub pages: Arc<PageFile>,
    pub groups: Mutex<BTreeMap<RaftGroupId, Arc<GroupState>>>,
    pub abandoned_generations: Mutex<Vec<Generation>>,
    /// The journal's `queued_bytes` at the last recovery point.
    pub recovery_point_bytes: AtomicU64,
    wal: Arc<Wal>,
    health: Arc<Health>,
}

impl CheckpointStore {
    /// Opens the last checkpoint of each group in `database`.
    pub fn load(
        database: Database,
        pages: Arc<PageFile>,
        wal: Arc<Wal>,
        health: Arc<Health>,
    ) -> Result<Self> {
        let mut groups = BTreeMap::new();
        for (&serial, row) in &database.metadata.groups {
            let tables = database.open_tables(row.generation)?;
            let state = GroupState::new(row.id, serial, tables, row.applied.clone());
            groups.insert(row.id, Arc::new(state));
        }
        Ok(Self {
            abandoned_generations: Mutex::new(database.list_orphaned_generations()?),
            database: Mutex::new(Some(database)),
            pages,
            groups: Mutex::new(groups),
            recovery_point_bytes: AtomicU64::new(0),
            wal,
            health,
        })
    }

    pub fn lock_database(&self) -> Result<MappedMutexGuard<'_, Database>> {
        let database = self.database.lock();
        self.health.check_running()?;
        MutexGuard::try_map(database, Option::as_mut).map_err(|_| Error::Closed)
    }

    /// Runs `operation` in a transaction, commits it, and refreshes every group's view.
    pub fn commit<T>(
        &self,
        database: &mut Database,
        operation: impl FnOnce(&mut DatabaseWriter<'_>) -> Result<T>,
    ) -> Result<T> {
        database.metadata.meta.synced = self.wal.journal.lock().synced;
        self.health.stop_if_fatal(database.run_transaction(operation).and_then(|result| {
            for group in self.groups.lock().values() {
                if let Some(row) = database.metadata.groups.get(&group.serial) {
                    group
                        .set_checkpoint(database.open_tables(row.generation)?, row.applied.clone());
                }
            }
            Ok(result)
        }))
    }

    /// Durably creates a group with an empty checkpoint and an empty log.
    pub fn create_group(
        &self,
        database: &mut Database,
        id: RaftGroupId,
    ) -> Result<Arc<GroupState>> {
        let (serial, generation) = self.commit(database, |writer| {
            let generation = writer.create_generation()?;
            let serial = GroupSerial(generation.0);
            writer.set_group(serial, Some(GroupRow { id, generation, applied: None }))?;
            Ok((serial, generation))
        })?;
        let tables = self.health.stop_if_fatal(database.open_tables(generation))?;
        let state = Arc::new(GroupState::new(id, serial, tables, None));
        self.wal.journal.lock().logs.insert(serial, GroupLog::default());
        self.groups.lock().insert(id, state.clone());
        Ok(state)
    }

    /// Durably removes a group's checkpoint and log. Returns `None` if the group does not exist.
    pub fn remove_group(
        &self,
        database: &mut Database,
        id: RaftGroupId,
    ) -> Result<Option<Arc<GroupState>>> {
        let Some(state) = self.groups.lock().remove(&id) else { return Ok(None) };
        state.is_removed.store(true, Relaxed);
        self.wal.journal.lock().logs.remove(&state.serial);
        self.commit(database, |writer| writer.set_group(state.serial, None))?;
        Ok(Some(state))
    }

    /// Drops the tables of staged snapshots whose receivers were dropped.
    pub fn drop_abandoned_generations(&self, database: &mut Database) -> Result<()> {
        let abandoned = std::mem::take(&mut *self.abandoned_generations.lock());
        if abandoned.is_empty() {
            return Ok(());
        }
        self.commit(database, |writer| {
            abandoned.iter().try_for_each(|&it| writer.drop_generation(it))
        })
    }

    /// Persists every group's offset index, so that recovery starts at the log's current end.
    pub fn save_recovery_point(&self, database: &mut Database) -> Result<()> {
        self.save_recovery_point_at(database, Journal::close_frame)
    }

    /// No record may follow the position that `get_position` returns.
    pub fn save_recovery_point_at(
        &self,
        database: &mut Database,
        get_position: impl FnOnce(&mut Journal) -> LogPosition,
    ) -> Result<()> {
        let mut journal = self.wal.journal.lock();
        let (recovery_point, queued_bytes) = (get_position(&mut journal), journal.queued_bytes);
        let logs: Vec<_> = journal.logs.iter().map(|(&id, log)| (id, log.index.clone())).collect();
        drop(journal);
        self.wal.flush()?;
        self.commit(database, |writer| writer.set_recovery_point(recovery_point, &logs))?;
        self.recovery_point_bytes.store(queued_bytes, Relaxed);
        Ok(())
    }

    /// Returns the batches in `segment` that the last checkpoint of any group references.
    pub fn list_live_batches(&self, segment: SegmentId) -> Result<Vec<LiveBatch>> {
        let database = self.lock_database()?;
        let mut index_ranges = Vec::new();
        for group in self.groups.lock().values() {
            let tables = group.view().tables.clone();
            let indexes = database.get_index_bounds(segment, tables.generation);
            index_ranges.extend(indexes.map(|indexes| (tables, indexes)));
        }
        drop(database);

        let mut batches = Vec::new();
        for (tables, (first_index, last_index)) in index_ranges {
            tables.scan_batches((first_index, 0), |key, location| {
                if location.span.segment == segment {
                    batches.push(LiveBatch { generation: tables.generation, key, location });
                }
                if key.0 > last_index { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            })?;
        }
        Ok(batches)
    }

    /// Syncs the log's pending frames, and closes the database.
    pub fn close(&self) -> Result<()> {
        let mut database = self.database.lock();
        let flush_result = self.wal.finish_shutdown();
        *database = None;
        flush_result
    }
}
