//! Tests address changes, slow name resolution, and addresses that drop packets.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use braid_cluster::{Cluster, Config, JoinConfig, Platform, Resolver, Shards};
use braid_protocol::ShardId;
use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};

use crate::harness::{TestCluster, format_node_address, run_with_timeout, wait_until};
use crate::simulated::start_default_simulated_cluster;
use crate::stream::TestStream;

const EDGE_NODE: u32 = 9;

fn get_address(nodes: &TestCluster, node: u32) -> String {
    nodes
        .network
        .renamed
        .lock()
        .get(&format_node_address(node))
        .cloned()
        .unwrap_or_else(|| format_node_address(node))
}

fn move_nodes(nodes: &TestCluster, moved: impl IntoIterator<Item = u32>) {
    let renamed = moved
        .into_iter()
        .map(|node| (format_node_address(node), format!("moved-{}", format_node_address(node))));
    nodes.network.renamed.lock().extend(renamed);
}

/// Starts an initial member with the current addresses in its peer list.
async fn start_initial_member(nodes: &TestCluster, node: u32) {
    let mut config = nodes.build_config(node);
    config.peers.iter_mut().for_each(|(peer, address)| *address = get_address(nodes, peer.0));
    nodes.start_with_config(config).await.unwrap();
}

async fn start_with_contact(nodes: &TestCluster, node: u32, contact: String) {
    let join = Some(JoinConfig { contact, address: get_address(nodes, node) });
    let config =
        Config { join, peers: [].into(), is_edge: node == EDGE_NODE, ..nodes.build_config(node) };
    nodes.start_with_config(config).await.unwrap();
}

async fn create_cluster(initial_member_count: u32, node_count: u32) -> TestCluster {
    let nodes = start_default_simulated_cluster(initial_member_count, 0).await;
    for node in initial_member_count + 1..=node_count {
        start_with_contact(&nodes, node, format_node_address(1)).await;
    }
    let is_balanced =
        async || nodes.get_node(1).get_status().await.rebalancing.is_none().then_some(());
    wait_until("rebalancing to finish", is_balanced).await;
    wait_until_connected(&nodes).await;
    nodes
}

/// Waits until every node reaches every member at its current address, and can write.
async fn wait_until_connected(nodes: &TestCluster) {
    for node in nodes.list_running_nodes() {
        let is_connected = async || {
            let mut members = node.get_status().await.nodes.into_iter();
            members
                .all(|it| it.is_reachable && it.peer_address == get_address(nodes, it.id.0))
                .then_some(())
        };
        wait_until("a connection to every member", is_connected).await;
        TestStream::open(&*node, ShardId(0)).await.append_entry(&*node, 10).await;
    }
}

#[tokio::test(start_paused = true)]
async fn joined_node_with_stale_addresses_queries_join_contact() {
    let nodes = create_cluster(3, 4).await;
    nodes.stop_all().await;
    move_nodes(&nodes, 1..=4);
    // The contact is still down when the node starts, and no initial member has the node's address.
    start_with_contact(&nodes, 4, get_address(&nodes, 1)).await;
    sleep(Duration::from_secs(10)).await;
    join_all((1..=3).map(|node| start_initial_member(&nodes, node))).await;
    wait_until_connected(&nodes).await;
}

#[tokio::test(start_paused = true)]
async fn node_with_stale_contact_discovers_addresses_from_incoming_connections() {
    let nodes = create_cluster(3, 4).await;
    join_all((1..=3).map(|node| nodes.stop_node(node))).await;
    move_nodes(&nodes, 1..=3);
    join_all((1..=3).map(|node| start_initial_member(&nodes, node))).await;
    wait_until_connected(&nodes).await;
}

#[tokio::test(start_paused = true)]
async fn moved_nodes_reconnect_without_catalog_leader() {
    let nodes = create_cluster(1, 5).await;
    nodes.stop_all().await;
    move_nodes(&nodes, 1..=5);
    // Of the catalog's voters, which are nodes 1 to 3, only the contact runs at first.
    start_initial_member(&nodes, 1).await;
    join_all([4, 5].map(|node| start_with_contact(&nodes, node, get_address(&nodes, 1)))).await;
    let is_connected =
        async || nodes.get_node(4).get_status().await.nodes[4].is_reachable.then_some(());
    wait_until("node 4 to reach node 5", is_connected).await;
    join_all([2, 3].map(|node| start_with_contact(&nodes, node, get_address(&nodes, 1)))).await;
    wait_until_connected(&nodes).await;
}

