//! The generation number of each database, which is part of the key of its directory rows.

use braid_protocol::DATABASE_COUNT;
use serde::{Deserialize, Serialize};

use crate::StoreError;
use crate::rows::{CachedRow, CachedRows, RowKey, Table};
use crate::store::DecodedStore;

/// One row per shard. It is loaded once per log entry or query, and not for each key lookup.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Generations([u32; DATABASE_COUNT as usize]);

impl CachedRow for Generations {}

impl Generations {
    pub fn load(store: &dyn DecodedStore) -> Result<Self, StoreError> {
        Ok(store.load_cached(&RowKey::new(Table::Generations))?.unwrap_or_default())
    }

    pub fn get(&self, db: u8) -> u32 {
        self.0.get(usize::from(db)).copied().unwrap_or(0)
    }

    /// Starts the next generation of `db`, and saves the row.
    pub fn advance(&mut self, store: &mut dyn DecodedStore, db: u8) -> Result<(), StoreError> {
        let number = &mut self.0[usize::from(db)];
        *number = number.wrapping_add(1);
        store.save_cached(&RowKey::new(Table::Generations), *self)
    }
}
