//! The commands on strings.

use braid_protocol::command::{Set, SetIf, SetReplyFormat, Ttl};
use braid_protocol::{Key, Reply};
use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

use super::directory::{self, KeyRecord, Value};
use super::keys::{resolve_expiry, set_expiry};
use super::{build_error, build_wrong_type_error, to_integer_reply};
use crate::context::{Context, ExecutionError};

pub(super) fn get_string(
    cx: &mut Context<'_>,
    key: &Key,
    existing: Option<KeyRecord>,
    ttl: Ttl,
) -> Result<Reply, ExecutionError> {
    let reply = to_string_reply(existing.as_ref())?;
    match (existing, ttl) {
        (Some(record), Ttl::Set(expiry)) => {
            set_expiry(cx, key, record, Some(resolve_expiry(cx, expiry)))?;
        }
        (Some(record), Ttl::Clear) if record.metadata.expiry.is_some() => {
            set_expiry(cx, key, record, None)?;
        }
        _ => {}
    }
    Ok(reply)
}

/// Returns the reply that `GETEX` gives before it validates its expiry argument, if any.
pub(super) fn precheck_get(
    cx: &mut Context<'_>,
    key: &Key,
) -> Result<Option<Reply>, ExecutionError> {
    Ok(get_string_value(directory::find_record(cx, key)?.as_ref())?.is_none().then_some(Reply::Nil))
}

pub(super) fn get_and_delete_string(
    cx: &mut Context<'_>,
    key: &Key,
    existing: Option<KeyRecord>,
) -> Result<Reply, ExecutionError> {
    let reply = to_string_reply(existing.as_ref())?;
    existing.map(|record| directory::delete_key(cx, key, record)).transpose()?;
    Ok(reply)
}

pub(super) fn set_string(
    cx: &mut Context<'_>,
    key: &Key,
    existing: Option<KeyRecord>,
    set: &Set,
) -> Result<Reply, ExecutionError> {
    let previous = (set.reply_format == SetReplyFormat::Previous)
        .then(|| to_string_reply(existing.as_ref()))
        .transpose()?;
    let mut should_set = true;
    for condition in &set.only_if {
        should_set = should_set && evaluate_condition(condition, existing.as_ref())?;
    }
    if should_set {
        let expiry = match set.ttl {
            Ttl::Clear => None,
            Ttl::Keep => existing.as_ref().and_then(|record| record.metadata.expiry),
            Ttl::Set(expiry) => Some(resolve_expiry(cx, expiry)),
        };
        if set.ttl != Ttl::Keep
            && expiry.is_some_and(|expiry| expiry.age_ms(cx.leader_context) >= 0)
        {
            existing.map(|record| directory::delete_key(cx, key, record)).transpose()?;
        } else {
            directory::replace_value(
                cx,
                key,
                existing,
                (Value::String(set.value.clone()), expiry),
            )?;
        }
    }
    Ok(previous.unwrap_or(match set.reply_format {
        SetReplyFormat::Flag => to_integer_reply(should_set),
        _ if should_set => Reply::Ok,
        _ => Reply::Nil,
    }))
}

pub(super) fn increment_integer(
    cx: &mut Context<'_>,
    key: &Key,
    existing: Option<KeyRecord>,
    delta: i64,
) -> Result<Reply, ExecutionError> {
    let old_value =
        get_string_value(existing.as_ref())?.map_or(Some(0), |bytes| parse_integer(bytes));
    let old_value =
        old_value.ok_or_else(|| build_error("value is not an integer or out of range"))?;
    let new_value = old_value
        .checked_add(delta)
        .ok_or_else(|| build_error("increment or decrement would overflow"))?;
    let expiry = existing.as_ref().and_then(|record| record.metadata.expiry);
    directory::replace_value(
        cx,
        key,
        existing,
        (Value::String(new_value.to_string().into()), expiry),
    )?;
    Ok(Reply::Integer(new_value))
}

fn evaluate_condition(
    condition: &SetIf,
    existing: Option<&KeyRecord>,
) -> Result<bool, ExecutionError> {
    let matches_digest = |digest: &Bytes| match get_string_value(existing)? {
        None => Ok(false),
        Some(_) if digest.len() != 16 => {
            Err(build_error("must be exactly 16 hexadecimal characters"))
        }
        Some(bytes) => {
            Ok(digest.eq_ignore_ascii_case(format!("{:016x}", xxh3_64(bytes)).as_bytes()))
        }
    };
    Ok(match condition {
        SetIf::Missing => existing.is_none(),
        SetIf::Present => existing.is_some(),
        SetIf::Equal(value) => get_string_value(existing)? == Some(value),
        SetIf::NotEqual(value) => get_string_value(existing)? != Some(value),
        SetIf::DigestEqual(digest) => matches_digest(digest)?,
        SetIf::DigestNotEqual(digest) => !matches_digest(digest)?,
    })
}

fn get_string_value(existing: Option<&KeyRecord>) -> Result<Option<&Bytes>, ExecutionError> {
    match existing.map(|record| &record.value) {
        None => Ok(None),
        Some(Value::String(bytes)) => Ok(Some(bytes)),
        Some(_) => Err(build_wrong_type_error()),
    }
}

fn to_string_reply(existing: Option<&KeyRecord>) -> Result<Reply, ExecutionError> {
    Ok(get_string_value(existing)?.cloned().map_or(Reply::Nil, Reply::Bytes))
}

/// Parses only the canonical decimal form: no plus sign, padding or `-0`.
fn parse_integer(bytes: &[u8]) -> Option<i64> {
    let number: i64 = str::from_utf8(bytes).ok()?.parse().ok()?;
    (number.to_string().as_bytes() == bytes).then_some(number)
}
