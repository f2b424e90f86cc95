//! Encodes replies in RESP2 or RESP3. Callers use the same calls for both protocols.

use braid_protocol::{EntryId, Fields};

/// Enough for the replies to a typical pipeline, so that the buffer rarely reallocates.
const INITIAL_CAPACITY_BYTES: usize = 4 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocol {
    #[default]
    Resp2 = 2,
    Resp3 = 3,
}

#[derive(Debug, Default)]
pub struct Writer {
    buffer: Vec<u8>,
    pub protocol: Protocol,
}

impl Writer {
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.buffer
    }

    pub fn capacity(&self) -> usize {
        self.buffer.capacity()
    }

    /// Clears the buffer, and shrinks its capacity to at most `max_capacity_bytes`.
    pub fn clear(&mut self, max_capacity_bytes: usize) {
        self.buffer.clear();
        self.buffer.shrink_to(max_capacity_bytes);
    }

    /// Runs `write` with a RESP2 writer that appends to `buffer`.
    pub fn append_to_buffer(buffer: &mut Vec<u8>, write: impl FnOnce(&mut Self) -> &mut Self) {
        let mut writer = Self { buffer: std::mem::take(buffer), ..Self::default() };
        *buffer = std::mem::take(&mut write(&mut writer).buffer);
    }

    /// Preallocates the buffer for a pipeline's replies.
    pub fn reserve_capacity(&mut self) {
        self.buffer.reserve(INITIAL_CAPACITY_BYTES);
    }

    /// Frees the buffer. Call after its bytes have been sent.
    pub fn release_buffer(&mut self) {
        self.buffer = Vec::new();
    }

    pub fn write_ok(&mut self) -> &mut Self {
        self.write_raw(b"+OK\r\n")
    }

    /// Writes a simple string. `text` is not escaped, so it must never come from a client.
    pub fn write_status(&mut self, text: &str) -> &mut Self {
        self.write_raw(b"+").write_raw(text.as_bytes()).write_raw(b"\r\n")
    }

    /// Replaces line breaks in `message` with spaces, so that quoted input cannot inject a reply.
    pub fn write_error(&mut self, code: &str, message: &[u8]) -> &mut Self {
        self.write_raw(b"-").write_raw(code.as_bytes()).write_raw(b" ");
        let sanitize_byte = |&byte| if matches!(byte, b'\r' | b'\n') { b' ' } else { byte };
        self.buffer.extend(message.iter().map(sanitize_byte));
        self.write_raw(b"\r\n")
    }

    pub fn write_integer(&mut self, value: impl itoa::Integer) -> &mut Self {
        self.write_raw(b":")
            .write_raw(itoa::Buffer::new().format(value).as_bytes())
            .write_raw(b"\r\n")
    }

    pub fn write_integer_or_null(&mut self, value: Option<impl itoa::Integer>) -> &mut Self {
        match value {
            Some(value) => self.write_integer(value),
            None => self.write_null(),
        }
    }

    #[inline]
    pub fn write_bulk(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        let bytes = bytes.as_ref();
        self.write_header(b'$', bytes.len()).write_raw(bytes).write_raw(b"\r\n")
    }

    pub fn write_bulk_or_null(&mut self, bytes: Option<impl AsRef<[u8]>>) -> &mut Self {
        match bytes {
            Some(bytes) => self.write_bulk(bytes),
            None => self.write_null(),
        }
    }

    /// Writes an integer as a bulk string, for replies where Redis does so.
    pub fn write_decimal(&mut self, value: impl itoa::Integer) -> &mut Self {
        self.write_bulk(itoa::Buffer::new().format(value))
    }

    pub fn write_score(&mut self, value: f64) -> &mut Self {
        let text = super::score::format_score(value);
        match self.protocol {
            Protocol::Resp2 => self.write_bulk(text),
            Protocol::Resp3 => self.write_raw(b",").write_raw(text.as_bytes()).write_raw(b"\r\n"),
        }
    }

    /// Writes human-readable text, which redis-cli prints without escaping.
    pub fn write_verbatim(&mut self, text: &str) -> &mut Self {
        match self.protocol {
            Protocol::Resp2 => self.write_bulk(text),
            Protocol::Resp3 => self
                .write_header(b'=', text.len() + 4)
                .write_raw(b"txt:")
                .write_raw(text.as_bytes())
                .write_raw(b"\r\n"),
        }
    }

    pub fn write_null(&mut self) -> &mut Self {
        self.write_raw(if self.is_resp3() { b"_\r\n" } else { b"$-1\r\n" })
    }

    pub fn write_null_array(&mut self) -> &mut Self {
        self.write_raw(if self.is_resp3() { b"_\r\n" } else { b"*-1\r\n" })
    }

    #[inline]
    pub fn begin_array(&mut self, item_count: usize) -> &mut Self {
        self.write_header(b'*', item_count)
    }

    /// Writes an array, calling `write_item` for each of `items`.
    pub fn write_array<T>(
        &mut self,
        items: &[T],
        mut write_item: impl for<'a> FnMut(&'a mut Self, &T) -> &'a mut Self,
    ) {
        self.begin_array(items.len());
        for item in items {
            write_item(self, item);
        }
    }

    pub fn begin_set(&mut self, item_count: usize) -> &mut Self {
        self.write_header(if self.is_resp3() { b'~' } else { b'*' }, item_count)
    }

    pub fn begin_push(&mut self, item_count: usize) -> &mut Self {
        self.write_header(if self.is_resp3() { b'>' } else { b'*' }, item_count)
    }

    pub fn begin_map(&mut self, pair_count: usize) -> &mut Self {
        if self.is_resp3() {
            self.write_header(b'%', pair_count)
        } else {
            self.begin_array(2 * pair_count)
        }
    }

    #[inline]
    pub fn write_id(&mut self, id: EntryId) -> &mut Self {
        let (mut ms, mut seq) = (itoa::Buffer::new(), itoa::Buffer::new());
        let (ms, seq) = (ms.format(id.ms).as_bytes(), seq.format(id.seq).as_bytes());
        self.write_header(b'$', ms.len() + 1 + seq.len())
            .write_raw(ms)
            .write_raw(b"-")
            .write_raw(seq)
            .write_raw(b"\r\n")
    }

    #[inline]
    pub fn write_entry(&mut self, id: EntryId, fields: Fields<'_>) -> &mut Self {
        self.begin_array(2).write_id(id).write_fields(fields)
    }

    /// Writes an entry's field names and values as a flat array, even in RESP3.
    #[inline]
    pub fn write_fields(&mut self, fields: Fields<'_>) -> &mut Self {
        self.begin_array(fields.len());
        for string in fields {
            self.write_bulk(string);
        }
        self
    }

    pub fn is_resp3(&self) -> bool {
        self.protocol == Protocol::Resp3
    }

    /// Lengths below 1000 are written as fixed-size arrays, which compile to plain stores.
    #[inline]
    fn write_header(&mut self, type_byte: u8, length: usize) -> &mut Self {
        let digit = |divisor: usize| b'0' + (length / divisor % 10) as u8;
        match length {
            0..10 => self.write_raw(&[type_byte, digit(1), b'\r', b'\n']),
            10..100 => self.write_raw(&[type_byte, digit(10), digit(1), b'\r', b'\n']),
            100..1000 => {
                self.write_raw(&[type_byte, digit(100), digit(10), digit(1), b'\r', b'\n'])
            }
            _ => self.write_long_header(type_byte, length),
        }
    }

    fn write_long_header(&mut self, type_byte: u8, length: usize) -> &mut Self {
        self.write_raw(&[type_byte])
            .write_raw(itoa::Buffer::new().format(length).as_bytes())
            .write_raw(b"\r\n")
    }

    #[inline]
    pub fn write_raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.buffer.extend_from_slice(bytes);
        self
    }
}
