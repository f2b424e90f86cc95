//! Defines the keys, operations and results of the queue workload.

use std::fmt;
use std::time::Duration;

use braid_protocol::{EntryId, IdSyntax, NodeId};

use crate::{Failure, Outcome, Tag};

/// The data that is moved back and forth between a pair of keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dataset {
    /// The items of a list, moved one at a time.
    Items,
    /// A list, moved by `RENAME`.
    List,
    /// A stream, moved by `RENAME`.
    Stream,
}

/// One key of a dataset's pair. Every dataset starts in `First`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    First,
    Second,
}

/// A key of the queue workload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueKey {
    Data(Dataset, Side),
    /// The destination of a dataset's `COPY`.
    CopyTarget(Dataset),
    /// Each transaction increments `Counter`, and appends its tag to `Journal` and `Log`.
    Counter,
    Journal,
    Log,
    /// The stream with the ordered group.
    Tasks,
    DeadLetters,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyType {
    String,
    List,
    Stream,
}

impl Dataset {
    pub const ALL: [Self; 3] = [Self::Items, Self::List, Self::Stream];

    /// Returns the tags of the dataset's elements, which never change during a run.
    pub fn list_tags(self) -> Vec<Tag> {
        let first_serial = 100 * self as u32;
        (first_serial..first_serial + 4).map(|serial| Tag { writer: 0, serial }).collect()
    }
}

impl Side {
    pub fn to_opposite(self) -> Self {
        if self == Self::First { Self::Second } else { Self::First }
    }
}

impl QueueKey {
    /// The number of home shards that the keys are spread over, if the cluster has that many.
    pub const HOME_COUNT: usize = 3;

    pub fn iter_all() -> impl Iterator<Item = Self> {
        let data_keys = Dataset::ALL
            .map(|dataset| [Side::First, Side::Second].map(|it| Self::Data(dataset, it)));
        let copy_targets = [Dataset::List, Dataset::Stream].map(Self::CopyTarget);
        let other_keys = [Self::Counter, Self::Journal, Self::Log, Self::Tasks, Self::DeadLetters];
        data_keys.into_iter().flatten().chain(copy_targets).chain(other_keys)
    }

    pub fn key_type(self) -> KeyType {
        match self {
            Self::Counter => KeyType::String,
            Self::Data(Dataset::Stream, _) | Self::CopyTarget(Dataset::Stream) => KeyType::Stream,
            Self::Data(..) | Self::CopyTarget(_) | Self::Journal => KeyType::List,
            Self::Log | Self::Tasks | Self::DeadLetters => KeyType::Stream,
        }
    }

    /// Returns the key's name. `hash_tags` has one element per home shard.
    pub fn format_name(self, hash_tags: &[String]) -> String {
        let (home_index, name) = match self {
            Self::Data(dataset, side) => {
                (dataset as usize + side as usize, format!("{dataset:?}:{side:?}"))
            }
            Self::CopyTarget(dataset) => (dataset as usize + 2, format!("{dataset:?}:Copy")),
            Self::Counter | Self::Tasks => (0, format!("{self:?}")),
            Self::Journal | Self::DeadLetters => (1, format!("{self:?}")),
            Self::Log => (2, format!("{self:?}")),
        };
        format!("{{{}}}:{name}", hash_tags[home_index % hash_tags.len()])
    }
}

/// One command. Each variant documents which field of [`OpResult`] its reply sets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// `RPUSH`, which sets `number`, or `XADD`.
    Add(QueueKey, Tag),
    /// `INCR` of the counter. Sets `number`.
    Increment,
    /// `GET`, `LLEN` or `XLEN`. Sets `number`.
    Count(QueueKey),
    /// `LRANGE` or `XRANGE` over the whole key. Sets `items`.
    List(QueueKey),
    /// `LMOVE` or `BLMOVE` of [`Dataset::Items`], with `LEFT RIGHT`. Sets at most one of `items`.
    Move { from: Side, is_blocking: bool },
    /// `RENAME`. Sets `number` to 1, or to 0 if the source key does not exist.
    Rename { dataset: Dataset, from: Side },
    /// `COPY` with `REPLACE`, to the dataset's copy target. Sets `number`.
    Copy { dataset: Dataset, from: Side },
    /// Sets a stream's `PARTITIONS`.
    Resize(QueueKey, u16),
    /// Sets the task stream's `PARTITION-BY` to the field from [`super::get_partition_key`].
    PartitionByKey,
    /// `XGROUP CREATE` with `MKSTREAM`.
    CreateGroup(QueueKey),
    /// Makes the group `ORDERED`, with [`super::ACK_TIMEOUT`] and [`super::MAX_DELIVERIES`].
    SetPolicy,
    /// `XREADGROUP` with `>` and a short `BLOCK`. Sets `items`. All clients use one consumer name.
    Deliver,
    /// `XACK`. Sets `number`.
    Ack(EntryId),
    /// `XPENDING`. Sets `number` to the total.
    CountPending,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OpResult {
    pub number: u64,
    pub items: Vec<Item>,
}

/// A list item or a stream entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Item {
    /// The default ID for a list item.
    pub id: EntryId,
    /// `None` if the payload is not a valid tagged payload.
    pub tag: Option<Tag>,
    pub origin: Option<Origin>,
}

/// The source entry's ID and delivery count, as recorded in a dead letter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    pub id: EntryId,
    pub delivery_count: u64,
}

impl Origin {
    /// Parses the values of the `braid-id` and `braid-deliveries` fields.
    pub fn parse(id: &[u8], deliveries: &[u8]) -> Option<Self> {
        let id = EntryId::parse(id, IdSyntax::Full)?;
        Some(Self { id, delivery_count: str::from_utf8(deliveries).ok()?.parse().ok()? })
    }
}

/// One command, or several in a `MULTI` block.
#[derive(Clone, Debug)]
pub struct QueueCall {
    pub node: NodeId,
    pub sent_at: Duration,
    /// When the reply arrived, or the connection closed.
    pub completed_at: Duration,
    pub ops: Vec<Op>,
    /// On success, one result per element of `ops`.
    pub outcome: Outcome<Vec<OpResult>>,
}

impl QueueCall {
    /// Iterates over each op with its result. A failed call has none.
    pub fn iter_results(&self) -> impl Iterator<Item = (Op, &OpResult)> {
        self.ops.iter().copied().zip(self.outcome.iter().flatten())
    }

    pub fn find_result(&self, expected_op: Op) -> Option<&OpResult> {
        self.iter_results().find(|(op, _)| *op == expected_op).map(|(_, result)| result)
    }

    /// Returns the items that the call read from `key`, or none if it did not list that key.
    pub(super) fn get_items(&self, key: QueueKey) -> &[Item] {
        self.find_result(Op::List(key)).map_or(&[], |result| &result.items)
    }

    pub(super) fn collect_tags(&self, key: QueueKey) -> Vec<Option<Tag>> {
        self.get_items(key).iter().map(|item| item.tag).collect()
    }

    pub(super) fn is_rejected(&self) -> bool {
        matches!(self.outcome, Err(Failure::Rejected(_)))
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        matches!(self.outcome, Err(Failure::Unknown(_)))
    }
}

impl fmt::Display for QueueCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.ops[..] {
            [op] => write!(f, "{op:?}")?,
            ops => write!(f, "MULTI {:?}", &ops[..ops.len().min(3)])?,
        }
        let (node, start_seconds, end_seconds) =
            (self.node, self.sent_at.as_secs_f64(), self.completed_at.as_secs_f64());
        write!(f, " through node {node} ({start_seconds:.4} to {end_seconds:.4} s)")
    }
}
