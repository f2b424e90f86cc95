//! An in-memory [`Store`].

use std::collections::BTreeMap;
use std::ops::{Bound, Range};

use bytes::Bytes;

use super::{Direction, Row, Store, StoreError, Visitor};

/// The reference model of [`Store`], for tests.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemoryStore(pub BTreeMap<Vec<u8>, Bytes>);

impl Store for MemoryStore {
    fn get(&self, key: &[u8]) -> Result<Option<Row<'_>>, StoreError> {
        Ok(self.0.get(key).map(|value| Row::Borrowed(value)))
    }

    fn scan(
        &self,
        keys: Range<&[u8]>,
        direction: Direction,
        visit: &mut Visitor<'_>,
    ) -> Result<(), StoreError> {
        let end = keys.end.max(keys.start);
        let mut rows = self.0.range::<[u8], _>((Bound::Included(keys.start), Bound::Excluded(end)));
        let _ = match direction {
            Direction::Forward => rows.try_for_each(|(key, value)| visit(key, value)),
            Direction::Backward => rows.rev().try_for_each(|(key, value)| visit(key, value)),
        };
        Ok(())
    }

    fn put(&mut self, key: &[u8], value: Bytes) -> Result<(), StoreError> {
        self.0.insert(key.to_vec(), value);
        Ok(())
    }

    fn put_new(&mut self, key: &[u8], value: Bytes) -> Result<(), StoreError> {
        assert!(!self.0.contains_key(key), "row {key:?} already exists");
        self.put(key, value)
    }

    fn delete(&mut self, key: &[u8]) -> Result<(), StoreError> {
        self.0.remove(key);
        Ok(())
    }
}
