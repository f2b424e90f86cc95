//! Parsers for `XRANGE` and `XREVRANGE`.

use braid_protocol::command::StreamOp;

use super::ids;
use crate::commands::{Call, ParseResult};

pub fn xrange(call: &mut Call<'_>) -> ParseResult {
    parse_range(call, false)
}

pub fn xrevrange(call: &mut Call<'_>) -> ParseResult {
    parse_range(call, true)
}

fn parse_range(call: &mut Call<'_>, descending: bool) -> ParseResult {
    let (build_command, first, second) = (call.take_stream(), call.take(), call.take());
    let (low, high) = if descending { (second, first) } else { (first, second) };
    let (low, high, mut count) = (ids::parse_range_start(low)?, ids::parse_range_end(high)?, None);
    while call.take_option("count", 1) {
        count = Some(call.take_integer()?.max(0) as u64);
    }
    call.expect_end()?;
    Ok(build_command(StreamOp::Range { low, high, count, descending }))
}
