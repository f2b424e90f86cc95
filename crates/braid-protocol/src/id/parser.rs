//! Parses entry IDs from text, for every front end and tool.

use std::str::FromStr;

use super::EntryId;

/// The length of the longest ID argument that Redis accepts.
const MAX_REDIS_ID_BYTES: usize = 127;

/// The spellings that [`EntryId::parse`] accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdSyntax {
    /// `ms-seq`. Each part is decimal, with an optional `+`.
    Full,
    /// As [`Self::Full`], or `ms`, which means `ms-0`.
    OptionalSequence,
    /// A Redis argument: `ms-seq`, or `ms`, which gets `default_seq`. The text ends at its first
    /// NUL byte, and [`parse_redis_unsigned`] parses each part.
    Redis { default_seq: u64 },
    /// As [`Self::Redis`], or `-` for the minimum ID, or `+` for the maximum.
    RedisBound { default_seq: u64 },
}

/// The text is not an entry ID in [`IdSyntax::Full`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not an ID such as \"1700000000000-0\"")]
pub struct ParseIdError(String);

impl EntryId {
    /// Returns `None` if `text` is not valid in `syntax`.
    #[inline]
    pub fn parse(text: &[u8], syntax: IdSyntax) -> Option<Self> {
        match syntax {
            IdSyntax::Full => Self::parse_parts(text, None, parse_decimal),
            IdSyntax::OptionalSequence => Self::parse_parts(text, Some(0), parse_decimal),
            IdSyntax::Redis { default_seq } => {
                Self::parse_parts(truncate_at_nul(text)?, Some(default_seq), parse_redis_unsigned)
            }
            IdSyntax::RedisBound { default_seq } => match truncate_at_nul(text)? {
                b"-" => Some(Self::MIN),
                b"+" => Some(Self::MAX),
                text => Self::parse_parts(text, Some(default_seq), parse_redis_unsigned),
            },
        }
    }

    /// Parses the `ms-*` argument of `XADD`, and returns `ms`.
    pub fn parse_wildcard_ms(text: &[u8]) -> Option<u64> {
        let ms = truncate_at_nul(text)?.strip_suffix(b"-*")?;
        if ms.contains(&b'-') { None } else { parse_redis_unsigned(ms) }
    }

    #[inline]
    fn parse_parts(
        text: &[u8],
        default_seq: Option<u64>,
        parse_part: impl Fn(&[u8]) -> Option<u64>,
    ) -> Option<Self> {
        Some(match text.iter().position(|&byte| byte == b'-') {
            Some(dash_index) => {
                Self::new(parse_part(&text[..dash_index])?, parse_part(&text[dash_index + 1..])?)
            }
            None => Self::new(parse_part(text)?, default_seq?),
        })
    }
}

/// Accepts [`IdSyntax::Full`], which is what `Display` writes.
impl FromStr for EntryId {
    type Err = ParseIdError;

    fn from_str(text: &str) -> Result<Self, ParseIdError> {
        Self::parse(text.as_bytes(), IdSyntax::Full).ok_or_else(|| ParseIdError(text.to_owned()))
    }
}

/// Parses one part of an ID, or a cursor. Like Redis, accepts leading spaces, zeros and signs, and
/// wraps a negative number to `u64` unless it is an `i64` in canonical form.
#[inline]
pub fn parse_redis_unsigned(text: &[u8]) -> Option<u64> {
    parse_digits(text).or_else(|| {
        let space_count =
            text.iter().take_while(|byte| matches!(byte, b' ' | b'\t'..=b'\r')).count();
        match &text[space_count..] {
            [b'-', digits @ ..] => {
                let magnitude = parse_digits(digits)?;
                let is_canonical = space_count == 0
                    && !digits.starts_with(b"0")
                    && magnitude <= i64::MIN.unsigned_abs();
                (!is_canonical).then_some(magnitude.wrapping_neg())
            }
            unsigned => parse_decimal(unsigned),
        }
    })
}

/// Truncates `text` at its first NUL byte. Returns `None` if it exceeds `MAX_REDIS_ID_BYTES`.
#[inline]
fn truncate_at_nul(text: &[u8]) -> Option<&[u8]> {
    (text.len() <= MAX_REDIS_ID_BYTES)
        .then(|| &text[..text.iter().position(|&byte| byte == 0).unwrap_or(text.len())])
}

#[inline]
fn parse_decimal(text: &[u8]) -> Option<u64> {
    parse_digits(text.strip_prefix(b"+").unwrap_or(text))
}

#[inline]
fn parse_digits(text: &[u8]) -> Option<u64> {
    let push_digit = |value: u64, byte: &u8| {
        let digit = byte.is_ascii_digit().then(|| u64::from(byte - b'0'))?;
        value.checked_mul(10)?.checked_add(digit)
    };
    text.iter().try_fold(0, push_digit).filter(|_| !text.is_empty())
}
