//! The in-memory state of one Raft group's log: each entry's location, and the newest entries.
//!
//! Writes and recovery both update it through [`GroupLog::apply_record`], so they cannot diverge.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::record::{Entry, LogRecord, RecordKind};
use crate::segment::{LogPosition, SegmentId, Span};

/// The memory overhead of a cached entry, in addition to the size of its record.
const ENTRY_OVERHEAD_BYTES: u64 = 128;

/// Maps log indexes to spans on disk. It is persisted with each recovery point.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct OffsetIndex {
    pub vote: Option<Bytes>,
    pub committed: Option<Bytes>,
    pub last_purged: Option<Bytes>,
    /// The log index of `spans[0]`.
    first_index: u64,
    /// Also sorted by disk position, because entries are only appended.
    spans: VecDeque<Span>,
    pub size_bytes: u64,
}

impl OffsetIndex {
    pub fn index_range(&self) -> Range<u64> {
        self.first_index..self.first_index + self.spans.len() as u64
    }

    pub fn get_span(&self, index: u64) -> Option<Span> {
        self.spans.get(usize::try_from(index.checked_sub(self.first_index)?).ok()?).copied()
    }

    pub fn spans(&self) -> impl Iterator<Item = Span> {
        self.spans.iter().copied()
    }

    pub fn iter_spans_in(&self, segment: SegmentId) -> impl Iterator<Item = Span> {
        let start = self.spans.partition_point(|span| span.segment < segment);
        self.spans.range(start..).copied().take_while(move |span| span.segment == segment)
    }

    /// Returns the index of the last entry in `segment` or an earlier segment.
    pub fn find_last_index_through(&self, segment: SegmentId) -> Option<u64> {
        let count = self.spans.partition_point(|span| span.segment <= segment);
        Some(self.first_index + count.checked_sub(1)? as u64)
    }

    pub fn find_last_index_in(&self, segment: SegmentId) -> Option<u64> {
        let is_in_segment =
            |&last: &u64| self.get_span(last).is_some_and(|it| it.segment == segment);
        self.find_last_index_through(segment).filter(is_in_segment)
    }

    /// Returns the index through which to purge if the log exceeds `max_bytes` or `max_entries`.
    /// It targets 7/8 of each limit, so that purges are infrequent.
    pub fn compute_purge_index(&self, max_bytes: u64, max_entries: usize) -> Option<u64> {
        if self.size_bytes <= max_bytes && self.spans.len() <= max_entries {
            return None;
        }
        // Scans backwards, because a repair can leave the log far above its limits.
        let mut retained_bytes = 0;
        let retained_spans = self.spans.iter().rev().take(max_entries / 8 * 7).take_while(|span| {
            retained_bytes += u64::from(span.length);
            retained_bytes <= max_bytes / 8 * 7
        });
        Some(self.index_range().end - retained_spans.count() as u64 - 1)
    }

    /// Returns the total size of the entries from `first_index` on.
    pub fn compute_size_from(&self, first_index: u64) -> u64 {
        let earlier_spans = self.spans.range(..self.count_entries_below(first_index));
        self.size_bytes - earlier_spans.map(|span| u64::from(span.length)).sum::<u64>()
    }

    /// Clamps `range` to the stored entries and to `max_bytes`. The first entry is included even if
    /// it exceeds `max_bytes`.
    pub fn clamp_range(&self, range: Range<u64>, max_bytes: usize) -> Range<u64> {
        let start = range.start.max(self.first_index);
        let mut total_bytes = 0;
        let included_entries = (start..range.end).map_while(|index| {
            total_bytes += self.get_span(index)?.length as usize;
            (index == start || total_bytes <= max_bytes).then_some(())
        });
        start..start + included_entries.count() as u64
    }

    fn remove_spans(&mut self, positions: Range<usize>) {
        let removed_lengths = self.spans.drain(positions).map(|span| u64::from(span.length));
        self.size_bytes -= removed_lengths.sum::<u64>();
    }

    fn count_entries_below(&self, index: u64) -> usize {
        index.saturating_sub(self.first_index).min(self.spans.len() as u64) as usize
    }
}

