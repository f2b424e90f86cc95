//! Parsers for `XINFO STREAM` and `XLEN`.

use braid_protocol::command::StreamOp;

use crate::commands::{Call, ParseResult, defer_parse_error};

/// The default `COUNT` of `XINFO STREAM FULL`: the maximum length of each list in the reply.
const DEFAULT_FULL_COUNT: u64 = 10;

/// Parses `XINFO STREAM`.
pub fn describe_stream(call: &mut Call<'_>) -> ParseResult {
    let build_command = call.take_stream();
    let parsed = match call.len() {
        0 => Ok(StreamOp::Info),
        1 if call.take_keyword("full") => Ok(StreamOp::FullInfo { count: DEFAULT_FULL_COUNT }),
        3 if call.take_keyword("full") && call.take_keyword("count") => {
            call.take_integer().map(|count| StreamOp::FullInfo {
                count: count.try_into().unwrap_or(DEFAULT_FULL_COUNT),
            })
        }
        _ => Err(call.build_usage_error()),
    };
    defer_parse_error(build_command, parsed, || StreamOp::Info)
}

pub fn xlen(call: &mut Call<'_>) -> ParseResult {
    Ok(call.take_stream()(StreamOp::Len))
}
