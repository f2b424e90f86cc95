//! The commands on one stream.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{IdSet, Idempotency, References, StreamSetting, Trim};
use crate::EntryId;

/// Each variant's comment gives its Redis command and its [`crate::Reply`] variant.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum StreamOp {
    /// `XLEN`: `Integer`.
    Len,
    /// `XRANGE` and `XREVRANGE`, with inclusive bounds: `Entries`. A `count` of 0, which also
    /// represents a negative argument, returns `NilArray` if the stream exists.
    Range { low: EntryId, high: EntryId, count: Option<u64>, descending: bool },
    /// `XDEL`: `Integer`.
    Delete(IdSet),
    /// `XDELEX`: `Integers`.
    DeleteEach { ids: Vec<EntryId>, references: References },
    /// `XTRIM`: `Integer`.
    Trim(Trim),
    /// `XSETID`: `Ok`.
    SetId(Box<SetId>),
    /// `XINFO STREAM`: `StreamInfo`.
    Info,
    /// `XINFO STREAM FULL`, where a `count` of 0 means all: `StreamInfo`.
    FullInfo { count: u64 },
    /// `XINFO GROUPS`: `Groups`.
    Groups,
    /// `XCFGSET`, with values in the range of their [`super::Setting`]: `Ok`.
    SetIdempotency { duration_s: Option<u64>, max_size: Option<u64> },
    /// `XIDMPRECORD`: `Ok`.
    RecordIdempotency { name: Box<Idempotency>, id: EntryId },
    /// `BRAID.STREAM`. With no changes: `StreamSettings`. Otherwise it creates the stream if
    /// missing: `Ok`.
    Settings(Vec<StreamSetting>),
    /// A read by a feed or a feed subscriber: `Tail`.
    Tail(Box<Tail>),
    /// `BRAID.SETIIDS`: `Ok`.
    SetIdempotencyCounts { added: u64, duplicates: u64 },
    /// For a listing of streams: `Overview`.
    Overview,
    /// For a listing of the groups whose names sort after `after`: `GroupOverviews`.
    GroupOverviews { after: Option<Bytes>, count: u16 },
    /// Counts entries from `low` towards `high`, reading a bounded number of rows: `Counted`.
    Count { low: EntryId, high: EntryId },
    /// Records sequence number 0 of a new producer, for [`super::NewId::AfterSequence`], and
    /// creates the stream if missing: `Integer`, the idempotency key TTL in seconds.
    OpenProducer(Bytes),
}

/// Selects up to `count` entries above `after`, limited to about `max_bytes` but at least one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tail {
    pub after: EntryId,
    pub selection: TailSelection,
    pub count: u64,
    pub max_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TailSelection {
    Oldest,
    Newest,
    /// Returns only the start position of the newest entries.
    PositionOnly,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetId {
    pub last: EntryId,
    pub entries_added: Option<u64>,
    pub max_deleted: Option<EntryId>,
}
