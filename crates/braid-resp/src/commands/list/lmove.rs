//! Parsers for `LMOVE`, `RPOPLPUSH`, `BLMOVE` and `BRPOPLPUSH`.

use braid_protocol::command::End::{self, Back, Front};
use braid_protocol::command::Move;
use braid_protocol::command::ValueType::List;
use braid_protocol::{Command, CommandError};

use crate::commands::pop::{parse_end, parse_timeout};
use crate::commands::{BlockingParseResult, Call, ParseResult};

pub fn lmove(call: &mut Call<'_>) -> ParseResult {
    parse_move(call, |call| Ok((parse_end(call, List)?, parse_end(call, List)?)))
}

pub fn rpoplpush(call: &mut Call<'_>) -> ParseResult {
    parse_move(call, |_| Ok((Back, Front)))
}

pub fn blmove(call: &mut Call<'_>) -> BlockingParseResult {
    Ok((lmove(call)?, parse_timeout(call.take())?))
}

pub fn brpoplpush(call: &mut Call<'_>) -> BlockingParseResult {
    Ok((rpoplpush(call)?, parse_timeout(call.take())?))
}

fn parse_move(
    call: &mut Call<'_>,
    parse_ends: fn(&mut Call<'_>) -> Result<(End, End), CommandError>,
) -> ParseResult {
    let (from, to, (from_end, to_end)) = (call.take_key(), call.take_key(), parse_ends(call)?);
    Ok(Command::Move(Box::new(Move {
        from,
        to,
        from_end,
        to_end,
        count: None,
        has_blocked: false,
    })))
}
