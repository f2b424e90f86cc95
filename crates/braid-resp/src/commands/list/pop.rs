//! Parsers for the pops from several lists: `BLPOP`, `BRPOP`, `LMPOP` and `BLMPOP`.

use braid_protocol::command::End::{Back, Front};
use braid_protocol::command::ValueType::List;

use crate::commands::pop::{parse_blocking_pop, parse_multi_pop, parse_timeout};
use crate::commands::{BlockingParseResult, Call, ParseResult};

pub fn blpop(call: &mut Call<'_>) -> BlockingParseResult {
    parse_blocking_pop(call, List, Front)
}

pub fn brpop(call: &mut Call<'_>) -> BlockingParseResult {
    parse_blocking_pop(call, List, Back)
}

pub fn lmpop(call: &mut Call<'_>) -> ParseResult {
    parse_multi_pop(call, List)
}

pub fn blmpop(call: &mut Call<'_>) -> BlockingParseResult {
    let seconds = call.take();
    Ok((lmpop(call)?, parse_timeout(seconds)?))
}
