//! Incrementally parses requests from a connection's input.
//!
//! The result never depends on how the input was split into reads, and each byte is scanned a
//! bounded number of times. Memory grows with the bytes received, never with a declared length.

use bytes::Bytes;

use super::args::{Args, Span, parse_integer};
use super::inline;

/// The maximum length of an inline command or a header line.
const MAX_LINE_BYTES: usize = 64 << 10;
/// Above these limits, Redis also rejects the header as invalid.
const REDIS_MAX_ARGUMENTS: i64 = i32::MAX as i64;
const REDIS_MAX_BULK_BYTES: i64 = 512 << 20;
/// The maximum `spans` capacity that an idle parser retains.
const MAX_IDLE_SPANS: usize = 16;

/// The request size limits that apply to a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limits {
    BeforeAuth,
    Full,
}

impl Limits {
    pub const MAX_ARGUMENTS: usize = 1 << 20;
    pub const MAX_REQUEST_BYTES: usize = 64 << 20;
    const MAX_ARGUMENTS_BEFORE_AUTH: usize = 10;
    const MAX_BULK_BYTES_BEFORE_AUTH: usize = 16 << 10;

    #[inline]
    fn check_count(self, count: i64) -> Result<usize, ProtocolError> {
        match count.max(0) as usize {
            _ if count > REDIS_MAX_ARGUMENTS => Err(ProtocolError::InvalidCount),
            count if self == Self::BeforeAuth && count > Self::MAX_ARGUMENTS_BEFORE_AUTH => {
                Err(ProtocolError::CountTooLargeBeforeAuth)
            }
            count if count > Self::MAX_ARGUMENTS => Err(ProtocolError::TooManyArguments),
            count => Ok(count),
        }
    }

    /// Validates `length`, and returns the end offset of the bulk string at offset `start`.
    #[inline]
    fn check_bulk(self, start: usize, length: i64) -> Result<usize, ProtocolError> {
        match length as usize {
            _ if !(0..=REDIS_MAX_BULK_BYTES).contains(&length) => Err(ProtocolError::InvalidLength),
            length if self == Self::BeforeAuth && length > Self::MAX_BULK_BYTES_BEFORE_AUTH => {
                Err(ProtocolError::LengthTooLargeBeforeAuth)
            }
            length if start + length + 2 > Self::MAX_REQUEST_BYTES => Err(ProtocolError::TooLarge),
            length => Ok(start + length),
        }
    }
}

/// Malformed input. The next request cannot be located after it, so the connection must close.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    #[error("invalid multibulk length")]
    InvalidCount,
    #[error("invalid bulk length")]
    InvalidLength,
    #[error("too big mbulk count string")]
    CountLineTooLong,
    #[error("too big bulk count string")]
    LengthLineTooLong,
    #[error("too big inline request")]
    InlineTooLong,
    #[error("unbalanced quotes in request")]
    UnbalancedQuotes,
    #[error("expected '$', got")]
    ExpectedBulk(u8),
    #[error("unauthenticated multibulk length")]
    CountTooLargeBeforeAuth,
    #[error("unauthenticated bulk length")]
    LengthTooLargeBeforeAuth,
    #[error("bulk string has no CRLF at its declared length")]
    UnterminatedBulk,
    #[error("a request may have at most {} arguments", Limits::MAX_ARGUMENTS)]
    TooManyArguments,
    #[error("a request may be at most {} MiB", Limits::MAX_REQUEST_BYTES >> 20)]
    TooLarge,
}

impl ProtocolError {
    /// Returns the error message for the client. It may quote a byte that is not valid UTF-8.
    pub fn format_message(self) -> Bytes {
        let mut message = format!("Protocol error: {self}").into_bytes();
        if let Self::ExpectedBulk(byte) = self {
            message.extend([b' ', b'\'', byte, b'\'']);
        }
        message.into()
    }
}

/// One request. A blank line or an empty array has no arguments.
#[derive(Debug)]
pub struct Frame<'a> {
    pub args: Args<'a>,
    /// The number of input bytes that the request occupies.
    pub size_bytes: usize,
}

/// The parsing state of the request at the start of the input.
#[derive(Debug, Default)]
pub struct Parser {
    spans: Vec<Span>,
    /// The argument count in the array header, or 0 before the header has been parsed.
    expected_arg_count: usize,
    /// The offset of the next header.
    position: usize,
    /// There is no line terminator between `position` and this offset.
    search_offset: usize,
    /// The unquoted arguments of an inline command.
    inline_buffer: Vec<u8>,
}

