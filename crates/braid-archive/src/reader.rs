//! Reads an archive's lines, and verifies that it is complete and that each key's checksum matches.

use std::io::{BufRead, BufReader, ErrorKind, Read};

use flate2::bufread::MultiGzDecoder;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::checksum::Checksum;
use crate::line::{FORMAT_VERSION, Line};
use crate::{Blob, Error, Result, format_v1};

/// Fits a 64 MiB value in which every byte is escaped as six bytes.
const MAX_LINE_BYTES: u64 = 400 << 20;
const BUFFER_BYTES: usize = 256 << 10;
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub struct Reader {
    input: Box<dyn BufRead>,
    line_buffer: Vec<u8>,
    /// The number of the line in `line_buffer`.
    line_number: u64,
    key_count: u64,
    /// The name of the key whose `close` line has not been read yet.
    open_key: Option<Blob>,
    is_compressed: bool,
    version: u32,
    header_checksum: Checksum,
    key_checksum: Checksum,
}

/// The fields of the first line that every format version has.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Header {
    Archive { version: u32, id: String },
}

impl Reader {
    pub fn new(raw_input: impl Read + 'static) -> Result<Self> {
        let mut buffered_input = BufReader::with_capacity(BUFFER_BYTES, raw_input);
        let is_compressed = buffered_input.fill_buf()?.starts_with(GZIP_MAGIC);
        let input: Box<dyn BufRead> = match is_compressed {
            true => Box::new(BufReader::with_capacity(
                BUFFER_BYTES,
                MultiGzDecoder::new(buffered_input),
            )),
            false => Box::new(buffered_input),
        };
        Ok(Self {
            input,
            line_buffer: Vec::new(),
            line_number: 0,
            key_count: 0,
            open_key: None,
            is_compressed,
            version: FORMAT_VERSION,
            header_checksum: Checksum::default(),
            key_checksum: Checksum::default(),
        })
    }

    /// Reads the first line, and returns the archive's ID.
    pub fn read_header(&mut self) -> Result<String> {
        let Header::Archive { version, id } =
            self.parse_next_line().map_err(|error| match error {
                Error::InvalidLine { cause, .. } => {
                    self.build_line_error(format!("invalid Braid archive header: {cause}"))
                }
                other => other,
            })?;
        if !(format_v1::VERSION..=FORMAT_VERSION).contains(&version) {
            return Err(self.build_line_error(format!(
                "the archive has version {version}, but this Braid supports versions 1 to {FORMAT_VERSION}"
            )));
        }
        self.version = version;
        self.header_checksum.add_line(&self.line_buffer);
        Ok(id)
    }

    /// Whether damage is detected only at the end of the archive, instead of per key.
    pub fn needs_verification_pass(&self) -> bool {
        format_v1::needs_verification_pass(self.version, self.is_compressed)
    }

    /// Reads the next line of a key, with its number. Returns `None` at a valid `end` line for
    /// `archive_id`. A `close` line is returned only after its key has been verified.
    pub fn read_next_line(&mut self, archive_id: &str) -> Result<Option<(u64, Line)>> {
        let line = self.parse_next_line()?;
        match (&line, self.open_key.is_some()) {
            (Line::Archive { .. }, _) => {
                return Err(
                    self.build_line_error("unexpected archive header before the \"end\" line")
                );
            }
            (Line::Key(_) | Line::End { .. }, true) => {
                return Err(self.build_line_error("the previous key has no \"close\" line"));
            }
            (Line::End { id: end_id, keys }, false) => {
                return self.verify_end(end_id == archive_id, *keys).map(|()| None);
            }
            (Line::Key(header), false) => {
                self.open_key = Some(header.name.clone());
                self.key_checksum = self.header_checksum.clone();
            }
            (_, false) => return Err(self.build_line_error("the line is outside any key")),
            (Line::Close { index, checksum, .. }, true) => {
                let key = self.open_key.take().unwrap_or_default();
                self.verify_key(*index, checksum.as_deref()).map_err(|cause| Error::Key {
                    line: Some(self.line_number),
                    key,
                    cause,
                })?;
                self.key_count += 1;
            }
            (_, true) => {}
        }
        self.key_checksum.add_line(&self.line_buffer);
        Ok(Some((self.line_number, line)))
    }

    fn verify_key(&self, index: Option<u64>, checksum: Option<&str>) -> Result<(), String> {
        if self.version == format_v1::VERSION {
            return format_v1::verify_close_line(index, checksum);
        }
        let computed = self.key_checksum.to_hex();
        Err(match (index, checksum) {
            (None, _) | (_, None) => "its \"index\" or \"checksum\" is missing".into(),
            (_, Some(recorded)) if recorded != computed => format!(
                "its checksum is {computed}, but {recorded:.16} was recorded: the key or the \
                 archive's first line was damaged or edited"
            ),
            (Some(index), _) if index != self.key_count => format!(
                "its index is {index}, but {} was expected: a key is missing, repeated or out of \
                 order",
                self.key_count
            ),
            _ => return Ok(()),
        })
    }

    fn verify_end(&mut self, has_matching_id: bool, expected_key_count: u64) -> Result<()> {
        if !has_matching_id {
            Err(self.build_line_error("the ID in the \"end\" line differs from the header's"))
        } else if expected_key_count != self.key_count {
            Err(self.build_line_error(format!(
                "the archive should have {expected_key_count} keys, but has {}",
                self.key_count
            )))
        } else if self.fill_line_buffer()? {
            Err(self.build_line_error("unexpected line after the archive's end"))
        } else {
            Ok(())
        }
    }

    fn parse_next_line<T: DeserializeOwned>(&mut self) -> Result<T> {
        if !self.fill_line_buffer()? {
            return Err(Error::Truncated(self.line_number));
        }
        serde_json::from_slice(self.line_buffer.trim_ascii_end()).map_err(|error| {
            if error.is_eof() && !self.line_buffer.ends_with(b"\n") {
                return Error::Truncated(self.line_number - 1);
            }
            if str::from_utf8(&self.line_buffer).is_err() {
                return self.build_line_error("the line is not valid UTF-8");
            }
            // The parser always reports line 1, and may quote a value of any length.
            self.build_line_error(format!(
                "{:.300}",
                error.to_string().replace(" at line 1 column ", " at column ")
            ))
        })
    }

    /// Reads the next non-blank line into `line_buffer`. Returns false at the end of the input.
    fn fill_line_buffer(&mut self) -> Result<bool> {
        loop {
            self.line_buffer.clear();
            match self.input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut self.line_buffer)
            {
                Ok(0) => return Ok(false),
                Ok(_) => self.line_number += 1,
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    return Err(Error::Truncated(self.line_number));
                }
                Err(error) => {
                    return Err(Error::Storage(format!(
                        "cannot read past line {}: {error}",
                        self.line_number
                    )));
                }
            }
            if self.line_buffer.len() as u64 == MAX_LINE_BYTES {
                return Err(
                    self.build_line_error(format!("the line exceeds {} MiB", MAX_LINE_BYTES >> 20))
                );
            }
            if self.line_number == 1 && self.line_buffer.starts_with(BYTE_ORDER_MARK) {
                self.line_buffer.drain(..BYTE_ORDER_MARK.len());
            }
            if !self.line_buffer.trim_ascii().is_empty() {
                return Ok(true);
            }
        }
    }

    fn build_line_error(&self, cause: impl Into<String>) -> Error {
        Error::InvalidLine { line: self.line_number, cause: cause.into() }
    }
}
