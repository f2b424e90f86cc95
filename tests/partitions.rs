//! Tests that a stream with many partitions on many nodes is read as one ordered stream.

use std::collections::BTreeSet;

use braid_harness::Client;

use crate::fixture;
use crate::replies::{self, Partition, assert_entries_equal};
use crate::traffic::Traffic;

/// Asserts that each partition has between half and twice the mean number of entries.
#[track_caller]
fn assert_balanced(partitions: &[Partition], partition_count: usize, entry_count: usize) {
    assert_eq!(partitions.len(), partition_count);
    assert_eq!(
        partitions.iter().map(|partition| partition.entry_count).sum::<usize>(),
        entry_count
    );
    let allowed_range = entry_count / partition_count / 2..=entry_count / partition_count * 2;
    assert!(
        partitions.iter().all(|partition| allowed_range.contains(&partition.entry_count)),
        "uneven: {partitions:?}"
    );
}

async fn count_entries_by_partition(client: &mut Client, key: &str) -> Vec<usize> {
    replies::fetch_partitions(client, key)
        .await
        .unwrap()
        .iter()
        .map(|row| row.entry_count)
        .collect()
}

#[tokio::test]
async fn six_partitions_on_three_nodes_read_as_one_stream() {
    let cluster = fixture::start_cluster(3, &["--partitions", "6"]).await;
    let mut traffic = Traffic::start(&cluster.addresses(), "s").await;
    traffic.wait_for_progress(60).await;
    let written_entries =
        traffic.stop_and_verify(&mut cluster.nodes[0].connect().await.unwrap()).await;

    let mut client = cluster.nodes[1].connect().await.unwrap();
    client.run_command("XGROUP CREATE s second 0").await.unwrap();
    let second_group_entries = replies::drain_group(&mut client, "s", "second").await.unwrap();
    assert_entries_equal("a second group", &second_group_entries, &written_entries);

    let partitions = replies::fetch_partitions(&mut client, "s").await.unwrap();
    assert_balanced(&partitions, 6, written_entries.len());
    assert_eq!(
        partitions.iter().map(|partition| partition.shard).collect::<BTreeSet<_>>().len(),
        3
    );
    assert!(partitions.iter().all(|partition| partition.replicas.len() == 3));
}

#[tokio::test]
async fn equal_partition_keys_map_to_same_partition_on_every_node() {
    let cluster = fixture::start_cluster(3, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    client.run_command("BRAID.STREAM s PARTITIONS 6 PARTITION-BY user").await.unwrap();
    for node in &cluster.nodes {
        let mut client = node.connect().await.unwrap();
        for _ in 0..10 {
            client.run_command("XADD s * kind order user ann").await.unwrap();
        }
    }
    let mut counts = count_entries_by_partition(&mut client, "s").await;
    counts.sort_unstable();
    assert_eq!(counts, [0, 0, 0, 0, 0, 30]);
}

#[tokio::test]
async fn partition_by_preserves_total_order() {
    let cluster = fixture::start_cluster(3, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    client.run_command("BRAID.STREAM s PARTITIONS 6 PARTITION-BY user").await.unwrap();
    let mut traffic = Traffic::start(&cluster.addresses(), "s").await;
    traffic.wait_for_progress(20).await;
    let written_entries = traffic.stop_and_verify(&mut client).await;
    assert_balanced(
        &replies::fetch_partitions(&mut client, "s").await.unwrap(),
        6,
        written_entries.len(),
    );
}

#[tokio::test]
async fn partition_settings_can_change_under_load() {
    let cluster = fixture::start_cluster(3, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    let mut traffic = Traffic::start(&cluster.addresses(), "s").await;
    traffic.wait_for_progress(10).await;
    for change in ["PARTITIONS 8", "PARTITIONS 1", "PARTITIONS 5 PARTITION-BY user", "PARTITIONS 2"]
    {
        client.run_command(&format!("BRAID.STREAM s {change}")).await.unwrap();
        traffic.wait_for_progress(12).await;
    }
    let written_entries = traffic.stop_and_verify(&mut client).await;
    let counts = count_entries_by_partition(&mut client, "s").await;
    assert_eq!(counts.iter().sum::<usize>(), written_entries.len());
    assert_eq!(counts.iter().filter(|&&count| count > 0).count(), 8, "{counts:?}");
}

#[tokio::test]
async fn nodes_and_edge_serve_partitions_without_local_replica() {
    let cluster = fixture::start_cluster(5, &["--partitions", "5"]).await;
    let edge = fixture::start_edge(&cluster, 6, &["--partitions", "5"]).await;

    let mut traffic =
        Traffic::start(&[cluster.addresses(), vec![edge.resp_address]].concat(), "s").await;
    traffic.wait_for_progress(25).await;
    let mut client = edge.connect().await.unwrap();
    let written_entries = traffic.stop_and_verify(&mut client).await;

    let partitions = replies::fetch_partitions(&mut client, "s").await.unwrap();
    assert_balanced(&partitions, 5, written_entries.len());
    for node_id in 1..=5 {
        let replica_count =
            partitions.iter().filter(|partition| partition.replicas.contains(&node_id)).count();
        assert!(
            (1..5).contains(&replica_count),
            "node {node_id} has {replica_count} of {partitions:?}"
        );
    }
    assert!(!edge.data_dir.exists(), "an edge must not create a data directory");
}
