//! `FLUSHDB` and `FLUSHALL`. A large database starts a new generation of directory rows, and
//! reclamation steps delete the keys of the previous one.

use braid_protocol::{DATABASE_COUNT, Key, LogIndex, Reply};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::deletion;
use super::directory::{self, KeyRecord, Value};
use super::reclamation::{MAX_TASKS_PER_STEP, ROWS_PER_SCAN, RowBudget};
use crate::context::{ChangeNotifications, Context};
use crate::rows::objects::load_raw_rows;
use crate::rows::{RowCursor, RowKey, Table, TypedStore};
use crate::{StoreError, locks, release_0_1};

/// A flush deletes up to this many keys of a database in its own log entry.
const MAX_EAGER_KEYS: u64 = 128;
/// The cost of deleting a flushed key: its directory row, its tombstone and its expiry row.
const ROWS_PER_KEY: usize = 3;

/// A generation of a database that still has directory rows, which no lookup reads.
#[derive(Serialize, Deserialize)]
pub(super) struct FlushedGeneration {
    db: u8,
    number: u32,
    flush_index: LogIndex,
    /// The part of the next directory row's key that follows [`Self::key_prefix`].
    cursor: Bytes,
}

impl FlushedGeneration {
    pub fn key_prefix(&self) -> RowKey {
        directory::build_generation_prefix(self.db, self.number)
    }

    /// Deletes keys within `budget`. Returns whether none remains.
    fn delete_keys(
        &mut self,
        cx: &mut Context<'_>,
        budget: &mut RowBudget,
    ) -> Result<bool, StoreError> {
        let prefix = self.key_prefix();
        loop {
            let keys =
                prefix.clone().with_bytes(&self.cursor)..self.key_prefix().into_prefix_range().end;
            let rows = load_raw_rows(cx.store, &keys, ROWS_PER_SCAN)?;
            if rows.is_empty() {
                return Ok(true);
            }
            for (row, value) in rows {
                self.delete_key(cx, &row, postcard::from_bytes(&value)?, budget)?;
                budget.consume(ROWS_PER_KEY, value.len());
                self.cursor = Bytes::copy_from_slice(&row.as_ref()[prefix.as_ref().len()..]);
                if budget.is_exhausted() {
                    return Ok(false);
                }
            }
        }
    }

    fn delete_key(
        &self,
        cx: &mut Context<'_>,
        row: &RowKey,
        KeyRecord { metadata, mut value }: KeyRecord,
        budget: &mut RowBudget,
    ) -> Result<(), StoreError> {
        let key = directory::extract_key(row);
        cx.store.remove_row(row)?;
        directory::write_tombstone(cx, &key, self.flush_index)?;
        if let Some(expiry) = metadata.expiry {
            directory::remove_flushed_expiry(cx, &key, expiry)?;
        }
        if let Value::Stream(header) = &mut value {
            header.seal_open_block(cx)?;
        }
        if let Some(object) = value.object_id() {
            deletion::delete_object(cx, object, Bytes::new(), budget)?;
        }
        Ok(())
    }
}

pub(super) fn flush_databases(
    cx: &mut Context<'_>,
    selected_db: Option<u8>,
) -> Result<Reply, StoreError> {
    for db in
        (0..DATABASE_COUNT).filter(|&db| selected_db.is_none_or(|selected_db| selected_db == db))
    {
        let locked_names: Vec<Vec<u8>> = locks::defer_flush(cx, db)?;
        if release_0_1::deletes_rows_eagerly(cx.leader_context)
            || directory::load_database_stats(cx, db)?.keys <= MAX_EAGER_KEYS
        {
            delete_unlocked_keys(cx, db, &locked_names)?;
        } else {
            start_generation(cx, db, locked_names)?;
        }
    }
    Ok(Reply::Ok)
}

/// `locked_names` must be sorted.
fn delete_unlocked_keys(
    cx: &mut Context<'_>,
    db: u8,
    locked_names: &[Vec<u8>],
) -> Result<(), StoreError> {
    let mut records: RowCursor<KeyRecord> =
        RowCursor::new(directory::build_database_prefix(cx, db).into_prefix_range());
    while let Some((row, record)) = records.next_row(cx.store)? {
        let key = directory::extract_key(&row);
        if locked_names.binary_search_by(|name| name[..].cmp(&key.name)).is_err() {
            directory::delete_key(cx, &key, record)?;
        }
    }
    Ok(())
}

/// Starts a generation of `db` that has only the keys in `locked_names`.
fn start_generation(
    cx: &mut Context<'_>,
    db: u8,
    locked_names: Vec<Vec<u8>>,
) -> Result<(), StoreError> {
    let mut locked_records: Vec<(Key, KeyRecord)> = Vec::new();
    for key in locked_names.into_iter().map(|name| Key::new(db, name)) {
        if let Some(record) = directory::load_record(cx, &key)? {
            cx.store.remove_row(&directory::build_directory_key(cx, &key))?;
            locked_records.push((key, record));
        }
    }
    let number = cx.generations.get(db);
    cx.store.save_row(
        &build_queue_prefix(db).with_number(number),
        &FlushedGeneration { db, number, flush_index: cx.index, cursor: Bytes::new() },
    )?;
    cx.generations.advance(cx.store, db)?;
    directory::reset_counts(cx, db)?;
    *cx.notifications = ChangeNotifications::AllKeys;
    locked_records
        .into_iter()
        .try_for_each(|(key, record)| directory::write_record(cx, &key, None, record))
}

/// Returns whether a flush after the log index `since` deleted `key`, whose directory row is not
/// reclaimed yet. Reclaiming that row writes a tombstone.
pub(super) fn is_flushed_since(
    cx: &Context<'_>,
    key: &Key,
    since: LogIndex,
) -> Result<bool, StoreError> {
    for (_, generation) in cx.store.load_all::<FlushedGeneration>(build_queue_prefix(key.db))? {
        let row = directory::append_key_name(generation.key_prefix(), &key.name);
        if generation.flush_index > since && cx.store.get(row.as_ref())?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

pub(super) fn delete_flushed_keys(
    cx: &mut Context<'_>,
    budget: &mut RowBudget,
) -> Result<(), StoreError> {
    let queue = RowKey::new(Table::FlushedGeneration).into_prefix_range();
    for (row, mut generation) in
        cx.store.load_range::<FlushedGeneration>(&queue, MAX_TASKS_PER_STEP)?
    {
        if budget.is_exhausted() {
            break;
        }
        match generation.delete_keys(cx, budget)? {
            true => cx.store.remove_row(&row)?,
            false => cx.store.save_row(&row, &generation)?,
        }
    }
    Ok(())
}

fn build_queue_prefix(db: u8) -> RowKey {
    RowKey::new(Table::FlushedGeneration).with_bytes(&[db])
}
