//! Finds and aborts the transactions that their routers abandoned.

use std::time::Duration;

use braid_protocol::{OrphanedTransaction, TransactionId, TransactionStatus};

use super::records::{
    CommitRecord, NO_BATCH, OpenTransaction, build_transaction_key, load_open_transactions,
};
use crate::context::Context;
use crate::rows::{RowKey, Table, TypedStore};
use crate::{StoreError, locks};

/// The coordinator's leader aborts a transaction that its router has not renewed for this long. The
/// lease, the cleanup and one abandoned lock ticket together fit in the default request timeout.
pub const LOCK_LEASE_TTL: Duration = Duration::from_millis(1500);

/// A tick aborts a transaction that is not renewed for this long, if the leader has not. Stored
/// logs depend on this value: with a lower one, a replay could abort a committed transaction.
pub const TICK_ABORT_TIMEOUT: Duration = Duration::from_secs(2);

/// After this long, a shard's leader treats a transaction as orphaned and resolves its status.
const ORPHAN_TIMEOUT_MS: u64 = 1000;

impl OpenTransaction {
    fn lease_age_ms(&self, cx: &Context<'_>) -> u64 {
        cx.leader_context.elapsed_ms.saturating_sub(self.renewed_ms)
    }
}

/// Aborts the transactions that this shard coordinates and whose routers stopped renewing them.
pub(crate) fn abort_expired_transactions(cx: &mut Context<'_>) -> Result<(), StoreError> {
    for transaction in load_open_transactions(cx)? {
        if transaction.participants.is_some()
            && Duration::from_millis(transaction.lease_age_ms(cx)) > TICK_ABORT_TIMEOUT
        {
            transaction.finish_transaction(cx, None, NO_BATCH)?;
        }
    }
    locks::expire_waiters_if_unlocked(cx)
}

pub(crate) fn list_orphaned_transactions(
    cx: &Context<'_>,
) -> Result<Vec<OrphanedTransaction>, StoreError> {
    const MAX_COMMIT_RECORDS: usize = 1024;
    let lock_holders = load_open_transactions(cx)?.into_iter().filter_map(|transaction| {
        match transaction.participants {
            None => (transaction.lease_age_ms(cx) > ORPHAN_TIMEOUT_MS)
                .then_some(OrphanedTransaction::Locks(transaction.id)),
            Some(_) => (Duration::from_millis(transaction.lease_age_ms(cx)) > LOCK_LEASE_TTL)
                .then_some(OrphanedTransaction::ExpiredLease(transaction.id)),
        }
    });
    let decisions = cx.store.load_range::<CommitRecord>(
        &RowKey::new(Table::Decision).into_prefix_range(),
        MAX_COMMIT_RECORDS,
    )?;
    let decisions = (decisions.into_iter())
        .filter(|(_, decision)| {
            decision.committed_ms + ORPHAN_TIMEOUT_MS < cx.leader_context.elapsed_ms
        })
        .map(|(_, decision)| OrphanedTransaction::Decision(decision.id, decision.participants));
    Ok(lock_holders.chain(decisions).collect())
}

pub(crate) fn get_transaction_status(
    cx: &Context<'_>,
    id: TransactionId,
) -> Result<TransactionStatus, StoreError> {
    let has_row = |table: Table| {
        cx.store.get(build_transaction_key(table, id).as_ref()).map(|row| row.is_some())
    };
    Ok(match (has_row(Table::Transaction)?, has_row(Table::Decision)?) {
        (true, _) => TransactionStatus::Open,
        (_, true) => TransactionStatus::Committed,
        _ => TransactionStatus::Aborted,
    })
}
