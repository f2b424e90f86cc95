//! The write path of appended entries: batches them, stages the batches at their partitions, and
//! commits the order records at the home shard.

mod append_batcher;
mod batch_planner;
mod congestion;
mod partition_balancer;
mod staging;

use std::sync::{Arc, Weak};

use braid_protocol::ShardId;
use dashmap::DashMap;
use tokio::time::Instant;

use self::append_batcher::AppendBatcher;
use self::batch_planner::RouteCache;
pub(crate) use self::batch_planner::RoutedBatch;
pub(crate) use self::staging::stage_batches;
use crate::request::Request;
use crate::shard_client::{RequestPreamble, ShardClients, ShardRequestResult};

/// One lazily started append batcher per home shard. Dropping it ends their tasks.
pub(crate) struct Writer {
    shard_clients: Weak<ShardClients>,
    routes: Arc<RouteCache>,
    batchers: DashMap<ShardId, AppendBatcher>,
}

impl Writer {
    pub fn new(shard_clients: &Arc<ShardClients>, default_partitions: Option<u16>) -> Self {
        Self {
            shard_clients: Arc::downgrade(shard_clients),
            routes: Arc::new(RouteCache::new(default_partitions)),
            batchers: DashMap::new(),
        }
    }

    /// Enqueues `requests` immediately, as one shard request for `home`.
    pub fn submit(
        &self,
        home: ShardId,
        preamble: RequestPreamble,
        requests: Vec<Request>,
        deadline: Instant,
    ) -> impl Future<Output = ShardRequestResult> + use<> {
        let start_batcher =
            || AppendBatcher::start(self.shard_clients.clone(), self.routes.clone(), home);
        let batcher = self
            .batchers
            .get(&home)
            .unwrap_or_else(|| self.batchers.entry(home).or_insert_with(start_batcher).downgrade());
        batcher.submit(preamble, requests, deadline)
    }
}
