//! Tests that a failed startup reports an actionable error and modifies no data.

use std::net::TcpListener;

use braid_harness::Node;

use crate::fixture::{self, assert_contains_all, get_startup_error};

#[tokio::test]
async fn port_in_use_error_names_flag_and_creates_no_data_directory() {
    let mut cluster = fixture::configure_cluster(1, &[]).await;
    let node = &mut cluster.nodes[0];
    for (flag, address) in [
        ("--resp", node.resp_address),
        ("--http", node.http_address),
        ("--peer", node.peer_address),
    ] {
        let _listener = TcpListener::bind(address).unwrap();
        assert_contains_all(&get_startup_error(node).await, &[&address.to_string(), flag]);
        assert!(!node.data_dir.exists());
    }
}

#[tokio::test]
async fn non_loopback_listener_requires_credential() {
    let mut cluster = fixture::configure_cluster(1, &[]).await;
    let node = &mut cluster.nodes[0];
    type AddressSelector = fn(&mut Node) -> &mut std::net::SocketAddr;
    let listeners: [(AddressSelector, _); 3] = [
        (|node| &mut node.resp_address, ["--resp", "--password-file"]),
        (|node| &mut node.http_address, ["--http", "--password-file"]),
        (|node| &mut node.peer_address, ["--peer", "--cluster-secret-file"]),
    ];
    for (select_address, flags) in listeners {
        let loopback = *select_address(node);
        // Keep the port bound, so that even a broken check cannot expose it to the network.
        let _listener = TcpListener::bind(loopback).unwrap();
        select_address(node).set_ip([0, 0, 0, 0].into());
        assert_contains_all(&get_startup_error(node).await, &flags);
        *select_address(node) = loopback;
    }
}

#[tokio::test]
async fn startup_fails_on_data_directory_in_use() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let mut second_node = Node::new(fixture::get_braid_path(), 2, &cluster.sandbox).unwrap();
    second_node.data_dir = cluster.nodes[0].data_dir.clone();
    let error = get_startup_error(&mut second_node).await;
    assert_contains_all(&error, &[second_node.data_dir.to_str().unwrap(), "in use"]);
    cluster.nodes[0].connect().await.unwrap().run_command("XADD s * n 1").await.unwrap();
}

#[tokio::test]
async fn startup_fails_on_node_id_mismatch_without_modifying_data() {
    let mut cluster = fixture::start_cluster(3, &[]).await;
    cluster.nodes[0].connect().await.unwrap().run_command("XADD s * n 1").await.unwrap();
    cluster.kill_all().unwrap();

    let other_directory = cluster.nodes[1].data_dir.clone();
    let own_directory = std::mem::replace(&mut cluster.nodes[0].data_dir, other_directory);
    assert_contains_all(
        &get_startup_error(&mut cluster.nodes[0]).await,
        &["belongs to node 2", "correct the node ID"],
    );

    cluster.nodes[0].data_dir = own_directory;
    cluster.start_all().await.unwrap();
    let mut client = cluster.nodes[1].connect().await.unwrap();
    assert_eq!(client.run_command("XLEN s").await.unwrap().as_integer().unwrap(), 1);
}

#[tokio::test]
async fn bootstrap_fails_on_peer_list_mismatch() {
    let mut cluster = fixture::configure_cluster(3, &[]).await;
    cluster.nodes[1].peers.remove(&3);
    for node in &mut cluster.nodes[..2] {
        node.start().unwrap();
    }
    let [first_node, second_node, _] = &mut cluster.nodes[..] else { unreachable!() };
    let (status, index) = tokio::select! {
        status = first_node.wait_for_exit() => (status, 0),
        status = second_node.wait_for_exit() => (status, 1),
    };
    assert_eq!(status.unwrap().code(), Some(1));
    assert_contains_all(&cluster.nodes[index].read_log(), &["the same peer list"]);
    assert!(!cluster.nodes[1 - index].is_ready().await.unwrap_or(false));
}

#[tokio::test]
async fn invalid_flags_are_rejected_with_reason() {
    let mut cluster = fixture::configure_cluster(3, &[]).await;
    let (a, b) = (cluster.nodes[1].peer_address, cluster.nodes[2].peer_address);
    let node = &mut cluster.nodes[0];
    node.peers.clear();
    for (flags, expected_error) in [
        (format!("--peers 1={a},2={b}"), "needs --node-id"),
        (format!("--node-id 3 --peers 1={a},2={b}"), "does not contain this node's ID"),
        (format!("--node-id 1 --peers 1={a},1={b}"), "node 1 is listed twice"),
        (format!("--node-id 1 --peers 1={a},2={a}"), "both have the address"),
        (format!("--node-id 1 --peers {a}"), "is not ID=HOST:PORT"),
        (format!("--node-id 1 --peers 1=http://{a}"), "write it as host:port"),
        ("--edge".into(), "needs a peer list"),
        ("--election-timeout-ms 5".into(), "election timeout"),
        ("--request-timeout-ms 999".into(), "1000 ms (twice the election timeout)"),
        ("--request-timeout-ms 3000 --election-timeout-ms 2000".into(), "--request-timeout-ms"),
        ("--request-timeout-ms 300001".into(), "to 300000 ms"),
        ("--log warning".into(), "is not one of"),
        ("--partitions 0".into(), "--partitions"),
        ("--threads 0".into(), "--threads"),
    ] {
        node.args = flags.split(' ').map(String::from).collect();
        assert_contains_all(&get_startup_error(node).await, &[expected_error]);
        assert!(!node.data_dir.exists());
    }
}
