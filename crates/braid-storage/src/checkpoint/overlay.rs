//! Holds modified rows in layers on top of the checkpoint.
//!
//! A layer records a deletion as a range tombstone over the lower layers, from the deleted key up
//! to the next existing key. Adjacent deletions therefore merge, and a scan skips any number of
//! them in one step. This is sound because the contents of the lower layers never change.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;

use braid_state_machine::{Direction, Visitor};
use bytes::Bytes;

use super::ranges::{Key, KeyRange, KeyRangeSet};
use super::tables::CheckpointTables;
use crate::Result;

/// The memory overhead of each row or tombstone, in addition to its key and value.
const ROW_OVERHEAD_BYTES: u64 = 96;

#[derive(Clone, Default)]
pub(crate) struct Layer {
    rows: BTreeMap<Key, LayerRow>,
    /// Deleted key ranges. They apply only to lower layers, not to `rows`.
    tombstones: KeyRangeSet,
    pub size_bytes: u64,
}

#[derive(Clone)]
struct LayerRow {
    value: Bytes,
    /// No lower layer has a visible row with this key, so deleting it needs no tombstone.
    is_new: bool,
}

impl Layer {
    pub fn put(&mut self, key: &[u8], value: Bytes) {
        self.insert(key, LayerRow { value, is_new: false });
    }

    /// `key` must have no row in this layer, and no visible row below it.
    pub fn put_new(&mut self, key: &[u8], value: Bytes) {
        self.insert(key, LayerRow { value, is_new: true });
    }

    fn insert(&mut self, key: &[u8], row: LayerRow) {
        self.size_bytes += row.value.len() as u64;
        match self.rows.entry(Key::from(key)) {
            Entry::Occupied(mut entry) => {
                self.size_bytes -= entry.get().value.len() as u64;
                entry.get_mut().value = row.value;
            }
            Entry::Vacant(entry) => {
                self.size_bytes += key.len() as u64 + ROW_OVERHEAD_BYTES;
                entry.insert(row);
            }
        }
    }

    pub fn delete(&mut self, key: &[u8], lower_layers: LayerStack<'_>) -> Result<()> {
        if let Some(old_row) = self.rows.remove(key) {
            self.size_bytes -= (key.len() + old_row.value.len()) as u64 + ROW_OVERHEAD_BYTES;
            if old_row.is_new {
                return Ok(());
            }
        }
        if self.tombstones.find_containing(key).is_some() || lower_layers.is_known_absent(key) {
            return Ok(());
        }
        let (mut has_row, mut next) = (false, None);
        let _ = lower_layers.scan(
            KeyRange { start: key, end: None },
            Direction::Forward,
            &mut |row_key, _| {
                if row_key == key {
                    has_row = true;
                    return Continue(());
                }
                next = has_row.then(|| Key::from(row_key));
                Break(())
            },
        )?;
        if !has_row {
            return Ok(());
        }
        // Counted even if the tombstone merges, because the checkpoint must still delete the row.
        self.size_bytes += key.len() as u64 + ROW_OVERHEAD_BYTES;
        self.tombstones.insert(key, next);
        Ok(())
    }

    pub fn iter_tombstones(&self) -> impl Iterator<Item = KeyRange<'_>> {
        self.tombstones.iter_overlapping(KeyRange::ALL)
    }

    pub fn iter_rows(&self) -> impl Iterator<Item = (&[u8], &Bytes)> {
        self.rows.iter().map(|(key, row)| (&key[..], &row.value))
    }

    /// Returns `Some(None)` if this layer deletes `key`, and `None` if it defers to lower layers.
    pub fn get(&self, key: &[u8]) -> Option<Option<&[u8]>> {
        match self.rows.get(key) {
            Some(row) => Some(Some(&row.value)),
            None => self.tombstones.find_containing(key).map(|_| None),
        }
    }

    pub fn scan(
        &self,
        lower_layers: LayerStack<'_>,
        keys: KeyRange<'_>,
        direction: Direction,
        visit: &mut Visitor<'_>,
    ) -> Result<ControlFlow<()>> {
        if keys.is_empty() {
            return Ok(Continue(()));
        }
        let mut layer_rows =
            iter_in_direction(self.rows.range::<[u8], _>(keys.to_bounds()), direction).peekable();
        let mut merge = |key: &[u8], value: &[u8]| {
            let is_at_or_before = |layer_key: &[u8]| match direction {
                Direction::Forward => layer_key <= key,
                Direction::Backward => layer_key >= key,
            };
            while let Some((layer_key, layer_row)) =
                layer_rows.next_if(|(next_key, _)| is_at_or_before(next_key))
            {
                visit(layer_key, &layer_row.value)?;
                if **layer_key == *key {
                    return Continue(());
                }
            }
            visit(key, value)
        };
        for visible_range in self.iter_visible_ranges(keys, direction) {
            if lower_layers.scan(visible_range, direction, &mut merge)?.is_break() {
                return Ok(Break(()));
            }
        }
        Ok(layer_rows.try_for_each(|(key, row)| visit(key, &row.value)))
    }

    /// Returns the subranges of `keys` that no tombstone covers.
    fn iter_visible_ranges<'a>(
        &'a self,
        keys: KeyRange<'a>,
        direction: Direction,
    ) -> impl Iterator<Item = KeyRange<'a>> {
        let mut tombstones = iter_in_direction(self.tombstones.iter_overlapping(keys), direction);
        let mut remaining_range = Some(keys);
        std::iter::from_fn(move || {
            let keys = remaining_range.take()?;
            let Some(range) = tombstones.next() else { return Some(Some(keys)) };
            let before = Some(KeyRange { end: Some(range.start), ..keys });
            let after = range.end.map(|start| KeyRange { start, ..keys });
            let visible_range;
            (visible_range, remaining_range) = match direction {
                Direction::Forward => (before, after),
                Direction::Backward => (after, before),
            };
            Some(visible_range)
        })
        .flatten()
        .filter(|visible_range| !visible_range.is_empty())
    }
}

pub(super) fn iter_in_direction<I: DoubleEndedIterator>(
    mut items: I,
    direction: Direction,
) -> impl Iterator<Item = I::Item> {
    std::iter::from_fn(move || match direction {
        Direction::Forward => items.next(),
        Direction::Backward => items.next_back(),
    })
}

/// The frozen layers, oldest first, on top of a checkpoint.
#[derive(Clone, Copy)]
pub(crate) struct LayerStack<'a> {
    pub frozen: &'a [Arc<super::FrozenChanges>],
    pub tables: &'a CheckpointTables,
}

impl LayerStack<'_> {
    pub fn get(self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let layer_value = self.frozen.iter().rev().find_map(|frozen| frozen.rows.get(key));
        layer_value.map_or_else(|| self.tables.get_row(key), |value| Ok(value.map(<[u8]>::to_vec)))
    }

    /// Consults only the negative cache, so it may return false for a key that is absent.
    fn is_known_absent(self, key: &[u8]) -> bool {
        self.frozen.is_empty() && self.tables.negative_cache.contains_key(key)
    }

    fn scan(
        self,
        keys: KeyRange<'_>,
        direction: Direction,
        visit: &mut Visitor<'_>,
    ) -> Result<ControlFlow<()>> {
        match self.frozen.split_last() {
            Some((top_layer, frozen)) => {
                top_layer.rows.scan(Self { frozen, ..self }, keys, direction, visit)
            }
            None => self.tables.scan_rows(keys, direction, visit),
        }
    }
}
