//! Hashes a group's rows and live batches, in ranges of bounded size.
//!
//! Invariant: replicas that have applied the same entries compute the same ranges and hashes,
//! regardless of their checkpoints and segment layout.

use std::collections::BTreeMap;
use std::ops::ControlFlow::{Break, Continue};

use braid_state_machine::Direction;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::State;
use crate::Result;
use crate::checkpoint::{BatchChanges, BatchKey, KeyRange, Layer, LayerStack, StateView};
use crate::disk::metadata_file::encode_value;

/// The maximum number of rows or batches in a range, and the approximate maximum size of its rows.
const MAX_RANGE_ITEMS: usize = 1024;
const MAX_RANGE_BYTES: usize = 256 << 10;

/// The start of a range. The default is the start of the first range.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DigestCursor {
    Row(Vec<u8>),
    Batch(BatchKey),
}

impl Default for DigestCursor {
    fn default() -> Self {
        Self::Row(Vec::new())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RangeDigest {
    pub hash: u64,
    /// `None` after the last range.
    pub next: Option<DigestCursor>,
}

/// A point-in-time view of a group's rows and batches.
struct StateVersion<'a> {
    rows: &'a Layer,
    batches: &'a BatchChanges,
    view: &'a StateView,
}

impl State {
    /// Blocking. Hashes the range at `start`, which reads a few database pages.
    pub fn compute_range_digest(&self, start: &DigestCursor) -> Result<RangeDigest> {
        self.group.check_usable()?;
        let pending = self.group.state.pending.lock();
        let (view, batches) = (pending.view.clone(), pending.batches.clone());
        drop(pending);
        let version = StateVersion { rows: &self.rows, batches: &batches, view: &view };
        self.group.context.health.stop_if_fatal(version.compute_range_digest(start))
    }

    /// Blocking. Returns the wrapping sum of the hashes of all ranges.
    pub fn compute_digest(&self) -> Result<u64> {
        self.prepare_digest()()
    }

    /// Captures the current state, and returns a closure that computes its digest. Only the closure
    /// blocks, and entries can be applied concurrently.
    pub fn prepare_digest(&self) -> impl FnOnce() -> Result<u64> + Send + use<> {
        let pending = self.group.state.pending.lock();
        let (view, batches) = (pending.view.clone(), pending.batches.clone());
        drop(pending);
        let (group, rows) = (self.group.clone(), self.rows.clone());
        move || {
            group.check_usable()?;
            let version = StateVersion { rows: &rows, batches: &batches, view: &view };
            let (mut sum, mut cursor) = (0u64, Some(DigestCursor::default()));
            while let Some(start) = cursor {
                let range =
                    group.context.health.stop_if_fatal(version.compute_range_digest(&start))?;
                (sum, cursor) = (sum.wrapping_add(range.hash), range.next);
            }
            Ok(sum)
        }
    }
}

impl StateVersion<'_> {
    fn compute_range_digest(&self, start: &DigestCursor) -> Result<RangeDigest> {
        match start {
            DigestCursor::Row(start) => self.hash_rows(start),
            DigestCursor::Batch(start) => self.hash_batches(*start),
        }
    }

    fn hash_rows(&self, start: &[u8]) -> Result<RangeDigest> {
        let (mut hash, mut next) = (0u64, DigestCursor::Batch((0, 0)));
        let (mut row_count, mut size_bytes) = (0, 0);
        let lower_layers = LayerStack { frozen: &self.view.frozen, tables: &self.view.tables };
        let keys = KeyRange { start, end: None };
        let _ = self.rows.scan(lower_layers, keys, Direction::Forward, &mut |key, value| {
            if row_count == MAX_RANGE_ITEMS || size_bytes >= MAX_RANGE_BYTES {
                next = DigestCursor::Row(key.to_vec());
                return Break(());
            }
            (row_count, size_bytes) = (row_count + 1, size_bytes + key.len() + value.len());
            hash = hash.wrapping_add(xxh3_64_with_seed(value, xxh3_64(key)));
            Continue(())
        })?;
        Ok(RangeDigest { hash, next: Some(next) })
    }

    fn hash_batches(&self, start: BatchKey) -> Result<RangeDigest> {
        let frozen = self.view.frozen.iter().rev().map(|frozen| &frozen.batches);
        let newest_first: Vec<&BatchChanges> = [self.batches].into_iter().chain(frozen).collect();
        let is_shadowed = |key: &BatchKey, layer_count: usize| {
            newest_first[..layer_count].iter().any(|layer| layer.contains_key(key))
        };
        // Each source yields up to `MAX_RANGE_ITEMS + 1` batches. The extra one starts the next
        // range.
        let mut live_batches = BTreeMap::new();
        self.view.tables.scan_batches(start, |key, location| {
            if !is_shadowed(&key, newest_first.len()) {
                live_batches.insert(key, location);
            }
            if live_batches.len() > MAX_RANGE_ITEMS { Break(()) } else { Continue(()) }
        })?;
        for (depth, layer) in newest_first.iter().enumerate() {
            let visible = layer.range(start..).filter(|(key, _)| !is_shadowed(key, depth));
            let retained = visible.filter_map(|(&key, &location)| Some((key, location?)));
            live_batches.extend(retained.take(MAX_RANGE_ITEMS + 1));
        }
        let hashes = live_batches.iter().take(MAX_RANGE_ITEMS).map(|(key, location)| {
            xxh3_64(&encode_value(&(key, location.span.length, location.crc)))
        });
        let next = live_batches.keys().nth(MAX_RANGE_ITEMS).map(|&key| DigestCursor::Batch(key));
        Ok(RangeDigest { hash: hashes.fold(0, u64::wrapping_add), next })
    }
}
