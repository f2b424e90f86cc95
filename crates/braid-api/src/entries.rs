//! Encodes and decodes the `entries` field of `RangeResponse` and `SubscribeResponse`.
//!
//! The bytes are the same as prost's. The encoder allocates nothing, and the decoder allocates each
//! list at its exact size.

use bytes::{Buf, Bytes};
use prost::encoding::{WireType, decode_varint, encode_varint, encoded_len_varint};

use crate::v1::{Entry, Field};

/// The one-byte keys of the protobuf fields, which must match braid.proto.
const ENTRIES_KEY: u8 = build_key(1);
const ID_KEY: u8 = build_key(1);
const FIELDS_KEY: u8 = build_key(2);
const NAME_KEY: u8 = build_key(1);
const VALUE_KEY: u8 = build_key(2);

const fn build_key(field_number: u8) -> u8 {
    field_number << 3 | WireType::LengthDelimited as u8
}

/// Appends one element of `entries`. The ID is the concatenation of `id_parts`, and must not be
/// empty. `strings` yields names and values, alternating.
#[inline]
pub fn encode_entry<'a>(
    output: &mut Vec<u8>,
    id_parts: [&str; 3],
    mut strings: impl Iterator<Item = &'a [u8]> + Clone,
) {
    let pairs = std::iter::from_fn(move || Some((strings.next()?, strings.next()?)));
    // proto3 omits an empty string.
    let measure_string = |it: &[u8]| if it.is_empty() { 0 } else { add_header_bytes(it.len()) };
    let measure_pair = |(name, value)| measure_string(name) + measure_string(value);
    let id_bytes = id_parts.iter().map(|part| part.len()).sum();
    let fields_bytes: usize = pairs.clone().map(measure_pair).map(add_header_bytes).sum();
    encode_header(output, ENTRIES_KEY, add_header_bytes(id_bytes) + fields_bytes);
    encode_header(output, ID_KEY, id_bytes);
    id_parts.iter().for_each(|part| output.extend_from_slice(part.as_bytes()));
    for (name, value) in pairs {
        encode_header(output, FIELDS_KEY, measure_pair((name, value)));
        for (key, string) in [(NAME_KEY, name), (VALUE_KEY, value)] {
            if !string.is_empty() {
                encode_header(output, key, string.len());
                output.extend_from_slice(string);
            }
        }
    }
}

#[inline]
fn add_header_bytes(payload_bytes: usize) -> usize {
    1 + encoded_len_varint(payload_bytes as u64) + payload_bytes
}

#[inline]
fn encode_header(output: &mut Vec<u8>, key: u8, payload_bytes: usize) {
    if payload_bytes < 0x80 {
        output.extend_from_slice(&[key, payload_bytes as u8]);
    } else {
        output.push(key);
        encode_varint(payload_bytes as u64, output);
    }
}

/// Decodes the entries at the start of `message`, and advances it past them. Stops at anything that
/// [`encode_entry`] does not write, such as an unknown field, which prost must then decode.
pub(crate) fn decode_leading_entries(message: &mut Bytes) -> Vec<Entry> {
    let mut entries = Vec::with_capacity(iter_payloads(message, ENTRIES_KEY).count());
    let (mut input, mut remaining_bytes) = (&message[..], message.len());
    while let Some(payload) = take_payload(&mut input, ENTRIES_KEY)
        && let Some(entry) = decode_entry(message, payload)
    {
        entries.push(entry);
        remaining_bytes = input.len();
    }
    message.advance(message.len() - remaining_bytes);
    entries
}

/// `input` is a subslice of `message`, whose buffer the entry's names and values share.
#[inline]
fn decode_entry(message: &Bytes, mut input: &[u8]) -> Option<Entry> {
    let id = str::from_utf8(take_payload(&mut input, ID_KEY)?).ok()?.to_owned();
    let mut fields = Vec::with_capacity(iter_payloads(input, FIELDS_KEY).count());
    while let Some(mut field) = take_payload(&mut input, FIELDS_KEY) {
        let name = message.slice_ref(take_payload(&mut field, NAME_KEY).unwrap_or_default());
        let value = message.slice_ref(take_payload(&mut field, VALUE_KEY).unwrap_or_default());
        fields.push(field.is_empty().then_some(Field { name, value })?);
    }
    input.is_empty().then_some(Entry { id, fields })
}

fn iter_payloads(mut input: &[u8], key: u8) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || take_payload(&mut input, key))
}

/// Advances `input` past its first protobuf field, if that is complete and has `key`.
#[inline]
fn take_payload<'a>(input: &mut &'a [u8], key: u8) -> Option<&'a [u8]> {
    let mut rest = input.strip_prefix(&[key])?;
    let payload_bytes = usize::try_from(decode_varint(&mut rest).ok()?).ok()?;
    let payload = rest.split_off(..payload_bytes)?;
    *input = rest;
    Some(payload)
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use rand::prelude::*;

    use super::*;
    use crate::client_codec::decode_response;
    use crate::v1::{RangeResponse, SubscribeResponse};

    fn generate_entries(rng: &mut StdRng) -> Vec<Entry> {
        let mut entries = vec![Entry::default(); rng.random_range(1..5)];
        for entry in &mut entries {
            entry.id = format!("{}-{}", rng.random::<u64>(), rng.random::<u8>());
            for _ in 0..rng.random_range(0..4) {
                let [name, value] = [(); 2].map(|()| {
                    let max_length: usize = *[0, 3, 3, 140, 17_000].choose(rng).unwrap();
                    vec![rng.random::<u8>(); rng.random_range(0..=max_length)]
                });
                entry.fields.push(Field::new(name, value));
            }
        }
        entries
    }

    #[test]
    fn encoder_and_decoder_match_prost() {
        for seed in 0..500 {
            let (entries, mut output) =
                (generate_entries(&mut StdRng::seed_from_u64(seed)), vec![]);
            for Entry { id, fields } in &entries {
                let (ms, sequence) = id.split_once('-').unwrap();
                let strings = fields.iter().flat_map(|it| [&it.name[..], &it.value[..]]);
                encode_entry(&mut output, [ms, "-", sequence], strings);
            }
            let range = RangeResponse { entries: entries.clone(), ..Default::default() };
            let page = SubscribeResponse { entries, ..Default::default() };
            assert!(output == range.encode_to_vec(), "seed {seed}");
            assert!(output == page.encode_to_vec(), "seed {seed}");
            assert!(decode_leading_entries(&mut output.into()) == page.entries, "seed {seed}");
        }
    }

    #[test]
    fn decoder_matches_prost_on_corrupted_input() {
        for seed in 0..3000 {
            let rng = &mut StdRng::seed_from_u64(seed);
            let response = RangeResponse { entries: generate_entries(rng), next: "1-0".into() };
            let mut bytes = response.encode_to_vec();
            let offset = rng.random_range(0..bytes.len().min(64));
            match seed % 3 {
                0 => bytes[offset] = rng.random(),
                1 => bytes[offset] ^= 1 << rng.random_range(0..8),
                _ => bytes.truncate(rng.random_range(0..=bytes.len())),
            }
            let expected = RangeResponse::decode(&bytes[..]).ok();
            assert!(decode_response(bytes.into()).ok() == expected, "seed {seed}");
        }
    }
}
