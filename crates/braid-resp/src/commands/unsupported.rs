//! Handlers for unsupported features, where clients need a reply other than "unknown command".

use braid_protocol::CommandError;

use super::key::parse_flush_mode;
use super::{Call, HandlerResult, ParseResult};
use crate::client::ClientContext;
use crate::error::ErrorReply;

pub fn reject_script(_: &mut Call<'_>) -> ParseResult {
    Err(CommandError::from_message("Lua scripts and functions are not supported"))
}

/// Handles `CLUSTER`, `READONLY` and `READWRITE`.
/// Clients match this exact message before they fall back to standalone mode.
pub fn reject_cluster_command(_: &mut ClientContext<'_>, _: Call<'_>) -> HandlerResult {
    Err(ErrorReply::from_message("This instance has cluster support disabled"))
}

/// Handles `SCRIPT FLUSH`.
pub fn script_flush(context: &mut ClientContext<'_>, call: Call<'_>) -> HandlerResult {
    acknowledge_flush(context, call, "SCRIPT FLUSH only support SYNC|ASYNC option")
}

/// Handles `FUNCTION FLUSH`.
pub fn function_flush(context: &mut ClientContext<'_>, call: Call<'_>) -> HandlerResult {
    if call.len() > 1 {
        return Err(call.build_usage_error().into());
    }
    acknowledge_flush(context, call, "FUNCTION FLUSH only supports SYNC|ASYNC option")
}

fn acknowledge_flush(
    context: &mut ClientContext<'_>,
    mut call: Call<'_>,
    message: &'static str,
) -> HandlerResult {
    if !parse_flush_mode(&mut call) {
        return Err(ErrorReply::from_message(message));
    }
    context.output.write_ok();
    Ok(())
}
