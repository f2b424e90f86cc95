//! Queries a node for the leader, term and applied index of each shard.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use braid_harness::{Client, Value};
use tokio::time::timeout;

const REPLY_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct ShardStatus {
    pub id: u16,
    pub leader: Option<u16>,
    pub term: u64,
    pub applied_index: u64,
    /// Each replica's node ID, and its lag if known.
    pub replicas: Vec<(u16, Option<u64>)>,
}

/// Fetches the shard statuses from the node at `address`. Returns `None` if it does not reply.
pub async fn fetch_shards(address: SocketAddr) -> Option<Vec<ShardStatus>> {
    query_shards(&mut Client::connect(address).await.ok()?).await
}

pub async fn query_shards(client: &mut Client) -> Option<Vec<ShardStatus>> {
    let reply = timeout(REPLY_TIMEOUT, client.run_command("BRAID.CLUSTER")).await.ok()?.ok()?;
    reply
        .get_field("shards")
        .and_then(|shards| shards.as_array()?.iter().map(parse_shard_status).collect())
        .ok()
}

fn parse_shard_status(record: &Value) -> Result<ShardStatus> {
    let replicas = record.get_field("replicas")?.as_array()?.iter();
    let replicas = replicas.map(|it| Ok((it.get_number("node")?, it.get_number("lag").ok())));
    Ok(ShardStatus {
        id: record.get_number("id")?,
        leader: record.get_number("leader").ok(),
        term: record.get_number("term")?,
        applied_index: record.get_number("applied")?,
        replicas: replicas.collect::<Result<_>>()?,
    })
}
