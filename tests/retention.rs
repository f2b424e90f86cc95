//! Tests of stream retention limits, and of reading a whole stream in one reply.

use std::fs;

use braid_harness::{Client, wait_until};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::fixture::{self, assert_contains_all, get_startup_error};
use crate::replies::{self, Entry};

const VALUE_BYTES: usize = 256 << 10;

async fn fill_stream(client: &mut Client, mib: usize) -> Vec<Entry> {
    let mut entries = Vec::new();
    for batch_index in 0..mib {
        let build_entry = |index| vec![format!("{batch_index}.{index}"), "x".repeat(VALUE_BYTES)];
        entries.extend(
            replies::append_entries(client, "s", (0..4).map(build_entry).collect()).await.unwrap(),
        );
    }
    entries
}

#[tokio::test]
async fn reading_large_stream_uses_bounded_memory() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let mut entries = fill_stream(&mut cluster.nodes[0].connect().await.unwrap(), 128).await;
    let mut edge = fixture::start_edge(&cluster, 9, &["--threads=1"]).await;
    let mut client = edge.connect().await.unwrap();
    let initial_peak_bytes = edge.process_mut().unwrap().read_peak_resident_bytes().unwrap();
    let read_reply = client.run_command("XREAD STREAMS s 0").await.unwrap();
    assert!(replies::parse_read_reply(&read_reply).unwrap() == entries);
    entries.reverse();
    let transaction = [vec!["MULTI"], vec!["XREVRANGE", "s", "+", "-"], vec!["EXEC"]];
    let transaction_replies = client.send_pipeline(&transaction).await.unwrap();
    assert!(
        replies::parse_range_reply(&transaction_replies[2].as_array().unwrap()[0]).unwrap()
            == entries
    );
    let growth_bytes =
        edge.process_mut().unwrap().read_peak_resident_bytes().unwrap() - initial_peak_bytes;
    assert!(growth_bytes < 64 << 20, "the edge's peak RSS grew by {} MiB", growth_bytes >> 20);
}

#[tokio::test]
async fn connection_closes_when_rest_of_reply_is_unavailable() {
    let mut cluster = fixture::start_cluster(1, &[]).await;
    fill_stream(&mut cluster.nodes[0].connect().await.unwrap(), 40).await;
    let edge = fixture::start_edge(&cluster, 9, &[]).await;
    let (mut socket, mut header) = (TcpStream::connect(edge.resp_address).await.unwrap(), [0; 6]);
    socket.write_all(b"XRANGE s - +\r\nPING\r\n").await.unwrap();
    socket.read_exact(&mut header).await.unwrap();
    assert_eq!(&header, b"*160\r\n");
    cluster.kill_all().unwrap();
    let mut partial_reply = Vec::new();
    let read_to_close = tokio::time::timeout(
        braid_harness::DEFAULT_TIMEOUT,
        socket.read_to_end(&mut partial_reply),
    );
    read_to_close.await.unwrap().unwrap();
    assert!(partial_reply.len() < 160 * VALUE_BYTES && partial_reply.ends_with(b"xx\r\n"));
    assert_contains_all(&edge.read_log(), &["entry fetch failed mid-reply"]);
}

async fn get_retention_limits(client: &mut Client, key: &str) -> [Option<i64>; 2] {
    let settings = client.run_command(&format!("BRAID.STREAM {key}")).await.unwrap();
    ["max-age", "max-bytes"].map(|name| {
        let limit = settings.get_field(name).unwrap();
        (!limit.is_null()).then(|| limit.as_integer().unwrap())
    })
}

#[tokio::test]
async fn default_retention_limits_apply_only_to_new_streams() {
    let cluster = fixture::start_cluster(3, &[]).await;
    let mut node_client = cluster.nodes[0].connect().await.unwrap();
    node_client.run_command("XADD old * n 1").await.unwrap();
    fs::write(cluster.sandbox.path().join("limits.toml"), "max-age = 700").unwrap();
    let edge =
        fixture::start_edge(&cluster, 9, &["--config=limits.toml", "--max-bytes=4000"]).await;
    let mut edge_client = edge.connect().await.unwrap();
    let commands = ["XADD old * n 2", "XADD added * n 1", "XGROUP CREATE made g $ MKSTREAM"];
    // The transaction's keys have different home shards.
    let transaction = ["MULTI", "XADD a * n 1", "XADD b * n 1", "XADD c * n 1", "EXEC"];
    for command in commands.into_iter().chain(transaction).chain(["BRAID.STREAM own MAX-AGE 0"]) {
        edge_client.run_command(command).await.unwrap();
    }
    for key in ["added", "made", "a", "b", "c"] {
        assert_eq!(
            get_retention_limits(&mut node_client, key).await,
            [Some(700), Some(4000)],
            "{key}"
        );
        let expiry_wait = wait_until("old entries to expire", async || {
            Ok((node_client.run_command(&format!("XLEN {key}")).await?.as_integer()? == 0)
                .then_some(()))
        });
        expiry_wait.await.unwrap();
    }
    assert_eq!(get_retention_limits(&mut node_client, "own").await, [None, Some(4000)]);
    assert_eq!(get_retention_limits(&mut node_client, "old").await, [None, None]);
    assert_eq!(node_client.run_command("XLEN old").await.unwrap().as_integer().unwrap(), 2);
}

#[tokio::test]
async fn startup_rejects_retention_limit_above_i64_max() {
    let mut cluster = fixture::configure_cluster(1, &[]).await;
    let node = &mut cluster.nodes[0];
    for (variable, flag) in [("BRAID_MAX_AGE", "--max-age"), ("BRAID_MAX_BYTES", "--max-bytes")] {
        node.env = vec![(variable.into(), u64::MAX.to_string())];
        assert_contains_all(&get_startup_error(node).await, &[flag]);
    }
}
