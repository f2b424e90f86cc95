//! Tests that a replica that has lost acknowledged state is never treated as up to date.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use braid_harness::{Client, Cluster, Node, wait_until};

use crate::fixture::{self, assert_contains_all};
use crate::membership::{join_node, run_cluster_command, wait_for_placement};
use crate::recovery::wait_for_recovery_token;
use crate::replies::{self, Entry, assert_entries_equal};

pub async fn add_entries(client: &mut Client, count: usize, value_bytes: usize) -> Vec<Entry> {
    let build_fields = |number: usize| vec![number.to_string(), "x".repeat(value_bytes)];
    replies::append_entries(client, "s", (0..count).map(build_fields).collect()).await.unwrap()
}

pub async fn assert_entries(node: &Node, expected: &[Entry]) {
    let mut client = node.connect().await.unwrap();
    assert_entries_equal(
        "XRANGE",
        &replies::read_stream(&mut client, "s").await.unwrap(),
        expected,
    );
}

pub async fn wait_for_log(node: &Node, text: &str) {
    let log_wait = wait_until(text, async || Ok(node.read_log().contains(text).then_some(())));
    log_wait.await.unwrap_or_else(|error| panic!("{error}\n{}", node.read_log()));
}

/// Waits until `node` reports that every shard has three voters with no lag.
pub async fn wait_until_replicated(node: &Node) {
    let replication_wait = wait_until("every replica to catch up", async || {
        let Ok(mut client) = node.connect().await else { return Ok(None) };
        Ok(crate::disk::has_no_lag(&mut client).await.unwrap_or(false).then_some(()))
    });
    replication_wait.await.unwrap_or_else(|error| panic!("{error}\n{}", node.read_log()));
}

/// Copies `directory` to a sibling directory, and returns the path of the copy.
fn copy_directory(directory: &Path) -> PathBuf {
    let copy = directory.with_extension("copy");
    fs::create_dir(&copy).unwrap();
    for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), copy.join(entry.file_name())).unwrap();
    }
    copy
}

fn restore_directory(copy: &Path, directory: &Path) {
    fs::remove_dir_all(directory).unwrap();
    fs::rename(copy, directory).unwrap();
}

/// Starts one node, appends entries, and then joins two more nodes. Returns the entries.
async fn scale_out_from_one_node(cluster: &mut Cluster, value_bytes: usize) -> Vec<Entry> {
    cluster.nodes[0].peers.clear();
    cluster.start_all().await.unwrap();
    let mut client = cluster.nodes[0].connect().await.unwrap();
    let mut entries = Vec::new();
    for _ in 0..40 {
        entries.extend(add_entries(&mut client, 10, value_bytes).await);
    }
    for id in [2, 3] {
        let new_node = join_node(cluster, id, &[]).await;
        cluster.nodes.push(new_node);
    }
    assert_eq!(wait_for_placement(&mut client).await.concat().len(), 9);
    entries
}

#[tokio::test]
async fn reassigned_replica_does_not_elect_itself_during_log_replay() {
    let mut cluster = fixture::configure_cluster(1, &[]).await;
    let entries = scale_out_from_one_node(&mut cluster, 64 << 10).await;
    run_cluster_command(&cluster, &cluster.nodes[1], "drain 1").unwrap();
    let mut client = cluster.nodes[0].connect().await.unwrap();
    wait_for_placement(&mut client).await;
    run_cluster_command(&cluster, &cluster.nodes[1], "keep 1").unwrap();
    let replay_wait = wait_until("node 1 to apply the start of shard 0's log", async || {
        let digests = client.run_command("BRAID.DIGEST").await?;
        let Some(first_shard) = digests.as_array()?.first() else { return Ok(None) };
        Ok((first_shard.get_field("applied")?.as_integer()? > 0).then_some(()))
    });
    replay_wait.await.unwrap();

    cluster.nodes[1..].iter_mut().for_each(|node| node.kill().unwrap());
    wait_for_log(&cluster.nodes[0], "has no leader and no available majority").await;
    cluster.start_all().await.unwrap();
    wait_for_placement(&mut client).await;
    for node in &cluster.nodes {
        assert_entries(node, &entries).await;
    }
}

/// Appends entries, and then rolls node 2 back to an earlier copy, so that only node 1 has them.
/// Returns the entries, and leaves all nodes stopped.
async fn roll_back_second_node(cluster: &mut Cluster, is_third_node_running: bool) -> Vec<Entry> {
    wait_until_replicated(&cluster.nodes[0]).await;
    if !is_third_node_running {
        cluster.nodes[2].kill().unwrap();
    }
    cluster.nodes[1].terminate().await.unwrap();
    let copy = copy_directory(&cluster.nodes[1].data_dir);
    cluster.nodes[1].start().unwrap();
    cluster.nodes[1].wait_until_ready().await.unwrap();
    if is_third_node_running {
        wait_until_replicated(&cluster.nodes[2]).await;
        cluster.nodes[2].terminate().await.unwrap();
    }
    let entries = add_entries(&mut cluster.nodes[0].connect().await.unwrap(), 1000, 10).await;
    cluster.kill_all().unwrap();
    restore_directory(&copy, &cluster.nodes[1].data_dir);
    entries
}

