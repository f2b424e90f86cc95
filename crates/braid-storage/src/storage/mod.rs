//! Opens and closes a node's storage, and creates and removes its Raft groups.

mod invariants;
mod recovery;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::disk::DataDir;
use crate::group::GroupContext;
use crate::health::{record_damage_metrics, reset_damage_metrics};
use crate::maintenance::{Maintenance, TICK_INTERVAL};
use crate::scrub::{ScrubTarget, Scrubber};
use crate::{
    Damage, Disk, Error, Identity, Options, RaftGroup, RaftGroupId, Result, State, directory,
};

/// Closes when the last clone is dropped. Other handles then return [`Error::Closed`].
#[derive(Clone)]
pub struct Storage(Arc<StorageInner>);

/// Counts the log's group commits since the storage was opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct SyncProgress {
    pub completed_count: u64,
    /// The number of group commits that are queued or in progress.
    pub pending_count: u64,
}

struct StorageInner {
    shared: Arc<SharedState>,
    /// Used only if `use_threads` is false.
    maintenance: Mutex<Maintenance>,
    scrubber: Mutex<Scrubber>,
    /// `None` once closed.
    resources: Mutex<Option<OpenResources>>,
}

/// The part of the storage that the background threads also reference.
struct SharedState {
    disk: Arc<dyn Disk>,
    identity: Mutex<Identity>,
    context: Arc<GroupContext>,
}

impl SharedState {
    fn dir(&self) -> DataDir<'_> {
        DataDir(&*self.disk)
    }

    /// Performs the scrubber's reads that are due at `now`.
    fn run_scrubber(&self, scrubber: &mut Scrubber, now: Duration) -> Result<()> {
        let GroupContext { health, segments, wal, checkpoints, .. } = &*self.context;
        let (dir, identity) = (self.dir(), &self.identity);
        let target = ScrubTarget { dir, identity, segments, wal, checkpoints, health };
        health.stop_if_fatal(scrubber.run_due_reads(&target, now))
    }
}

struct OpenResources {
    threads: Vec<JoinHandle<()>>,
    _lock: Box<dyn Send + Sync>,
}

impl Storage {
    /// Blocking. Locks the directory and recovers it, or initializes it with the IDs in `options`.
    pub fn open(disk: Arc<dyn Disk>, options: Options) -> Result<Self> {
        let resources = OpenResources {
            threads: Vec::new(),
            _lock: directory::lock_directory(DataDir(&*disk))?,
        };
        let result = recovery::recover_storage(&disk, options);
        if let Err(Error::Damaged(_)) = result {
            record_damage_metrics();
        }
        let (identity, context) = result?;
        let (identity, context) = (Mutex::new(identity), Arc::new(context));
        let inner = StorageInner {
            maintenance: Mutex::default(),
            scrubber: Mutex::new(Scrubber::new(&context.options)),
            shared: Arc::new(SharedState { disk, identity, context }),
            resources: Mutex::new(Some(resources)),
        };
        reset_damage_metrics();
        if inner.shared.context.options.use_threads {
            inner.spawn_thread("braid-log", |shared| shared.context.wal.write_until_closed())?;
            inner.spawn_thread("braid-maintain", run_maintenance_until_closed)?;
            inner.spawn_thread("braid-scrub", scrub_until_closed)?;
        }
        Ok(Self(Arc::new(inner)))
    }

    /// Blocking. Returns the directory's identity, or `None` if it is missing or unreadable.
    pub fn read_identity(disk: &dyn Disk) -> Option<Identity> {
        directory::load_identity(DataDir(disk)).ok()
    }

    /// Blocking. Moves all storage files into a new subdirectory, and returns its path. Call it
    /// after [`Error::Damaged`].
    pub fn move_damaged_files(disk: &dyn Disk) -> Result<String> {
        directory::move_damaged_files(DataDir(disk))
    }

    /// Blocking. Lists the subdirectories that [`Self::move_damaged_files`] has created.
    pub fn list_damaged_directories(&self) -> Result<Vec<String>> {
        directory::list_damaged_directories(self.dir())
    }

