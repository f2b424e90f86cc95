//! The typed commands that every front end parses into.
//!
//! A parser rejects errors that are independent of key state, and converts exclusive bounds to
//! inclusive ones. The home shard validates the rest. Each command documents its [`Reply`].

mod add;
mod blocking;
mod group;
mod keys;
mod list;
mod multi_key;
mod pop;
mod properties;
mod read;
mod sorted;
mod stream;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use add::{AddOptions, Idempotency, NewId, Precision, References, Threshold, Trim};
pub use blocking::{BlockingCommand, WaitPosition, WaitQueueKey};
pub use group::{AutoClaim, Claim, DeliveryTime, GroupOp, Nack, NackMode, PendingRange, Position};
pub use keys::{
    ExpireIf, Expiry, KeyOp, Scan, Set, SetIf, SetReplyFormat, TimeUnit, Transfer, Ttl,
};
pub use list::{Find, ListOp};
pub use multi_key::{MultiKeyAction, MultiKeyCommand};
pub use pop::{End, Move, Pop};
pub use properties::{
    CommandAccess, CommandKeys, CommandProperties, CrossShardPlan, DiskUsage, ReplySize,
};
pub use read::{Read, ReadFrom, Reader, Source};
pub use sorted::{AddIf, Interval, Selection, SortedBound, SortedOp};
pub use stream::{SetId, StreamOp, Tail, TailSelection};

// Command arguments that replies also contain.
pub use crate::id::{IdRun, IdSet};
pub use crate::key::ValueType;
pub use crate::settings::{GroupSetting, Setting, StreamSetting};
pub use crate::value_transfer::{RowName, TransferPage, TransferRow, ValueHeader};

#[cfg(doc)]
use crate::Reply;
use crate::{CommandError, Key};

/// Every command except `XADD`, whose entries are sent in batches.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    /// `BRAID.PARTITIONS`: [`Reply::Partitions`].
    Partitions {
        key: Key,
    },
    /// A command on one stream.
    Stream {
        key: Key,
        op: StreamOp,
    },
    /// A command on one consumer group.
    Group {
        key: Key,
        group: Bytes,
        op: GroupOp,
    },
    /// `XREAD` and `XREADGROUP`: [`Reply::Streams`].
    Read(Box<Read>),
    /// A command on one key of any type, or on a string.
    Key {
        key: Key,
        op: KeyOp,
    },
    /// `DEL` and `UNLINK`: [`Reply::Integer`].
    Delete(Vec<Key>),
    /// `EXISTS`: [`Reply::Integer`].
    Exists(Vec<Key>),
    /// `RENAME` (`replace` is set): [`Reply::Ok`]. `RENAMENX`: [`Reply::Integer`].
    Rename(Box<Transfer>),
    /// `COPY`: [`Reply::Integer`].
    Copy(Box<Transfer>),
    /// `SCAN`: [`Reply::Scanned`].
    Scan(Box<Scan>),
    /// `KEYS`: [`Reply::Strings`].
    Keys {
        db: u8,
        pattern: Bytes,
    },
    /// `DBSIZE`: [`Reply::Integer`].
    DbSize {
        db: u8,
    },
    /// The keyspace section of `INFO`: [`Reply::Databases`].
    Databases,
    /// `FLUSHDB`, or `FLUSHALL` if `db` is `None`: [`Reply::Ok`].
    Flush {
        db: Option<u8>,
    },
    /// `CONFIG GET`: [`Reply::Config`], with these settings in this order.
    ConfigGet(Vec<Setting>),
    /// `CONFIG SET`, with values in [`Setting::valid_range`]: [`Reply::Ok`].
    ConfigSet(Vec<(Setting, u64)>),
    /// Looks up the keys and groups of `command` without running it. If one is missing or has the
    /// wrong type, the result is what `command` would return. Otherwise it is `deferred_error`, or
    /// [`Reply::Ok`]. See [`Command::with_deferred_error`]. For `RENAME` and `COPY` it runs at the
    /// source's home shard, and validates the destination name.
    Check {
        command: Box<Command>,
        deferred_error: Option<Box<CommandError>>,
    },
    /// Consecutive commands on one list. With several `ops` the reply is [`Reply::PerCommand`].
    List {
        key: Key,
        ops: Vec<ListOp>,
    },
    /// Consecutive commands on one sorted set, with replies as for [`Self::List`].
    Sorted {
        key: Key,
        ops: Vec<SortedOp>,
    },
    Pop(Box<Pop>),
    Move(Box<Move>),
    /// `ZRANGESTORE`: [`Reply::Integer`].
    StoreRange {
        from: Key,
        to: Key,
        selection: Box<Selection>,
    },
    /// `BRAID.GROUP`: checks the type of the dead-letter key, then runs [`GroupOp::Policy`].
    Policy {
        key: Key,
        group: Bytes,
        changes: Vec<GroupSetting>,
    },
    /// Acknowledges up to `count` entries that reached the delivery limit: [`Reply::DeadLetters`].
    /// It must run in the transaction that appends them to their dead-letter stream.
    PopDeadLetters {
        route: Box<DeadLetterRoute>,
        count: u64,
    },
    /// Reads one page of the key's value: [`Reply::TransferPage`].
    Export {
        key: Key,
        from: RowName,
    },
    /// Sets `key` to the value that its transaction imported as `object_number`: [`Reply::Ok`].
    Install {
        key: Key,
        value_header: Box<ValueHeader>,
        object_number: Option<u64>,
    },
    /// Makes the next `count` commands and appends a `MULTI` block: [`Reply::Ok`]. If it fails,
    /// none of them has run, and each has the same error.
    Multi {
        count: u32,
    },
    /// `BRAID.TOUCH`, a logged write: [`Reply::Integer`], 1 if the key exists and 0 if not.
    #[cfg(feature = "next-version")]
    Touch {
        key: Key,
    },
}

