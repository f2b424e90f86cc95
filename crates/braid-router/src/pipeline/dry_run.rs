//! Checks a delivery from several home shards before any of them delivers.

use braid_protocol::{Command, RequestOutcome, ShardRequest, Step};
use futures_util::future::join_all;
use tokio::time::Instant;

use super::split::split_command;
use crate::error::Error;
use crate::shard_client::ShardClients;

/// Dry-runs a delivery from several home shards, to detect errors before anything is delivered.
pub(crate) async fn dry_run_delivery(
    shard_clients: &ShardClients,
    command: &Command,
    deadline: Instant,
) -> Result<(), Error> {
    let parts = split_command(&shard_clients.topology(), command)?;
    let queries = parts.into_iter().map(|(home, part)| {
        shard_clients.get_or_start(home).query_batcher.submit(
            ShardRequest { steps: vec![Step::Run(part)], ..ShardRequest::default() },
            deadline,
        )
    });
    for query_result in join_all(queries).await {
        if let (_, RequestOutcome::Executed(results)) = query_result? {
            results.into_iter().try_for_each(|result| result.map(drop))?;
        }
    }
    Ok(())
}
