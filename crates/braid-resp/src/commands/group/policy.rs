//! Parses `BRAID.GROUP`.

use braid_protocol::Command;
use braid_protocol::command::GroupSetting;

use crate::commands::stream::{parse_optional_limit, parse_yes_no};
use crate::commands::{Call, ParseResult};
use crate::error;

/// Parses `BRAID.GROUP`.
pub fn configure_group(call: &mut Call<'_>) -> ParseResult {
    let (key, group, mut changes) = (call.take_key(), call.take_bytes(), Vec::new());
    while !call.is_empty() {
        changes.push(if call.take_option("ordered", 1) {
            GroupSetting::Ordered(parse_yes_no(call, "ORDERED")?)
        } else if call.take_option("ack-timeout", 1) {
            GroupSetting::AckTimeoutMs(parse_optional_limit(call, "ACK-TIMEOUT")?)
        } else if call.take_option("max-deliveries", 1) {
            GroupSetting::MaxDeliveries(parse_optional_limit(call, "MAX-DELIVERIES")?)
        } else if call.take_option("dead-letter", 1) {
            GroupSetting::DeadLetter(Some(call.take_key()).filter(|key| !key.name.is_empty()))
        } else if call.take_option("consumer-expiry", 1) {
            GroupSetting::ConsumerExpiryMs(parse_optional_limit(call, "CONSUMER-EXPIRY")?)
        } else {
            let usage = "': BRAID.GROUP accepts ORDERED yes|no, ACK-TIMEOUT ms, \
                            MAX-DELIVERIES n, DEAD-LETTER key and CONSUMER-EXPIRY ms";
            return Err(error::build_error_with_client_text(
                "syntax error at '",
                call.take(),
                usage,
            ));
        });
    }
    Ok(Command::Policy { key, group, changes })
}
