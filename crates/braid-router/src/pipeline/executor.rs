//! Dispatches each shard request to the write path, or directly to its home shard.

use std::sync::Arc;

use braid_memory::MemoryPool;
use braid_protocol::{RequestOutcome, ShardId};
use tokio::time::Instant;

use super::router_metrics::RouterMetrics;
use crate::error::Error;
use crate::request::Request;
use crate::shard_client::{LogPosition, RequestPreamble, ShardClients, run_commands};
use crate::write::Writer;

pub(crate) struct PipelineExecutor {
    pub(super) shard_clients: Arc<ShardClients>,
    writer: Writer,
    /// Chunked reads reserve memory in this pool for their entries.
    pub(super) memory_pool: MemoryPool,
    pub(super) metrics: RouterMetrics,
}

impl PipelineExecutor {
    pub fn new(shard_clients: Arc<ShardClients>, writer: Writer, memory_pool: MemoryPool) -> Self {
        Self { shard_clients, writer, memory_pool, metrics: RouterMetrics::default() }
    }

    pub fn shard_clients(&self) -> &Arc<ShardClients> {
        &self.shard_clients
    }

    /// Runs `requests` at `home` as one atomic unit. The outcome is never
    /// [`RequestOutcome::Locked`].
    pub async fn run_shard_request(
        &self,
        home: ShardId,
        preamble: RequestPreamble,
        requests: Vec<Request>,
        deadline: Instant,
    ) -> Result<(LogPosition, RequestOutcome), Error> {
        if requests.iter().any(|request| matches!(request, Request::Append(_))) {
            let (index, outcome) = self.writer.submit(home, preamble, requests, deadline).await?;
            return Ok((LogPosition::Within(index), outcome));
        }
        let commands = requests.into_iter().filter_map(Request::into_command);
        run_commands(&self.shard_clients, home, preamble, commands, deadline).await
    }
}
