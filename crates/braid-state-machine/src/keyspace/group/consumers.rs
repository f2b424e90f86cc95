//! A consumer group's consumers, and their last-seen and last-active times.

use std::ops::{ControlFlow, Range};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::ConsumerGroup;
use super::pending::PendingRow;
use crate::context::Context;
use crate::keyspace::deletion;
use crate::rows::objects::{ObjectId, ObjectTable};
use crate::rows::{CachedRow, CachedRows, RowCursor, RowKey, Timestamp, TypedStore};
use crate::{Direction, StoreError, release_0_1};

/// An empty poll is logged if the consumer's last logged poll is at least this old.
const MAX_POLL_LOG_INTERVAL_MS: u64 = 60_000;
const MAX_TRACKED_POLLS: usize = 1 << 16;
/// A consumer with at most this many pending entries is deleted row by row.
const MAX_EAGER_PENDING_ENTRIES: u64 = 1024;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Consumer {
    pub pending_count: u64,
    pub seen_at: Timestamp,
    /// The time of the last delivery to this consumer.
    pub active_at: Option<Timestamp>,
}

impl CachedRow for Consumer {}

impl ConsumerGroup {
    /// Updates the last-seen time of consumer `name`, creating it if missing. Call this before a
    /// delivery, and again with `is_active` if any entries were delivered.
    pub(super) fn touch_consumer(
        &mut self,
        cx: &mut Context<'_>,
        name: &[u8],
        is_active: bool,
    ) -> Result<(), StoreError> {
        let (row, now) =
            (self.build_consumer_key(name), Timestamp::from_leader_context(cx.leader_context));
        let existing: Option<Consumer> = cx.store.load_cached(&row)?;
        if let (Some(consumer), Some(volatile), false) = (&existing, &mut cx.volatile, is_active)
            && consumer.seen_at.idle_ms(cx.leader_context) < self.poll_log_interval_ms()
        {
            if volatile.last_poll_times.len() >= MAX_TRACKED_POLLS {
                volatile.last_poll_times.pop_first();
            }
            volatile.last_poll_times.insert((self.object, xxh3_128(name)), now);
            return Ok(());
        }
        self.consumer_count += u64::from(existing.is_none());
        let (pending_count, active) =
            existing.map_or((0, None), |existing| (existing.pending_count, existing.active_at));
        let active_at = if is_active { Some(now) } else { active };
        cx.store.save_cached(&row, Consumer { pending_count, seen_at: now, active_at })
    }

    /// Returns the maximum time for which a consumer's polls can go unlogged.
    pub(super) fn poll_log_interval_ms(&self) -> u64 {
        let expiry_ms = self.rules().and_then(|rules| rules.consumer_expiry_ms);
        expiry_ms.map_or(MAX_POLL_LOG_INTERVAL_MS, |ms| (ms / 8).min(MAX_POLL_LOG_INTERVAL_MS))
    }

    /// Creates consumer `name` if it is missing. Returns whether it was created.
    pub(super) fn create_consumer(
        &mut self,
        cx: &mut Context<'_>,
        name: &[u8],
    ) -> Result<bool, StoreError> {
        let is_new = cx.store.get(self.build_consumer_key(name).as_ref())?.is_none();
        if is_new {
            self.touch_consumer(cx, name, false)?;
        }
        Ok(is_new)
    }

    /// Sets a consumer's timestamps, creating it if missing. Future times are clamped to now.
    pub(super) fn set_consumer_times(
        &mut self,
        cx: &mut Context<'_>,
        name: &[u8],
        seen_unix_ms: i64,
        active_unix_ms: Option<i64>,
    ) -> Result<(), StoreError> {
        let (row, now) = (self.build_consumer_key(name), cx.leader_context);
        let existing: Option<Consumer> = cx.store.load_cached(&row)?;
        self.consumer_count += u64::from(existing.is_none());
        let to_timestamp = |unix_ms: i64| {
            Timestamp::from_unix_ms(unix_ms, now).min(Timestamp::from_leader_context(now))
        };
        let pending_count = existing.map_or(0, |existing| existing.pending_count);
        if let Some(policy) = &mut *self.policy {
            // The consumer may now expire before the next scheduled check.
            policy.expiry_check_due_ms = 0;
        }
        cx.store.save_cached(
            &row,
            Consumer {
                pending_count,
                seen_at: to_timestamp(seen_unix_ms),
                active_at: active_unix_ms.map(to_timestamp),
            },
        )
    }

