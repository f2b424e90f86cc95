//! Parses entry ID and range arguments, with Redis's error messages.

use braid_protocol::{CommandError, EntryId, IdSyntax};

use crate::codec::Args;

/// Parses `ms-seq`, or `ms` as `ms-0`.
#[inline]
pub fn parse_exact(text: &[u8]) -> Result<EntryId, CommandError> {
    parse_id(text, IdSyntax::Redis { default_seq: 0 })
}

pub fn parse_all<Ids: FromIterator<EntryId>>(args: Args<'_>) -> Result<Ids, CommandError> {
    args.iter().map(parse_exact).collect()
}

/// Parses an ID, `-` or `+`. An ID without a sequence number gets `default_seq`.
pub fn parse_bound(text: &[u8], default_seq: u64) -> Result<EntryId, CommandError> {
    parse_id(text, IdSyntax::RedisBound { default_seq })
}

/// Parses the start of a range, and returns the lowest ID that the range includes.
pub fn parse_range_start(text: &[u8]) -> Result<EntryId, CommandError> {
    let Some(exclusive_bound) = text.strip_prefix(b"(") else { return parse_bound(text, 0) };
    parse_exact(exclusive_bound)?
        .checked_next()
        .ok_or_else(|| CommandError::from_message("invalid start ID for the interval"))
}

/// Parses the end of a range, and returns the highest ID that the range includes.
pub fn parse_range_end(text: &[u8]) -> Result<EntryId, CommandError> {
    let Some(exclusive_bound) = text.strip_prefix(b"(") else { return parse_bound(text, u64::MAX) };
    parse_id(exclusive_bound, IdSyntax::Redis { default_seq: u64::MAX })?
        .checked_previous()
        .ok_or_else(|| CommandError::from_message("invalid end ID for the interval"))
}

#[inline]
fn parse_id(text: &[u8], syntax: IdSyntax) -> Result<EntryId, CommandError> {
    let message = "Invalid stream ID specified as stream command argument";
    EntryId::parse(text, syntax).ok_or_else(|| CommandError::from_message(message))
}
