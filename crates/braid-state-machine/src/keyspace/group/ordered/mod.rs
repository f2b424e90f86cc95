//! `ORDERED`: an entry is delivered only when its key has no earlier entry held back or pending.
//!
//! Invariant: each entry up to the group's cursor is acknowledged, has a slot in the [`Window`], or
//! is in the [`SpillStore`]. Keys are the hashes in the stream's index, independent of partitions.

mod invariants;
mod selector;
mod spill_store;
mod window;

use std::collections::BTreeMap;

use braid_protocol::command::IdRun;
use braid_protocol::{EntryId, Extent, KeyHashes};
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use spill_store::SpillStore;

use self::window::{HELD, INDEXED, Slot, Window};
use super::ConsumerGroup;
use super::pending::PendingRow;
use crate::context::Context;
use crate::keyspace::stream::StreamHeader;
use crate::rows::runs::{self, Span};
use crate::rows::{RowCursor, Timestamp};
use crate::{Direction, StoreError, release_0_1};

/// A summary of the window, which other commands can read without loading it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct OrderProgress {
    /// The number of entries below the cursor that are held back.
    pub held_count: u64,
    /// If `held_count` is nonzero, every entry up to this ID has been delivered.
    low_watermark: EntryId,
    pub unindexed: Option<UnindexedSummary>,
}

/// The earliest delivery time and the lowest entry ID among the unindexed deliveries.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct UnindexedSummary {
    pub oldest_time: Timestamp,
    lowest_id: EntryId,
}

impl ConsumerGroup {
    /// Returns the `last-delivered-id`: every entry up to it has been delivered.
    pub fn last_delivered_id(&self) -> EntryId {
        let progress = self.order_progress();
        if progress.held_count > 0 { progress.low_watermark } else { self.last_delivered }
    }

    /// Returns the lowest ID that is pending or not yet delivered.
    pub fn find_first_unacknowledged(
        &self,
        cx: &Context<'_>,
    ) -> Result<Option<EntryId>, StoreError> {
        let first_indexed = runs::find_first_run::<PendingRow>(
            cx.store,
            &self.id_index_prefix(),
            Span::ALL,
            Direction::Forward,
        )?;
        let unindexed = self.order_progress().unindexed.map(|unindexed| unindexed.lowest_id);
        let candidates = [
            first_indexed.map(|run| run.ids.first),
            unindexed,
            self.last_delivered_id().checked_next(),
        ];
        Ok(candidates.into_iter().flatten().min())
    }

    pub(super) fn order_progress(&self) -> OrderProgress {
        self.policy.as_ref().map(|policy| policy.order_progress).unwrap_or_default()
    }

    /// Writes all unindexed deliveries to the pending indexes, and saves the group if any existed.
    pub(super) fn index_deliveries(
        &mut self,
        cx: &mut Context<'_>,
        name: &[u8],
    ) -> Result<(), StoreError> {
        if self.order_progress().unindexed.is_none() {
            return Ok(());
        }
        let mut window = Window::load(cx, self.object)?;
        self.index_window_deliveries(cx, &mut window)?;
        self.save_window(cx, &window)?;
        self.save(cx, name)
    }

    /// [`Self::remove_pending`] for an `ORDERED` group. Also unblocks each removed entry's key.
    pub(super) fn remove_pending_ordered(
        &mut self,
        cx: &mut Context<'_>,
        requested_ids: &[IdRun],
    ) -> Result<Vec<IdRun>, StoreError> {
        let (mut window, spill_store) = (Window::load(cx, self.object)?, SpillStore(self.object));
        let is_requested = |id: EntryId| {
            requested_ids
                .get(requested_ids.partition_point(|ids| ids.last_id() < id))
                .is_some_and(|ids| ids.first <= id)
        };
        let removed_slots: Vec<Slot> = window
            .slots
            .extract_if(.., |slot| slot.state != HELD && is_requested(slot.id))
            .collect();
        let mut removed_ids: Vec<IdRun> = Vec::with_capacity(removed_slots.len());
        for delivery in &mut window.deliveries {
            let previous_len = removed_ids.len();
            removed_ids.extend(
                removed_slots
                    .iter()
                    .filter(|slot| slot.state == delivery.number)
                    .map(|slot| IdRun::from_id(slot.id)),
            );
            if let count @ 1.. = (removed_ids.len() - previous_len) as u64 {
                delivery.pending_count -= count;
                self.adjust_pending_count(cx, Some(&delivery.owner), -count.cast_signed())?;
            }
        }
        window.deliveries.retain(|delivery| delivery.pending_count > 0);
        let mut unblocked_hashes: Vec<u32> = removed_slots.iter().map(|slot| slot.hash).collect();
        if (removed_ids.len() as u64) < requested_ids.iter().map(|ids| ids.count).sum() {
            for ids in self.remove_from_indexes(cx, requested_ids)? {
                for id in ids.iter_ids() {
                    if window.spilled_key_count == 0 {
                        break;
                    }
                    unblocked_hashes.extend(spill_store.remove_pending(cx, &mut window, id)?);
                }
                removed_ids.push(ids);
            }
        }
        if !removed_ids.is_empty() {
            enqueue_ready_keys(cx, spill_store, &window, &unblocked_hashes)?;
            self.save_window(cx, &window)?;
            self.notify_readers(cx);
        }
        Ok(removed_ids)
    }

