//! A Raft group's view of the write-ahead log, which it shares with the node's other groups.

use std::ops::Range;

use bytes::Bytes;

use super::RaftGroup;
use crate::segment::Span;
use crate::wal::{Entry, GroupLog, LogRecord, RecordKind, SyncCallback};
use crate::{Error, Result};

/// Segment offsets are 32 bits wide.
const MAX_RECORD_BYTES: usize = 2 << 30;
const MAX_UNSYNCED_BYTES: u64 = 64 << 20;

/// Only [`Log::read`] blocks.
///
/// Each `on_synced` callback runs exactly once and must not block. Callbacks run in order on the
/// syncing thread, and receive the error if the storage fails. The callback of a rejected write
/// runs immediately.
#[derive(Clone)]
pub struct Log(pub(super) RaftGroup);

impl Log {
    /// `entries` are readable immediately. They replace all entries from the index of the first one
    /// on, and must not leave a gap.
    pub fn append(
        &self,
        entries: impl IntoIterator<Item = Entry>,
        on_synced: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let group = self.0.state.serial;
        let records =
            entries.into_iter().map(|entry| LogRecord { kind: RecordKind::Entry, group, entry });
        self.write_with_callback(records.collect(), Box::new(on_synced));
    }

    pub fn save_vote(&self, vote: Bytes, on_synced: impl FnOnce(Result<()>) + Send + 'static) {
        self.write_with_callback(
            self.make_control_records(RecordKind::Vote, 0, vote),
            Box::new(on_synced),
        );
    }

    pub fn vote(&self) -> Option<Bytes> {
        self.inspect_log(|log| log.index.vote.clone())
    }

    /// Persisted with the group's next write or checkpoint.
    pub fn save_committed(&self, committed: Bytes) {
        if let Some(log) = self.0.context.wal.journal.lock().logs.get_mut(&self.0.state.serial) {
            log.index.committed = Some(committed);
            log.is_committed_dirty = true;
        }
    }

    pub fn committed(&self) -> Option<Bytes> {
        self.inspect_log(|log| log.index.committed.clone())
    }

    /// Removes the entries from `first_index` on. Durable before or with any later write.
    pub fn truncate(&self, first_index: u64) -> Result<()> {
        self.write_records(
            self.make_control_records(RecordKind::Truncate, first_index, Bytes::new()),
            &mut None,
        )
    }

    /// Removes the entries up to and including `last_index`, which may be past the end of the log.
    /// A written checkpoint or an installed snapshot must cover them. Durable before or with any
    /// later write.
    pub fn purge(&self, last_index: u64, last_purged: Bytes) -> Result<()> {
        self.write_records(
            self.make_control_records(RecordKind::Purge, last_index, last_purged),
            &mut None,
        )
    }

    pub fn last_purged(&self) -> Option<Bytes> {
        self.inspect_log(|log| log.index.last_purged.clone())
    }

    pub fn first_index(&self) -> Option<u64> {
        self.inspect_log(|log| log.index.index_range().next())
    }

    pub fn last_index(&self) -> Option<u64> {
        self.inspect_log(|log| log.index.index_range().next_back())
    }

    /// May block. Returns the stored entries in `range`, up to a total size of `max_bytes`. The
    /// first entry is returned even if it exceeds `max_bytes`.
    pub fn read(&self, range: Range<u64>, max_bytes: usize) -> Result<Vec<Entry>> {
        let context = &self.0.context;
        let (spans, cached, pin) = loop {
            self.0.check_usable()?;
            let journal = context.wal.journal.lock();
            let log =
                journal.logs.get(&self.0.state.serial).ok_or(Error::GroupRemoved(self.0.id()))?;
            let range = log.index.clamp_range(range.clone(), max_bytes);
            let uncached_range = range.start..range.end.min(log.first_cached_index());
            let spans: Vec<Span> =
                uncached_range.filter_map(|index| log.index.get_span(index)).collect();
            if spans.last().is_none_or(|span| span.is_before(journal.synced)) {
                break (
                    spans,
                    log.iter_cached_entries(range).collect::<Vec<_>>(),
                    context.segments.pin(),
                );
            }
            drop(journal);
            context.wal.flush()?;
        };
        let mut entries = Vec::with_capacity(spans.len() + cached.len());
        context.wal.read_entries(&pin, &spans, &mut entries)?;
        entries.extend(cached);
        Ok(entries)
    }

