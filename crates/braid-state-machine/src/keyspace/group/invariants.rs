//! Asserts that a consumer group's three pending indexes, its consumers and its counts agree.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::ConsumerGroup;
use super::consumers::Consumer;
use super::pending::PendingRow;
use crate::StoreError;
use crate::context::Context;
use crate::rows::objects::{ObjectId, ObjectTable};
use crate::rows::{TypedStore, runs};

/// Pending entry counts by consumer name. The key `None` counts released entries.
pub(super) type PendingCounts = BTreeMap<Option<Bytes>, u64>;

impl ConsumerGroup {
    pub fn assert_invariants(&self, cx: &Context<'_>) -> Result<(), StoreError> {
        let object = self.object;
        let pending = runs::load_disjoint_runs::<PendingRow>(cx.store, self.id_index_prefix())?;
        let (mut counts, mut expected_row_count) = (PendingCounts::new(), 0);
        for run in &pending {
            let (ids, encoded) = (run.ids, postcard::to_vec(run)?);
            assert!(ids.last_id() <= self.max_pending_id, "{ids:?} exceeds max_pending_id");
            for key in self.build_index_keys(run) {
                let row = cx.store.get(key.as_ref())?;
                assert_eq!(row.as_deref(), Some(&encoded[..]), "row {key:?} of pending {ids:?}");
                expected_row_count += 1;
            }
            *counts.entry(run.owner.clone()).or_default() += ids.count;
        }
        let mut row_count = pending.len();
        for table in [ObjectTable::PendingByOwner, ObjectTable::PendingByAge] {
            row_count += cx.store.load_all::<()>(object.table_prefix(table))?.len();
        }
        assert_eq!(row_count, expected_row_count, "rows in the pending indexes of {object:?}");

        self.assert_order_invariants(cx, &pending, &mut counts)?;
        let consumers =
            cx.store.load_all::<Consumer>(object.table_prefix(ObjectTable::Consumer))?;
        assert_eq!(
            (self.pending_count, self.released_count, self.consumer_count),
            (counts.values().sum(), counts.remove(&None).unwrap_or(0), consumers.len() as u64),
            "pending, released and consumer counts of {object:?}"
        );
        for (key, consumer) in consumers {
            let name = ObjectId::extract_key_suffix(key.as_ref());
            let expected = counts.remove(&Some(name.clone())).unwrap_or(0);
            assert_eq!(consumer.pending_count, expected, "pending count of consumer {name:?}");
        }
        assert!(counts.is_empty(), "consumers without a row own entries: {counts:?}");
        Ok(())
    }
}
