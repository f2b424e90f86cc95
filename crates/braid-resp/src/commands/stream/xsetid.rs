//! Parses `XSETID`.

use braid_protocol::CommandError;
use braid_protocol::command::{SetId, StreamOp};

use super::ids;
use crate::commands::{Call, ParseResult};
use crate::error;

pub fn xsetid(call: &mut Call<'_>) -> ParseResult {
    let (build_command, last) = (call.take_stream(), ids::parse_exact(call.take())?);
    let mut set_id = SetId { last, entries_added: None, max_deleted: None };
    while !call.is_empty() {
        if call.take_option("entriesadded", 1) {
            set_id.entries_added = Some(call.take_unsigned("entries_added must be positive")?);
        } else if call.take_option("maxdeletedid", 1) {
            set_id.max_deleted = Some(ids::parse_exact(call.take())?);
            if set_id.max_deleted > Some(last) {
                return Err(CommandError::from_message(
                    "The ID specified in XSETID is smaller than the provided max_deleted_entry_id",
                ));
            }
        } else {
            return Err(error::build_syntax_error());
        }
    }
    Ok(build_command(StreamOp::SetId(Box::new(set_id))))
}
