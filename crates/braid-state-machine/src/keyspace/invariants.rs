//! Asserts that every value agrees with its rows, and that every object has exactly one owner.
//! In debug builds, also asserts that only its transaction modifies a locked key.

use braid_protocol::DATABASE_COUNT;

use super::directory::{self, KeyRecord, Value};
use super::flush::FlushedGeneration;
use super::group::ConsumerGroup;
use super::stream::decode_index_rows;
use crate::context::Context;
use crate::rows::objects::{OBJECT_TABLE_OFFSET, ObjectId, ObjectTable};
use crate::rows::{References, RowKey, Table, TypedStore};
use crate::{StoreError, locks};

/// `references` must already contain the objects that open transactions own.
pub(crate) fn assert_invariants(
    cx: &Context<'_>,
    references: &mut References,
) -> Result<(), StoreError> {
    let (mut records, mut flushed_records) = (Vec::new(), Vec::new());
    for db in 0..DATABASE_COUNT {
        records.extend(cx.store.load_all(directory::build_database_prefix(cx, db))?);
    }
    for (_, generation) in
        cx.store.load_all::<FlushedGeneration>(RowKey::new(Table::FlushedGeneration))?
    {
        flushed_records.extend(cx.store.load_all(generation.key_prefix())?);
    }
    assert_eq!(
        cx.store.load_all::<()>(RowKey::new(Table::Key))?.len(),
        records.len() + flushed_records.len(),
        "directory rows, which must be in either a current or a flushed generation"
    );
    directory::assert_invariants(cx, &records, &flushed_records)?;
    let live_count = records.len();
    records.append(&mut flushed_records);
    for (index, (row, KeyRecord { value, .. })) in records.into_iter().enumerate() {
        match &value {
            Value::String(_) => {}
            Value::Stream(header) => {
                if index < live_count {
                    header.assert_invariants(cx, &directory::extract_key(&row))?;
                }
                for row in header.clone().take_open_rows()? {
                    references.add_placement(&row.extent.placement);
                }
            }
            Value::List(header) => header.assert_invariants(cx, false)?,
            Value::SortedSet(header) => header.assert_invariants(cx, true)?,
        }
        value.object_id().into_iter().for_each(|object| references.add_object(object));
    }
    for (_, object) in cx.store.load_all(RowKey::new(Table::DeletionQueue))? {
        references.add_object(object);
    }
    for object in references.objects.clone() {
        for (key, ()) in cx.store.load_all(object.table_prefix(ObjectTable::Extent))? {
            for row in decode_index_rows(&key, &cx.store.get(key.as_ref())?.unwrap_or_default())? {
                references.add_placement(&row.extent.placement);
            }
        }
        for (_, group) in
            cx.store.load_all::<ConsumerGroup>(object.table_prefix(ObjectTable::Group))?
        {
            references.add_object(group.object);
        }
    }
    assert_no_leaked_object(cx, references)
}

fn assert_no_leaked_object(cx: &Context<'_>, references: &References) -> Result<(), StoreError> {
    let next_number = cx.store.load_row(&RowKey::new(Table::NextObject))?.unwrap_or(0);
    let mut unchecked_range = RowKey::new(Table::Object).into_prefix_range();
    for object in &references.objects {
        assert!(
            object.to_number() < next_number,
            "{object:?} is not below next_number {next_number}"
        );
        let rows = object.key_prefix().into_prefix_range();
        assert_no_rows(cx, unchecked_range.start..rows.start)?;
        unchecked_range.start = rows.end;
    }
    assert_no_rows(cx, unchecked_range)
}

fn assert_no_rows(cx: &Context<'_>, keys: std::ops::Range<RowKey>) -> Result<(), StoreError> {
    if let Some((key, ())) = cx.store.load_range(&keys, 1)?.pop() {
        let number = key.as_ref()[..OBJECT_TABLE_OFFSET]
            .last_chunk()
            .map_or(0, |it| u64::from_be_bytes(*it));
        panic!("{:?} has rows but no owner", ObjectId::from_number(number));
    }
    Ok(())
}

/// Calls `run`, which must not be part of a transaction. Debug builds assert that it does not
/// modify the row of any locked key.
pub(crate) fn assert_locked_keys_unchanged<T>(
    cx: &mut Context<'_>,
    run: impl FnOnce(&mut Context<'_>) -> Result<T, StoreError>,
) -> Result<T, StoreError> {
    if !cfg!(debug_assertions) || cx.volatile.is_some() {
        return run(cx);
    }
    let rows_before = load_locked_rows(cx)?;
    let result = run(cx)?;
    assert_eq!(load_locked_rows(cx)?, rows_before, "the row of a locked key changed");
    Ok(result)
}

fn load_locked_rows(cx: &Context<'_>) -> Result<Vec<Option<Vec<u8>>>, StoreError> {
    let load_row = |key| {
        Ok(cx.store.get(directory::build_directory_key(cx, &key).as_ref())?.map(|row| row.to_vec()))
    };
    locks::list_locked_keys(cx)?.into_iter().map(load_row).collect()
}
