//! Tests a rolling upgrade to a build that has a newer cluster version and one more command.

use std::os::unix::fs::symlink;

use braid_harness::{Cluster, Node, wait_until};
use braid_protocol::ClusterVersion;

use crate::fixture::{self, assert_contains_all};
use crate::traffic::Traffic;

const OLD_VERSION: i64 = ClusterVersion::MAX.0 as i64;

async fn fetch_cluster_version(node: &Node) -> anyhow::Result<i64> {
    node.connect().await?.run_command("BRAID.CLUSTER").await?.get_field("version")?.as_integer()
}

async fn run_new_command(node: &Node, key: &str) -> anyhow::Result<i64> {
    node.connect().await?.run_command(&format!("BRAID.TOUCH {key}")).await?.as_integer()
}

#[tokio::test]
#[ignore = "needs a second build: run `cargo xtask upgrade`"]
async fn rolling_upgrade_causes_no_errors_and_enables_new_command() {
    let next_binary = std::env::var_os("BRAID_NEXT_BINARY").expect("BRAID_NEXT_BINARY is not set");
    let directory = tempfile::tempdir().unwrap();
    let installed_binary = directory.path().join("braid");
    let install_binary = |binary: &std::path::Path| {
        let staged_link = directory.path().join("braid.new");
        symlink(binary, &staged_link).unwrap();
        std::fs::rename(staged_link, &installed_binary).unwrap();
    };
    install_binary(fixture::get_braid_path());
    let mut cluster = Cluster::start(&installed_binary, 3, &["--partitions", "6"]).await.unwrap();
    let error = run_new_command(&cluster.nodes[0], "s0").await.unwrap_err();
    assert_contains_all(&format!("{error:#}"), &["unknown command"]);

    install_binary(next_binary.as_ref());
    for target in 0..3 {
        assert_eq!(fetch_cluster_version(&cluster.nodes[0]).await.unwrap(), OLD_VERSION);
        for upgraded_node in &cluster.nodes[..target] {
            let error = run_new_command(upgraded_node, "s0").await.unwrap_err();
            assert_contains_all(&format!("{error:#}"), &["ERR", "cluster version"]);
        }
        let mut other_addresses = cluster.addresses();
        other_addresses.remove(target);
        let mut traffic = Traffic::start(&other_addresses, &format!("s{target}")).await;
        traffic.wait_for_progress(8).await;
        assert!(cluster.nodes[target].terminate().await.unwrap().success());
        traffic.wait_for_progress(16).await;
        cluster.start_all().await.unwrap();
        if target == 2 {
            for node in &cluster.nodes {
                let is_raised = async || {
                    Ok((fetch_cluster_version(node).await? == OLD_VERSION + 1).then_some(()))
                };
                wait_until("the cluster version to rise", is_raised).await.unwrap();
            }
        }
        traffic.wait_for_progress(50).await;
        traffic.stop_and_verify(&mut cluster.nodes[target].connect().await.unwrap()).await;
    }
    for node in &cluster.nodes {
        assert_eq!(run_new_command(node, "s0").await.unwrap(), 1);
        assert_eq!(run_new_command(node, "missing").await.unwrap(), 0);
    }

    // The old build rejects the upgraded data directory, and leaves it usable.
    assert!(cluster.nodes[0].terminate().await.unwrap().success());
    install_binary(fixture::get_braid_path());
    assert_contains_all(&fixture::get_startup_error(&mut cluster.nodes[0]).await, &["version"]);
    install_binary(next_binary.as_ref());
    cluster.start_all().await.unwrap();
    assert_eq!(run_new_command(&cluster.nodes[0], "s2").await.unwrap(), 1);
}
