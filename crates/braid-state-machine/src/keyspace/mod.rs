//! The keyspace of one home shard, and the Redis command semantics for it.
//!
//! Invariant: a rejected command has no effect, except that it may expire the keys it accesses.

mod collection;
mod config;
mod deletion;
mod directory;
mod flush;
mod group;
mod invariants;
mod keys;
mod reclamation;
mod stream;
mod strings;
mod timers;
mod value_transfer;

use std::ops::ControlFlow::{self, Break, Continue};

use braid_protocol::command::{KeyOp, MultiKeyCommand, StreamOp};
use braid_protocol::{Command, CommandError, ErrorCode, Output, Reply};
use bytes::Bytes;

pub(crate) use deletion::schedule_deletion;
pub(crate) use directory::{find_object_id, is_modified_since};
pub(crate) use group::list_dead_letter_routes;
pub(crate) use invariants::{assert_invariants, assert_locked_keys_unchanged};
pub(crate) use keys::delete_keys;
pub use reclamation::MAX_RECLAMATION_BACKLOG;
pub(crate) use reclamation::{count_reclamation_tasks, run_reclamation_step};
pub use stream::COMPACTION_DELAY;
pub(crate) use stream::{
    add_entries, apply_compactions, has_keep_unread, list_compaction_tasks, load_layout,
};
pub(crate) use value_transfer::import_row;

use self::collection::{list, sorted_set};
use self::stream::Stream;
use crate::context::{Context, ExecutionError};
use crate::rows::objects::ObjectId;
use crate::{StoreError, release_0_1};

/// `Continue` with a command's target, or `Break` with its final reply if the target is missing.
type Lookup<T> = Result<ControlFlow<Reply, T>, ExecutionError>;

