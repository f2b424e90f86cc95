//! Renews a transaction's lease, and releases its locks.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use braid_protocol::{ShardId, TransactionId, TransactionStep};
use braid_state_machine::LOCK_LEASE_TTL;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use crate::error::Error;
use crate::shard_client::{ShardClients, run_commands};

/// Renews the lease while the transaction makes progress or every shard is reachable. A router that
/// is partitioned from a required shard would otherwise block routers that can use the keys.
pub(super) async fn renew_lease(
    shard_clients: Arc<ShardClients>,
    id: TransactionId,
    has_progressed: Arc<AtomicBool>,
) {
    loop {
        sleep(LOCK_LEASE_TTL / 6).await;
        if has_progressed.swap(false, Relaxed)
            || shard_clients.probe_all_shards(LOCK_LEASE_TTL / 3).await
        {
            let _ = send_transaction_step(
                &shard_clients,
                id.coordinator,
                TransactionStep::Renew(id),
                shard_clients.new_deadline(),
            )
            .await;
        }
    }
}

/// Commits or aborts the transaction at `homes`. Returns `Err(shard)` if `shard` did not confirm.
pub(crate) async fn finish_transaction(
    shard_clients: &ShardClients,
    id: TransactionId,
    homes: &[ShardId],
    should_commit: bool,
    deadline: Instant,
) -> Result<(), ShardId> {
    let calls = homes.iter().map(|&shard| async move {
        send_transaction_step(
            shard_clients,
            shard,
            TransactionStep::Finish { id, commit: should_commit },
            deadline,
        )
        .await
        .map_err(|_| shard)
    });
    join_all(calls).await.into_iter().collect()
}

/// Deletes the commit record in the background. On failure, the first home's leader deletes it.
pub(crate) fn delete_commit_record(shard_clients: &Arc<ShardClients>, id: TransactionId) {
    let shard_clients = shard_clients.clone();
    tokio::spawn(async move {
        send_transaction_step(
            &shard_clients,
            id.coordinator,
            TransactionStep::Forget(id),
            shard_clients.new_deadline(),
        )
        .await
    });
}

/// Sends a `step` that is safe to apply at any later time.
async fn send_transaction_step(
    shard_clients: &ShardClients,
    shard: ShardId,
    step: TransactionStep,
    deadline: Instant,
) -> Result<(), Error> {
    run_commands(shard_clients, shard, step.into(), None, deadline).await.map(drop)
}
