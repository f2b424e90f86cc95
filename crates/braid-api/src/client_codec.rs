//! The client's protobuf codec, which has a fast path for the responses that hold pages of entries.

use std::any::Any;
use std::marker::PhantomData;

use bytes::{Buf, Bytes};
use prost::{DecodeError, Message};
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder};
use tonic_prost::ProstEncoder;

use crate::entries::decode_leading_entries;
use crate::v1::{RangeResponse, SubscribeResponse};

#[derive(Default)]
pub struct ClientCodec<T, U>(PhantomData<(T, U)>);

impl<T: Message + 'static, U: Message + Default + 'static> Codec for ClientCodec<T, U> {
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

impl<T, U: Message + Default + 'static> Decoder for ClientCodec<T, U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, input: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        let response = decode_response(input.copy_to_bytes(input.remaining()));
        response.map(Some).map_err(|error| Status::internal(error.to_string()))
    }
}

/// Returns the same result as [`Message::decode`].
pub(crate) fn decode_response<U: Message + Default + 'static>(
    mut bytes: Bytes,
) -> Result<U, DecodeError> {
    let mut response = U::default();
    let any_response: &mut dyn Any = &mut response;
    if let Some(RangeResponse { entries, .. }) = any_response.downcast_mut() {
        *entries = decode_leading_entries(&mut bytes);
    } else if let Some(SubscribeResponse { entries, .. }) = any_response.downcast_mut() {
        *entries = decode_leading_entries(&mut bytes);
    }
    response.merge(bytes).map(|()| response)
}
