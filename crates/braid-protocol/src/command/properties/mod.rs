//! The table of command properties: keys, permissions, effects and minimum cluster version.
//!
//! No match in this module has a wildcard arm, so a new command or operation does not compile
//! until it is classified. Nothing here allocates.

mod keys;
mod operations;
mod permissions;
mod table;

use bytes::Bytes;

pub use keys::CommandKeys;
use permissions::{KeyPermissions, RequiredPermissions};

use super::{BlockingCommand, MultiKeyCommand, Transfer};
use crate::{ClusterVersion, Key, Permission};

/// What routers, front ends and shards need to know about a command without running it.
#[derive(Clone, Copy, Debug)]
pub struct CommandProperties<'a> {
    /// If empty, the command runs at every home shard and the replies are merged.
    pub keys: CommandKeys<'a>,
    /// The keys that the key length limit applies to. Any existing key can be read and deleted.
    pub length_limited_keys: CommandKeys<'a>,
    permissions: RequiredPermissions,
    pub access: CommandAccess,
    pub disk_usage: DiskUsage<'a>,
    pub cross_shard_plan: CrossShardPlan<'a>,
    /// Set if the command can wait for data.
    pub blocking: Option<BlockingCommand<'a>>,
    pub reply_size: ReplySize,
    /// The command can change a stream's [`crate::Layout`].
    pub can_change_layout: bool,
    /// The reply lists key names, which must be filtered by the caller's read permission.
    pub lists_key_names: bool,
    /// The command can change the result of any prepared step, so it waits for every lock.
    pub conflicts_with_all_locks: bool,
    /// The oldest cluster version in which every node can decode and apply the command.
    pub min_version: ClusterVersion,
}

/// A command's access mode, which determines how it is sent to the home shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CommandAccess {
    /// Makes no client-requested change, so it is safe to retry.
    Read,
    /// Writes only if its result is non-empty, so it is tried as a query first.
    Poll,
    /// A poll that removes the items that it returns.
    Pop,
    Write,
    /// Acknowledges or removes, so it waits for the connection's earlier writes.
    Remove,
}

impl CommandAccess {
    pub fn is_removal(self) -> bool {
        matches!(self, Self::Pop | Self::Remove)
    }

    /// Returns the combined access mode of two commands.
    pub fn combine_with(self, other: Self) -> Self {
        match self.max(other) {
            Self::Write if self.is_removal() || other.is_removal() => Self::Remove,
            strongest => strongest,
        }
    }
}

/// When a command adds data, so that a shard with a full disk rejects it. Replicas evaluate this
/// when they apply the log, so a change for an existing command needs a [`crate::RuleVersion`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskUsage<'a> {
    /// Reads, removals, fixed-size updates, and the commands that drain a queue.
    Never,
    Always,
    IfStreamMissing(&'a Key),
    IfGroupMissing {
        key: &'a Key,
        group: &'a Bytes,
    },
}

/// How a router runs a command that has several home shards.
#[derive(Clone, Copy, Debug)]
pub enum CrossShardPlan<'a> {
    /// The parts from [`crate::Command::split_by_key`] run concurrently, and their replies are
    /// merged. A command without keys runs unchanged at every home shard.
    Concurrent,
    /// The parts run sequentially, until one has a non-empty result.
    FirstNonEmpty,
    /// A transaction runs the reads, and then the effects.
    MultiKey(MultiKeyCommand<'a>),
    /// A transaction exports the source's value, and installs it at the destination.
    Transfer { transfer: &'a Transfer, is_rename: bool },
}

/// Whether a reply can be much larger than its request, and what it then contains.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplySize {
    Small,
    /// A range of up to `count` entries per stream. `None` means unlimited.
    Entries {
        count: Option<u64>,
    },
    /// Claimed entries, or a report on a stream or a consumer group.
    StreamState,
    /// Strings, list items, sorted set members or key names.
    Values,
}

impl<'a> CommandProperties<'a> {
    /// Yields each required permission, in the order to check them. It applies to the given key,
    /// or to the user as a whole if the key is `None`.
    #[inline]
    pub fn iter_required_permissions(
        &self,
    ) -> impl Iterator<Item = (Permission, Option<&'a Key>)> + use<'a> {
        self.permissions.iter_for_keys(self.keys)
    }

    /// Returns the properties of a command that reads `keys`, or writes them and discloses data.
    #[inline]
    fn new(access: CommandAccess, keys: CommandKeys<'a>) -> Self {
        let key_permissions = match access {
            CommandAccess::Read => KeyPermissions::Read,
            CommandAccess::Poll
            | CommandAccess::Pop
            | CommandAccess::Write
            | CommandAccess::Remove => KeyPermissions::ReadWrite,
        };
        Self {
            keys,
            length_limited_keys: match access == CommandAccess::Write {
                true => keys,
                false => CommandKeys::NONE,
            },
            permissions: RequiredPermissions::for_all_keys(key_permissions),
            access,
            disk_usage: DiskUsage::Never,
            cross_shard_plan: CrossShardPlan::Concurrent,
            blocking: None,
            reply_size: ReplySize::Small,
            can_change_layout: false,
            lists_key_names: false,
            conflicts_with_all_locks: false,
            // The first version with rolling upgrades. A newer command overrides it.
            min_version: ClusterVersion::V4,
        }
    }

    #[inline]
    fn for_key(access: CommandAccess, key: &'a Key) -> Self {
        Self::new(access, CommandKeys::from_key(key))
    }

    /// Marks a blind write, whose reply discloses no stored data, so it needs no read permission.
    #[inline]
    fn with_blind_write(self) -> Self {
        Self { permissions: RequiredPermissions::for_all_keys(KeyPermissions::Write), ..self }
    }

    /// Requires `source` for the first key, and the write permission for the others.
    #[inline]
    fn with_source_permissions(self, source: KeyPermissions) -> Self {
        Self { permissions: RequiredPermissions::for_source(source), ..self }
    }

    /// Requires `permission` of the user, instead of permissions for the keys.
    #[inline]
    fn with_global_permission(self, permission: Permission) -> Self {
        Self { permissions: RequiredPermissions::for_user(permission), ..self }
    }

    #[inline]
    fn with_added_data(self) -> Self {
        Self { disk_usage: DiskUsage::Always, ..self }
    }

    #[inline]
    fn with_reply_size(self, reply_size: ReplySize) -> Self {
        Self { reply_size, ..self }
    }

    /// Combines the properties of consecutive operations on the list or sorted set at `key`.
    #[inline]
    fn from_merged_ops(key: &'a Key, ops: impl Iterator<Item = Self>) -> Self {
        let merged = ops.reduce(|merged, op| Self {
            permissions: merged.permissions.combine_with(op.permissions),
            disk_usage: match merged.disk_usage == DiskUsage::Never {
                true => op.disk_usage,
                false => merged.disk_usage,
            },
            reply_size: match merged.reply_size == ReplySize::Small {
                true => op.reply_size,
                false => merged.reply_size,
            },
            length_limited_keys: match merged.length_limited_keys.iter().next() {
                Some(_) => merged.length_limited_keys,
                None => op.length_limited_keys,
            },
            min_version: merged.min_version.max(op.min_version),
            ..Self::for_key(merged.access.combine_with(op.access), key)
        });
        merged.unwrap_or_else(|| Self::for_key(CommandAccess::Read, key))
    }
}
