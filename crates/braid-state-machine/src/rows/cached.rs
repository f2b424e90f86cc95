//! Typed access to frequently used rows, which stay decoded in the row cache.

use std::any::Any;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{RowKey, encode_row};
use crate::StoreError;
use crate::store::{DecodedRow, DecodedStore, Decoder};

/// A row type that is worth caching. Cloning it must be cheaper than decoding it.
pub(crate) trait CachedRow: Serialize + DeserializeOwned + Clone + Send + 'static {
    /// The total size of the row's heap allocations.
    fn heap_bytes(&self) -> usize {
        0
    }
}

impl<T: CachedRow> DecodedRow for T {
    fn encode(&self) -> Result<Bytes, StoreError> {
        encode_row(self)
    }

    fn memory_bytes(&self) -> usize {
        size_of::<T>() + self.heap_bytes()
    }
}

/// Each row key must always be used with the same `T`.
pub(crate) trait CachedRows: DecodedStore {
    /// Returns the result of `inspect`, or `None` if the row does not exist.
    fn inspect_cached<T: CachedRow, R>(
        &self,
        key: &RowKey,
        mut inspect: impl FnMut(&T) -> R,
    ) -> Result<Option<R>, StoreError> {
        let decode: Decoder = |value| Ok(Box::new(postcard::from_bytes::<T>(value)?));
        let mut result: Option<Option<R>> = None;
        self.inspect_decoded(key.as_ref(), decode, &mut |row| {
            result = Some((row as &dyn Any).downcast_ref().map(&mut inspect));
        })?;
        let build_type_error = || StoreError::Damaged(format!("{key:?} is cached as another type"));
        result.map(|result| result.ok_or_else(build_type_error)).transpose()
    }

    fn load_cached<T: CachedRow>(&self, key: &RowKey) -> Result<Option<T>, StoreError> {
        self.inspect_cached(key, T::clone)
    }

    fn save_cached<T: CachedRow>(&mut self, key: &RowKey, row: T) -> Result<(), StoreError> {
        self.put_decoded(key.as_ref(), Box::new(row))
    }
}

impl<S: DecodedStore + ?Sized> CachedRows for S {}

/// A large part of a cached row. Clones share it until one of them is modified.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct CopyOnWrite<T>(Arc<T>);

impl<T> CopyOnWrite<T> {
    pub fn new(value: T) -> Self {
        Self(Arc::new(value))
    }
}

impl<T> Deref for CopyOnWrite<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Clone> DerefMut for CopyOnWrite<T> {
    fn deref_mut(&mut self) -> &mut T {
        Arc::make_mut(&mut self.0)
    }
}
