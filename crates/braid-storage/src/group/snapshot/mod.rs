//! Reads a checkpoint as a sequence of chunks for another replica: its live batches, then its rows.
//!
//! Batches are immutable, and new ones always have higher log indexes. A batch that a receiver has
//! staged from one snapshot therefore need not be resent for any later snapshot.

mod receiver;

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;

use braid_protocol::Batch;
use braid_state_machine::Direction;
use bytes::Bytes;
pub use receiver::SnapshotReceiver;
use serde::{Deserialize, Serialize};

use super::RaftGroup;
use crate::Result;
use crate::checkpoint::{BatchKey, CheckpointTables, KeyRange, LastApplied};
use crate::segment::SegmentPin;

/// The approximate encoding overhead of each row or batch in a chunk.
const ITEM_OVERHEAD_BYTES: usize = 16;

/// The progress of a snapshot transfer. The default is the start, with nothing staged.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotCursor {
    next: NextItem,
    /// The receiver has staged every live batch below this key.
    staged_below: BatchKey,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum NextItem {
    Batch(BatchKey),
    Row(Bytes),
    End,
}

impl Default for NextItem {
    fn default() -> Self {
        Self::Batch((0, 0))
    }
}

/// The items of a snapshot from the cursor `start` to the cursor `end`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SnapshotChunk {
    start: SnapshotCursor,
    end: SnapshotCursor,
    /// The key and checksum of each live batch that the receiver has already staged.
    reused_batches: Vec<(BatchKey, u32)>,
    batches: Vec<(BatchKey, Batch)>,
    rows: Vec<(Bytes, Bytes)>,
    size_bytes: usize,
}

impl SnapshotChunk {
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    /// Adds an item of `item_bytes` to the chunk's size, unless the total would exceed `max_bytes`.
    /// The first item is always accepted.
    fn try_reserve(&mut self, item_bytes: usize, max_bytes: usize) -> bool {
        let size_bytes = self.size_bytes + item_bytes + ITEM_OVERHEAD_BYTES;
        let is_accepted = self.size_bytes == 0 || size_bytes <= max_bytes;
        if is_accepted {
            self.size_bytes = size_bytes;
        }
        is_accepted
    }
}

/// Pins the checkpoint's pages and segments until the last clone is dropped.
#[derive(Clone)]
pub struct Snapshot {
    group: RaftGroup,
    applied: LastApplied,
    tables: Arc<CheckpointTables>,
    pin: SegmentPin,
    cursor: SnapshotCursor,
}

impl Snapshot {
    pub(crate) fn new(
        group: RaftGroup,
        applied: LastApplied,
        tables: Arc<CheckpointTables>,
        pin: SegmentPin,
    ) -> Self {
        Self { group, applied, tables, pin, cursor: SnapshotCursor::default() }
    }

    pub fn applied(&self) -> &LastApplied {
        &self.applied
    }

    /// Moves to the `cursor` that [`SnapshotReceiver::resume`] returned for this snapshot.
    pub fn seek(&mut self, cursor: SnapshotCursor) {
        self.cursor = cursor;
    }

    /// Blocking. Returns the next chunk, or `None` at the end. A chunk has up to about `max_bytes`,
    /// or a single larger row or batch.
    pub fn read_next_chunk(&mut self, max_bytes: usize) -> Result<Option<SnapshotChunk>> {
        self.group.check_usable()?;
        if self.cursor.next == NextItem::End {
            return Ok(None);
        }
        let mut chunk = SnapshotChunk {
            start: self.cursor.clone(),
            end: self.cursor.clone(),
            ..SnapshotChunk::default()
        };
        self.group.context.health.stop_if_fatal(self.read_batches(&mut chunk, max_bytes))?;
        self.group.context.health.stop_if_fatal(self.read_rows(&mut chunk, max_bytes))?;
        self.cursor = chunk.end.clone();
        Ok(Some(chunk))
    }

    fn read_batches(&self, chunk: &mut SnapshotChunk, max_bytes: usize) -> Result<()> {
        let SnapshotCursor { next: NextItem::Batch(start), staged_below } = chunk.end else {
            return Ok(());
        };
        let mut locations = Vec::new();
        chunk.end = SnapshotCursor {
            next: NextItem::Row(Bytes::new()),
            staged_below: (self.applied.index + 1, 0),
        };
        self.tables.scan_batches(start, |key, location| {
            let is_staged = key < staged_below;
            let item_bytes = if is_staged { 0 } else { location.span.length as usize };
            if !chunk.try_reserve(item_bytes, max_bytes) {
                chunk.end = SnapshotCursor {
                    next: NextItem::Batch(key),
                    staged_below: staged_below.max(key),
                };
                return Break(());
            }
            match is_staged {
                true => chunk.reused_batches.push((key, location.crc)),
                false => locations.push((key, location)),
            }
            Continue(())
        })?;
        for (key, location) in locations {
            chunk.batches.push((key, self.pin.read_batch(&self.group.context.segments, location)?));
        }
        Ok(())
    }

    fn read_rows(&self, chunk: &mut SnapshotChunk, max_bytes: usize) -> Result<()> {
        let NextItem::Row(start) = chunk.end.next.clone() else { return Ok(()) };
        chunk.end.next = NextItem::End;
        let keys = KeyRange { start: &start, end: None };
        let scan_result = self.tables.scan_rows(keys, Direction::Forward, &mut |key, value| {
            if !chunk.try_reserve(key.len() + value.len(), max_bytes) {
                chunk.end.next = NextItem::Row(Bytes::copy_from_slice(key));
                return Break(());
            }
            chunk.rows.push((Bytes::copy_from_slice(key), Bytes::copy_from_slice(value)));
            Continue(())
        });
        scan_result.map(drop)
    }
}
