//! Reads a Raft group's checkpoint from the database.
//!
//! Every value has its own checksum, which also detects corruption in redb's cache.

use std::io;
use std::ops::ControlFlow;
use std::sync::Arc;

use braid_state_machine::{Direction, Visitor};
use bytes::Buf;
use redb::{ReadOnlyTable, ReadTransaction, ReadableTable, TableDefinition};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::negative_cache::NegativeCache;
use super::overlay::iter_in_direction;
use super::pages::PageFile;
use super::ranges::KeyRange;
use crate::segment::BatchLocation;
use crate::{Error, Result};

/// A batch's log index and ordinal.
pub(crate) type BatchKey = (u64, u32);
pub(super) type RawBytes = &'static [u8];

/// Identifies a pair of tables: rows and batches. A snapshot is staged in a new generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Generation(pub u32);

impl Generation {
    pub(super) fn format_table_names(self) -> [String; 2] {
        ["rows", "batches"].map(|kind| format!("{kind}-{}", self.0))
    }
}

pub(super) fn define_table(name: &str) -> TableDefinition<'_, RawBytes, RawBytes> {
    TableDefinition::new(name)
}

pub(super) fn encode_batch_key((index, ordinal): BatchKey) -> [u8; 12] {
    let mut key = [0; 12];
    key[..8].copy_from_slice(&index.to_be_bytes());
    key[8..].copy_from_slice(&ordinal.to_be_bytes());
    key
}

fn compute_row_checksum(key: &[u8], value: &[u8]) -> [u8; 4] {
    (xxh3_64_with_seed(value, xxh3_64(key)) as u32).to_le_bytes()
}

pub(super) fn append_checksum(key: &[u8], value: &[u8]) -> SmallVec<u8, 128> {
    let mut stored_value = SmallVec::with_capacity(value.len() + 4);
    stored_value.extend_from_slice_copy(value);
    stored_value.extend_from_slice_copy(&compute_row_checksum(key, value));
    stored_value
}

/// Reads and verifies rows, and converts redb's errors into storage errors for the database file.
#[derive(Clone)]
pub(crate) struct TableAccessor(pub Arc<PageFile>);

impl TableAccessor {
    pub fn map_error<T>(&self, result: Result<T, impl Into<redb::Error>>) -> Result<T> {
        result.map_err(|error| {
            self.0.first_read_error().unwrap_or_else(|| self.convert_error(error.into()))
        })
    }

    fn convert_error(&self, error: redb::Error) -> Error {
        let file = &self.0.file;
        match error {
            redb::Error::Io(cause) => match cause.downcast::<Error>() {
                Ok(error) => error,
                Err(cause) if cause.kind() == io::ErrorKind::InvalidData => {
                    file.make_damage_error(0u32, cause.to_string())
                }
                Err(cause) => file.make_io_error(cause),
            },
            redb::Error::DatabaseClosed => Error::Closed,
            redb::Error::PreviousIo => file.make_io_error(io::Error::other(error.to_string())),
            error => file.make_damage_error(0u32, error.to_string()),
        }
    }

