//! The operations of a database write transaction. They keep each segment's live byte count
//! consistent with the batch indexes.

use std::collections::BTreeSet;
use std::ops::Bound;

use redb::{CursorError, Table, WriteTransaction};
use serde::Serialize;

use super::database::{
    DatabaseMetadata, GROUPS_TABLE, GroupRow, LOGS_TABLE, META_TABLE, SegmentUsage, USAGE_TABLE,
    VERSION_TABLE,
};
use super::overlay::Layer;
use super::tables::{
    BatchKey, Generation, RawBytes, TableAccessor, append_checksum, define_table, encode_batch_key,
};
use crate::Result;
use crate::disk::File;
use crate::disk::metadata_file::encode_value;
use crate::group_id::GroupSerial;
use crate::segment::{BatchLocation, LogPosition, SegmentId};
use crate::wal::OffsetIndex;

/// The number of new rows to insert without a cursor, after a cursor found no adjacent new rows.
const CURSOR_BACKOFF_ROWS: u32 = 16;

pub(crate) struct DatabaseWriter<'a> {
    transaction: &'a WriteTransaction,
    accessor: &'a TableAccessor,
    metadata: &'a mut DatabaseMetadata,
    changed_usage: BTreeSet<(SegmentId, Generation)>,
}

impl<'a> DatabaseWriter<'a> {
    pub(super) fn new(
        transaction: &'a WriteTransaction,
        accessor: &'a TableAccessor,
        metadata: &'a mut DatabaseMetadata,
    ) -> Self {
        Self { transaction, accessor, metadata, changed_usage: BTreeSet::new() }
    }

