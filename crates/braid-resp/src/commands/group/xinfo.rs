//! Parsers for `XINFO GROUPS` and `XINFO CONSUMERS`.

use braid_protocol::command::{GroupOp, StreamOp};

use crate::commands::{Call, ParseResult};

/// Parses `XINFO GROUPS`.
pub fn list_groups(call: &mut Call<'_>) -> ParseResult {
    Ok(call.take_stream()(StreamOp::Groups))
}

/// Parses `XINFO CONSUMERS`.
pub fn list_consumers(call: &mut Call<'_>) -> ParseResult {
    Ok(call.take_group()(GroupOp::Consumers))
}
