//! Tests of replica catch-up and disk space reclamation.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use braid_harness::{Client, Cluster, Node, wait_until};

use crate::fixture;
use crate::replies::{self, Entry, assert_entries_equal};
use crate::traffic::Traffic;

const MIB: u64 = 1 << 20;

/// Returns the bytes allocated under `path`. Files that are deleted concurrently count as empty.
fn measure_disk_usage(path: &Path) -> u64 {
    let own_bytes = path.metadata().map_or(0, |metadata| metadata.blocks() * 512);
    let children = std::fs::read_dir(path).into_iter().flatten().flatten();
    own_bytes + children.map(|child| measure_disk_usage(&child.path())).sum::<u64>()
}

/// Appends `mib` MiB to the stream `bulk`, and a small entry to `kept` after each MiB, so that the
/// two streams share segments. Returns the small entries.
async fn write_interleaved_streams(client: &mut Client, mib: u64) -> Vec<Entry> {
    let mut kept_entries = Vec::new();
    for iteration in 0..mib {
        let large_entries = vec![vec!["f".into(), "x".repeat(MIB as usize / 4)]; 4];
        replies::append_entries(client, "bulk", large_entries).await.unwrap();
        let small_entries = vec![vec!["round".into(), iteration.to_string()]];
        kept_entries.extend(replies::append_entries(client, "kept", small_entries).await.unwrap());
    }
    kept_entries
}

async fn wait_for_disk_usage(nodes: &[Node], max_mib: u64) {
    let measure_sizes_mib =
        || nodes.iter().map(|node| measure_disk_usage(&node.data_dir) / MIB).collect::<Vec<_>>();
    let reclamation_wait = wait_until("disk space to be reclaimed", async || {
        Ok(measure_sizes_mib().iter().all(|&size| size <= max_mib).then_some(()))
    });
    reclamation_wait
        .await
        .unwrap_or_else(|error| panic!("{error}; the nodes use {:?} MiB", measure_sizes_mib()));
}

/// Whether every shard's leader reports three replicas, each with a lag of zero.
pub async fn has_no_lag(client: &mut Client) -> Result<bool> {
    let mut lags = Vec::new();
    let status = client.run_command("BRAID.CLUSTER").await?;
    let shards = status.get_field("shards")?.as_array()?;
    for shard in shards {
        for replica in shard.get_field("replicas")?.as_array()? {
            lags.push(replica.get_field("lag")?.as_integer().ok());
        }
    }
    Ok(lags.len() == 3 * shards.len()
        && shards.len() >= 3
        && lags.iter().all(|&lag| lag == Some(0)))
}

pub async fn start_and_catch_up(cluster: &mut Cluster) {
    cluster.start_all().await.unwrap();
    let mut client = cluster.nodes[0].connect().await.unwrap();
    let catch_up_wait = wait_until("every replica to catch up", async || {
        Ok(has_no_lag(&mut client).await?.then_some(()))
    });
    catch_up_wait.await.unwrap();
}

#[tokio::test]
async fn trim_reclaims_disk_space_and_lagging_replica_catches_up() {
    let mut cluster = fixture::start_cluster(3, &["--partitions", "3"]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    client.run_command("XGROUP CREATE kept readers 0 MKSTREAM").await.unwrap();
    let mut kept_entries = write_interleaved_streams(&mut client, 48).await;
    cluster.nodes[2].kill().unwrap();
    kept_entries.extend(write_interleaved_streams(&mut client, 96).await);
    client.run_command("XREADGROUP GROUP readers one COUNT 100 STREAMS kept >").await.unwrap();
    assert!(measure_disk_usage(&cluster.nodes[0].data_dir) >= 144 * MIB);

    client.run_command("XTRIM bulk MAXLEN 2").await.unwrap();
    let bulk_entries = replies::read_stream(&mut client, "bulk").await.unwrap();
    // Once the peers store less than the stopped node missed, it cannot catch up from their logs.
    wait_for_disk_usage(&cluster.nodes[..2], 48).await;
    start_and_catch_up(&mut cluster).await;
    wait_for_disk_usage(&cluster.nodes, 48).await;

    cluster.kill_all().unwrap();
    for node in &mut cluster.nodes[1..] {
        node.start().unwrap();
    }
    cluster.nodes[2].wait_until_ready().await.unwrap();
    let mut client = cluster.nodes[2].connect().await.unwrap();
    assert_entries_equal(
        "kept",
        &replies::read_stream(&mut client, "kept").await.unwrap(),
        &kept_entries,
    );
    assert!(replies::read_stream(&mut client, "bulk").await.unwrap() == bulk_entries);
    assert_eq!(
        replies::fetch_pending_entries(&mut client, "kept", "readers").await.unwrap().len(),
        100
    );
    let undelivered_entries = replies::drain_group(&mut client, "kept", "readers").await.unwrap();
    assert_entries_equal(
        "the group's undelivered entries",
        &undelivered_entries,
        &kept_entries[100..],
    );
}

#[tokio::test]
async fn deleting_list_frees_quota_and_disk_space() {
    let cluster = fixture::start_cluster(1, &["--max-disk-mib", "256"]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    let item = "x".repeat(950);
    let command = [&["RPUSH", "list"][..], &[item.as_str(); 1000]].concat();
    // 145 MiB of items. Their second copy in the log can briefly exceed the quota.
    for _ in 0..160 {
        let push_wait = wait_until("the log to be purged", async || {
            Ok(client.send_command(&command).await?.into_result().ok())
        });
        push_wait.await.unwrap();
    }
    client.run_command("DEL list").await.unwrap();
    wait_for_disk_usage(&cluster.nodes, 24).await;
    client.send_command(&command).await.unwrap().into_result().unwrap();
}

#[tokio::test]
async fn data_survives_rolling_replacement_of_all_disks() {
    let mut cluster = fixture::start_cluster(3, &["--partitions", "6"]).await;
    let mut traffic = Traffic::start(&cluster.addresses(), "s").await;
    traffic.wait_for_progress(15).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    let written_entries = traffic.stop_and_verify(&mut client).await;
    let pending = replies::fetch_pending_entries(&mut client, "s", "workers").await.unwrap();

    for index in 0..3 {
        cluster.nodes[index].kill().unwrap();
        std::fs::remove_dir_all(&cluster.nodes[index].data_dir).unwrap();
        start_and_catch_up(&mut cluster).await;
    }
    let mut client = cluster.nodes[0].connect().await.unwrap();
    assert_entries_equal(
        "XRANGE",
        &replies::read_stream(&mut client, "s").await.unwrap(),
        &written_entries,
    );
    assert_eq!(replies::fetch_pending_entries(&mut client, "s", "workers").await.unwrap(), pending);
}
