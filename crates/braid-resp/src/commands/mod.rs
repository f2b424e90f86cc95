//! The command `table`, and each command's code by data type: parsers for the commands that the
//! router runs, and handlers for local ones.
//!
//! A command's function has the command's name, or else a doc comment with that name.
//!
//! Arguments are validated in Redis's order, so that the same error is reported. Where Redis checks
//! the key first, [`Command::with_deferred_error`] defers the argument error to the home shard.

mod call;
pub mod connection;
pub mod group;
pub mod key;
pub mod list;
mod pop;
pub mod pubsub;
pub mod server;
pub mod sorted_set;
pub mod stream;
pub mod string;
pub mod table;
pub mod transaction;
pub mod unsupported;

use std::ops::RangeInclusive;

use braid_protocol::{Command, CommandError};
use braid_router::BlockTimeout;

pub use self::call::Call;
use crate::codec;
use crate::error::ErrorReply;

pub type ParseResult = Result<Command, CommandError>;
/// A command and its blocking timeout, or `None` if it does not block.
pub type BlockingParseResult = Result<(Command, Option<BlockTimeout>), CommandError>;
/// `Ok` means that the reply has been written, and `Err` that no part of it has been written.
pub type HandlerResult = Result<(), ErrorReply>;

const ANY_INTEGER: RangeInclusive<i64> = i64::MIN..=i64::MAX;
const NON_NEGATIVE: RangeInclusive<i64> = 0..=i64::MAX;
const POSITIVE: RangeInclusive<i64> = 1..=i64::MAX;

fn require_integer(text: &[u8]) -> Result<i64, CommandError> {
    codec::parse_integer(text)
        .ok_or_else(|| CommandError::from_message("value is not an integer or out of range"))
}

/// Builds the command from `parsed`. If `parsed` is an error, builds it from `placeholder` instead,
/// so that the home shard checks the key before it returns that error.
fn defer_parse_error<Op>(
    build_command: impl FnOnce(Op) -> Command,
    parsed: Result<Op, CommandError>,
    placeholder: impl FnOnce() -> Op,
) -> ParseResult {
    Ok(match parsed {
        Ok(op) => build_command(op),
        Err(error) => build_command(placeholder()).with_deferred_error(error),
    })
}
