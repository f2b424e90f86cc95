//! A view of a [`Store`] that buffers writes in memory, and never modifies its base.

use std::collections::BTreeMap;
use std::ops::{Bound, ControlFlow, Range};

use bytes::Bytes;

use super::{DecodedRow, DecodedStore, Decoder, Direction, Row, Store, StoreError, Visitor};

pub(crate) struct OverlayStore<'a> {
    base: &'a dyn DecodedStore,
    changes: BTreeMap<Vec<u8>, Option<Bytes>>,
}

impl<'a> OverlayStore<'a> {
    pub fn new(base: &'a dyn DecodedStore) -> Self {
        Self { base, changes: BTreeMap::new() }
    }
}

type Change<'a> = (&'a Vec<u8>, &'a Option<Bytes>);

impl Store for OverlayStore<'_> {
    fn get(&self, key: &[u8]) -> Result<Option<Row<'_>>, StoreError> {
        self.changes
            .get(key)
            .map_or_else(|| self.base.get(key), |value| Ok(value.as_deref().map(Row::Borrowed)))
    }

    fn scan(
        &self,
        keys: Range<&[u8]>,
        direction: Direction,
        visit: &mut Visitor<'_>,
    ) -> Result<(), StoreError> {
        let bounds = (Bound::Included(keys.start), Bound::Excluded(keys.end.max(keys.start)));
        let (mut changes_in_range, is_forward) =
            (self.changes.range::<[u8], _>(bounds), direction == Direction::Forward);
        let mut changes = std::iter::from_fn(|| {
            if is_forward { changes_in_range.next() } else { changes_in_range.next_back() }
        })
        .peekable();
        let visit_change = |(key, value): Change<'_>, visit: &mut Visitor<'_>| {
            value.as_ref().map_or(ControlFlow::Continue(()), |value| visit(key, value))
        };
        let mut visit_merged = |key: &[u8], value: &[u8]| {
            let is_at_or_before_key = |(change_key, _): &Change<'_>| {
                if is_forward { &change_key[..] <= key } else { &change_key[..] >= key }
            };
            while let Some(change) = changes.next_if(is_at_or_before_key) {
                visit_change(change, visit)?;
                if change.0 == key {
                    return ControlFlow::Continue(());
                }
            }
            visit(key, value)
        };
        let mut flow: ControlFlow<()> = ControlFlow::Continue(());
        self.base.scan(keys, direction, &mut |key, value| {
            flow = visit_merged(key, value);
            flow
        })?;
        if flow.is_continue() {
            let _ = changes.try_for_each(|change| visit_change(change, visit));
        }
        Ok(())
    }

    fn put(&mut self, key: &[u8], value: Bytes) -> Result<(), StoreError> {
        self.changes.insert(key.to_vec(), Some(value));
        Ok(())
    }

    fn delete(&mut self, key: &[u8]) -> Result<(), StoreError> {
        self.changes.insert(key.to_vec(), None);
        Ok(())
    }
}

impl DecodedStore for OverlayStore<'_> {
    fn inspect_decoded(
        &self,
        key: &[u8],
        decode: Decoder,
        inspect: &mut dyn FnMut(&dyn DecodedRow),
    ) -> Result<(), StoreError> {
        match self.changes.get(key) {
            None => self.base.inspect_decoded(key, decode, inspect),
            Some(None) => Ok(()),
            Some(Some(value)) => decode(value).map(|row| inspect(&*row)),
        }
    }

    fn put_decoded(&mut self, key: &[u8], row: Box<dyn DecodedRow>) -> Result<(), StoreError> {
        self.put(key, row.encode()?)
    }
}
