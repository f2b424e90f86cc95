//! Copies a value row by row, within a home shard or between two.
//!
//! The value's own rows are copied first, followed by those of each of its consumer groups.

use std::ops::Range;

use braid_protocol::command::{RowName, TransferPage, TransferRow, ValueHeader};
use braid_protocol::{EntryPlacement, Extent, Key, Output, Reply};
use bytes::Bytes;

use super::directory::{self, Value};
use super::group::ConsumerGroup;
use super::reclamation::DetachedRows;
use super::stream::{IndexRow, build_single_row_key, decode_index_rows, schedule_producer_expiry};
use super::{MAX_ROWS_PER_TICK, build_no_such_key_error};
use crate::context::{Context, ExecutionError};
use crate::rows::objects::{self, OBJECT_TABLE_OFFSET, ObjectId, ObjectTable, is_in_table};
use crate::rows::{RowKey, Timestamp, TypedStore, encode_row};
use crate::{StoreError, batch_references};

/// A page ends once its entries reach this total size.
const MAX_PAGE_ENTRY_BYTES: u64 = 2 << 20;

#[derive(Default)]
struct Page {
    rows: Vec<TransferRow>,
    extents: Vec<Extent>,
    entry_bytes: u64,
    next: Option<RowName>,
}

pub(super) fn export_page(
    cx: &mut Context<'_>,
    key: &Key,
    from: &RowName,
) -> Result<Output, ExecutionError> {
    let mut record = directory::find_record(cx, key)?.ok_or_else(build_no_such_key_error)?;
    let open_rows = take_open_rows(&mut record.value)?;
    let Page { rows, extents, next, .. } = read_page(cx, &record.value, &open_rows, from)?;
    let value_header = ValueHeader {
        value: postcard::to_vec(&record.value).map_err(StoreError::from)?.into(),
        expiry_ms: record
            .metadata
            .expiry
            .map(|expiry| (-expiry.age_ms(cx.leader_context), expiry.unix_ms)),
    };
    Ok(Output {
        reply: Reply::TransferPage(Box::new(TransferPage { rows, next, value_header })),
        extents,
    })
}

pub(crate) fn import_row(
    cx: &mut Context<'_>,
    to: ObjectId,
    name: &RowName,
    mut value: Bytes,
    placement: Option<EntryPlacement>,
) -> Result<(), StoreError> {
    let row = find_owning_object(cx, to, name)?.key_prefix().with_bytes(&name.name);
    if let Some(placement) = placement {
        batch_references::retain_batches(cx, &placement)?;
        let mut index_row: IndexRow = postcard::from_bytes(&value)?;
        if index_row.extent.placement != placement {
            index_row.relocate(placement);
        }
        value = postcard::to_vec(&index_row)?.into();
    } else if is_in_table(&row, ObjectTable::Group) {
        let mut group: ConsumerGroup = postcard::from_bytes(&value)?;
        group.object = ObjectId::allocate(cx.store)?;
        value = postcard::to_vec(&group)?.into();
    } else if is_in_table(&row, ObjectTable::Producer) {
        schedule_producer_expiry(cx, to, ObjectId::extract_key_suffix(row.as_ref()), 0)?;
    } else if is_in_table(&row, ObjectTable::DetachedPage) {
        DetachedRows::Pages.enqueue(cx, to)?;
    }
    cx.store.put(row.as_ref(), value)
}

pub(super) fn install_value(
    cx: &mut Context<'_>,
    key: &Key,
    value_header: &ValueHeader,
    object_number: Option<u64>,
) -> Result<Reply, StoreError> {
    let mut value: Value = postcard::from_bytes(&value_header.value)?;
    if let Some(object) = value.object_id_mut() {
        *object = object_number.map_or_else(
            || ObjectId::allocate(cx.store),
            |number| Ok(ObjectId::from_number(number)),
        )?;
    }
    let now = Timestamp::from_leader_context(cx.leader_context);
    let expiry = value_header
        .expiry_ms
        .map(|(ttl_ms, unix_ms)| Timestamp { unix_ms, ..now.saturating_add_ms(ttl_ms) });
    let old_record = directory::find_record(cx, key)?;
    directory::replace_value(cx, key, old_record, (value, expiry))?;
    Ok(Reply::Ok)
}

/// Copies the rows of `value` to a new object, whose extents reference the same batches.
pub(super) fn copy_value(cx: &mut Context<'_>, mut value: Value) -> Result<Value, StoreError> {
    let open_rows = take_open_rows(&mut value)?;
    if value.object_id().is_none() {
        return Ok(value);
    }
    let (to, mut next_start) = (ObjectId::allocate(cx.store)?, Some(RowName::default()));
    while let Some(start) = next_start {
        let Page { rows, next, .. } = read_page(cx, &value, &open_rows, &start)?;
        rows.into_iter()
            .try_for_each(|row| import_row(cx, to, &row.name, row.value, row.placement))?;
        next_start = next;
    }
    if let Some(object) = value.object_id_mut() {
        *object = to;
    }
    Ok(value)
}

