//! Replays the log from the last recovery point, and distinguishes a torn tail from damage.
//!
//! An invalid frame is a torn tail only if there is no evidence that it was synced: no later frame,
//! no later segment whose header covers it, and no later position in the database or the position
//! file.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::index::GroupLog;
use super::record::{DecodedFrame, FRAME_ALIGNMENT, decode_frame, decode_frame_length};
use crate::Result;
use crate::disk::DataDir;
use crate::group_id::GroupSerial;
use crate::segment::{
    LogPosition, SEGMENT_HEADER_BYTES, SegmentId, open_segment, verify_segment_header,
};

pub(crate) struct Recovery<'a> {
    pub dir: DataDir<'a>,
    pub salt: u64,
    pub logs: &'a mut BTreeMap<GroupSerial, GroupLog>,
    /// The position up to which the log is known to be synced.
    pub synced: LogPosition,
}

impl Recovery<'_> {
    /// Replays from `recovery_point` through `last_segment`, and returns the log's end position,
    /// and the end of the last frame that has records, or `recovery_point` if none follows it.
    pub fn replay_log(
        mut self,
        recovery_point: LogPosition,
        last_segment: SegmentId,
    ) -> Result<(LogPosition, LogPosition)> {
        let last_segment = last_segment.max(self.synced.segment);
        let (mut end, mut records_end) = (recovery_point, recovery_point);
        for segment in (recovery_point.segment.0.max(1)..=last_segment.0).map(SegmentId) {
            let offset = if segment == recovery_point.segment {
                recovery_point.offset
            } else {
                SEGMENT_HEADER_BYTES
            };
            let sealed_end = (segment < last_segment)
                .then(|| open_segment(self.dir, SegmentId(segment.0 + 1)))
                .transpose()?
                .map(|(_, previous_end)| previous_end);
            end =
                self.replay_segment(LogPosition { segment, offset }, sealed_end, &mut records_end)?;
        }
        Ok((end, records_end))
    }

    fn replay_segment(
        &mut self,
        start: LogPosition,
        sealed_end: Option<u32>,
        records_end: &mut LogPosition,
    ) -> Result<LogPosition> {
        // A sync can have failed only in the last segment. The page cache then holds frames that
        // are not on disk, and that no later sync writes back.
        let name = start.segment.to_file_name();
        let file = if sealed_end.is_none() {
            self.dir.open_uncached(&name)?
        } else {
            self.dir.open_file(&name)?
        };
        verify_segment_header(&file, start.segment)?;
        let size = file.get_size()?.min(sealed_end.unwrap_or(u32::MAX).into());
        let length = size.saturating_sub(start.offset.into()) as usize;
        let bytes = if length > 0 { file.read(start.offset.into(), length)? } else { Bytes::new() };
        let get_remaining = |position: LogPosition| {
            bytes.slice(length.min((position.offset - start.offset) as usize)..)
        };
        let mut position = start;
        let invalid_offset = loop {
            match self.replay_frame(&get_remaining(position), position, records_end) {
                Ok(end_offset) => position.offset = end_offset,
                Err(invalid_offset) => break invalid_offset,
            }
        };
        let was_synced = match sealed_end {
            Some(end) => position.offset < end,
            None => {
                position < self.synced || self.has_later_frame(&get_remaining(position), position)
            }
        };
        if was_synced {
            return Err(
                file.make_damage_error(invalid_offset, "checksum mismatch in a synced record")
            );
        }
        if sealed_end.is_none() {
            // After a process crash, the frames that were just read may not be durable yet.
            file.sync()?;
        }
        Ok(position)
    }

    /// Applies a frame atomically. Returns its end offset, or the offset of its first invalid part.
    fn replay_frame(
        &mut self,
        bytes: &Bytes,
        start: LogPosition,
        records_end: &mut LogPosition,
    ) -> Result<u32, u32> {
        let DecodedFrame { records, end_offset } = decode_frame(bytes, start, self.salt)?;
        for (mut record, span) in records {
            *records_end = LogPosition { offset: end_offset, ..start };
            // Copies the data, so that it does not keep the whole segment's buffer allocated.
            record.entry.data = Bytes::copy_from_slice(&record.entry.data);
            if let Some(log) = self.logs.get_mut(&record.group) {
                log.apply_record(record, span);
                log.clear_cache();
            }
        }
        Ok(end_offset)
    }

    fn has_later_frame(&self, bytes: &[u8], start: LogPosition) -> bool {
        let first_byte = start.segment.0.to_le_bytes()[0];
        (0..bytes.len()).step_by(FRAME_ALIGNMENT as usize).skip(1).any(|skipped_bytes| {
            let position = LogPosition { offset: start.offset + skipped_bytes as u32, ..start };
            bytes[skipped_bytes] == first_byte
                && decode_frame_length(&bytes[skipped_bytes..], position, self.salt).is_some()
        })
    }
}
