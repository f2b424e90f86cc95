//! Recovers a single segment without a database, so that fuzzing is fast.

use std::collections::BTreeMap;
use std::io::IoSlice;

use super::{Entry, GroupLog, LogRecord, Recovery};
use crate::Result;
use crate::disk::DataDir;
use crate::disk::sim::SimDisk;
use crate::group_id::GroupSerial;
use crate::segment::{LogPosition, SEGMENT_HEADER_BYTES, SegmentId, Span};

/// Writes `frames` after the header of segment 1 on a disk with ID 0, runs recovery, and returns
/// the entries of group 0. An entry that was recovered but cannot be read back is `None`.
pub fn replay_frames(frames: &[u8]) -> Result<Vec<Option<Entry>>> {
    let (disk, segment) = (SimDisk::new(0), SegmentId(1));
    let dir = DataDir(&disk);
    let file = dir.create_file(&segment.to_file_name())?;
    file.resize(u64::from(SEGMENT_HEADER_BYTES) + frames.len() as u64)?;
    segment.write_header(&file, 0, 0)?;
    file.write(SEGMENT_HEADER_BYTES.into(), &mut [IoSlice::new(frames)])?;

    let (mut logs, start) =
        (BTreeMap::from([(GroupSerial(0), GroupLog::default())]), LogPosition::default());
    Recovery { dir, salt: 0, logs: &mut logs, synced: start }.replay_log(start, segment)?;
    let read_entry = |Span { offset, length, .. }| {
        let bytes = file.read(offset.into(), length as usize).ok()?;
        Some(LogRecord::decode(&bytes, LogPosition { segment, offset }, 0)?.entry)
    };
    let index = &logs[&GroupSerial(0)].index;
    Ok(index.index_range().map(|log_index| read_entry(index.get_span(log_index)?)).collect())
}
