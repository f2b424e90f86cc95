//! Asserts that an `ORDERED` group's window agrees with its pending list and its spilled entries.

use std::collections::BTreeMap;

use super::spill_store::SpillStore;
use super::window::{HELD, INDEXED, Window};
use crate::StoreError;
use crate::context::Context;
use crate::keyspace::group::ConsumerGroup;
use crate::keyspace::group::invariants::PendingCounts;
use crate::keyspace::group::pending::PendingRow;
use crate::rows::TypedStore;
use crate::rows::objects::ObjectTable;

impl ConsumerGroup {
    /// Adds the pending entries that are only in the window to `counts`. `pending` is sorted.
    pub(in crate::keyspace::group) fn assert_order_invariants(
        &self,
        cx: &Context<'_>,
        pending: &[PendingRow],
        counts: &mut PendingCounts,
    ) -> Result<(), StoreError> {
        let (object, window) = (self.object, Window::load(cx, self.object)?);
        assert!(self.is_ordered() || window.is_empty(), "unordered {object:?} has a window");
        let (mut last_ids, mut slot_counts) = (BTreeMap::new(), BTreeMap::<u32, u64>::new());
        for slot in &window.slots {
            let (id, state) = (slot.id, slot.state);
            if let Some(previous) = last_ids.insert(slot.hash, id) {
                assert!(previous < id, "slot {id} follows slot {previous} of the same key");
                assert_eq!(
                    state, HELD,
                    "{id} was delivered before {previous} of the same key was acknowledged"
                );
            }
            let run = pending.get(pending.partition_point(|run| run.ids.last_id() < id));
            let is_indexed = run.is_some_and(|run| run.ids.first <= id);
            assert_eq!(is_indexed, state == INDEXED, "whether {id}, in state {state}, is indexed");
            *slot_counts.entry(state).or_default() += 1;
        }
        for delivery in &window.deliveries {
            let slot_count = slot_counts.remove(&delivery.number);
            assert_eq!(
                slot_count,
                Some(delivery.pending_count),
                "slots of delivery {}",
                delivery.number
            );
            *counts.entry(Some(delivery.owner.clone())).or_default() += delivery.pending_count;
        }
        let spilled_count = SpillStore(object).load_all_ids(cx)?.len() as u64;
        let held_count = slot_counts.remove(&HELD).unwrap_or(0) + spilled_count;
        let spilled_key_count =
            cx.store.load_all::<()>(object.table_prefix(ObjectTable::SpilledKey))?.len() as u64;
        assert_eq!(
            (self.order_progress().held_count, window.spilled_key_count),
            (held_count, spilled_key_count),
            "held entry count and spilled key count of {object:?}"
        );
        slot_counts.remove(&INDEXED);
        assert!(slot_counts.is_empty(), "slots belong to unknown deliveries: {slot_counts:?}");
        Ok(())
    }
}
