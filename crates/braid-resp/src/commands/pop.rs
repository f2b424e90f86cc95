//! Parses the arguments that the multi-key pops of lists and sorted sets share.

use std::time::Duration;

use braid_protocol::command::End::{self, Back, Front};
use braid_protocol::command::Pop;
use braid_protocol::command::ValueType::{self, List};
use braid_protocol::{Command, CommandError};
use braid_router::BlockTimeout;

use super::{BlockingParseResult, Call, POSITIVE, ParseResult};
use crate::clock::get_unix_ms;
use crate::codec::{Args, score};
use crate::error;

pub fn parse_blocking_pop(call: &mut Call<'_>, kind: ValueType, end: End) -> BlockingParseResult {
    let names = call.args.take_many(call.args.len() - 1);
    Ok((build_pop_command(call, names, (kind, end), None), parse_timeout(call.take())?))
}

pub fn parse_multi_pop(call: &mut Call<'_>, kind: ValueType) -> ParseResult {
    let key_count = call.take_integer_in(POSITIVE, "numkeys should be greater than 0")?;
    let (names, end) = (call.take_many(key_count as usize), parse_end(call, kind)?);
    let count = match call.take_option("count", 1) {
        true => call.take_integer_in(POSITIVE, "count should be greater than 0")?,
        false => 1,
    };
    call.expect_end()?;
    Ok(build_pop_command(call, names, (kind, end), Some(count.cast_unsigned())))
}

fn build_pop_command(
    call: &Call<'_>,
    names: Args<'_>,
    (value_type, end): (ValueType, End),
    count: Option<u64>,
) -> Command {
    let keys = names.iter().map(|name| call.build_key(name)).collect();
    Command::Pop(Box::new(Pop { keys, value_type, end, count, has_blocked: false }))
}

pub fn parse_end(call: &mut Call<'_>, kind: ValueType) -> Result<End, CommandError> {
    let keywords = if kind == List { ["left", "right"] } else { ["min", "max"] };
    let matching_entry =
        keywords.into_iter().zip([Front, Back]).find(|(word, _)| call.take_keyword(word));
    matching_entry.map(|(_, end)| end).ok_or_else(error::build_syntax_error)
}

pub fn parse_timeout(seconds: &[u8]) -> Result<Option<BlockTimeout>, CommandError> {
    let seconds = score::parse_score(seconds)
        .ok_or_else(|| CommandError::from_message("timeout is not a float or out of range"))?;
    Ok(Some(match (seconds * 1000.0).ceil() as i64 {
        ..0 => return Err(CommandError::from_message("timeout is negative")),
        0 => BlockTimeout::Forever,
        ms if ms.checked_add(get_unix_ms()).is_none() => {
            return Err(CommandError::from_message("timeout is out of range"));
        }
        ms => BlockTimeout::For(Duration::from_millis(ms.cast_unsigned())),
    }))
}