    fn open_table(&self, name: &str) -> Result<Table<'a, RawBytes, RawBytes>> {
        self.accessor.map_error(self.transaction.open_table(define_table(name)))
    }

    fn write_row(
        &self,
        table: &mut Table<'_, RawBytes, RawBytes>,
        key: &[u8],
        value: Option<&[u8]>,
    ) -> Result<()> {
        self.accessor.map_error(match value {
            Some(value) => table.insert(key, &*append_checksum(key, value)).map(drop),
            None => table.remove(key).map(drop),
        })
    }

    /// Sets a row of the metadata table `name`, or removes it if `value` is `None`.
    fn write_metadata_row(
        &self,
        name: &str,
        key: &impl Serialize,
        value: Option<&impl Serialize>,
    ) -> Result<()> {
        self.write_row(
            &mut self.open_table(name)?,
            &encode_value(key),
            value.map(encode_value).as_deref(),
        )
    }

    pub(super) fn initialize_tables(&self) -> Result<()> {
        [GROUPS_TABLE, LOGS_TABLE, USAGE_TABLE]
            .iter()
            .try_for_each(|name| self.open_table(name).map(drop))?;
        self.write_metadata_row(VERSION_TABLE, &(), Some(&File::FORMAT_VERSION))
    }

    pub(super) fn flush_metadata(self) -> Result<()> {
        for key in &self.changed_usage {
            self.write_metadata_row(USAGE_TABLE, key, self.metadata.usage.get(key))?;
        }
        self.write_metadata_row(META_TABLE, &(), Some(&self.metadata.meta))
    }

    pub(super) fn set_recovery_point(
        &mut self,
        recovery_point: LogPosition,
        logs: &[(GroupSerial, OffsetIndex)],
    ) -> Result<()> {
        self.metadata.meta.recovery_point = recovery_point;
        logs.iter().try_for_each(|(serial, index)| {
            self.write_metadata_row(LOGS_TABLE, serial, Some(index))
        })
    }

    pub fn create_generation(&mut self) -> Result<Generation> {
        self.metadata.meta.last_id += 1;
        let generation = Generation(self.metadata.meta.last_id);
        generation
            .format_table_names()
            .iter()
            .try_for_each(|name| self.open_table(name).map(drop))?;
        Ok(generation)
    }

    pub(super) fn drop_generation(&mut self, generation: Generation) -> Result<()> {
        for name in generation.format_table_names() {
            self.accessor.map_error(self.transaction.delete_table(define_table(&name)))?;
        }
        let dropped = self.metadata.usage.extract_if(.., |key, _| key.1 == generation);
        self.changed_usage.extend(dropped.map(|(key, _)| key));
        Ok(())
    }

    /// Sets a group's row, or removes it if `row` is `None`, and drops any generation it replaces.
    pub fn set_group(&mut self, serial: GroupSerial, row: Option<GroupRow>) -> Result<()> {
        self.write_metadata_row(GROUPS_TABLE, &serial, row.as_ref())?;
        let new_generation = row.as_ref().map(|row| row.generation);
        let old_row = match row {
            Some(row) => self.metadata.groups.insert(serial, row),
            None => {
                self.write_metadata_row(LOGS_TABLE, &serial, None::<&()>)?;
                self.metadata.groups.remove(&serial)
            }
        };
        let replaced_generation = old_row
            .map(|old_row| old_row.generation)
            .filter(|&old_row| Some(old_row) != new_generation);
        replaced_generation.map_or(Ok(()), |old_generation| self.drop_generation(old_generation))
    }

    pub fn clear_rows(&self, generation: Generation) -> Result<()> {
        let [name, _] = generation.format_table_names();
        self.accessor.map_error(self.transaction.delete_table(define_table(&name)))?;
        self.open_table(&name).map(drop)
    }

    pub fn write_rows(&self, generation: Generation, layer: &Layer) -> Result<()> {
        let [name, _] = generation.format_table_names();
        let mut rows = self.open_table(&name)?;
        for keys in layer.iter_tombstones() {
            self.accessor.map_error(rows.retain_in(keys.to_bounds(), |_, _| false))?;
        }
        self.insert_sorted_rows(&mut rows, layer.iter_rows(), |_| Ok(()))
    }

    /// Inserts `sorted_rows`, and calls `on_replaced` with each overwritten value. Adjacent new
    /// rows are inserted through a cursor, which takes a third of the time.
    fn insert_sorted_rows(
        &self,
        table: &mut Table<'_, RawBytes, RawBytes>,
        sorted_rows: impl Iterator<Item = (impl AsRef<[u8]>, impl AsRef<[u8]>)>,
        mut on_replaced: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let (mut rows, mut backoff_count) = (sorted_rows.peekable(), 0_u32);
        while let Some((key, value)) = rows.next() {
            let key = key.as_ref();
            if let Some(old_value) = self
                .accessor
                .map_error(table.insert(key, &*append_checksum(key, value.as_ref())))?
            {
                on_replaced(self.accessor.verify_checksum(key, old_value.value())?)?;
                continue;
            }
            if let Some(remaining_count) = backoff_count.checked_sub(1) {
                backoff_count = remaining_count;
                continue;
            }
            let mut cursor =
                self.accessor.map_error(table.lower_bound_mut(Bound::Excluded(key)))?;
            backoff_count = CURSOR_BACKOFF_ROWS;
            while let Some((key, value)) = rows.peek() {
                match cursor
                    .insert_before(key.as_ref(), &*append_checksum(key.as_ref(), value.as_ref()))
                {
                    Err(CursorError::UnorderedKey) => break,
                    result => self.accessor.map_error(result)?,
                }
                backoff_count = backoff_count.saturating_sub(CURSOR_BACKOFF_ROWS / 4);
                rows.next();
            }
            self.accessor.map_error(cursor.close())?;
        }
        Ok(())
    }

    /// Inserts each batch that has a location into the index, and removes those with `None`.
    pub fn write_batches(
        &mut self,
        generation: Generation,
        batches: impl IntoIterator<Item = (BatchKey, Option<BatchLocation>)>,
    ) -> Result<()> {
        let [_, name] = generation.format_table_names();
        let mut index = self.open_table(&name)?;
        let (mut added, mut old_locations): (Vec<(BatchKey, BatchLocation)>, Vec<BatchLocation>) =
            Default::default();
        for (key, location) in batches {
            let encoded_key = &encode_batch_key(key)[..];
            if let Some(location) = location {
                added.push((key, location));
            } else if let Some(old_value) = self.accessor.map_error(index.remove(encoded_key))? {
                old_locations.push(self.accessor.decode_value(
                    self.accessor.verify_checksum(encoded_key, old_value.value())?,
                )?);
            }
        }
        let rows =
            added.iter().map(|(key, location)| (encode_batch_key(*key), encode_value(location)));
        self.insert_sorted_rows(&mut index, rows, |old_value| {
            self.accessor.decode_value(old_value).map(|it| old_locations.push(it))
        })?;
        old_locations.into_iter().for_each(|location| self.subtract_usage(generation, location));
        added.into_iter().for_each(|(key, location)| self.add_usage(generation, key, location));
        Ok(())
    }

    /// Skips batches that were freed, or replaced by a snapshot, after they were copied.
    pub fn move_batches(
        &mut self,
        generation: Generation,
        new_locations: &[(BatchKey, BatchLocation)],
    ) -> Result<()> {
        if !self.metadata.groups.values().any(|row| row.generation == generation) {
            return Ok(());
        }
        let [_, name] = generation.format_table_names();
        let index = self.open_table(&name)?;
        let mut moves = Vec::new();
        for &(key, location) in new_locations {
            let old_location: Option<BatchLocation> =
                self.accessor.read_value(&index, &encode_batch_key(key))?;
            moves.extend(old_location.map(|_| (key, Some(location))));
        }
        drop(index);
        self.write_batches(generation, moves)
    }

    fn add_usage(&mut self, generation: Generation, (index, _): BatchKey, location: BatchLocation) {
        let key = (location.span.segment, generation);
        let empty = SegmentUsage { live_bytes: 0, index_bounds: (index, index) };
        let usage = self.metadata.usage.entry(key).or_insert(empty);
        usage.live_bytes += u64::from(location.span.length);
        usage.index_bounds = (usage.index_bounds.0.min(index), usage.index_bounds.1.max(index));
        self.changed_usage.insert(key);
    }

    fn subtract_usage(&mut self, generation: Generation, location: BatchLocation) {
        let key = (location.span.segment, generation);
        if let Some(usage) = self.metadata.usage.get_mut(&key) {
            usage.live_bytes -= u64::from(location.span.length);
            if usage.live_bytes == 0 {
                self.metadata.usage.remove(&key);
            }
            self.changed_usage.insert(key);
        }
    }
}
