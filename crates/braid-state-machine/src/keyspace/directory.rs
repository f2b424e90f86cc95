//! The key directory: one row per key, plus derived counts, expiry index and `WATCH` tombstones.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};

use braid_protocol::command::{Scan, ValueType};
use braid_protocol::reply::Database;
use braid_protocol::{
    DATABASE_COUNT, Key, KeyDigest, LogIndex, Reply, compute_scan_position, matches_glob,
};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::collection::TreeHeader;
use super::stream::StreamHeader;
use super::{MAX_ROWS_PER_TICK, deletion, flush, timers};
use crate::context::Context;
use crate::rows::objects::ObjectId;
use crate::rows::{CachedRow, CachedRows, CopyOnWrite, RowKey, Table, Timestamp, TypedStore};
use crate::{Direction, StoreError, locks};

/// Set in the database byte of a directory row's key if a nonzero generation number follows it.
const GENERATION_FLAG: u8 = 0x80;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct KeyRecord {
    pub metadata: KeyMetadata,
    pub value: Value,
}

/// The metadata that keys of all types have.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct KeyMetadata {
    pub expiry: Option<Timestamp>,
    /// The log index of the last modification that is visible to `WATCH`.
    pub modified_index: LogIndex,
}

/// Ordered like [`ValueType`], so that a row's prefix also decodes as `(KeyMetadata, ValueType)`.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Value {
    String(Bytes),
    Stream(CopyOnWrite<StreamHeader>),
    List(TreeHeader),
    SortedSet(TreeHeader),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct DatabaseCounts {
    key_count: u64,
    expiring_count: u64,
    /// The sum of the expiry deadlines of the expiring keys, in elapsed time.
    total_due_ms: i128,
}

/// Records the deletions in one hash bucket, for `WATCH` on a missing key. A false positive occurs
/// only if two other keys in the bucket were deleted since the `WATCH`.
#[derive(Serialize, Deserialize)]
struct Tombstone {
    latest_key: KeyDigest,
    latest_index: LogIndex,
    other_keys_index: LogIndex,
}

impl CachedRow for KeyRecord {
    fn heap_bytes(&self) -> usize {
        match &self.value {
            Value::String(value) => value.len(),
            Value::Stream(header) => header.memory_bytes(),
            Value::List(_) | Value::SortedSet(_) => 0,
        }
    }
}

impl CachedRow for DatabaseCounts {}

impl KeyMetadata {
    fn has_expired(&self, cx: &Context<'_>) -> bool {
        self.expiry.is_some_and(|expiry| expiry.age_ms(cx.leader_context) > 0)
    }
}

impl Value {
    pub fn value_type(&self) -> ValueType {
        match self {
            Self::String(_) => ValueType::String,
            Self::Stream(_) => ValueType::Stream,
            Self::List(_) => ValueType::List,
            Self::SortedSet(_) => ValueType::SortedSet,
        }
    }

    /// Returns the ID of the object that stores the value's other rows.
    pub fn object_id(&self) -> Option<ObjectId> {
        match self {
            Self::String(_) => None,
            Self::Stream(header) => Some(header.object),
            Self::List(header) | Self::SortedSet(header) => Some(header.object),
        }
    }

    pub fn object_id_mut(&mut self) -> Option<&mut ObjectId> {
        match self {
            Self::String(_) => None,
            Self::Stream(header) => Some(&mut header.object),
            Self::List(header) | Self::SortedSet(header) => Some(&mut header.object),
        }
    }
}

/// Loads the record of `key`. An expired key is deleted here, so that expiry goes through the log.
pub(super) fn find_record(
    cx: &mut Context<'_>,
    key: &Key,
) -> Result<Option<KeyRecord>, StoreError> {
    match load_record(cx, key)? {
        Some(record) if record.metadata.has_expired(cx) => {
            delete_key(cx, key, record).map(|()| None)
        }
        record => Ok(record),
    }
}

pub(crate) fn find_object_id(cx: &Context<'_>, key: &Key) -> Result<Option<ObjectId>, StoreError> {
    Ok(load_record(cx, key)?.and_then(|record| record.value.object_id()))
}

/// Loads the record of `key`, even if it has expired.
pub(super) fn load_record(cx: &Context<'_>, key: &Key) -> Result<Option<KeyRecord>, StoreError> {
    cx.store.load_cached(&build_directory_key(cx, key))
}

