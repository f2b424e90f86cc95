//! Parsers for the commands on keys of any type, and on whole databases.

pub mod expiry;

use braid_protocol::command::{KeyOp, Scan, Transfer};
use braid_protocol::{Command, CommandError, parse_redis_unsigned};

use super::{Call, ParseResult, connection};
use crate::error;

/// Parses `DEL` and `UNLINK`.
pub fn del(call: &mut Call<'_>) -> ParseResult {
    Ok(Command::Delete(call.collect_keys()))
}

/// Parses `EXISTS` and `TOUCH`.
pub fn exists(call: &mut Call<'_>) -> ParseResult {
    Ok(Command::Exists(call.collect_keys()))
}

/// Parses `BRAID.TOUCH`.
#[cfg(feature = "next-version")]
pub fn touch_key(call: &mut Call<'_>) -> ParseResult {
    Ok(Command::Touch { key: call.take_key() })
}

/// Parses `TYPE`.
pub fn get_type(call: &mut Call<'_>) -> ParseResult {
    call.build_key_command(KeyOp::Type)
}

/// Parses `MEMORY USAGE`.
pub fn memory_usage(call: &mut Call<'_>) -> ParseResult {
    let command = call.build_key_command(KeyOp::MemoryUsage);
    // `SAMPLES` is ignored, because a key's size is tracked exactly.
    while call.take_option("samples", 1) {
        call.take_unsigned("syntax error")?;
    }
    call.expect_end().and(command)
}

pub fn rename(call: &mut Call<'_>) -> ParseResult {
    Ok(Command::Rename(parse_transfer(call, true)))
}

pub fn renamenx(call: &mut Call<'_>) -> ParseResult {
    Ok(Command::Rename(parse_transfer(call, false)))
}

pub fn copy(call: &mut Call<'_>) -> ParseResult {
    let mut transfer = parse_transfer(call, false);
    while !call.is_empty() {
        if call.take_keyword("replace") {
            transfer.replace = true;
        } else if call.take_option("db", 1) {
            transfer.to.db = connection::parse_db_index(call.take())?;
        } else {
            return Err(error::build_syntax_error());
        }
    }
    if transfer.from == transfer.to {
        return Err(CommandError::from_message("source and destination objects are the same"));
    }
    Ok(Command::Copy(transfer))
}

pub fn scan(call: &mut Call<'_>) -> ParseResult {
    let cursor = parse_redis_unsigned(call.take())
        .ok_or_else(|| CommandError::from_message("invalid cursor"))?;
    let mut scan = Scan { db: call.db, cursor, pattern: None, count: 10, type_name: None };
    while !call.is_empty() {
        if call.take_option("count", 1) {
            let count = u64::try_from(call.take_integer()?).ok().filter(|&count| count > 0);
            scan.count = count.ok_or_else(error::build_syntax_error)?;
        } else if call.take_option("match", 1) {
            scan.pattern = Some(call.take_bytes());
        } else if call.take_option("type", 1) {
            scan.type_name = Some(call.take_bytes());
        } else if call.take_keyword("novalues") {
            return Err(CommandError::from_message("NOVALUES option can only be used in HSCAN"));
        } else {
            return Err(error::build_syntax_error());
        }
    }
    Ok(Command::Scan(Box::new(scan)))
}

pub fn keys(call: &mut Call<'_>) -> ParseResult {
    Ok(Command::Keys { db: call.db, pattern: call.take_bytes() })
}

pub fn dbsize(call: &mut Call<'_>) -> ParseResult {
    Ok(Command::DbSize { db: call.db })
}

pub fn flushdb(call: &mut Call<'_>) -> ParseResult {
    parse_flush(call, Some(call.db))
}

pub fn flushall(call: &mut Call<'_>) -> ParseResult {
    parse_flush(call, None)
}

/// Consumes an optional `SYNC` or `ASYNC`, which are equivalent. False if arguments remain.
pub(super) fn parse_flush_mode(call: &mut Call<'_>) -> bool {
    let _ = call.take_keyword("sync") || call.take_keyword("async");
    call.is_empty()
}

fn parse_flush(call: &mut Call<'_>, db: Option<u8>) -> ParseResult {
    parse_flush_mode(call).then_some(Command::Flush { db }).ok_or_else(error::build_syntax_error)
}

fn parse_transfer(call: &mut Call<'_>, replace: bool) -> Box<Transfer> {
    Box::new(Transfer { from: call.take_key(), to: call.take_key(), replace })
}
