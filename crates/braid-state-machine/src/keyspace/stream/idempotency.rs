//! A stream's idempotency keys, tracked per producer with a TTL and a maximum count.

use std::ops::Range;

use braid_protocol::command::{IdRun, Idempotency};
use braid_protocol::reply::IdempotencyInfo;
use braid_protocol::{CommandError, EntryId, Reply};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::StreamHeader;
use crate::context::{Context, ExecutionError};
use crate::keyspace::{MAX_ROWS_PER_TICK, ObjectLockCheck, build_error};
use crate::rows::objects::{self, ObjectId, ObjectTable};
use crate::rows::runs::Span;
use crate::rows::{CachedRow, CachedRows, RowKey, Table, TypedStore};
use crate::{Direction, StoreError};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct IdempotencyWindow {
    pub duration_s: u64,
    pub max_size: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct IdempotencyCounts {
    producer_count: u64,
    tracked_count: u64,
    added_count: u64,
    duplicate_count: u64,
}

impl CachedRow for IdempotencyCounts {}

impl CachedRow for Range<u64> {}

/// A producer's records are numbered in insertion order. Its row stores the range in use.
struct Producer<'a> {
    stream: ObjectId,
    name: &'a [u8],
    record_range: Range<u64>,
}

#[derive(Serialize, Deserialize)]
struct ExpiryRecord {
    key: Bytes,
    due_ms: u64,
}

impl<'a> Producer<'a> {
    fn load(cx: &Context<'_>, stream: ObjectId, name: &'a [u8]) -> Result<Self, StoreError> {
        let record_range = cx
            .store
            .load_cached(&stream.table_prefix(ObjectTable::Producer).with_bytes(name))?
            .unwrap_or(0..0);
        Ok(Self { stream, name, record_range })
    }

    fn save(&self, cx: &mut Context<'_>) -> Result<(), StoreError> {
        let row = self.stream.table_prefix(ObjectTable::Producer).with_bytes(self.name);
        if self.record_range.is_empty() {
            cx.store.remove_row(&row)
        } else {
            cx.store.save_cached(&row, self.record_range.clone())
        }
    }

    fn build_expiry_key(&self, number: u64) -> RowKey {
        self.stream
            .table_prefix(ObjectTable::RecordByAge)
            .with_name_hash(self.name)
            .with_number(number)
    }

    fn load_oldest_record(&self, cx: &Context<'_>) -> Result<Option<ExpiryRecord>, StoreError> {
        cx.store.load_row(&self.build_expiry_key(self.record_range.start))
    }

    fn evict_oldest_record(
        &mut self,
        cx: &mut Context<'_>,
        oldest: &ExpiryRecord,
    ) -> Result<(), StoreError> {
        cx.store.remove_row(&self.build_expiry_key(self.record_range.start))?;
        self.record_range.start += 1;
        cx.store.remove_row(&build_record_key(self.stream, self.name, &oldest.key))
    }
}

/// Returns the ID recorded for `idempotency`, if any, and then increments the duplicate count.
pub(super) fn find_duplicate(
    cx: &mut Context<'_>,
    header: &StreamHeader,
    idempotency: &Idempotency,
) -> Result<Option<EntryId>, StoreError> {
    let id = cx.store.load_row(&build_record_key(
        header.object,
        &idempotency.producer,
        &idempotency.key,
    ))?;
    if id.is_some() {
        update_counts(cx, header.object, |counts| counts.duplicate_count += 1)?;
    }
    Ok(id)
}

