//! Parses `XREADGROUP`.

use crate::commands::stream::parse_read;
use crate::commands::{BlockingParseResult, Call};

pub fn xreadgroup(call: &mut Call<'_>) -> BlockingParseResult {
    parse_read(call, true)
}
