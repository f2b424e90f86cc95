//! Parsers for the sorted set commands. This file has all but ranges and multi-key pops.

mod pop;
mod range;

use braid_protocol::command::{AddIf, End, SortedOp};
use braid_protocol::{Command, CommandError};
use bytes::Bytes;

pub use self::pop::*;
pub use self::range::*;
use super::{Call, ParseResult};
use crate::codec::score;
use crate::error;

pub fn zadd(call: &mut Call<'_>) -> ParseResult {
    parse_add(call, AddIf::default())
}

pub fn zincrby(call: &mut Call<'_>) -> ParseResult {
    parse_add(call, AddIf { is_increment: true, ..AddIf::default() })
}

pub fn zcard(call: &mut Call<'_>) -> ParseResult {
    Ok(take_sorted_set_key(call)(SortedOp::Len))
}

pub fn zscore(call: &mut Call<'_>) -> ParseResult {
    Ok(take_sorted_set_key(call)(SortedOp::Score(call.take_bytes())))
}

pub fn zmscore(call: &mut Call<'_>) -> ParseResult {
    Ok(take_sorted_set_key(call)(SortedOp::Scores(collect_members(call))))
}

pub fn zrem(call: &mut Call<'_>) -> ParseResult {
    Ok(take_sorted_set_key(call)(SortedOp::Remove(collect_members(call))))
}

pub fn zrank(call: &mut Call<'_>) -> ParseResult {
    parse_rank(call, false)
}

pub fn zrevrank(call: &mut Call<'_>) -> ParseResult {
    parse_rank(call, true)
}

pub fn zpopmin(call: &mut Call<'_>) -> ParseResult {
    parse_pop(call, End::Front)
}

pub fn zpopmax(call: &mut Call<'_>) -> ParseResult {
    parse_pop(call, End::Back)
}

fn parse_add(call: &mut Call<'_>, mut options: AddIf) -> ParseResult {
    let build_command = take_sorted_set_key(call);
    loop {
        let AddIf {
            only_missing,
            only_existing,
            only_greater,
            only_less,
            counts_changes,
            is_increment,
        } = &mut options;
        let flags = [
            ("nx", only_missing),
            ("xx", only_existing),
            ("gt", only_greater),
            ("lt", only_less),
            ("ch", counts_changes),
            ("incr", is_increment),
        ];
        match flags.into_iter().find(|(word, _)| call.take_keyword(word)) {
            Some((_, flag)) => *flag = true,
            None => break,
        }
    }
    if call.is_empty() || !call.len().is_multiple_of(2) {
        return Err(error::build_syntax_error());
    }
    if options.only_missing && options.only_existing {
        return Err(CommandError::from_message(
            "XX and NX options at the same time are not compatible",
        ));
    }
    if [options.only_missing, options.only_greater, options.only_less]
        .into_iter()
        .filter(|&it| it)
        .count()
        > 1
    {
        return Err(CommandError::from_message(
            "GT, LT, and/or NX options at the same time are not compatible",
        ));
    }
    if options.is_increment && call.len() > 2 {
        return Err(CommandError::from_message(
            "INCR option supports a single increment-element pair",
        ));
    }
    let pairs = (0..call.len() / 2)
        .map(|_| score::parse_score(call.take()).map(|score| (call.take_bytes(), score)));
    let members = pairs
        .collect::<Option<_>>()
        .ok_or_else(|| CommandError::from_message("value is not a valid float"))?;
    Ok(build_command(SortedOp::Add { options, members }))
}

fn parse_rank(call: &mut Call<'_>, descending: bool) -> ParseResult {
    let (build_command, member) = (take_sorted_set_key(call), call.take_bytes());
    if call.len() > 1 {
        return Err(error::build_arity_error(call.command.name));
    }
    let with_score = call.take_keyword("withscore");
    call.expect_end().map(|()| build_command(SortedOp::Rank { member, descending, with_score }))
}

fn parse_pop(call: &mut Call<'_>, end: End) -> ParseResult {
    let build_command = take_sorted_set_key(call);
    if call.len() > 1 {
        return Err(error::build_syntax_error());
    }
    Ok(build_command(SortedOp::Pop { end, count: call.take_pop_count()? }))
}

fn collect_members(call: &Call<'_>) -> Vec<Bytes> {
    call.iter().map(Bytes::copy_from_slice).collect()
}

/// Consumes a key, and returns a closure that builds a sorted set command for that key.
fn take_sorted_set_key(call: &mut Call<'_>) -> impl FnOnce(SortedOp) -> Command + use<> {
    let key = call.take_key();
    move |op| Command::Sorted { key, ops: vec![op] }
}
