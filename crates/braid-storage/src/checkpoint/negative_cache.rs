//! A negative cache of the key ranges in which a checkpoint has no rows.
//!
//! Most lookups of missing rows hit the same few ranges: a setting that was never changed, a lock
//! that is not held, or the end of an append-only table.

use std::ops::ControlFlow::{self, Break};

use braid_state_machine::{Direction, Visitor};
use parking_lot::Mutex;

use super::ranges::{Key, KeyRange, KeyRangeSet};
use crate::Result;

/// Bounds the cache's memory, and the time that random lookups can spend on filling it.
const MAX_PROBES: u32 = 128;

#[derive(Default)]
pub(super) struct NegativeCache(Mutex<NegativeCacheState>);

#[derive(Default)]
struct NegativeCacheState {
    empty_ranges: KeyRangeSet,
    probe_count: u32,
}

impl NegativeCache {
    pub fn contains_key(&self, key: &[u8]) -> bool {
        self.0.lock().empty_ranges.find_containing(key).is_some()
    }

    pub fn contains_range(&self, keys: KeyRange<'_>) -> bool {
        let covers_end = |end: &[u8]| keys.end.is_some_and(|range_end| range_end <= end);
        self.0
            .lock()
            .empty_ranges
            .find_containing(keys.start)
            .is_some_and(|gap| gap.end.is_none_or(covers_end))
    }

    /// If `key` has no row, caches the maximal empty range that contains it.
    pub fn probe_empty_range(
        &self,
        key: &[u8],
        scan: impl Fn(KeyRange<'_>, Direction, &mut Visitor<'_>) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let mut state = self.0.lock();
        if state.probe_count == MAX_PROBES || state.empty_ranges.find_containing(key).is_some() {
            return Ok(());
        }
        state.probe_count += 1;
        let find_nearest_key = |keys: KeyRange<'_>, direction: Direction| {
            let mut nearest: Option<Key> = None;
            let mut visit = |row_key: &[u8], _: &[u8]| {
                nearest = Some(Key::from(row_key));
                Break(())
            };
            scan(keys, direction, &mut visit).map(|_| nearest)
        };
        let next = find_nearest_key(KeyRange { start: key, end: None }, Direction::Forward)?;
        if next.as_deref() != Some(key) {
            let previous =
                find_nearest_key(KeyRange { start: &[], end: Some(key) }, Direction::Backward)?;
            let start = previous.map_or_else(Vec::new, |previous| [&previous[..], &[0]].concat());
            state.empty_ranges.insert(&start, next);
        }
        Ok(())
    }
}
