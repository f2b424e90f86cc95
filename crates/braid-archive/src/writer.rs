//! Writes lines into an archive, and adds each key's index and checksum.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::checksum::Checksum;
use crate::line::{FORMAT_VERSION, Line};
use crate::{Location, Result};

const BUFFER_BYTES: usize = 256 << 10;

pub struct Writer<'a> {
    out: &'a mut dyn Write,
    /// The complete lines that are not yet written to `out`.
    buffer: Vec<u8>,
    /// The length of the prefix of `buffer` that has been added to a checksum.
    hashed_bytes: usize,
    key_count: u64,
    header_checksum: Checksum,
    key_checksum: Checksum,
}

impl Writer<'_> {
    /// Writes an archive atomically to `destination`. `write_keys` writes the lines of its keys.
    pub fn write_archive<T>(
        destination: &Location,
        should_compress: bool,
        write_keys: impl FnOnce(&mut Writer<'_>) -> Result<T>,
    ) -> Result<T> {
        destination.write_atomically(|out| {
            if !should_compress {
                return write_with_header_and_trailer(out, write_keys);
            }
            let mut gzip = GzEncoder::new(out, Compression::fast());
            let result = write_with_header_and_trailer(&mut gzip, write_keys)?;
            gzip.finish()?;
            Ok(result)
        })
    }

    pub fn write_line(&mut self, mut line: Line) -> Result<()> {
        match &mut line {
            Line::Key(_) => {
                (self.key_checksum, self.hashed_bytes) =
                    (self.header_checksum.clone(), self.buffer.len());
            }
            Line::Close { index, checksum, .. } => {
                self.update_checksum();
                (*index, *checksum) = (Some(self.key_count), Some(self.key_checksum.to_hex()));
                self.key_count += 1;
            }
            _ => {}
        }
        encode_line(&mut self.buffer, &line)?;
        self.buffer.push(b'\n');
        if self.buffer.len() >= BUFFER_BYTES {
            self.write_buffer()?;
        }
        Ok(())
    }

    fn update_checksum(&mut self) {
        self.key_checksum.add_trimmed_lines(&self.buffer[self.hashed_bytes..]);
        self.hashed_bytes = self.buffer.len();
    }

    fn write_buffer(&mut self) -> io::Result<()> {
        self.update_checksum();
        self.out.write_all(&self.buffer)?;
        self.buffer.clear();
        self.hashed_bytes = 0;
        Ok(())
    }
}

/// Appends the JSON of `line`. Entries are most of an archive, so they bypass `serde`.
fn encode_line(out: &mut Vec<u8>, line: &Line) -> io::Result<()> {
    let Line::Entry { id, fields } = line else { return Ok(serde_json::to_writer(out, line)?) };
    out.extend_from_slice(br#"{"type":"entry","id":""#);
    braid_json::write_unquoted_id(out, id.0);
    out.extend_from_slice(br#"","fields":"#);
    braid_json::write_array(out, fields, |out, blob| braid_json::write_bytes(out, &blob.0));
    out.push(b'}');
    Ok(())
}

fn write_with_header_and_trailer<T>(
    out: &mut dyn Write,
    write_keys: impl FnOnce(&mut Writer<'_>) -> Result<T>,
) -> Result<T> {
    let mut writer = Writer {
        out,
        buffer: Vec::new(),
        hashed_bytes: 0,
        key_count: 0,
        header_checksum: Checksum::default(),
        key_checksum: Checksum::default(),
    };
    let id = format!("{:032x}", rand::random::<u128>());
    writer.write_line(Line::Archive { version: FORMAT_VERSION, id: id.clone() })?;
    writer.header_checksum.add_line(&writer.buffer);
    let result = write_keys(&mut writer)?;
    writer.write_line(Line::End { id, keys: writer.key_count })?;
    writer.write_buffer()?;
    writer.out.flush()?;
    Ok(result)
}

#[cfg(test)]
mod tests {
    use braid_protocol::EntryId;
    use rand::prelude::*;

    use super::*;
    use crate::Blob;
    use crate::line::Id;

    #[test]
    fn entry_lines_match_serde() {
        for seed in 0..1000 {
            let mut rng = StdRng::seed_from_u64(seed);
            let mut fields = Vec::new();
            for _ in 0..rng.random_range(0..5) {
                let alphabet = &b"az\"\\\n\xff"[..rng.random_range(1..=6)];
                let length = rng.random_range(0..40);
                let bytes = (0..length).map(|_| *alphabet.choose(&mut rng).unwrap());
                fields.push(Blob(bytes.collect()));
            }
            let line = Line::Entry { id: Id(EntryId::new(rng.random(), seed)), fields };
            let mut out = Vec::new();
            encode_line(&mut out, &line).unwrap();
            assert_eq!(out, serde_json::to_vec(&line).unwrap(), "seed {seed}");
        }
    }
}
