//! The properties of each [`Command`] variant.

use super::CommandAccess::{Poll, Pop, Read, Remove, Write};
use super::{
    CommandAccess, CommandKeys, CommandProperties as Properties, CrossShardPlan, KeyPermissions,
    ReplySize,
};
use crate::command::{self, BlockingCommand, GroupSetting, MultiKeyCommand, Transfer};
use crate::{Command, Key, Permission};

impl Command {
    #[inline]
    pub fn properties(&self) -> Properties<'_> {
        match self {
            Self::Partitions { key } => Properties::for_key(Read, key),
            Self::Stream { key, op } => op.get_properties(key),
            Self::Group { key, group, op } => op.get_properties(key, group),
            Self::Read(read) => describe_read(read),
            Self::Key { key, op } => op.get_properties(key),
            Self::Delete(keys) => {
                Properties::new(Remove, CommandKeys::from_slice(keys)).with_blind_write()
            }
            Self::Exists(keys) => Properties::new(Read, CommandKeys::from_slice(keys)),
            // Within a shard it only moves data. Across shards it becomes an `Install`.
            Self::Rename(transfer) => Properties {
                length_limited_keys: CommandKeys::from_key(&transfer.to),
                ..describe_transfer(transfer, true)
            },
            Self::Copy(transfer) => describe_transfer(transfer, false).with_added_data(),
            Self::Scan(_) | Self::Keys { .. } => Properties {
                lists_key_names: true,
                reply_size: ReplySize::Values,
                ..describe_keyless(Read, Permission::Read)
            },
            Self::DbSize { .. } => describe_keyless(Read, Permission::Read),
            // Returns only counts, which `INFO` shows to any user.
            Self::Databases => Properties::new(Read, CommandKeys::NONE),
            Self::Flush { .. } => describe_keyless(Remove, Permission::Admin),
            Self::ConfigGet(_) => describe_keyless(Read, Permission::Admin),
            Self::ConfigSet(_) => Properties {
                conflicts_with_all_locks: true,
                ..describe_keyless(Write, Permission::Admin)
            },
            Self::Check { command, .. } => describe_check(command),
            Self::List { key, ops } => {
                Properties::from_merged_ops(key, ops.iter().map(|op| op.get_properties(key)))
            }
            Self::Sorted { key, ops } => {
                Properties::from_merged_ops(key, ops.iter().map(|op| op.get_properties(key)))
            }
            Self::Pop(pop) => Properties {
                cross_shard_plan: CrossShardPlan::FirstNonEmpty,
                blocking: Some(BlockingCommand::Pop(pop)),
                reply_size: ReplySize::Values,
                ..Properties::new(Pop, CommandKeys::from_slice(&pop.keys))
            },
            // Within a shard it only moves data. Across shards it becomes a push.
            Self::Move(list_move) => Properties {
                length_limited_keys: CommandKeys::from_key(&list_move.to),
                cross_shard_plan: CrossShardPlan::MultiKey(MultiKeyCommand::Move(list_move)),
                blocking: Some(BlockingCommand::Move(list_move)),
                ..Properties::new(Pop, CommandKeys::from_pair(&list_move.from, &list_move.to))
                    .with_source_permissions(KeyPermissions::ReadWrite)
            },
            Self::StoreRange { from, to, selection } => Properties {
                cross_shard_plan: CrossShardPlan::MultiKey(MultiKeyCommand::StoreRange {
                    from,
                    to,
                    selection,
                }),
                ..Properties::new(Write, CommandKeys::from_pair(from, to))
                    .with_source_permissions(KeyPermissions::Read)
                    .with_added_data()
            },
            Self::Policy { key, group, changes } => describe_policy(key, group, changes),
            Self::PopDeadLetters { route, .. } => {
                Properties::for_key(Remove, &route.key).with_global_permission(Permission::Admin)
            }
            Self::Export { key, .. } => {
                Properties::for_key(Read, key).with_global_permission(Permission::Admin)
            }
            Self::Install { key, .. } => Properties::for_key(Write, key)
                .with_global_permission(Permission::Admin)
                .with_added_data(),
            // The router sends it to the home shard of its block.
            Self::Multi { .. } => Properties::new(Read, CommandKeys::NONE),
            #[cfg(feature = "next-version")]
            Self::Touch { key } => Properties {
                min_version: crate::ClusterVersion::NEXT,
                ..Properties::for_key(Write, key)
            },
        }
    }
}

#[inline]
fn describe_keyless<'a>(access: CommandAccess, permission: Permission) -> Properties<'a> {
    Properties::new(access, CommandKeys::NONE).with_global_permission(permission)
}

#[inline]
fn describe_read(read: &command::Read) -> Properties<'_> {
    let access = if read.reader.is_some() { Poll } else { Read };
    Properties {
        blocking: Some(BlockingCommand::Read(read)),
        reply_size: ReplySize::Entries { count: read.count },
        ..Properties::new(access, CommandKeys::from_sources(&read.sources))
    }
}

#[inline]
fn describe_transfer(transfer: &Transfer, is_rename: bool) -> Properties<'_> {
    let access = if is_rename { Remove } else { Write };
    Properties {
        cross_shard_plan: CrossShardPlan::Transfer { transfer, is_rename },
        can_change_layout: true,
        // A copy has the source's consumer groups, which could write to their dead-letter streams.
        ..Properties::new(access, CommandKeys::from_pair(&transfer.from, &transfer.to))
            .with_source_permissions(KeyPermissions::ReadWrite)
    }
}

/// A check only reads, but its result discloses as much as `command` would.
fn describe_check(command: &Command) -> Properties<'_> {
    let Properties { keys, permissions, min_version, .. } = command.properties();
    Properties { permissions, min_version, ..Properties::new(Read, keys) }
}

#[inline]
fn describe_policy<'a>(
    key: &'a Key,
    group: &'a bytes::Bytes,
    changes: &'a [GroupSetting],
) -> Properties<'a> {
    let keys = CommandKeys::from_policy(key, changes);
    let properties = match changes.is_empty() {
        true => Properties::new(Read, keys),
        false => Properties::new(Write, keys).with_source_permissions(KeyPermissions::ReadWrite),
    };
    let command = MultiKeyCommand::Policy { key, group, changes };
    Properties { cross_shard_plan: CrossShardPlan::MultiKey(command), ..properties }
}
