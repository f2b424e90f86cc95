//! An index row: one extent, with its position among the stream's trim blocks.
//!
//! Redis stores entries in blocks, and `~` trims whole blocks. Here these *trim blocks* are not
//! stored: they are derived from each row's block size and the block offset of its first entry.

use braid_protocol::command::IdRun;
use braid_protocol::{EntryId, EntryPlacement, Extent, Extra};
use serde::{Deserialize, Serialize};

use crate::rows::runs::{Run, compute_id_offset};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::keyspace) struct IndexRow {
    pub extent: Extent,
    pub(super) start: BlockOffset,
    pub(super) block_size: u64,
    /// The end of the last entry's trim block, if the later entries of that block were deleted.
    pub(super) deleted_end: Option<BlockEnd>,
    pub(super) origin: Extra<RowOrigin>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct RowOrigin {
    /// The elapsed time at which the entries were added.
    pub added_ms: u64,
    /// The entries' batch also holds entries of other streams.
    pub is_shared: Extra<bool>,
}

/// A position within a trim block. Deleted entries keep their offsets while the block exists.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(in crate::keyspace::stream) struct BlockOffset {
    pub(super) block: u64,
    pub(super) offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct BlockEnd {
    pub last: EntryId,
    pub next_offset: BlockOffset,
}

impl Run for IndexRow {
    fn id_run(&self) -> IdRun {
        self.extent.id_run()
    }

    fn restrict_to_ids(&self, ids: IdRun) -> Self {
        let skipped_count = compute_id_offset(self.extent.first, ids.first);
        Self {
            extent: self.extent.slice(skipped_count as u32..(skipped_count + ids.count) as u32),
            start: self.get_block_offset(skipped_count),
            block_size: self.block_size,
            deleted_end: self.deleted_end.filter(|_| ids.last_id() == self.extent.last_id()),
            origin: self.origin,
        }
    }
}

impl IndexRow {
    /// Returns the append time. If the row has none, uses the timestamp in its last ID.
    pub fn added_ms(&self) -> i64 {
        let added_ms = self.origin.added_ms;
        let ms = if added_ms == 0 { self.extent.last_id().ms } else { added_ms };
        ms.try_into().unwrap_or(i64::MAX)
    }

    pub fn is_shared(&self) -> bool {
        *self.origin.is_shared
    }

    /// Makes the row reference `placement`, a copy of its entries in batches of its own stream.
    pub fn relocate(&mut self, placement: EntryPlacement) {
        (self.extent.placement, *self.origin.is_shared) = (placement, false);
    }

    fn get_block_offset(&self, position: u64) -> BlockOffset {
        let offset = self.start.offset + position;
        BlockOffset {
            block: self.start.block + offset / self.block_size,
            offset: offset % self.block_size,
        }
    }

    /// Returns the IDs from `position` to the end of its trim block or of the row, and that end.
    pub(super) fn get_block_segment(&self, position: u64) -> (IdRun, BlockEnd) {
        let (block_offset, remaining_count) =
            (self.get_block_offset(position), self.id_run().count - position);
        let count = remaining_count.min(self.block_size - block_offset.offset);
        let ids = IdRun { first: self.extent.first.saturating_add(position), count };
        let segment_end = BlockEnd {
            last: ids.last_id(),
            next_offset: BlockOffset { offset: block_offset.offset + count, ..block_offset },
        };
        (ids, self.deleted_end.filter(|_| count == remaining_count).unwrap_or(segment_end))
    }

    pub(super) fn get_block_end(&self) -> BlockEnd {
        self.get_block_segment(self.id_run().count - 1).1
    }
}
