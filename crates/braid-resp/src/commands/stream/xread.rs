//! Parses `XREAD`, and the options that `XREADGROUP` shares.

use braid_protocol::command::{Read, ReadFrom, Reader, Source};
use braid_protocol::{Command, CommandError, EntryId};
use braid_router::BlockTimeout;

use super::ids;
use crate::commands::{ANY_INTEGER, BlockingParseResult, Call};
use crate::error;

pub fn xread(call: &mut Call<'_>) -> BlockingParseResult {
    parse_read(call, false)
}

pub fn parse_read(call: &mut Call<'_>, is_group_read: bool) -> BlockingParseResult {
    let (mut read, block) = parse_options(call, is_group_read)?;
    let stream_count = call.len() / 2;
    let names = call.take_many(stream_count);
    for (name, from) in names.iter().zip(call.iter()) {
        let (key, from) = (call.build_key(name), parse_read_position(from));
        let placeholder = ReadFrom::After(EntryId::MIN);
        read.sources.push(Source { key, from: *from.as_ref().unwrap_or(&placeholder) });
        if let Err(error) = from {
            return Ok((Command::Read(read).with_deferred_error(error), None));
        }
    }
    Ok((Command::Read(read), block))
}

fn parse_read_position(text: &[u8]) -> Result<ReadFrom, CommandError> {
    match text {
        b"$" => Ok(ReadFrom::End),
        b"+" => Ok(ReadFrom::LastEntry),
        b">" => Ok(ReadFrom::Undelivered),
        _ => ids::parse_exact(text).map(ReadFrom::After),
    }
}

/// Consumes the options, up to and including the `STREAMS` keyword.
fn parse_options(
    call: &mut Call<'_>,
    is_group_read: bool,
) -> Result<(Box<Read>, Option<BlockTimeout>), CommandError> {
    let (mut read, mut block) = (Box::<Read>::default(), None);
    let (mut reader, mut has_group) = (Reader::default(), false);
    let require_group_read = |option: &str| {
        let message = "option is only supported by XREADGROUP. You called XREAD instead.";
        if is_group_read {
            Ok(())
        } else {
            Err(CommandError::from_message(format!("The {option} {message}")))
        }
    };
    while !call.take_option("streams", 1) {
        if call.take_option("count", 1) {
            read.count = u64::try_from(call.take_integer()?).ok().filter(|&count| count > 0);
        } else if call.take_option("block", 1) {
            block = Some(call.take_timeout()?.map_or(BlockTimeout::Forever, BlockTimeout::For));
        } else if call.take_option("group", 2) {
            require_group_read("GROUP")?;
            (reader.group, reader.consumer, has_group) =
                (call.take_bytes(), call.take_bytes(), true);
        } else if call.take_keyword("noack") {
            require_group_read("NOACK")?;
            reader.no_ack = true;
        } else if call.take_option("claim", 1) {
            require_group_read("CLAIM")?;
            let idle_ms = call
                .take_integer_in(ANY_INTEGER, "min-idle-time is not an integer or out of range")?;
            let build_error =
                |_| CommandError::from_message("min-idle-time must be a positive integer");
            reader.claim_idle_ms = Some(u64::try_from(idle_ms).map_err(build_error)?);
        } else {
            return Err(error::build_syntax_error());
        }
    }
    if !call.len().is_multiple_of(2) {
        let (name, special_ids) =
            (call.command.name, if is_group_read { " or '>'" } else { ", '+', or '$'" });
        return Err(CommandError::from_message(format!(
            "Unbalanced '{name}' list of streams: for each stream key an ID{special_ids} \
             must be specified."
        )));
    }
    if is_group_read && !has_group {
        return Err(CommandError::from_message("Missing GROUP option for XREADGROUP"));
    }
    read.reader = has_group.then_some(reader);
    Ok((read, block))
}
