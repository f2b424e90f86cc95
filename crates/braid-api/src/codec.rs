//! The server's protobuf codec, which limits the number of items in a decoded request.
//!
//! An empty field takes 2 bytes on the wire and 64 once decoded, so a size limit is not enough.

use std::marker::PhantomData;

use bytes::Buf;
use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use tonic::Status;
use tonic::codec::{DecodeBuf, Decoder};
use tonic_prost::ProstEncoder;

use crate::MAX_REQUEST_ITEMS;

#[derive(Default)]
pub struct Codec<T, U>(PhantomData<(T, U)>);

impl<T: Message + 'static, U: Message + Default + 'static> tonic::codec::Codec for Codec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::default()
    }

    fn decoder(&mut self) -> Self {
        Self(PhantomData)
    }
}

impl<T, U: Message + Default> Decoder for Codec<T, U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, input: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        let bytes = input.copy_to_bytes(input.remaining());
        // No request type has a repeated field below the second nesting level.
        if iter_length_delimited_fields(&bytes)
            .map(|field| 1 + iter_length_delimited_fields(field).count())
            .sum::<usize>()
            > MAX_REQUEST_ITEMS
        {
            let error_message = format!(
                "the request exceeds the limit of {MAX_REQUEST_ITEMS} entries, fields and IDs"
            );
            return Err(Status::out_of_range(error_message));
        }
        U::decode(bytes).map(Some).map_err(|error| Status::invalid_argument(error.to_string()))
    }
}

/// Iterates over the length-delimited fields of `message`, and stops at the first decoding error.
fn iter_length_delimited_fields(mut message: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        while !message.is_empty() {
            let (tag, wire_type) = decode_key(&mut message).ok()?;
            if wire_type == WireType::LengthDelimited {
                let length = usize::try_from(decode_varint(&mut message).ok()?).ok()?;
                return message.split_off(..length);
            }
            skip_field(wire_type, tag, &mut message, DecodeContext::default()).ok()?;
        }
        None
    })
}
