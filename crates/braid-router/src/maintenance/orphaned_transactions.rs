//! Resolves orphaned transactions in the shards that this node leads, and the orphaned locks that
//! the leader of another local shard has not resolved.

use std::sync::Arc;
use std::time::Duration;

use braid_protocol::{OrphanedTransaction, Query, QueryResult, ShardId, TransactionStatus};
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::is_leader;
use crate::shard_client::ShardClients;
use crate::timeout::SHARD_CALL_TIMEOUT;
use crate::transaction::{delete_commit_record, finish_transaction};

/// How long a follower leaves an orphaned lock to the shard's leader.
const FOLLOWER_DELAY: Duration = Duration::from_millis(200);

pub(crate) async fn resolve_orphaned_transactions(
    shard_clients: Arc<ShardClients>,
    shard: ShardId,
) -> bool {
    let mut orphans = list_orphans(&shard_clients, shard);
    if is_leader(shard_clients.shards(), shard) {
        resolve_orphans(&shard_clients, shard, orphans).await;
        return false;
    }
    // A follower ignores an expired lease, because it may not have applied the renewal yet.
    orphans.retain(|orphan| matches!(orphan, OrphanedTransaction::Locks(_)));
    if !orphans.is_empty() {
        tokio::spawn(resolve_orphans_as_follower(shard_clients, shard, orphans));
    }
    false
}

/// In a partial network partition, a shard's leader may be unable to reach the coordinator of an
/// orphaned lock, while a follower and the clients can reach both.
async fn resolve_orphans_as_follower(
    shard_clients: Arc<ShardClients>,
    shard: ShardId,
    mut orphans: Vec<OrphanedTransaction>,
) {
    sleep(FOLLOWER_DELAY).await;
    if shard_clients.shards().leader(shard).is_some() {
        let remaining_orphans = list_orphans(&shard_clients, shard);
        orphans.retain(|orphan| remaining_orphans.contains(orphan));
        resolve_orphans(&shard_clients, shard, orphans).await;
    }
}

fn list_orphans(shard_clients: &ShardClients, shard: ShardId) -> Vec<OrphanedTransaction> {
    match shard_clients.shards().query_local_replica(shard, &Query::OrphanedTransactions) {
        Some(QueryResult::OrphanedTransactions(orphans)) => orphans,
        _ => Vec::new(),
    }
}

async fn resolve_orphans(
    shard_clients: &Arc<ShardClients>,
    shard: ShardId,
    orphans: Vec<OrphanedTransaction>,
) {
    join_all(orphans.into_iter().map(|orphan| {
        timeout(SHARD_CALL_TIMEOUT, resolve_orphaned_transaction(shard_clients, shard, orphan))
    }))
    .await;
}

/// A failure here is retried at the next check.
async fn resolve_orphaned_transaction(
    shard_clients: &Arc<ShardClients>,
    shard: ShardId,
    orphan: OrphanedTransaction,
) {
    let deadline = shard_clients.new_deadline();
    match orphan {
        // This abort is a no-op if the transaction has committed in the meantime.
        OrphanedTransaction::ExpiredLease(id) => {
            let _ = finish_transaction(shard_clients, id, &[shard], false, deadline).await;
        }
        OrphanedTransaction::Locks(id) => {
            let query_result = shard_clients
                .shards()
                .query(id.coordinator, Arc::new(Query::TransactionStatus(id)))
                .await;
            if let Ok(QueryResult::TransactionStatus(
                status @ (TransactionStatus::Committed | TransactionStatus::Aborted),
            )) = query_result
            {
                let _ = finish_transaction(
                    shard_clients,
                    id,
                    &[shard],
                    status == TransactionStatus::Committed,
                    deadline,
                )
                .await;
            }
        }
        OrphanedTransaction::Decision(id, other_homes) => {
            if finish_transaction(shard_clients, id, &other_homes, true, deadline).await.is_ok() {
                delete_commit_record(shard_clients, id);
            }
        }
    }
}
