//! Computes a consumer group's `entries-read` and `lag`.
//!
//! They are unknown in exactly the same cases as in Redis, which stores only counters and the
//! highest deleted ID. After a deletion ahead of the cursor, an ID's offset cannot be derived.

use braid_protocol::EntryId;

use super::ConsumerGroup;
use crate::keyspace::stream::StreamHeader;

impl ConsumerGroup {
    /// Advances the cursor over `count` entries, from `first` to `last`.
    pub(super) fn advance_cursor(
        &mut self,
        header: &StreamHeader,
        first: EntryId,
        last: EntryId,
        count: u64,
    ) {
        // An unknown count can become known only at `first`, or at the stream's last entry.
        for (id, entry_count) in [(first, 1), (last, count - 1)] {
            if entry_count > 0 {
                let valid_count = self
                    .get_valid_entries_read(header)
                    .filter(|_| self.last_delivered >= header.first);
                self.entries_read = match valid_count {
                    Some(read_count) => Some(read_count.wrapping_add(entry_count)),
                    None if header.entries_added == 0 => self.entries_read,
                    None => count_entries_through(header, id),
                };
                self.last_delivered = id;
            }
        }
    }

    pub(super) fn compute_lag(&self, header: &StreamHeader) -> Option<i64> {
        if header.entries_added == 0 || header.length == 0 {
            return Some(0);
        }
        if self.last_delivered < header.first && header.max_deleted < header.first {
            return Some(header.length.cast_signed());
        }
        let read_count = self
            .get_valid_entries_read(header)
            .or_else(|| count_entries_through(header, self.last_delivered))?;
        Some(header.entries_added.wrapping_sub(read_count).cast_signed())
    }

    /// Returns `entries-read`, or `None` if a deleted entry may be ahead of the cursor.
    fn get_valid_entries_read(&self, header: &StreamHeader) -> Option<u64> {
        let has_deletion_ahead =
            header.max_deleted != EntryId::MIN && header.max_deleted >= self.last_delivered;
        self.entries_read.filter(|_| !has_deletion_ahead)
    }
}

/// Returns the number of entries ever added up to `id`, if derivable. The stream must be non-empty.
fn count_entries_through(header: &StreamHeader, id: EntryId) -> Option<u64> {
    let trimmed_count = header.entries_added.wrapping_sub(header.length);
    if id != EntryId::MIN && id < header.max_deleted {
        None
    } else if id == header.last_generated {
        Some(header.entries_added)
    } else if id <= header.first && header.max_deleted < header.first {
        Some(trimmed_count.wrapping_add((id == header.first).into()))
    } else {
        None
    }
}
