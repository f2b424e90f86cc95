//! Parsers for the commands on a range of a sorted set: by rank, by score or lexicographic.

use braid_protocol::command::{Interval, Selection, SortedBound, SortedOp};
use braid_protocol::{Command, CommandError};
use bytes::Bytes;

use super::take_sorted_set_key;
use crate::codec::score;
use crate::commands::{Call, ParseResult, require_integer};
use crate::error;

#[derive(Clone, Copy, PartialEq, Eq)]
enum RangeKind {
    Rank,
    Score,
    Lexicographic,
}

pub fn zcount(call: &mut Call<'_>) -> ParseResult {
    parse_interval_command(call, RangeKind::Score, SortedOp::Count)
}

pub fn zlexcount(call: &mut Call<'_>) -> ParseResult {
    parse_interval_command(call, RangeKind::Lexicographic, SortedOp::Count)
}

pub fn zremrangebyrank(call: &mut Call<'_>) -> ParseResult {
    parse_interval_command(call, RangeKind::Rank, SortedOp::RemoveRange)
}

pub fn zremrangebyscore(call: &mut Call<'_>) -> ParseResult {
    parse_interval_command(call, RangeKind::Score, SortedOp::RemoveRange)
}

pub fn zremrangebylex(call: &mut Call<'_>) -> ParseResult {
    parse_interval_command(call, RangeKind::Lexicographic, SortedOp::RemoveRange)
}

pub fn zrange(call: &mut Call<'_>) -> ParseResult {
    parse_range_command(call, None)
}

pub fn zrevrange(call: &mut Call<'_>) -> ParseResult {
    parse_range_command(call, Some((RangeKind::Rank, true)))
}

pub fn zrangebyscore(call: &mut Call<'_>) -> ParseResult {
    parse_range_command(call, Some((RangeKind::Score, false)))
}

pub fn zrevrangebyscore(call: &mut Call<'_>) -> ParseResult {
    parse_range_command(call, Some((RangeKind::Score, true)))
}

pub fn zrangebylex(call: &mut Call<'_>) -> ParseResult {
    parse_range_command(call, Some((RangeKind::Lexicographic, false)))
}

pub fn zrevrangebylex(call: &mut Call<'_>) -> ParseResult {
    parse_range_command(call, Some((RangeKind::Lexicographic, true)))
}

pub fn zrangestore(call: &mut Call<'_>) -> ParseResult {
    let (to, from) = (call.take_key(), call.take_key());
    Ok(Command::StoreRange { from, to, selection: parse_selection(call, None, false)?.0 })
}

fn parse_interval_command(
    call: &mut Call<'_>,
    kind: RangeKind,
    build_op: fn(Box<Interval>) -> SortedOp,
) -> ParseResult {
    Ok(take_sorted_set_key(call)(build_op(Box::new(parse_interval(
        kind,
        call.take(),
        call.take(),
    )?))))
}

fn parse_range_command(
    call: &mut Call<'_>,
    implied_options: Option<(RangeKind, bool)>,
) -> ParseResult {
    let (build_command, (selection, with_scores)) =
        (take_sorted_set_key(call), parse_selection(call, implied_options, true)?);
    Ok(build_command(SortedOp::Range { selection, with_scores }))
}

/// `implied_options` is the range kind and whether it is descending, if the command name sets them.
fn parse_selection(
    call: &mut Call<'_>,
    implied_options: Option<(RangeKind, bool)>,
    allows_with_scores: bool,
) -> Result<(Box<Selection>, bool), CommandError> {
    let (first, second) = (call.take(), call.take());
    let (mut kind, mut descending) = implied_options.unzip();
    let (mut with_scores, mut skip, mut limit) = (false, 0, -1);
    while !call.is_empty() {
        if allows_with_scores && call.take_keyword("withscores") {
            with_scores = true;
        } else if call.take_option("limit", 2) {
            (skip, limit) = (call.take_integer()?, call.take_integer()?);
        } else if descending.is_none() && call.take_keyword("rev") {
            descending = Some(true);
        } else if kind.is_none() && call.take_keyword("byscore") {
            kind = Some(RangeKind::Score);
        } else if kind.is_none() && call.take_keyword("bylex") {
            kind = Some(RangeKind::Lexicographic);
        } else {
            return Err(error::build_syntax_error());
        }
    }
    let (kind, descending) = (kind.unwrap_or(RangeKind::Rank), descending.unwrap_or(false));
    let interval = match kind {
        RangeKind::Rank if limit != -1 => {
            return Err(CommandError::from_message(
                "syntax error, LIMIT is only supported in combination with either BYSCORE or BYLEX",
            ));
        }
        RangeKind::Lexicographic if with_scores => {
            return Err(CommandError::from_message(
                "syntax error, WITHSCORES not supported in combination with BYLEX",
            ));
        }
        RangeKind::Score | RangeKind::Lexicographic if descending => {
            parse_interval(kind, second, first)?
        }
        _ => parse_interval(kind, first, second)?,
    };
    // A negative offset skips all members, and a negative count means no limit.
    let [skip, limit] = [if kind == RangeKind::Rank { 0 } else { skip }, limit]
        .map(|it| it.try_into().unwrap_or(u64::MAX));
    Ok((Box::new(Selection { interval, descending, skip, limit }), with_scores))
}

fn parse_interval(kind: RangeKind, low: &[u8], high: &[u8]) -> Result<Interval, CommandError> {
    let (bounds, message) = match kind {
        RangeKind::Rank => {
            return Ok(Interval::Ranks {
                start: require_integer(low)?,
                stop: require_integer(high)?,
            });
        }
        RangeKind::Score => (
            parse_score_bound(low, true).zip(parse_score_bound(high, false)),
            "min or max is not a float",
        ),
        RangeKind::Lexicographic => (
            parse_lexicographic_bound(low, true).zip(parse_lexicographic_bound(high, false)),
            "min or max not valid string range item",
        ),
    };
    bounds
        .map(|(low, high)| Interval::Between(low, high))
        .ok_or_else(|| CommandError::from_message(message))
}

fn parse_score_bound(text: &[u8], is_low: bool) -> Option<SortedBound> {
    let exclusive_bound = text.strip_prefix(b"(");
    let build_bound = if exclusive_bound.is_some() == is_low {
        SortedBound::AfterScore
    } else {
        SortedBound::BeforeScore
    };
    score::parse_bound(exclusive_bound.unwrap_or(text)).map(build_bound)
}

fn parse_lexicographic_bound(text: &[u8], is_low: bool) -> Option<SortedBound> {
    match text {
        [b'-'] | [b'-', 0, ..] => Some(SortedBound::Start),
        [b'+'] | [b'+', 0, ..] => Some(SortedBound::End),
        [bracket @ (b'(' | b'['), name @ ..] => {
            let build_bound = if (*bracket == b'(') == is_low {
                SortedBound::AfterName
            } else {
                SortedBound::BeforeName
            };
            Some(build_bound(Bytes::copy_from_slice(name)))
        }
        _ => None,
    }
}
