//! The postcard encoding of peer messages and stored records.

use std::io;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) fn encode_value<T: Serialize + ?Sized>(value: &T) -> Bytes {
    encode_with_capacity(value, 0).into()
}

pub(crate) fn encode_with_capacity<T: Serialize + ?Sized>(
    value: &T,
    extra_bytes: usize,
) -> Vec<u8> {
    postcard::serialize_with_flavor(value, Vec::with_capacity(96 + extra_bytes))
        .expect("postcard encodes every derived type, and a Vec has no limit")
}

pub(crate) fn decode_value<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    postcard::from_bytes(bytes).map_err(io::Error::other)
}
