//! Batches the reads for one shard. Concurrent reads share one call, and so one read barrier.

use std::sync::Arc;

use braid_cluster::Shards;
use braid_protocol::{Query, QueryResult, ShardId, ShardRequest};
use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::outcome::ShardRequestResult;
use crate::error::Error;
use crate::timeout::{RETRY_DELAY, SHARD_CALL_TIMEOUT};

/// A call stops adding shard requests once it has this many steps.
const MAX_QUERY_STEPS: usize = 1024;

pub(crate) struct QueryBatcher {
    shard: ShardId,
    sender: mpsc::UnboundedSender<PendingQuery>,
}

struct PendingQuery {
    shard_request: ShardRequest,
    reply_sender: oneshot::Sender<ShardRequestResult>,
}

impl QueryBatcher {
    pub fn start(shards: Arc<dyn Shards>, shard: ShardId) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        tokio::spawn(process_queries(shards, shard, receiver));
        Self { shard, sender }
    }

    pub fn submit(
        &self,
        shard_request: ShardRequest,
        deadline: Instant,
    ) -> impl Future<Output = ShardRequestResult> + use<> {
        let (reply_sender, result) = oneshot::channel();
        let _ = self.sender.send(PendingQuery { shard_request, reply_sender });
        let shard = self.shard;
        timeout_at(deadline, result).map(move |result| match result {
            Ok(Ok(result)) => result,
            _ => Err(Error::Unavailable(shard)),
        })
    }
}

/// Retries each query until it succeeds or its caller stops waiting.
async fn process_queries(
    shards: Arc<dyn Shards>,
    shard: ShardId,
    mut receiver: mpsc::UnboundedReceiver<PendingQuery>,
) {
    let mut pending_queries: Vec<PendingQuery> = Vec::new();
    while !pending_queries.is_empty()
        || receiver.recv_many(&mut pending_queries, MAX_QUERY_STEPS).await > 0
    {
        pending_queries.extend(std::iter::from_fn(|| receiver.try_recv().ok()));
        let mut step_count: usize = 0;
        let shard_requests = pending_queries.iter_mut().map_while(|pending_query| {
            let has_capacity = step_count < MAX_QUERY_STEPS;
            step_count += pending_query.shard_request.steps.len();
            has_capacity.then(|| std::mem::take(&mut pending_query.shard_request))
        });
        let query = Arc::new(Query::Requests(shard_requests.collect()));
        if let Ok(Ok(QueryResult::Requests(index, outcomes))) =
            timeout(SHARD_CALL_TIMEOUT, shards.query(shard, query.clone())).await
        {
            for (pending_query, outcome) in pending_queries.drain(..outcomes.len()).zip(outcomes) {
                let _ = pending_query.reply_sender.send(Ok((index, outcome)));
            }
            continue;
        }
        if let Query::Requests(shard_requests) = Arc::unwrap_or_clone(query) {
            pending_queries.iter_mut().zip(shard_requests).for_each(
                |(pending_query, shard_request)| pending_query.shard_request = shard_request,
            );
        }
        sleep(RETRY_DELAY).await;
        pending_queries.retain(|pending_query| !pending_query.reply_sender.is_closed());
    }
}