    /// Deletes consumer `name` and its pending entries. Returns the number of those entries.
    pub(super) fn delete_consumer(
        &mut self,
        cx: &mut Context<'_>,
        name: &[u8],
    ) -> Result<u64, StoreError> {
        let row = self.build_consumer_key(name);
        let Some(consumer) = cx.store.load_cached::<Consumer>(&row)? else { return Ok(0) };
        let owned_range = self.owner_index_prefix(name).into_prefix_range();
        if self.is_cheaper_to_move(cx, &consumer, &owned_range)? {
            self.move_to_new_object(cx, name)?;
            self.pending_count -= consumer.pending_count;
        } else {
            let mut owned_runs: RowCursor<PendingRow> = RowCursor::new(owned_range);
            while let Some(run) = owned_runs.next_value(cx.store)? {
                self.remove_pending(cx, &[run.ids])?;
            }
            cx.store.remove_row(&row)?;
        }
        self.consumer_count -= 1;
        Ok(consumer.pending_count)
    }

    /// Returns whether `consumer`, whose pending rows are in `owned_range`, has more rows than the
    /// remainder of the group can have.
    fn is_cheaper_to_move(
        &self,
        cx: &Context<'_>,
        consumer: &Consumer,
        owned_range: &Range<RowKey>,
    ) -> Result<bool, StoreError> {
        let other_count = self.pending_count - consumer.pending_count + self.consumer_count;
        let mut remaining_count = other_count.max(MAX_EAGER_PENDING_ENTRIES);
        if consumer.pending_count <= remaining_count
            || self.is_ordered()
            || release_0_1::deletes_rows_eagerly(cx.leader_context)
        {
            return Ok(false);
        }
        cx.store.visit_rows(owned_range, Direction::Forward, |_, ()| {
            remaining_count -= 1;
            if remaining_count > 0 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        Ok(remaining_count == 0)
    }

    /// Copies the group's rows to a new object, except for those of the consumer `omitted_name`,
    /// and queues the old object for deletion.
    fn move_to_new_object(
        &mut self,
        cx: &mut Context<'_>,
        omitted_name: &[u8],
    ) -> Result<(), StoreError> {
        let old_group = self.clone();
        self.object = ObjectId::allocate(cx.store)?;
        let mut pending_ranges = vec![old_group.released_range(), old_group.dead_letter_range()];
        for (row, consumer) in
            cx.store.load_all::<Consumer>(old_group.object.table_prefix(ObjectTable::Consumer))?
        {
            let name = ObjectId::extract_key_suffix(row.as_ref());
            if name != omitted_name {
                cx.store.insert_row(&self.build_consumer_key(&name), &consumer)?;
                pending_ranges.push(old_group.owner_index_prefix(&name).into_prefix_range());
            }
        }
        for mut pending in pending_ranges.into_iter().map(RowCursor::<PendingRow>::new) {
            while let Some(run) = pending.next_value(cx.store)? {
                self.write_pending_run(cx, &run)?;
            }
        }
        deletion::schedule_deletion(cx, old_group.object)
    }

    pub(super) fn adjust_consumer_pending_count(
        &self,
        cx: &mut Context<'_>,
        name: &[u8],
        delta: i64,
    ) -> Result<(), StoreError> {
        let row = self.build_consumer_key(name);
        let Some(mut consumer) = cx.store.load_cached::<Consumer>(&row)? else {
            return Err(StoreError::Damaged("missing consumer row for a pending entry".into()));
        };
        consumer.pending_count = consumer.pending_count.wrapping_add_signed(delta);
        cx.store.save_cached(&row, consumer)
    }

    /// Loads all consumers, sorted by name.
    pub(super) fn load_consumers(
        &self,
        cx: &Context<'_>,
    ) -> Result<Vec<(Bytes, Consumer)>, StoreError> {
        let rows = self.object.table_prefix(ObjectTable::Consumer).into_prefix_range();
        let consumers = cx.store.load_range::<Consumer>(&rows, usize::MAX)?.into_iter().map(
            |(row, mut consumer)| {
                let name = ObjectId::extract_key_suffix(row.as_ref());
                let polls = cx.volatile.as_ref().map(|volatile| &volatile.last_poll_times);
                let last_poll_time =
                    polls.and_then(|polls| polls.get(&(self.object, xxh3_128(&name))));
                consumer.seen_at =
                    consumer.seen_at.max(last_poll_time.copied().unwrap_or(consumer.seen_at));
                (name, consumer)
            },
        );
        Ok(consumers.collect())
    }

    fn build_consumer_key(&self, name: &[u8]) -> RowKey {
        self.object.table_prefix(ObjectTable::Consumer).with_bytes(name)
    }
}
