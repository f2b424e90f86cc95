//! Builds payloads that identify their writer, with a checksum that detects any modified byte.

use std::fmt;

/// Uniquely identifies one entry across all streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag {
    pub writer: u32,
    pub serial: u32,
}

impl Tag {
    /// Builds `WRITER.SERIAL CHECKSUM padding`, padded to `size_bytes` if it is shorter.
    pub fn to_payload(self, size_bytes: usize) -> Vec<u8> {
        let tag_text = self.to_string();
        let padding = format!("{tag_text} ").repeat(size_bytes / (tag_text.len() + 1) + 1);
        let padding = &padding[..size_bytes.saturating_sub(tag_text.len() + 10)];
        format!("{tag_text} {:08x} {padding}", compute_checksum(&tag_text, padding)).into_bytes()
    }

    pub fn from_payload(payload: &[u8]) -> Option<Self> {
        let (tag_text, rest) = str::from_utf8(payload).ok()?.split_once(' ')?;
        let (checksum_hex, padding) = rest.split_once(' ')?;
        let (writer, serial) = tag_text.split_once('.')?;
        let tag = Self { writer: writer.parse().ok()?, serial: serial.parse().ok()? };
        (checksum_hex == format!("{:08x}", compute_checksum(tag_text, padding))).then_some(tag)
    }
}

fn compute_checksum(tag_text: &str, padding: &str) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(tag_text.as_bytes());
    hasher.update(padding.as_bytes());
    hasher.finalize()
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.writer, self.serial)
    }
}
