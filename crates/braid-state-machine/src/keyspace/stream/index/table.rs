//! Where index rows are stored: alone or in blocks in the stream's object, and in the open block.
//!
//! The *open block* is part of the stream's header, so a small append writes no other row.
//!
//! Invariant: the IDs in the open block exceed those of all stored nodes.

use std::ops::{ControlFlow, Range};

use braid_protocol::EntryId;

use super::StreamHeader;
use super::block::{IndexBlock, Replacement};
use super::row::IndexRow;
use crate::context::Context;
use crate::rows::objects::{OBJECT_TABLE_OFFSET, ObjectId, ObjectTable};
use crate::rows::runs::{self, RunTable, Span};
use crate::rows::{RowKey, TypedStore, encode_row};
use crate::{Direction, Store, StoreError, release_0_1};

/// The key of a single row ends with its last ID. That of a block has this additional byte.
const BLOCK_KEY_SUFFIX: [u8; 1] = [0];
const SINGLE_ROW_KEY_BYTES: usize = OBJECT_TABLE_OFFSET + 1 + size_of::<EntryId>();

/// A stored row of [`ObjectTable::Extent`].
enum IndexNode {
    Single(IndexRow),
    Block(IndexBlock),
}

impl IndexNode {
    fn decode(key: &[u8], value: &[u8]) -> Result<Self, StoreError> {
        Ok(match key.len() {
            SINGLE_ROW_KEY_BYTES => Self::Single(postcard::from_bytes(value)?),
            _ => Self::Block(postcard::from_bytes(value)?),
        })
    }

    fn decode_span(&self) -> Result<Span, StoreError> {
        Ok(match self {
            Self::Single(row) => row.extent.id_run().into(),
            Self::Block(block) => {
                Span { low: block.decode_first_id()?.unwrap_or_default(), high: block.last_id() }
            }
        })
    }

    fn into_rows(self) -> Result<Vec<IndexRow>, StoreError> {
        match self {
            Self::Single(row) => Ok(vec![row]),
            Self::Block(block) => block.decode_rows(),
        }
    }
}

/// Decodes the index rows in a stored row of [`ObjectTable::Extent`].
pub(in crate::keyspace) fn decode_index_rows(
    key: &RowKey,
    value: &[u8],
) -> Result<Vec<IndexRow>, StoreError> {
    IndexNode::decode(key.as_ref(), value)?.into_rows()
}

/// Returns the key under which `row` is stored outside a block.
pub(in crate::keyspace) fn build_single_row_key(stream: ObjectId, row: &IndexRow) -> RowKey {
    stream.table_prefix(ObjectTable::Extent).with_entry_id(row.extent.last_id())
}

fn build_block_key(stream: ObjectId, block: &IndexBlock) -> RowKey {
    let prefix = stream.table_prefix(ObjectTable::Extent);
    prefix.with_entry_id(block.last_id()).with_bytes(&BLOCK_KEY_SUFFIX)
}

fn visit_nodes(
    store: &dyn Store,
    keys: &Range<RowKey>,
    direction: Direction,
    mut visit: impl FnMut(IndexNode) -> Result<ControlFlow<()>, StoreError>,
) -> Result<ControlFlow<()>, StoreError> {
    let mut result = Ok(ControlFlow::Continue(()));
    store.scan(keys.start.as_ref()..keys.end.as_ref(), direction, &mut |key, value| {
        result = IndexNode::decode(key, value).and_then(&mut visit);
        result.as_ref().copied().unwrap_or(ControlFlow::Break(()))
    })?;
    result
}

impl StreamHeader {
    /// Stores `row`, whose IDs must exceed those of all other rows.
    pub(super) fn push_row(
        &mut self,
        cx: &mut Context<'_>,
        row: &IndexRow,
    ) -> Result<(), StoreError> {
        let uses_block =
            IndexBlock::can_hold(row) && !release_0_1::stores_single_index_rows(cx.leader_context);
        if !uses_block || self.index().open_block.is_full() {
            self.seal_open_block(cx)?;
        }
        match uses_block {
            true => self.index_mut().open_block.push(row),
            false => cx.store.insert_row(&build_single_row_key(self.object, row), row),
        }
    }

    /// Moves the open block to the stream's object.
    pub fn seal_open_block(&mut self, cx: &mut Context<'_>) -> Result<(), StoreError> {
        let open_block = &self.index().open_block;
        if !open_block.is_empty() {
            let key = build_block_key(self.object, open_block);
            cx.store.put_new(key.as_ref(), encode_row(open_block)?)?;
            self.index_mut().open_block.clear();
        }
        Ok(())
    }

    /// Removes the open block's rows from this copy of the header, and returns them.
    pub fn take_open_rows(&mut self) -> Result<Vec<IndexRow>, StoreError> {
        std::mem::take(&mut self.index_mut().open_block).decode_rows()
    }

