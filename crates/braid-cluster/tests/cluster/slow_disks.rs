//! Tests leadership when disks are slow or hung.

use std::sync::Arc;
use std::time::Duration;

use braid_cluster::Shards;
use braid_protocol::NodeId;
use braid_storage::sim::SimDisk;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use crate::harness::{TestCluster, run_with_timeout, wait_until};
use crate::simulated::start_default_simulated_cluster;
use crate::stream::TestStream;

const SLOW_LATENCY: Duration = Duration::from_millis(700);

/// Returns a three-node cluster led by its preferred leaders, and a stream in each shard.
async fn create_cluster() -> (TestCluster, Vec<TestStream>) {
    let nodes = start_default_simulated_cluster(3, 0).await;
    join_all((1..=3).map(|node| nodes.wait_for_led_shard(node))).await;
    let streams = TestStream::open_per_shard(&*nodes.get_node(1)).await;
    (nodes, streams)
}

/// Writes to every stream for `duration`, and returns the latency of the slowest write.
async fn write_for_duration(
    duration: Duration,
    streams: &mut [TestStream],
    client: &dyn Shards,
) -> Duration {
    let (deadline, mut max_latency) = (Instant::now() + duration, Duration::ZERO);
    while Instant::now() < deadline {
        let started_at = Instant::now();
        join_all(streams.iter_mut().map(|stream| stream.append_entry(client, 100))).await;
        max_latency = max_latency.max(started_at.elapsed());
        sleep(Duration::from_millis(50)).await;
    }
    max_latency
}

async fn get_terms(nodes: &TestCluster) -> Vec<u64> {
    nodes.get_node(2).get_status().await.shards.iter().map(|shard| shard.term).collect()
}

fn is_led_by_others(nodes: &TestCluster, node: u32) -> bool {
    let client = nodes.get_node(2);
    client
        .topology()
        .shards()
        .all(|shard| client.leader(shard).is_some_and(|it| it != NodeId(node)))
}

#[tokio::test(start_paused = true)]
async fn leader_with_hung_disk_transfers_leadership_until_it_recovers() {
    let (nodes, mut streams) = create_cluster().await;
    let client = nodes.get_node(1);
    assert!(
        nodes.has_logged("node 1 leads the catalog")
            && !nodes.has_logged("node 2 leads the catalog")
    );
    nodes.get_simulated_disk(1).set_latency(Duration::MAX);
    let max_latency = write_for_duration(Duration::from_millis(750), &mut streams, &*client).await;
    assert!(is_led_by_others(&nodes, 1));
    assert!(max_latency < Duration::from_millis(100), "{max_latency:?}");

    let expected_terms = get_terms(&nodes).await;
    write_for_duration(Duration::from_secs(15), &mut streams, &*client).await;
    assert_eq!(get_terms(&nodes).await, expected_terms);
    assert!((2..=3).any(|node| nodes.has_logged(&format!("node {node} leads the catalog"))));

    nodes.get_simulated_disk(1).set_latency(Duration::ZERO);
    nodes.wait_for_led_shard(1).await;
    join_all(streams.iter().map(|stream| stream.assert_replicated(&*client))).await;
}

#[tokio::test(start_paused = true)]
async fn idle_node_with_slow_disk_does_not_regain_leadership() {
    let (nodes, mut streams) = create_cluster().await;
    nodes.get_simulated_disk(1).set_latency(SLOW_LATENCY);
    write_for_duration(Duration::from_secs(2), &mut streams, &*nodes.get_node(2)).await;
    assert!(is_led_by_others(&nodes, 1));
    let expected_terms = get_terms(&nodes).await;
    sleep(Duration::from_secs(30)).await;
    assert_eq!(get_terms(&nodes).await, expected_terms);
}

#[tokio::test(start_paused = true)]
async fn equally_slow_disks_keep_leaders_and_complete_elections() {
    let (nodes, mut streams) = create_cluster().await;
    let (client, expected_terms) = (nodes.get_node(2), get_terms(&nodes).await);
    (1..=3).for_each(|node| nodes.get_simulated_disk(node).set_latency(SLOW_LATENCY));
    write_for_duration(Duration::from_secs(30), &mut streams, &*client).await;
    assert_eq!(get_terms(&nodes).await, expected_terms);

    nodes.stop_node(1).await;
    let max_latency = write_for_duration(Duration::from_secs(15), &mut streams, &*client).await;
    assert!(max_latency < 12 * SLOW_LATENCY, "{max_latency:?}");
}

#[tokio::test(start_paused = true)]
async fn slow_leader_keeps_leadership_while_required_for_quorum() {
    let (nodes, mut streams) = create_cluster().await;
    let (client, shard) = (nodes.get_node(2), nodes.wait_for_led_shard(1).await);
    nodes.stop_node(3).await;
    write_for_duration(Duration::from_secs(1), &mut streams, &*client).await;
    nodes.get_simulated_disk(1).set_latency(SLOW_LATENCY);
    write_for_duration(Duration::from_secs(10), &mut streams, &*client).await;
    assert_eq!(client.leader(shard), Some(NodeId(1)));
}

/// All nodes share one runtime thread, so a storage call that blocked it would hang the test.
#[tokio::test]
async fn node_with_blocked_storage_threads_serves_clients() {
    let (mut nodes, disk) = (TestCluster::new(3), Arc::new(SimDisk::new(0)));
    nodes.configure_storage =
        |storage| (storage.entry_cache_bytes, storage.batch_cache_bytes) = (0, 0);
    nodes.disk_overrides.insert(1, disk.clone());
    nodes.start_all().await;
    let (client, shard) = (nodes.get_node(1), nodes.wait_for_led_shard(1).await);
    let mut streams = TestStream::open_per_shard(&*client).await;

    let blocked_syncs = disk.block_syncs();
    wait_until("leadership to be transferred", async || {
        write_for_duration(Duration::from_millis(50), &mut streams, &*client).await;
        is_led_by_others(&nodes, 1).then_some(())
    })
    .await;
    write_for_duration(Duration::from_millis(200), &mut streams, &*client).await;
    run_with_timeout(
        "reads",
        join_all(streams.iter().map(|stream| stream.assert_readable(&*client))),
    )
    .await;

    drop(blocked_syncs);
    streams.iter().find(|it| it.shard == shard).unwrap().assert_replicated(&*client).await;
}
