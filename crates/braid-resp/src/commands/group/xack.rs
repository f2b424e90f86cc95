//! Parsers for `XACK`, `XACKDEL` and `XNACK`.

use braid_protocol::command::{GroupOp, IdSet, Nack, NackMode};
use braid_protocol::{Command, CommandError};

use crate::commands::stream::{ids, parse_per_id_command};
use crate::commands::{Call, ParseResult, defer_parse_error};
use crate::error;

pub fn xack(call: &mut Call<'_>) -> ParseResult {
    let build_command = call.take_group();
    defer_parse_error(build_command, ids::parse_all(call.args).map(GroupOp::Ack), || {
        GroupOp::Ack(IdSet::default())
    })
}

pub fn xackdel(call: &mut Call<'_>) -> ParseResult {
    let (key, group) = (call.take_key(), call.take_bytes());
    parse_per_id_command(call, key, |key, ids, references| Command::Group {
        key,
        group,
        op: GroupOp::AckDelete { ids, references },
    })
}

pub fn xnack(call: &mut Call<'_>) -> ParseResult {
    let build_command = call.take_group();
    let default_nack =
        Nack { mode: NackMode::Fail, ids: Vec::new(), delivery_count: None, force: false };
    let parsed = parse_nack(call, default_nack.clone());
    defer_parse_error(|nack| build_command(GroupOp::Nack(Box::new(nack))), parsed, || default_nack)
}

fn parse_nack(call: &mut Call<'_>, mut nack: Nack) -> Result<Nack, CommandError> {
    let modes =
        [("silent", NackMode::Silent), ("fail", NackMode::Fail), ("fatal", NackMode::Fatal)];
    let mode = modes.into_iter().find(|(word, _)| call.take_keyword(word));
    (_, nack.mode) =
        mode.ok_or_else(|| CommandError::from_message("mode must be SILENT, FAIL, or FATAL"))?;
    let mut id_args = None;
    while !call.is_empty() {
        if call.take_option("ids", 1) {
            let count_range = 1..=i32::MAX.into();
            let count =
                call.take_integer_in(count_range, "numids must be a positive integer")? as usize;
            if count > call.len() {
                return Err(CommandError::from_message("number of IDs doesn't match numids"));
            }
            id_args = Some(call.take_many(count));
        } else if call.take_keyword("force") {
            nack.force = true;
        } else if call.take_option("retrycount", 1) {
            nack.delivery_count =
                Some(call.take_unsigned("Invalid RETRYCOUNT value, must be >= 0")?);
        } else {
            return Err(error::build_error_with_client_text(
                "Unrecognized XNACK option '",
                call.take(),
                "'",
            ));
        }
    }
    nack.ids = ids::parse_all(
        id_args.ok_or_else(|| CommandError::from_message("syntax error, expected IDS keyword"))?,
    )?;
    Ok(nack)
}
