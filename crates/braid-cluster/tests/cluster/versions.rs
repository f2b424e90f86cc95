//! Tests rolling upgrades. `Config::supported_versions` simulates an older and a newer release.

use std::collections::BTreeMap;
use std::fs;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use braid_cluster::{CatalogChange, Cluster, Config, FatalError, JoinConfig, Shards, VersionError};
use braid_protocol::ClusterVersion;
use futures_util::future::join_all;
use tokio::time::sleep;

use crate::harness::{TestCluster, format_node_address, run_with_timeout, wait_until};
use crate::repair::list_files_recursively;
use crate::simulated::create_simulated_cluster;
use crate::stream::TestStream;

type Versions = RangeInclusive<ClusterVersion>;

const V4: ClusterVersion = ClusterVersion(4);
const V5: ClusterVersion = ClusterVersion(5);
const OLD_RELEASE: Versions = V4..=V4;
const NEW_RELEASE: Versions = V4..=V5;
const EDGE_NODE: u32 = 9;
/// Much longer, in virtual time, than the catalog leader takes to raise the version.
const OBSERVATION_PERIOD: Duration = Duration::from_secs(20);

fn build_config(nodes: &TestCluster, node: u32, supported_versions: Versions) -> Config {
    Config { supported_versions, is_edge: node == EDGE_NODE, ..nodes.build_config(node) }
}

async fn start_node(nodes: &TestCluster, node: u32, versions: Versions) -> Arc<Cluster> {
    nodes.start_with_config(build_config(nodes, node, versions)).await.unwrap()
}

async fn start_cluster(releases: [Versions; 3]) -> TestCluster {
    let nodes = create_simulated_cluster(3, 0);
    let starts = releases.into_iter().zip(1..);
    join_all(starts.map(|(versions, node)| start_node(&nodes, node, versions))).await;
    nodes.wait_until_replicated().await;
    nodes
}

async fn upgrade_node(nodes: &TestCluster, node: u32) {
    nodes.stop_node(node).await;
    start_node(nodes, node, NEW_RELEASE).await;
}

fn is_at_version(nodes: &TestCluster, version: ClusterVersion) -> bool {
    nodes.list_running_nodes().iter().all(|node| node.cluster_version() == version)
}

async fn wait_for_version(nodes: &TestCluster, version: ClusterVersion) {
    wait_until("the cluster version", async || is_at_version(nodes, version).then_some(())).await;
}

async fn assert_version_stays(nodes: &TestCluster, version: ClusterVersion) {
    sleep(OBSERVATION_PERIOD).await;
    assert!(is_at_version(nodes, version));
}

