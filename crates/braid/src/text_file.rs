//! Reads small user-written text files. Errors never include the contents, which may be secret.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const MAX_FILE_BYTES: usize = 64 * 1024;

/// Reads the UTF-8 file at `path`, and strips its byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_FILE_BYTES, "the file is larger than {} KiB", MAX_FILE_BYTES / 1024);
    // UTF-16 without a byte-order mark can be valid UTF-8, but contains NUL bytes.
    let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.context("the file is not UTF-8 text; save it as UTF-8")?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Reads a single-line file and trims its whitespace. `description` names the file in errors.
pub fn read_secret(description: &str, path: &Path) -> Result<String> {
    let secret = read_text(path).and_then(|text| {
        let secret = text.trim();
        ensure!(!secret.is_empty(), "the file is empty");
        ensure!(!secret.contains(['\r', '\n']), "the file has several lines; keep only the secret");
        Ok(secret.to_owned())
    });
    secret.with_context(|| format!("cannot use {description} {}", path.display()))
}

pub fn read_optional_secret(flag: &str, path: Option<&Path>) -> Result<Option<String>> {
    path.map(|path| read_secret(flag, path)).transpose()
}
