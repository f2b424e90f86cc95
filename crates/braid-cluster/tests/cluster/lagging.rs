//! Tests log purges and snapshot transfers under steady writes, with a stalled or slow follower.

use std::sync::Arc;
use std::time::Duration;

use braid_cluster::Shards;
use braid_protocol::NodeId;
use braid_storage::{Disk, Options};
use tokio::time::{Instant, interval, sleep};

use crate::harness::{TestCluster, format_node_address, wait_until};
use crate::simulated::start_simulated_cluster;
use crate::stream::TestStream;

const MIB: u64 = 1 << 20;
const ENTRY_BYTES: u64 = 64 << 10;
const SHARD_BYTES: u64 = 12 * MIB;
/// Three times the write rate.
const LINK_BYTES_PER_SECOND: u64 = 3 * MIB;
/// Gives a write rate of 1 MiB/s.
const WRITE_INTERVAL: Duration = Duration::from_micros(62_500);

fn set_small_log_limits(storage: &mut Options) {
    (storage.retained_log_bytes, storage.checkpoint_log_bytes) = (MIB / 2, MIB / 2);
    storage.max_segment_bytes = MIB;
}

/// Returns a three-node cluster, and a stream in the shard that node 1 leads.
async fn create_cluster() -> (TestCluster, TestStream) {
    let nodes = start_simulated_cluster(3, 0, set_small_log_limits).await;
    let stream = TestStream::open(&*nodes.get_node(1), nodes.wait_for_led_shard(1).await).await;
    (nodes, stream)
}

/// Logs 48 MiB of duplicate proposals at 2 MiB/s, and asserts that the leader reclaims most of it.
async fn assert_log_is_purged(nodes: &TestCluster, stream: &mut TestStream) {
    let (leader, disk) = (nodes.get_node(1), nodes.get_simulated_disk(1));
    // Only the first copy of a proposal keeps its batch.
    let duplicate = Arc::new(stream.build_next_proposal(ENTRY_BYTES as usize));
    stream.append_entry(&*leader, ENTRY_BYTES as usize).await;
    let mut ticker = interval(WRITE_INTERVAL / 2);
    for _ in 0..48 * MIB / ENTRY_BYTES {
        ticker.tick().await;
        leader.propose(stream.shard, duplicate.clone()).await.unwrap();
    }
    let used_bytes: u64 =
        disk.list_files().unwrap().iter().map(|file| disk.get_file_size(file).unwrap()).sum();
    assert!(used_bytes < 20 * MIB, "the leader's disk holds {used_bytes} bytes");
}

#[tokio::test(start_paused = true)]
async fn follower_with_hung_disk_does_not_block_log_purge() {
    let (nodes, mut stream) = create_cluster().await;
    nodes.get_simulated_disk(3).set_latency(Duration::MAX);
    assert_log_is_purged(&nodes, &mut stream).await;
    let buffered_bytes = nodes.network.received_bytes(&format_node_address(3));
    assert!(buffered_bytes < 10 * MIB, "the follower was sent {buffered_bytes} bytes");

    nodes.get_simulated_disk(3).set_latency(Duration::ZERO);
    stream.append_entry(&*nodes.get_node(1), 100).await;
    stream.assert_replicated(&*nodes.get_node(3)).await;
}

#[tokio::test(start_paused = true)]
async fn follower_slower_than_write_rate_does_not_block_log_purge() {
    let (nodes, mut stream) = create_cluster().await;
    nodes.network.limit_bandwidth(&format_node_address(3), MIB / 2);
    assert_log_is_purged(&nodes, &mut stream).await;
}

/// Wipes node 3 and repairs it over a slow link under steady writes. Runs `interrupt` when half of
/// the snapshot has arrived, and asserts that less than 3 MiB is retransmitted.
async fn assert_repair_finishes(interrupt: impl AsyncFnOnce(&TestCluster)) {
    let (nodes, mut stream) = create_cluster().await;
    let client = nodes.get_node(2);
    nodes.stop_node(3).await;
    nodes.simulation.as_ref().unwrap().wipe_disk(3);
    for _ in 0..SHARD_BYTES / ENTRY_BYTES {
        stream.append_entry(&*client, ENTRY_BYTES as usize).await;
    }
    sleep(Duration::from_secs(1)).await;
    nodes.network.limit_bandwidth(&format_node_address(3), LINK_BYTES_PER_SECOND);
    nodes.start_node(3).await;

    let shard = stream.shard;
    let has_caught_up = async || {
        let status =
            client.get_status().await.shards.into_iter().find(|it| it.id == shard).unwrap();
        status.replicas.contains(&(NodeId(3), Some(0)))
    };
    let mut total_bytes = SHARD_BYTES;
    let write = async {
        let (mut ticker, started_at) = (interval(WRITE_INTERVAL), Instant::now());
        while !has_caught_up().await {
            assert!(started_at.elapsed() < Duration::from_secs(20), "the repair took over 20 s");
            stream.append_entry(&*client, ENTRY_BYTES as usize).await;
            total_bytes += ENTRY_BYTES;
            ticker.tick().await;
        }
    };
    let interrupt_halfway = async {
        let is_halfway = async || {
            (nodes.network.received_bytes(&format_node_address(3)) > SHARD_BYTES / 2).then_some(())
        };
        wait_until("half of the snapshot", is_halfway).await;
        interrupt(&nodes).await;
    };
    tokio::join!(write, interrupt_halfway);
    let received_bytes = nodes.network.received_bytes(&format_node_address(3));
    assert!(
        received_bytes < total_bytes + 3 * MIB,
        "received {received_bytes} bytes for {total_bytes} bytes of data"
    );
    stream.assert_replicated(&*nodes.get_node(3)).await;
}

#[tokio::test(start_paused = true)]
async fn repair_finishes_under_steady_writes() {
    assert_repair_finishes(async |_| {}).await;
}

#[tokio::test(start_paused = true)]
async fn snapshot_resumes_after_network_outage() {
    assert_repair_finishes(async |nodes| {
        nodes.network.partitioned.lock().insert(format_node_address(3));
        sleep(Duration::from_secs(2)).await;
        nodes.network.partitioned.lock().clear();
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn snapshot_resumes_after_leadership_transfer() {
    assert_repair_finishes(async |nodes| nodes.get_node(1).transfer_leadership().await).await;
}