/// Records `id` for `idempotency`, which must not be tracked already.
pub(super) fn record_key(
    cx: &mut Context<'_>,
    header: &StreamHeader,
    idempotency: &Idempotency,
    id: EntryId,
) -> Result<(), StoreError> {
    let mut producer = Producer::load(cx, header.object, &idempotency.producer)?;
    // As in Redis, the TTL starts at the timestamp in `id`.
    let start_ms = cx
        .leader_context
        .elapsed_ms
        .saturating_add(id.ms)
        .saturating_sub(cx.leader_context.wall_ms);
    let due_ms = start_ms.saturating_add(header.idempotency_window.duration_s * 1000);
    let is_new = producer.record_range.is_empty();
    if is_new {
        schedule_producer_expiry(cx, header.object, idempotency.producer.clone(), due_ms)?;
    }
    let is_full = producer.record_range.end - producer.record_range.start
        >= header.idempotency_window.max_size;
    if is_full && let Some(oldest) = producer.load_oldest_record(cx)? {
        producer.evict_oldest_record(cx, &oldest)?;
    }
    cx.store.insert_row(
        &build_record_key(header.object, &idempotency.producer, &idempotency.key),
        &id,
    )?;
    cx.store.insert_row(
        &producer.build_expiry_key(producer.record_range.end),
        &ExpiryRecord { key: idempotency.key.clone(), due_ms },
    )?;
    producer.record_range.end += 1;
    producer.save(cx)?;
    update_counts(cx, header.object, |counts| {
        counts.producer_count += u64::from(is_new);
        counts.tracked_count += u64::from(!is_full);
        counts.added_count += 1;
    })
}

/// Records sequence number 0 for `producer`. Returns the idempotency key TTL in seconds.
pub(super) fn open_producer(
    cx: &mut Context<'_>,
    header: &StreamHeader,
    producer: &Bytes,
) -> Result<u64, ExecutionError> {
    let idempotency = Idempotency::from_sequence(producer.clone(), 0);
    if !Producer::load(cx, header.object, producer)?.record_range.is_empty() {
        return Err(build_error("producer name is already in use"));
    }
    record_key(cx, header, &idempotency, EntryId::new(cx.leader_context.wall_ms, 0))?;
    Ok(header.idempotency_window.duration_s)
}

/// Returns an error unless the run of `producer` with this `sequence` number is still tracked.
pub(super) fn require_sequence(
    cx: &Context<'_>,
    header: &StreamHeader,
    producer: &Bytes,
    sequence: u64,
) -> Result<(), ExecutionError> {
    let idempotency = Idempotency::from_sequence(producer.clone(), sequence);
    let id: Option<EntryId> =
        cx.store.load_row(&build_record_key(header.object, producer, &idempotency.key))?;
    Ok(id.map(drop).ok_or_else(CommandError::untracked_sequence)?)
}

/// Implements `XIDMPRECORD`.
pub(super) fn record_existing_entry(
    cx: &mut Context<'_>,
    header: &StreamHeader,
    idempotency: &Idempotency,
    id: EntryId,
) -> Result<Reply, ExecutionError> {
    if header.select_extents(cx, Span::from(IdRun::from_id(id)), Direction::Forward, 1)?.is_empty()
    {
        return Err(build_error("No such message in stream"));
    }
    match cx.store.load_row::<EntryId>(&build_record_key(
        header.object,
        &idempotency.producer,
        &idempotency.key,
    ))? {
        None => record_key(cx, header, idempotency, id)?,
        Some(recorded_id) if recorded_id == id => {}
        Some(_) => {
            return Err(build_error(
                "IID already exists for this producer with a different stream ID",
            ));
        }
    }
    Ok(Reply::Ok)
}

/// Implements `XCFGSET`. Changing either value evicts all of the stream's idempotency keys.
pub(super) fn configure_window(
    cx: &mut Context<'_>,
    header: &mut StreamHeader,
    duration_s: Option<u64>,
    max_size: Option<u64>,
) -> Result<(), StoreError> {
    let window = IdempotencyWindow {
        duration_s: duration_s.unwrap_or(header.idempotency_window.duration_s),
        max_size: max_size.unwrap_or(header.idempotency_window.max_size),
    };
    if std::mem::replace(&mut header.idempotency_window, window) == window {
        return Ok(());
    }
    for table in [ObjectTable::Producer, ObjectTable::RecordByKey, ObjectTable::RecordByAge] {
        objects::clear_table(cx.store, header.object, table)?;
    }
    update_counts(cx, header.object, |counts| {
        (counts.producer_count, counts.tracked_count) = (0, 0)
    })
}

