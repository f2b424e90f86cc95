//! Formats a reply as a transcript line. Equal lines imply equal bytes, except inside `<...>`.
//!
//! | Placeholder | Meaning |
//! |---|---|
//! | `<idle N>` | An idle time. |
//! | `<ago N>` | A timestamp, relative to the current time. |
//! | `<ttl N>`, `<in N>` | A TTL, and an expiry timestamp relative to the current time. |
//! | `<since N>`, `<until N>` | An idle time or TTL of many years, as an absolute timestamp. |
//! | `<clock-id>` | An ID that `XADD` generated from the server clock. |
//! | `<size>` | An implementation-specific memory or index size. |
//! | `<help>` | Help text, which is implementation-specific. |
//!
//! `N` is the observed value in milliseconds. An expected reply has bounds instead: `300..900`, or
//! `~60m` for 60 ± 2 minutes. Negative values are status codes and must match exactly.

use std::collections::HashSet;
use std::fmt::Write;
use std::ops::RangeInclusive;
use std::time::{SystemTime, UNIX_EPOCH};

use braid_harness::Value;
use braid_protocol::{EntryId, IdSyntax};
use bytes::Bytes;

use super::transcript::Command;

const MINUTE_MS: i128 = 60_000;
/// A timestamp further than this from the current time came from a command, not from a clock.
const MAX_CLOCK_OFFSET_MS: i128 = 10 * 365 * 24 * 60 * MINUTE_MS;
const TIME_PLACEHOLDER_PREFIXES: [&str; 6] =
    ["<idle ", "<ago ", "<ttl ", "<in ", "<since ", "<until "];

/// Formats the replies of one session.
#[derive(Debug, Default)]
pub struct ReplyFormatter {
    clock_ids: HashSet<Bytes>,
}

/// The position of a value within its array or map.
#[derive(Clone, Copy, Default)]
struct ValuePosition<'a> {
    /// The field name that precedes the value.
    field: &'a [u8],
    /// Every pending entry format has its time in this position, before the delivery count.
    is_second_to_last: bool,
}

impl ReplyFormatter {
    /// The number of clock-generated IDs seen so far.
    pub fn clock_id_count(&self) -> usize {
        self.clock_ids.len()
    }

    pub fn format_reply(&mut self, command: &Command, mut reply: Value) -> String {
        let command_name = command.get_name();
        match (command_name.as_str(), &mut reply) {
            ("XADD", Value::Bulk(id)) if is_clock_generated(id) => {
                self.clock_ids.insert(id.clone());
            }
            ("XINFO HELP" | "XGROUP HELP", Value::Array(lines))
                if lines.len() > 1 && lines.iter().all(|line| matches!(line, Value::Simple(_))) =>
            {
                return "<help>".into();
            }
            ("KEYS", keys) => sort_keys(keys),
            ("SCAN", Value::Array(page)) => page.iter_mut().for_each(sort_keys),
            _ => {}
        }
        let mut text = String::new();
        self.format_value(&command_name, &reply, ValuePosition::default(), &mut text);
        // Escape a trailing space, which editors would strip.
        text.strip_suffix(' ').map(|rest| format!("{rest}\\x20")).unwrap_or(text)
    }

    /// Formats the reply to an `EXEC` that ran the `queued` commands.
    pub fn format_exec_reply(&mut self, queued: &[Command], replies: Vec<Value>) -> String {
        let pairs = queued.iter().zip(replies);
        let texts: Vec<_> =
            pairs.map(|(command, reply)| self.format_reply(command, reply)).collect();
        format!("[{}]", texts.join(", "))
    }

