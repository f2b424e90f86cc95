//! Row keys, key ranges, and sets of disjoint key ranges.

use std::collections::BTreeMap;
use std::ops::Bound::{self, Excluded, Included, Unbounded};

use smallvec::SmallVec;

/// Most keys are stored inline in the B-tree's nodes, so a search dereferences no extra pointer.
pub(crate) type Key = SmallVec<u8, 48>;

/// The half-open key range `start..end`. An `end` of `None` is unbounded.
#[derive(Clone, Copy)]
pub(crate) struct KeyRange<'a> {
    pub start: &'a [u8],
    pub end: Option<&'a [u8]>,
}

impl<'a> KeyRange<'a> {
    pub const ALL: Self = Self { start: &[], end: None };

    pub fn to_bounds(self) -> (Bound<&'a [u8]>, Bound<&'a [u8]>) {
        (Included(self.start), self.end.map_or(Unbounded, Excluded))
    }

    pub fn is_empty(self) -> bool {
        self.end.is_some_and(|end| end <= self.start)
    }
}

/// Disjoint key ranges, as a map from start to end.
#[derive(Clone, Default)]
pub(super) struct KeyRangeSet(BTreeMap<Key, Option<Key>>);

impl KeyRangeSet {
    /// Inserts the range `start..end`, and merges it with adjacent ranges.
    pub fn insert(&mut self, start: &[u8], end: Option<Key>) {
        let end = end.and_then(|end| self.0.remove(&end).unwrap_or(Some(end)));
        match self.0.range_mut::<[u8], _>((Unbounded, Excluded(start))).next_back() {
            Some((_, previous_end)) if previous_end.as_deref() == Some(start) => {
                *previous_end = end
            }
            _ => drop(self.0.insert(Key::from(start), end)),
        }
    }

    pub fn find_containing(&self, key: &[u8]) -> Option<KeyRange<'_>> {
        let last = self.0.range::<[u8], _>((Unbounded, Included(key))).next_back();
        last.map(as_key_range).filter(|range| range.end.is_none_or(|end| key < end))
    }

    /// Returns the ranges that overlap `keys`, which must not be empty.
    pub fn iter_overlapping<'a>(
        &'a self,
        keys: KeyRange<'a>,
    ) -> impl DoubleEndedIterator<Item = KeyRange<'a>> {
        let start = self.find_containing(keys.start).map_or(keys.start, |range| range.start);
        self.0.range::<[u8], _>(KeyRange { start, ..keys }.to_bounds()).map(as_key_range)
    }
}

fn as_key_range<'a>((start, end): (&'a Key, &'a Option<Key>)) -> KeyRange<'a> {
    KeyRange { start, end: end.as_deref() }
}