/// Implements `BRAID.SETIIDS`.
pub(super) fn set_counts(
    cx: &mut Context<'_>,
    header: &StreamHeader,
    added_count: u64,
    duplicate_count: u64,
) -> Result<(), StoreError> {
    update_counts(cx, header.object, |counts| {
        (counts.added_count, counts.duplicate_count) = (added_count, duplicate_count)
    })
}

pub(super) fn load_info(
    cx: &Context<'_>,
    header: &StreamHeader,
) -> Result<IdempotencyInfo, StoreError> {
    let IdempotencyCounts { producer_count, tracked_count, added_count, duplicate_count } = cx
        .store
        .load_row(&header.object.table_prefix(ObjectTable::IdempotencyCounts))?
        .unwrap_or_default();
    let IdempotencyWindow { duration_s, max_size } = header.idempotency_window;
    Ok(IdempotencyInfo {
        duration_s,
        max_size,
        producers: producer_count,
        tracked: tracked_count,
        added: added_count,
        duplicates: duplicate_count,
    })
}

/// Schedules an expiry check of `producer` after `due_ms`. The producer may not exist by then.
pub(in crate::keyspace) fn schedule_producer_expiry(
    cx: &mut Context<'_>,
    stream: ObjectId,
    producer: Bytes,
    due_ms: u64,
) -> Result<(), StoreError> {
    let row = stream
        .append_to_key(RowKey::new(Table::ProducerExpiry).with_number(due_ms))
        .with_name_hash(&producer);
    cx.store.save_row(&row, &(stream, producer))
}

pub(in crate::keyspace) fn expire_idempotency(
    cx: &mut Context<'_>,
    is_object_locked: ObjectLockCheck,
) -> Result<(), StoreError> {
    let queue = RowKey::new(Table::ProducerExpiry);
    let due_range: Range<RowKey> = queue.clone()..queue.with_number(cx.leader_context.elapsed_ms);
    let mut row_budget = MAX_ROWS_PER_TICK as u64;
    for (row, (stream, name)) in
        cx.store.load_range::<(ObjectId, Bytes)>(&due_range, MAX_ROWS_PER_TICK)?
    {
        if is_object_locked(cx, stream)? {
            continue;
        }
        cx.store.remove_row(&row)?;
        let mut producer = Producer::load(cx, stream, &name)?;
        let first_number = producer.record_range.start;
        while let Some(oldest) = producer.load_oldest_record(cx)? {
            if oldest.due_ms >= cx.leader_context.elapsed_ms {
                schedule_producer_expiry(cx, stream, name.clone(), oldest.due_ms)?;
                break;
            }
            producer.evict_oldest_record(cx, &oldest)?;
        }
        let evicted_count = producer.record_range.start - first_number;
        if evicted_count > 0 {
            producer.save(cx)?;
            // A stream that is being deleted may no longer have its counts row.
            update_counts(cx, stream, |counts| {
                counts.tracked_count = counts.tracked_count.saturating_sub(evicted_count);
                counts.producer_count =
                    counts.producer_count.saturating_sub(producer.record_range.is_empty().into());
            })?;
        }
        row_budget = row_budget.saturating_sub(evicted_count);
        if row_budget == 0 {
            break;
        }
    }
    Ok(())
}

fn update_counts(
    cx: &mut Context<'_>,
    stream: ObjectId,
    update: impl FnOnce(&mut IdempotencyCounts),
) -> Result<(), StoreError> {
    let row = stream.table_prefix(ObjectTable::IdempotencyCounts);
    let mut counts: IdempotencyCounts = cx.store.load_cached(&row)?.unwrap_or_default();
    update(&mut counts);
    cx.store.save_cached(&row, counts)
}

fn build_record_key(stream: ObjectId, producer: &[u8], key: &[u8]) -> RowKey {
    stream.table_prefix(ObjectTable::RecordByKey).with_name_hash(producer).with_bytes(key)
}
