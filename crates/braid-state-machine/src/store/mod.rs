//! The ordered key-value store that holds all of a shard's state.

mod decoded;
mod memory;
mod overlay;
mod read_only;
mod row_cache;

use std::borrow::Cow;
use std::ops::{ControlFlow, Range};

use bytes::Bytes;

pub(crate) use decoded::{DecodedRow, DecodedStore, Decoder};
pub use memory::MemoryStore;
pub(crate) use overlay::OverlayStore;
pub(crate) use read_only::ReadOnly;
pub(crate) use row_cache::{CachedStore, RowCache};

/// An error from a [`Store`] operation.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// The disk failed, or a row is unreadable. This is fatal to the replica.
    #[error("the shard's state is unreadable: {0}")]
    Damaged(String),
    /// A query attempted a write, so its command must be proposed to the log.
    #[error("write attempted on a read-only store")]
    WouldWrite,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Backward,
}

/// A callback that receives each row's key and value, and returns whether to continue.
pub type Visitor<'a> = dyn FnMut(&[u8], &[u8]) -> ControlFlow<()> + 'a;

/// A row's value, which is borrowed if it is in memory.
pub type Row<'a> = Cow<'a, [u8]>;

/// One shard's rows, sorted by key bytes. A write is visible to every later read.
pub trait Store {
    fn get(&self, key: &[u8]) -> Result<Option<Row<'_>>, StoreError>;

    /// Visits the rows in `keys`. An empty or inverted range has no rows.
    fn scan(
        &self,
        keys: Range<&[u8]>,
        direction: Direction,
        visit: &mut Visitor<'_>,
    ) -> Result<(), StoreError>;

    fn put(&mut self, key: &[u8], value: Bytes) -> Result<(), StoreError>;

    /// Like [`Self::put`], for a `key` that has no row. A store can then delete the row without a
    /// lookup on disk.
    fn put_new(&mut self, key: &[u8], value: Bytes) -> Result<(), StoreError> {
        self.put(key, value)
    }

    fn delete(&mut self, key: &[u8]) -> Result<(), StoreError>;
}
