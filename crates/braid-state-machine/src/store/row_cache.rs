//! A bounded map of decoded rows, and a view of a [`Store`] that uses it as a write-back cache.
//!
//! Invariant: creating or deleting a row writes through, so the base store always has the right
//! keys. Only values can be stale there, and reads substitute the cached ones. So the cache's
//! contents, which differ between replicas, never affect a result.

use std::cell::RefCell;
use std::fmt;
use std::ops::{ControlFlow, Range};

use bytes::Bytes;
use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use super::decoded::{DecodedRow, DecodedStore, Decoder};
use super::{Direction, Row, Store, StoreError, Visitor};

/// Larger rows are not cached.
const MAX_ROW_BYTES: usize = 8 << 10;
/// Reads cannot evict, so they may exceed the capacity by this fraction of it.
const READ_HEADROOM_DIVISOR: usize = 8;
/// A large prime, so that evictions are spread evenly. FIFO or LRU order would miss on every access
/// of a cyclic working set that slightly exceeds the capacity.
const EVICTION_STRIDE: usize = 1_000_003;

type CacheKey = SmallVec<u8, 40>;

pub(crate) struct RowCache {
    slots: IndexMap<CacheKey, Slot, FxBuildHasher>,
    size_bytes: usize,
    capacity_bytes: usize,
    eviction_index: usize,
}

struct Slot {
    /// `None` if the row does not exist.
    row: Option<Box<dyn DecodedRow>>,
    size_bytes: u32,
    is_dirty: bool,
    /// Whether the row was accessed since the last flush.
    is_active: bool,
}

impl Slot {
    /// Returns `None` if the row exceeds [`MAX_ROW_BYTES`].
    fn compute_size(key: &[u8], row: Option<&dyn DecodedRow>) -> Option<u32> {
        let row_bytes = row.map_or(0, DecodedRow::memory_bytes);
        let size_bytes = size_of::<(CacheKey, Self)>() + key.len() + row_bytes;
        (size_bytes <= MAX_ROW_BYTES).then_some(size_bytes as u32)
    }

    fn encode_if_dirty(&self) -> Result<Option<Bytes>, StoreError> {
        self.row.as_deref().filter(|_| self.is_dirty).map(DecodedRow::encode).transpose()
    }
}

impl RowCache {
    pub fn with_capacity(capacity_bytes: usize) -> Self {
        Self { slots: IndexMap::default(), size_bytes: 0, capacity_bytes, eviction_index: 0 }
    }

    /// Writes the dirty rows to `base`, and evicts the rows that were idle since the last flush.
    pub fn flush(&mut self, base: &mut dyn Store) -> Result<(), StoreError> {
        let mut dirty_rows: Vec<(&[u8], Bytes)> = Vec::new();
        for (key, slot) in &self.slots {
            dirty_rows.extend(slot.encode_if_dirty()?.map(|value| (&key[..], value)));
        }
        // Sorted insertions into a B-tree cause fewer CPU cache misses.
        dirty_rows.sort_unstable_by_key(|&(key, _)| key);
        dirty_rows.into_iter().try_for_each(|(key, value)| base.put(key, value))?;
        self.slots.retain(|_, slot| {
            slot.is_dirty = false;
            std::mem::take(&mut slot.is_active)
        });
        self.slots.shrink_to(self.slots.len() * 4);
        self.size_bytes = self.slots.values().map(|slot| slot.size_bytes as usize).sum();
        Ok(())
    }

    /// Caches `row`, which must equal the base store's row. `key` must have no slot.
    fn insert_clean(&mut self, key: &[u8], row: Option<Box<dyn DecodedRow>>) {
        let max_bytes = self.capacity_bytes + self.capacity_bytes / READ_HEADROOM_DIVISOR;
        if let Some(size_bytes) = Slot::compute_size(key, row.as_deref())
            && self.size_bytes < max_bytes
        {
            self.size_bytes += size_bytes as usize;
            self.slots
                .insert(key.into(), Slot { row, size_bytes, is_dirty: false, is_active: true });
        }
    }

    fn remove(&mut self, key: &[u8]) {
        self.size_bytes -= self.slots.swap_remove(key).map_or(0, |slot| slot.size_bytes as usize);
    }

    fn evict_to_capacity(&mut self, base: &mut dyn Store) -> Result<(), StoreError> {
        while self.size_bytes > self.capacity_bytes {
            self.eviction_index = (self.eviction_index + EVICTION_STRIDE) % self.slots.len();
            let Some((key, slot)) = self.slots.swap_remove_index(self.eviction_index) else {
                break;
            };
            self.size_bytes -= slot.size_bytes as usize;
            if let Some(value) = slot.encode_if_dirty()? {
                base.put(&key, value)?;
            }
        }
        Ok(())
    }

    fn encode_if_dirty(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.slots.get(key).map_or(Ok(None), Slot::encode_if_dirty)
    }
}

impl fmt::Debug for RowCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RowCache({} rows, {} bytes)", self.slots.len(), self.size_bytes)
    }
}

pub(crate) struct CachedStore<'a> {
    base: &'a mut dyn Store,
    cache: RefCell<&'a mut RowCache>,
}

impl<'a> CachedStore<'a> {
    pub fn new(base: &'a mut dyn Store, cache: &'a mut RowCache) -> Self {
        Self { base, cache: RefCell::new(cache) }
    }
}

