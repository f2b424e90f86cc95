//! Parses `BRAID.STREAM`, and the option values that `BRAID.GROUP` shares.

use braid_protocol::command::{StreamOp, StreamSetting};
use braid_protocol::{CommandError, MAX_PARTITIONS};

use crate::commands::{Call, ParseResult};
use crate::{codec, error};

/// Parses `BRAID.STREAM`.
pub fn configure_stream(call: &mut Call<'_>) -> ParseResult {
    let (build_command, mut changes) = (call.take_stream(), Vec::new());
    while !call.is_empty() {
        changes.push(if call.take_option("partitions", 1) {
            StreamSetting::Partitions(if call.take_keyword("auto") {
                None
            } else {
                Some(parse_partition_count(call)?)
            })
        } else if call.take_option("partition-by", 1) {
            StreamSetting::PartitionBy(Some(call.take_bytes()).filter(|field| !field.is_empty()))
        } else if call.take_option("max-age", 1) {
            StreamSetting::MaxAgeMs(parse_optional_limit(call, "MAX-AGE")?)
        } else if call.take_option("max-bytes", 1) {
            StreamSetting::MaxBytes(parse_optional_limit(call, "MAX-BYTES")?)
        } else if call.take_option("keep-unread", 1) {
            StreamSetting::KeepUnread(parse_yes_no(call, "KEEP-UNREAD")?)
        } else {
            let usage = "': BRAID.STREAM accepts PARTITIONS n, PARTITION-BY field, MAX-AGE ms, \
                            MAX-BYTES n and KEEP-UNREAD yes|no";
            return Err(error::build_error_with_client_text(
                "syntax error at '",
                call.take(),
                usage,
            ));
        });
    }
    Ok(build_command(StreamOp::Settings(changes)))
}

/// Parses the value of `option`. Returns `None` for 0, which disables the option.
pub fn parse_optional_limit(
    call: &mut Call<'_>,
    option: &str,
) -> Result<Option<u64>, CommandError> {
    let limit = codec::parse_integer(call.take()).and_then(|limit| u64::try_from(limit).ok());
    let build_error = || {
        CommandError::from_message(format!(
            "{option} must be a positive integer, or 0 to disable it"
        ))
    };
    Ok(Some(limit.ok_or_else(build_error)?).filter(|&limit| limit > 0))
}

pub fn parse_yes_no(call: &mut Call<'_>, option: &str) -> Result<bool, CommandError> {
    match call.take_keyword("yes") {
        false if !call.take_keyword("no") => {
            Err(CommandError::from_message(format!("{option} must be yes or no")))
        }
        is_enabled => Ok(is_enabled),
    }
}

fn parse_partition_count(call: &mut Call<'_>) -> Result<u16, CommandError> {
    let count = codec::parse_integer(call.take()).and_then(|count| u16::try_from(count).ok());
    count.filter(|count| (1..=MAX_PARTITIONS).contains(count)).ok_or_else(|| {
        CommandError::from_message(format!(
            "PARTITIONS must be between 1 and {MAX_PARTITIONS}, or AUTO"
        ))
    })
}