#[tokio::test(start_paused = true)]
async fn moved_initial_member_is_reachable_despite_stale_peer_lists() {
    let nodes = create_cluster(3, 3).await;
    nodes
        .start_with_config(Config { is_edge: true, ..nodes.build_config(EDGE_NODE) })
        .await
        .unwrap();
    nodes.stop_node(3).await;
    move_nodes(&nodes, [3]);
    start_initial_member(&nodes, 3).await;
    wait_until_connected(&nodes).await;

    nodes.stop_node(1).await;
    nodes.start_node(1).await;
    wait_until_connected(&nodes).await;
}

#[tokio::test(start_paused = true)]
async fn running_edge_queries_join_contact_after_all_nodes_move() {
    let nodes = create_cluster(3, 3).await;
    let contact = "service.test:6381".to_owned();
    nodes.network.addresses.lock().insert(contact.clone(), format_node_address(2));
    start_with_contact(&nodes, EDGE_NODE, contact).await;
    wait_until_connected(&nodes).await;
    join_all((1..=3).map(|node| nodes.stop_node(node))).await;
    move_nodes(&nodes, 1..=3);
    join_all((1..=3).map(|node| start_initial_member(&nodes, node))).await;
    wait_until_connected(&nodes).await;
}

/// Returns a listener whose backlog is full, so that it drops SYNs, and the queued connections.
async fn create_saturated_listener() -> (TcpListener, Vec<TcpStream>) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let listener = socket.listen(1).unwrap();
    let (address, mut queued) = (listener.local_addr().unwrap(), Vec::new());
    while let Ok(socket) = timeout(Duration::from_millis(200), TcpStream::connect(address)).await {
        queued.push(socket.unwrap());
        assert!(queued.len() < 16, "the listen backlog is not full after 16 connections");
    }
    (listener, queued)
}

/// Bootstraps a two-node cluster on real sockets, and replicates a write. Each lookup takes
/// `resolve_delay`, and returns `unreachable` before the peer's address.
async fn replicate_with_resolver(resolve_delay: Duration, unreachable: Vec<SocketAddr>) {
    let nodes = TestCluster::new(2);
    let listeners = [1, 2].map(|_| TcpListener::bind("127.0.0.1:0").map(Result::unwrap));
    let listeners = join_all(listeners).await;
    let addresses = Vec::from_iter(listeners.iter().map(|it| it.local_addr().unwrap()));
    let resolver: Resolver = Arc::new(move |host| {
        let reachable = addresses[usize::from(host == format_node_address(2))];
        let resolved = unreachable.iter().copied().chain([reachable]).collect();
        sleep(resolve_delay).map(|()| Ok(resolved)).boxed()
    });
    let starts = listeners.into_iter().zip(1..).map(|(listener, node)| {
        let config = nodes.build_config(node);
        let platform = Platform::with_resolver(&config, listener, resolver.clone());
        Cluster::start_on_platform(config, platform).map(Result::unwrap)
    });
    let clusters = run_with_timeout("the nodes to connect", join_all(starts)).await;
    let mut stream = TestStream::open(&*clusters[0], ShardId(0)).await;
    stream.append_entry(&*clusters[0], 10).await;
    stream.assert_replicated(&*clusters[1]).await;
}

#[tokio::test]
async fn peers_connect_when_name_resolution_exceeds_connect_timeout() {
    replicate_with_resolver(Duration::from_millis(2500), Vec::new()).await;
}

#[tokio::test]
async fn peers_connect_when_first_addresses_drop_packets() {
    let (listener, _queued) = create_saturated_listener().await;
    replicate_with_resolver(Duration::ZERO, vec![listener.local_addr().unwrap(); 2]).await;
}
