//! Checks whether the node can serve every key. The check is unauthenticated, so it writes nothing,
//! and concurrent or frequent callers share one result.

use std::time::Duration;

use braid_protocol::ShardRequest;
use futures_util::future::try_join_all;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::Router;
use crate::shard_client::ShardClients;

const CHECK_TIMEOUT: Duration = Duration::from_secs(1);
const RESULT_TTL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadinessError {
    #[error("a shard has no reachable leader")]
    ShardUnavailable,
    #[error("the catalog is unreachable, so its users are not accepted")]
    CatalogUnreachable,
}

/// The end time of the last check, and whether every shard responded to it.
#[derive(Default)]
pub(crate) struct ReadinessCache(Mutex<Option<(Instant, bool)>>);

impl Router {
    pub async fn check_readiness(&self) -> Result<(), ReadinessError> {
        let mut last_check = self.shared.readiness.0.lock().await;
        if last_check.is_none_or(|(ended_at, _)| ended_at.elapsed() >= RESULT_TTL) {
            let is_ready = probe_shards(self.shard_clients()).await;
            *last_check = Some((Instant::now(), is_ready));
        }
        if !last_check.is_some_and(|(_, is_ready)| is_ready) {
            return Err(ReadinessError::ShardUnavailable);
        }
        self.shared.accounts.is_current().then_some(()).ok_or(ReadinessError::CatalogUnreachable)
    }
}

/// Uses the read path, which also waits until this node's timed-out writes are resolved.
async fn probe_shards(shard_clients: &ShardClients) -> bool {
    let (deadline, topology) = (Instant::now() + CHECK_TIMEOUT, shard_clients.topology());
    let probes = topology.shards().map(|shard| {
        let shard_client = shard_clients.get_or_start(shard);
        async move {
            shard_client.session.wait_for_overdue_requests(deadline).await?;
            shard_client.query_batcher.submit(ShardRequest::default(), deadline).await
        }
    });
    try_join_all(probes).await.is_ok()
}