    fn format_value(
        &self,
        command_name: &str,
        value: &Value,
        position: ValuePosition<'_>,
        text: &mut String,
    ) {
        match value {
            Value::Array(items) => {
                text.push('[');
                let mut field = &[][..];
                for (index, item) in items.iter().enumerate() {
                    text.push_str(if index > 0 { ", " } else { "" });
                    self.format_value(
                        command_name,
                        item,
                        ValuePosition { field, is_second_to_last: index + 2 == items.len() },
                        text,
                    );
                    field = get_bulk_string(item).filter(|_| index % 2 == 0).unwrap_or_default();
                }
                text.push(']');
            }
            Value::Map(pairs) => {
                text.push('{');
                for (index, (key, item)) in pairs.iter().enumerate() {
                    let _ = write!(text, "{}{key:?}: ", if index > 0 { ", " } else { "" });
                    let field = get_bulk_string(key).unwrap_or_default();
                    self.format_value(
                        command_name,
                        item,
                        ValuePosition { field, is_second_to_last: false },
                        text,
                    );
                }
                text.push('}');
            }
            Value::Bulk(id) if self.clock_ids.contains(id) => text.push_str("<clock-id>"),
            Value::Bulk(score) | Value::Double(score)
                if command_name.contains('Z')
                    && let Some(number) = parse_long_score(score) =>
            {
                let constructor =
                    if matches!(value, Value::Double(_)) { Value::Double } else { Value::Bulk };
                let _ = write!(text, "{:?}", constructor(number.to_string().into()));
            }
            Value::Integer(number @ 0..) => {
                text.push_str(&format_integer(command_name, position, (*number).into()))
            }
            other => drop(write!(text, "{other:?}")),
        }
    }
}

fn get_bulk_string(value: &Value) -> Option<&[u8]> {
    if let Value::Bulk(bytes) = value { Some(bytes) } else { None }
}

/// Formats `value`, as a placeholder if `command_name` and `position` make it server-specific.
fn format_integer(command_name: &str, position: ValuePosition<'_>, value: i128) -> String {
    let format_idle = || match value {
        ..MAX_CLOCK_OFFSET_MS => format!("<idle {value}>"),
        _ => format!("<since {}>", get_unix_time_ms() - value),
    };
    let format_ttl = |unit_ms: i128| match value * unit_ms {
        ms @ ..MAX_CLOCK_OFFSET_MS => format!("<ttl {ms}>"),
        ms => format!("<until {}>", get_unix_time_ms() + ms),
    };
    let format_relative = |kind: &str, ms: i128| match ms.abs() {
        ..MAX_CLOCK_OFFSET_MS => format!("<{kind} {ms}>"),
        _ => value.to_string(),
    };
    match (command_name, position.field, position.is_second_to_last) {
        ("XPENDING" | "XREADGROUP", _, true) | ("XINFO CONSUMERS", b"idle" | b"inactive", _) => {
            format_idle()
        }
        ("XINFO STREAM", b"seen-time" | b"active-time", _) | ("XINFO STREAM", _, true) => {
            format_relative("ago", get_unix_time_ms() - value)
        }
        ("XINFO STREAM", b"radix-tree-keys" | b"radix-tree-nodes", _) | ("MEMORY USAGE", ..) => {
            "<size>".into()
        }
        ("TTL", ..) => format_ttl(1000),
        ("PTTL", ..) => format_ttl(1),
        ("EXPIRETIME", ..) => format_relative("in", value * 1000 - get_unix_time_ms()),
        ("PEXPIRETIME", ..) => format_relative("in", value - get_unix_time_ms()),
        _ => value.to_string(),
    }
}

/// Parses a fractional score of 16 or more digits. Such a score has several decimal
/// representations, so the caller normalizes it to the shortest.
fn parse_long_score(text: &[u8]) -> Option<f64> {
    let mantissa = text.split(|&byte| byte == b'e').next()?;
    let digits =
        mantissa.iter().filter(|byte| byte.is_ascii_digit()).skip_while(|&&byte| byte == b'0');
    let has_fraction = mantissa.contains(&b'.');
    str::from_utf8(text).ok()?.parse().ok().filter(|_| has_fraction && digits.count() >= 16)
}

fn get_unix_time_ms() -> i128 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis().cast_signed()
}

/// Whether `id` has a timestamp near the current time and a small sequence number.
fn is_clock_generated(id: &[u8]) -> bool {
    EntryId::parse(id, IdSyntax::Full).is_some_and(|id| {
        (i128::from(id.ms) - get_unix_time_ms()).abs() < 2 * MINUTE_MS && id.seq <= u16::MAX.into()
    })
}