    pub fn verify_checksum<'a>(&self, key: &[u8], stored_value: &'a [u8]) -> Result<&'a [u8]> {
        match stored_value.split_last_chunk() {
            Some((value, &stored_checksum))
                if stored_checksum == compute_row_checksum(key, value) =>
            {
                Ok(value)
            }
            _ => Err(self.0.file.make_damage_error(0u32, "row checksum mismatch")),
        }
    }

    pub fn decode_value<T: DeserializeOwned>(&self, value: &[u8]) -> Result<T> {
        postcard::from_bytes(value)
            .map_err(|cause| self.0.file.make_damage_error(0u32, cause.to_string()))
    }

    pub(super) fn read_value<T: DeserializeOwned>(
        &self,
        table: &impl ReadableTable<RawBytes, RawBytes>,
        key: &[u8],
    ) -> Result<Option<T>> {
        let stored_row = self.map_error(table.get(key))?;
        stored_row
            .map(|stored_value| self.decode_value(self.verify_checksum(key, stored_value.value())?))
            .transpose()
    }

    pub(super) fn scan_table(
        &self,
        table: &impl ReadableTable<RawBytes, RawBytes>,
        keys: KeyRange<'_>,
        direction: Direction,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<ControlFlow<()>> {
        for row in iter_in_direction(self.map_error(table.range(keys.to_bounds()))?, direction) {
            let (key, stored_value) = self.map_error(row)?;
            if visit(key.value(), self.verify_checksum(key.value(), stored_value.value())?)?
                .is_break()
            {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}

/// Prevents redb from reusing the pages that it can read, so it is replaced after every commit.
pub(crate) struct CheckpointTables {
    pub generation: Generation,
    rows: ReadOnlyTable<RawBytes, RawBytes>,
    pub(super) negative_cache: NegativeCache,
    batches: ReadOnlyTable<RawBytes, RawBytes>,
    accessor: TableAccessor,
    _reader_token: Arc<()>,
}

impl CheckpointTables {
    pub(super) fn open(
        accessor: &TableAccessor,
        transaction: &ReadTransaction,
        generation: Generation,
        reader_token: Arc<()>,
    ) -> Result<Self> {
        let [rows, batches] = generation
            .format_table_names()
            .map(|name| accessor.map_error(transaction.open_table(define_table(&name))));
        let (negative_cache, accessor) = (NegativeCache::default(), accessor.clone());
        Ok(Self {
            generation,
            rows: rows?,
            negative_cache,
            batches: batches?,
            accessor,
            _reader_token: reader_token,
        })
    }

    pub(super) fn get_row(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        if self.negative_cache.contains_key(key) {
            return Ok(None);
        }
        let Some(stored_value) = self.accessor.map_error(self.rows.get(key))? else {
            return self.cache_empty_range(key).map(|()| None);
        };
        Ok(Some(self.accessor.verify_checksum(key, stored_value.value())?.to_vec()))
    }

    pub fn scan_rows(
        &self,
        keys: KeyRange<'_>,
        direction: Direction,
        visit: &mut Visitor<'_>,
    ) -> Result<ControlFlow<()>> {
        if self.negative_cache.contains_range(keys) {
            return Ok(ControlFlow::Continue(()));
        }
        let mut is_empty = true;
        let flow = self.scan_rows_uncached(keys, direction, &mut |key, value| {
            is_empty = false;
            visit(key, value)
        })?;
        if is_empty {
            self.cache_empty_range(keys.start)?;
        }
        Ok(flow)
    }

    fn cache_empty_range(&self, key: &[u8]) -> Result<()> {
        self.negative_cache.probe_empty_range(key, |keys, direction, visit| {
            self.scan_rows_uncached(keys, direction, visit)
        })
    }

    fn scan_rows_uncached(
        &self,
        keys: KeyRange<'_>,
        direction: Direction,
        visit: &mut Visitor<'_>,
    ) -> Result<ControlFlow<()>> {
        self.accessor.scan_table(&self.rows, keys, direction, |key, value| Ok(visit(key, value)))
    }

    pub fn get_batch_location(&self, key: BatchKey) -> Result<Option<BatchLocation>> {
        self.accessor.read_value(&self.batches, &encode_batch_key(key))
    }

    pub fn scan_batches(
        &self,
        start: BatchKey,
        mut visit: impl FnMut(BatchKey, BatchLocation) -> ControlFlow<()>,
    ) -> Result<()> {
        let keys = KeyRange { start: &encode_batch_key(start), end: None };
        let visit = |mut key: &[u8], value: &[u8]| {
            Ok(visit((key.get_u64(), key.get_u32()), self.accessor.decode_value(value)?))
        };
        self.accessor.scan_table(&self.batches, keys, Direction::Forward, visit).map(drop)
    }
}