/// Writes `record` to the row of `key`. `old` is the metadata of the overwritten row.
pub(super) fn write_record(
    cx: &mut Context<'_>,
    key: &Key,
    old: Option<KeyMetadata>,
    record: KeyRecord,
) -> Result<(), StoreError> {
    update_counts_and_expiry(cx, key, old, Some(record.metadata))?;
    cx.store.save_cached(&build_directory_key(cx, key), record)
}

/// Replaces the value of `key`. The modification is visible to `WATCH`.
pub(super) fn replace_value(
    cx: &mut Context<'_>,
    key: &Key,
    old: Option<KeyRecord>,
    (value, expiry): (Value, Option<Timestamp>),
) -> Result<(), StoreError> {
    if value.value_type() != ValueType::String {
        cx.notify_readers(key);
    }
    if matches!(&value, Value::Stream(header) if header.can_have_timers()) {
        timers::schedule_timer(
            cx,
            key,
            Timestamp::from_leader_context(cx.leader_context).elapsed_ms,
        )?;
    }
    if let Value::Stream(header) = &value {
        header.schedule_compaction(cx, key)?;
    }
    let record = KeyRecord { metadata: KeyMetadata { expiry, modified_index: cx.index }, value };
    write_record(cx, key, old.as_ref().map(|old| old.metadata), record)?;
    old.map_or(Ok(()), |old| drop_value(cx, key, old.value))
}

pub(super) fn delete_key(
    cx: &mut Context<'_>,
    key: &Key,
    record: KeyRecord,
) -> Result<(), StoreError> {
    unlink_key(cx, key, record.metadata)?;
    drop_value(cx, key, record.value)
}

/// Removes the row of `key`. The caller becomes responsible for its value.
pub(super) fn unlink_key(
    cx: &mut Context<'_>,
    key: &Key,
    metadata: KeyMetadata,
) -> Result<(), StoreError> {
    cx.store.remove_row(&build_directory_key(cx, key))?;
    update_counts_and_expiry(cx, key, Some(metadata), None)?;
    record_deletion(cx, key)
}

/// Writes a tombstone, so that `WATCH` detects that `key` was deleted at the current index.
pub(super) fn record_deletion(cx: &mut Context<'_>, key: &Key) -> Result<(), StoreError> {
    write_tombstone(cx, key, cx.index)
}

/// Records that `key` was deleted at `index`, which may precede other recorded deletions.
pub(super) fn write_tombstone(
    cx: &mut Context<'_>,
    key: &Key,
    index: LogIndex,
) -> Result<(), StoreError> {
    let (latest_key, row) = (key.digest(), build_tombstone_key(key));
    let tombstone = match cx.store.load_row::<Tombstone>(&row)? {
        Some(previous) if previous.latest_key == latest_key => {
            Tombstone { latest_index: previous.latest_index.max(index), ..previous }
        }
        Some(previous) if previous.latest_index > index => {
            Tombstone { other_keys_index: previous.other_keys_index.max(index), ..previous }
        }
        previous => Tombstone {
            latest_key,
            latest_index: index,
            other_keys_index: previous.map(|previous| previous.latest_index).unwrap_or_default(),
        },
    };
    cx.store.save_row(&row, &tombstone)
}

fn drop_value(cx: &mut Context<'_>, key: &Key, mut value: Value) -> Result<(), StoreError> {
    if let Value::Stream(header) = &mut value {
        cx.notify_readers(key);
        header.seal_open_block(cx)?;
    }
    value.object_id().map_or(Ok(()), |object| deletion::schedule_deletion(cx, object))
}

fn update_counts_and_expiry(
    cx: &mut Context<'_>,
    key: &Key,
    old: Option<KeyMetadata>,
    new: Option<KeyMetadata>,
) -> Result<(), StoreError> {
    let (old, new) = (old.map(|metadata| metadata.expiry), new.map(|metadata| metadata.expiry));
    if old == new {
        return Ok(());
    }
    let mut counts: DatabaseCounts =
        cx.store.load_cached(&build_counts_key(key.db))?.unwrap_or_default();
    counts.key_count = counts.key_count + u64::from(new.is_some()) - u64::from(old.is_some());
    if let Some(expiry) = old.flatten() {
        counts.expiring_count -= 1;
        counts.total_due_ms -= i128::from(expiry.elapsed_ms);
        cx.store.remove_row(&build_expiry_key(expiry, key))?;
    }
    if let Some(expiry) = new.flatten() {
        counts.expiring_count += 1;
        counts.total_due_ms += i128::from(expiry.elapsed_ms);
        cx.store.save_row(&build_expiry_key(expiry, key), key)?;
    }
    cx.store.save_cached(&build_counts_key(key.db), counts)
}

