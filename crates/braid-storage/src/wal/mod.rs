//! The write-ahead log, which all of a node's Raft groups share.
//!
//! A record is queued in the [`Journal`], written and synced by the [`LogWriter`], and replayed
//! after a restart by [`Recovery`].

mod index;
mod journal;
mod position;
mod record;
mod recovery;
#[cfg(feature = "sim")]
pub mod replay;
mod writer;

use std::sync::Arc;

pub(crate) use index::{GroupLog, OffsetIndex};
use journal::PendingFrame;
pub(crate) use journal::{Journal, SyncCallback};
use parking_lot::{Condvar, Mutex};
pub(crate) use position::PositionFile;
pub use record::Entry;
use record::FRAME_HEADER_BYTES;
pub(crate) use record::{
    LogRecord, RecordKind, decode_frame, decode_frame_length, is_intact_record, locate_batches,
};
pub(crate) use recovery::Recovery;
use writer::LogWriter;

use crate::Result;
use crate::health::Health;
use crate::segment::{LogPosition, SegmentPin, SegmentStore, Span};

pub(crate) struct Wal {
    /// Seeds the log's checksums.
    pub salt: u64,
    /// The end of the log's records after recovery.
    pub recovered_end: LogPosition,
    pub journal: Mutex<Journal>,
    pub frames_queued: Condvar,
    on_queued: Option<Arc<dyn Fn() + Send + Sync>>,
    pub writer: Mutex<LogWriter>,
    pub position_file: PositionFile,
    segments: Arc<SegmentStore>,
    health: Arc<Health>,
}

impl Wal {
    /// `journal` must be newly recovered, with no queued frames.
    pub fn new(
        journal: Journal,
        position_file: PositionFile,
        on_queued: Option<Arc<dyn Fn() + Send + Sync>>,
        segments: Arc<SegmentStore>,
        health: Arc<Health>,
    ) -> Self {
        Self {
            salt: journal.salt,
            recovered_end: journal.synced_records_end,
            writer: Mutex::new(LogWriter::new(journal.synced)),
            journal: Mutex::new(journal),
            frames_queued: Condvar::new(),
            on_queued,
            position_file,
            segments,
            health,
        }
    }

    /// Blocking. Appends the entries at the synced `spans` to `entries`.
    pub fn read_entries(
        &self,
        pin: &SegmentPin,
        spans: &[Span],
        entries: &mut Vec<Entry>,
    ) -> Result<()> {
        let mut decode = |span: Span, bytes| {
            let position = LogPosition { segment: span.segment, offset: span.offset };
            LogRecord::decode(&bytes, position, self.salt).map(|record| entries.push(record.entry))
        };
        let result = spans.chunk_by(Span::can_coalesce_with).try_for_each(|adjacent_spans| {
            pin.read_adjacent_spans(&self.segments, adjacent_spans, &mut decode)
        });
        self.health.stop_if_fatal(result)
    }

    /// Writes the first pending frame, or fails its callbacks if the storage has failed. Returns
    /// false if no frame is pending.
    fn write_next_frame(&self, writer: &mut LogWriter) -> bool {
        let Some(pending_frame) = self.journal.lock().pop_frame() else { return false };
        let PendingFrame { mut frame, segment_bytes, callbacks } = pending_frame;
        let result = self.health.check_not_failed().and_then(|()| {
            self.health.stop_if_fatal(writer.write_and_sync(
                &self.segments,
                &self.position_file,
                &mut frame,
                segment_bytes,
            ))
        });
        if result.is_ok() {
            let mut journal = self.journal.lock();
            journal.synced = frame.end_position();
            if !frame.is_empty() {
                journal.synced_records_end = journal.synced;
            }
            journal.synced_bytes += u64::from(frame.length - FRAME_HEADER_BYTES);
            journal.synced_frame_count += 1;
            journal.is_sealed = frame.is_empty();
        }
        callbacks.into_iter().for_each(|callback| callback(result.clone()));
        true
    }

    /// Writes and syncs all frames queued before the call. Returns false if there were none.
    pub fn flush(&self) -> Result<bool> {
        let mut writer = self.writer.lock();
        let frame_count = self.journal.lock().pending_frames.len();
        for _ in 0..frame_count {
            self.write_next_frame(&mut writer);
        }
        // The writer thread relocks immediately, which could otherwise starve a checkpoint.
        parking_lot::MutexGuard::unlock_fair(writer);
        self.health.check_not_failed().map(|()| frame_count > 0)
    }

    pub fn notify_writer(&self) {
        self.frames_queued.notify_one();
        self.on_queued.iter().for_each(|notify| notify());
    }

    pub fn write_until_closed(&self) {
        loop {
            let mut journal = self.journal.lock();
            while journal.pending_frames.is_empty() {
                if self.health.is_closed() {
                    return;
                }
                self.frames_queued.wait(&mut journal);
            }
            drop(journal);
            // Errors are reported through `on_fatal` and each frame's callbacks.
            let _ = self.flush();
        }
    }

    /// Rejects new operations, and signals the writer thread to exit.
    pub fn begin_shutdown(&self) {
        let mut journal = self.journal.lock();
        if self.health.mark_closed() {
            let groups: Vec<_> = journal.logs.keys().copied().collect();
            groups.into_iter().for_each(|group| journal.push_committed(group));
            journal.seal();
        }
        self.frames_queued.notify_all();
    }

    /// Syncs the pending frames and the position file.
    pub fn finish_shutdown(&self) -> Result<()> {
        self.flush().and_then(|_| self.health.stop_if_fatal(self.position_file.sync_if_dirty()))
    }
}
