//! A group's pending list, as runs of entries that were delivered together.
//!
//! Each run is stored in three indexes: by ID, by owner and ID, and by age. So no command needs a
//! full scan, regardless of the list's length.

use std::ops::Range;

use braid_protocol::LeaderContext;
use braid_protocol::command::IdRun;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::ConsumerGroup;
use crate::StoreError;
use crate::context::Context;
use crate::rows::objects::ObjectTable;
use crate::rows::runs::{self, Run, Span};
use crate::rows::{RowKey, Timestamp, TypedStore};

pub(super) const MAX_DELIVERY_COUNT: u64 = i64::MAX as u64;
/// The sentinel delivery time of an entry that is waiting to be moved to the dead-letter stream.
pub(super) const DEAD_LETTER_TIMESTAMP: Timestamp = Timestamp { elapsed_ms: i64::MAX, unix_ms: 0 };

#[derive(Clone, Serialize, Deserialize)]
pub(in crate::keyspace) struct PendingRow {
    pub ids: IdRun,
    /// `None` once `XNACK` or the group's policy has released it.
    pub(super) owner: Option<Bytes>,
    pub(super) delivered_at: Timestamp,
    pub(super) delivery_count: u64,
    serial: u64,
}

impl Run for PendingRow {
    fn id_run(&self) -> IdRun {
        self.ids
    }

    fn restrict_to_ids(&self, ids: IdRun) -> Self {
        Self { ids, ..self.clone() }
    }
}

impl PendingRow {
    /// Returns the time until the run has been idle for `min_idle_ms`, or 0 if it is released.
    pub(super) fn compute_claim_delay_ms(&self, min_idle_ms: u64, now: LeaderContext) -> u64 {
        self.owner
            .as_ref()
            .map_or(0, |_| min_idle_ms.saturating_sub(self.delivered_at.idle_ms(now)))
    }

    pub(super) fn next_delivery_count(&self) -> u64 {
        (self.delivery_count + 1).min(MAX_DELIVERY_COUNT)
    }
}

impl ConsumerGroup {
    /// Splits `ids` into runs that are pending and runs that are not.
    pub fn split_by_pending(
        &self,
        cx: &Context<'_>,
        ids: IdRun,
    ) -> Result<Vec<(IdRun, Option<PendingRow>)>, StoreError> {
        runs::split_by_presence(cx.store, &self.id_index_prefix(), ids)
    }

    /// Removes the sorted `requested_ids` from the pending list. Returns those that were in it.
    pub fn remove_pending(
        &mut self,
        cx: &mut Context<'_>,
        requested_ids: &[IdRun],
    ) -> Result<Vec<IdRun>, StoreError> {
        if self.is_ordered() {
            self.remove_pending_ordered(cx, requested_ids)
        } else {
            self.remove_from_indexes(cx, requested_ids)
        }
    }

    /// Removes `requested_ids` from the pending indexes and updates the counts.
    pub(super) fn remove_from_indexes(
        &mut self,
        cx: &mut Context<'_>,
        requested_ids: &[IdRun],
    ) -> Result<Vec<IdRun>, StoreError> {
        let mut removed_runs: Vec<PendingRow> = Vec::new();
        let candidates = requested_ids
            .iter()
            .take_while(|ids| self.pending_count > 0 && ids.first <= self.max_pending_id);
        for span in candidates.map(|&ids| Span::from(ids)) {
            for run in
                runs::load_overlapping_runs::<PendingRow>(cx.store, &self.id_index_prefix(), span)?
            {
                let [before, within, after] = run.split_at_span(span);
                if after.is_none() {
                    self.build_index_keys(&run).try_for_each(|row| cx.store.remove_row(&row))?;
                }
                before
                    .iter()
                    .chain(&after)
                    .try_for_each(|remainder| self.write_pending_run(cx, remainder))?;
                removed_runs.extend(within);
            }
        }
        for runs in removed_runs.chunk_by(|left, right| left.owner == right.owner) {
            let count: u64 = runs.iter().map(|run| run.ids.count).sum();
            self.adjust_pending_count(cx, runs[0].owner.as_deref(), -count.cast_signed())?;
        }
        Ok(removed_runs.into_iter().map(|run| run.ids).collect())
    }

