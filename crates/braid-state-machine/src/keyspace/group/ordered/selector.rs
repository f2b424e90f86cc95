//! Selects the entries of one delivery in an `ORDERED` group: at most one per key.

use braid_protocol::command::IdRun;
use braid_protocol::{EntryId, Extent};
use bytes::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};

use super::spill_store::SpillStore;
use super::window::{HELD, INDEXED, Slot, UnindexedDelivery, Window};
use super::{build_slots, enqueue_ready_keys, get_key_hashes};
use crate::context::Context;
use crate::keyspace::MAX_ROWS_PER_TICK;
use crate::keyspace::group::ConsumerGroup;
use crate::keyspace::stream::StreamHeader;
use crate::rows::Timestamp;
use crate::rows::runs::Span;
use crate::{Direction, StoreError};

/// The window is spilled when it has this many slots and none is deliverable.
const MAX_WINDOW_SLOTS: usize = 8192;
/// The cursor advances by this many entries at first. The step doubles up to `MAX_CURSOR_STEP`.
const INITIAL_CURSOR_STEP: u64 = 64;
const MAX_CURSOR_STEP: u64 = 2048;
/// The number of entries that one read may scan after its first match, and without a match.
const MAX_SCAN_AFTER_MATCH: u64 = 4096;
const MAX_SCAN_WITHOUT_MATCH: u64 = 1 << 18;

pub(in crate::keyspace::group) struct SelectedEntries {
    /// Sorted by ID.
    pub extents: Vec<Extent>,
    /// The search stopped at its scan limit, so the next read may find more entries.
    pub is_truncated: bool,
}

struct EntrySelector<'a> {
    group: &'a mut ConsumerGroup,
    header: &'a StreamHeader,
    owner: &'a Bytes,
    window: Window,
    spill_store: SpillStore,
    remaining_count: u64,
    extents: Vec<Extent>,
    /// The number of slots scanned, and the key hashes of those slots and of all pending ones.
    scanned_slot_count: usize,
    blocked_hashes: FxHashSet<u32>,
    is_changed: bool,
}

impl ConsumerGroup {
    /// Selects up to `remaining_count` entries and makes them pending for `owner`.
    pub(in crate::keyspace::group) fn select_ordered_entries(
        &mut self,
        cx: &mut Context<'_>,
        header: &StreamHeader,
        owner: &Bytes,
        remaining_count: u64,
    ) -> Result<SelectedEntries, StoreError> {
        let (window, spill_store, low_watermark) =
            (Window::load(cx, self.object)?, SpillStore(self.object), self.last_delivered_id());
        let (extents, blocked_hashes) = (
            Vec::new(),
            FxHashSet::with_capacity_and_hasher(window.slots.len(), Default::default()),
        );
        let mut selector = EntrySelector {
            group: self,
            header,
            owner,
            window,
            spill_store,
            remaining_count,
            extents,
            scanned_slot_count: 0,
            blocked_hashes,
            is_changed: false,
        };
        selector.remove_trimmed_entries(cx)?;
        let is_truncated = selector.select_entries(cx)?;
        if selector.is_changed {
            selector.save(cx, low_watermark)?;
        }
        selector.extents.sort_unstable_by_key(|extent| extent.first);
        Ok(SelectedEntries { extents: selector.extents, is_truncated })
    }
}

