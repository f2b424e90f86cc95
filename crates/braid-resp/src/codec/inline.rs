//! Splits an inline command, as typed into telnet, by Redis's quoting rules.

use super::ProtocolError;
use super::args::Span;

/// Appends the arguments in `line` to `data`, with quotes and escapes resolved.
pub(super) fn split_arguments(
    mut line: &[u8],
    data: &mut Vec<u8>,
    spans: &mut Vec<Span>,
) -> Result<(), ProtocolError> {
    loop {
        line = &line[line.iter().take_while(|&&byte| is_space(byte)).count()..];
        if line.is_empty() {
            return Ok(());
        }
        let start = data.len();
        while let Some(&byte) = line.split_off_first() {
            match byte {
                b' ' | b'\t' | b'\r' => break,
                b'"' | b'\'' => {
                    line = parse_quoted_string(line, byte, data)
                        .ok_or(ProtocolError::UnbalancedQuotes)?;
                    break;
                }
                _ => data.push(byte),
            }
        }
        spans.push(Span::new(start, data.len()));
    }
}

/// Appends a quoted string to `data`. Returns the text after the closing quote, or `None` if that
/// quote is missing or does not end the argument.
fn parse_quoted_string<'a>(mut text: &'a [u8], quote: u8, data: &mut Vec<u8>) -> Option<&'a [u8]> {
    loop {
        let (byte, rest) = match (quote, text) {
            (b'"', [b'\\', b'x', high, low, rest @ ..])
                if let Some((high, low)) = parse_hex_digit(*high).zip(parse_hex_digit(*low)) =>
            {
                (high << 4 | low, rest)
            }
            (b'"', [b'\\', escaped, rest @ ..]) => (unescape_byte(*escaped), rest),
            (b'\'', [b'\\', b'\'', rest @ ..]) => (b'\'', rest),
            (_, [byte, rest @ ..]) if *byte == quote => {
                return rest.first().is_none_or(|&next| is_space(next)).then_some(rest);
            }
            (_, [byte, rest @ ..]) => (*byte, rest),
            (_, []) => return None,
        };
        data.push(byte);
        text = rest;
    }
}

fn unescape_byte(byte: u8) -> u8 {
    match byte {
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        b'b' => 0x08,
        b'a' => 0x07,
        other => other,
    }
}

fn parse_hex_digit(digit: u8) -> Option<u8> {
    char::from(digit).to_digit(16).map(|value| value as u8)
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}
