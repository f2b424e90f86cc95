//! Reads batches from any replica that has applied them, preferring the local one.
//!
//! Batches are immutable, so any replica can serve them. Only a replica that has applied a batch's
//! log entry can report the batch as freed.

use std::sync::Arc;

use braid_protocol::{Batch, NodeId, ShardId};
use braid_storage::RaftGroupId;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::timeout;

use crate::messages::entry::parse_batches;
use crate::messages::{PeerRequest, ReplicaCall};
use crate::node::Node;
use crate::replica::batch_reads::read_batches;
use crate::transport::{ChannelKind, Link, decode_header};
use crate::{FetchError, FetchRange};

const MAX_RANGES_PER_REQUEST: usize = 4096;

type FetchResult = Result<Vec<(Batch, u32)>, FetchError>;

pub(crate) async fn fetch_batches(
    node: &Node,
    shard: ShardId,
    ranges: Vec<FetchRange>,
) -> FetchResult {
    let group = RaftGroupId::Shard(shard);
    let local_replica = node.replica(group);
    let read_locally = || async {
        let replica = local_replica.as_ref()?;
        let batches = read_batches(replica, &ranges, usize::MAX).await;
        let starts = ranges.iter().map(|range| range.positions.start);
        is_final_result(&batches).then(|| Ok(batches?.into_iter().zip(starts).collect()))
    };
    tokio::select! {
        biased;
        result = read_locally() => if let Some(result) = result { return result },
        // A batch that is neither cached nor synced can be read only after the sync.
        () = node.peers.wait_for_local_disk_stall() => {}
    }
    // Try the leader first, because it applies entries first.
    let mut replica_nodes: Vec<NodeId> = node.topology().replicas(shard).to_vec();
    let leader = node.peers.leader(group);
    replica_nodes.sort_by_key(|&peer| Some(peer) != leader);
    let mut fetched_batches = Vec::with_capacity(ranges.len());
    while let Some(remaining_ranges) =
        ranges.get(fetched_batches.len()..).filter(|remaining_ranges| !remaining_ranges.is_empty())
    {
        match fetch_from_any_replica(
            node,
            group,
            &replica_nodes,
            &remaining_ranges[..remaining_ranges.len().min(MAX_RANGES_PER_REQUEST)],
        )
        .await
        {
            Ok(batches) => fetched_batches.extend(batches.into_iter().map(|batch| (batch, 0))),
            Err(FetchError::Freed) => return Err(FetchError::Freed),
            Err(error) => return read_locally().await.unwrap_or(Err(error)),
        }
    }
    Ok(fetched_batches)
}

fn is_final_result<T>(result: &Result<T, FetchError>) -> bool {
    !matches!(result, Err(FetchError::Unreachable))
}

/// Hedged read: tries the next of `replicas` when a request fails or takes over two ticks.
async fn fetch_from_any_replica(
    node: &Node,
    group: RaftGroupId,
    replicas: &[NodeId],
    ranges: &[FetchRange],
) -> Result<Vec<Batch>, FetchError> {
    let mut links =
        replicas.iter().filter_map(|&peer| node.peers.get_link(peer, ChannelKind::Data));
    let mut requests = FuturesUnordered::new();
    loop {
        requests.extend(links.next().map(|link| fetch_from_peer(link, group, ranges)));
        match timeout(2 * node.peers.tick_interval, requests.next()).await {
            Ok(Some(result)) if is_final_result(&result) => return result,
            Ok(None) => return Err(FetchError::Unreachable),
            Ok(Some(_)) | Err(_) => {}
        }
    }
}

/// Returns the batches for a non-empty prefix of `ranges`.
async fn fetch_from_peer(
    link: Arc<Link>,
    group: RaftGroupId,
    ranges: &[FetchRange],
) -> Result<Vec<Batch>, FetchError> {
    let pending =
        link.start_call(&PeerRequest::Group(group, ReplicaCall::Fetch(ranges.to_vec())), []);
    let parts = pending.ok_or(FetchError::Unreachable)?.await.ok_or(FetchError::Unreachable)?;
    decode_header::<Result<(), FetchError>>(&parts).ok_or(FetchError::Unreachable)??;
    let batches = parse_batches(parts.into_iter().skip(1));
    batches.filter(|it| (1..=ranges.len()).contains(&it.len())).ok_or(FetchError::Unreachable)
}
