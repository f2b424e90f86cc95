//! An index block: consecutive small index rows, delta-encoded into one byte string.
//!
//! Each record is relative to the block's base, not to the previous record. So appending decodes
//! nothing, and a rewrite copies the records that it does not change.

use std::ops::ControlFlow;

use braid_protocol::command::IdRun;
use braid_protocol::{
    BatchName, BatchSlice, EntryId, EntryPlacement, Extent, Extra, LogIndex, ShardId,
};
use bytes::BytesMut;
use serde::{Deserialize, Serialize};

use super::row::{BlockEnd, BlockOffset, IndexRow, RowOrigin};
use crate::StoreError;
use crate::rows::runs::Span;

/// A block accepts no appends beyond this row count. Deletions can split rows, and so exceed it.
const MAX_APPENDED_ROWS: u32 = 32;
/// A larger extent gains little from a block, and is cheaper to trim as a separate row.
const MAX_ENTRIES_PER_ROW: u32 = 16;
/// An upper bound on an encoded [`Record`]: 19 integers of at most 10 bytes each.
const MAX_RECORD_BYTES: usize = 192;

/// The zero to two rows that replace one row.
pub(super) type Replacement = [Option<IndexRow>; 2];

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct IndexBlock {
    base: Base,
    last_id: EntryId,
    row_count: u32,
    records: BytesMut,
}

/// The values of the first row that was appended to the block.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Base {
    id_ms: u64,
    log_index: u64,
    trim_block: u64,
    added_ms: u64,
}

#[derive(Serialize, Deserialize)]
struct Record {
    id_ms_delta: u64,
    id_seq: u64,
    count: u32,
    partition: u16,
    shard: ShardId,
    log_index_delta: i64,
    ordinal: u32,
    start: u32,
    size_bytes: u32,
    trim_block_delta: i64,
    trim_block_offset: u64,
    trim_block_size: u64,
    deleted_end: Option<BlockEnd>,
    added_ms_delta: i64,
    is_shared: bool,
}

impl Base {
    fn get_ids(&self, record: &Record) -> IdRun {
        let first = EntryId::new(self.id_ms + record.id_ms_delta, record.id_seq);
        IdRun { first, count: record.count.into() }
    }

    fn build_record(&self, row: &IndexRow) -> Record {
        let (first, slice) = (row.extent.first, &row.extent.placement.slices[0]);
        Record {
            id_ms_delta: first.ms - self.id_ms,
            id_seq: first.seq,
            count: slice.count,
            partition: slice.partition,
            shard: slice.batch.shard,
            log_index_delta: slice.batch.index.0.wrapping_sub(self.log_index).cast_signed(),
            ordinal: slice.batch.ordinal,
            start: slice.start,
            size_bytes: slice.size_bytes,
            trim_block_delta: row.start.block.wrapping_sub(self.trim_block).cast_signed(),
            trim_block_offset: row.start.offset,
            trim_block_size: row.block_size,
            deleted_end: row.deleted_end,
            added_ms_delta: row.origin.added_ms.wrapping_sub(self.added_ms).cast_signed(),
            is_shared: row.is_shared(),
        }
    }

    fn build_row(&self, record: &Record) -> IndexRow {
        let &Record { count, partition, shard, ordinal, start, size_bytes, .. } = record;
        let index = LogIndex(self.log_index.wrapping_add_signed(record.log_index_delta));
        let batch = BatchName { shard, index, ordinal };
        let slice = BatchSlice { partition, batch, start, count, size_bytes };
        IndexRow {
            extent: Extent {
                first: self.get_ids(record).first,
                placement: EntryPlacement::from_slice(slice),
            },
            start: BlockOffset {
                block: self.trim_block.wrapping_add_signed(record.trim_block_delta),
                offset: record.trim_block_offset,
            },
            block_size: record.trim_block_size,
            deleted_end: record.deleted_end,
            origin: Extra(RowOrigin {
                added_ms: self.added_ms.wrapping_add_signed(record.added_ms_delta),
                is_shared: Extra(record.is_shared),
            }),
        }
    }
}

impl IndexBlock {
    pub fn can_hold(row: &IndexRow) -> bool {
        let EntryPlacement { slices, key_hashes } = &row.extent.placement;
        key_hashes.is_none() && matches!(&slices[..], [slice] if slice.count <= MAX_ENTRIES_PER_ROW)
    }

