//! Holds every Raft group's offset index and the queue of unwritten frames, under one lock.
//!
//! A record's position is assigned when it is queued, so the indexes always cover the log up to
//! `tail`.

use std::collections::{BTreeMap, VecDeque};

use super::index::GroupLog;
use super::record::{FRAME_ALIGNMENT, FRAME_HEADER_BYTES, Frame, LogRecord, RecordKind};
use crate::Result;
use crate::group_id::GroupSerial;
use crate::segment::{LogPosition, SEGMENT_HEADER_BYTES, SegmentId};

pub(crate) type SyncCallback = Box<dyn FnOnce(Result<()>) + Send>;

pub(super) struct PendingFrame {
    pub frame: Frame,
    pub segment_bytes: u32,
    pub callbacks: Vec<SyncCallback>,
}

pub(crate) struct Journal {
    pub logs: BTreeMap<GroupSerial, GroupLog>,
    pub(super) pending_frames: VecDeque<PendingFrame>,
    /// Whether the last pending frame accepts more records.
    has_open_frame: bool,
    /// The end position of the last closed frame.
    tail: LogPosition,
    /// The size of the segment that contains `tail`. Zero forces a new segment.
    pub segment_bytes: u32,
    pub next_segment_bytes: u32,
    /// The cumulative bytes and frames queued and synced since the storage was opened.
    pub queued_bytes: u64,
    pub synced_bytes: u64,
    pub queued_frame_count: u64,
    pub synced_frame_count: u64,
    pub synced: LogPosition,
    /// No synced record ends after this position. Unlike `synced`, empty frames don't advance it.
    pub synced_records_end: LogPosition,
    /// Whether the last synced frame is empty, which proves to recovery that all records are
    /// synced.
    pub is_sealed: bool,
    pub(super) salt: u64,
}

impl Journal {
    /// Writes resume in a new segment after `end`, so no position is ever written twice.
    pub fn new(
        logs: BTreeMap<GroupSerial, GroupLog>,
        end: LogPosition,
        records_end: LogPosition,
        salt: u64,
    ) -> Self {
        Self {
            logs,
            pending_frames: VecDeque::new(),
            has_open_frame: false,
            tail: end,
            segment_bytes: 0,
            next_segment_bytes: 0,
            queued_bytes: 0,
            synced_bytes: 0,
            queued_frame_count: 0,
            synced_frame_count: 0,
            synced: end,
            synced_records_end: records_end,
            is_sealed: false,
            salt,
        }
    }

    /// Closes the open frame, and returns the start position of the next frame.
    pub fn close_frame(&mut self) -> LogPosition {
        if let Some(last) = self.pending_frames.back().filter(|_| self.has_open_frame) {
            self.tail = last.frame.end_position();
        }
        self.has_open_frame = false;
        self.tail
    }

    /// Returns the open frame. Starts a new segment if `record_bytes` do not fit in the current
    /// one.
    pub(super) fn get_or_open_frame(&mut self, record_bytes: usize) -> &mut PendingFrame {
        let needed_bytes = record_bytes as u64 + u64::from(FRAME_HEADER_BYTES + FRAME_ALIGNMENT);
        let open_frame = self.pending_frames.back().filter(|_| self.has_open_frame);
        let end = open_frame.map_or(self.tail, |last| last.frame.end_position());
        if u64::from(end.offset) + needed_bytes > u64::from(self.segment_bytes) {
            self.close_frame();
            let segment = SegmentId(self.tail.segment.0 + 1);
            self.tail = LogPosition { segment, offset: SEGMENT_HEADER_BYTES };
            self.segment_bytes = self.next_segment_bytes;
        }
        if !std::mem::replace(&mut self.has_open_frame, true) {
            let (frame, segment_bytes) = (Frame::new(self.tail, self.salt), self.segment_bytes);
            self.pending_frames.push_back(PendingFrame {
                frame,
                segment_bytes,
                callbacks: Vec::new(),
            });
            self.queued_frame_count += 1;
        }
        let last_index = self.pending_frames.len() - 1;
        &mut self.pending_frames[last_index]
    }

    /// Queues a new frame, even if it stays empty. Once it is on disk, recovery cannot mistake
    /// damage in the preceding frame for a torn write.
    pub fn seal(&mut self) {
        self.close_frame();
        self.get_or_open_frame(0);
    }

    pub fn push_record(&mut self, record: LogRecord) {
        let span = self
            .get_or_open_frame(LogRecord::compute_size(&record.entry))
            .frame
            .push_record(&record);
        self.queued_bytes += u64::from(span.length);
        if let Some(log) = self.logs.get_mut(&record.group) {
            log.apply_record(record, span);
        }
    }

    pub fn push_committed(&mut self, group: GroupSerial) {
        let Some(log) = self.logs.get_mut(&group) else { return };
        if std::mem::take(&mut log.is_committed_dirty)
            && let Some(committed) = log.index.committed.take()
        {
            self.push_record(LogRecord::new_control(RecordKind::Committed, group, 0, committed));
        }
    }

    pub fn add_sync_callback(&mut self, callback: SyncCallback) {
        match self.pending_frames.back_mut() {
            Some(last) => last.callbacks.push(callback),
            None => self.get_or_open_frame(0).callbacks.push(callback),
        }
    }

    pub(super) fn pop_frame(&mut self) -> Option<PendingFrame> {
        if self.pending_frames.len() == 1 {
            self.close_frame();
        }
        self.pending_frames.pop_front()
    }

    /// Evicts from the largest cache until the total is at most `max_bytes`. Unsynced entries are
    /// never evicted, so a leader with a hung disk can still apply and replicate them.
    pub fn trim_caches(&mut self, max_bytes: u64) {
        while self.logs.values().map(|log| log.cached_bytes).sum::<u64>() > max_bytes {
            let evictable = self.logs.values_mut().filter(|log| log.can_evict(self.synced));
            let Some(log) = evictable.max_by_key(|log| log.cached_bytes) else { return };
            log.evict_oldest();
        }
    }

    /// Clears the cache of each group that has appended nothing since the last call.
    pub fn clear_idle_caches(&mut self) {
        self.logs.values_mut().for_each(GroupLog::clear_cache_if_idle);
    }
}
