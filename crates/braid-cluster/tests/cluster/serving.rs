//! Tests router calls on leaders, on followers and on nodes without a replica.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{SystemTime, UNIX_EPOCH};

use braid_cluster::{Config, FetchError, FetchRange, Shards};
use braid_protocol::{Action, BatchName, LogIndex, NodeId, ProposalOutcome, ShardId};
use braid_state_machine::ChangeNotifications;
use futures_util::future::join_all;

use crate::harness::{TestCluster, wait_until};
use crate::stream::TestStream;

#[tokio::test]
async fn writes_are_immediately_readable_from_every_node() {
    let nodes = TestCluster::start_new(4).await;
    for mut stream in TestStream::open_per_shard(&*nodes.get_node(1)).await {
        for writer in nodes.list_running_nodes() {
            stream.append_entry(&*writer, 100).await;
            join_all(
                nodes.list_running_nodes().iter().map(|reader| stream.assert_readable(&**reader)),
            )
            .await;
        }
    }
}

#[tokio::test]
async fn entries_above_grpc_message_limit_are_replicated_and_fetched() {
    let nodes = TestCluster::start_new(4).await;
    let mut stream = TestStream::open(&*nodes.get_node(1), ShardId(0)).await;
    for (writer, value_bytes) in
        nodes.list_running_nodes().iter().zip([5 << 20, 1, 256 << 10, 5 << 20])
    {
        stream.append_entry(&**writer, value_bytes).await;
    }
    for reader in nodes.list_running_nodes() {
        stream.assert_readable(&*reader).await;
    }
}

#[tokio::test]
async fn proposals_are_logged_in_call_order() {
    let nodes = TestCluster::start_new(3).await;
    let shard = nodes.wait_for_led_shard(1).await;
    for client in nodes.list_running_nodes() {
        let open_session = || client.propose(shard, Arc::new(Action::OpenSession.into()));
        let indexes = wait_until("300 consecutive commits", async || {
            let calls: Vec<_> = (0..300).map(|_| open_session()).collect();
            let get_index = |result| match result {
                Ok(ProposalOutcome::Opened(session)) => Some(session.0),
                _ => None,
            };
            join_all(calls.into_iter().rev())
                .await
                .into_iter()
                .map(get_index)
                .collect::<Option<Vec<_>>>()
        });
        assert!(indexes.await.iter().rev().is_sorted());
    }
}

#[tokio::test]
async fn long_poll_on_any_node_reports_changed_key() {
    let nodes = TestCluster::start_new(3).await;
    let shard = nodes.wait_for_led_shard(1).await;
    let mut stream = TestStream::open(&*nodes.get_node(1), shard).await;
    for client in nodes.list_running_nodes() {
        let get_applied_index = async || {
            let status = nodes.get_node(1).get_status().await.shards.remove(shard.0.into());
            status.leader.map(|_| status.applied)
        };
        let (after, key) = (wait_until("a leader", get_applied_index).await, stream.key.digest());
        let long_poll = wait_until("a change notification", async || {
            client
                .wait_for_changes(shard, after)
                .await
                .ok()
                .filter(|it| it.notifications != ChangeNotifications::default())
        });
        let writer = nodes.get_node(2);
        let (changes, _) = tokio::join!(long_poll, stream.append_entry(&*writer, 10));
        assert_eq!(changes.notifications, ChangeNotifications::Keys(vec![key]));
        assert!(changes.index > after);
    }
}

#[tokio::test]
async fn batch_is_reported_freed_only_after_its_entry_is_applied() {
    let nodes = TestCluster::start_new(4).await;
    let shard = TestStream::open(&*nodes.get_node(1), ShardId(0)).await.shard;
    for client in nodes.list_running_nodes() {
        let fetch_at_index = |index| {
            let batch = BatchName { shard, index: LogIndex(index), ordinal: 0 };
            client.fetch_batches(shard, vec![FetchRange { batch, positions: 0..1 }])
        };
        let is_freed = async || (fetch_at_index(1).await == Err(FetchError::Freed)).then_some(());
        wait_until("a replica to report the batch as freed", is_freed).await;
        assert_eq!(fetch_at_index(1 << 40).await, Err(FetchError::Unreachable));
    }
}

#[tokio::test]
async fn edge_discovers_cluster_from_one_peer_and_stores_no_data() {
    let nodes = TestCluster::start_new(3).await;
    let mut config = Config { is_edge: true, ..nodes.build_config(9) };
    config.peers.retain(|&node, _| node == NodeId(2));
    let edge = nodes.start_with_config(config).await.unwrap();
    let mut streams = TestStream::open_per_shard(&*edge).await;
    nodes.stop_node(2).await;
    for stream in &mut streams {
        stream.append_entry(&*edge, 100).await;
        stream.assert_readable(&*edge).await;
        assert_eq!(edge.query_local_replica(stream.shard, &stream.build_full_range_query()), None);
    }
    assert_eq!(
        (edge.local_node_id(), edge.get_status().await.nodes.len()),
        (Config::EDGE_NODE_ID, 3)
    );
    assert!(!nodes.data_dir(9).exists());
}

#[tokio::test]
async fn leader_with_clock_skew_assigns_no_ids_and_transfers_leadership() {
    const HOUR_MS: u64 = 3_600_000;
    let nodes = TestCluster::start_new(3).await;
    let shard = nodes.wait_for_led_shard(1).await;
    nodes.wait_until_replicated().await;
    let mut stream = TestStream::open(&*nodes.get_node(1), shard).await;
    nodes.get_clock_skew_ms(1).store(HOUR_MS as i64, Ordering::Relaxed);
    let id = stream.append_entry(&*nodes.get_node(1), 10).await;
    let now_ms = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as u64;
    assert!(id.ms.abs_diff(now_ms) < HOUR_MS / 2, "{id:?} was generated from the skewed clock");
    assert_ne!(nodes.get_node(1).leader(shard), Some(NodeId(1)));

    nodes.get_clock_skew_ms(1).store(0, Ordering::Relaxed);
    nodes.wait_for_led_shard(1).await;
}

#[tokio::test]
async fn full_disk_rejects_writes_serves_reads_and_recovers_with_free_space() {
    let mut nodes = TestCluster::new(3);
    nodes.configure_storage = |storage| storage.quota_bytes = Some(24 << 20);
    nodes.start_all().await;
    let client = nodes.get_node(1);
    let mut stream = TestStream::open(&*client, ShardId(0)).await;
    let mut added_count = 0;
    while stream.try_append_entry(&*client, 256 << 10).await.is_some() {
        added_count += 1;
        assert!(added_count < 24 * 4, "{added_count} entries of 256 KiB exceed the 24 MiB quota");
    }
    assert!(added_count > 0);
    stream.assert_readable(&*nodes.get_node(2)).await;

    nodes.stop_all().await;
    nodes.configure_storage = |_| {};
    nodes.start_all().await;
    stream.append_entry(&*nodes.get_node(1), 10).await;
    stream.assert_replicated(&*nodes.get_node(3)).await;
}
