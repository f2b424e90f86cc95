//! Iterators over a stream's index rows and trim blocks.

use std::ops::ControlFlow;

use braid_protocol::EntryId;
use braid_protocol::command::IdRun;

use super::StreamHeader;
use super::row::IndexRow;
use crate::rows::runs::{Run, RunTable, Span};
use crate::{Store, StoreError};

const MAX_PAGE_ROWS: usize = 256;

/// Reads index rows in ID order, in pages of growing size.
pub(in crate::keyspace::stream) struct IndexCursor<'a> {
    header: &'a StreamHeader,
    next_id: Option<EntryId>,
    page: std::vec::IntoIter<IndexRow>,
    page_row_count: usize,
}

impl<'a> IndexCursor<'a> {
    pub fn new(header: &'a StreamHeader) -> Self {
        Self { header, next_id: Some(header.first), page: Default::default(), page_row_count: 2 }
    }

    pub fn next_row(&mut self, store: &dyn Store) -> Result<Option<IndexRow>, StoreError> {
        if self.page.len() == 0
            && let Some(low) = self.next_id.take()
        {
            let mut rows: Vec<IndexRow> = Vec::with_capacity(self.page_row_count);
            self.header.scan_forward(store, low, |row| {
                let last_id = row.extent.last_id();
                rows.push(row);
                if rows.len() < self.page_row_count {
                    return ControlFlow::Continue(());
                }
                self.next_id = last_id.checked_next();
                ControlFlow::Break(())
            })?;
            self.page = rows.into_iter();
            self.page_row_count = (self.page_row_count * 4).min(MAX_PAGE_ROWS);
        }
        Ok(self.page.next())
    }
}

/// The undeleted entries of one trim block.
pub(in crate::keyspace::stream) struct TrimBlock {
    pub runs: Vec<IdRun>,
    pub entry_count: u64,
    /// The last ID assigned in the block, even if that entry was deleted.
    pub last: EntryId,
}

/// Iterates over a stream's trim blocks in ID order.
pub(in crate::keyspace::stream) struct TrimBlockCursor<'a> {
    rows: IndexCursor<'a>,
    remainder: Option<IndexRow>,
}

impl<'a> TrimBlockCursor<'a> {
    pub fn new(header: &'a StreamHeader) -> Self {
        Self { rows: IndexCursor::new(header), remainder: None }
    }

    pub fn next_block(&mut self, store: &dyn Store) -> Result<Option<TrimBlock>, StoreError> {
        let mut current: Option<(u64, TrimBlock)> = None;
        while let Some(row) =
            self.remainder.take().map_or_else(|| self.rows.next_row(store), |row| Ok(Some(row)))?
        {
            let (ids, end) = row.get_block_segment(0);
            let create_block = || {
                (row.start.block, TrimBlock { runs: Vec::new(), entry_count: 0, last: end.last })
            };
            let (number, block) = current.get_or_insert_with(create_block);
            if *number != row.start.block {
                self.remainder = Some(row);
                break;
            }
            block.runs.push(ids);
            (block.entry_count, block.last) = (block.entry_count + ids.count, end.last);
            self.remainder = row.restrict_to_span(Span::from_exclusive_low(ids.last_id()));
        }
        Ok(current.map(|(_, block)| block))
    }
}