/// A consumer group that has dead letters, and the `target` stream to move them to.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DeadLetterRoute {
    pub key: Key,
    pub group: Bytes,
    pub target: Key,
}

impl Command {
    /// Defers `error`, an argument error that Redis reports only after the key or group lookup.
    ///
    /// `self` is the command with a placeholder for the invalid argument. A read lists its streams
    /// up to and including the one with the invalid ID. `XDELEX` and `XACKDEL` keep their ID count.
    /// Where Redis checks only the key's type, use [`StreamOp::Len`].
    pub fn with_deferred_error(self, error: CommandError) -> Self {
        Self::Check { command: Box::new(self), deferred_error: Some(Box::new(error)) }
    }

    /// Collects [`CommandProperties::keys`].
    pub fn get_keys(&self) -> Vec<&Key> {
        self.properties().keys.iter().collect()
    }

    #[inline]
    pub fn access_mode(&self) -> CommandAccess {
        self.properties().access
    }

    /// Moves the ops of `next` into `self` if both use the same collection. Returns whether it did.
    pub fn try_merge(&mut self, next: &mut Self) -> bool {
        match self {
            Self::List { key, ops } => {
                if let Self::List { key: next_key, ops: next_ops } = next
                    && key == next_key
                {
                    ops.append(next_ops);
                    return true;
                }
            }
            Self::Sorted { key, ops } => {
                if let Self::Sorted { key: next_key, ops: next_ops } = next
                    && key == next_key
                {
                    ops.append(next_ops);
                    return true;
                }
            }
            Self::Partitions { .. }
            | Self::Stream { .. }
            | Self::Group { .. }
            | Self::Read(_)
            | Self::Key { .. }
            | Self::Delete(_)
            | Self::Exists(_)
            | Self::Rename(_)
            | Self::Copy(_)
            | Self::Scan(_)
            | Self::Keys { .. }
            | Self::DbSize { .. }
            | Self::Databases
            | Self::Flush { .. }
            | Self::ConfigGet(_)
            | Self::ConfigSet(_)
            | Self::Check { .. }
            | Self::Pop(_)
            | Self::Move(_)
            | Self::StoreRange { .. }
            | Self::Policy { .. }
            | Self::PopDeadLetters { .. }
            | Self::Export { .. }
            | Self::Install { .. }
            | Self::Multi { .. } => {}
            #[cfg(feature = "next-version")]
            Self::Touch { .. } => {}
        }
        false
    }

    /// Splits into one command per key, in order, for keys with different home shards. The replies
    /// are merged, except that a pop's parts run sequentially until one is non-empty. Returns
    /// `None` if the command cannot be split.
    pub fn split_by_key(&self) -> Option<Vec<Self>> {
        let split_keys = |keys: &[Key], build_part: fn(Vec<Key>) -> Self| {
            keys.iter().map(|key| build_part(vec![key.clone()])).collect()
        };
        match self {
            Self::Delete(keys) => Some(split_keys(keys, Self::Delete)),
            Self::Exists(keys) => Some(split_keys(keys, Self::Exists)),
            Self::Read(read) => {
                Some(read.split_by_source().map(|part| Self::Read(Box::new(part))).collect())
            }
            Self::Pop(pop) => {
                let build_part =
                    |key: &Key| Self::Pop(Box::new(Pop { keys: vec![key.clone()], ..**pop }));
                Some(pop.keys.iter().map(build_part).collect())
            }
            Self::Check { command, deferred_error } => {
                let parts = command.split_by_key()?;
                let last_index = parts.len().saturating_sub(1);
                let checks = parts.into_iter().enumerate().map(|(index, part)| Self::Check {
                    command: Box::new(part),
                    deferred_error: deferred_error.clone().filter(|_| index == last_index),
                });
                Some(checks.collect())
            }
            Self::Partitions { .. }
            | Self::Stream { .. }
            | Self::Group { .. }
            | Self::Key { .. }
            | Self::Rename(_)
            | Self::Copy(_)
            | Self::Scan(_)
            | Self::Keys { .. }
            | Self::DbSize { .. }
            | Self::Databases
            | Self::Flush { .. }
            | Self::ConfigGet(_)
            | Self::ConfigSet(_)
            | Self::List { .. }
            | Self::Sorted { .. }
            | Self::Move(_)
            | Self::StoreRange { .. }
            | Self::Policy { .. }
            | Self::PopDeadLetters { .. }
            | Self::Export { .. }
            | Self::Install { .. }
            | Self::Multi { .. } => None,
            #[cfg(feature = "next-version")]
            Self::Touch { .. } => None,
        }
    }

    /// Returns whether the command can change a stream's [`crate::Layout`].
    pub fn can_change_layout(&self) -> bool {
        self.properties().can_change_layout
    }
}
