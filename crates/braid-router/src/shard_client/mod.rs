//! The router's connections to the shards: sends shard requests, and retries them.
//!
//! Requests that must be logged go through a shard's session, and reads through its query batcher.

mod commands;
mod lock_wait;
mod outcome;
mod preamble;
mod query_batcher;
mod session;

use std::sync::Arc;
use std::time::Duration;

use braid_cluster::{Shards, Topology};
use braid_protocol::{ShardId, ShardRequest};
use dashmap::DashMap;
use futures_util::future::{try_join, try_join_all};
use tokio::time::{Instant, timeout_at};

pub(crate) use self::commands::run_commands;
pub(crate) use self::lock_wait::LockWait;
pub(crate) use self::outcome::{LogPosition, ObservedIndexes, ShardRequestResult, extract_results};
pub(crate) use self::preamble::RequestPreamble;
use self::query_batcher::QueryBatcher;
use self::session::Session;
pub(crate) use self::session::StreamDefaults;
use crate::timeout::RequestTimeout;

pub(crate) struct ShardClient {
    pub session: Session,
    pub query_batcher: QueryBatcher,
}

/// One lazily started client per shard. Dropping it ends their tasks.
pub(crate) struct ShardClients {
    shards: Arc<dyn Shards>,
    request_timeout: RequestTimeout,
    stream_defaults: StreamDefaults,
    by_shard: DashMap<ShardId, Arc<ShardClient>>,
}

impl ShardClients {
    pub fn new(
        shards: Arc<dyn Shards>,
        request_timeout: RequestTimeout,
        stream_defaults: StreamDefaults,
    ) -> Self {
        Self { shards, request_timeout, stream_defaults, by_shard: DashMap::new() }
    }

    pub fn shards(&self) -> &dyn Shards {
        &*self.shards
    }

    pub fn topology(&self) -> Arc<Topology> {
        self.shards.topology()
    }

    pub fn request_timeout(&self) -> RequestTimeout {
        self.request_timeout
    }

    pub fn new_deadline(&self) -> Instant {
        self.request_timeout.new_deadline()
    }

    pub fn get_or_start(&self, shard: ShardId) -> Arc<ShardClient> {
        if let Some(shard_client) = self.by_shard.get(&shard) {
            return shard_client.clone();
        }
        let start_client = || ShardClient {
            session: Session::start(self.shards.clone(), shard, self.stream_defaults),
            query_batcher: QueryBatcher::start(self.shards.clone(), shard),
        };
        self.by_shard.entry(shard).or_insert_with(|| Arc::new(start_client())).clone()
    }

    /// Whether every shard completes both a query and a logged request within `timeout`. Both are
    /// needed, because a session can be stalled while queries succeed.
    pub async fn probe_all_shards(&self, timeout: Duration) -> bool {
        let (now, topology) = (Instant::now(), self.shards.topology());
        let probes = topology.shards().map(|shard| {
            let shard_client = self.get_or_start(shard);
            // A logged request that times out blocks reads, so this one gets the default deadline.
            let logged_request = shard_client.session.submit(
                ShardRequest::default(),
                Vec::new(),
                self.new_deadline(),
            );
            try_join(
                logged_request,
                shard_client.query_batcher.submit(ShardRequest::default(), now + timeout),
            )
        });
        timeout_at(now + timeout, try_join_all(probes)).await.is_ok_and(|results| results.is_ok())
    }
}
