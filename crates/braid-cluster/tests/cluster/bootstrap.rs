//! Tests cluster bootstrap, and the rejection of invalid configurations.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;

use braid_cluster::{Cluster, Config, PeerMismatch, Platform, Shards, StartError};
use braid_protocol::{NodeId, ShardId};
use futures_util::future::{join_all, select};
use futures_util::{FutureExt, future::Either};
use tokio::net::TcpListener;

use crate::harness::{TestCluster, format_node_address, run_with_timeout, wait_until};
use crate::network::TestNetwork;
use crate::stream::TestStream;

async fn get_startup_error(nodes: &TestCluster, config: Config) -> StartError {
    nodes.start_with_config(config).await.err().expect("startup must fail")
}

#[tokio::test]
async fn five_nodes_bootstrap_one_cluster_and_each_leads_one_shard() {
    let nodes = TestCluster::start_new(5).await;
    let led_shards: BTreeSet<_> =
        join_all((1..=5).map(|it| nodes.wait_for_led_shard(it))).await.into_iter().collect();
    assert_eq!(led_shards.len(), 5);
    nodes.wait_until_replicated().await;
    let statuses = join_all(nodes.list_running_nodes().iter().map(|node| node.get_status())).await;
    for (status, node) in statuses.iter().zip(1..) {
        assert_eq!((status.this_node, &status.cluster_id), (NodeId(node), &statuses[0].cluster_id));
        assert!(status.shards.iter().all(|shard| shard.replicas.len() == 3));
    }
}

#[tokio::test]
async fn peers_connect_by_host_name() {
    let nodes = TestCluster::new(2);
    let listeners = join_all([1, 2].map(|_| TcpListener::bind("127.0.0.1:0").map(Result::unwrap)));
    let listeners = listeners.await;
    let format_address =
        |it: &TcpListener| format!("localhost:{}", it.local_addr().unwrap().port());
    let peers = (1..).map(NodeId).zip(listeners.iter().map(format_address)).collect();
    let config = Config { peers, ..nodes.build_config(1) };
    let starts = listeners.into_iter().zip(1..).map(|(listener, node)| {
        let (node_id, data_dir) = (NodeId(node), nodes.data_dir(node));
        Cluster::start(Config { node_id, data_dir, ..config.clone() }, listener).map(Result::unwrap)
    });
    let clusters = run_with_timeout("the bootstrap", join_all(starts)).await;
    let mut stream = TestStream::open(&*clusters[0], ShardId(0)).await;
    stream.append_entry(&*clusters[0], 10).await;
    stream.assert_replicated(&*clusters[1]).await;
}

#[tokio::test]
async fn bootstrap_waits_for_all_listed_peers() {
    let nodes = TestCluster::new(3);
    let majority = pin!(join_all([nodes.start_node(1), nodes.start_node(2)]));
    let is_waiting =
        async || nodes.has_logged("waiting for nodes 3 to bootstrap or join").then_some(());
    let Either::Right((_, majority)) =
        select(majority, pin!(wait_until("the wait log message", is_waiting))).await
    else {
        panic!("two of three nodes bootstrapped a cluster");
    };
    assert!(!nodes.has_logged("bootstrapping cluster"));
    tokio::join!(majority, nodes.start_node(3));
    nodes.wait_until_replicated().await;
}

#[tokio::test]
async fn invalid_peer_list_is_rejected_before_disk_access() {
    let nodes = TestCluster::new(2);
    for (peer, address, expected_message) in [
        (2, "node2.test", "write it as host:port"),
        (2, "node1.test:6381", "addresses must be unique"),
        (0, "node0.test:6381", "node IDs start at 1"),
    ] {
        let mut config = nodes.build_config(1);
        config.peers.insert(NodeId(peer), address.into());
        let error = get_startup_error(&nodes, config).await.to_string();
        assert!(error.contains(expected_message), "{error}");
    }
    std::assert_matches!(
        get_startup_error(&nodes, nodes.build_config(3)).await,
        StartError::NotInPeers(NodeId(3))
    );
    assert!(!nodes.data_dir(1).exists());
}

#[tokio::test]
async fn startup_fails_on_peer_list_mismatch() {
    let nodes = TestCluster::new(3);
    let mut incomplete_config = nodes.build_config(2);
    incomplete_config.peers.remove(&NodeId(3));
    let (first, second) = (
        pin!(get_startup_error(&nodes, nodes.build_config(1))),
        pin!(get_startup_error(&nodes, incomplete_config)),
    );
    let error = select(first, second).await.factor_first().0.to_string();
    assert!(error.ends_with("use the same peer list on every node"), "{error}");
    assert!(!nodes.has_logged("bootstrapping cluster"));
}