/// Returns whether `key` was modified after the log index `since`, for `WATCH`.
pub(crate) fn is_modified_since(
    cx: &mut Context<'_>,
    key: &Key,
    since: LogIndex,
) -> Result<bool, StoreError> {
    let modified_index = match find_record(cx, key)? {
        Some(record) => record.metadata.modified_index,
        None if flush::is_flushed_since(cx, key, since)? => return Ok(true),
        None => match cx.store.load_row::<Tombstone>(&build_tombstone_key(key))? {
            Some(tombstone) if tombstone.latest_key == key.digest() => tombstone.latest_index,
            other => other.map(|tombstone| tombstone.other_keys_index).unwrap_or_default(),
        },
    };
    Ok(modified_index > since)
}

pub(super) fn expire_due_keys(cx: &mut Context<'_>) -> Result<(), StoreError> {
    let queue = RowKey::new(Table::Expiry);
    let due_range: Range<RowKey> = queue.clone()
        ..queue.with_signed_number(Timestamp::from_leader_context(cx.leader_context).elapsed_ms);
    let keys = cx.store.load_range::<Key>(&due_range, MAX_ROWS_PER_TICK)?;
    for (row, key) in &keys {
        if locks::is_locked(cx, key)? {
            continue;
        }
        match load_record(cx, key)?.filter(|record| record.metadata.has_expired(cx)) {
            Some(record) => delete_key(cx, key, record)?,
            // The row belongs to a flushed key.
            None => cx.store.remove_row(row)?,
        }
    }
    Ok(())
}

/// Removes the `expiry` row of a flushed `key`, unless the key's current value has the same row.
pub(super) fn remove_flushed_expiry(
    cx: &mut Context<'_>,
    key: &Key,
    expiry: Timestamp,
) -> Result<(), StoreError> {
    let metadata: Option<KeyMetadata> = cx.store.load_row(&build_directory_key(cx, key))?;
    match metadata.and_then(|metadata| metadata.expiry) {
        Some(current_expiry) if current_expiry.elapsed_ms == expiry.elapsed_ms => Ok(()),
        _ => cx.store.remove_row(&build_expiry_key(expiry, key)),
    }
}

pub(super) fn reset_counts(cx: &mut Context<'_>, db: u8) -> Result<(), StoreError> {
    cx.store.save_cached(&build_counts_key(db), DatabaseCounts::default())
}

pub(super) fn load_database_stats(cx: &Context<'_>, db: u8) -> Result<Database, StoreError> {
    let DatabaseCounts { key_count, expiring_count, total_due_ms } =
        cx.store.load_row(&build_counts_key(db))?.unwrap_or_default();
    let remaining_ms =
        total_due_ms - i128::from(expiring_count) * i128::from(cx.leader_context.elapsed_ms);
    Ok(Database {
        keys: key_count,
        expires: expiring_count,
        total_ttl_ms: remaining_ms.max(0).cast_unsigned(),
    })
}

pub(super) fn list_databases(cx: &Context<'_>) -> Result<Reply, StoreError> {
    Ok(Reply::Databases(
        (0..DATABASE_COUNT).map(|db| load_database_stats(cx, db)).collect::<Result<_, _>>()?,
    ))
}

pub(super) fn scan_keys(cx: &Context<'_>, scan: &Scan) -> Result<Reply, StoreError> {
    let (cursor, names) = scan_page(cx, scan)?;
    Ok(Reply::Scanned { cursor, names })
}

pub(super) fn find_matching_keys(
    cx: &Context<'_>,
    db: u8,
    pattern: &Bytes,
) -> Result<Reply, StoreError> {
    let full_scan =
        Scan { db, cursor: 0, pattern: Some(pattern.clone()), count: u64::MAX, type_name: None };
    Ok(Reply::Strings(scan_page(cx, &full_scan)?.1))
}