async fn assert_rejected_as_too_old(nodes: &TestCluster, config: Config) {
    let error = nodes.start_with_config(config).await.err().expect("startup must fail").to_string();
    assert!(error.contains("5, but this node supports at most version 4"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn version_rises_only_after_last_upgrade_and_survives_restart() {
    let nodes = start_cluster([OLD_RELEASE; 3]).await;
    let mut streams = TestStream::open_per_shard(&*nodes.get_node(3)).await;
    for node in [1, 2] {
        upgrade_node(&nodes, node).await;
        assert_version_stays(&nodes, V4).await;
        for stream in &mut streams {
            stream.append_entry(&*nodes.get_node(node), 10).await;
        }
    }
    nodes.stop_node(3).await;
    assert_version_stays(&nodes, V4).await;
    let status = nodes.get_node(1).get_status().await;
    let max_versions = Vec::from_iter(status.nodes.iter().map(|node| node.max_version));
    assert_eq!((status.cluster_version, max_versions), (V4, vec![Some(V5), Some(V5), None]));

    start_node(&nodes, 3, NEW_RELEASE).await;
    wait_for_version(&nodes, V5).await;
    nodes.stop_all().await;
    for node in 1..=3 {
        assert_eq!(start_node(&nodes, node, NEW_RELEASE).await.cluster_version(), V5);
    }
    for stream in &streams {
        stream.assert_replicated(&*nodes.get_node(3)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn new_cluster_starts_at_highest_common_version() {
    assert!(is_at_version(&start_cluster([NEW_RELEASE, OLD_RELEASE, NEW_RELEASE]).await, V4));
    assert!(is_at_version(&start_cluster([NEW_RELEASE, V5..=V5, NEW_RELEASE]).await, V5));
}

#[tokio::test(start_paused = true)]
async fn connected_old_edge_holds_version_back() {
    let nodes = start_cluster([OLD_RELEASE; 3]).await;
    let edge = start_node(&nodes, EDGE_NODE, OLD_RELEASE).await;
    for node in 1..=3 {
        upgrade_node(&nodes, node).await;
    }
    assert_version_stays(&nodes, V4).await;
    assert_eq!(nodes.get_node(1).get_status().await.edge_max_version, Some(V4));
    TestStream::open_per_shard(&*edge).await;
    upgrade_node(&nodes, EDGE_NODE).await;
    wait_for_version(&nodes, V5).await;
}

#[tokio::test(start_paused = true)]
async fn old_edge_stops_if_version_rose_during_partition() {
    let nodes = start_cluster([OLD_RELEASE; 3]).await;
    let edge = start_node(&nodes, EDGE_NODE, OLD_RELEASE).await;
    nodes.network.partitioned.lock().insert(format_node_address(EDGE_NODE));
    for node in 1..=3 {
        upgrade_node(&nodes, node).await;
    }
    let has_risen = async || (nodes.get_node(1).cluster_version() == V5).then_some(());
    wait_until("the cluster version", has_risen).await;
    nodes.network.partitioned.lock().clear();
    std::assert_matches!(
        run_with_timeout("the edge to stop", edge.wait_for_fatal_error()).await,
        FatalError::Version(VersionError::NodeTooOld { version: V5, max_version: V4 })
    );
}

#[tokio::test(start_paused = true)]
async fn old_edge_joiner_and_replaced_disk_are_rejected() {
    let nodes = start_cluster([NEW_RELEASE; 3]).await;
    assert_rejected_as_too_old(&nodes, build_config(&nodes, EDGE_NODE, OLD_RELEASE)).await;

    let address = format_node_address(4);
    let join = Some(JoinConfig { contact: format_node_address(1), address: address.clone() });
    let config = Config { join, peers: [].into(), ..build_config(&nodes, 4, OLD_RELEASE) };
    assert_rejected_as_too_old(&nodes, config).await;
    // The request of a joining node whose handshake preceded the new version.
    let change =
        CatalogChange::Join { node: None, disk_id: 1, address, supported_versions: OLD_RELEASE };
    let error = nodes.get_node(1).change_catalog(change).await.unwrap_err().to_string();
    assert!(error.contains("supports at most version 4"), "{error}");
    assert_eq!(nodes.get_node(1).list_members().len(), 3);

    nodes.stop_node(3).await;
    nodes.simulation.as_ref().unwrap().wipe_disk(3);
    assert_rejected_as_too_old(&nodes, build_config(&nodes, 3, OLD_RELEASE)).await;
}

#[tokio::test(start_paused = true)]
async fn member_downgraded_before_it_stores_new_version_is_rejected() {
    let nodes = start_cluster([OLD_RELEASE; 3]).await;
    for node in 1..=3 {
        upgrade_node(&nodes, node).await;
    }
    nodes.wait_until_replicated().await;
    // Node 3 stays connected and reports its new maximum, but cannot store the next catalog.
    let disk = nodes.get_simulated_disk(3);
    assert_eq!(nodes.get_node(3).cluster_version(), V4);
    disk.set_latency(Duration::from_secs(3600));
    let has_risen = async || (nodes.get_node(1).cluster_version() == V5).then_some(());
    wait_until("the cluster version", has_risen).await;
    assert_eq!(nodes.get_node(3).cluster_version(), V4);
    disk.fail_after_operations(0);
    disk.set_latency(Duration::ZERO);
    nodes.stop_node(3).await;
    disk.simulate_power_loss();

    assert_rejected_as_too_old(&nodes, build_config(&nodes, 3, OLD_RELEASE)).await;
    start_node(&nodes, 3, NEW_RELEASE).await;
    wait_for_version(&nodes, V5).await;
    assert!(!nodes.has_logged("damaged"));
}

#[tokio::test]
async fn unsupported_stored_catalog_leaves_data_directory_unchanged() {
    let nodes = TestCluster::new(1);
    start_node(&nodes, 1, NEW_RELEASE).await;
    nodes.stop_node(1).await;
    let read_files = || {
        let paths = list_files_recursively(&nodes.data_dir(1)).into_iter();
        BTreeMap::from_iter(paths.map(|path| (path.clone(), fs::read(path).unwrap())))
    };
    let expected_files = read_files();
    assert_rejected_as_too_old(&nodes, build_config(&nodes, 1, OLD_RELEASE)).await;
    let config = build_config(&nodes, 1, ClusterVersion(6)..=ClusterVersion(7));
    let error = nodes.start_with_config(config).await.err().unwrap().to_string();
    assert!(error.contains("is 5, but this node needs at least version 6"), "{error}");
    assert!(read_files() == expected_files);
    start_node(&nodes, 1, NEW_RELEASE).await;
}
