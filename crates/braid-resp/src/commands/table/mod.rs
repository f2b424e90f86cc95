//! Command metadata, and command lookup by name.

mod builder;
mod rows;
#[cfg(test)]
mod tests;
mod usage;

use std::sync::LazyLock;

use braid_protocol::CommandError;
use futures_util::future::BoxFuture;

use super::{BlockingParseResult, Call, HandlerResult, ParseResult};
use crate::client::ClientContext;
use crate::codec::{Args, KeywordExt};
use crate::error;
pub use rows::COMMANDS;
pub use usage::{Argument, ArgumentKind};

pub struct CommandSpec {
    /// The lowercase name. A subcommand's name is `parent|name`.
    pub name: &'static str,
    /// The number of words in `name`: 2 for a subcommand, otherwise 1.
    pub name_word_count: u8,
    /// The argument count including the name, as in Redis. A negative value is a minimum.
    pub arity: i8,
    pub group: CommandGroup,
    pub permission: RequiredPermission,
    pub keys: KeySpec,
    pub dispatch: Dispatch,
    pub multi_policy: MultiPolicy,
    /// Whether a RESP2 client may send the command while it has subscriptions.
    pub is_allowed_in_subscriber_mode: bool,
    pub summary: &'static str,
    /// The argument syntax, in the notation that [`Argument::parse_usage`] reads.
    pub usage: &'static str,
}

/// The Redis command group, as reported by `COMMAND DOCS`.
#[derive(Clone, Copy)]
pub enum CommandGroup {
    Stream,
    Generic,
    String,
    List,
    SortedSet,
    Transactions,
    PubSub,
    Connection,
    Server,
    Cluster,
    Scripting,
}

impl CommandGroup {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Stream => "stream",
            Self::Generic => "generic",
            Self::String => "string",
            Self::List => "list",
            Self::SortedSet => "sorted-set",
            Self::Transactions => "transactions",
            Self::PubSub => "pubsub",
            Self::Connection => "connection",
            Self::Server => "server",
            Self::Cluster => "cluster",
            Self::Scripting => "scripting",
        }
    }

    pub fn acl_category(self) -> Option<&'static str> {
        match self {
            Self::Stream => Some("@stream"),
            Self::Generic => Some("@keyspace"),
            Self::String => Some("@string"),
            Self::List => Some("@list"),
            Self::SortedSet => Some("@sortedset"),
            Self::Transactions => Some("@transaction"),
            Self::PubSub => Some("@pubsub"),
            Self::Connection => Some("@connection"),
            Self::Scripting => Some("@scripting"),
            Self::Server | Self::Cluster => None,
        }
    }
}

/// The permission that a client needs to run a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequiredPermission {
    /// None: the command works before `AUTH`.
    NoAuth,
    /// Authentication only: the command accesses no data and no other connection.
    Login,
    Read,
    Write,
    Admin,
}

impl RequiredPermission {
    /// Returns the router's equivalent permission, or `None` if no grant is needed.
    pub fn to_router_permission(self) -> Option<braid_router::Permission> {
        match self {
            Self::NoAuth | Self::Login => None,
            Self::Read => Some(braid_router::Permission::Read),
            Self::Write => Some(braid_router::Permission::Write),
            Self::Admin => Some(braid_router::Permission::Admin),
        }
    }
}

/// Which of a command's arguments are keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeySpec {
    None,
    /// The first `n` arguments.
    First(u8),
    All,
    AllButLast,
    /// The argument at this index is the key count, and the keys follow it.
    Counted(u8),
    /// The first half of the arguments after `STREAMS`.
    Streams,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MultiPolicy {
    Queued,
    /// The command runs immediately.
    Immediate,
    /// The command discards the transaction, and runs immediately.
    Discards,
    /// The command fails, and the transaction continues.
    Fails,
    /// The command fails, and so does the following `EXEC`.
    Rejected,
}

#[derive(Clone, Copy)]
pub enum Dispatch {
    Handler(Handler),
    Multi,
    Exec,
    Discard,
}

