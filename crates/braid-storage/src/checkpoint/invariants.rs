//! Asserts that each segment's live byte count is consistent with the batch indexes.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use super::Database;
use crate::Result;
use crate::segment::Span;

impl Database {
    /// Calls `assert_stored` with the span of every checkpointed batch.
    pub fn assert_usage_matches_index(&self, assert_stored: impl Fn(Span)) -> Result<()> {
        for row in self.metadata.groups.values() {
            let mut indexed_bytes = BTreeMap::new();
            self.open_tables(row.generation)?.scan_batches((0, 0), |(index, _), location| {
                let span = location.span;
                assert_stored(span);
                assert!(span.is_before(self.metadata.meta.synced), "{span:?} is not synced");
                let bounds = self.get_index_bounds(span.segment, row.generation);
                assert!(
                    bounds.is_some_and(|(first, last)| (first..=last).contains(&index)),
                    "batch at {span:?} has index {index}, outside the usage bounds {bounds:?}"
                );
                *indexed_bytes.entry(span.segment).or_default() += u64::from(span.length);
                ControlFlow::Continue(())
            })?;
            let usage = self.metadata.usage.iter().filter(|(key, _)| key.1 == row.generation);
            let live_bytes: BTreeMap<_, _> =
                usage.map(|(key, it)| (key.0, it.live_bytes)).collect();
            assert_eq!(live_bytes, indexed_bytes, "live bytes per segment of {}", row.id);
        }
        Ok(())
    }
}
