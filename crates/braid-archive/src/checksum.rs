//! Computes a key's checksum: XXH3-64 of the archive's header and the key's lines before `close`.
//!
//! Each line is hashed without surrounding whitespace, and with one line feed. The header contains
//! the archive's ID, so a key from another archive fails its checksum.

use xxhash_rust::xxh3::Xxh3Default;

#[derive(Clone, Default)]
pub struct Checksum(Xxh3Default);

impl Checksum {
    pub fn add_line(&mut self, text: &[u8]) {
        self.0.update(text.trim_ascii());
        self.0.update(b"\n");
    }

    /// Adds `lines` that have no surrounding whitespace, and each end with one line feed.
    pub fn add_trimmed_lines(&mut self, lines: &[u8]) {
        self.0.update(lines);
    }

    pub fn to_hex(&self) -> String {
        format!("{:016x}", self.0.digest())
    }
}
