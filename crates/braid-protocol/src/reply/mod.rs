//! The typed replies that every front end encodes.

mod info;
mod listing;

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use info::{
    ConsumerDetail, ConsumerInfo, Database, GroupDetail, GroupInfo, IdempotencyInfo, PendingRun,
    PendingSummary, StreamDetail, StreamInfo, Usage,
};
pub use listing::{GroupOverview, GroupOverviews, Removals, StreamOverview};

use crate::id::IdRun;
use crate::key::{ValueType, compute_scan_position};
use crate::settings::{GroupSetting, Setting, StreamSetting};
use crate::value_transfer::TransferPage;
use crate::{CommandError, EntryId, Extent, Key, Layout};

/// A home shard's result. It has no payloads: the router fetches those that `extents` reference.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Output {
    pub reply: Reply,
    /// The reply's entries, in the order in which it consumes them. Each extent is read in
    /// ascending ID order, or descending if [`Reply::is_descending`].
    pub extents: Vec<Extent>,
}

impl From<Reply> for Output {
    fn from(reply: Reply) -> Self {
        Self { reply, extents: Vec::new() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Ok,
    Nil,
    Integer(i64),
    /// The IDs assigned to a run. If `count` is short, see [`CommandError::from_partial_append`].
    Added {
        first: EntryId,
        count: u32,
    },
    /// A stream's layout, and the usage of each partition, indexed by partition number.
    Partitions {
        layout: Layout,
        usage: Vec<Usage>,
    },
    /// The null that RESP2 encodes as an array.
    NilArray,
    Bytes(Bytes),
    Integers(Vec<i64>),
    /// A key's type, if it exists.
    ValueType(Option<ValueType>),
    /// A list that consumes `count` entries.
    Entries {
        count: u64,
        descending: bool,
    },
    /// One flat list of IDs.
    Ids(Vec<IdRun>),
    /// One item per stream in the read. Streams with no entries are omitted when encoding, and if
    /// all are omitted the reply is a null array.
    Streams(Vec<StreamRead>),
    AutoClaimed(Box<AutoClaimed>),
    PendingSummary(Box<PendingSummary>),
    /// One row per ID. In `XPENDING`, a released entry has an idle time of -1.
    Pending(Vec<PendingRun>),
    StreamInfo(Box<StreamInfo>),
    Groups(Vec<GroupInfo>),
    Consumers(Vec<ConsumerInfo>),
    /// Every setting of a stream, once each.
    StreamSettings(Vec<StreamSetting>),
    /// Names of keys, items or members.
    Strings(Vec<Bytes>),
    /// A page of `SCAN`. A `cursor` of 0 marks the last page.
    Scanned {
        cursor: u64,
        names: Vec<Bytes>,
    },
    /// One item per database, including empty ones.
    Databases(Vec<Database>),
    Config(Vec<(Setting, u64)>),
    Tail(Box<TailInfo>),
    /// One result for each of the coalesced commands.
    PerCommand(Vec<Result<Reply, CommandError>>),
    Array(Vec<Reply>),
    Score(f64),
    /// Members with their scores.
    Scored(Vec<(Bytes, f64)>),
    /// Every setting of a group, once each.
    Policy(Vec<GroupSetting>),
    /// Consumes the entries with these IDs. Each run is paired with its delivery count.
    DeadLetters(Vec<(IdRun, u64)>),
    TransferPage(Box<TransferPage>),
    /// Replaces [`Self::Entries`] when a query has too many extents for one reply.
    LongRange(Box<LongRange>),
    Overview(Box<StreamOverview>),
    GroupOverviews(Box<GroupOverviews>),
    /// If `uncounted_from` is set, the entries at or above that ID were not counted.
    Counted {
        entry_count: u64,
        uncounted_from: Option<EntryId>,
    },
}

/// A list that consumes the entries of the output's extents, followed by those of `unlisted`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LongRange {
    pub count: u64,
    pub unlisted: UnlistedRange,
}

/// The entries from `low` to `high` at the time of a range read. No entry can appear there while
/// `lineage` is unchanged, so a later read that finds `count` entries has found the same ones.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UnlistedRange {
    pub key: Key,
    pub lineage: (u64, u64),
    pub low: EntryId,
    pub high: EntryId,
    pub count: u64,
    pub descending: bool,
}

impl UnlistedRange {
    /// A range of at most this many entries is never returned as a [`LongRange`].
    pub const MAX_PAGE_ENTRIES: u64 = 100_000;

