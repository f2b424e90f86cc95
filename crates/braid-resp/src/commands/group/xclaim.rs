//! Parsers for `XCLAIM` and `XAUTOCLAIM`.

use braid_protocol::CommandError;
use braid_protocol::command::{AutoClaim, Claim, DeliveryTime, GroupOp};

use crate::commands::stream::ids;
use crate::commands::{ANY_INTEGER, Call, ParseResult, defer_parse_error};
use crate::error;

pub fn xclaim(call: &mut Call<'_>) -> ParseResult {
    let build_command = call.take_group();
    defer_parse_error(
        |claim| build_command(GroupOp::Claim(Box::new(claim))),
        parse_claim(call),
        Claim::default,
    )
}

pub fn xautoclaim(call: &mut Call<'_>) -> ParseResult {
    let (build_command, consumer) = (call.take_group(), call.take_bytes());
    let min_idle_ms =
        call.take_integer_in(ANY_INTEGER, "Invalid min-idle-time argument for XAUTOCLAIM")?;
    let (min_idle_ms, start) = (min_idle_ms.max(0) as u64, ids::parse_range_start(call.take())?);
    let mut claim = AutoClaim { consumer, min_idle_ms, start, count: 100, just_ids: false };
    while !call.is_empty() {
        if call.take_option("count", 1) {
            claim.count = call.take_integer_in(1..=i64::MAX / 16, "COUNT must be > 0")? as u64;
        } else if call.take_keyword("justid") {
            claim.just_ids = true;
        } else {
            return Err(error::build_syntax_error());
        }
    }
    Ok(build_command(GroupOp::AutoClaim(Box::new(claim))))
}

fn parse_claim(call: &mut Call<'_>) -> Result<Claim, CommandError> {
    let consumer = call.take_bytes();
    let min_idle_ms =
        call.take_integer_in(ANY_INTEGER, "Invalid min-idle-time argument for XCLAIM")?;
    let mut claim = Claim { consumer, min_idle_ms: min_idle_ms.max(0) as u64, ..Claim::default() };
    claim.ids = call.iter().map_while(|text| ids::parse_exact(text).ok()).collect();
    call.take_many(claim.ids.len());
    while !call.is_empty() {
        if call.take_keyword("force") {
            claim.force = true;
        } else if call.take_keyword("justid") {
            claim.just_ids = true;
        } else if call.take_option("idle", 1) {
            let idle_ms =
                call.take_integer_in(ANY_INTEGER, "Invalid IDLE option argument for XCLAIM")?;
            claim.time = Some(DeliveryTime::IdleMs(idle_ms));
        } else if call.take_option("time", 1) {
            let unix_ms =
                call.take_integer_in(ANY_INTEGER, "Invalid TIME option argument for XCLAIM")?;
            claim.time = Some(DeliveryTime::UnixMs(unix_ms));
        } else if call.take_option("retrycount", 1) {
            let count =
                call.take_integer_in(ANY_INTEGER, "Invalid RETRYCOUNT option argument for XCLAIM")?;
            claim.delivery_count = u64::try_from(count).ok();
        } else if call.take_option("lastid", 1) {
            claim.last_delivered = Some(ids::parse_exact(call.take())?);
        } else {
            return Err(error::build_error_with_client_text(
                "Unrecognized XCLAIM option '",
                call.take(),
                "'",
            ));
        }
    }
    Ok(claim)
}
