//! Parsers for the string commands, which clients use for locks, offsets and counters.

use std::mem::discriminant;

use braid_protocol::command::TimeUnit::{Milliseconds, Seconds};
use braid_protocol::command::{KeyOp, Set, SetIf, SetReplyFormat, Ttl};
use braid_protocol::{Command, CommandError, Key};

use super::key::expiry::{ExpiryFormat, build_invalid_time_error};
use super::{Call, ParseResult, defer_parse_error, require_integer};
use crate::error;

pub fn get(call: &mut Call<'_>) -> ParseResult {
    call.build_key_command(KeyOp::Get { ttl: Ttl::Keep })
}

pub fn getdel(call: &mut Call<'_>) -> ParseResult {
    call.build_key_command(KeyOp::GetDelete)
}

pub fn getex(call: &mut Call<'_>) -> ParseResult {
    let (key, mut option) = (call.take_key(), TtlOption::None);
    while option.parse_option(call, "persist") {}
    call.expect_end()?;
    let ttl = option.into_ttl(call, Ttl::Keep, Ttl::Clear);
    defer_parse_error(|ttl| Command::Key { key, op: KeyOp::Get { ttl } }, ttl, || Ttl::Keep)
}

pub fn set(call: &mut Call<'_>) -> ParseResult {
    let (key, mut set) = (call.take_key(), Set { value: call.take_bytes(), ..Set::default() });
    let mut option = TtlOption::None;
    while !call.is_empty() {
        if call.take_keyword("get") {
            set.reply_format = SetReplyFormat::Previous;
        } else if let Some(condition) = parse_condition(call) {
            add_condition(&mut set.only_if, condition)?;
        } else if !option.parse_option(call, "keepttl") {
            return Err(error::build_syntax_error());
        }
    }
    set.ttl = option.into_ttl(call, Ttl::Clear, Ttl::Keep)?;
    build_set_command(key, set)
}

pub fn setnx(call: &mut Call<'_>) -> ParseResult {
    let (only_if, reply_format) = (vec![SetIf::Missing], SetReplyFormat::Flag);
    build_set_command(
        call.take_key(),
        Set { value: call.take_bytes(), only_if, reply_format, ttl: Ttl::Clear },
    )
}

pub fn getset(call: &mut Call<'_>) -> ParseResult {
    build_set_command(
        call.take_key(),
        Set { value: call.take_bytes(), reply_format: SetReplyFormat::Previous, ..Set::default() },
    )
}

pub fn setex(call: &mut Call<'_>) -> ParseResult {
    parse_set_with_expiry(call, ExpiryFormat::Relative(Seconds))
}

pub fn psetex(call: &mut Call<'_>) -> ParseResult {
    parse_set_with_expiry(call, ExpiryFormat::Relative(Milliseconds))
}

pub fn incr(call: &mut Call<'_>) -> ParseResult {
    call.build_key_command(KeyOp::Increment(1))
}

pub fn decr(call: &mut Call<'_>) -> ParseResult {
    call.build_key_command(KeyOp::Increment(-1))
}

pub fn incrby(call: &mut Call<'_>) -> ParseResult {
    call.build_key_command(KeyOp::Increment(require_integer(call.peek(1))?))
}

pub fn decrby(call: &mut Call<'_>) -> ParseResult {
    let amount = require_integer(call.peek(1))?.checked_neg();
    call.build_key_command(KeyOp::Increment(
        amount.ok_or_else(|| CommandError::from_message("decrement would overflow"))?,
    ))
}

fn build_set_command(key: Key, set: Set) -> ParseResult {
    Ok(Command::Key { key, op: KeyOp::Set(Box::new(set)) })
}

fn parse_set_with_expiry(call: &mut Call<'_>, format: ExpiryFormat) -> ParseResult {
    let (key, amount) = (call.take_key(), call.take());
    build_set_command(
        key,
        Set { ttl: parse_ttl(call, format, amount)?, value: call.take_bytes(), ..Set::default() },
    )
}

fn parse_ttl(call: &Call<'_>, format: ExpiryFormat, amount: &[u8]) -> Result<Ttl, CommandError> {
    let amount = require_integer(amount)?;
    format
        .build_expiry(amount)
        .filter(|_| amount > 0)
        .map(Ttl::Set)
        .ok_or_else(|| build_invalid_time_error(call))
}

fn parse_condition(call: &mut Call<'_>) -> Option<SetIf> {
    if call.take_keyword("nx") {
        return Some(SetIf::Missing);
    }
    if call.take_keyword("xx") {
        return Some(SetIf::Present);
    }
    let comparisons: [(_, fn(_) -> _); 4] = [
        ("ifeq", SetIf::Equal),
        ("ifne", SetIf::NotEqual),
        ("ifdeq", SetIf::DigestEqual),
        ("ifdne", SetIf::DigestNotEqual),
    ];
    let (_, comparison) = comparisons.into_iter().find(|(word, _)| call.take_option(word, 1))?;
    Some(comparison(call.take_bytes()))
}

/// `condition` replaces an existing one of the same kind. The only mix that Redis allows is `NX` or
/// `XX` after a comparison, and it evaluates `NX` or `XX` first.
fn add_condition(conditions: &mut Vec<SetIf>, condition: SetIf) -> Result<(), CommandError> {
    let is_comparison = |candidate: &SetIf| !matches!(candidate, SetIf::Missing | SetIf::Present);
    conditions.retain(|existing| discriminant(existing) != discriminant(&condition));
    if conditions.iter().any(|existing| is_comparison(&condition) || !is_comparison(existing)) {
        return Err(error::build_syntax_error());
    }
    conditions.insert(0, condition);
    Ok(())
}

/// The expiry option of `SET` or `GETEX`. One option may be repeated, but different ones conflict.
#[derive(Clone, Copy)]
enum TtlOption<'a> {
    None,
    /// `KEEPTTL` or `PERSIST`.
    Flag,
    Time(ExpiryFormat, &'a [u8]),
}

impl<'a> TtlOption<'a> {
    fn parse_option(&mut self, call: &mut Call<'a>, flag: &str) -> bool {
        if !matches!(self, Self::Time(..)) && call.take_keyword(flag) {
            *self = Self::Flag;
            return true;
        }
        let formats = [
            ("ex", ExpiryFormat::Relative(Seconds)),
            ("px", ExpiryFormat::Relative(Milliseconds)),
            ("exat", ExpiryFormat::Absolute(Seconds)),
            ("pxat", ExpiryFormat::Absolute(Milliseconds)),
        ];
        let is_allowed = |format: ExpiryFormat| match *self {
            Self::None => true,
            Self::Flag => false,
            Self::Time(previous_format, _) => previous_format == format,
        };
        let matching_entry = formats
            .into_iter()
            .find(|&(word, format)| is_allowed(format) && call.take_option(word, 1));
        matching_entry.map(|(_, format)| *self = Self::Time(format, call.take())).is_some()
    }

    fn into_ttl(
        self,
        call: &Call<'_>,
        default_ttl: Ttl,
        flag_ttl: Ttl,
    ) -> Result<Ttl, CommandError> {
        match self {
            Self::None => Ok(default_ttl),
            Self::Flag => Ok(flag_ttl),
            Self::Time(format, amount) => parse_ttl(call, format, amount),
        }
    }
}