    /// Rebuilds the ordering state from the cursor and the fully indexed pending list.
    pub(super) fn rebuild_ordering(
        &mut self,
        cx: &mut Context<'_>,
        header: &StreamHeader,
    ) -> Result<(), StoreError> {
        let (mut window, spill_store) = (Window::default(), SpillStore(self.object));
        spill_store.clear_tables(cx)?;
        self.policy_mut().order_progress = OrderProgress::default();
        let mut pending: RowCursor<PendingRow> =
            RowCursor::new(self.id_index_prefix().into_prefix_range());
        while let Some(run) = pending.next_value(cx.store)? {
            for extent in header.select_extents(cx, run.ids.into(), Direction::Forward, u64::MAX)? {
                window.has_barrier |= get_key_hashes(header, &extent).is_none();
                spill_store.spill_slots(
                    cx,
                    &mut window,
                    build_slots(header, &extent, INDEXED).collect(),
                )?;
            }
        }
        self.notify_readers(cx);
        self.save_window(cx, &window)?;
        // Requeue undelivered entries first, so that a key's first entry keeps its delivery count.
        for was_delivered in [false, true] {
            let mut released: RowCursor<PendingRow> = RowCursor::new(self.released_range());
            while let Some(run) = released.next_value(cx.store)? {
                if (run.delivery_count > 0) == was_delivered {
                    self.requeue_conflicting_entries(cx, run.ids)?;
                }
            }
        }
        Ok(())
    }

    /// Moves released `ids` back to their key's queue if redelivery could reorder them, which can
    /// happen if a key has several pending entries from before the group was `ORDERED`. After
    /// `XGROUP SETID` rewinds the cursor, the replay delivers an entry in key order, so that entry
    /// is not redelivered before the replay reaches it.
    pub(super) fn requeue_conflicting_entries(
        &mut self,
        cx: &mut Context<'_>,
        ids: IdRun,
    ) -> Result<(), StoreError> {
        let spill_store = SpillStore(self.object);
        for id in ids.iter_ids() {
            let Some(hash) = spill_store.find_pending_key_hash(cx, id)? else { continue };
            let is_replayed =
                id > self.last_delivered || spill_store.contains_entry(cx, hash, id)?;
            let waits_for_replay =
                is_replayed && !release_0_1::redelivers_before_replay(cx.leader_context);
            if !waits_for_replay && !spill_store.has_conflict(cx, hash, id)? {
                continue;
            }
            let (mut window, low_watermark) =
                (Window::load(cx, self.object)?, self.last_delivered_id());
            self.remove_from_indexes(cx, &[IdRun::from_id(id)])?;
            // The replay queues the entry. A second row with the same first ID would overwrite it.
            if !is_replayed {
                spill_store.spill_slots(cx, &mut window, vec![Slot { id, hash, state: HELD }])?;
                let previous_id = if id.seq > 0 {
                    EntryId::new(id.ms, id.seq - 1)
                } else {
                    EntryId::new(id.ms - 1, 0)
                };
                let progress = &mut self.policy_mut().order_progress;
                (progress.held_count, progress.low_watermark) =
                    (progress.held_count + 1, low_watermark.min(previous_id));
            }
            spill_store.remove_pending(cx, &mut window, id)?;
            spill_store.enqueue_if_ready(cx, hash)?;
            self.save_window(cx, &window)?;
        }
        Ok(())
    }