fn scan_page(cx: &Context<'_>, scan: &Scan) -> Result<(u64, Vec<Bytes>), StoreError> {
    let rows: Range<RowKey> = build_database_prefix(cx, scan.db).with_number(scan.cursor)
        ..build_database_prefix(cx, scan.db).into_prefix_range().end;
    let (mut cursor, mut names, mut scanned_count, mut previous_position) =
        (0, Vec::new(), 0_u64, scan.cursor);
    cx.store.visit_rows(
        &rows,
        Direction::Forward,
        |row, (metadata, value_type): (KeyMetadata, ValueType)| {
            let name = extract_key_name(row);
            let position = compute_scan_position(name);
            // A cursor cannot point between two names that have the same scan position.
            if scanned_count >= scan.count && position != previous_position {
                cursor = position;
                return ControlFlow::Break(());
            }
            (scanned_count, previous_position) = (scanned_count + 1, position);
            let matches_type =
                |type_name: &Bytes| type_name.eq_ignore_ascii_case(value_type.as_str().as_bytes());
            if !metadata.has_expired(cx)
                && scan.type_name.as_ref().is_none_or(matches_type)
                && scan.pattern.as_ref().is_none_or(|pattern| matches_glob(pattern, name))
            {
                names.push(Bytes::copy_from_slice(name));
            }
            ControlFlow::Continue(())
        },
    )?;
    Ok((cursor, names))
}

/// Asserts that the counts and the expiry queue match `records`, the rows of all live keys, and
/// `flushed_records`. The expiry row of a flushed key may already be removed.
pub(super) fn assert_invariants(
    cx: &Context<'_>,
    records: &[(RowKey, KeyRecord)],
    flushed_records: &[(RowKey, KeyRecord)],
) -> Result<(), StoreError> {
    let queue = cx.store.load_all::<Key>(RowKey::new(Table::Expiry))?;
    let mut unmatched_rows: BTreeMap<&[u8], &Key> =
        queue.iter().map(|(row, key)| (row.as_ref(), key)).collect();
    for db in 0..DATABASE_COUNT {
        let (mut expected, prefix) = (DatabaseCounts::default(), build_database_prefix(cx, db));
        for (row, record) in records.iter().filter(|it| it.0.as_ref().starts_with(prefix.as_ref()))
        {
            expected.key_count += 1;
            let Some(expiry) = record.metadata.expiry else { continue };
            expected.expiring_count += 1;
            expected.total_due_ms += i128::from(expiry.elapsed_ms);
            let key = extract_key(row);
            let queued_key = unmatched_rows.remove(build_expiry_key(expiry, &key).as_ref());
            assert_eq!(queued_key, Some(&key), "queued expiry");
        }
        let counts: DatabaseCounts = cx.store.load_row(&build_counts_key(db))?.unwrap_or_default();
        assert_eq!(counts, expected, "counts of database {db}");
    }
    for (row, record) in flushed_records {
        if let Some(expiry) = record.metadata.expiry {
            unmatched_rows.remove(build_expiry_key(expiry, &extract_key(row)).as_ref());
        }
    }
    assert!(unmatched_rows.is_empty(), "expiry rows have no key: {unmatched_rows:?}");
    Ok(())
}

/// Returns the prefix of the directory rows in the current generation of `db`.
pub(super) fn build_database_prefix(cx: &Context<'_>, db: u8) -> RowKey {
    build_generation_prefix(db, cx.generations.get(db))
}

pub(super) fn build_generation_prefix(db: u8, generation: u32) -> RowKey {
    let table = RowKey::new(Table::Key);
    match generation {
        0 => table.with_bytes(&[db]),
        _ => table.with_bytes(&[db | GENERATION_FLAG]).with_bytes(&generation.to_be_bytes()),
    }
}

pub(super) fn build_directory_key(cx: &Context<'_>, key: &Key) -> RowKey {
    append_key_name(build_database_prefix(cx, key.db), &key.name)
}

pub(super) fn append_key_name(generation_prefix: RowKey, name: &[u8]) -> RowKey {
    generation_prefix.with_number(compute_scan_position(name)).with_bytes(name)
}

pub(super) fn extract_key(row: &RowKey) -> Key {
    let db = row.as_ref()[1] & !GENERATION_FLAG;
    Key::new(db, Bytes::copy_from_slice(extract_key_name(row.as_ref())))
}

/// Returns the key name in `row`, which follows the table, database, generation and scan position.
fn extract_key_name(row: &[u8]) -> &[u8] {
    let generation_bytes = if row[1] & GENERATION_FLAG == 0 { 0 } else { size_of::<u32>() };
    &row[1 + 1 + generation_bytes + 8..]
}

fn build_counts_key(db: u8) -> RowKey {
    RowKey::new(Table::Database).with_bytes(&[db])
}

fn build_expiry_key(expiry: Timestamp, key: &Key) -> RowKey {
    RowKey::new(Table::Expiry).with_signed_number(expiry.elapsed_ms).with_key(key)
}

fn build_tombstone_key(key: &Key) -> RowKey {
    RowKey::new(Table::Tombstone).with_bytes(&(key.digest().0 as u16).to_be_bytes())
}
