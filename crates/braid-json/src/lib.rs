//! Encodes entries as JSON, for the HTTP front end, the command line and archives.
//!
//! Every function appends to `out` what `serde_json` would, and never a line break.

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use braid_protocol::EntryId;

/// Writes `id` as `MILLISECONDS-SEQUENCE`, without quotes.
#[inline]
pub fn write_unquoted_id(out: &mut Vec<u8>, id: EntryId) {
    out.extend_from_slice(itoa::Buffer::new().format(id.ms).as_bytes());
    out.push(b'-');
    out.extend_from_slice(itoa::Buffer::new().format(id.seq).as_bytes());
}

/// Writes `bytes` as a string if they are valid UTF-8, and otherwise as `{"base64":"..."}`.
#[inline]
pub fn write_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    if is_plain_ascii(bytes) {
        out.reserve(bytes.len() + 2);
        out.push(b'"');
        out.extend_from_slice(bytes);
        out.push(b'"');
    } else if let Ok(text) = str::from_utf8(bytes) {
        serde_json::to_writer(out, text).expect("writing to a Vec cannot fail");
    } else {
        out.extend_from_slice(br#"{"base64":""#);
        out.extend_from_slice(BASE64.encode(bytes).as_bytes());
        out.extend_from_slice(br#""}"#);
    }
}

/// Writes `items` as an array, each with `write_item`.
#[inline]
pub fn write_array<T>(
    out: &mut Vec<u8>,
    items: impl IntoIterator<Item = T>,
    mut write_item: impl FnMut(&mut Vec<u8>, T),
) {
    out.push(b'[');
    for (index, item) in items.into_iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write_item(out, item);
    }
    out.push(b']');
}

/// Writes alternating names and values as an array of pairs, which preserves their order and
/// duplicate names.
#[inline]
pub fn write_field_pairs<'a>(out: &mut Vec<u8>, mut strings: impl Iterator<Item = &'a [u8]>) {
    let pairs = std::iter::from_fn(|| Some([strings.next()?, strings.next()?]));
    write_array(out, pairs, |out, pair| write_array(out, pair, write_bytes));
}

/// Whether `bytes` are ASCII and need no escaping.
#[inline]
fn is_plain_ascii(bytes: &[u8]) -> bool {
    let is_plain = |byte: u8| (byte.cast_signed() >= 0x20) & (byte != b'"') & (byte != b'\\');
    // A fixed length and no early exit let the compiler check a block with SIMD instructions.
    let is_plain_block =
        |block: &[u8; 16]| block.iter().fold(true, |result, &byte| result & is_plain(byte));
    match bytes.last_chunk() {
        Some(last_block) => {
            bytes.as_chunks().0.iter().all(is_plain_block) && is_plain_block(last_block)
        }
        None => bytes.iter().copied().all(is_plain),
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn build_expected_value(bytes: &[u8]) -> Value {
        str::from_utf8(bytes).map_or(json!({ "base64": BASE64.encode(bytes) }), Value::from)
    }

    #[test]
    fn every_byte_at_every_offset_matches_serde_json() {
        for length in [1, 15, 16, 17, 32, 47] {
            for (offset, byte) in (0..length).flat_map(|it| (0..=255).map(move |byte| (it, byte))) {
                let (mut bytes, mut out) = (vec![b'x'; length], Vec::new());
                bytes[offset] = byte;
                write_bytes(&mut out, &bytes);
                assert_eq!(out, build_expected_value(&bytes).to_string().as_bytes(), "{bytes:?}");
            }
        }
    }

    #[test]
    fn random_entries_match_serde_json() {
        let fragments: [&[u8]; 7] =
            [b"a", b"0123456789", b"\"", b"\\", b"\n", "\u{e9}\u{2028}".as_bytes(), b"\xff"];
        for seed in 0..1000 {
            let mut rng = StdRng::seed_from_u64(seed);
            let id = EntryId::new(rng.random::<u64>() >> (seed % 64), seed);
            let mut strings = vec![Vec::new(); 2 * rng.random_range(0..4_usize)];
            for string in &mut strings {
                let choices = &fragments[..rng.random_range(1..=fragments.len())];
                for _ in 0..rng.random_range(0..12) {
                    string.extend_from_slice(choices.choose(&mut rng).unwrap());
                }
            }
            let mut out = Vec::new();
            write_unquoted_id(&mut out, id);
            write_field_pairs(&mut out, strings.iter().map(Vec::as_slice));
            let values: Vec<_> = strings.iter().map(|it| build_expected_value(it)).collect();
            let pairs: Vec<_> = values.chunks(2).collect();
            assert_eq!(out, format!("{id}{}", json!(pairs)).as_bytes(), "seed {seed}");
        }
    }
}
