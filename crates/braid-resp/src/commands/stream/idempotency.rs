//! Parsers for the idempotency commands: `XCFGSET`, `XIDMPRECORD` and `BRAID.SETIIDS`.

use braid_protocol::CommandError;
use braid_protocol::command::{Idempotency, Setting, StreamOp};

use super::ids;
use crate::commands::{Call, ParseResult, defer_parse_error};
use crate::error;

pub fn xcfgset(call: &mut Call<'_>) -> ParseResult {
    let build_command = call.take_stream();
    let build_set_command =
        |(duration_s, max_size)| build_command(StreamOp::SetIdempotency { duration_s, max_size });
    defer_parse_error(build_set_command, parse_idempotency_limits(call), || (None, None))
}

pub fn xidmprecord(call: &mut Call<'_>) -> ParseResult {
    let (build_command, producer, key) = (call.take_stream(), call.take_bytes(), call.take_bytes());
    let id = ids::parse_exact(call.take())?;
    if producer.is_empty() {
        return Err(CommandError::from_message("producer ID must be non-empty"));
    }
    if key.is_empty() {
        return Err(CommandError::from_message("idempotent ID must be non-empty"));
    }
    Ok(build_command(StreamOp::RecordIdempotency {
        name: Box::new(Idempotency { producer, key }),
        id,
    }))
}

/// Parses `BRAID.SETIIDS`.
pub fn parse_idempotency_counts(call: &mut Call<'_>) -> ParseResult {
    let (build_command, message) = (call.take_stream(), "added and duplicates must be >= 0");
    let (added, duplicates) = (call.take_unsigned(message)?, call.take_unsigned(message)?);
    Ok(build_command(StreamOp::SetIdempotencyCounts { added, duplicates }))
}

fn parse_idempotency_limits(
    call: &mut Call<'_>,
) -> Result<(Option<u64>, Option<u64>), CommandError> {
    if call.is_empty() {
        return Err(CommandError::from_message("At least one parameter must be specified"));
    }
    let (mut duration_s, mut max_size) = (None, None);
    while !call.is_empty() {
        let (name, unit, setting, limit) = if call.take_option("idmp-duration", 1) {
            ("IDMP-DURATION", "seconds", Setting::IdmpDuration, &mut duration_s)
        } else if call.take_option("idmp-maxsize", 1) {
            ("IDMP-MAXSIZE", "entries", Setting::IdmpMaxSize, &mut max_size)
        } else {
            return Err(error::build_syntax_error());
        };
        if limit.is_some() {
            return Err(CommandError::from_message(format!("{name} specified multiple times")));
        }
        *limit = u64::try_from(call.take_integer()?)
            .ok()
            .filter(|value| setting.valid_range().contains(value));
        if limit.is_none() {
            let (low, high) = setting.valid_range().into_inner();
            return Err(CommandError::from_message(format!(
                "{name} must be between {low} and {high} {unit}"
            )));
        }
    }
    Ok((duration_s, max_size))
}