#[derive(Default)]
pub(crate) struct GroupLog {
    pub index: OffsetIndex,
    /// A suffix of the entries in `index`.
    cached_entries: VecDeque<Entry>,
    pub(super) cached_bytes: u64,
    pub is_committed_dirty: bool,
    /// The total size of the entries appended since the storage was opened.
    pub appended_bytes: u64,
    /// The value of `appended_bytes` at the last [`Self::clear_cache_if_idle`].
    idle_check_bytes: u64,
}

impl GroupLog {
    pub fn new(index: OffsetIndex) -> Self {
        Self { index, ..Self::default() }
    }

    pub(super) fn apply_record(&mut self, LogRecord { kind, entry, .. }: LogRecord, span: Span) {
        match kind {
            RecordKind::Entry => {
                self.truncate(entry.index);
                if self.index.spans.is_empty() {
                    self.index.first_index = entry.index;
                }
                self.index.spans.push_back(span);
                self.index.size_bytes += u64::from(span.length);
                self.appended_bytes += u64::from(span.length);
                self.cached_bytes += compute_entry_weight(&entry);
                self.cached_entries.push_back(entry);
            }
            RecordKind::Vote => self.index.vote = Some(entry.data),
            RecordKind::Committed => self.index.committed = Some(entry.data),
            RecordKind::Truncate => self.truncate(entry.index),
            RecordKind::Purge => {
                let count = self.index.count_entries_below(entry.index.saturating_add(1));
                self.index.remove_spans(0..count);
                self.index.first_index += count as u64;
                self.index.spans.shrink_to(self.index.spans.len() * 2);
                self.index.last_purged = Some(entry.data);
                while self.cached_entries.len() > self.index.spans.len() {
                    self.evict_oldest();
                }
            }
        }
    }

    pub fn assert_invariants(&self) {
        let index = &self.index;
        let positions = index.spans().map(|span| (span.segment, span.offset));
        assert!(positions.is_sorted(), "the spans are not sorted by disk position");
        let size_bytes = index.spans().map(|span| u64::from(span.length)).sum();
        assert_eq!(
            (index.size_bytes, self.cached_bytes),
            (size_bytes, self.cached_entries.iter().map(compute_entry_weight).sum()),
            "size_bytes or cached_bytes differs from the sum over the entries"
        );
        let (cached, expected) =
            (self.cached_entries.iter(), self.first_cached_index()..index.index_range().end);
        assert!(cached.map(|entry| entry.index).eq(expected), "the cache is not a log suffix");
    }

    fn truncate(&mut self, first_index: u64) {
        let (retained_count, total_count) =
            (self.index.count_entries_below(first_index), self.index.spans.len());
        if retained_count < total_count {
            self.index.remove_spans(retained_count..total_count);
            let removed = self
                .cached_entries
                .drain(self.cached_entries.len().saturating_sub(total_count - retained_count)..);
            self.cached_bytes -= removed.map(|entry| compute_entry_weight(&entry)).sum::<u64>();
        }
    }

    pub fn first_cached_index(&self) -> u64 {
        self.index.index_range().end - self.cached_entries.len() as u64
    }

    /// Returns the cached entries in `range`.
    pub fn iter_cached_entries(&self, range: Range<u64>) -> impl Iterator<Item = Entry> {
        let get_position = |index: u64| {
            index.saturating_sub(self.first_cached_index()).min(self.cached_entries.len() as u64)
                as usize
        };
        self.cached_entries.range(get_position(range.start)..get_position(range.end)).cloned()
    }

    /// Whether the oldest cached entry is before `synced`, and so can be read back without a sync.
    pub(super) fn can_evict(&self, synced: LogPosition) -> bool {
        self.index.get_span(self.first_cached_index()).is_some_and(|span| span.is_before(synced))
    }

    pub(super) fn evict_oldest(&mut self) {
        self.cached_bytes -=
            self.cached_entries.pop_front().map_or(0, |entry| compute_entry_weight(&entry));
    }

    pub(super) fn clear_cache(&mut self) {
        (self.cached_entries, self.cached_bytes) = Default::default();
    }

    pub(super) fn clear_cache_if_idle(&mut self) {
        if std::mem::replace(&mut self.idle_check_bytes, self.appended_bytes) == self.appended_bytes
        {
            self.clear_cache();
        }
    }
}

fn compute_entry_weight(entry: &Entry) -> u64 {
    LogRecord::compute_size(entry) as u64 + ENTRY_OVERHEAD_BYTES
}
