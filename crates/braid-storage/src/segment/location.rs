//! Positions and byte ranges within segments.

use braid_protocol::Batch;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::SegmentId;
use crate::Result;
use crate::disk::File;

/// Reading a gap of up to this size is cheaper than a second system call.
const MAX_READ_GAP_BYTES: u32 = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct LogPosition {
    pub segment: SegmentId,
    pub offset: u32,
}

impl LogPosition {
    /// Preserves the ordering of positions.
    pub fn to_u64(self) -> u64 {
        u64::from(self.segment.0) << 32 | u64::from(self.offset)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Span {
    pub segment: SegmentId,
    pub offset: u32,
    pub length: u32,
}

impl Span {
    /// Always true for a pack, which is synced before anything references it.
    pub fn is_before(self, synced: LogPosition) -> bool {
        self.segment.is_pack()
            || LogPosition { segment: self.segment, offset: self.offset } < synced
    }

    pub fn can_coalesce_with(&self, next: &Self) -> bool {
        let gap_bytes = next.offset.checked_sub(self.offset + self.length);
        self.segment == next.segment && gap_bytes.is_some_and(|bytes| bytes <= MAX_READ_GAP_BYTES)
    }
}

/// A batch's location. `crc` distinguishes it from a batch that was stored there earlier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct BatchLocation {
    pub span: Span,
    pub crc: u32,
}

impl BatchLocation {
    pub fn new(batch: &Batch, segment: SegmentId, offset: u32) -> Self {
        let span = Span { segment, offset, length: batch.as_bytes().len() as u32 };
        Self { span, crc: get_batch_checksum(batch) }
    }

    /// Verifies `bytes`, which were read from this location in `file`.
    pub fn decode_batch(self, file: &File, bytes: Bytes) -> Result<Batch> {
        (Batch::try_from(bytes).ok().filter(|batch| get_batch_checksum(batch) == self.crc))
            .ok_or_else(|| file.make_damage_error(self.span.offset, "batch checksum mismatch"))
    }
}

/// Returns the checksum that is stored in the last 4 bytes of `batch`.
pub(crate) fn get_batch_checksum(batch: &Batch) -> u32 {
    batch.as_bytes().last_chunk().map_or(0, |&last| u32::from_le_bytes(last))
}