    /// Like [`Self::read`], but returns `None` instead of reading from disk.
    pub fn read_cached(&self, range: Range<u64>, max_bytes: usize) -> Option<Vec<Entry>> {
        self.0.check_usable().ok()?;
        self.inspect_log(|log| {
            let range = log.index.clamp_range(range, max_bytes);
            let is_cached = range.is_empty() || range.start >= log.first_cached_index();
            is_cached.then(|| log.iter_cached_entries(range).collect())
        })
    }

    /// The total size of the unpurged entries.
    pub fn size_bytes(&self) -> u64 {
        self.inspect_log(|log| log.index.size_bytes)
    }

    /// Whether unsynced data exceeds `MAX_UNSYNCED_BYTES`, so that the caller must pause proposals
    /// and appends.
    pub fn has_sync_backlog(&self) -> bool {
        let journal = self.0.context.wal.journal.lock();
        journal.queued_bytes - journal.synced_bytes > MAX_UNSYNCED_BYTES
    }

    fn inspect_log<T: Default>(&self, inspect: impl FnOnce(&GroupLog) -> T) -> T {
        self.0.inspect_log(inspect)
    }

    fn make_control_records(&self, kind: RecordKind, index: u64, data: Bytes) -> Vec<LogRecord> {
        vec![LogRecord::new_control(kind, self.0.state.serial, index, data)]
    }

    fn write_with_callback(&self, records: Vec<LogRecord>, on_synced: SyncCallback) {
        let mut on_synced = Some(on_synced);
        if let (Err(error), Some(on_synced)) =
            (self.write_records(records, &mut on_synced), on_synced)
        {
            on_synced(Err(error));
        }
    }

    /// Queues `records`. Takes the callback from `on_synced` only if the records are accepted.
    fn write_records(
        &self,
        records: Vec<LogRecord>,
        on_synced: &mut Option<SyncCallback>,
    ) -> Result<()> {
        let (context, group) = (&self.0.context, self.0.state.serial);
        let mut journal = context.wal.journal.lock();
        // Checked under the lock, so that nothing is queued after the final flush during close.
        self.0.check_usable()?;
        let stored_range =
            journal.logs.get(&group).ok_or(Error::GroupRemoved(self.0.id()))?.index.index_range();
        validate_records(&records, stored_range)?;
        records.into_iter().for_each(|record| journal.push_record(record));
        journal.push_committed(group);
        if let Some(on_synced) = on_synced.take() {
            journal.add_sync_callback(on_synced);
        }
        journal.trim_caches(context.options.entry_cache_bytes);
        drop(journal);
        context.wal.notify_writer();
        Ok(())
    }
}

fn validate_records(records: &[LogRecord], stored_range: Range<u64>) -> Result<()> {
    if records.iter().any(|record| LogRecord::compute_size(&record.entry) > MAX_RECORD_BYTES) {
        return Err(Error::InvalidCall("a log entry exceeds the limit of 2 GiB"));
    }
    let Some(first) = records.first().filter(|it| it.kind == RecordKind::Entry) else {
        return Ok(());
    };
    let is_contiguous =
        records.iter().zip(first.entry.index..).all(|(it, index)| it.entry.index == index);
    if !is_contiguous || !stored_range.is_empty() && first.entry.index > stored_range.end {
        return Err(Error::InvalidCall("an append would leave a gap in the log"));
    }
    Ok(())
}