#[derive(Clone, Copy)]
pub enum Handler {
    /// `XADD`, whose entry is added to a batch.
    Add,
    /// Parsed into a command for the router.
    Route(fn(&mut Call<'_>) -> ParseResult),
    /// Like `Route`, but the command may block.
    Blocking(fn(&mut Call<'_>) -> BlockingParseResult),
    /// `BRAID.PARTITIONS`, whose reply is encoded from the router's result and the key.
    Partitions,
    /// `SELECT`, which changes the database for the rest of its pipeline.
    Select,
    /// Handled locally, and depends only on its arguments.
    Echo(fn(&mut ClientContext<'_>, Call<'_>) -> HandlerResult),
    /// A local handler that changes no client state, so that its pipeline can continue.
    Publish(LocalHandler),
    /// Handled locally, after all earlier commands and before all later ones.
    Local(LocalHandler),
}

#[derive(Clone, Copy)]
pub enum LocalHandler {
    Sync(fn(&mut ClientContext<'_>, Call<'_>) -> HandlerResult),
    Async(for<'a> fn(&'a mut ClientContext<'_>, Call<'a>) -> BoxFuture<'a, HandlerResult>),
}

impl CommandSpec {
    /// The command's index in [`COMMANDS`].
    pub fn table_index(&self) -> usize {
        COMMANDS.element_offset(self).unwrap_or_default()
    }

    /// Returns the parent's name and the subcommand's name, or `None` for a top-level command.
    pub fn split_name(&self) -> Option<(&'static str, &'static str)> {
        self.name.split_once('|')
    }

    pub fn subcommands(&self) -> &'static [Self] {
        let following_specs = &COMMANDS[self.table_index() + 1..];
        let is_child =
            |spec: &&Self| spec.split_name().is_some_and(|(parent, _)| parent == self.name);
        &following_specs[..following_specs.iter().take_while(is_child).count()]
    }

    /// Whether the command's arity allows `arg_count` arguments after its name.
    #[inline]
    pub fn accepts_arg_count(&self, arg_count: usize) -> bool {
        let word_count = arg_count + usize::from(self.name_word_count);
        let arity = usize::from(self.arity.unsigned_abs());
        word_count == arity || (self.arity < 0 && word_count > arity)
    }

    #[inline]
    pub fn is_subcommand(&self) -> bool {
        self.name_word_count > 1
    }
}

/// The top-level commands, each with its subcommands, sorted by packed name.
static COMMAND_INDEX: LazyLock<Vec<(u128, &CommandSpec, &[CommandSpec])>> = LazyLock::new(|| {
    let top_level_specs = COMMANDS.iter().filter(|spec| !spec.is_subcommand());
    let build_row = |spec: &'static CommandSpec| {
        Some((pack_name(spec.name.as_bytes())?, spec, spec.subcommands()))
    };
    let mut index: Vec<_> = top_level_specs.filter_map(build_row).collect();
    index.sort_unstable_by_key(|row| row.0);
    index
});

/// Packs the lowercase `name` into one integer, so that two names compare in a single operation.
#[inline]
fn pack_name(name: &[u8]) -> Option<u128> {
    let push_byte = |packed: u128, byte: &u8| packed << 8 | u128::from(byte.to_ascii_lowercase());
    let is_packable = name.len() <= size_of::<u128>() && name.first() != Some(&0);
    is_packable.then(|| name.iter().fold(0, push_byte))
}

/// Looks up the command `name`, and consumes its subcommand from `args` if it has one. Also returns
/// the last word of the name, exactly as the client sent it.
#[inline]
pub fn resolve_command<'a>(
    name: &'a [u8],
    args: &mut Args<'a>,
) -> Result<(&'static CommandSpec, &'a [u8]), CommandError> {
    let index = &*COMMAND_INDEX;
    let row_index =
        pack_name(name).and_then(|name| index.binary_search_by_key(&name, |row| row.0).ok());
    let Some((_, command, subcommands)) = row_index.map(|position| index[position]) else {
        return Err(error::build_unknown_command_error(name, args.iter()));
    };
    if subcommands.is_empty() || args.is_empty() {
        return Ok((command, name));
    }
    let raw_name = args.take();
    let subcommand =
        subcommands.iter().find(|spec| raw_name.is_keyword(&spec.name[command.name.len() + 1..]));
    let build_error =
        || error::build_subcommand_error("unknown subcommand", raw_name, command.name);
    Ok((subcommand.ok_or_else(build_error)?, raw_name))
}

/// Finds a command by its full name, such as `xgroup|create`.
pub fn find_command(name: &[u8]) -> Option<&'static CommandSpec> {
    COMMANDS.iter().find(|spec| name.is_keyword(spec.name))
}
