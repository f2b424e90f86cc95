//! Objects: the rows of one value or one consumer group, keyed by an ID that is never reused.
//!
//! Renaming or deleting a key therefore modifies one row. Reclamation deletes the remaining rows.

use std::ops::{ControlFlow, Range};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{RowKey, Table, TypedStore};
use crate::{Direction, Store, StoreError};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ObjectId(u64);

/// The tables within an object. The discriminants are part of the storage format.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum ObjectTable {
    Extent = 1,
    Group = 2,
    IdempotencyCounts = 3,
    Producer = 4,
    RecordByKey = 5,
    RecordByAge = 6,
    Consumer = 7,
    PendingById = 8,
    PendingByOwner = 9,
    PendingByAge = 10,
    Page = 11,
    Member = 12,
    Window = 13,
    SpilledKey = 14,
    Spilled = 15,
    SpilledById = 16,
    SpilledPending = 17,
    ReadyKey = 18,
    Summary = 19,
    DetachedPage = 20,
    ReclaimedBytes = 21,
}

/// The offset of the [`ObjectTable`] byte in a row key: after the table byte and the object ID.
pub(crate) const OBJECT_TABLE_OFFSET: usize = 1 + 8;

impl ObjectId {
    pub fn allocate(store: &mut dyn Store) -> Result<Self, StoreError> {
        let counter_key = RowKey::new(Table::NextObject);
        let number: u64 = store.load_row(&counter_key)?.unwrap_or(0);
        store.save_row(&counter_key, &(number + 1))?;
        Ok(Self(number))
    }

    pub fn from_number(number: u64) -> Self {
        Self(number)
    }

    pub fn to_number(self) -> u64 {
        self.0
    }

    pub fn table_prefix(self, table: ObjectTable) -> RowKey {
        self.key_prefix().with_bytes(&[table as u8])
    }

    /// Returns the part of the row key `row` that follows [`Self::table_prefix`].
    pub fn extract_key_suffix(row: &[u8]) -> Bytes {
        Bytes::copy_from_slice(&row[OBJECT_TABLE_OFFSET + 1..])
    }

    /// Appends the object ID to `key`, a key prefix of another table.
    pub fn append_to_key(self, key: RowKey) -> RowKey {
        key.with_number(self.0)
    }

    pub fn key_prefix(self) -> RowKey {
        self.append_to_key(RowKey::new(Table::Object))
    }
}

pub(crate) fn clear_table(
    store: &mut dyn Store,
    object: ObjectId,
    table: ObjectTable,
) -> Result<(), StoreError> {
    let rows =
        store.load_range::<()>(&object.table_prefix(table).into_prefix_range(), usize::MAX)?;
    rows.iter().try_for_each(|(row, ())| store.remove_row(row))
}

pub(crate) fn is_in_table(row: &RowKey, table: ObjectTable) -> bool {
    row.as_ref()[OBJECT_TABLE_OFFSET] == table as u8
}

/// Loads the first `limit` rows in `keys` without decoding, stopping early at `MAX_BYTES`.
pub(crate) fn load_raw_rows(
    store: &dyn Store,
    keys: &Range<RowKey>,
    limit: usize,
) -> Result<Vec<(RowKey, Bytes)>, StoreError> {
    const MAX_BYTES: usize = 1 << 20;
    let (mut rows, mut total_bytes): (Vec<(RowKey, Bytes)>, usize) = (Vec::new(), 0);
    store.scan(keys.start.as_ref()..keys.end.as_ref(), Direction::Forward, &mut |key, value| {
        rows.push((key.into(), Bytes::copy_from_slice(value)));
        total_bytes += key.len() + value.len();
        if rows.len() < limit && total_bytes < MAX_BYTES {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        }
    })?;
    Ok(rows)
}
