//! Tests that acknowledged operations survive node crashes, pauses and restarts.

use braid_harness::{Cluster, Value, wait_until};

use crate::fixture::{self, assert_contains_all};
use crate::replies;
use crate::traffic::Traffic;

/// Returns the index of the node that leads the home shard of `key`.
async fn find_home_leader(cluster: &Cluster, key: &str) -> usize {
    let mut client = cluster.nodes[0].connect().await.unwrap();
    client.run_command(&format!("BRAID.STREAM {key} PARTITIONS 6")).await.unwrap();
    let leader_wait = wait_until("the home shard's leader", async || {
        Ok(replies::fetch_partitions(&mut client, key).await?[0].leader)
    });
    usize::try_from(leader_wait.await.unwrap()).unwrap() - 1
}

/// Calls `stop_node` on each node in turn, starting with the home shard's leader, while clients
/// send traffic to the other nodes.
async fn stop_each_node_under_load(stop_node: impl AsyncFn(&mut braid_harness::Node)) {
    let mut cluster = fixture::start_with_default_timeout(3, &["--partitions", "6"]).await;
    let leader = find_home_leader(&cluster, "{s}").await;
    for target in [leader, (leader + 1) % 3, (leader + 2) % 3] {
        let mut other_addresses = cluster.addresses();
        other_addresses.remove(target);
        let mut traffic = Traffic::start(&other_addresses, &format!("{{s}}{target}")).await;
        traffic.wait_for_progress(8).await;
        stop_node(&mut cluster.nodes[target]).await;
        traffic.wait_for_progress(16).await;
        cluster.start_all().await.unwrap();
        traffic.wait_for_progress(8).await;
        traffic.stop_and_verify(&mut cluster.nodes[target].connect().await.unwrap()).await;
    }
}

#[tokio::test]
async fn killing_one_node_causes_no_errors_for_clients_of_other_nodes() {
    stop_each_node_under_load(async |node| node.kill().unwrap()).await;
}

#[tokio::test]
async fn rolling_restart_under_load_loses_no_data() {
    stop_each_node_under_load(async |node| assert!(node.terminate().await.unwrap().success()))
        .await;
}

#[tokio::test]
async fn paused_leader_serves_no_stale_read_after_resume() {
    let mut cluster = fixture::start_with_default_timeout(3, &[]).await;
    let leader = find_home_leader(&cluster, "s").await;
    let mut other_addresses = cluster.addresses();
    other_addresses.remove(leader);
    let mut old_leader_client = cluster.nodes[leader].connect().await.unwrap();
    let mut traffic = Traffic::start(&other_addresses, "s").await;
    traffic.wait_for_progress(8).await;

    cluster.nodes[leader].pause().unwrap();
    traffic.wait_for_progress(16).await;
    let mut other_client = cluster.nodes[(leader + 1) % 3].connect().await.unwrap();
    let length = other_client.run_command("XLEN s").await.unwrap().as_integer().unwrap();
    old_leader_client.queue_command(&["XLEN", "s"]);
    old_leader_client.flush().await.unwrap();
    cluster.nodes[leader].resume().unwrap();
    let old_leader_length = old_leader_client.read_reply().await.unwrap().as_integer().unwrap();
    assert!(old_leader_length >= length, "stale XLEN: {old_leader_length} < {length}");

    traffic.wait_for_progress(8).await;
    traffic.stop_and_verify(&mut old_leader_client).await;
}

#[tokio::test]
async fn entries_deliveries_and_acks_survive_full_cluster_crash() {
    for node_count in [3, 1] {
        let mut cluster =
            fixture::start_with_default_timeout(node_count, &["--partitions", "6"]).await;
        for key in ["first", "second"] {
            let mut traffic = Traffic::start(&cluster.addresses(), key).await;
            traffic.wait_for_progress(20).await;
            cluster.kill_all().unwrap();
            cluster.start_all().await.unwrap();
            let mut client = cluster.nodes[0].connect().await.unwrap();
            traffic.verify_durability(&mut client).await;
        }
    }
}

#[tokio::test]
async fn idempotent_write_is_deduplicated_across_failover_and_restart() {
    let mut cluster = fixture::start_with_default_timeout(3, &[]).await;
    let leader = find_home_leader(&cluster, "s").await;
    let write_and_read_back = async |node: &braid_harness::Node| {
        let mut client = node.connect().await.unwrap();
        client.run_command("XADD s IDMP producer first * n 1").await.unwrap();
        client.run_command("XADD s IDMPAUTO producer * n 2").await.unwrap();
        replies::read_stream(&mut client, "s").await.unwrap()
    };
    let mut client = cluster.nodes[leader].connect().await.unwrap();
    client.run_command("XCFGSET s IDMP-DURATION 3600").await.unwrap();
    let entries = write_and_read_back(&cluster.nodes[leader]).await;
    assert_eq!(entries.len(), 2);

    cluster.nodes[leader].kill().unwrap();
    assert_eq!(write_and_read_back(&cluster.nodes[(leader + 1) % 3]).await, entries);
    cluster.kill_all().unwrap();
    cluster.start_all().await.unwrap();
    assert_eq!(write_and_read_back(&cluster.nodes[(leader + 2) % 3]).await, entries);
}

#[tokio::test]
async fn quorum_loss_returns_accurate_errors_until_quorum_is_restored() {
    let mut cluster = fixture::start_with_default_timeout(3, &[]).await;
    let mut writer = cluster.nodes[0].connect().await.unwrap();
    let mut reader = cluster.nodes[0].connect().await.unwrap();
    writer.run_command("XADD s 1-0 n before").await.unwrap();
    cluster.nodes[1].kill().unwrap();
    cluster.nodes[2].kill().unwrap();

    let (write_result, read_result) = tokio::join!(
        writer.send_command(&["XADD", "s", "2-0", "n", "during"]),
        reader.send_command(&["XLEN", "s"])
    );
    let read_reply = read_result.unwrap();
    assert!(read_reply.is_error(), "a minority served a read: {read_reply:?}");
    let Value::Error(error) = write_result.unwrap() else { panic!("a minority accepted a write") };
    let error = String::from_utf8_lossy(&error);
    // Client libraries automatically retry a command after these error codes.
    let retryable_codes = ["TRYAGAIN", "CLUSTERDOWN", "LOADING", "NOREPLICAS"];
    let is_retryable = retryable_codes.iter().any(|code| error.starts_with(code));
    assert_contains_all(
        &error,
        &[if is_retryable { "nothing was applied" } else { "may or may not" }],
    );
    assert!(!cluster.nodes[0].is_ready().await.unwrap());

    cluster.start_all().await.unwrap();
    writer.run_command("XADD s 3-0 n after").await.unwrap();
    let entries = replies::read_stream(&mut reader, "s").await.unwrap();
    let values: Vec<_> = entries.iter().map(|entry| &entry.fields[1]).collect();
    let was_applied = values == ["before", "during", "after"];
    assert!(values == ["before", "after"] || was_applied && !is_retryable, "{values:?}, {error}");
}