#[tokio::test]
async fn rolled_back_node_does_not_vote_and_is_repaired() {
    let mut cluster = fixture::start_cluster(3, &[]).await;
    let entries = roll_back_second_node(&mut cluster, true).await;
    cluster.nodes[1..].iter_mut().for_each(|node| node.start().unwrap());
    wait_for_log(&cluster.nodes[1], "was rolled back to an older copy").await;
    wait_for_log(&cluster.nodes[1], "waiting for the other replicas").await;
    assert!(!cluster.nodes[2].is_ready().await.unwrap());

    cluster.start_all().await.unwrap();
    wait_until_replicated(&cluster.nodes[1]).await;
    wait_for_log(&cluster.nodes[1], "deleted the damaged data").await;
    assert!(!cluster.nodes[1].data_dir.join("damaged-1").exists());
    cluster.nodes[0].kill().unwrap();
    assert_entries(&cluster.nodes[1], &entries).await;
}

#[tokio::test]
async fn replica_exits_instead_of_truncating_committed_entries() {
    let mut cluster = fixture::start_cluster(3, &[]).await;
    let entries = roll_back_second_node(&mut cluster, false).await;
    cluster.nodes[1..].iter_mut().for_each(|node| node.start().unwrap());
    cluster.nodes[2].wait_until_ready().await.unwrap();
    cluster.nodes[1].kill().unwrap();

    // Nodes 1 and 3 have committed different entries, so whichever loses an election must exit.
    cluster.nodes[0].start().unwrap();
    let has_conflict =
        |node: &Node| node.read_log().contains("is committed on this node, but the leader");
    let conflict_wait =
        wait_until("a conflict", async || Ok(cluster.nodes.iter().position(has_conflict)));
    let stopped_index = conflict_wait.await.unwrap();
    assert_eq!(cluster.nodes[stopped_index].wait_for_exit().await.unwrap().code(), Some(1));
    // The other node may also have exited, after losing the election of a different shard.
    if cluster.nodes[2 - stopped_index].kill().is_err() {
        cluster.nodes[2 - stopped_index].wait_for_exit().await.unwrap();
    }

    // Recover from node 1, whose files still contain its committed entries.
    cluster.nodes[0].start().unwrap();
    let token = wait_for_recovery_token(&cluster, &cluster.nodes[0], 3).await;
    run_cluster_command(&cluster, &cluster.nodes[0], &format!("recover --confirm {token}"))
        .unwrap();
    assert_entries(&cluster.nodes[0], &entries).await;
}

#[tokio::test]
async fn node_repairs_damaged_data_without_supervisor() {
    let mut cluster = fixture::start_cluster(3, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    let first_entry = vec![vec!["f".into(), "the damaged value".into()]];
    let mut entries = replies::append_entries(&mut client, "s", first_entry).await.unwrap();
    // Overflow the cache of recent batches, so that the first entry is read from disk.
    for _ in 0..40 {
        entries.extend(add_entries(&mut client, 1, 1 << 20).await);
    }
    wait_until_replicated(&cluster.nodes[2]).await;
    for path in fs::read_dir(&cluster.nodes[2].data_dir).unwrap().map(|it| it.unwrap().path()) {
        let contents = fs::read(&path).unwrap_or_default();
        if let Some(offset) = memchr::memmem::find(&contents, b"the damaged value") {
            let file = fs::File::options().write(true).open(path).unwrap();
            file.write_all_at(b"T", offset as u64).unwrap();
        }
    }
    // The reply is fetched from a peer, unless the scrubber has already triggered the restart.
    let mut reader = cluster.nodes[2].connect().await.unwrap();
    if let Ok(reply) = reader.run_command("XRANGE s - + COUNT 1").await {
        assert_eq!(replies::parse_range_reply(&reply).unwrap(), entries[..1]);
    }
    wait_for_log(&cluster.nodes[2], "deleted the damaged data").await;
    assert_contains_all(
        &cluster.nodes[2].read_log(),
        &["is damaged at offset", "restarting to repair"],
    );
    cluster.nodes[0].kill().unwrap();
    assert_entries(&cluster.nodes[2], &entries).await;
}

#[tokio::test]
async fn bootstrap_node_rejoins_cluster_after_disk_loss() {
    let mut cluster = fixture::configure_cluster(1, &[]).await;
    let entries = scale_out_from_one_node(&mut cluster, 10).await;
    cluster.nodes[0].kill().unwrap();
    fs::remove_dir_all(&cluster.nodes[0].data_dir).unwrap();
    cluster.start_all().await.unwrap();
    assert_entries(&cluster.nodes[0], &entries).await;
    wait_until_replicated(&cluster.nodes[0]).await;
    assert_eq!(cluster.nodes[0].read_log().matches("bootstrapping cluster").count(), 1);
}

#[tokio::test]
async fn rebootstrapped_node_exits_when_original_cluster_restarts() {
    let mut cluster = fixture::configure_cluster(1, &[]).await;
    let entries = scale_out_from_one_node(&mut cluster, 10).await;
    cluster.kill_all().unwrap();
    fs::remove_dir_all(&cluster.nodes[0].data_dir).unwrap();
    cluster.nodes[0].start().unwrap();
    cluster.nodes[0].wait_until_ready().await.unwrap();

    // Restart without `--join`, which would reject a seed node from another cluster.
    let peers = std::collections::BTreeMap::from_iter(
        cluster.nodes.iter().map(|it| (it.id, it.peer_address)),
    );
    for node in &mut cluster.nodes[1..] {
        (node.join_address, node.peers) = (None, peers.clone());
        node.start().unwrap();
    }
    assert!(!cluster.nodes[0].wait_for_exit().await.unwrap().success());
    assert_contains_all(
        &fixture::get_startup_error(&mut cluster.nodes[0]).await,
        &["belong to another cluster"],
    );
    assert_entries(&cluster.nodes[1], &entries).await;
}
