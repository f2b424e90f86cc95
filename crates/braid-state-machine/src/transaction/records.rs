//! The rows of open and committed transactions.

use braid_protocol::{
    BatchName, Extra, LeaderContext, Limits, LockSet, LogIndex, ShardId, Step, TransactionId,
};
use serde::{Deserialize, Serialize};

use crate::StoreError;
use crate::context::Context;
use crate::rows::objects::ObjectId;
use crate::rows::{RowKey, Table, TypedStore};

/// A placeholder for `first_batch`, for steps that reference only staged batches.
pub(super) const NO_BATCH: BatchName =
    BatchName { shard: ShardId(0), index: LogIndex(0), ordinal: 0 };

#[derive(Serialize, Deserialize)]
pub(super) struct OpenTransaction {
    pub id: TransactionId,
    pub keys: LockSet,
    /// The other shards of the transaction. Set only at the coordinator.
    pub participants: Option<Vec<ShardId>>,
    pub lock_context: LeaderContext,
    pub default_partitions: Option<u16>,
    pub renewed_ms: u64,
    /// The number of rows of prepared steps.
    pub page_count: u64,
    pub imported_objects: Vec<ObjectId>,
    pub default_limits: Extra<Limits>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct CommitRecord {
    pub id: TransactionId,
    pub participants: Vec<ShardId>,
    pub committed_ms: u64,
}

impl OpenTransaction {
    pub fn save(&self, cx: &mut Context<'_>) -> Result<(), StoreError> {
        cx.store.save_row(&build_transaction_key(Table::Transaction, self.id), self)
    }

    pub fn with_lock_context<T>(
        &self,
        cx: &mut Context<'_>,
        run: impl FnOnce(&mut Context<'_>) -> T,
    ) -> T {
        let saved_context = (cx.leader_context, cx.default_partitions, cx.default_limits);
        (cx.leader_context, cx.default_partitions, cx.default_limits) =
            (self.lock_context, self.default_partitions, *self.default_limits);
        let result = run(cx);
        (cx.leader_context, cx.default_partitions, cx.default_limits) = saved_context;
        result
    }

    pub fn load_prepared_page(&self, cx: &Context<'_>, page: u64) -> Result<Vec<Step>, StoreError> {
        let steps = cx
            .store
            .load_row(&build_transaction_key(Table::Prepared, self.id).with_number(page))?;
        steps.ok_or_else(|| StoreError::Damaged("missing prepared steps of a transaction".into()))
    }
}

pub(super) fn load_open_transactions(cx: &Context<'_>) -> Result<Vec<OpenTransaction>, StoreError> {
    let rows = cx.store.load_range::<OpenTransaction>(
        &RowKey::new(Table::Transaction).into_prefix_range(),
        usize::MAX,
    )?;
    Ok(rows.into_iter().map(|(_, transaction)| transaction).collect())
}

pub(super) fn build_transaction_key(table: Table, id: TransactionId) -> RowKey {
    RowKey::new(table).with_number(id.coordinator.0).with_number(id.number)
}
