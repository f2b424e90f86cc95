//! Row keys, and the tables of a shard.

use std::ops::Range;

use braid_protocol::{EntryId, Key};
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_128;

/// The first byte of every row key. The discriminants are part of the storage format.
#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub(crate) enum Table {
    Clock = 1,
    Session = 2,
    SessionResult = 3,
    Fence = 4,
    BatchState = 5,
    Garbage = 6,
    UnfencedBatches = 7,
    Key = 8,
    Database = 9,
    Expiry = 10,
    Tombstone = 11,
    Object = 12,
    NextObject = 13,
    DeletionQueue = 14,
    Config = 15,
    ProducerExpiry = 16,
    LockSummary = 17,
    Lock = 18,
    Transaction = 19,
    Prepared = 20,
    Decision = 21,
    Timer = 22,
    DeadLetterRoute = 23,
    LockQueue = 24,
    CompactionQueue = 25,
    Generations = 26,
    FlushedGeneration = 27,
    DetachedQueue = 28,
}

/// A row key. Integers are big-endian, so that byte order equals numeric order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RowKey(SmallVec<u8, 64>);

impl RowKey {
    pub fn new(table: Table) -> Self {
        Self(SmallVec::from(&[table as u8]))
    }

    pub fn with_bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice_copy(bytes);
        self
    }

    pub fn with_number(self, number: impl Into<u64>) -> Self {
        self.with_bytes(&number.into().to_be_bytes())
    }

    pub fn with_signed_number(self, number: i64) -> Self {
        self.with_number(number.cast_unsigned() ^ (1 << 63))
    }

    pub fn with_entry_id(self, id: EntryId) -> Self {
        self.with_bytes(&id.to_bits().to_be_bytes())
    }

    /// Appends `key`. It has a variable length, so it must be the last component.
    pub fn with_key(self, key: &Key) -> Self {
        self.with_bytes(&[key.db]).with_bytes(&key.name)
    }

    /// Appends a fixed-size hash of `name`, so that other components can follow it.
    pub fn with_name_hash(self, name: &[u8]) -> Self {
        self.with_bytes(&xxh3_128(name).to_be_bytes())
    }

    /// Returns the range of all row keys that have this prefix.
    pub fn into_prefix_range(self) -> Range<Self> {
        let mut end = self.clone();
        while let Some(last) = end.0.pop() {
            if last < u8::MAX {
                end.0.push(last + 1);
                break;
            }
        }
        self..end
    }
}

impl AsRef<[u8]> for RowKey {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl From<&[u8]> for RowKey {
    fn from(bytes: &[u8]) -> Self {
        Self(SmallVec::from(bytes))
    }
}