impl Parser {
    /// Parses the request at the start of `input`. After `None`, call again with the same bytes
    /// plus new ones. After a frame, call with the bytes that follow it.
    #[inline]
    pub fn parse<'a>(
        &'a mut self,
        input: &'a [u8],
        limits: Limits,
    ) -> Result<Option<Frame<'a>>, ProtocolError> {
        if self.expected_arg_count == 0 {
            self.spans.clear();
            match input.first() {
                None => return Ok(None),
                Some(b'*') => {}
                Some(_) => return self.parse_inline(input),
            }
            let Some((count, next)) = self.parse_header(input, b'*')? else { return Ok(None) };
            (self.expected_arg_count, self.position) = (limits.check_count(count)?, next);
        }
        while self.spans.len() < self.expected_arg_count {
            let Some((length, start)) = self.parse_header(input, b'$')? else { return Ok(None) };
            let end = limits.check_bulk(start, length)?;
            match input.get(end..end + 2) {
                Some(b"\r\n") => self.spans.push(Span::new(start, end)),
                Some(_) => return Err(ProtocolError::UnterminatedBulk),
                None => return Ok(None),
            }
            self.position = end + 2;
        }
        let size_bytes = self.position;
        (self.expected_arg_count, self.position, self.search_offset) = (0, 0, 0);
        Ok(Some(Frame { args: Args::new(&input[..size_bytes], &self.spans), size_bytes }))
    }

    /// The number of arguments parsed so far in an incomplete request.
    pub fn pending_arg_count(&self) -> usize {
        if self.expected_arg_count == 0 { 0 } else { self.spans.len() }
    }

    /// Frees the allocations left by a large request.
    pub fn shrink(&mut self) {
        if self.expected_arg_count == 0 && self.spans.capacity() > MAX_IDLE_SPANS {
            self.spans = Vec::new();
        }
        self.inline_buffer = Vec::new();
    }

    /// Parses the header line at `position`. Returns its number and the offset after the line.
    #[inline]
    fn parse_header(
        &mut self,
        input: &[u8],
        type_byte: u8,
    ) -> Result<Option<(i64, usize)>, ProtocolError> {
        let digit = |byte: u8| i64::from(byte - b'0');
        let (number, size) = match input[self.position..] {
            [first, a @ b'0'..=b'9', b'\r', b'\n', ..] if first == type_byte => (digit(a), 4),
            [first, a @ b'1'..=b'9', b @ b'0'..=b'9', b'\r', b'\n', ..] if first == type_byte => {
                (digit(a) * 10 + digit(b), 5)
            }
            [first, a @ b'1'..=b'9', b @ b'0'..=b'9', c @ b'0'..=b'9', b'\r', b'\n', ..]
                if first == type_byte =>
            {
                (digit(a) * 100 + digit(b) * 10 + digit(c), 6)
            }
            _ => return self.parse_header_slow(input, type_byte),
        };
        Ok(Some((number, self.position + size)))
    }

    fn parse_header_slow(
        &mut self,
        input: &[u8],
        type_byte: u8,
    ) -> Result<Option<(i64, usize)>, ProtocolError> {
        let (invalid_error, too_long_error) = match type_byte {
            b'*' => (ProtocolError::InvalidCount, ProtocolError::CountLineTooLong),
            _ => (ProtocolError::InvalidLength, ProtocolError::LengthLineTooLong),
        };
        match input.get(self.position) {
            None => return Ok(None),
            Some(&first) if first != type_byte => return Err(ProtocolError::ExpectedBulk(first)),
            Some(_) => {}
        }
        let Some(end) = self.find_line_end(input, b'\r', too_long_error)? else { return Ok(None) };
        let number = parse_integer(&input[self.position + 1..end]).ok_or(invalid_error)?;
        match input.get(end + 1) {
            Some(b'\n') => Ok(Some((number, end + 2))),
            Some(_) => Err(invalid_error),
            None => Ok(None),
        }
    }

    fn parse_inline(&mut self, input: &[u8]) -> Result<Option<Frame<'_>>, ProtocolError> {
        let Some(end) = self.find_line_end(input, b'\n', ProtocolError::InlineTooLong)? else {
            return Ok(None);
        };
        self.search_offset = 0;
        self.inline_buffer.clear();
        inline::split_arguments(&input[..end], &mut self.inline_buffer, &mut self.spans)?;
        Ok(Some(Frame { args: Args::new(&self.inline_buffer, &self.spans), size_bytes: end + 1 }))
    }

    /// Finds `terminator` in the line at `position`, resuming from `search_offset`.
    fn find_line_end(
        &mut self,
        input: &[u8],
        terminator: u8,
        too_long_error: ProtocolError,
    ) -> Result<Option<usize>, ProtocolError> {
        let limit = self.position + MAX_LINE_BYTES + 1;
        let (start, end) = (self.search_offset.max(self.position), input.len().min(limit));
        let line_end = memchr::memchr(terminator, &input[start..end]).map(|offset| start + offset);
        self.search_offset = line_end.unwrap_or(end);
        if self.search_offset == limit { Err(too_long_error) } else { Ok(line_end) }
    }
}
