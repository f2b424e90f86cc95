//! The settings of a home shard, a stream and a consumer group.

use std::ops::RangeInclusive;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::Key;

/// A `CONFIG` setting. Every home shard stores its own copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Setting {
    /// The maximum entry count of a block, the unit that `~` trims. 0 means unlimited.
    NodeMaxEntries,
    /// The maximum size of a block, estimated from its first entries. 0 means unlimited.
    NodeMaxBytes,
    /// The TTL of an idempotency key in a new stream, in seconds.
    IdmpDuration,
    /// The maximum number of idempotency keys per producer in a new stream.
    IdmpMaxSize,
}

impl Setting {
    pub const ALL: [Self; 4] =
        [Self::NodeMaxEntries, Self::NodeMaxBytes, Self::IdmpDuration, Self::IdmpMaxSize];

    pub fn name(self) -> &'static str {
        match self {
            Self::NodeMaxEntries => "stream-node-max-entries",
            Self::NodeMaxBytes => "stream-node-max-bytes",
            Self::IdmpDuration => "stream-idmp-duration",
            Self::IdmpMaxSize => "stream-idmp-maxsize",
        }
    }

    pub fn valid_range(self) -> RangeInclusive<u64> {
        match self {
            Self::NodeMaxEntries | Self::NodeMaxBytes => 0..=i64::MAX as u64,
            Self::IdmpDuration => 1..=86_400,
            Self::IdmpMaxSize => 1..=10_000,
        }
    }

    pub fn default_value(self) -> u64 {
        match self {
            Self::NodeMaxBytes => 0,
            Self::NodeMaxEntries | Self::IdmpDuration | Self::IdmpMaxSize => 100,
        }
    }
}

/// An option of `BRAID.STREAM`. `None` selects the default.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StreamSetting {
    /// From 1 to [`crate::MAX_PARTITIONS`]. The home shard rejects any other value.
    Partitions(Option<u16>),
    PartitionBy(Option<Bytes>),
    MaxAgeMs(Option<u64>),
    MaxBytes(Option<u64>),
    KeepUnread(bool),
}

/// An option of `BRAID.GROUP`. `None` disables it. Numeric values are nonzero.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GroupSetting {
    Ordered(bool),
    AckTimeoutMs(Option<u64>),
    MaxDeliveries(Option<u64>),
    DeadLetter(Option<Key>),
    ConsumerExpiryMs(Option<u64>),
}

impl GroupSetting {
    pub(crate) fn get_dead_letter_key(&self) -> Option<&Key> {
        match self {
            Self::DeadLetter(key) => key.as_ref(),
            Self::Ordered(_)
            | Self::AckTimeoutMs(_)
            | Self::MaxDeliveries(_)
            | Self::ConsumerExpiryMs(_) => None,
        }
    }
}