fn sort_keys(keys: &mut Value) {
    if let Value::Array(keys) = keys {
        keys.sort_by(|a, b| get_bulk_string(a).cmp(&get_bulk_string(b)));
    }
}

/// Splits `text` at the first time placeholder into the prefix, the number or bounds, and the rest.
fn split_at_time_placeholder(text: &str) -> Option<(&str, &str, &str)> {
    let start = text.match_indices('<').find_map(|(index, _)| {
        TIME_PLACEHOLDER_PREFIXES
            .iter()
            .find(|prefix| text[index..].starts_with(*prefix))
            .map(|prefix| index + prefix.len())
    })?;
    let end = start + text[start..].find('>')?;
    Some((&text[..start], &text[start..end], &text[end..]))
}

fn parse_bounds(text: &str) -> Option<RangeInclusive<i128>> {
    if let Some((low, high)) = text.split_once("..") {
        return Some(low.parse().ok()?..=high.parse().unwrap_or(i128::MAX));
    }
    let minutes: i128 = text.strip_prefix('~')?.strip_suffix('m')?.parse::<i64>().ok()?.into();
    Some((minutes - 2) * MINUTE_MS..=(minutes + 2) * MINUTE_MS)
}

/// Converts an `observed` reply to an expected reply by replacing time values with bounds.
pub fn to_expected_reply(mut observed: &str) -> String {
    let mut expected = String::new();
    while let Some((before, number, rest)) = split_at_time_placeholder(observed) {
        expected.push_str(before);
        match number.parse::<i128>() {
            Ok(ms) => drop(write!(expected, "~{}m", (ms + MINUTE_MS / 2).div_euclid(MINUTE_MS))),
            Err(_) => expected.push_str(number),
        }
        observed = rest;
    }
    expected + observed
}

pub fn is_matching_reply(mut expected: &str, mut observed: &str) -> bool {
    while let Some((expected_parts, observed_parts)) =
        split_at_time_placeholder(expected).zip(split_at_time_placeholder(observed))
    {
        let is_within_bounds = parse_bounds(expected_parts.1)
            .zip(observed_parts.1.parse().ok())
            .is_some_and(|(bounds, ms)| bounds.contains(&ms));
        if expected_parts.0 != observed_parts.0
            || !(is_within_bounds || expected_parts.1 == observed_parts.1)
        {
            return false;
        }
        (expected, observed) = (expected_parts.2, observed_parts.2);
    }
    expected == observed
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_pending_entry(idle_ms: i64, delivery_count: i64) -> String {
        let row = ["1-0", "c"].map(|word| Value::Bulk(word.into())).into_iter();
        let row = row.chain([idle_ms, delivery_count].map(Value::Integer)).collect();
        ReplyFormatter::default()
            .format_reply(&Command("xpending".into()), Value::Array(vec![Value::Array(row)]))
    }

    #[test]
    fn pending_entry_matches_only_within_idle_time_tolerance() {
        let expected = to_expected_reply(&format_pending_entry(3_600_004, 2));
        assert_eq!(expected, r#"[["1-0", "c", <idle ~60m>, 2]]"#);
        assert!(is_matching_reply(&expected, &format_pending_entry(3_609_000, 2)));
        assert!(!is_matching_reply(&expected, &format_pending_entry(3_600_004, 3)));
        assert!(!is_matching_reply(&expected, &format_pending_entry(4, 2)));
        assert!(!is_matching_reply(
            &to_expected_reply(&format_pending_entry(0, 2)),
            &format_pending_entry(-1, 2)
        ));
    }

    #[test]
    fn explicit_bounds_are_inclusive() {
        let is_within_bounds =
            |ms| is_matching_reply("[<idle 300..900>]", &format!("[<idle {ms}>]"));
        assert_eq!([299, 300, 900, 901].map(is_within_bounds), [false, true, true, false]);
        assert!(is_matching_reply("<idle 300..>", "<idle 99999>"));
    }
}
