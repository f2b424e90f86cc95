//! Parsers for `EXPIRE`, `TTL`, `PERSIST` and their variants.

use braid_protocol::command::TimeUnit::{self, Milliseconds, Seconds};
use braid_protocol::command::{ExpireIf, Expiry, KeyOp};
use braid_protocol::{Command, CommandError};

use crate::clock::get_unix_ms;
use crate::commands::{Call, ParseResult, require_integer};
use crate::error;

/// Whether an expiry argument is a duration or a Unix time, and its unit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ExpiryFormat {
    Relative(TimeUnit),
    Absolute(TimeUnit),
}

impl ExpiryFormat {
    /// Converts `amount` to milliseconds. Returns `None` on overflow.
    pub(crate) fn build_expiry(self, amount: i64) -> Option<Expiry> {
        let (Self::Relative(unit) | Self::Absolute(unit)) = self;
        let ms = amount.checked_mul(if unit == Seconds { 1000 } else { 1 })?;
        match self {
            Self::Relative(_) => ms.checked_add(get_unix_ms()).map(|_| Expiry::InMs(ms)),
            Self::Absolute(_) => Some(Expiry::AtUnixMs(ms)),
        }
    }
}

pub(crate) fn build_invalid_time_error(call: &Call<'_>) -> CommandError {
    CommandError::from_message(format!("invalid expire time in '{}' command", call.command.name))
}

pub fn expire(call: &mut Call<'_>) -> ParseResult {
    parse_expire(call, ExpiryFormat::Relative(Seconds))
}

pub fn pexpire(call: &mut Call<'_>) -> ParseResult {
    parse_expire(call, ExpiryFormat::Relative(Milliseconds))
}

pub fn expireat(call: &mut Call<'_>) -> ParseResult {
    parse_expire(call, ExpiryFormat::Absolute(Seconds))
}

pub fn pexpireat(call: &mut Call<'_>) -> ParseResult {
    parse_expire(call, ExpiryFormat::Absolute(Milliseconds))
}

pub fn persist(call: &mut Call<'_>) -> ParseResult {
    call.build_key_command(KeyOp::Persist)
}

pub fn ttl(call: &mut Call<'_>) -> ParseResult {
    call.build_key_command(KeyOp::TimeToLive(Seconds))
}

pub fn pttl(call: &mut Call<'_>) -> ParseResult {
    call.build_key_command(KeyOp::TimeToLive(Milliseconds))
}

pub fn expiretime(call: &mut Call<'_>) -> ParseResult {
    call.build_key_command(KeyOp::ExpireTime(Seconds))
}

pub fn pexpiretime(call: &mut Call<'_>) -> ParseResult {
    call.build_key_command(KeyOp::ExpireTime(Milliseconds))
}

fn parse_expire(call: &mut Call<'_>, format: ExpiryFormat) -> ParseResult {
    let (key, amount, mut only_if) = (call.take_key(), call.take(), ExpireIf::default());
    while !call.is_empty() {
        let ExpireIf { is_persistent, has_expiry, is_later, is_earlier } = &mut only_if;
        let flags =
            [("nx", is_persistent), ("xx", has_expiry), ("gt", is_later), ("lt", is_earlier)];
        match flags.into_iter().find(|(word, _)| call.take_keyword(word)) {
            Some((_, flag)) => *flag = true,
            None => {
                return Err(error::build_error_with_client_text(
                    "Unsupported option ",
                    call.take(),
                    "",
                ));
            }
        }
    }
    if only_if.is_persistent && (only_if.has_expiry || only_if.is_later || only_if.is_earlier) {
        return Err(CommandError::from_message(
            "NX and XX, GT or LT options at the same time are not compatible",
        ));
    }
    if only_if.is_later && only_if.is_earlier {
        return Err(CommandError::from_message(
            "GT and LT options at the same time are not compatible",
        ));
    }
    let expiry = format
        .build_expiry(require_integer(amount)?)
        .ok_or_else(|| build_invalid_time_error(call))?;
    Ok(Command::Key { key, op: KeyOp::Expire { expiry, only_if } })
}
