//! Parsers for the list commands. Those on a single list are in this file.

mod lmove;
mod pop;

use braid_protocol::command::End::{self, Back, Front};
use braid_protocol::command::{Find, ListOp};
use braid_protocol::{Command, CommandError};
use bytes::Bytes;

pub use self::lmove::*;
pub use self::pop::*;
use super::{Call, NON_NEGATIVE, ParseResult, defer_parse_error};
use crate::error;

pub fn lpush(call: &mut Call<'_>) -> ParseResult {
    parse_push(call, Front, true)
}

pub fn rpush(call: &mut Call<'_>) -> ParseResult {
    parse_push(call, Back, true)
}

pub fn lpushx(call: &mut Call<'_>) -> ParseResult {
    parse_push(call, Front, false)
}

pub fn rpushx(call: &mut Call<'_>) -> ParseResult {
    parse_push(call, Back, false)
}

pub fn lpop(call: &mut Call<'_>) -> ParseResult {
    parse_pop(call, Front)
}

pub fn rpop(call: &mut Call<'_>) -> ParseResult {
    parse_pop(call, Back)
}

pub fn llen(call: &mut Call<'_>) -> ParseResult {
    Ok(take_list_key(call)(ListOp::Len))
}

pub fn lrange(call: &mut Call<'_>) -> ParseResult {
    Ok(take_list_key(call)(ListOp::Range {
        start: call.take_integer()?,
        stop: call.take_integer()?,
    }))
}

pub fn ltrim(call: &mut Call<'_>) -> ParseResult {
    Ok(take_list_key(call)(ListOp::Trim {
        start: call.take_integer()?,
        stop: call.take_integer()?,
    }))
}

pub fn lindex(call: &mut Call<'_>) -> ParseResult {
    defer_parse_error(take_list_key(call), call.take_integer().map(ListOp::Index), || {
        ListOp::Index(0)
    })
}

pub fn lset(call: &mut Call<'_>) -> ParseResult {
    let build_command = take_list_key(call);
    let parsed = call.take_integer().map(|index| ListOp::Set { index, item: call.take_bytes() });
    defer_parse_error(build_command, parsed, || ListOp::Set { index: 0, item: Bytes::new() })
}

pub fn linsert(call: &mut Call<'_>) -> ParseResult {
    let (build_command, after) = (take_list_key(call), call.take_keyword("after"));
    if !after && !call.take_keyword("before") {
        return Err(error::build_syntax_error());
    }
    Ok(build_command(ListOp::Insert { after, pivot: call.take_bytes(), item: call.take_bytes() }))
}

pub fn lrem(call: &mut Call<'_>) -> ParseResult {
    Ok(take_list_key(call)(ListOp::Remove {
        count: parse_negatable_integer(call)?,
        item: call.take_bytes(),
    }))
}

pub fn lpos(call: &mut Call<'_>) -> ParseResult {
    let (build_command, mut find) =
        (take_list_key(call), Find { item: call.take_bytes(), rank: 1, count: None, max_len: 0 });
    while !call.is_empty() {
        if call.take_option("rank", 1) {
            find.rank = parse_negatable_integer(call)?;
        } else if call.take_option("count", 1) {
            find.count = Some(
                call.take_integer_in(NON_NEGATIVE, "COUNT can't be negative")?.cast_unsigned(),
            );
        } else if call.take_option("maxlen", 1) {
            find.max_len =
                call.take_integer_in(NON_NEGATIVE, "MAXLEN can't be negative")?.cast_unsigned();
        } else {
            return Err(error::build_syntax_error());
        }
        if find.rank == 0 {
            return Err(CommandError::from_message(
                "RANK can't be zero: use 1 to start from the first match, 2 from the second ... \
                 or use negative to start from the end of the list",
            ));
        }
    }
    Ok(build_command(ListOp::Find(Box::new(find))))
}

fn parse_push(call: &mut Call<'_>, end: End, create: bool) -> ParseResult {
    Ok(take_list_key(call)(ListOp::Push {
        end,
        items: call.iter().map(Bytes::copy_from_slice).collect(),
        create,
    }))
}

fn parse_pop(call: &mut Call<'_>, end: End) -> ParseResult {
    let build_command = take_list_key(call);
    if call.len() > 1 {
        return Err(error::build_arity_error(call.command.name));
    }
    Ok(build_command(ListOp::Pop { end, count: call.take_pop_count()? }))
}

fn parse_negatable_integer(call: &mut Call<'_>) -> Result<i64, CommandError> {
    let value = Some(call.take_integer()?).filter(|&value| value != i64::MIN);
    let max = i64::MAX;
    value.ok_or_else(|| {
        CommandError::from_message(format!(
            "value is out of range, value must between -{max} and {max}"
        ))
    })
}

/// Consumes a key, and returns a closure that builds a list command for that key.
fn take_list_key(call: &mut Call<'_>) -> impl FnOnce(ListOp) -> Command + use<> {
    let key = call.take_key();
    move |op| Command::List { key, ops: vec![op] }
}
