//! The row format over the [`Store`]: tables, row keys, value encoding and shared row types.

mod cached;
mod cursor;
mod key;
pub(crate) mod objects;
mod references;
pub(crate) mod runs;
mod timestamp;

use std::convert::Infallible;
use std::ops::{ControlFlow, Range};

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use cached::{CachedRow, CachedRows, CopyOnWrite};
pub(crate) use cursor::RowCursor;
pub(crate) use key::{RowKey, Table};
pub(crate) use references::References;
pub(crate) use timestamp::Timestamp;

use crate::{Direction, Store, StoreError};

type DecodeError = postcard::DeserializerError<postcard::UnexpectedEnd, Infallible>;
type EncodeError = postcard::SerializerError<Infallible, Infallible>;

impl From<DecodeError> for StoreError {
    fn from(error: DecodeError) -> Self {
        Self::Damaged(format!("failed to decode row: {error}"))
    }
}

impl From<EncodeError> for StoreError {
    fn from(error: EncodeError) -> Self {
        Self::Damaged(format!("failed to encode row: {error}"))
    }
}

pub(crate) fn encode_row<T: Serialize>(value: &T) -> Result<Bytes, StoreError> {
    let mut stack_buffer = [0; 1024];
    Ok(match postcard::to_slice(value, &mut stack_buffer) {
        Ok(encoded) => Bytes::copy_from_slice(encoded),
        Err(_) => postcard::serialize_with_flavor(value, Vec::with_capacity(4096))?.into(),
    })
}

/// Typed access to any [`Store`].
pub(crate) trait TypedStore: Store {
    fn load_row<T: DeserializeOwned>(&self, key: &RowKey) -> Result<Option<T>, StoreError> {
        Ok(self.get(key.as_ref())?.map(|value| postcard::from_bytes(&value)).transpose()?)
    }

    fn save_row<T: Serialize>(&mut self, key: &RowKey, value: &T) -> Result<(), StoreError> {
        self.put(key.as_ref(), encode_row(value)?)
    }

    /// Like [`Self::save_row`], for a `key` that has no row.
    fn insert_row<T: Serialize>(&mut self, key: &RowKey, value: &T) -> Result<(), StoreError> {
        self.put_new(key.as_ref(), encode_row(value)?)
    }

    fn remove_row(&mut self, key: &RowKey) -> Result<(), StoreError> {
        self.delete(key.as_ref())
    }

    /// Visits the rows in `keys` until `visit` breaks.
    fn visit_rows<T: DeserializeOwned>(
        &self,
        keys: &Range<RowKey>,
        direction: Direction,
        mut visit: impl FnMut(&[u8], T) -> ControlFlow<()>,
    ) -> Result<(), StoreError> {
        let mut decode_result: Result<(), DecodeError> = Ok(());
        self.scan(keys.start.as_ref()..keys.end.as_ref(), direction, &mut |key, value| {
            match postcard::from_bytes(value) {
                Ok(value) => visit(key, value),
                Err(error) => {
                    decode_result = Err(error);
                    ControlFlow::Break(())
                }
            }
        })?;
        Ok(decode_result?)
    }

    /// Loads every row whose key starts with `prefix`.
    fn load_all<T: DeserializeOwned>(
        &self,
        prefix: RowKey,
    ) -> Result<Vec<(RowKey, T)>, StoreError> {
        self.load_range(&prefix.into_prefix_range(), usize::MAX)
    }

    /// Loads the first `limit` rows in `keys`.
    fn load_range<T: DeserializeOwned>(
        &self,
        keys: &Range<RowKey>,
        limit: usize,
    ) -> Result<Vec<(RowKey, T)>, StoreError> {
        let mut rows: Vec<(RowKey, T)> = Vec::new();
        self.visit_rows(keys, Direction::Forward, |key, value| {
            if rows.len() < limit {
                rows.push((key.into(), value));
            }
            if rows.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        Ok(rows)
    }
}

impl<S: Store + ?Sized> TypedStore for S {}
