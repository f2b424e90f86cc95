//! Storage for the keys that were spilled from a full window because they are blocked or lagging.
//!
//! A spilled key's newer entries are stored in order in separate rows, which reads do not scan. Its
//! slots in the window, if any, precede those. A key is *ready* when it has spilled entries, no
//! pending entries and no slots.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use braid_protocol::EntryId;
use serde::{Deserialize, Serialize};

use super::window::{HELD, Slot, Window};
use crate::context::Context;
use crate::rows::objects::{self, ObjectId, ObjectTable};
use crate::rows::{RowKey, TypedStore};
use crate::{Direction, StoreError};

/// The maximum number of IDs in one row.
const MAX_IDS_PER_ROW: usize = 64;

#[derive(Default, Serialize, Deserialize)]
struct SpilledKey {
    pending_count: u64,
    row_count: u64,
}

/// The spill tables of one consumer group.
#[derive(Clone, Copy)]
pub(super) struct SpillStore(pub ObjectId);

impl SpillStore {
    pub fn is_key_spilled(
        self,
        cx: &Context<'_>,
        window: &Window,
        hash: u32,
    ) -> Result<bool, StoreError> {
        Ok(window.spilled_key_count > 0
            && cx.store.get(self.build_state_key(hash).as_ref())?.is_some())
    }

    /// Stores `slots`, which must not be in the window. Pending slots must already be indexed.
    pub fn spill_slots(
        self,
        cx: &mut Context<'_>,
        window: &mut Window,
        slots: Vec<Slot>,
    ) -> Result<(), StoreError> {
        let mut by_key: BTreeMap<u32, (u64, Vec<EntryId>)> = BTreeMap::new();
        for slot in slots {
            let (pending_count, held_ids) = by_key.entry(slot.hash).or_default();
            if slot.state == HELD {
                held_ids.push(slot.id);
            } else {
                *pending_count += 1;
                cx.store.save_row(
                    &self.0.table_prefix(ObjectTable::SpilledPending).with_entry_id(slot.id),
                    &slot.hash,
                )?;
            }
        }
        for (hash, (pending_count, held_ids)) in by_key {
            for ids in held_ids.chunks(MAX_IDS_PER_ROW) {
                cx.store.save_row(&self.build_entries_prefix(hash).with_entry_id(ids[0]), &ids)?;
                cx.store.save_row(
                    &self.0.table_prefix(ObjectTable::SpilledById).with_entry_id(ids[0]),
                    &hash,
                )?;
            }
            self.update_spilled_key(cx, window, hash, |spilled_key| {
                spilled_key.pending_count += pending_count;
                spilled_key.row_count += held_ids.len().div_ceil(MAX_IDS_PER_ROW) as u64;
            })?;
        }
        Ok(())
    }

    /// Records that `id` is no longer pending. Returns its key hash if a spilled key counted it.
    pub fn remove_pending(
        self,
        cx: &mut Context<'_>,
        window: &mut Window,
        id: EntryId,
    ) -> Result<Option<u32>, StoreError> {
        let row = self.0.table_prefix(ObjectTable::SpilledPending).with_entry_id(id);
        let Some(hash) = cx.store.load_row::<u32>(&row)? else { return Ok(None) };
        cx.store.remove_row(&row)?;
        self.update_spilled_key(cx, window, hash, |spilled_key| spilled_key.pending_count -= 1)
            .map(|()| Some(hash))
    }

    /// Returns the key hash of the pending entry `id`, if a spilled key counts it.
    pub fn find_pending_key_hash(
        self,
        cx: &Context<'_>,
        id: EntryId,
    ) -> Result<Option<u32>, StoreError> {
        cx.store.load_row(&self.0.table_prefix(ObjectTable::SpilledPending).with_entry_id(id))
    }

    /// Returns whether key `hash` has a pending entry other than `id`, or an earlier spilled entry.
    pub fn has_conflict(
        self,
        cx: &Context<'_>,
        hash: u32,
        id: EntryId,
    ) -> Result<bool, StoreError> {
        let has_other_pending = cx
            .store
            .load_row::<SpilledKey>(&self.build_state_key(hash))?
            .is_some_and(|spilled_key| spilled_key.pending_count > 1);
        let earlier_rows = cx.store.load_range::<()>(
            &(self.build_entries_prefix(hash)..self.build_entries_prefix(hash).with_entry_id(id)),
            1,
        )?;
        Ok(has_other_pending || !earlier_rows.is_empty())
    }

    /// Returns whether `id` is among the spilled entries of key `hash`.
    pub fn contains_entry(
        self,
        cx: &Context<'_>,
        hash: u32,
        id: EntryId,
    ) -> Result<bool, StoreError> {
        let up_to_id = self.build_entries_prefix(hash)
            ..self.build_entries_prefix(hash).with_entry_id(id).into_prefix_range().end;
        let mut is_spilled = false;
        cx.store.visit_rows(&up_to_id, Direction::Backward, |_, ids: Vec<EntryId>| {
            is_spilled = ids.contains(&id);
            ControlFlow::Break(())
        })?;
        Ok(is_spilled)
    }

