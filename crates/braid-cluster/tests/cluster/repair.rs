//! Tests the repair of replicas that are lagging, or whose disk was wiped or damaged.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use braid_cluster::{Shards, StartError};
use braid_protocol::ShardId;
use braid_storage::Options;
use futures_util::future::{Either, select};

use crate::harness::{TestCluster, run_with_timeout, wait_until};
use crate::stream::TestStream;

pub fn disable_log_retention(storage: &mut Options) {
    (storage.retained_log_bytes, storage.checkpoint_interval) = (0, Duration::from_millis(50));
}

/// Forces the next startup to replay the whole log.
fn disable_checkpoints(storage: &mut Options) {
    storage.checkpoint_interval = Duration::from_secs(3600);
}

async fn append_to_each_stream(
    streams: &mut [TestStream],
    client: &dyn Shards,
    value_bytes: usize,
) {
    for stream in streams {
        stream.append_entry(client, value_bytes).await;
    }
}

async fn assert_all_replicated(streams: &[TestStream], client: &dyn Shards) {
    for stream in streams {
        stream.assert_replicated(client).await;
    }
}

pub fn list_files_recursively(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| if path.is_dir() { list_files_recursively(&path) } else { vec![path] })
        .collect()
}

/// Flips a bit in the first entry of a [`TestStream`], and returns the name of the modified file.
fn corrupt_first_entry(directory: &Path) -> String {
    let file_name = list_files_recursively(directory).into_iter().find_map(|path| {
        let contents = fs::read(&path).ok()?;
        let offset = contents.windows(16).position(|it| it == b"0 0 0 0 0 0 0 0 ")?;
        let file = fs::File::options().write(true).open(&path).unwrap();
        file.write_all_at(&[contents[offset] ^ 1], offset as u64).unwrap();
        Some(path.file_name()?.to_str()?.to_owned())
    });
    file_name.expect("a file must contain the first entry")
}

#[tokio::test]
async fn replica_behind_purged_log_receives_snapshot() {
    let mut nodes = TestCluster::new(3);
    nodes.configure_storage = disable_log_retention;
    nodes.start_all().await;
    let client = nodes.get_node(1);
    let mut streams = TestStream::open_per_shard(&*client).await;
    let restart_loop = async {
        while !nodes.has_logged("sent a snapshot") {
            nodes.stop_node(3).await;
            for _ in 0..20 {
                append_to_each_stream(&mut streams, &*client, 64 << 10).await;
            }
            assert_all_replicated(&streams, &*nodes.start_node(3).await).await;
        }
    };
    run_with_timeout("a snapshot", restart_loop).await;

    append_to_each_stream(&mut streams, &*client, 100).await;
    assert_all_replicated(&streams, &*nodes.get_node(3)).await;
    nodes.stop_all().await;
    tokio::join!(nodes.start_node(2), nodes.start_node(3));
    assert_all_replicated(&streams, &*nodes.get_node(3)).await;
}

#[tokio::test]
async fn wiping_each_disk_sequentially_loses_no_data() {
    let mut nodes = TestCluster::new(3);
    nodes.configure_storage = disable_log_retention;
    nodes.start_all().await;
    let cluster_id = nodes.get_node(1).get_status().await.cluster_id;
    let mut streams = TestStream::open_per_shard(&*nodes.get_node(1)).await;
    for node in 1..=3 {
        append_to_each_stream(&mut streams, &*nodes.get_node(node), 1000).await;
        nodes.stop_node(node).await;
        fs::remove_dir_all(nodes.data_dir(node)).unwrap();
        let restarted_node = nodes.start_node(node).await;
        assert_eq!(restarted_node.get_status().await.cluster_id, cluster_id);
        nodes.wait_until_replicated().await;
        assert_all_replicated(&streams, &*restarted_node).await;
    }
    nodes.stop_node(1).await;
    append_to_each_stream(&mut streams, &*nodes.get_node(2), 1000).await;
    assert_all_replicated(&streams, &*nodes.get_node(3)).await;
}