    /// Makes `ids` pending for `owner`, replacing prior state. They sort last in their millisecond.
    pub(super) fn assign_pending(
        &mut self,
        cx: &mut Context<'_>,
        ids: IdRun,
        (owner, delivered_at): (Option<&Bytes>, Timestamp),
        delivery_count: u64,
    ) -> Result<(), StoreError> {
        self.remove_from_indexes(cx, &[ids])?;
        self.insert_into_indexes(cx, ids, (owner, delivered_at), delivery_count)?;
        self.adjust_pending_count(cx, owner.map(AsRef::as_ref), ids.count.cast_signed())
    }

    /// Writes the index rows of `ids`, which must have none. Does not update the counts.
    pub(super) fn insert_into_indexes(
        &mut self,
        cx: &mut Context<'_>,
        ids: IdRun,
        (owner, delivered_at): (Option<&Bytes>, Timestamp),
        delivery_count: u64,
    ) -> Result<(), StoreError> {
        self.max_pending_id = self.max_pending_id.max(ids.last_id());
        self.next_serial += 1;
        let serial = self.next_serial;
        self.write_pending_run(
            cx,
            &PendingRow { ids, owner: owner.cloned(), delivered_at, delivery_count, serial },
        )
    }

    pub(super) fn id_index_prefix(&self) -> RowKey {
        self.object.table_prefix(ObjectTable::PendingById)
    }

    pub(super) fn owner_index_prefix(&self, owner: &[u8]) -> RowKey {
        self.object.table_prefix(ObjectTable::PendingByOwner).with_name_hash(owner)
    }

    /// The age index sorts released entries first, then the longest idle, and dead letters last.
    pub(super) fn age_index_prefix(&self) -> RowKey {
        self.object.table_prefix(ObjectTable::PendingByAge)
    }

    pub(super) fn released_range(&self) -> Range<RowKey> {
        self.age_index_prefix().with_signed_number(i64::MIN).into_prefix_range()
    }

    pub(super) fn owned_range(&self) -> Range<RowKey> {
        self.released_range().end..self.dead_letter_range().start
    }

    pub(super) fn dead_letter_range(&self) -> Range<RowKey> {
        self.age_index_prefix()
            .with_signed_number(DEAD_LETTER_TIMESTAMP.elapsed_ms)
            .into_prefix_range()
    }

    pub(super) fn write_pending_run(
        &self,
        cx: &mut Context<'_>,
        run: &PendingRow,
    ) -> Result<(), StoreError> {
        let value = Bytes::from(postcard::to_vec(run)?);
        self.build_index_keys(run).try_for_each(|row| cx.store.put(row.as_ref(), value.clone()))
    }

    pub(super) fn build_index_keys(&self, run: &PendingRow) -> impl Iterator<Item = RowKey> {
        let is_released = run.owner.is_none() && run.delivered_at != DEAD_LETTER_TIMESTAMP;
        let since_ms = if is_released { i64::MIN } else { run.delivered_at.elapsed_ms };
        let tables = [
            self.id_index_prefix(),
            self.age_index_prefix().with_signed_number(since_ms).with_number(run.serial),
        ];
        let owner_prefix = run.owner.as_ref().map(|owner| self.owner_index_prefix(owner));
        tables.into_iter().chain(owner_prefix).map(|table| table.with_entry_id(run.ids.last_id()))
    }

    pub(super) fn adjust_pending_count(
        &mut self,
        cx: &mut Context<'_>,
        owner: Option<&[u8]>,
        delta: i64,
    ) -> Result<(), StoreError> {
        self.pending_count = self.pending_count.wrapping_add_signed(delta);
        match owner {
            Some(owner) => self.adjust_consumer_pending_count(cx, owner, delta)?,
            None => self.released_count = self.released_count.wrapping_add_signed(delta),
        }
        Ok(())
    }
}
