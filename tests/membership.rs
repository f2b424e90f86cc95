//! Tests of adding, draining and removing nodes.

use braid_harness::{Client, Cluster, Node, Value, wait_until};

use crate::fixture::{self, assert_contains_all, get_startup_error, run_braid_command};
use crate::protocol::assert_replies;
use crate::replies::fetch_partitions;

pub fn run_cluster_command(cluster: &Cluster, node: &Node, args: &str) -> Result<String, String> {
    run_braid_command(&cluster.sandbox, &format!("cluster {args} --resp {}", node.resp_address))
}

pub async fn join_node(cluster: &Cluster, id: u16, args: &[&str]) -> Node {
    let mut node = cluster.create_joining_node(id).unwrap();
    node.args = args.iter().map(|&arg| arg.into()).collect();
    node.start().unwrap();
    node.wait_until_ready().await.unwrap();
    node
}

/// Waits for rebalancing to finish, and returns the node IDs of each shard's replicas.
pub async fn wait_for_placement(client: &mut Client) -> Vec<Vec<i64>> {
    let status_wait = wait_until("rebalancing to finish", async || {
        let status = client.run_command("BRAID.CLUSTER").await?;
        Ok(status.get_field("rebalancing")?.is_null().then_some(status))
    });
    let status = status_wait.await.unwrap();
    let extract_node_ids = |shard: &Value| {
        let replicas = shard.get_field("replicas").unwrap().as_array().unwrap().iter();
        replicas.map(|it| it.get_field("node").unwrap().as_integer().unwrap()).collect()
    };
    status.get_field("shards").unwrap().as_array().unwrap().iter().map(extract_node_ids).collect()
}

#[tokio::test]
async fn data_survives_scale_out_and_removal_of_original_node() {
    let mut cluster = fixture::configure_cluster(1, &[]).await;
    cluster.nodes[0].peers.clear();
    cluster.start_all().await.unwrap();
    let mut client = cluster.nodes[0].connect().await.unwrap();
    assert_replies(&mut client, "XADD s 1-1 f v => \"1-1\"\nRPUSH l a => 1").await;
    let mut subscriber = cluster.nodes[0].connect().await.unwrap();
    subscriber.run_command("SUBSCRIBE news").await.unwrap();

    let (mut second_node, third_node) =
        (join_node(&cluster, 2, &[]).await, join_node(&cluster, 3, &[]).await);
    let mut third_client = third_node.connect().await.unwrap();
    assert_eq!(wait_for_placement(&mut third_client).await.concat().len(), 9);
    assert_eq!(fetch_partitions(&mut third_client, "s").await.unwrap().len(), 3);
    assert_replies(&mut third_client, "PUBLISH news hello => 1").await;

    let output = run_cluster_command(&cluster, &third_node, "remove 1").unwrap();
    assert_contains_all(&output, &["node 1 is removed"]);
    assert!(cluster.nodes[0].wait_for_exit().await.unwrap().success());
    assert_contains_all(&cluster.nodes[0].read_log(), &["was removed"]);

    // Node 2 must restart although its `--join` seed node has been removed.
    second_node.kill().unwrap();
    second_node.start().unwrap();
    second_node.wait_until_ready().await.unwrap();
    assert_contains_all(
        &run_cluster_command(&cluster, &second_node, "drain 3").unwrap(),
        &["node 3 is drained"],
    );
    // Only the node that received a change is guaranteed to report it immediately.
    let mut second_client = second_node.connect().await.unwrap();
    assert_eq!(wait_for_placement(&mut second_client).await, [[2], [2], [2]]);
    assert_contains_all(
        &run_cluster_command(&cluster, &second_node, "drain 2").unwrap_err(),
        &["is the last active storage node"],
    );
    assert_replies(&mut third_client, "XLEN s => 1\nLPOP l => \"a\"\nBRAID.DIGEST => []").await;

    run_cluster_command(&cluster, &second_node, "keep 3").unwrap();
    assert_eq!(wait_for_placement(&mut second_client).await.concat().len(), 6);
    assert_replies(&mut third_client, "XADD s 2-2 f v => \"2-2\"").await;
}

#[tokio::test]
async fn failed_node_is_replaced_and_changes_that_lose_quorum_are_rejected() {
    let mut cluster = fixture::start_cluster(3, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    assert_replies(&mut client, "BRAID.STREAM s PARTITIONS 3 => +OK\nXADD s 1-1 f v => \"1-1\"")
        .await;
    let mut duplicate_node = cluster.create_joining_node(9).unwrap();
    duplicate_node.args = vec!["--node-id=2".into()];
    assert_contains_all(&get_startup_error(&mut duplicate_node).await, &["node 2 is running"]);

    cluster.nodes[2].kill().unwrap();
    assert_replies(&mut client, "XADD s 2-2 f v => \"2-2\"").await;
    let first_node = &cluster.nodes[0];
    let is_down = async || {
        Ok(run_cluster_command(&cluster, first_node, "status")
            .unwrap()
            .contains("down")
            .then_some(()))
    };
    wait_until("node 3 to be reported down", is_down).await.unwrap();
    for (args, expected_error) in [
        ("remove 2", "would lose its majority without node 2, as node 3 is down"),
        ("drain 3", "node 3 is down"),
        ("remove 7", "there is no node 7"),
    ] {
        assert_contains_all(
            &run_cluster_command(&cluster, first_node, args).unwrap_err(),
            &[expected_error],
        );
    }

    let fourth_node = join_node(&cluster, 4, &["--zone=west"]).await;
    assert_contains_all(
        &run_cluster_command(&cluster, &fourth_node, "status").unwrap(),
        &["waiting for node 3, which is down"],
    );
    run_cluster_command(&cluster, first_node, "remove 3").unwrap();
    assert!(
        wait_for_placement(&mut client)
            .await
            .iter()
            .all(|nodes| nodes.len() == 3 && nodes.contains(&4))
    );
    assert_contains_all(&run_cluster_command(&cluster, first_node, "status").unwrap(), &["west"]);

    // Node 3 restarts with its old data, learns that it was removed, and exits.
    cluster.nodes[2].start().unwrap();
    cluster.nodes[2].wait_for_exit().await.unwrap();
    assert_contains_all(&cluster.nodes[2].read_log(), &["was removed"]);
    cluster.nodes[0].kill().unwrap();
    assert_replies(
        &mut fourth_node.connect().await.unwrap(),
        "XADD s 3-3 f v => \"3-3\"\nXLEN s => 3",
    )
    .await;
}

#[tokio::test]
async fn join_fails_with_data_directory_of_another_cluster() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let mut foreign_node = cluster.create_joining_node(2).unwrap();
    let seed_address = foreign_node.join_address.take();
    foreign_node.start().unwrap();
    foreign_node.wait_until_ready().await.unwrap();
    foreign_node.kill().unwrap();
    foreign_node.join_address = seed_address;
    assert_contains_all(
        &get_startup_error(&mut foreign_node).await,
        &["belongs to another cluster"],
    );
}