    /// Adds key `hash` to the ready queue if it is ready. The key must have no slots in the window.
    pub fn enqueue_if_ready(self, cx: &mut Context<'_>, hash: u32) -> Result<(), StoreError> {
        match self.load_next_row_if_unblocked(cx, hash)? {
            Some(ids) => cx
                .store
                .save_row(&self.0.table_prefix(ObjectTable::ReadyKey).with_entry_id(ids[0]), &hash),
            None => Ok(()),
        }
    }

    /// Pops the ready queue's key with the oldest entry. The key may no longer be ready.
    pub fn pop_ready_key(self, cx: &mut Context<'_>) -> Result<Option<u32>, StoreError> {
        let ready = cx
            .store
            .load_range::<u32>(&self.0.table_prefix(ObjectTable::ReadyKey).into_prefix_range(), 1)?
            .pop();
        ready.map(|(row, hash)| cx.store.remove_row(&row).map(|()| hash)).transpose()
    }

    /// Moves the next row of key `hash` into `window`, unless the key has a pending entry.
    pub fn restore_next_row(
        self,
        cx: &mut Context<'_>,
        window: &mut Window,
        hash: u32,
    ) -> Result<(), StoreError> {
        if let Some(ids) = self.load_next_row_if_unblocked(cx, hash)? {
            self.remove_row(cx, window, hash, ids[0])?;
            window.slots.extend(ids.into_iter().map(|id| Slot { id, hash, state: HELD }));
        }
        Ok(())
    }

    /// Returns the key hash and the IDs of the row with the lowest ID.
    pub fn load_oldest_row(
        self,
        cx: &Context<'_>,
    ) -> Result<Option<(u32, Vec<EntryId>)>, StoreError> {
        let Some((row, hash)) = cx
            .store
            .load_range::<u32>(
                &self.0.table_prefix(ObjectTable::SpilledById).into_prefix_range(),
                1,
            )?
            .pop()
        else {
            return Ok(None);
        };
        let ids = cx.store.load_row(
            &self
                .build_entries_prefix(hash)
                .with_bytes(&ObjectId::extract_key_suffix(row.as_ref())),
        )?;
        Ok(ids.map(|ids| (hash, ids)))
    }

    pub fn remove_row(
        self,
        cx: &mut Context<'_>,
        window: &mut Window,
        hash: u32,
        first: EntryId,
    ) -> Result<(), StoreError> {
        cx.store.remove_row(&self.build_entries_prefix(hash).with_entry_id(first))?;
        cx.store.remove_row(&self.0.table_prefix(ObjectTable::SpilledById).with_entry_id(first))?;
        self.update_spilled_key(cx, window, hash, |spilled_key| spilled_key.row_count -= 1)
    }

    pub fn load_all_ids(self, cx: &Context<'_>) -> Result<Vec<EntryId>, StoreError> {
        let rows = cx.store.load_range::<Vec<EntryId>>(
            &self.0.table_prefix(ObjectTable::Spilled).into_prefix_range(),
            usize::MAX,
        )?;
        Ok(rows.into_iter().flat_map(|(_, ids)| ids).collect())
    }

    pub fn clear_tables(self, cx: &mut Context<'_>) -> Result<(), StoreError> {
        let tables = [
            ObjectTable::SpilledKey,
            ObjectTable::Spilled,
            ObjectTable::SpilledById,
            ObjectTable::SpilledPending,
            ObjectTable::ReadyKey,
        ];
        tables.into_iter().try_for_each(|table| objects::clear_table(cx.store, self.0, table))
    }

    fn load_next_row_if_unblocked(
        self,
        cx: &Context<'_>,
        hash: u32,
    ) -> Result<Option<Vec<EntryId>>, StoreError> {
        if cx
            .store
            .load_row::<SpilledKey>(&self.build_state_key(hash))?
            .is_none_or(|spilled_key| spilled_key.pending_count > 0)
        {
            return Ok(None);
        }
        Ok(cx
            .store
            .load_range(&self.build_entries_prefix(hash).into_prefix_range(), 1)?
            .pop()
            .map(|(_, ids)| ids))
    }

    fn update_spilled_key(
        self,
        cx: &mut Context<'_>,
        window: &mut Window,
        hash: u32,
        update: impl FnOnce(&mut SpilledKey),
    ) -> Result<(), StoreError> {
        let existing: Option<SpilledKey> = cx.store.load_row(&self.build_state_key(hash))?;
        window.spilled_key_count += u64::from(existing.is_none());
        let mut spilled_key = existing.unwrap_or_default();
        update(&mut spilled_key);
        if spilled_key.pending_count + spilled_key.row_count > 0 {
            return cx.store.save_row(&self.build_state_key(hash), &spilled_key);
        }
        window.spilled_key_count -= 1;
        cx.store.remove_row(&self.build_state_key(hash))
    }

    fn build_state_key(self, hash: u32) -> RowKey {
        self.0.table_prefix(ObjectTable::SpilledKey).with_bytes(&hash.to_be_bytes())
    }

    fn build_entries_prefix(self, hash: u32) -> RowKey {
        self.0.table_prefix(ObjectTable::Spilled).with_bytes(&hash.to_be_bytes())
    }
}
