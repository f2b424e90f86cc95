//! A parsed RESP reply. Two values are equal only if their wire encodings were equal.

use std::fmt;

use anyhow::{Context, Result, bail};
use bytes::Bytes;

use crate::wire::{MalformedReply, Token};

/// The nesting limit: above that of any real reply, and low enough to prevent stack overflow.
const MAX_DEPTH: usize = 64;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Value {
    Simple(Bytes),
    Error(Bytes),
    Integer(i64),
    Bulk(Bytes),
    Array(Vec<Value>),
    /// RESP2's `$-1`.
    NullBulk,
    /// RESP2's `*-1`.
    NullArray,
    /// RESP3's `_`.
    Null,
    Boolean(bool),
    /// The number's text, exactly as received.
    Double(Bytes),
    BigNumber(Bytes),
    /// Includes the format prefix, such as `txt:`.
    Verbatim(Bytes),
    BulkError(Bytes),
    Map(Vec<(Value, Value)>),
    Set(Vec<Value>),
    Push(Vec<Value>),
}

impl Value {
    /// Parses `reply`, which must contain exactly one complete reply.
    pub fn parse(reply: &Bytes) -> Result<Self, MalformedReply> {
        let mut remaining = &reply[..];
        let value = Self::parse_next(reply, &mut remaining, 0)?;
        if remaining.is_empty() { Ok(value) } else { Err(MalformedReply::from_input(remaining)) }
    }

    fn parse_next(
        reply: &Bytes,
        remaining: &mut &[u8],
        depth: usize,
    ) -> Result<Self, MalformedReply> {
        let start = *remaining;
        let build_error = || MalformedReply::from_input(start);
        let (token, size) =
            Token::parse(start)?.filter(|_| depth < MAX_DEPTH).ok_or_else(build_error)?;
        *remaining = &start[size..];
        let mut parse_child = || Self::parse_next(reply, remaining, depth + 1);
        Ok(match token {
            Token::Line(b'+', text) => Self::Simple(reply.slice_ref(text)),
            Token::Line(b'-', text) => Self::Error(reply.slice_ref(text)),
            Token::Line(b',', text) => Self::Double(reply.slice_ref(text)),
            Token::Line(b'(', text) => Self::BigNumber(reply.slice_ref(text)),
            Token::Line(b':', text) => {
                let number = str::from_utf8(text).ok().and_then(|text| text.parse::<i64>().ok());
                let canonical =
                    number.filter(|&n| itoa::Buffer::new().format(n).as_bytes() == text);
                Self::Integer(canonical.ok_or_else(build_error)?)
            }
            Token::Line(b'#', b"t") => Self::Boolean(true),
            Token::Line(b'#', b"f") => Self::Boolean(false),
            Token::Line(b'_', b"") => Self::Null,
            Token::Line(..) => return Err(build_error()),
            Token::Blob(b'=', text) => Self::Verbatim(reply.slice_ref(text)),
            Token::Blob(b'!', text) => Self::BulkError(reply.slice_ref(text)),
            Token::Blob(_, bytes) => Self::Bulk(reply.slice_ref(bytes)),
            Token::Nil(b'$') => Self::NullBulk,
            Token::Nil(_) => Self::NullArray,
            Token::Aggregate(b'%', value_count) => {
                let pairs = (0..value_count / 2).map(|_| Ok((parse_child()?, parse_child()?)));
                Self::Map(pairs.collect::<Result<_, _>>()?)
            }
            Token::Aggregate(kind, value_count) => {
                let items = (0..value_count).map(|_| parse_child()).collect::<Result<_, _>>()?;
                match kind {
                    b'~' => Self::Set(items),
                    b'>' => Self::Push(items),
                    _ => Self::Array(items),
                }
            }
        })
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null | Self::NullBulk | Self::NullArray)
    }

    pub fn is_error(&self) -> bool {
        matches!(self, Self::Error(_) | Self::BulkError(_))
    }

    /// Converts an error reply to `Err`, and any other reply to `Ok`.
    pub fn into_result(self) -> Result<Self> {
        if self.is_error() { bail!("the server replied {self:?}") } else { Ok(self) }
    }

    pub fn as_integer(&self) -> Result<i64> {
        match self {
            Self::Integer(number) => Ok(*number),
            other => bail!("expected an integer, got {other:?}"),
        }
    }

    /// Returns the contents of a simple, bulk or verbatim string.
    pub fn as_bytes(&self) -> Result<&[u8]> {
        match self {
            Self::Simple(bytes) | Self::Bulk(bytes) => Ok(bytes),
            Self::Verbatim(bytes) => {
                bytes.get(4..).context("a verbatim string has no format prefix")
            }
            other => bail!("expected a string, got {other:?}"),
        }
    }

    pub fn as_text(&self) -> Result<&str> {
        Ok(str::from_utf8(self.as_bytes()?)?)
    }

    pub fn as_array(&self) -> Result<&[Value]> {
        match self {
            Self::Array(items) | Self::Set(items) | Self::Push(items) => Ok(items),
            other => bail!("expected an array, got {other:?}"),
        }
    }

    /// Looks up `name` in a RESP3 map, or in the equivalent flat key-value array of RESP2.
    pub fn get_field(&self, name: &str) -> Result<&Value> {
        let has_name = |key: &Value| key.as_bytes().is_ok_and(|key| key == name.as_bytes());
        let found = match self {
            Self::Map(pairs) => pairs.iter().find(|(key, _)| has_name(key)).map(|(_, value)| value),
            _ => self
                .as_array()?
                .as_chunks()
                .0
                .iter()
                .find(|[key, _]| has_name(key))
                .map(|[_, value]| value),
        };
        found.with_context(|| format!("no field {name} in {self:?}"))
    }

    /// Looks up the integer field `name`, and converts it to `T`.
    pub fn get_number<T: TryFrom<i64>>(&self, name: &str) -> Result<T> {
        let number = self.get_field(name)?.as_integer()?;
        T::try_from(number).ok().with_context(|| format!("field {name} is out of range: {number}"))
    }
}

/// Formats the value on one line, with distinct syntax per type and control characters escaped.
impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Simple(text) => write!(f, "+{}", text.escape_ascii()),
            Self::Error(text) => write!(f, "-{}", text.escape_ascii()),
            Self::Integer(number) => write!(f, "{number}"),
            Self::Bulk(bytes) => write!(f, "\"{}\"", bytes.escape_ascii()),
            Self::Array(items) => write!(f, "{items:?}"),
            Self::NullBulk => f.write_str("null-bulk"),
            Self::NullArray => f.write_str("null-array"),
            Self::Null => f.write_str("null"),
            Self::Boolean(flag) => write!(f, "{flag}"),
            Self::Double(text) => write!(f, "double({})", text.escape_ascii()),
            Self::BigNumber(text) => write!(f, "big({})", text.escape_ascii()),
            Self::Verbatim(text) => write!(f, "=\"{}\"", text.escape_ascii()),
            Self::BulkError(text) => write!(f, "!\"{}\"", text.escape_ascii()),
            Self::Map(pairs) => f.debug_map().entries(pairs.iter().map(|(k, v)| (k, v))).finish(),
            Self::Set(items) => write!(f, "~{items:?}"),
            Self::Push(items) => write!(f, ">{items:?}"),
        }
    }
}