impl Store for CachedStore<'_> {
    fn get(&self, key: &[u8]) -> Result<Option<Row<'_>>, StoreError> {
        match self.cache.borrow().encode_if_dirty(key)? {
            Some(value) => Ok(Some(Row::Owned(value.into()))),
            None => self.base.get(key),
        }
    }

    fn scan(
        &self,
        keys: Range<&[u8]>,
        direction: Direction,
        visit: &mut Visitor<'_>,
    ) -> Result<(), StoreError> {
        let mut encode_result = Ok(());
        self.base.scan(keys, direction, &mut |key, base_value| {
            let cached_value = self.cache.borrow().encode_if_dirty(key);
            match cached_value {
                Ok(cached_value) => visit(key, cached_value.as_deref().unwrap_or(base_value)),
                Err(error) => {
                    encode_result = Err(error);
                    ControlFlow::Break(())
                }
            }
        })?;
        encode_result
    }

    fn put(&mut self, key: &[u8], value: Bytes) -> Result<(), StoreError> {
        self.base.put(key, value).map(|()| self.cache.get_mut().remove(key))
    }

    fn put_new(&mut self, key: &[u8], value: Bytes) -> Result<(), StoreError> {
        self.base.put_new(key, value).map(|()| self.cache.get_mut().remove(key))
    }

    fn delete(&mut self, key: &[u8]) -> Result<(), StoreError> {
        self.base.delete(key).map(|()| self.cache.get_mut().remove(key))
    }
}

impl DecodedStore for CachedStore<'_> {
    fn inspect_decoded(
        &self,
        key: &[u8],
        decode: Decoder,
        inspect: &mut dyn FnMut(&dyn DecodedRow),
    ) -> Result<(), StoreError> {
        let mut cache = self.cache.borrow_mut();
        if let Some(slot) = cache.slots.get_mut(key) {
            slot.is_active = true;
            slot.row.as_deref().into_iter().for_each(inspect);
            return Ok(());
        }
        let row = self.base.get(key)?.map(|value| decode(&value)).transpose()?;
        row.as_deref().into_iter().for_each(inspect);
        cache.insert_clean(key, row);
        Ok(())
    }

    fn put_decoded(&mut self, key: &[u8], row: Box<dyn DecodedRow>) -> Result<(), StoreError> {
        let cache = self.cache.get_mut();
        match (cache.slots.get_mut(key), Slot::compute_size(key, Some(&*row))) {
            (Some(slot), Some(size_bytes)) if slot.row.is_some() => {
                cache.size_bytes =
                    cache.size_bytes + size_bytes as usize - slot.size_bytes as usize;
                *slot = Slot { row: Some(row), size_bytes, is_dirty: true, is_active: true };
            }
            (slot, _) => {
                match slot {
                    Some(Slot { row: None, .. }) => self.base.put_new(key, row.encode()?)?,
                    _ => self.base.put(key, row.encode()?)?,
                }
                cache.remove(key);
                cache.insert_clean(key, Some(row));
            }
        }
        cache.evict_to_capacity(self.base)
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::MemoryStore;

    struct TestRow(Bytes);

    impl DecodedRow for TestRow {
        fn encode(&self) -> Result<Bytes, StoreError> {
            Ok(self.0.clone())
        }

        fn memory_bytes(&self) -> usize {
            self.0.len()
        }
    }

    fn read_all_rows(store: &dyn Store) -> MemoryStore {
        let mut rows = MemoryStore::default();
        let mut visit = |key: &[u8], value: &[u8]| {
            rows.0.insert(key.to_vec(), Bytes::copy_from_slice(value));
            ControlFlow::Continue(())
        };
        store.scan(&[][..]..&[u8::MAX], Direction::Forward, &mut visit).unwrap();
        rows
    }

    #[test]
    fn cached_store_matches_model_and_respects_capacity() {
        for (seed, capacity_bytes) in [(1, 0), (2, 1000), (3, 1 << 20)] {
            let mut rng = StdRng::seed_from_u64(seed);
            let (mut model, mut base) = (MemoryStore::default(), MemoryStore::default());
            let mut cache = RowCache::with_capacity(capacity_bytes);
            for _ in 0..5000 {
                let key = [rng.random_range(0..24)];
                let length = if rng.random_ratio(1, 50) { MAX_ROW_BYTES } else { 8 };
                let value = Bytes::from(vec![rng.random::<u8>(); length]);
                let mut store = CachedStore::new(&mut base, &mut cache);
                match rng.random_range(0..10) {
                    0 => drop((model.delete(&key), store.delete(&key))),
                    1 => drop((model.put(&key, value.clone()), store.put(&key, value))),
                    2..6 => {
                        model.put(&key, value.clone()).unwrap();
                        store.put_decoded(&key, Box::new(TestRow(value))).unwrap();
                    }
                    _ => {
                        let decode: Decoder = |it| Ok(Box::new(TestRow(it.to_vec().into())));
                        let mut actual = None;
                        let mut inspect = |row: &dyn DecodedRow| actual = row.encode().ok();
                        store.inspect_decoded(&key, decode, &mut inspect).unwrap();
                        assert_eq!(actual.as_ref(), model.0.get(&key[..]));
                    }
                }
                assert_eq!(store.get(&key).unwrap(), model.get(&key).unwrap());
                assert_eq!(read_all_rows(&store), model);
                assert!(cache.size_bytes <= capacity_bytes * 9 / 8 + 200, "{cache:?}");
                if rng.random_ratio(1, 200) {
                    cache.flush(&mut base).unwrap();
                    assert_eq!(base, model);
                }
            }
        }
    }
}
