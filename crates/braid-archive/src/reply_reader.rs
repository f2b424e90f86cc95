//! Reads RESP2 replies. It replaces the `redis` crate's parser, which is too slow for large pages.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use braid_protocol::{EntryId, IdSyntax};
use redis::Value;

use crate::Blob;
use crate::line::{Id, Line};

const BUFFER_BYTES: usize = 128 << 10;
const MAX_NESTING_DEPTH: usize = 32;
/// The length limit of a header, a status or an error.
const MAX_LINE_BYTES: u64 = 1 << 20;
/// A header's length is not trusted beyond this many array elements.
const MAX_PREALLOCATED_ITEMS: usize = 10_000;

pub struct ReplyReader<R>(BufReader<R>);

/// The first line of a value.
enum Header {
    Array(usize),
    BulkString(usize),
    /// A value that has no further bytes.
    Scalar(Box<Value>),
}

impl<R: Read> ReplyReader<R> {
    pub fn new(input: R) -> Self {
        Self(BufReader::with_capacity(BUFFER_BYTES, input))
    }

    pub fn get_mut(&mut self) -> &mut R {
        self.0.get_mut()
    }

    pub fn read_reply(&mut self) -> io::Result<Value> {
        let header = self.read_header()?;
        self.read_value(header, 0)
    }

    /// Reads the reply to `XRANGE`. The inner `Err` is a reply that is not an array.
    pub fn read_entries(&mut self) -> io::Result<Result<Vec<Line>, Value>> {
        match self.read_header()? {
            Header::Array(length) => self.read_items(length, Self::read_entry).map(Ok),
            header => self.read_value(header, 0).map(Err),
        }
    }

    fn read_entry(&mut self) -> io::Result<Line> {
        let build_error = || build_protocol_error("an entry must be an ID and an array of strings");
        let Header::Array(2) = self.read_header()? else { return Err(build_error()) };
        let Header::BulkString(length) = self.read_header()? else { return Err(build_error()) };
        let id = self.read_payload(length, |text| EntryId::parse(&text, IdSyntax::Full))?;
        let Header::Array(length) = self.read_header()? else { return Err(build_error()) };
        let fields = self.read_items(length, |reader| match reader.read_header()? {
            Header::BulkString(length) => {
                reader.read_payload(length, |bytes| Blob::from(bytes.into_owned()))
            }
            _ => Err(build_error()),
        })?;
        Ok(Line::Entry { id: Id(id.ok_or_else(build_error)?), fields })
    }

    fn read_value(&mut self, header: Header, depth: usize) -> io::Result<Value> {
        match header {
            Header::Scalar(value) => Ok(*value),
            Header::BulkString(length) => {
                self.read_payload(length, |bytes| Value::BulkString(bytes.into_owned()))
            }
            Header::Array(_) if depth == MAX_NESTING_DEPTH => {
                Err(build_protocol_error("the arrays are nested too deeply"))
            }
            Header::Array(length) => {
                let read_item = |reader: &mut Self| {
                    let header = reader.read_header()?;
                    reader.read_value(header, depth + 1)
                };
                self.read_items(length, read_item).map(Value::Array)
            }
        }
    }

    #[inline]
    fn read_items<T>(
        &mut self,
        length: usize,
        read_item: impl Fn(&mut Self) -> io::Result<T>,
    ) -> io::Result<Vec<T>> {
        let mut items = Vec::with_capacity(length.min(MAX_PREALLOCATED_ITEMS));
        for _ in 0..length {
            items.push(read_item(self)?);
        }
        Ok(items)
    }

    #[inline]
    fn read_header(&mut self) -> io::Result<Header> {
        let Some((header, line_bytes)) = parse_length_header(self.0.buffer()) else {
            return self.read_header_line();
        };
        self.0.consume(line_bytes);
        Ok(header)
    }

