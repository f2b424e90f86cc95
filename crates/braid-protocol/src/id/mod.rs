//! The identifier types for entries, batches, shards, nodes and sessions.

mod parser;
mod runs;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use parser::{IdSyntax, ParseIdError, parse_redis_unsigned};
pub use runs::{IdRun, IdSet};

/// A stream entry's ID: wall-clock milliseconds and a sequence number.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct EntryId {
    pub ms: u64,
    pub seq: u64,
}

impl EntryId {
    pub const MIN: Self = Self::new(0, 0);
    pub const MAX: Self = Self::new(u64::MAX, u64::MAX);

    pub const fn new(ms: u64, seq: u64) -> Self {
        Self { ms, seq }
    }

    /// Packs the ID into one integer. Consecutive IDs differ by 1: `seq` overflows into `ms`.
    pub const fn to_bits(self) -> u128 {
        (self.ms as u128) << 64 | self.seq as u128
    }

    pub const fn from_bits(bits: u128) -> Self {
        Self::new((bits >> 64) as u64, bits as u64)
    }

    /// Advances the ID by `offset`, saturating at [`Self::MAX`].
    pub const fn saturating_add(self, offset: u64) -> Self {
        Self::from_bits(self.to_bits().saturating_add(offset as u128))
    }

    pub fn checked_next(self) -> Option<Self> {
        self.to_bits().checked_add(1).map(Self::from_bits)
    }

    pub fn checked_previous(self) -> Option<Self> {
        self.to_bits().checked_sub(1).map(Self::from_bits)
    }
}

impl fmt::Display for EntryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(itoa::Buffer::new().format(self.ms))?;
        f.write_str("-")?;
        f.write_str(itoa::Buffer::new().format(self.seq))
    }
}

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(
            Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize,
            Deserialize,
        )]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

number! {
    /// Identifies a shard: one of the Raft groups that store keys and batches.
    ShardId(u16)
}
number! {
    /// Identifies a `braid serve` process. It is set by `--node-id`.
    NodeId(u32)
}
number! {
    /// A position in one shard's Raft log.
    LogIndex(u64)
}

impl LogIndex {
    /// Exceeds the length of any log. A shard that is rebuilt after quorum loss skips to the next
    /// multiple, because other shards may still reference batches from its lost entries.
    pub const EPOCH_LENGTH: u64 = 1_000_000_000_000;

    /// Returns the number of times that the shard had been rebuilt at this index.
    pub fn epoch(self) -> u64 {
        self.0 / Self::EPOCH_LENGTH
    }
}

number! {
    /// A router's session with one shard: the index of the log entry that opened it.
    SessionId(u64)
}

/// Identifies a cross-shard transaction. Its first shard, the coordinator, assigns `number`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TransactionId {
    pub coordinator: ShardId,
    pub number: u64,
}

/// A batch's permanent identifier: the shard and log position at which it was committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BatchName {
    pub shard: ShardId,
    pub index: LogIndex,
    /// The batch's index within its log entry.
    pub ordinal: u32,
}

impl fmt::Display for BatchName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.shard, self.index, self.ordinal)
    }
}
