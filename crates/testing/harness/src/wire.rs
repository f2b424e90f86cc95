//! Client-side RESP2 and RESP3: encodes commands and tokenizes replies without allocating.

/// Appends the RESP encoding of the command `args` to `output`.
pub fn encode_command<A: AsRef<[u8]>>(output: &mut Vec<u8>, args: &[A]) {
    encode_header(output, b'*', args.len());
    for arg in args {
        encode_bulk_string(output, arg.as_ref());
    }
}

/// Appends the header line of an aggregate or a bulk string to `output`.
pub fn encode_header(output: &mut Vec<u8>, type_byte: u8, len: usize) {
    output.push(type_byte);
    output.extend_from_slice(itoa::Buffer::new().format(len).as_bytes());
    output.extend_from_slice(b"\r\n");
}

/// Appends `bytes` to `output` as a bulk string.
pub fn encode_bulk_string(output: &mut Vec<u8>, bytes: &[u8]) {
    encode_header(output, b'$', bytes.len());
    output.extend_from_slice(bytes);
    output.extend_from_slice(b"\r\n");
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the reply is not valid RESP at \"{0}\"")]
pub struct MalformedReply(String);

impl MalformedReply {
    #[cold]
    pub fn from_input(input: &[u8]) -> Self {
        Self(input[..input.len().min(40)].escape_ascii().to_string())
    }
}

/// A scalar or an aggregate header. The `u8` is the RESP type byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token<'a> {
    /// `+`, `-`, `:`, `,`, `(`, `#` or `_`, and the rest of the line.
    Line(u8, &'a [u8]),
    /// `$`, `=` or `!`, and the string.
    Blob(u8, &'a [u8]),
    /// `*`, `~`, `>` or `%`, and the number of values that follow, with two per map entry.
    Aggregate(u8, usize),
    /// RESP2's `$-1` or `*-1`.
    Nil(u8),
}

impl<'a> Token<'a> {
    /// Parses the first token of `input`. Returns it with its size, or `None` if it is incomplete.
    #[inline]
    pub fn parse(input: &'a [u8]) -> Result<Option<(Self, usize)>, MalformedReply> {
        let Some(&type_byte) = input.first() else { return Ok(None) };
        match type_byte {
            b'$' | b'=' | b'!' | b'*' | b'~' | b'>' | b'%' => {
                Self::parse_length_prefixed(type_byte, input)
            }
            b'+' | b'-' | b':' | b',' | b'(' | b'#' | b'_' => {
                let Some(end) = memchr::memchr(b'\n', input) else { return Ok(None) };
                let line = input[1..end]
                    .strip_suffix(b"\r")
                    .ok_or_else(|| MalformedReply::from_input(input))?;
                Ok(Some((Self::Line(type_byte, line), end + 1)))
            }
            _ => Err(MalformedReply::from_input(input)),
        }
    }

    #[inline]
    fn parse_length_prefixed(
        type_byte: u8,
        input: &'a [u8],
    ) -> Result<Option<(Self, usize)>, MalformedReply> {
        const MAX_DIGITS: usize = 10;
        let (mut len, mut offset) = (0, 1);
        while let Some(digit @ b'0'..=b'9') = input.get(offset).filter(|_| offset <= MAX_DIGITS) {
            len = len * 10 + usize::from(digit - b'0');
            offset += 1;
        }
        let body = match (&input[offset..], offset > 1) {
            ([b'\r', b'\n', body @ ..], true) => body,
            ([b'-', b'1', b'\r', b'\n', ..], false) if matches!(type_byte, b'$' | b'*') => {
                return Ok(Some((Self::Nil(type_byte), 5)));
            }
            ([b'\r'] | [], true) => return Ok(None),
            (rest, false) if b"-1\r".starts_with(rest) => return Ok(None),
            _ => return Err(MalformedReply::from_input(input)),
        };
        match type_byte {
            b'*' | b'~' | b'>' => Ok(Some((Self::Aggregate(type_byte, len), offset + 2))),
            b'%' => Ok(Some((Self::Aggregate(type_byte, 2 * len), offset + 2))),
            _ => match body.get(len..len + 2) {
                None => Ok(None),
                Some([b'\r', b'\n']) => {
                    Ok(Some((Self::Blob(type_byte, &body[..len]), offset + len + 4)))
                }
                Some(_) => Err(MalformedReply::from_input(input)),
            },
        }
    }
}

/// Finds reply boundaries incrementally, so a reply that spans several reads is scanned once.
#[derive(Debug, Default)]
pub struct Scanner {
    /// The number of values that the unfinished aggregates still need.
    remaining_values: usize,
}

impl Scanner {
    /// Passes each complete token to `visit`, up to the end of one reply. Returns the number of
    /// bytes consumed, which the next `input` must exclude, and whether the reply is complete.
    #[inline]
    pub fn scan<'a>(
        &mut self,
        input: &'a [u8],
        mut visit: impl FnMut(Token<'a>),
    ) -> Result<(usize, bool), MalformedReply> {
        let mut consumed_bytes = 0;
        while let Some((token, size)) = Token::parse(&input[consumed_bytes..])? {
            consumed_bytes += size;
            self.remaining_values = self.remaining_values.saturating_sub(1);
            if let Token::Aggregate(_, value_count) = token {
                self.remaining_values += value_count;
            }
            visit(token);
            if self.remaining_values == 0 {
                return Ok((consumed_bytes, true));
            }
        }
        Ok((consumed_bytes, false))
    }
}
