//! Prints user-supplied text to a terminal or a script.
//!
//! Invariant: every character that a terminal would interpret is escaped.

use std::fmt::{self, Display, Write as _};
use std::io::{self, Write};

use serde::Serialize;
use tabwriter::TabWriter;

use crate::escape::{self, EscapedLine, needs_escaping};

/// Displays bytes verbatim if they are one plain UTF-8 word, and otherwise quoted and escaped.
pub struct EscapedBytes<'a>(pub &'a [u8]);

impl Display for EscapedBytes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let needs_quotes =
            |c: char| needs_escaping(c) || c.is_whitespace() || matches!(c, '"' | '\\' | '=');
        if let Ok(word) = str::from_utf8(self.0)
            && !(word.is_empty() || word.contains(needs_quotes))
        {
            return f.write_str(word);
        }
        f.write_char('"')?;
        for chunk in self.0.utf8_chunks() {
            for c in chunk.valid().chars() {
                match needs_escaping(c) || c == '"' || c == '\\' {
                    true => c.escape_default().fmt(f)?,
                    false => f.write_char(c)?,
                }
            }
            chunk.invalid().escape_ascii().fmt(f)?;
        }
        f.write_char('"')
    }
}

pub fn write_json_line(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    write_encoded_json_line(out, &serde_json::to_vec(value)?)
}

/// `json` is one compact JSON value.
pub fn write_encoded_json_line(out: &mut impl Write, json: &[u8]) -> io::Result<()> {
    // DEL is the only ASCII control character that JSON does not escape.
    if json.is_ascii() && !json.contains(&0x7f) {
        out.write_all(json)?;
    } else {
        out.write_all(escape::escape_json(&String::from_utf8_lossy(json)).as_bytes())?;
    }
    out.write_all(b"\n")
}

pub fn print_table<const N: usize>(
    headers: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut out = TabWriter::new(io::BufWriter::new(io::stdout().lock()));
    writeln!(out, "{}", headers.join("\t"))?;
    for row in rows {
        writeln!(out, "{}", row.join("\t"))?;
    }
    out.flush()?;
    out.into_inner().map_err(|error| io::Error::from(error.error().kind()))?.flush()
}

/// Prints `message` to standard error, ignoring write errors.
pub fn print_warning(message: impl Display) {
    let _ = writeln!(io::stderr(), "warning: {}", EscapedLine(message));
}
