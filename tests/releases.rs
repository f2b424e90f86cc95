//! Tests compatibility with the data directories and archives that `releases/record.sh` records.

use std::fs;
use std::path::Path;
use std::process::Command;

use braid_harness::{Cluster, Node};

use crate::fixture::{self, assert_contains_all, run_braid_command};
use crate::protocol::assert_replies;

const VERSIONS: [&str; 1] = ["0.1.0"];

fn unpack_fixture(version: &str, directory: &Path) {
    let tarball = format!("{}/../../tests/releases/{version}.tar.gz", env!("CARGO_MANIFEST_DIR"));
    fs::create_dir_all(directory).unwrap();
    let status = Command::new("tar").args(["-xzf", &tarball]).current_dir(directory).status();
    assert!(status.unwrap().success(), "cannot unpack {tarball}");
}

/// Sends the commands in `{name}.commands` to `node`, and asserts the bytes in `{name}.replies`.
async fn assert_recorded_replies(node: &Node, directory: &Path, name: &str) {
    let commands = fs::read_to_string(directory.join(format!("{name}.commands"))).unwrap();
    let replies = fs::read(directory.join(format!("{name}.replies"))).unwrap();
    let mut client = node.connect().await.unwrap();
    client.queue_bytes(commands.as_bytes());
    client.flush().await.unwrap();
    let mut remaining = &replies[..];
    for command in commands.lines() {
        let actual = client.read_raw_reply().await.unwrap();
        let expected = remaining.split_off(..actual.len().min(remaining.len())).unwrap();
        let [actual, expected] = [&actual, expected].map(|it| it.escape_ascii().to_string());
        assert_eq!(actual, expected, "reply of node {} to {command}", node.id);
    }
    assert!(remaining.is_empty(), "{name}.replies has more replies than there are commands");
}

async fn assert_recorded_reads(cluster: &Cluster) {
    for node in &cluster.nodes {
        for name in ["key-reads", "cluster-reads"] {
            assert_recorded_replies(node, cluster.sandbox.path(), name).await;
        }
    }
}

#[tokio::test]
async fn released_data_directories_keep_data_and_users_across_restarts_and_drain() {
    for version in VERSIONS {
        let mut cluster = fixture::configure_cluster(3, &[]).await;
        cluster.nodes[2].join_address = Some(cluster.nodes[0].peer_address);
        unpack_fixture(version, cluster.sandbox.path());

        // The second start reads the files that the current version wrote during the first.
        for start_index in 0..2 {
            cluster.start_all().await.unwrap();
            assert_recorded_reads(&cluster).await;
            for node in &cluster.nodes {
                // No recorded read uses database 1.
                let length = start_index * 3 + node.id;
                let script = format!(
                    "SELECT 1 => +OK
                     XADD new {length}-1 n 1 => \"{length}-1\"
                     XLEN new => {length}"
                );
                assert_replies(&mut node.connect().await.unwrap(), &script).await;
            }
            cluster.kill_all().unwrap();
        }

        cluster.start_all().await.unwrap();
        let drain_args = format!("cluster drain 1 --resp {}", cluster.nodes[1].resp_address);
        assert_contains_all(
            &run_braid_command(&cluster.sandbox, &drain_args).unwrap(),
            &["node 1 is drained"],
        );
        assert_recorded_reads(&cluster).await;
        cluster.nodes[0].kill().unwrap();
        assert_recorded_replies(&cluster.nodes[2], cluster.sandbox.path(), "writes").await;
        let mut client = cluster.nodes[2].connect().await.unwrap();
        assert_replies(&mut client, "AUTH user-logged wrong => -WRONGPASS...").await;
    }
}

#[tokio::test]
async fn released_archives_import_with_recorded_replies() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let node = &cluster.nodes[0];
    for version in VERSIONS {
        let directory = cluster.sandbox.path().join(version);
        unpack_fixture(version, &directory);
        for archive in ["archive.jsonl", "archive.jsonl.gz"] {
            node.connect().await.unwrap().run_command("FLUSHALL").await.unwrap();
            let import_args = format!("import {version}/{archive} --resp {}", node.resp_address);
            run_braid_command(&cluster.sandbox, &import_args).unwrap();
            for name in ["key-reads", "writes"] {
                assert_recorded_replies(node, &directory, name).await;
            }
        }
    }
}
