//! Parsers for the pops from several sorted sets: `BZPOPMIN`, `BZPOPMAX`, `ZMPOP` and `BZMPOP`.

use braid_protocol::command::End::{Back, Front};
use braid_protocol::command::ValueType::SortedSet;

use crate::commands::pop::{parse_blocking_pop, parse_multi_pop, parse_timeout};
use crate::commands::{BlockingParseResult, Call, ParseResult};

pub fn bzpopmin(call: &mut Call<'_>) -> BlockingParseResult {
    parse_blocking_pop(call, SortedSet, Front)
}

pub fn bzpopmax(call: &mut Call<'_>) -> BlockingParseResult {
    parse_blocking_pop(call, SortedSet, Back)
}

pub fn zmpop(call: &mut Call<'_>) -> ParseResult {
    parse_multi_pop(call, SortedSet)
}

pub fn bzmpop(call: &mut Call<'_>) -> BlockingParseResult {
    let seconds = call.take();
    Ok((zmpop(call)?, parse_timeout(seconds)?))
}