    pub fn is_empty(&self) -> bool {
        self.row_count == 0
    }

    pub fn is_full(&self) -> bool {
        self.row_count >= MAX_APPENDED_ROWS
    }

    pub fn heap_bytes(&self) -> usize {
        self.records.capacity()
    }

    pub fn last_id(&self) -> EntryId {
        self.last_id
    }

    /// Returns `None` if the block is empty.
    pub fn decode_first_id(&self) -> Result<Option<EntryId>, StoreError> {
        Ok(pop_record(&mut &self.records[..])?.map(|record| self.base.get_ids(&record).first))
    }

    /// Removes all rows, and keeps the allocation.
    pub fn clear(&mut self) {
        (self.base, self.last_id, self.row_count) = Default::default();
        self.records.clear();
    }

    /// `row` must satisfy [`Self::can_hold`], and its IDs must exceed those in the block.
    pub fn push(&mut self, row: &IndexRow) -> Result<(), StoreError> {
        if self.is_empty() {
            self.base = Base {
                id_ms: row.extent.first.ms,
                log_index: row.extent.placement.slices[0].batch.index.0,
                trim_block: row.start.block,
                added_ms: row.origin.added_ms,
            };
        }
        (self.last_id, self.row_count) = (row.extent.last_id(), self.row_count + 1);
        push_record(&mut self.records, &self.base.build_record(row))
    }

    /// Visits the rows whose last ID is at least `low`, in ID order.
    pub fn visit_rows_from(
        &self,
        low: EntryId,
        visit: &mut impl FnMut(IndexRow) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>, StoreError> {
        let mut remaining: &[u8] = if low <= self.last_id { &self.records } else { &[] };
        while let Some(record) = pop_record(&mut remaining)? {
            if self.base.get_ids(&record).last_id() >= low
                && visit(self.base.build_row(&record)).is_break()
            {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    pub fn decode_rows(&self) -> Result<Vec<IndexRow>, StoreError> {
        let (mut rows, mut remaining) =
            (Vec::with_capacity(self.row_count as usize), &self.records[..]);
        while let Some(record) = pop_record(&mut remaining)? {
            rows.push(self.base.build_row(&record));
        }
        Ok(rows)
    }

    /// Replaces each row that overlaps `span` with the result of `rewrite`, whose rows must have
    /// subranges of that row's IDs.
    pub fn rewrite_rows(
        &mut self,
        span: Span,
        rewrite: &mut impl FnMut(IndexRow) -> Replacement,
    ) -> Result<(), StoreError> {
        let mut new_records = BytesMut::with_capacity(self.records.len());
        let (mut remaining, mut last_id) = (&self.records[..], EntryId::MIN);
        while let record_start = remaining
            && let Some(record) = pop_record(&mut remaining)?
        {
            let ids = self.base.get_ids(&record);
            if ids.first > span.high {
                new_records.extend_from_slice(record_start);
                last_id = self.last_id;
                break;
            }
            if ids.last_id() < span.low {
                new_records
                    .extend_from_slice(&record_start[..record_start.len() - remaining.len()]);
                last_id = ids.last_id();
                continue;
            }
            self.row_count -= 1;
            for row in rewrite(self.base.build_row(&record)).into_iter().flatten() {
                (last_id, self.row_count) = (row.extent.last_id(), self.row_count + 1);
                push_record(&mut new_records, &self.base.build_record(&row))?;
            }
        }
        (self.records, self.last_id) = (new_records, last_id);
        if self.is_empty() {
            self.clear();
        }
        Ok(())
    }
}

fn push_record(records: &mut BytesMut, record: &Record) -> Result<(), StoreError> {
    let mut buffer = [0; MAX_RECORD_BYTES];
    let encoded = postcard::to_slice(record, &mut buffer)
        .map_err(|error| StoreError::Damaged(format!("failed to encode index record: {error}")))?;
    records.extend_from_slice(encoded);
    Ok(())
}

#[inline]
fn pop_record(records: &mut &[u8]) -> Result<Option<Record>, StoreError> {
    if records.is_empty() {
        return Ok(None);
    }
    let record;
    (record, *records) = postcard::take_from_bytes(records)?;
    Ok(Some(record))
}