    /// Advances the range past its first entries, which `extents` reference.
    pub fn skip_extents(&mut self, extents: &[Extent]) {
        let Some(last) = extents.last() else { return };
        self.count -= extents.iter().map(|extent| u64::from(extent.entry_count())).sum::<u64>();
        match self.descending {
            true => self.high = last.first.checked_previous().unwrap_or(EntryId::MIN),
            false => self.low = last.last_id().checked_next().unwrap_or(EntryId::MAX),
        }
    }
}

/// The stream state that a feed needs. The default value represents a missing stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TailInfo {
    /// The number of entries that the reply consumes, in ascending ID order.
    pub count: u64,
    /// No entry exists between this ID and the first returned entry.
    pub start: EntryId,
    /// While this value is unchanged, new entries appear only above `last_generated`.
    pub lineage: Option<(u64, u64)>,
    pub last_generated: EntryId,
    /// The highest ID removed by any operation, and the highest removed by a trim.
    pub removed_through: EntryId,
    pub trimmed_through: EntryId,
}

/// The result of a read from one stream.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamRead {
    pub name: Bytes,
    pub result: StreamReadResult,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StreamReadResult {
    Empty {
        /// The ID after which a blocking read resumes.
        after: EntryId,
        /// The delay after which `CLAIM` or the group's policy requires a retry.
        retry_ms: Option<u64>,
    },
    /// One flat list, which is empty for a consumer with no history.
    Rows(Vec<ReplyRows>),
}

/// Consecutive rows of one type in a stream's reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReplyRows {
    /// Consumes this many entries.
    Entries(u64),
    /// Pending IDs whose entries were deleted. Their fields are encoded as a null array.
    Deleted(IdRun),
    /// Consumes `count` entries, each encoded with `idle_ms` and `delivery_count` after its fields.
    Claimed { count: u64, idle_ms: u64, delivery_count: u64 },
}

impl ReplyRows {
    pub fn row_count(self) -> u64 {
        match self {
            Self::Entries(count) | Self::Claimed { count, .. } => count,
            Self::Deleted(run) => run.count,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AutoClaimed {
    pub next: EntryId,
    /// [`Reply::Entries`], or [`Reply::Ids`] for `JUSTID`.
    pub claimed: Reply,
    pub deleted: Vec<IdRun>,
}

impl Reply {
    /// Merges the replies to the parts of a command that ran at several home shards.
    pub fn merge(mut self, next: Self) -> Self {
        match (&mut self, next) {
            (Self::Integer(sum), Self::Integer(other_count)) => *sum += other_count,
            (Self::Streams(streams), Self::Streams(other_streams)) => streams.extend(other_streams),
            (Self::Strings(names), Self::Strings(other_names)) => names.extend(other_names),
            (Self::NilArray, Self::Ok) => return Self::Ok,
            (Self::Databases(databases), Self::Databases(other_databases)) => {
                databases
                    .iter_mut()
                    .zip(other_databases)
                    .for_each(|(database, more)| database.merge_counts(more));
            }
            (
                Self::Scanned { cursor, names },
                Self::Scanned { cursor: other_cursor, names: other_names },
            ) => {
                names.extend(other_names);
                // Use the lowest cursor. The other shards return the names after it again later.
                if let Some(lowest) =
                    [*cursor, other_cursor].into_iter().filter(|&position| position != 0).min()
                {
                    *cursor = lowest;
                    names.retain(|name| compute_scan_position(name) < lowest);
                }
            }
            _ => {}
        }
        self
    }

    pub fn is_descending(&self) -> bool {
        match self {
            Self::LongRange(range) => range.unlisted.descending,
            _ => matches!(self, Self::Entries { descending: true, .. }),
        }
    }

    /// Returns whether this is an empty result, on which a blocking command waits.
    pub fn is_empty_result(&self) -> bool {
        let Self::Streams(streams) = self else {
            return matches!(self, Self::Nil | Self::NilArray);
        };
        streams.iter().all(|stream| matches!(stream.result, StreamReadResult::Empty { .. }))
    }

    /// Returns the delay after which an empty read may succeed without any further write.
    pub fn retry_delay(&self) -> Option<Duration> {
        let Self::Streams(streams) = self else { return None };
        let delays_ms = streams.iter().filter_map(|stream| match stream.result {
            StreamReadResult::Empty { retry_ms, .. } => retry_ms,
            StreamReadResult::Rows(_) => None,
        });
        delays_ms.min().map(Duration::from_millis)
    }
}