/// Returns whether a transaction owns an object, so that a tick must not modify it.
pub(crate) type ObjectLockCheck = fn(&Context<'_>, ObjectId) -> Result<bool, StoreError>;

/// The maximum number of rows that one tick processes for each maintenance task.
const MAX_ROWS_PER_TICK: usize = 2048;

pub(crate) fn execute_command(
    cx: &mut Context<'_>,
    command: &Command,
) -> Result<Output, ExecutionError> {
    let reply = match command {
        Command::Stream { key, op } => match stream::look_up_stream(cx, key, op)? {
            Continue(target) => return stream::execute_stream_op(cx, target, op),
            Break(reply) => reply,
        },
        Command::Group { key, group: name, op } => match group::look_up_group(cx, key, name, op)? {
            Continue(target) => return group::execute_group_op(cx, target, name, op),
            Break(reply) => reply,
        },
        Command::Read(read) => return stream::read_streams(cx, read),
        Command::Partitions { key } => stream::describe_partitions(cx, key)?,
        Command::Key { key, op } => keys::execute_key_op(cx, key, op)?,
        Command::Delete(key_list) => keys::delete_keys(cx, key_list)?,
        Command::Exists(key_list) => keys::count_existing_keys(cx, key_list)?,
        Command::Rename(transfer) => keys::rename_or_copy(cx, transfer, true)?,
        Command::Copy(transfer) => keys::rename_or_copy(cx, transfer, false)?,
        Command::List { key, ops } => list::execute_list_ops(cx, key, ops)?,
        Command::Sorted { key, ops } => sorted_set::execute_sorted_set_ops(cx, key, ops)?,
        Command::Pop(pop) => collection::pop_first_non_empty(cx, pop)?,
        Command::Move(list_move) => {
            execute_multi_key_command(cx, MultiKeyCommand::Move(list_move))?
        }
        Command::StoreRange { from, to, selection } => {
            execute_multi_key_command(cx, MultiKeyCommand::StoreRange { from, to, selection })?
        }
        Command::Policy { key, group, changes } => {
            execute_multi_key_command(cx, MultiKeyCommand::Policy { key, group, changes })?
        }
        Command::PopDeadLetters { route, count } => {
            return Ok(group::pop_dead_letters(cx, route, *count)?);
        }
        Command::Export { key, from } => return value_transfer::export_page(cx, key, from),
        Command::Install { key, value_header, object_number } => {
            value_transfer::install_value(cx, key, value_header, *object_number)?
        }
        Command::Multi { .. } => Reply::Ok,
        Command::Scan(scan) => directory::scan_keys(cx, scan)?,
        Command::Keys { db, pattern } => directory::find_matching_keys(cx, *db, pattern)?,
        Command::DbSize { db } => to_integer_reply(directory::load_database_stats(cx, *db)?.keys),
        Command::Databases => directory::list_databases(cx)?,
        Command::Flush { db } => flush::flush_databases(cx, *db)?,
        Command::ConfigGet(settings) => config::get_config(cx, settings)?,
        Command::ConfigSet(values) => config::set_config(cx, values)?,
        #[cfg(feature = "next-version")]
        Command::Touch { key } => keys::count_existing_keys(cx, std::slice::from_ref(key))?,
        Command::Check { command, deferred_error } => {
            match (precheck_command(cx, command)?, deferred_error) {
                (Some(reply), _) => reply,
                (None, Some(error)) => return Err(CommandError::clone(error).into()),
                (None, None) => Reply::Ok,
            }
        }
    };
    Ok(reply.into())
}

fn execute_multi_key_command(
    cx: &mut Context<'_>,
    command: MultiKeyCommand<'_>,
) -> Result<Reply, ExecutionError> {
    let read_results = command
        .plan_reads()
        .into_iter()
        .map(|read| split_store_error(execute_command(cx, &read).map(|output| output.reply)));
    let action = command.plan_effects(read_results.collect::<Result<_, _>>()?)?;
    let mut last_reply = Reply::Ok;
    for effect in &action.effects {
        last_reply = execute_command(cx, effect)?.reply;
    }
    Ok(action.reply.unwrap_or(last_reply))
}

/// Separates a command error, which is returned to the client, from a store error.
pub(crate) fn split_store_error<T>(
    result: Result<T, ExecutionError>,
) -> Result<Result<T, CommandError>, StoreError> {
    match result {
        Ok(value) => Ok(Ok(value)),
        Err(ExecutionError::Rejected(error)) => Ok(Err(error)),
        Err(ExecutionError::Store(error)) => Err(error),
    }
}

/// Runs only the lookups of `command`. Returns its reply if they alone determine it.
fn precheck_command(
    cx: &mut Context<'_>,
    command: &Command,
) -> Result<Option<Reply>, ExecutionError> {
    Ok(match command {
        Command::Stream { key, op: StreamOp::Len } => Stream::open(cx, key).map(|_| None)?,
        Command::Key { key, op: KeyOp::Get { .. } } => strings::precheck_get(cx, key)?,
        Command::Stream { key, op } => stream::look_up_stream(cx, key, op)?.break_value(),
        Command::Group { key, group, op } => {
            group::look_up_group(cx, key, group, op)?.break_value()
        }
        Command::Read(read) => stream::validate_read(cx, read).map(|()| None)?,
        Command::Rename(transfer) | Command::Copy(transfer) => {
            keys::validate_destination(cx, transfer).map(|()| None)?
        }
        Command::List { key, ops } => list::precheck_list_ops(cx, key, ops)?,
        Command::Pop(pop) => {
            collection::find_first_non_empty(cx, pop)?.is_none().then_some(Reply::NilArray)
        }
        Command::Partitions { .. }
        | Command::Key { .. }
        | Command::Delete(_)
        | Command::Exists(_)
        | Command::Scan(_)
        | Command::Keys { .. }
        | Command::DbSize { .. }
        | Command::Databases
        | Command::Flush { .. }
        | Command::ConfigGet(_)
        | Command::ConfigSet(_)
        | Command::Check { .. }
        | Command::Sorted { .. }
        | Command::Move(_)
        | Command::StoreRange { .. }
        | Command::Policy { .. }
        | Command::PopDeadLetters { .. }
        | Command::Export { .. }
        | Command::Install { .. }
        | Command::Multi { .. } => None,
        #[cfg(feature = "next-version")]
        Command::Touch { .. } => None,
    })
}

/// Runs a bounded amount of expiry and timer work. Writes nothing if none is due.
pub(crate) fn run_tick(
    cx: &mut Context<'_>,
    is_object_locked: ObjectLockCheck,
) -> Result<(), StoreError> {
    directory::expire_due_keys(cx)?;
    stream::expire_idempotency(cx, is_object_locked)?;
    timers::run_due_timers(cx)?;
    if release_0_1::deletes_rows_eagerly(cx.leader_context) {
        deletion::delete_oldest_objects(cx)?;
    }
    Ok(())
}

fn to_integer_reply(count: impl TryInto<i64>) -> Reply {
    Reply::Integer(count.try_into().unwrap_or(i64::MAX))
}

fn build_wrong_type_error() -> ExecutionError {
    CommandError::new(
        ErrorCode::WrongType,
        "Operation against a key holding the wrong kind of value",
    )
    .into()
}

fn build_error(message: &'static str) -> ExecutionError {
    CommandError::from_message(message).into()
}

fn build_no_such_key_error() -> ExecutionError {
    CommandError::no_such_key().into()
}

/// Concatenates `parts` into an error message. As in Redis, each is truncated at its first NUL.
fn join_message_parts(parts: &[&[u8]]) -> Bytes {
    parts.iter().flat_map(|part| part.iter().copied().take_while(|&byte| byte != 0)).collect()
}