    /// Blocking. Deletes the subdirectory `name`, and returns its path.
    pub fn remove_damaged_directory(&self, name: &str) -> Result<String> {
        let SharedState { disk, .. } = &*self.0.shared;
        self.dir().map_io_error(name, disk.remove_directory(name)).map(|()| disk.format_path(name))
    }

    pub fn identity(&self) -> Identity {
        self.0.shared.identity.lock().clone()
    }

    /// Blocking. Atomically and durably stores `cluster` in the identity file.
    pub fn set_cluster(&self, cluster: Bytes) -> Result<()> {
        let context = self.context();
        // The database lock excludes other writers and a close, without blocking `identity` reads.
        let _database = context.checkpoints.lock_database()?;
        let identity = Identity { cluster: Some(cluster), ..self.identity() };
        context.health.stop_if_fatal(directory::save_identity(self.dir(), &identity))?;
        *self.0.shared.identity.lock() = identity;
        Ok(())
    }

    /// Blocking. Returns the last value passed to [`Self::write_history`], if any.
    pub fn read_history(&self) -> Result<Option<Bytes>> {
        self.context().health.stop_if_fatal(directory::load_history(self.dir()))
    }

    /// Blocking. Atomically and durably replaces the history file. Does not write to the log.
    pub fn write_history(&self, history: &Bytes) -> Result<()> {
        let context = self.context();
        let _database = context.checkpoints.lock_database()?;
        context.health.stop_if_fatal(directory::save_history(self.dir(), history))
    }

    /// The position up to which the log's records are durable. It never decreases, even across
    /// crashes. An open does not advance it, or an interrupted start would hide a rollback.
    pub fn synced_position(&self) -> u64 {
        self.context().wal.journal.lock().synced_records_end.to_u64()
    }

    /// The value of [`Self::synced_position`] that recovery found.
    pub fn recovered_position(&self) -> u64 {
        self.context().wal.recovered_end.to_u64()
    }

    /// Blocking. Reports the whole directory as damaged for `reason`, which stops the storage.
    pub fn mark_damaged(&self, reason: String) {
        let damage = Damage { file: String::new(), offset: 0, reason };
        let _ = self.context().health.stop_if_fatal::<()>(Err(damage.into()));
    }

    pub fn list_groups(&self) -> Vec<RaftGroupId> {
        self.context().checkpoints.groups.lock().keys().copied().collect()
    }

    /// Blocking. Durably creates the group if it is missing. Only one [`State`] per group may exist
    /// at a time.
    pub fn open_group(&self, id: RaftGroupId) -> Result<(RaftGroup, State)> {
        let checkpoints = &self.context().checkpoints;
        let mut database = checkpoints.lock_database()?;
        let existing = checkpoints.groups.lock().get(&id).cloned();
        let state = existing.map_or_else(|| checkpoints.create_group(&mut database, id), Ok)?;
        if std::mem::replace(&mut state.pending.lock().has_state_handle, true) {
            return Err(Error::InvalidCall("the Raft group is already open"));
        }
        let group = RaftGroup { context: self.context().clone(), state };
        group.discard_changes();
        Ok((group.clone(), State::new(group)))
    }

    /// Blocking, durable and idempotent. The group's handles then return [`Error::GroupRemoved`].
    pub fn remove_group(&self, id: RaftGroupId) -> Result<()> {
        let context = self.context();
        let mut database = context.checkpoints.lock_database()?;
        if let Some(state) = context.checkpoints.remove_group(&mut database, id)? {
            RaftGroup { context: context.clone(), state }.discard_changes();
        }
        Ok(())
    }

    /// Whether only the reserved disk space remains. Costs one atomic load.
    pub fn is_full(&self) -> bool {
        self.context().segments.disk_monitor.is_full()
    }

    /// Non-blocking, even while a sync hangs.
    pub fn sync_progress(&self) -> SyncProgress {
        let journal = self.context().wal.journal.lock();
        let completed_count = journal.synced_frame_count;
        SyncProgress {
            completed_count,
            pending_count: journal.queued_frame_count - completed_count,
        }
    }

    /// Non-blocking. Queues an empty group commit, to measure the latency of an idle disk.
    pub fn queue_sync(&self) {
        let context = self.context();
        let mut journal = context.wal.journal.lock();
        if context.health.check_running().is_ok() {
            journal.seal();
            drop(journal);
            context.wal.notify_writer();
        }
    }