impl EntrySelector<'_> {
    /// Selects entries until `remaining_count` is 0. Returns whether it stopped at the scan limit.
    fn select_entries(&mut self, cx: &mut Context<'_>) -> Result<bool, StoreError> {
        let (mut step, mut scanned_count) =
            (INITIAL_CURSOR_STEP.max(self.remaining_count).min(MAX_CURSOR_STEP), 0);

        loop {
            scanned_count += self.deliver_slots(cx)?;
            if self.remaining_count == 0 {
                return Ok(false);
            }
            let extent_count = self.extents.len() as u64;
            if scanned_count
                >= if extent_count == 0 {
                    MAX_SCAN_WITHOUT_MATCH
                } else {
                    extent_count + MAX_SCAN_AFTER_MATCH
                }
            {
                return Ok(true);
            }
            if self.scanned_slot_count < self.window.slots.len() {
                continue;
            }
            if self.window.slots.len() >= MAX_WINDOW_SLOTS {
                self.spill_window(cx)?;
            }
            if self.restore_ready_keys(cx)? {
                continue;
            }
            match self.advance_cursor(cx, step)? {
                0 => return Ok(false),
                count => scanned_count += count,
            }
            step = (step * 2).min(MAX_CURSOR_STEP);
        }
    }

    /// Delivers eligible unscanned slots. Returns the number of slots to rescan if any entry was
    /// deleted, else 0.
    fn deliver_slots(&mut self, cx: &mut Context<'_>) -> Result<u64, StoreError> {
        let mut selected_positions: Vec<usize> = Vec::new();
        while (selected_positions.len() as u64) < self.remaining_count
            && let Some(slot) = self.window.slots.get(self.scanned_slot_count)
        {
            if self.blocked_hashes.insert(slot.hash) && slot.state == HELD {
                selected_positions.push(self.scanned_slot_count);
            }
            self.scanned_slot_count += 1;
        }
        if selected_positions.is_empty() {
            return Ok(0);
        }
        let slots = &mut self.window.slots;
        selected_positions.sort_unstable_by_key(|&position| slots[position].id);
        let extents = self.header.select_extents_by_ids(
            cx,
            &IdRun::from_ids(selected_positions.iter().map(|&position| slots[position].id)),
        )?;
        let delivery_number = self.window.deliveries.last().map_or(INDEXED, |last| last.number) + 1;
        let (mut remaining_extents, mut deleted_slots): (_, Vec<Slot>) =
            (extents.iter().peekable(), Vec::new());
        for &position in &selected_positions {
            let slot = &mut slots[position];
            while remaining_extents.next_if(|extent| extent.last_id() < slot.id).is_some() {}
            match remaining_extents.peek().is_some_and(|extent| extent.first <= slot.id) {
                true => slot.state = delivery_number,
                false => deleted_slots.push(*slot),
            }
        }
        let count = (selected_positions.len() - deleted_slots.len()) as u64;
        if let Some(last) = extents.last() {
            let (owner, delivered_at) =
                (self.owner.clone(), Timestamp::from_leader_context(cx.leader_context));
            self.window.deliveries.push(UnindexedDelivery {
                number: delivery_number,
                owner,
                delivered_at,
                pending_count: count,
            });
            self.group.max_pending_id = self.group.max_pending_id.max(last.last_id());
            self.group.adjust_pending_count(cx, Some(self.owner), count.cast_signed())?;
            self.group.policy_mut().order_progress.held_count -= count;
        }
        (self.remaining_count, self.is_changed) = (self.remaining_count - count, true);
        self.extents.extend(extents);
        if !deleted_slots.is_empty() {
            self.remove_deleted_slots(cx, |id| {
                deleted_slots.binary_search_by_key(&id, |slot| slot.id).is_ok()
            })?;
        }
        // Delivery numbers increase while any delivery is unindexed. Indexing resets them.
        if delivery_number == u32::MAX {
            self.group.index_window_deliveries(cx, &mut self.window)?;
        }
        Ok(if deleted_slots.is_empty() { 0 } else { self.window.slots.len() as u64 })
    }

    /// Removes the held slots for which `is_deleted` is true, and restarts the slot scan.
    fn remove_deleted_slots(
        &mut self,
        cx: &mut Context<'_>,
        is_deleted: impl Fn(EntryId) -> bool,
    ) -> Result<(), StoreError> {
        let deleted_slots =
            self.window.slots.extract_if(.., |slot| slot.state == HELD && is_deleted(slot.id));
        let key_hashes: Vec<u32> = deleted_slots.map(|slot| slot.hash).collect();
        if key_hashes.is_empty() {
            return Ok(());
        }
        self.group.policy_mut().order_progress.held_count -= key_hashes.len() as u64;
        (self.scanned_slot_count, self.is_changed) = (0, true);
        self.blocked_hashes.clear();
        enqueue_ready_keys(cx, self.spill_store, &self.window, &key_hashes)
    }

    fn remove_trimmed_entries(&mut self, cx: &mut Context<'_>) -> Result<(), StoreError> {
        let first = if self.header.length == 0 { EntryId::MAX } else { self.header.first };
        if self.group.order_progress().held_count == 0
            || self.group.order_progress().low_watermark.saturating_add(1) >= first
        {
            return Ok(());
        }
        for _ in 0..MAX_ROWS_PER_TICK {
            let oldest = self
                .spill_store
                .load_oldest_row(cx)?
                .filter(|(_, ids)| ids.iter().all(|&id| id < first));
            let Some((hash, ids)) = oldest else { break };
            self.spill_store.remove_row(cx, &mut self.window, hash, ids[0])?;
            self.group.policy_mut().order_progress.held_count -= ids.len() as u64;
            self.is_changed = true;
        }
        self.remove_deleted_slots(cx, |id| id < first)
    }

    /// Spills all slots. Every key in the window has a pending entry, or it would be deliverable.
    fn spill_window(&mut self, cx: &mut Context<'_>) -> Result<(), StoreError> {
        self.group.index_window_deliveries(cx, &mut self.window)?;
        let slots = std::mem::take(&mut self.window.slots);
        (self.scanned_slot_count, self.is_changed) = (0, true);
        self.blocked_hashes.clear();
        self.spill_store.spill_slots(cx, &mut self.window, slots)
    }

    /// Moves ready keys into the window. Returns whether there were any.
    fn restore_ready_keys(&mut self, cx: &mut Context<'_>) -> Result<bool, StoreError> {
        let mut key_hashes: FxHashSet<u32> = FxHashSet::default();
        while self.window.spilled_key_count > 0
            && (key_hashes.len() as u64) < self.remaining_count
            && self.window.slots.len() < MAX_WINDOW_SLOTS
            && let Some(hash) = self.spill_store.pop_ready_key(cx)?
        {
            self.is_changed = true;
            if !self.blocked_hashes.contains(&hash) && key_hashes.insert(hash) {
                self.spill_store.restore_next_row(cx, &mut self.window, hash)?;
            }
        }
        Ok(!key_hashes.is_empty())
    }

    /// Advances the cursor over up to `step` entries, which become held. Returns their count.
    fn advance_cursor(&mut self, cx: &mut Context<'_>, step: u64) -> Result<u64, StoreError> {
        self.window.has_barrier &= !self.window.is_empty();
        let step = if self.window.has_barrier { 0 } else { step };
        let unread_extents = self.header.select_extents(
            cx,
            Span::from_exclusive_low(self.group.last_delivered),
            Direction::Forward,
            step,
        )?;
        let keyed_extents = unread_extents
            .iter()
            .take_while(|extent| get_key_hashes(self.header, extent).is_some());
        let mut slots: Vec<Slot> =
            keyed_extents.flat_map(|extent| build_slots(self.header, extent, HELD)).collect();
        if let Some(unkeyed_extent) =
            unread_extents.first().filter(|_| slots.is_empty() && self.window.is_empty())
        {
            slots.extend(build_slots(self.header, unkeyed_extent, HELD).take(1));
            self.window.has_barrier = true;
        }
        let (Some(first), Some(last), count) = (slots.first(), slots.last(), slots.len() as u64)
        else {
            return Ok(0);
        };
        self.group.advance_cursor(self.header, first.id, last.id, count);
        self.group.policy_mut().order_progress.held_count += count;
        self.is_changed = true;
        let (mut is_spilled_by_hash, mut spilled_slots): (FxHashMap<u32, bool>, Vec<Slot>) =
            (FxHashMap::default(), Vec::new());
        for slot in slots {
            let is_spilled = match is_spilled_by_hash.get(&slot.hash) {
                _ if self.window.spilled_key_count == 0 => false,
                Some(&is_spilled) => is_spilled,
                None => *is_spilled_by_hash
                    .entry(slot.hash)
                    .or_insert(self.spill_store.is_key_spilled(cx, &self.window, slot.hash)?),
            };
            if is_spilled { &mut spilled_slots } else { &mut self.window.slots }.push(slot);
        }
        self.spill_store.spill_slots(cx, &mut self.window, spilled_slots)?;
        Ok(count)
    }

    /// Saves the window and recomputes the watermark. `low_watermark` is its previous value.
    fn save(&mut self, cx: &mut Context<'_>, low_watermark: EntryId) -> Result<(), StoreError> {
        let held_ids =
            self.window.slots.iter().filter(|slot| slot.state == HELD).map(|slot| slot.id);
        let oldest_spilled = if self.window.spilled_key_count > 0 {
            self.spill_store.load_oldest_row(cx)?
        } else {
            None
        };
        self.group.policy_mut().order_progress.low_watermark = match held_ids
            .chain(oldest_spilled.map(|(_, ids)| ids[0]))
            .min()
        {
            Some(lowest_id) if lowest_id.seq > 0 => EntryId { seq: lowest_id.seq - 1, ..lowest_id },
            Some(lowest_id) => {
                let preceding = self.header.select_extents(
                    cx,
                    Span::from_exclusive_high(lowest_id),
                    Direction::Backward,
                    1,
                )?;
                preceding
                    .first()
                    .map_or(low_watermark, |preceding| preceding.first.max(low_watermark))
            }
            None => EntryId::MIN,
        };
        self.group.save_window(cx, &self.window)
    }
}
