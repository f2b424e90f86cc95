//! The node's redb database, which stores the Raft groups, their checkpoints and the log's recovery
//! point.
//!
//! Every commit is durable, and records the log's synced position at the time of the commit.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::{Arc, OnceLock, Weak};

use braid_state_machine::Direction;
use bytes::Bytes;
use redb::{ReadableDatabase, TableHandle};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::backend::open_redb;
use super::pages::PageFile;
use super::ranges::KeyRange;
use super::tables::{CheckpointTables, Generation, TableAccessor, define_table};
use super::writer::DatabaseWriter;
use crate::group_id::GroupSerial;
use crate::segment::{LogPosition, SegmentId};
use crate::wal::GroupLog;
use crate::{Error, RaftGroupId, Result};

/// The names of the metadata tables, whose keys and values are encoded with postcard.
pub(super) const VERSION_TABLE: &str = "version";
pub(super) const META_TABLE: &str = "meta";
pub(super) const GROUPS_TABLE: &str = "groups";
pub(super) const LOGS_TABLE: &str = "logs";
pub(super) const USAGE_TABLE: &str = "usage";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastApplied {
    pub index: u64,
    pub meta: Bytes,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct MetaRow {
    /// The persisted offset indexes cover the log up to this position.
    pub recovery_point: LogPosition,
    pub synced: LogPosition,
    /// The last ID allocated to a group serial or a generation.
    pub last_id: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct GroupRow {
    pub id: RaftGroupId,
    pub generation: Generation,
    pub applied: Option<LastApplied>,
}

/// Summarizes the batches that one generation has in one segment.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct SegmentUsage {
    pub live_bytes: u64,
    /// The lowest and highest log index of any batch that was ever counted.
    pub index_bounds: (u64, u64),
}

/// An in-memory copy of the metadata tables, except for the offset indexes.
#[derive(Default)]
pub(crate) struct DatabaseMetadata {
    pub meta: MetaRow,
    pub groups: BTreeMap<GroupSerial, GroupRow>,
    pub(super) usage: BTreeMap<(SegmentId, Generation), SegmentUsage>,
}

pub(crate) struct Database {
    redb: redb::Database,
    accessor: TableAccessor,
    pub metadata: DatabaseMetadata,
    /// The number of commits since the database was opened.
    pub commit_count: u64,
    /// Shared by the [`CheckpointTables`] of the last commit.
    reader_token: Arc<()>,
    /// The tokens of earlier commits that may still have readers.
    stale_reader_tokens: Vec<Weak<()>>,
}

impl Database {
    pub fn open(
        pages: Arc<PageFile>,
        is_new: bool,
        cache_bytes: usize,
        fatal_error: Arc<OnceLock<Error>>,
    ) -> Result<Self> {
        let redb =
            open_redb(redb::Database::builder().set_cache_size(cache_bytes), &pages, fatal_error)?;
        let mut database = Self {
            redb,
            accessor: TableAccessor(pages.clone()),
            metadata: DatabaseMetadata::default(),
            commit_count: 0,
            reader_token: Arc::default(),
            stale_reader_tokens: Vec::new(),
        };
        if !is_new {
            let make_missing_row_error =
                || pages.file.make_damage_error(0u32, "the version or meta row is missing");
            pages.file.check_format_version(
                database
                    .load_table::<(), _>(VERSION_TABLE)?
                    .remove(&())
                    .ok_or_else(make_missing_row_error)?,
            )?;
            let meta = database
                .load_table::<(), _>(META_TABLE)?
                .remove(&())
                .ok_or_else(make_missing_row_error)?;
            database.metadata = DatabaseMetadata {
                meta,
                groups: database.load_table(GROUPS_TABLE)?,
                usage: database.load_table(USAGE_TABLE)?,
            };
        }
        // Without an open reader, redb follows the commit with a non-durable commit, which slows
        // every cache miss until the next commit.
        let _reader = database.accessor.map_error(database.redb.begin_read())?;
        // An existing database also needs this commit, to store the page allocator and version.
        database.run_transaction(|writer| writer.initialize_tables())?;
        Ok(database)
    }

    /// Whether a snapshot or scan still reads an earlier commit, whose pages cannot be freed yet.
    pub fn has_stale_readers(&self) -> bool {
        self.stale_reader_tokens.iter().any(|token| token.strong_count() > 0)
    }

    fn load_table<K: DeserializeOwned + Ord, V: DeserializeOwned>(
        &self,
        name: &str,
    ) -> Result<BTreeMap<K, V>> {
        let accessor = &self.accessor;
        let rows = accessor.map_error(
            accessor.map_error(self.redb.begin_read())?.open_table(define_table(name)),
        )?;
        let mut decoded_rows = BTreeMap::new();
        let _ = accessor.scan_table(&rows, KeyRange::ALL, Direction::Forward, |key, value| {
            decoded_rows.insert(accessor.decode_value(key)?, accessor.decode_value(value)?);
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(decoded_rows)
    }

    /// Loads each group's log as of the recovery point.
    pub fn load_logs(&self) -> Result<BTreeMap<GroupSerial, GroupLog>> {
        let mut offset_indexes = self.load_table::<GroupSerial, _>(LOGS_TABLE)?;
        let make_log =
            |&serial| (serial, GroupLog::new(offset_indexes.remove(&serial).unwrap_or_default()));
        Ok(self.metadata.groups.keys().map(make_log).collect())
    }

    pub fn open_tables(&self, generation: Generation) -> Result<Arc<CheckpointTables>> {
        let transaction = self.accessor.map_error(self.redb.begin_read())?;
        CheckpointTables::open(&self.accessor, &transaction, generation, self.reader_token.clone())
            .map(Arc::new)
    }

    pub fn used_segments(&self) -> impl Iterator<Item = SegmentId> {
        self.metadata.usage.keys().map(|&(segment, _)| segment)
    }

    pub fn sum_live_bytes(&self, segment: SegmentId) -> u64 {
        let key_range = (segment, Generation(0))..=(segment, Generation(u32::MAX));
        self.metadata.usage.range(key_range).map(|(_, usage)| usage.live_bytes).sum()
    }

    pub fn get_index_bounds(
        &self,
        segment: SegmentId,
        generation: Generation,
    ) -> Option<(u64, u64)> {
        self.metadata.usage.get(&(segment, generation)).map(|usage| usage.index_bounds)
    }

    /// An error leaves `metadata` inconsistent with the disk, so the caller must stop the storage.
    pub(super) fn run_transaction<T>(
        &mut self,
        operation: impl FnOnce(&mut DatabaseWriter<'_>) -> Result<T>,
    ) -> Result<T> {
        let mut transaction = self.accessor.map_error(self.redb.begin_write())?;
        // Stores the page allocator, and makes the commit two-phase. `PageFile` relies on both.
        transaction.set_quick_repair(true);
        let mut writer = DatabaseWriter::new(&transaction, &self.accessor, &mut self.metadata);
        let result = operation(&mut writer)?;
        writer.flush_metadata()?;
        self.accessor.map_error(transaction.commit())?;
        self.commit_count += 1;
        self.stale_reader_tokens.push(Arc::downgrade(&std::mem::take(&mut self.reader_token)));
        self.stale_reader_tokens.retain(|token| token.strong_count() > 0);
        self.accessor.0.reload_allocation().map(|()| result)
    }

    /// Lists the generations that no group references. At startup, these are staged snapshots that
    /// were never installed.
    pub(super) fn list_orphaned_generations(&self) -> Result<Vec<Generation>> {
        let transaction = self.accessor.map_error(self.redb.begin_read())?;
        let tables = self.accessor.map_error(transaction.list_tables())?;
        let generation_ids = tables.filter_map(|it| it.name().strip_prefix("rows-")?.parse().ok());
        let is_owned = |it| self.metadata.groups.values().any(|row| row.generation == it);
        Ok(generation_ids.map(Generation).filter(|&it| !is_owned(it)).collect())
    }
}