    /// Reads a scalar, or a header that is not completely buffered.
    fn read_header_line(&mut self) -> io::Result<Header> {
        let mut line = Vec::new();
        let line_bytes = self.0.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
        if !line.ends_with(b"\n") && (line_bytes as u64) < MAX_LINE_BYTES {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        if let Some((header, _)) = parse_length_header(&line) {
            return Ok(header);
        }
        let value = parse_scalar(&line).ok_or_else(|| {
            build_protocol_error(&format!("{} is not RESP2", Blob::from(line.clone())))
        })?;
        Ok(Header::Scalar(Box::new(value)))
    }

    /// Reads the `length` bytes of a bulk string and its terminator.
    #[inline]
    fn read_payload<T>(
        &mut self,
        length: usize,
        convert: impl FnOnce(Cow<'_, [u8]>) -> T,
    ) -> io::Result<T> {
        if let Some((payload, [b'\r', b'\n', ..])) = self.0.buffer().split_at_checked(length) {
            let value = convert(payload.into());
            self.0.consume(length + 2);
            return Ok(value);
        }
        let (mut payload, mut terminator) = (Vec::with_capacity(length.min(BUFFER_BYTES)), [0; 2]);
        if self.0.by_ref().take(length as u64).read_to_end(&mut payload)? < length {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        self.0.read_exact(&mut terminator)?;
        if terminator != *b"\r\n" {
            return Err(build_protocol_error("a bulk string must end with CRLF"));
        }
        Ok(convert(payload.into()))
    }
}

/// Parses the header of an array or a bulk string. Also returns the size of its line.
#[inline]
fn parse_length_header(input: &[u8]) -> Option<(Header, usize)> {
    let [type_byte @ (b'*' | b'$'), b'0'..=b'9', ..] = *input else { return None };
    let (mut rest, mut length) = (&input[1..], 0_usize);
    while let [digit @ b'0'..=b'9', remainder @ ..] = rest {
        (rest, length) = (remainder, length.checked_mul(10)?.checked_add((digit - b'0').into())?);
    }
    let line_bytes = input.len() - rest.strip_prefix(b"\r\n")?.len();
    let header = if type_byte == b'*' { Header::Array(length) } else { Header::BulkString(length) };
    Some((header, line_bytes))
}

fn parse_scalar(line: &[u8]) -> Option<Value> {
    match str::from_utf8(line.strip_suffix(b"\r\n")?).ok()?.split_at_checked(1)? {
        ("+", "OK") => Some(Value::Okay),
        ("+", status) => Some(Value::SimpleString(status.to_owned())),
        (":", digits) => digits.parse().ok().map(Value::Int),
        ("$" | "*", "-1") => Some(Value::Nil),
        ("-", _) => redis::parse_redis_value(line).ok(),
        _ => None,
    }
}

fn build_protocol_error(cause: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("invalid reply: {cause}"))
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    fn generate_reply(rng: &mut StdRng, depth: usize) -> Vec<u8> {
        let scalars = ["+OK", "+QUEUED", ":-12", "$-1", "*-1", "-ERR a b", "-NOGROUP c", "-X"];
        let length = rng.random_range(0..13_usize);
        match rng.random_range(0..if depth < 3 { 3 } else { 2 }) {
            0 => format!("{}\r\n", scalars.choose(rng).unwrap()).into_bytes(),
            1 => {
                let payload = (0..length).map(|_| *b"\r\n$1\xff".choose(rng).unwrap());
                format!("${length}\r\n").bytes().chain(payload).chain(*b"\r\n").collect()
            }
            _ => {
                let items = (0..length).flat_map(|_| generate_reply(rng, depth + 1));
                format!("*{length}\r\n").bytes().chain(items).collect()
            }
        }
    }

    #[test]
    fn replies_match_library_parser_and_truncation_fails() {
        for seed in 0..1000 {
            let rng = &mut StdRng::seed_from_u64(seed);
            let (reply, buffer_bytes) = (generate_reply(rng, 0), rng.random_range(1..64));
            let read_prefix = |length: usize| {
                ReplyReader(BufReader::with_capacity(buffer_bytes, &reply[..length])).read_reply()
            };
            let expected = redis::parse_redis_value(&reply).unwrap();
            assert_eq!(read_prefix(reply.len()).unwrap(), expected, "seed {seed}");
            assert!(read_prefix(rng.random_range(0..reply.len())).is_err(), "seed {seed}");
        }
    }

    #[test]
    fn entry_page_is_parsed_at_every_buffer_size() {
        let input = b"*1\r\n*2\r\n$3\r\n1-2\r\n*2\r\n$0\r\n\r\n$2\r\n\r\n\r\n-ERR a\r\n";
        for buffer_bytes in 1..=input.len() {
            let mut reader = ReplyReader(BufReader::with_capacity(buffer_bytes, &input[..]));
            let lines = serde_json::to_string(&reader.read_entries().unwrap().unwrap()).unwrap();
            assert_eq!(lines, r#"[{"type":"entry","id":"1-2","fields":["","\r\n"]}]"#);
            assert!(matches!(reader.read_entries(), Ok(Err(Value::ServerError(_)))));
        }
    }

    #[test]
    fn malformed_replies_are_rejected() {
        let nested = "*1\r\n".repeat(MAX_NESTING_DEPTH + 1);
        let overflow = "$99999999999999999999\r\n";
        for input in ["HTTP/1.1 400\r\n", "$1\r\nabc\r\n", ":x\r\n", "+OK\n", overflow, &nested] {
            let error = ReplyReader::new(input.as_bytes()).read_reply().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidData, "{input:?}");
        }
    }
}
