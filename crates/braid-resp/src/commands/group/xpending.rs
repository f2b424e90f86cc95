//! Parsers for `XPENDING` and `BRAID.PENDING`.

use braid_protocol::command::{GroupOp, PendingRange};
use bytes::Bytes;

use crate::commands::stream::ids;
use crate::commands::{Call, POSITIVE, ParseResult};
use crate::error;

pub fn xpending(call: &mut Call<'_>) -> ParseResult {
    let build_command = call.take_group();
    let arg_count = call.len();
    match arg_count {
        0 => return Ok(build_command(GroupOp::PendingSummary)),
        3..=6 => {}
        _ => return Err(error::build_syntax_error()),
    }
    let min_idle_ms =
        if call.take_keyword("idle") { call.take_integer()?.max(0) as u64 } else { 0 };
    if call.len() < 3 {
        return Err(error::build_syntax_error());
    }
    let (low, high, count) = (call.take(), call.take(), call.take_integer()?.max(0) as u64);
    let (low, high) = (ids::parse_range_start(low)?, ids::parse_range_end(high)?);
    let consumer = call.next().map(Bytes::copy_from_slice);
    let range = PendingRange { low, high, count, min_idle_ms, consumer };
    Ok(build_command(GroupOp::Pending(Box::new(range))))
}

/// Parses `BRAID.PENDING`.
pub fn list_pending(call: &mut Call<'_>) -> ParseResult {
    let (build_command, low) = (call.take_group(), ids::parse_range_start(call.take())?);
    let count = call.take_integer_in(POSITIVE, "count must be a positive integer")?.cast_unsigned();
    Ok(build_command(GroupOp::Deliveries { low, count }))
}
