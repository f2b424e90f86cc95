//! Parses and formats floating-point scores exactly as Redis does.

/// Parses a decimal or hexadecimal number or an infinity, with no padding, that fits in an `f64`.
pub fn parse_score(text: &[u8]) -> Option<f64> {
    let value = parse_float(text)?;
    let mantissa =
        text.split(|byte| b"ep".contains(&byte.to_ascii_lowercase())).next().unwrap_or_default();
    let is_finite_and_not_zero = mantissa.iter().any(|byte| matches!(byte, b'1'..=b'9'));
    let is_out_of_range = is_finite_and_not_zero && (value == 0.0 || value.is_infinite());
    (!is_out_of_range).then_some(value)
}

/// Parses a range bound, which may also be empty, space-prefixed, out of range or NUL-terminated.
pub fn parse_bound(text: &[u8]) -> Option<f64> {
    let text = text.split(|&byte| byte == 0).next().unwrap_or_default();
    if text.is_empty() { Some(0.0) } else { parse_float(text.trim_ascii_start()) }
}

fn parse_float(text: &[u8]) -> Option<f64> {
    let text = str::from_utf8(text).ok()?;
    text.parse()
        .ok()
        .or_else(|| parse_hex_float(&text.to_ascii_lowercase()))
        .filter(|value: &f64| !value.is_nan())
}

/// Parses a C hexadecimal float. For example, `0x1.8p3` is 12.
fn parse_hex_float(text: &str) -> Option<f64> {
    let (sign, rest) = text.split_once("0x").filter(|(sign, _)| ["", "+", "-"].contains(sign))?;
    let (digits, exponent) = rest.split_once('p').unwrap_or((rest, "0"));
    let (integer_part, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let digits = Some([integer_part, fraction].concat()).filter(|it| !it.starts_with('+'))?;
    let exponent = f64::from(exponent.parse::<i32>().ok()?) - 4.0 * fraction.len() as f64;
    let value = u128::from_str_radix(&digits, 16).ok()? as f64 * exponent.exp2();
    Some(if sign == "-" { -value } else { value })
}

/// Formats `value` with the fewest digits that round-trip. Uses an exponent only if much shorter.
pub fn format_score(value: f64) -> String {
    const MAX_PLAIN_INTEGER: f64 = (1_u64 << 62) as f64;
    if value != 0.0 && value.fract() == 0.0 && value.abs() <= MAX_PLAIN_INTEGER {
        return (value as i64).to_string();
    }
    let scientific = format!("{value:e}");
    let Some((mantissa, Ok(exponent))) =
        scientific.split_once('e').map(|(it, exponent)| (it, exponent.parse::<i32>()))
    else {
        return scientific;
    };
    let last_digit_exponent =
        exponent + 1 - mantissa.bytes().filter(u8::is_ascii_digit).count() as i32;
    if (-6..8).contains(&last_digit_exponent) || (last_digit_exponent < 0 && exponent.abs() < 4) {
        value.to_string()
    } else {
        format!("{mantissa}e{exponent:+}")
    }
}
