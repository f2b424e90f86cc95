//! Parses `XADD`. The pipeline copies its fields from the input buffer into a batch.

use braid_protocol::command::{AddOptions, Idempotency, NewId};
use braid_protocol::{CommandError, EntryId};
use bytes::Bytes;

use super::ids;
use super::xtrim::TrimOptions;
use crate::commands::Call;
use crate::error;

/// Parses the arguments between the key and the fields.
#[inline]
pub fn xadd(call: &mut Call<'_>) -> Result<AddOptions, CommandError> {
    let (mut options, mut trim) = (AddOptions::default(), TrimOptions::default());
    let mut content_producer = None;
    while !call.is_empty() && !call.take_keyword("*") {
        if trim.parse_option(call)? {
            continue;
        }
        let has_idempotency = options.idempotency.is_some() || content_producer.is_some();
        if call.take_keyword("nomkstream") {
            options.no_create = true;
        } else if call.take_option("idmpauto", 1) {
            content_producer = Some(parse_producer(call, "IDMPAUTO", has_idempotency)?);
        } else if call.take_option("idmp", 2) {
            let (producer, key) =
                (parse_producer(call, "IDMP", has_idempotency)?, call.take_bytes());
            if key.is_empty() {
                return Err(CommandError::from_message(
                    "syntax error, IDMP requires a non-empty idempotent ID",
                ));
            }
            options.idempotency = Some(Box::new(Idempotency { producer, key }));
        } else {
            options.id = parse_new_id(call.take())?;
            if has_idempotency {
                return Err(CommandError::from_message(
                    "syntax error, IDMP/IDMPAUTO can be used only with auto-generated IDs",
                ));
            }
            break;
        }
    }
    options.trim = trim.into_trim(false)?;
    if call.is_empty() || !call.len().is_multiple_of(2) {
        return Err(error::build_arity_error("xadd"));
    }
    if options.id == NewId::Exact(EntryId::MIN) {
        return Err(CommandError::from_message(
            "The ID specified in XADD must be greater than 0-0",
        ));
    }
    if let Some(producer) = content_producer {
        options.idempotency = Some(Box::new(Idempotency::from_content(producer, call.iter())));
    }
    Ok(options)
}

fn parse_new_id(text: &[u8]) -> Result<NewId, CommandError> {
    match EntryId::parse_wildcard_ms(text) {
        Some(ms) => Ok(NewId::InMillisecond(ms)),
        None => ids::parse_exact(text).map(NewId::Exact),
    }
}

fn parse_producer(
    call: &mut Call<'_>,
    option: &str,
    is_repeated: bool,
) -> Result<Bytes, CommandError> {
    match call.take_bytes() {
        _ if is_repeated => {
            Err(CommandError::from_message("syntax error, IDMP/IDMPAUTO specified multiple times"))
        }
        producer if producer.is_empty() => Err(CommandError::from_message(format!(
            "syntax error, {option} requires a non-empty producer ID"
        ))),
        producer => Ok(producer),
    }
}
