//! Verifies one log segment or pack, one read at a time.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;

use super::{READ_CHUNK_BYTES, ScrubTarget};
use crate::Result;
use crate::disk::File;
use crate::segment::{
    BatchLocation, LogPosition, SEGMENT_HEADER_BYTES, SegmentId, Span, open_segment,
    verify_segment_header,
};
use crate::wal::{decode_frame, decode_frame_length, is_intact_record};

/// A record or batch that an index references.
#[derive(Clone, Copy)]
enum IndexedItem {
    Record(Span),
    Batch(BatchLocation),
}

impl IndexedItem {
    fn span(self) -> Span {
        match self {
            Self::Record(span) | Self::Batch(BatchLocation { span, .. }) => span,
        }
    }

    fn end_offset(self) -> u32 {
        self.span().offset + self.span().length
    }
}

/// Holds no segment pin between reads, so it never delays the deletion of a segment.
pub(super) struct SegmentScan {
    id: SegmentId,
    /// The items outside `frame_range`, sorted by offset.
    items: VecDeque<IndexedItem>,
    /// The offsets of the frames that recovery would replay.
    frame_range: Range<u32>,
}

impl SegmentScan {
    pub fn new(
        target: &ScrubTarget<'_>,
        id: SegmentId,
        batches: impl Iterator<Item = BatchLocation>,
    ) -> Result<Self> {
        let database = target.checkpoints.lock_database()?;
        // Pinning under the database lock covers every log segment from `recovery_point` on.
        let (recovery_point, _pin) = (database.metadata.meta.recovery_point, target.segments.pin());
        drop(database);
        let journal = target.wal.journal.lock();
        let synced = journal.synced;
        let records = journal.logs.values().flat_map(|log| log.index.iter_spans_in(id));
        let mut items: Vec<_> = records.map(IndexedItem::Record).collect();
        drop(journal);
        items.extend(batches.map(IndexedItem::Batch));
        items.retain(|item| item.span().is_before(recovery_point));
        items.sort_by_key(|item| item.span().offset);

        let start =
            if id == recovery_point.segment { recovery_point.offset } else { SEGMENT_HEADER_BYTES };
        let end = if id == synced.segment {
            synced.offset
        } else if (recovery_point.segment..synced.segment).contains(&id) {
            open_segment(target.dir, SegmentId(id.0 + 1))?.1
        } else {
            start
        };
        Ok(Self { id, items: items.into(), frame_range: start..end })
    }

    /// Also true for an unreferenced file, whose contents are undefined after a crash.
    pub fn is_finished(&self) -> bool {
        self.items.is_empty() && self.frame_range.is_empty()
    }

    /// Performs one read, and returns the number of bytes read.
    pub fn verify_next_chunk(&mut self, target: &ScrubTarget<'_>) -> Result<u64> {
        let pin = target.segments.pin();
        if !pin.contains(self.id) {
            (self.items, self.frame_range) = Default::default();
            return Ok(0);
        }
        let file = target.dir.open_uncached(&self.id.to_file_name())?;
        verify_segment_header(&file, self.id)?;
        let bytes = match self.items.front() {
            Some(&first) => self.verify_items(&file, first, target.wal.salt)?,
            None => self.verify_frames(&file, target.wal.salt)?,
        };
        Ok(bytes.len() as u64)
    }

    fn verify_items(&mut self, file: &File, first: IndexedItem, salt: u64) -> Result<Bytes> {
        let start = first.span().offset;
        let limit = first.end_offset().max(start.saturating_add(READ_CHUNK_BYTES));
        let item_count = self.items.iter().take_while(|item| item.end_offset() <= limit).count();
        let end =
            self.items.range(..item_count).map(|item| item.end_offset()).max().unwrap_or(start);
        let bytes = file.read(start.into(), (end - start) as usize)?;
        for item in self.items.drain(..item_count) {
            let offset = item.span().offset;
            let item_bytes =
                bytes.slice((offset - start) as usize..(item.end_offset() - start) as usize);
            let position = LogPosition { segment: self.id, offset };
            match item {
                IndexedItem::Batch(location) => drop(location.decode_batch(file, item_bytes)?),
                IndexedItem::Record(_) if is_intact_record(&item_bytes, position, salt) => {}
                IndexedItem::Record(_) => {
                    return Err(file.make_damage_error(offset, "record checksum mismatch"));
                }
            }
        }
        Ok(bytes)
    }

    /// Verifies the frames that fit in one read, or the first frame if it is larger.
    fn verify_frames(&mut self, file: &File, salt: u64) -> Result<Bytes> {
        let Range { start, end } = self.frame_range;
        let get_position = |offset| LogPosition { segment: self.id, offset };
        let read_prefix = |length: u32| file.read(start.into(), length.min(end - start) as usize);
        let mut bytes = read_prefix(READ_CHUNK_BYTES)?;
        if let Some(length) = decode_frame_length(&bytes, get_position(start), salt)
            && length > READ_CHUNK_BYTES
        {
            bytes = read_prefix(length)?;
        }
        let mut offset = start;
        while ((offset - start) as usize) < bytes.len() {
            let remaining = bytes.slice((offset - start) as usize..);
            match decode_frame(&remaining, get_position(offset), salt) {
                Ok(frame) => offset = frame.end_offset,
                // The frame may just extend past this read. The next read starts at this frame.
                Err(_) if offset > start => break,
                Err(invalid_offset) => {
                    return Err(file.make_damage_error(invalid_offset, "record checksum mismatch"));
                }
            }
        }
        self.frame_range.start = offset;
        Ok(bytes)
    }
}
