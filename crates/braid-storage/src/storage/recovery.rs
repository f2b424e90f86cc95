//! Opens the storage's layers from a data directory, and replays the log.

use std::sync::{Arc, OnceLock};

use crate::checkpoint::{CheckpointStore, Database, PageFile};
use crate::disk::DataDir;
use crate::group::GroupContext;
use crate::health::Health;
use crate::migration::migrate_directory;
use crate::segment::{PREALLOCATED_SEGMENT_FILE, SegmentStore};
use crate::wal::{Journal, PositionFile, Recovery, Wal};
use crate::{Disk, Error, Identity, Options, Result, directory};

/// The caller must hold the directory lock.
pub(super) fn recover_storage(
    disk: &Arc<dyn Disk>,
    options: Options,
) -> Result<(Identity, GroupContext)> {
    let dir = DataDir(&**disk);
    let fatal_error = Arc::<OnceLock<Error>>::default();
    let (identity, pages, database) = open_database(dir, &options, &fatal_error)?;
    let health = Arc::new(Health::new(disk.clone(), options.on_fatal.clone(), fatal_error));
    let get_database_bytes = {
        let pages = pages.clone();
        move || pages.used_bytes()
    };
    let segments = Arc::new(SegmentStore::load(
        disk.clone(),
        &options,
        database.used_segments(),
        get_database_bytes,
    )?);
    let (journal, position_file) = replay_log(dir, identity.disk_id, &segments, &database)?;
    let on_queued = options.on_queued.clone();
    let wal =
        Arc::new(Wal::new(journal, position_file, on_queued, segments.clone(), health.clone()));
    let checkpoints = CheckpointStore::load(database, pages, wal.clone(), health.clone())?;
    let context = GroupContext::new(options, health, segments, wal, checkpoints);
    finish_recovery(dir, &context).map(|()| (identity, context))
}

/// The identity file is written last, so its presence implies that all other files exist.
fn open_database(
    dir: DataDir<'_>,
    options: &Options,
    fatal_error: &Arc<OnceLock<Error>>,
) -> Result<(Identity, Arc<PageFile>, Database)> {
    let stored_identity = directory::validate_directory(dir, options.node_id)?;
    directory::remove_temp_files(dir)?;
    dir.remove_file(PREALLOCATED_SEGMENT_FILE)?;
    // After a process crash, the last directory changes may not be durable yet.
    dir.sync()?;
    let is_new = stored_identity.is_none();
    let identity = stored_identity.unwrap_or(Identity {
        node: options.node_id,
        disk_id: options.new_disk_id,
        cluster: None,
    });
    let pages = Arc::new(if is_new {
        PageFile::create(dir, identity.disk_id)?
    } else {
        migrate_directory(dir, &identity, options)?;
        PageFile::open(dir, identity.disk_id)?
    });
    let database =
        Database::open(pages.clone(), is_new, options.row_cache_bytes, fatal_error.clone())?;
    if is_new {
        PositionFile::create(dir)?;
        directory::save_identity(dir, &identity)?;
    }
    Ok((identity, pages, database))
}

/// Replays the log from the recovery point in `database`.
fn replay_log(
    dir: DataDir<'_>,
    salt: u64,
    segments: &SegmentStore,
    database: &Database,
) -> Result<(Journal, PositionFile)> {
    let (meta, pin) = (database.metadata.meta, segments.pin());
    let segment_ids = pin.iter_sizes().map(|(id, _)| id).chain(database.used_segments());
    let last_segment = segment_ids.filter(|id| !id.is_pack()).max().unwrap_or_default();
    let mut logs = database.load_logs()?;
    let (position_file, synced) = PositionFile::open(dir)?;
    let recovery = Recovery { dir, salt, logs: &mut logs, synced: synced.max(meta.synced) };
    let (end, records_end) = recovery.replay_log(meta.recovery_point, last_segment)?;
    Ok((Journal::new(logs, end, records_end, salt), position_file))
}

/// Verifies that every referenced segment exists, and starts a new segment.
fn finish_recovery(dir: DataDir<'_>, context: &GroupContext) -> Result<()> {
    let GroupContext { options, segments, wal, checkpoints, .. } = context;
    let mut database = checkpoints.lock_database()?;
    checkpoints.drop_abandoned_generations(&mut database)?;
    segments.update_disk_usage()?;
    let mut journal = wal.journal.lock();
    let pin = segments.pin();
    let spans = journal.logs.values().flat_map(|log| log.index.spans());
    let used_segments = spans.map(|span| span.segment).chain(database.used_segments());
    if let Some(missing_id) = { used_segments }.find(|&id| !pin.contains(id)) {
        return Err(dir.make_missing_file_error(&missing_id.to_file_name()));
    }
    journal.next_segment_bytes = segments.compute_segment_size(0);
    journal.seal();
    let first_segment_bytes = journal.next_segment_bytes.min(options.min_segment_bytes as u32);
    let replayed_bytes: u64 = journal.logs.values().map(|log| log.appended_bytes).sum();
    drop(journal);
    if !segments.disk_monitor.is_full() {
        segments
            .grow_preallocated_segment(first_segment_bytes.into(), first_segment_bytes.into())?;
    }
    wal.flush()?;
    // Otherwise, repeated restarts would keep increasing the amount of log to replay.
    if replayed_bytes > options.checkpoint_log_bytes / 2 {
        // Not in the new segment, or the next open would take that for progress.
        checkpoints.save_recovery_point_at(&mut database, |_| wal.recovered_end)?;
    }
    Ok(())
}
