//! Asserts that a stream's header agrees with its index and its consumer groups.

use braid_protocol::reply::Usage;
use braid_protocol::{EntryId, Key};

use super::{IndexRow, StreamHeader, index};
use crate::StoreError;
use crate::context::Context;
use crate::keyspace::group::ConsumerGroup;
use crate::rows::TypedStore;
use crate::rows::objects::ObjectTable;
use crate::rows::runs::{self, Span};

impl StreamHeader {
    pub fn assert_invariants(&self, cx: &Context<'_>, key: &Key) -> Result<(), StoreError> {
        let object = self.object;
        let rows: Vec<IndexRow> = runs::load_overlapping_runs(cx.store, self, Span::ALL)?;
        assert!(
            rows.is_sorted_by(|left, right| left.extent.last_id() < right.extent.first),
            "the index rows of {object:?} overlap or are out of order"
        );
        for row in &rows {
            let found_rows =
                runs::load_overlapping_runs(cx.store, self, row.extent.id_run().into())?;
            assert_eq!(found_rows, std::slice::from_ref(row), "lookup of a row of {object:?}");
        }
        self.assert_summaries(cx, &rows)?;
        index::assert_compaction_scheduled(cx, key, self, &rows)?;
        let (mut length, mut usage) = (0, vec![Usage::default(); self.usage.len()]);
        for IndexRow { extent, .. } in &rows {
            let (slices, key_hashes) = (&extent.placement.slices, &extent.placement.key_hashes);
            assert!(
                slices.is_sorted_by(|left, right| left.partition < right.partition)
                    && slices.iter().all(|slice| slice.count > 0)
                    && key_hashes
                        .as_ref()
                        .is_none_or(|it| it.hashes.len() == extent.entry_count() as usize),
                "{object:?} has the malformed {extent:?}"
            );
            assert!(
                extent.last_id() <= self.last_generated,
                "{extent:?} ends above last_generated"
            );
            length += u64::from(extent.entry_count());
            for slice in slices {
                let usage = &mut usage[usize::from(slice.partition)];
                usage.entries += u64::from(slice.count);
                usage.bytes += u64::from(slice.size_bytes);
            }
        }
        let first = rows.first().map_or(EntryId::MIN, |row| row.extent.first);
        let groups = cx.store.load_all::<ConsumerGroup>(object.table_prefix(ObjectTable::Group))?;
        assert_eq!(
            (self.first, self.length, self.extent_count, self.group_count, &self.usage),
            (first, length, rows.len() as u64, groups.len() as u64, &usage),
            "first ID, length, extent count, group count and partition usage of {object:?}"
        );
        groups.iter().try_for_each(|(_, group)| group.assert_invariants(cx))
    }
}
