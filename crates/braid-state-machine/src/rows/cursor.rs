//! Paged iteration over a range of rows.

use std::ops::Range;

use serde::de::DeserializeOwned;

use super::{RowKey, TypedStore};
use crate::{Store, StoreError};

/// Reads a key range one page at a time, so that the caller can write to the store between rows.
/// A row that is modified after its page was loaded is returned with its old value.
pub(crate) struct RowCursor<T> {
    remaining_range: Option<Range<RowKey>>,
    page: std::vec::IntoIter<(RowKey, T)>,
    page_row_count: usize,
}

impl<T: DeserializeOwned> RowCursor<T> {
    const MAX_PAGE_ROWS: usize = 256;

    pub fn new(keys: Range<RowKey>) -> Self {
        Self { remaining_range: Some(keys), page: Vec::new().into_iter(), page_row_count: 2 }
    }

    pub fn next_row(&mut self, store: &dyn Store) -> Result<Option<(RowKey, T)>, StoreError> {
        if self.page.len() == 0
            && let Some(remaining_range) = self.remaining_range.take()
        {
            let rows: Vec<(RowKey, T)> = store.load_range(&remaining_range, self.page_row_count)?;
            let last = rows.last().filter(|_| rows.len() == self.page_row_count);
            self.remaining_range =
                last.map(|(key, _)| key.clone().with_bytes(&[0])..remaining_range.end);
            self.page = rows.into_iter();
            self.page_row_count = (self.page_row_count * 4).min(Self::MAX_PAGE_ROWS);
        }
        Ok(self.page.next())
    }

    pub fn next_value(&mut self, store: &dyn Store) -> Result<Option<T>, StoreError> {
        Ok(self.next_row(store)?.map(|(_, value)| value))
    }
}
