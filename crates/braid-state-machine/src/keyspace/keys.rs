//! The commands on keys of any type.

use braid_protocol::command::{ExpireIf, Expiry, KeyOp, TimeUnit, Transfer};
use braid_protocol::{CommandError, Key, Reply};

use super::directory::{self, KeyMetadata, KeyRecord, Value};
use super::group::ConsumerGroup;
use super::stream::Stream;
use super::{split_store_error, strings, to_integer_reply, value_transfer};
use crate::context::{Context, ExecutionError};
use crate::rows::Timestamp;
use crate::{StoreError, release_0_1};

pub(super) fn execute_key_op(
    cx: &mut Context<'_>,
    key: &Key,
    op: &KeyOp,
) -> Result<Reply, ExecutionError> {
    let existing = directory::find_record(cx, key)?;
    let build_time_reply = |unit: TimeUnit, get_ms: &dyn Fn(Timestamp) -> i64| {
        Reply::Integer(match (existing.as_ref().map(|record| record.metadata.expiry), unit) {
            (None, _) => -2,
            (Some(None), _) => -1,
            (Some(Some(expiry)), TimeUnit::Milliseconds) => get_ms(expiry),
            (Some(Some(expiry)), TimeUnit::Seconds) => {
                ((get_ms(expiry) as u64 + 500) / 1000) as i64
            }
        })
    };
    Ok(match op {
        KeyOp::Type => Reply::ValueType(existing.map(|record| record.value.value_type())),
        KeyOp::TimeToLive(unit) => {
            build_time_reply(*unit, &|expiry| -expiry.age_ms(cx.leader_context))
        }
        KeyOp::ExpireTime(unit) => build_time_reply(*unit, &|expiry| expiry.unix_ms),
        KeyOp::MemoryUsage => match existing {
            None => Reply::Nil,
            Some(record) => to_integer_reply(estimate_memory_usage(cx, key, &record)?),
        },
        KeyOp::Expire { expiry, only_if } => {
            let expiry = resolve_expiry(cx, *expiry);
            let record = existing
                .filter(|record| is_expiry_allowed(*only_if, record.metadata.expiry, expiry));
            to_integer_reply(
                record
                    .map(|record| set_expiry(cx, key, record, Some(expiry)))
                    .transpose()?
                    .is_some(),
            )
        }
        KeyOp::Persist => {
            let record = existing.filter(|record| record.metadata.expiry.is_some());
            to_integer_reply(
                record.map(|record| set_expiry(cx, key, record, None)).transpose()?.is_some(),
            )
        }
        KeyOp::Get { ttl } => strings::get_string(cx, key, existing, *ttl)?,
        KeyOp::GetDelete => strings::get_and_delete_string(cx, key, existing)?,
        KeyOp::Set(set) => strings::set_string(cx, key, existing, set)?,
        KeyOp::Increment(delta) => strings::increment_integer(cx, key, existing, *delta)?,
    })
}

pub(super) fn resolve_expiry(cx: &Context<'_>, expiry: Expiry) -> Timestamp {
    match expiry {
        Expiry::InMs(ms) => Timestamp::from_leader_context(cx.leader_context).saturating_add_ms(ms),
        Expiry::AtUnixMs(ms) => Timestamp::from_unix_ms(ms, cx.leader_context),
    }
}

/// Sets or clears the expiry of `key`. An `expiry` that is not in the future deletes the key.
pub(super) fn set_expiry(
    cx: &mut Context<'_>,
    key: &Key,
    mut record: KeyRecord,
    expiry: Option<Timestamp>,
) -> Result<(), StoreError> {
    if expiry.is_some_and(|expiry| expiry.age_ms(cx.leader_context) >= 0) {
        return directory::delete_key(cx, key, record);
    }
    let old_metadata =
        std::mem::replace(&mut record.metadata, KeyMetadata { expiry, modified_index: cx.index });
    directory::write_record(cx, key, Some(old_metadata), record)
}

fn is_expiry_allowed(only_if: ExpireIf, old: Option<Timestamp>, new: Timestamp) -> bool {
    match old {
        None => !only_if.has_expiry && !only_if.is_later,
        Some(old) => {
            !only_if.is_persistent
                && (!only_if.is_later || new.unix_ms > old.unix_ms)
                && (!only_if.is_earlier || new.unix_ms < old.unix_ms)
        }
    }
}

fn estimate_memory_usage(
    cx: &Context<'_>,
    key: &Key,
    record: &KeyRecord,
) -> Result<u64, StoreError> {
    const KEY_ROW_BYTES: u64 = 32;
    let value_bytes = match &record.value {
        Value::String(value) => value.len() as u64,
        Value::Stream(header) => header.size_bytes(),
        Value::List(header) | Value::SortedSet(header) => header.load_size_bytes(cx.store)?,
    };
    Ok(KEY_ROW_BYTES + key.name.len() as u64 + value_bytes)
}

pub(crate) fn delete_keys(cx: &mut Context<'_>, keys: &[Key]) -> Result<Reply, StoreError> {
    let mut deleted_count: usize = 0;
    for key in keys {
        if let Some(record) = directory::find_record(cx, key)? {
            directory::delete_key(cx, key, record)?;
            deleted_count += 1;
        }
    }
    Ok(to_integer_reply(deleted_count))
}

pub(super) fn count_existing_keys(cx: &mut Context<'_>, keys: &[Key]) -> Result<Reply, StoreError> {
    let counts = keys.iter().map(|key| Ok(usize::from(directory::find_record(cx, key)?.is_some())));
    counts.sum::<Result<usize, StoreError>>().map(to_integer_reply)
}

/// Rejects renaming or copying a stream to one of its dead-letter keys, because it would then
/// redeliver its own dead letters indefinitely.
pub(super) fn validate_destination(
    cx: &mut Context<'_>,
    transfer: &Transfer,
) -> Result<(), ExecutionError> {
    if !release_0_1::allows_transfer_to_dead_letter_key(cx.leader_context)
        && let Ok(Some(stream)) = split_store_error(Stream::open(cx, &transfer.from))?
        && let Some((name, _)) = ConsumerGroup::load_all(cx, &stream)?
            .into_iter()
            .find(|(_, group)| group.dead_letter_key() == Some(&transfer.to))
    {
        return Err(CommandError::from_message(format!(
            "DEAD-LETTER must name another key than the stream itself, and the destination is the \
             DEAD-LETTER key of group '{}'",
            name.escape_ascii()
        ))
        .into());
    }
    Ok(())
}

/// Implements `RENAME` if `is_rename` is set, and `COPY` otherwise.
pub(super) fn rename_or_copy(
    cx: &mut Context<'_>,
    transfer: &Transfer,
    is_rename: bool,
) -> Result<Reply, ExecutionError> {
    let Transfer { from, to, .. } = transfer;
    let (source, target) = (directory::find_record(cx, from)?, directory::find_record(cx, to)?);
    let (should_transfer, reply) =
        transfer.plan_transfer(is_rename, source.is_some(), target.is_some())?;
    let Some(mut record) = source.filter(|_| should_transfer) else { return Ok(reply) };
    validate_destination(cx, transfer)?;
    if is_rename {
        directory::unlink_key(cx, from, record.metadata)?;
        cx.notify_readers(from);
    } else {
        record.value = value_transfer::copy_value(cx, record.value)?;
    }
    directory::replace_value(cx, to, target, (record.value, record.metadata.expiry))?;
    Ok(reply)
}
