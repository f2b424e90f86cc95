//! The replies that describe streams, groups and databases. Fields are in Redis's order.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::EntryId;
use crate::id::IdRun;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub entries: u64,
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingSummary {
    pub count: u64,
    /// The lowest and highest pending IDs. If `None`, both IDs and `consumers` are encoded as null.
    pub bounds: Option<(EntryId, EntryId)>,
    /// The name and the pending count of each consumer that has pending entries.
    pub consumers: Vec<(Bytes, u64)>,
}

/// Pending entries that differ only in their IDs. Each ID is encoded as a separate row.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingRun {
    pub ids: IdRun,
    /// Empty for entries that `XNACK` or the group's policy released.
    pub consumer: Bytes,
    /// In `XPENDING` the idle time, and in `XINFO` and `BRAID.PENDING` the Unix time of the last
    /// delivery.
    pub time_ms: i64,
    pub delivery_count: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamInfo {
    pub length: u64,
    /// `radix-tree-keys`.
    pub index_keys: u64,
    /// `radix-tree-nodes`.
    pub index_nodes: u64,
    pub last_generated: EntryId,
    pub max_deleted: EntryId,
    pub entries_added: u64,
    pub recorded_first: EntryId,
    pub idempotency: IdempotencyInfo,
    pub detail: StreamDetail,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdempotencyInfo {
    pub duration_s: u64,
    pub max_size: u64,
    /// `pids-tracked`.
    pub producers: u64,
    /// `iids-tracked`.
    pub tracked: u64,
    /// `iids-added`.
    pub added: u64,
    /// `iids-duplicates`.
    pub duplicates: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StreamDetail {
    /// Consumes two entries, the first and the last, unless the stream is empty.
    Summary { groups: u64 },
    /// Consumes `entry_count` entries.
    Full { entry_count: u64, groups: Vec<GroupDetail> },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupInfo {
    pub name: Bytes,
    pub consumers: u64,
    pub pending: u64,
    pub last_delivered: EntryId,
    pub entries_read: Option<u64>,
    /// `ENTRIESREAD` and `XSETID` can make it negative.
    pub lag: Option<i64>,
}

/// A group in `XINFO STREAM FULL`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupDetail {
    /// `info.pending` is reported as `pel-count`.
    pub info: GroupInfo,
    /// `nacked-count`.
    pub released_count: u64,
    pub pending: Vec<PendingRun>,
    pub consumers: Vec<ConsumerDetail>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConsumerInfo {
    pub name: Bytes,
    pub pending: u64,
    pub idle_ms: u64,
    /// -1 if no entry was ever delivered to the consumer.
    pub inactive_ms: i64,
}

/// A consumer in `XINFO STREAM FULL`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConsumerDetail {
    pub name: Bytes,
    pub seen_unix_ms: i64,
    /// -1 if no entry was ever delivered to the consumer.
    pub active_unix_ms: i64,
    /// `pel-count`.
    pub pending_count: u64,
    /// Encoded without the consumer's name.
    pub pending: Vec<PendingRun>,
}

/// A line of `INFO keyspace`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Database {
    pub keys: u64,
    /// The number of keys that have an expiry.
    pub expires: u64,
    /// The sum of the remaining TTLs of those keys.
    pub total_ttl_ms: u128,
}

impl Database {
    pub fn average_ttl_ms(&self) -> u64 {
        self.total_ttl_ms.checked_div(self.expires.into()).unwrap_or(0) as u64
    }

    pub(super) fn merge_counts(&mut self, other: Self) {
        self.keys += other.keys;
        self.expires += other.expires;
        self.total_ttl_ms += other.total_ttl_ms;
    }
}
