//! Stores the log's synced position in a separate file, so that recovery detects a lost log tail.
//!
//! The position is written after each log sync and before its acknowledgements, so it is never
//! ahead of the log. The file is synced for each new segment and about once per second, so it lags
//! only after a power loss, and never by a whole segment.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::Result;
use crate::directory::LOG_POSITION_FILE;
use crate::disk::{DataDir, File, metadata_file};
use crate::segment::{LogPosition, SegmentId};

/// Has a fixed size, because a write that extends a file is not atomic.
type EncodedPosition = [[u8; 4]; 2];

fn encode_position(position: LogPosition) -> EncodedPosition {
    [position.segment.0, position.offset].map(u32::to_le_bytes)
}

pub(crate) struct PositionFile {
    file: File,
    is_dirty: AtomicBool,
}

impl PositionFile {
    pub fn create(dir: DataDir<'_>) -> Result<()> {
        metadata_file::save_file(dir, LOG_POSITION_FILE, &encode_position(LogPosition::default()))
    }

    /// Returns the file and the position stored on disk.
    pub fn open(dir: DataDir<'_>) -> Result<(Self, LogPosition)> {
        let position_file =
            Self { file: dir.open_file(LOG_POSITION_FILE)?, is_dirty: AtomicBool::new(false) };
        Ok((position_file, Self::read_position(dir)?))
    }

    pub fn read_position(dir: DataDir<'_>) -> Result<LogPosition> {
        let fields: EncodedPosition = metadata_file::load_file(dir, LOG_POSITION_FILE)?;
        let [segment, offset] = fields.map(u32::from_le_bytes);
        Ok(LogPosition { segment: SegmentId(segment), offset })
    }

    /// Atomic, because the write stays within one sector.
    pub fn write_position(&self, position: LogPosition) -> Result<()> {
        self.file.write_header(&metadata_file::encode_value(&encode_position(position)))?;
        self.is_dirty.store(true, SeqCst);
        Ok(())
    }

    pub fn sync(&self) -> Result<()> {
        self.is_dirty.store(false, SeqCst);
        self.file.sync()
    }

    pub fn sync_if_dirty(&self) -> Result<()> {
        if self.is_dirty.load(SeqCst) { self.sync() } else { Ok(()) }
    }
}
