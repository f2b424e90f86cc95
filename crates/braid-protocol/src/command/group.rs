//! The commands on one consumer group, except `XREADGROUP`.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{GroupSetting, IdSet, References};
use crate::EntryId;

/// Each variant's comment gives its Redis command and its [`crate::Reply`] variant.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum GroupOp {
    /// `XGROUP CREATE`: `Ok`. `ENTRIESREAD -1` is `None`.
    Create { position: Position, entries_read: Option<u64>, create_stream: bool },
    /// `XGROUP SETID`: `Ok`.
    SetId { position: Position, entries_read: Option<u64> },
    /// `XGROUP DESTROY`: `Integer`.
    Destroy,
    /// `XGROUP CREATECONSUMER`: `Integer`.
    CreateConsumer(Bytes),
    /// `XGROUP DELCONSUMER`: `Integer`.
    DeleteConsumer(Bytes),
    /// `XACK`: `Integer`.
    Ack(IdSet),
    /// `XACKDEL`: `Integers`.
    AckDelete { ids: Vec<EntryId>, references: References },
    /// `XNACK`: `Integer`.
    Nack(Box<Nack>),
    /// `XPENDING` with no range: `PendingSummary`.
    PendingSummary,
    /// `XPENDING` with a range: `Pending`.
    Pending(Box<PendingRange>),
    /// `XCLAIM`: `Entries`, or `Ids` for `JUSTID`.
    Claim(Box<Claim>),
    /// `XAUTOCLAIM`: `AutoClaimed`.
    AutoClaim(Box<AutoClaim>),
    /// `XINFO CONSUMERS`: `Consumers`.
    Consumers,
    /// Replies `Policy` if there are no changes, else `Ok`. See [`super::Command::Policy`].
    Policy(Vec<GroupSetting>),
    /// `BRAID.PENDING`: `Pending`, with Unix times instead of idle times.
    Deliveries { low: EntryId, count: u64 },
    /// `BRAID.SETSEEN`: `Ok`.
    SetSeen { consumer: Bytes, seen_unix_ms: i64, active_unix_ms: Option<i64> },
    /// The group's row in a listing: `GroupOverviews`.
    Overview,
}

/// The position to set a consumer group's cursor to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Position {
    Id(EntryId),
    /// `$`.
    End,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nack {
    pub mode: NackMode,
    pub ids: Vec<EntryId>,
    /// `RETRYCOUNT`.
    pub delivery_count: Option<u64>,
    pub force: bool,
}

/// How `XNACK` changes the delivery count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NackMode {
    /// Decrements it.
    Silent,
    /// Leaves it unchanged.
    Fail,
    /// Sets it to the maximum.
    Fatal,
}

/// `low` and `high` are inclusive. A negative count or idle time is parsed as 0.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingRange {
    pub low: EntryId,
    pub high: EntryId,
    pub count: u64,
    pub min_idle_ms: u64,
    pub consumer: Option<Bytes>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub consumer: Bytes,
    /// A negative argument is parsed as 0.
    pub min_idle_ms: u64,
    pub ids: Vec<EntryId>,
    /// `IDLE` or `TIME`, whichever was given last.
    pub time: Option<DeliveryTime>,
    /// `RETRYCOUNT`. A negative argument is parsed as `None`.
    pub delivery_count: Option<u64>,
    pub force: bool,
    pub just_ids: bool,
    /// `LASTID`.
    pub last_delivered: Option<EntryId>,
}

/// A time in the future or before the Unix epoch is replaced by the current time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeliveryTime {
    IdleMs(i64),
    UnixMs(i64),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AutoClaim {
    pub consumer: Bytes,
    /// A negative argument is parsed as 0.
    pub min_idle_ms: u64,
    /// The inclusive lower bound.
    pub start: EntryId,
    /// Defaults to 100.
    pub count: u64,
    pub just_ids: bool,
}