#[tokio::test]
async fn damaged_data_is_retained_until_peers_can_repair_it() {
    let mut nodes = TestCluster::new(3);
    nodes.configure_storage = disable_checkpoints;
    nodes.start_all().await;
    let mut streams = TestStream::open_per_shard(&*nodes.get_node(1)).await;
    for _ in 0..3 {
        append_to_each_stream(&mut streams, &*nodes.get_node(1), 1000).await;
        assert_all_replicated(&streams, &*nodes.get_node(2)).await;
    }
    tokio::join!(nodes.stop_node(2), nodes.stop_node(3));
    corrupt_first_entry(&nodes.data_dir(2));

    let is_waiting = async || nodes.has_logged("waiting for the other replicas").then_some(());
    let (start, log_message) =
        (pin!(nodes.start_node(2)), pin!(wait_until("the wait log message", is_waiting)));
    let Either::Right((_, start)) = select(start, log_message).await else {
        panic!("the node discarded its data without a majority to repair it from");
    };
    assert!(!nodes.has_logged("moved the damaged data"));
    let (repaired, _) = tokio::join!(start, nodes.start_node(3));
    nodes.wait_until_replicated().await;
    assert!(nodes.has_logged("moved the damaged data"));
    assert_all_replicated(&streams, &*repaired).await;
}

#[tokio::test]
async fn damaged_single_node_fails_startup_with_file_and_offset() {
    let mut nodes = TestCluster::new(1);
    nodes.configure_storage = disable_checkpoints;
    let node = nodes.start_node(1).await;
    let mut stream = TestStream::open(&*node, ShardId(0)).await;
    for _ in 0..3 {
        stream.append_entry(&*node, 1000).await;
    }
    nodes.stop_node(1).await;
    let file = corrupt_first_entry(&nodes.data_dir(1));
    for _ in 0..2 {
        let error =
            nodes.start_with_config(nodes.build_config(1)).await.err().expect("startup must fail");
        std::assert_matches!(error, StartError::Damaged(_), "{error}");
        assert!(error.to_string().contains(&format!("{file} is damaged at offset")), "{error}");
    }
}

#[tokio::test]
async fn two_damaged_nodes_are_repaired_sequentially() {
    let mut nodes = TestCluster::new(3);
    // With storage threads off, the scrubber logs to this test's thread-local subscriber.
    nodes.configure_storage = |storage| {
        (storage.use_threads, storage.min_scrub_delay) = (false, Duration::from_millis(100));
    };
    nodes.start_all().await;
    let mut stream = TestStream::open(&*nodes.get_node(1), ShardId(0)).await;
    stream.append_entry(&*nodes.get_node(1), 1000).await;
    nodes.wait_until_replicated().await;
    nodes.stop_node(1).await;
    for node in [2, 3] {
        let file = nodes.data_dir(node).join(corrupt_first_entry(&nodes.data_dir(node)));
        let report = format!("{} is damaged at offset", file.display());
        wait_until("the scrubber's report", async || nodes.has_logged(&report).then_some(())).await;
    }
    // Starting node 1 makes both damaged nodes repairable at the same time.
    nodes.start_node(1).await;

    let (second, third) = (nodes.get_node(2), nodes.get_node(3));
    let first_stop = async {
        tokio::select! {
            _ = second.wait_for_fatal_error() => [2, 3],
            _ = third.wait_for_fatal_error() => [3, 2],
        }
    };
    for node in run_with_timeout("the first stop", first_stop).await {
        assert!(
            run_with_timeout("a stop for the repair", nodes.get_node(node).wait_for_fatal_error())
                .await
                .is_repairable()
        );
        nodes.stop_node(node).await;
        nodes.start_node(node).await;
    }
    nodes.wait_until_replicated().await;
    stream.append_entry(&*nodes.get_node(3), 1000).await;
    for node in nodes.list_running_nodes() {
        stream.assert_replicated(&*node).await;
    }
}

#[tokio::test]
async fn damaged_batch_is_read_from_peer_while_repair_would_break_quorum() {
    let mut nodes = TestCluster::new(3);
    nodes.configure_storage =
        |storage| (storage.use_threads, storage.batch_cache_bytes) = (false, 0);
    nodes.start_all().await;
    let mut stream = TestStream::open(&*nodes.get_node(1), ShardId(0)).await;
    stream.append_entry(&*nodes.get_node(1), 1000).await;
    nodes.wait_until_replicated().await;
    stream.assert_replicated(&*nodes.get_node(3)).await;
    nodes.stop_node(1).await;
    stream.append_entry(&*nodes.get_node(3), 1000).await;
    let file = nodes.data_dir(3).join(corrupt_first_entry(&nodes.data_dir(3)));

    stream.assert_replicated(&*nodes.get_node(3)).await;
    assert!(nodes.has_logged(&format!("{} is damaged at offset", file.display())));
    stream.append_entry(&*nodes.get_node(3), 1000).await;
    stream.assert_readable(&*nodes.get_node(3)).await;

    nodes.start_node(1).await;
    assert!(
        run_with_timeout("a stop for the repair", nodes.get_node(3).wait_for_fatal_error())
            .await
            .is_repairable()
    );
}