    /// Disables ordering. Held entries become released pending entries with a delivery count of 0.
    pub(super) fn disable_ordering(&mut self, cx: &mut Context<'_>) -> Result<(), StoreError> {
        let (window, spill_store) = (Window::load(cx, self.object)?, SpillStore(self.object));
        let mut held_ids = spill_store.load_all_ids(cx)?;
        held_ids.extend(window.slots.iter().filter(|slot| slot.state == HELD).map(|slot| slot.id));
        held_ids.sort_unstable();
        IdRun::from_ids(held_ids)
            .into_iter()
            .try_for_each(|ids| self.release_pending(cx, ids, 0))?;
        self.policy_mut().order_progress = OrderProgress::default();
        spill_store.clear_tables(cx)?;
        Window::default().save(cx, self.object)
    }

    fn index_window_deliveries(
        &mut self,
        cx: &mut Context<'_>,
        window: &mut Window,
    ) -> Result<(), StoreError> {
        let mut ids_by_delivery: BTreeMap<u32, Vec<EntryId>> = BTreeMap::new();
        for slot in window.slots.iter_mut().filter(|slot| slot.state > INDEXED) {
            ids_by_delivery
                .entry(std::mem::replace(&mut slot.state, INDEXED))
                .or_default()
                .push(slot.id);
        }
        for delivery in window.deliveries.drain(..) {
            let mut ids = ids_by_delivery.remove(&delivery.number).unwrap_or_default();
            ids.sort_unstable();
            for ids in IdRun::from_ids(ids) {
                self.insert_into_indexes(
                    cx,
                    ids,
                    (Some(&delivery.owner), delivery.delivered_at),
                    1,
                )?;
            }
        }
        Ok(())
    }

    fn save_window(&mut self, cx: &mut Context<'_>, window: &Window) -> Result<(), StoreError> {
        let lowest_id =
            window.slots.iter().filter(|slot| slot.state > INDEXED).map(|slot| slot.id).min();
        let oldest_time = window.deliveries.iter().map(|delivery| delivery.delivered_at).min();
        self.policy_mut().order_progress.unindexed = oldest_time
            .zip(lowest_id)
            .map(|(oldest_time, lowest_id)| UnindexedSummary { oldest_time, lowest_id });
        window.save(cx, self.object)
    }
}

/// Queues the spilled keys that are now ready. `key_hashes` just lost a slot or a pending entry.
fn enqueue_ready_keys(
    cx: &mut Context<'_>,
    spill_store: SpillStore,
    window: &Window,
    key_hashes: &[u32],
) -> Result<(), StoreError> {
    if window.spilled_key_count == 0 {
        return Ok(());
    }
    let window_hashes: FxHashSet<u32> = window.slots.iter().map(|slot| slot.hash).collect();
    key_hashes
        .iter()
        .filter(|hash| !window_hashes.contains(hash))
        .try_for_each(|&hash| spill_store.enqueue_if_ready(cx, hash))
}

/// Returns the key hashes of `extent`, or `None` if it predates the current `PARTITION-BY` field.
fn get_key_hashes<'e>(header: &StreamHeader, extent: &'e Extent) -> Option<&'e [u32]> {
    let key_hashes = extent
        .placement
        .key_hashes
        .as_ref()
        .filter(|_| extent.first > header.extension.options.stale_hashes_through);
    key_hashes.map(|key_hashes| &key_hashes.hashes[..])
}

/// Builds a slot for each entry of `extent`. An entry without a key uses the hash of its ID.
fn build_slots(header: &StreamHeader, extent: &Extent, state: u32) -> impl Iterator<Item = Slot> {
    let hashes = get_key_hashes(header, extent).unwrap_or_default();
    (0..extent.entry_count()).map(move |position| {
        let id = extent.first.saturating_add(position.into());
        let hash =
            hashes.get(position as usize).copied().filter(|&hash| hash != KeyHashes::KEYLESS);
        let hash_id = || KeyHashes::hash_key(Some(&id.to_bits().to_le_bytes()));
        Slot { id, hash: hash.unwrap_or_else(hash_id), state }
    })
}