#[tokio::test]
async fn restart_fails_on_changed_members_or_node_id() {
    let nodes = TestCluster::start_new(1).await;
    nodes.stop_node(1).await;
    let mut config = nodes.build_config(1);
    config.peers.insert(NodeId(2), format_node_address(2));
    let error = get_startup_error(&nodes, config.clone()).await.to_string();
    assert!(error.contains("a cluster of nodes 1, but the peer list has 1, 2"), "{error}");
    let error =
        get_startup_error(&nodes, Config { node_id: NodeId(2), ..config }).await.to_string();
    assert!(error.contains("belongs to node 1, not node 2"), "{error}");
    nodes.start_node(1).await;
}

#[tokio::test(start_paused = true)]
async fn wrong_secret_is_rejected_after_delay() {
    let nodes = crate::simulated::start_default_simulated_cluster(3, 0).await;
    let config = Config { is_edge: true, secret: Some("a guess".into()), ..nodes.build_config(9) };
    let started_at = tokio::time::Instant::now();
    let error = get_startup_error(&nodes, config).await;
    std::assert_matches!(error, StartError::Peer { mismatch: PeerMismatch::Secret, .. }, "{error}");
    assert!(started_at.elapsed().as_millis() >= 100, "{:?}", started_at.elapsed());
}

#[tokio::test]
async fn node_with_wrong_secret_cannot_connect() {
    let nodes = TestCluster::start_new(3).await;
    nodes.stop_node(3).await;
    for secret in [Some("another secret".to_owned()), None] {
        let error =
            get_startup_error(&nodes, Config { is_edge: true, secret, ..nodes.build_config(9) })
                .await;
        std::assert_matches!(
            error,
            StartError::Peer { mismatch: PeerMismatch::Secret, .. },
            "{error}"
        );
    }

    let wrong_secret_config =
        Config { secret: Some("another secret".into()), ..nodes.build_config(3) };
    let rejected_node = nodes.start_with_config(wrong_secret_config).await.unwrap();
    let expected_warning =
        format!("node 3 at {} does not share this node's cluster secret", format_node_address(3));
    wait_until("the secret mismatch warning", async || {
        nodes.has_logged(&expected_warning).then_some(())
    })
    .await;
    let stream = TestStream::open(&*nodes.get_node(1), ShardId(0)).await;
    assert_eq!(rejected_node.leader(stream.shard), None);
    assert!(!nodes.get_node(1).get_status().await.nodes[2].is_reachable);
    assert!(!nodes.has_logged("another secret"));
}

#[tokio::test]
async fn duplicate_node_id_does_not_displace_running_process() {
    let nodes = TestCluster::start_new(3).await;
    nodes.wait_until_replicated().await;
    let config = Config { data_dir: nodes.data_dir(4), ..nodes.build_config(3) };
    let mut platform =
        Platform::from_system(&config, TcpListener::bind("127.0.0.1:0").await.unwrap());
    let (network_state, inner) = (nodes.network.clone(), platform.network);
    platform.network = Arc::new(TestNetwork { name: format_node_address(4), network_state, inner });
    let has_warned = async || nodes.has_logged("a second process runs as node 3").then_some(());
    tokio::select! {
        _ = Cluster::start_on_platform(config, platform) => panic!("the second process joined"),
        () = wait_until("the duplicate node ID warning", has_warned) => {}
    }
    TestStream::open_per_shard(&*nodes.get_node(3)).await;
}

#[tokio::test]
async fn startup_fails_on_cluster_id_mismatch() {
    let other_cluster = TestCluster::start_new(3).await;
    other_cluster.stop_all().await;
    let nodes = TestCluster::start_new(3).await;
    nodes.stop_node(3).await;
    let config = Config { data_dir: other_cluster.data_dir(3), ..nodes.build_config(3) };
    let error = match nodes.start_with_config(config).await {
        Ok(node) => {
            run_with_timeout("the node to stop", node.wait_for_fatal_error()).await.to_string()
        }
        Err(error) => error.to_string(),
    };
    assert!(error.contains("belong to another cluster"), "{error}");
    assert_eq!(TestStream::open_per_shard(&*nodes.get_node(1)).await.len(), 3);
    assert!(nodes.get_node(1).wait_for_fatal_error().now_or_never().is_none());
}