/// Removes the index rows that a stream stores in its header, so that pages can carry them.
fn take_open_rows(value: &mut Value) -> Result<Vec<IndexRow>, StoreError> {
    if let Value::Stream(header) = value { header.take_open_rows() } else { Ok(Vec::new()) }
}

impl Page {
    /// Adds each of `index_rows` as a separate row, because the destination replaces its batches.
    fn push_index_rows(
        &mut self,
        stream: ObjectId,
        index_rows: &[IndexRow],
    ) -> Result<(), StoreError> {
        for index_row in index_rows {
            self.rows.push(TransferRow {
                name: build_row_name(None, &build_single_row_key(stream, index_row)),
                value: encode_row(index_row)?,
                placement: Some(index_row.extent.placement.clone()),
            });
            self.extents.push(index_row.extent.clone());
            self.entry_bytes += index_row.extent.size_bytes();
        }
        Ok(())
    }
}

fn build_row_name(group: Option<Bytes>, row: &RowKey) -> RowName {
    RowName { group, name: Bytes::copy_from_slice(&row.as_ref()[OBJECT_TABLE_OFFSET..]) }
}

/// `open_rows` follow the last of the value's own rows. A stream's detached rows are omitted.
fn read_page(
    cx: &Context<'_>,
    value: &Value,
    open_rows: &[IndexRow],
    from: &RowName,
) -> Result<Page, StoreError> {
    let Some(object) = value.object_id() else { return Ok(Page::default()) };
    let prefix = find_owning_object(cx, object, from)?.key_prefix();
    let mut remaining_range: Range<RowKey> =
        prefix.clone().with_bytes(&from.name)..prefix.into_prefix_range().end;
    let (mut page, mut detached_summaries) = (Page::default(), None);
    if let Value::Stream(header) = value {
        // The extent table is the first one of an object.
        let [nodes, summaries] = header.get_detached_ranges();
        if from.group.is_none() && remaining_range.start < nodes.end {
            remaining_range.start = nodes.end;
        }
        detached_summaries = Some(summaries);
    }
    for (row, value) in objects::load_raw_rows(cx.store, &remaining_range, MAX_ROWS_PER_TICK)? {
        if is_in_table(&row, ObjectTable::Extent) {
            page.push_index_rows(object, &decode_index_rows(&row, &value)?)?;
        } else if !detached_summaries.as_ref().is_some_and(|keys| keys.contains(&row)) {
            let name = build_row_name(from.group.clone(), &row);
            page.rows.push(TransferRow { name, value, placement: None });
        }
        remaining_range.start = row.with_bytes(&[0]);
        if page.entry_bytes >= MAX_PAGE_ENTRY_BYTES || page.rows.len() >= MAX_ROWS_PER_TICK {
            break;
        }
    }
    if !objects::load_raw_rows(cx.store, &remaining_range, 1)?.is_empty() {
        page.next = Some(build_row_name(from.group.clone(), &remaining_range.start));
        return Ok(page);
    }
    if from.group.is_none() {
        page.push_index_rows(object, open_rows)?;
    }
    page.next = find_next_group(cx, object, from.group.as_deref())?;
    Ok(page)
}

fn find_next_group(
    cx: &Context<'_>,
    stream: ObjectId,
    after: Option<&[u8]>,
) -> Result<Option<RowName>, StoreError> {
    let mut group_range = stream.table_prefix(ObjectTable::Group).into_prefix_range();
    if let Some(name) = after {
        group_range.start = group_range.start.with_bytes(name).with_bytes(&[0]);
    }
    let first = cx.store.load_range::<()>(&group_range, 1)?.pop();
    Ok(first.map(|(row, ())| RowName {
        group: Some(ObjectId::extract_key_suffix(row.as_ref())),
        name: Bytes::new(),
    }))
}

/// Returns the object that stores row `name`: `value` itself, or one of its consumer groups.
fn find_owning_object(
    cx: &Context<'_>,
    value: ObjectId,
    name: &RowName,
) -> Result<ObjectId, StoreError> {
    let Some(group) = &name.group else { return Ok(value) };
    let group = cx
        .store
        .load_row::<ConsumerGroup>(&value.table_prefix(ObjectTable::Group).with_bytes(group))?;
    group
        .map(|group| group.object)
        .ok_or_else(|| StoreError::Damaged("missing consumer group row in a copied value".into()))
}
