//! Escapes text in logs, errors and output, to prevent line injection and terminal control.

use std::borrow::Cow;
use std::fmt::{self, Display, Write};

/// Whether `c` is a control character, a line separator or a bidirectional formatting character.
pub fn needs_escaping(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Displays a value on one line, escaping each character for which [`needs_escaping`] is true.
pub struct EscapedLine<T>(pub T);

impl<T: Display> Display for EscapedLine<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_string().chars().try_for_each(|c| match needs_escaping(c) {
            true => c.escape_default().fmt(f),
            false => f.write_char(c),
        })
    }
}

/// Escapes `line`, which is JSON without a trailing newline. JSON itself escapes only the control
/// characters below U+0020.
pub fn escape_json(line: &str) -> Cow<'_, str> {
    if !line.contains(needs_escaping) {
        return line.into();
    }
    let mut escaped = String::with_capacity(line.len());
    for c in line.chars() {
        match needs_escaping(c) {
            true => escaped += &format!("\\u{:04x}", u32::from(c)),
            false => escaped.push(c),
        }
    }
    escaped.into()
}