    /// The error that stopped the storage, if any.
    pub fn fatal_error(&self) -> Option<Error> {
        self.context().health.check_not_failed().err()
    }

    /// Sets whether other nodes hold replicas. If so, a damaged batch fails only the read of that
    /// batch, and is recorded as latent damage.
    pub fn set_has_peers(&self, has_peers: bool) {
        self.context().health.latent_damage.has_peers.store(has_peers, Relaxed);
    }

    /// Sets whether other replicas could currently rebuild all of this node's data. If so, latent
    /// damage stops the storage. Otherwise (the default), only a request that reads damaged data
    /// stops it.
    pub fn set_repairable(&self, is_repairable: bool) {
        self.context().health.latent_damage.is_repairable.store(is_repairable, Relaxed);
    }

    /// The first latent damage detected since the last scrub pass without errors.
    pub fn latent_damage(&self) -> Option<Damage> {
        self.context().health.latent_damage.first_damage()
    }

    /// Blocking. Syncs the pending frames, stops the threads and releases the directory lock.
    pub fn close(&self) -> Result<()> {
        self.0.close()
    }

    /// Blocking. Reads every batch index, so it is intended for tests and the simulator.
    ///
    /// # Panics
    /// If an invariant is violated.
    pub fn assert_invariants(&self) -> Result<()> {
        invariants::assert_invariants(self.context())
    }

    /// For use without threads. Writes and syncs the pending frames. Returns false if there were
    /// none.
    pub fn flush_log(&self) -> Result<bool> {
        self.context().wal.flush()
    }

    /// For use without threads. Call it every 100 ms, and again immediately while it returns true.
    /// `now` is the time since the storage was opened.
    pub fn run_maintenance(&self, now: Duration) -> Result<bool> {
        let context = self.context();
        context.health.check_running()?;
        self.0.shared.run_scrubber(&mut self.0.scrubber.lock(), now)?;
        context.health.stop_if_fatal(self.0.maintenance.lock().run_step(context, now))
    }

    fn context(&self) -> &Arc<GroupContext> {
        &self.0.shared.context
    }

    fn dir(&self) -> DataDir<'_> {
        self.0.shared.dir()
    }
}

fn run_maintenance_until_closed(SharedState { context, .. }: &SharedState) {
    let (mut maintenance, started_at) = (Maintenance::default(), Instant::now());
    while context.health.check_running().is_ok() {
        let result = maintenance.run_step(context, started_at.elapsed());
        if !matches!(context.health.stop_if_fatal(result), Ok(true)) {
            thread::park_timeout(TICK_INTERVAL);
        }
    }
}

fn scrub_until_closed(shared: &SharedState) {
    let (mut scrubber, started_at) = (Scrubber::new(&shared.context.options), Instant::now());
    while shared.context.health.check_running().is_ok()
        && shared.run_scrubber(&mut scrubber, started_at.elapsed()).is_ok()
    {
        thread::park_timeout(TICK_INTERVAL);
    }
}

impl StorageInner {
    fn spawn_thread(&self, name: &str, run: fn(&SharedState)) -> Result<()> {
        let shared = self.shared.clone();
        let spawn_result = thread::Builder::new().name(name.into()).spawn(move || run(&shared));
        let thread = self.shared.dir().map_io_error("", spawn_result)?;
        if let Some(resources) = &mut *self.resources.lock() {
            resources.threads.push(thread);
        }
        Ok(())
    }

    fn close(&self) -> Result<()> {
        let mut resources = self.resources.lock();
        let Some(OpenResources { threads, _lock }) = resources.take() else {
            return self.shared.context.health.check_not_failed();
        };
        self.shared.context.wal.begin_shutdown();
        for thread in threads {
            thread.thread().unpark();
            if thread.join().is_err() {
                tracing::error!("a storage thread panicked");
            }
        }
        self.shared.context.checkpoints.close()
    }
}

impl Drop for StorageInner {
    fn drop(&mut self) {
        // Any error was already reported through `on_fatal`.
        let _ = self.close();
    }
}