    /// Replaces each row that overlaps `span` with the result of `rewrite`, in ID order.
    pub(super) fn rewrite_rows(
        &mut self,
        cx: &mut Context<'_>,
        span: Span,
        mut rewrite: impl FnMut(IndexRow) -> Replacement,
    ) -> Result<(), StoreError> {
        if span.low > span.high {
            return Ok(());
        }
        let mut nodes: Vec<IndexNode> = Vec::new();
        let flow = self.visit_nodes_from(cx.store, span.low, |node| {
            let node_span = node.decode_span()?;
            nodes.extend((node_span.low <= span.high).then_some(node));
            let has_more = node_span.high < span.high;
            Ok(if has_more { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        for node in nodes {
            match node {
                IndexNode::Single(row) => {
                    let mut old_key = Some(build_single_row_key(self.object, &row));
                    for new_row in rewrite(row).into_iter().flatten() {
                        let new_key = build_single_row_key(self.object, &new_row);
                        old_key.take_if(|old_key| *old_key == new_key);
                        cx.store.save_row(&new_key, &new_row)?;
                    }
                    old_key.map_or(Ok(()), |old_key| cx.store.remove_row(&old_key))?;
                }
                IndexNode::Block(mut block) => {
                    let old_key = build_block_key(self.object, &block);
                    block.rewrite_rows(span, &mut rewrite)?;
                    let new_key = (!block.is_empty()).then(|| build_block_key(self.object, &block));
                    if new_key.as_ref() != Some(&old_key) {
                        cx.store.remove_row(&old_key)?;
                    }
                    new_key.map_or(Ok(()), |new_key| cx.store.save_row(&new_key, &block))?;
                }
            }
        }
        if flow.is_continue() && !self.index().open_block.is_empty() {
            self.index_mut().open_block.rewrite_rows(span, &mut rewrite)?;
        }
        Ok(())
    }

    /// Calls `visit` with the last ID and the rows of each stored node whose last ID is at least
    /// `low`, while it returns true.
    pub(super) fn visit_stored_rows(
        &self,
        store: &dyn Store,
        low: EntryId,
        mut visit: impl FnMut(EntryId, &[IndexRow]) -> bool,
    ) -> Result<(), StoreError> {
        let visit_node = |node: IndexNode| {
            let should_continue = visit(node.decode_span()?.high, &node.into_rows()?);
            Ok(if should_continue { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        };
        self.visit_nodes_from(store, low, visit_node).map(drop)
    }

    /// Visits the stored nodes whose last ID is at least `low`, except for detached ones.
    fn visit_nodes_from(
        &self,
        store: &dyn Store,
        low: EntryId,
        visit: impl FnMut(IndexNode) -> Result<ControlFlow<()>, StoreError>,
    ) -> Result<ControlFlow<()>, StoreError> {
        if self.index().open_block.decode_first_id()?.is_some_and(|first| first <= low) {
            return Ok(ControlFlow::Continue(()));
        }
        let low = low.max(self.index().summaries.lower_bound);
        let keys = runs::build_key_range(&self.object.table_prefix(ObjectTable::Extent), low);
        visit_nodes(store, &keys, Direction::Forward, visit)
    }
}

impl RunTable<IndexRow> for StreamHeader {
    fn scan_forward(
        &self,
        store: &dyn Store,
        low: EntryId,
        mut visit: impl FnMut(IndexRow) -> ControlFlow<()>,
    ) -> Result<(), StoreError> {
        let flow = self.visit_nodes_from(store, low, |node| match node {
            IndexNode::Single(row) => Ok(visit(row)),
            IndexNode::Block(block) => block.visit_rows_from(low, &mut visit),
        })?;
        if flow.is_continue() {
            let _ = self.index().open_block.visit_rows_from(low, &mut visit)?;
        }
        Ok(())
    }

    fn scan_backward(
        &self,
        store: &dyn Store,
        last_ids: Range<EntryId>,
        mut visit: impl FnMut(IndexRow) -> ControlFlow<()>,
    ) -> Result<(), StoreError> {
        let mut visit_rows = |rows: Vec<IndexRow>| {
            let rows = rows.into_iter().rev();
            rows.filter(|row| last_ids.contains(&row.extent.last_id())).try_for_each(&mut visit)
        };
        // The block that contains `last_ids.end` has a key above the range.
        let mut top_block: Option<IndexBlock> = None;
        let has_top_node = self.visit_nodes_from(store, last_ids.end, |node| {
            if let IndexNode::Block(block) = node {
                top_block = Some(block);
            }
            Ok(ControlFlow::Break(()))
        })?;
        let open_block = has_top_node.is_continue().then_some(&self.index().open_block);
        if let Some(block) = top_block.as_ref().or(open_block)
            && visit_rows(block.decode_rows()?).is_break()
        {
            return Ok(());
        }
        let prefix = self.object.table_prefix(ObjectTable::Extent);
        let low = last_ids.start.max(self.index().summaries.lower_bound);
        let keys = prefix.clone().with_entry_id(low)..prefix.with_entry_id(last_ids.end);
        visit_nodes(store, &keys, Direction::Backward, |node| Ok(visit_rows(node.into_rows()?)))
            .map(drop)
    }
}
