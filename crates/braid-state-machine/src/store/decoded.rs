//! Access to rows in decoded form, which lets a cache skip their decoding and encoding.

use std::any::Any;

use bytes::Bytes;

use super::{Store, StoreError};

/// A decoded row of any type.
pub(crate) trait DecodedRow: Any + Send {
    fn encode(&self) -> Result<Bytes, StoreError>;

    /// The row's size in memory, including its heap allocations.
    fn memory_bytes(&self) -> usize;
}

pub(crate) type Decoder = fn(&[u8]) -> Result<Box<dyn DecodedRow>, StoreError>;

/// Both methods are equivalent to [`Store::get`] and [`Store::put`] on the encoded row.
pub(crate) trait DecodedStore: Store {
    /// Calls `inspect` if the row at `key` exists. `inspect` must not access the store.
    fn inspect_decoded(
        &self,
        key: &[u8],
        decode: Decoder,
        inspect: &mut dyn FnMut(&dyn DecodedRow),
    ) -> Result<(), StoreError>;

    fn put_decoded(&mut self, key: &[u8], row: Box<dyn DecodedRow>) -> Result<(), StoreError>;
}
