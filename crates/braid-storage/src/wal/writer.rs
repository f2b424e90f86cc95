//! Group commit: one write and one sync for all pending records.
//!
//! Each frame is synced before the next is written. Recovery relies on this to distinguish damage
//! from a torn write.

use std::time::Instant;

use metrics::{Counter, Histogram, counter, histogram};

use super::PositionFile;
use super::record::Frame;
use crate::Result;
use crate::disk::File;
use crate::segment::{LogPosition, SegmentStore};

pub(crate) struct LogWriter {
    /// The end position of the last written frame, which is in `file`.
    end: LogPosition,
    file: Option<File>,
    sync_duration: Histogram,
    written_bytes: Counter,
}

impl LogWriter {
    pub(super) fn new(end: LogPosition) -> Self {
        Self {
            end,
            file: None,
            sync_duration: histogram!("braid_log_sync_duration_seconds"),
            written_bytes: counter!("braid_log_written_bytes_total"),
        }
    }

    pub(super) fn write_and_sync(
        &mut self,
        segments: &SegmentStore,
        position_file: &PositionFile,
        frame: &mut Frame,
        segment_bytes: u32,
    ) -> Result<()> {
        debug_assert!(frame.start >= self.end, "the frame overlaps written log positions");
        let LogPosition { segment, offset } = frame.start;
        let file = match &mut self.file {
            Some(file) if segment == self.end.segment => file,
            file => {
                let size = segment_bytes.max(frame.end_position().offset);
                let new_file = segments.create_segment(segment, size, self.end.offset)?;
                file.insert(new_file)
            }
        };
        let started_at = Instant::now();
        file.write(offset.into(), &mut frame.finish())?;
        file.sync()?;
        self.sync_duration.record(started_at.elapsed());
        position_file.write_position(frame.end_position())?;
        if segment != self.end.segment {
            position_file.sync()?;
        }
        self.written_bytes.increment(frame.length.into());
        self.end = frame.end_position();
        Ok(())
    }
}
