//! A read-only view of a [`Store`].

use std::ops::Range;

use bytes::Bytes;

use super::{DecodedRow, DecodedStore, Decoder, Direction, Row, Store, StoreError, Visitor};

/// A view that rejects writes. Queries run the same code as logged commands, against this view.
pub(crate) struct ReadOnly<'a, S: ?Sized>(pub &'a S);

impl<S: Store + ?Sized> Store for ReadOnly<'_, S> {
    fn get(&self, key: &[u8]) -> Result<Option<Row<'_>>, StoreError> {
        self.0.get(key)
    }

    fn scan(
        &self,
        keys: Range<&[u8]>,
        direction: Direction,
        visit: &mut Visitor<'_>,
    ) -> Result<(), StoreError> {
        self.0.scan(keys, direction, visit)
    }

    fn put(&mut self, _: &[u8], _: Bytes) -> Result<(), StoreError> {
        Err(StoreError::WouldWrite)
    }

    fn delete(&mut self, _: &[u8]) -> Result<(), StoreError> {
        Err(StoreError::WouldWrite)
    }
}

impl<S: DecodedStore + ?Sized> DecodedStore for ReadOnly<'_, S> {
    fn inspect_decoded(
        &self,
        key: &[u8],
        decode: Decoder,
        inspect: &mut dyn FnMut(&dyn DecodedRow),
    ) -> Result<(), StoreError> {
        self.0.inspect_decoded(key, decode, inspect)
    }

    fn put_decoded(&mut self, _: &[u8], _: Box<dyn DecodedRow>) -> Result<(), StoreError> {
        Err(StoreError::WouldWrite)
    }
}
