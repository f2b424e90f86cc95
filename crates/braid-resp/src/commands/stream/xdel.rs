//! Parsers for `XDEL` and `XDELEX`, and for the options that `XACKDEL` shares.

use braid_protocol::command::{IdSet, References, StreamOp};
use braid_protocol::{Command, CommandError, EntryId, Key};

use super::ids;
use crate::codec::Args;
use crate::commands::{Call, POSITIVE, ParseResult, defer_parse_error};
use crate::error;

pub fn xdel(call: &mut Call<'_>) -> ParseResult {
    let build_command = call.take_stream();
    let parsed = ids::parse_all(call.args).map(StreamOp::Delete);
    defer_parse_error(build_command, parsed, || StreamOp::Delete(IdSet::default()))
}

pub fn xdelex(call: &mut Call<'_>) -> ParseResult {
    let key = call.take_key();
    parse_per_id_command(call, key, |key, ids, references| Command::Stream {
        key,
        op: StreamOp::DeleteEach { ids, references },
    })
}

/// Consumes `KEEPREF`, `DELREF` or `ACKED` into `policy` if that is `None`. Returns whether it did.
pub(super) fn parse_reference_policy(call: &mut Call<'_>, policy: &mut Option<References>) -> bool {
    const KEYWORDS: [(&str, References); 3] = [
        ("keepref", References::Keep),
        ("delref", References::Delete),
        ("acked", References::Acked),
    ];
    policy.is_none() && {
        *policy =
            KEYWORDS.into_iter().find(|(word, _)| call.take_keyword(word)).map(|(_, value)| value);
        policy.is_some()
    }
}

/// Validates in Redis's order: the key's type, the options, the key's existence, then the IDs.
pub fn parse_per_id_command(
    call: &mut Call<'_>,
    key: Key,
    build_command: impl FnOnce(Key, Vec<EntryId>, References) -> Command,
) -> ParseResult {
    let (id_args, references) = match parse_options(call) {
        Ok(options) => options,
        Err(error) => {
            return Ok(Command::Stream { key, op: StreamOp::Len }.with_deferred_error(error));
        }
    };
    let placeholder = || vec![EntryId::MIN; id_args.len()];
    defer_parse_error(
        |ids| build_command(key, ids, references),
        ids::parse_all(id_args),
        placeholder,
    )
}

fn parse_options<'a>(call: &mut Call<'a>) -> Result<(Args<'a>, References), CommandError> {
    let (mut id_args, mut policy) = (None, None);
    while !call.is_empty() {
        if call.take_option("ids", 1) {
            let count =
                call.take_integer_in(POSITIVE, "Number of IDs must be a positive integer")?;
            if count as usize > call.len() {
                let message = "The `numids` parameter must match the number of arguments";
                return Err(CommandError::from_message(message));
            }
            id_args = Some(call.take_many(count as usize));
        } else if !parse_reference_policy(call, &mut policy) {
            return Err(error::build_syntax_error());
        }
    }
    Ok((id_args.ok_or_else(error::build_syntax_error)?, policy.unwrap_or_default()))
}
