//! The rules for reading archives of format 1. This is the only module that handles that format.
//!
//! Format 1 differs from format 2 only in that its `close` lines lack `index` and `checksum`.

pub const VERSION: u32 = 1;

/// Whether to read the whole archive before importing any key. The only checksum of a compressed
/// archive is gzip's, which is verified after the last line.
pub fn needs_verification_pass(version: u32, is_compressed: bool) -> bool {
    version == VERSION && is_compressed
}

/// Rejects a `close` line of a later format, so that a damaged version number in the header cannot
/// disable checksum verification.
pub fn verify_close_line(index: Option<u64>, checksum: Option<&str>) -> Result<(), String> {
    match (index, checksum) {
        (None, None) => Ok(()),
        _ => Err("line 1 says version 1, which has no \"index\" or \"checksum\"".into()),
    }
}
