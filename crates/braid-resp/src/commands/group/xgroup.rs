//! Parsers for `XGROUP` and `BRAID.SETSEEN`.

use braid_protocol::CommandError;
use braid_protocol::command::{GroupOp, Position};

use crate::commands::stream::ids;
use crate::commands::{Call, NON_NEGATIVE, ParseResult, defer_parse_error};

/// Parses `XGROUP CREATE`.
pub fn create_group(call: &mut Call<'_>) -> ParseResult {
    let (build_command, id, option_arg_count) = (call.take_group(), call.take(), call.len());
    let (entries_read, create_stream) = parse_options(call, true)?;
    let at = match id {
        _ if option_arg_count > 3 => Err(call.build_usage_error()),
        b"$" => Ok(Position::End),
        _ => ids::parse_exact(id).map(Position::Id),
    };
    let build_create =
        |position| build_command(GroupOp::Create { position, entries_read, create_stream });
    defer_parse_error(build_create, at, || Position::End)
}

/// Parses `XGROUP SETID`.
pub fn set_group_id(call: &mut Call<'_>) -> ParseResult {
    let (build_command, id, option_arg_count) = (call.take_group(), call.take(), call.len());
    let (entries_read, _) = parse_options(call, false)?;
    let at = match id {
        _ if option_arg_count > 2 => Err(call.build_usage_error()),
        b"$" => Ok(Position::End),
        _ => ids::parse_bound(id, 0).map(Position::Id),
    };
    defer_parse_error(
        |position| build_command(GroupOp::SetId { position, entries_read }),
        at,
        || Position::End,
    )
}

/// Parses `XGROUP DESTROY`.
pub fn destroy_group(call: &mut Call<'_>) -> ParseResult {
    Ok(call.take_group()(GroupOp::Destroy))
}

/// Parses `XGROUP CREATECONSUMER`.
pub fn create_consumer(call: &mut Call<'_>) -> ParseResult {
    Ok(call.take_group()(GroupOp::CreateConsumer(call.take_bytes())))
}

/// Parses `XGROUP DELCONSUMER`.
pub fn delete_consumer(call: &mut Call<'_>) -> ParseResult {
    Ok(call.take_group()(GroupOp::DeleteConsumer(call.take_bytes())))
}

/// Parses `BRAID.SETSEEN`.
pub fn set_seen_times(call: &mut Call<'_>) -> ParseResult {
    let (build_command, consumer) = (call.take_group(), call.take_bytes());
    let seen_unix_ms =
        call.take_integer_in(NON_NEGATIVE, "seen-time must be a Unix time in milliseconds")?;
    let message = "active-time must be a Unix time in milliseconds, or -1 for never";
    let active_unix_ms = Some(call.take_integer_in(-1..=i64::MAX, message)?).filter(|&ms| ms >= 0);
    Ok(build_command(GroupOp::SetSeen { consumer, seen_unix_ms, active_unix_ms }))
}

/// Returns the value of `ENTRIESREAD`, and whether `MKSTREAM` is present.
fn parse_options(
    call: &mut Call<'_>,
    is_create: bool,
) -> Result<(Option<u64>, bool), CommandError> {
    let (mut entries_read, mut create_stream) = (None, false);
    while !call.is_empty() {
        if is_create && call.take_keyword("mkstream") {
            create_stream = true;
        } else if call.take_option("entriesread", 1) {
            entries_read = match call.take_integer()? {
                ..-1 => {
                    return Err(CommandError::from_message(
                        "value for ENTRIESREAD must be positive or -1",
                    ));
                }
                count => u64::try_from(count).ok(),
            };
        } else {
            return Err(call.build_usage_error());
        }
    }
    Ok((entries_read, create_stream))
}
