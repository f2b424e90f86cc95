//! Tests of `braid cluster recover` after shards lose two of their three replicas.

use std::fs;

use braid_harness::{Cluster, Node, Value, wait_until};

use crate::fixture::{self, assert_contains_all};
use crate::membership::{run_cluster_command, wait_for_placement};
use crate::protocol::assert_replies;
use crate::replica_identity::{add_entries, assert_entries, wait_for_log, wait_until_replicated};
use crate::replies::{fetch_partitions, read_stream};

/// Waits until the recovery plan of `node` rebuilds `shard_count` shards from surviving replicas.
/// Returns the plan's confirmation token.
pub async fn wait_for_recovery_token(cluster: &Cluster, node: &Node, shard_count: usize) -> String {
    let plan_wait = wait_until("the shards to lose their leaders", async || {
        let Ok(mut client) = node.connect().await else { return Ok(None) };
        let plan = client.run_command("BRAID.RECOVER").await?;
        let is_set = |group: &Value, name: &str| !group.get_field(name).unwrap().is_null();
        let groups = plan.get_field("groups")?.as_array()?;
        let shards = groups.iter().filter(|group| is_set(group, "shard"));
        let has_survivors = groups.iter().all(|group| is_set(group, "survivor"));
        Ok((has_survivors && shards.count() == shard_count).then_some(()))
    });
    plan_wait.await.unwrap();
    let error = run_cluster_command(cluster, node, "recover").unwrap_err();
    assert_contains_all(&error, &["nothing was changed", "--confirm"]);
    error.split_whitespace().last().unwrap().to_owned()
}

#[tokio::test]
async fn recovery_requires_confirmation_and_fences_lost_replicas() {
    let mut cluster = fixture::start_cluster(3, &["--partitions", "3"]).await;
    let output = run_cluster_command(&cluster, &cluster.nodes[0], "recover").unwrap();
    assert_contains_all(&output, &["no shard has lost its majority"]);
    let mut client = cluster.nodes[0].connect().await.unwrap();
    let mut entries = Vec::new();
    for _ in 0..9 {
        entries.extend(add_entries(&mut client, 10, 100).await);
    }
    wait_until_replicated(&cluster.nodes[0]).await;
    cluster.nodes[0].kill().unwrap();
    let mut majority_client = cluster.nodes[1].connect().await.unwrap();
    for _ in 0..9 {
        add_entries(&mut majority_client, 10, 100).await;
    }
    assert_replies(&mut majority_client, "SET lost 1 => +OK\nACL SETUSER lost on => +OK").await;
    cluster.kill_all().unwrap();

    cluster.nodes[0].start().unwrap();
    let survivor = &cluster.nodes[0];
    let token = wait_for_recovery_token(&cluster, survivor, 3).await;
    let error = run_cluster_command(&cluster, survivor, "recover --confirm 1234").unwrap_err();
    assert_contains_all(&error, &["does not match the current recovery plan"]);
    assert_eq!(wait_for_recovery_token(&cluster, survivor, 3).await, token);
    let output =
        run_cluster_command(&cluster, survivor, &format!("recover --confirm {token}")).unwrap();
    assert_contains_all(&output, &["catalog: rebuilt from node 1", "shard 2: rebuilt from node 1"]);
    let mut client = survivor.connect().await.unwrap();
    entries.extend(add_entries(&mut client, 10, 100).await);
    assert_entries(survivor, &entries).await;

    // Node 2 restarts with a longer log and a newer catalog, and node 3 with an empty disk.
    cluster.nodes[0].kill().unwrap();
    fs::remove_dir_all(&cluster.nodes[2].data_dir).unwrap();
    cluster.start_all().await.unwrap();
    wait_for_log(&cluster.nodes[1], "which was rebuilt without it").await;
    let mut client = cluster.nodes[1].connect().await.unwrap();
    assert_eq!(wait_for_placement(&mut client).await.concat().len(), 9);
    wait_until_replicated(&cluster.nodes[1]).await;
    cluster.nodes[0].kill().unwrap();
    assert_entries(&cluster.nodes[1], &entries).await;
    assert_replies(&mut client, "EXISTS lost => 0\nACL USERS => [\"default\"]").await;
}

#[tokio::test]
async fn online_recovery_keeps_connections_and_allows_removing_lost_nodes() {
    let mut cluster = fixture::start_cluster(3, &["--partitions", "3"]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    let mut entries = add_entries(&mut client, 100, 100).await;
    wait_until_replicated(&cluster.nodes[0]).await;
    cluster.nodes[1..].iter_mut().for_each(|node| node.kill().unwrap());

    let survivor = &cluster.nodes[0];
    let token = wait_for_recovery_token(&cluster, survivor, 3).await;
    let output =
        run_cluster_command(&cluster, survivor, &format!("recover --confirm {token}")).unwrap();
    assert_contains_all(&output, &["because their data was lost: 0"]);
    entries.extend(add_entries(&mut client, 100, 100).await);
    run_cluster_command(&cluster, survivor, "remove 2 --no-wait").unwrap();
    run_cluster_command(&cluster, survivor, "remove 3").unwrap();
    assert_eq!(wait_for_placement(&mut client).await, [[1], [1], [1]]);
    assert_entries(survivor, &entries).await;
}

#[tokio::test]
async fn recovery_drops_entries_missing_from_their_partition() {
    let mut cluster = fixture::start_cluster(4, &["--partitions", "4"]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    let mut entries = add_entries(&mut client, 1, 100).await;
    // Each shard is on three of the four nodes, so one shard has no replica on `current_index`.
    let initial_partitions = fetch_partitions(&mut client, "s").await.unwrap();
    let [current_index, stale_index] =
        [0, 1].map(|rank| initial_partitions[0].replicas[rank] as usize - 1);
    let lossy_partition = initial_partitions
        .iter()
        .position(|it| !it.replicas.contains(&(current_index as i64 + 1)))
        .unwrap();
    let mut client = cluster.nodes[current_index].connect().await.unwrap();
    wait_until_replicated(&cluster.nodes[current_index]).await;
    cluster.nodes[stale_index].kill().unwrap();
    for _ in 0..24 {
        entries.extend(add_entries(&mut client, 1, 100).await);
    }
    let lost_count = fetch_partitions(&mut client, "s").await.unwrap()[lossy_partition].entry_count
        - initial_partitions[lossy_partition].entry_count;
    assert!(lost_count > 0);
    for lost_index in (0..4).filter(|index| ![current_index, stale_index].contains(index)) {
        cluster.nodes[lost_index].kill().unwrap();
    }
    cluster.nodes[stale_index].start().unwrap();
    let is_restarted =
        async || Ok(cluster.nodes[stale_index].read_log().matches(" serves ").nth(1).map(drop));
    wait_until("the stale node to start", is_restarted).await.unwrap();

    let survivor = &cluster.nodes[stale_index];
    let token = wait_for_recovery_token(&cluster, survivor, 2).await;
    let output =
        run_cluster_command(&cluster, survivor, &format!("recover --confirm {token}")).unwrap();
    assert_contains_all(&output, &[&format!("because their data was lost: {lost_count}\n")]);
    let remaining_entries = read_stream(&mut client, "s").await.unwrap();
    assert_eq!(remaining_entries.len(), entries.len() - lost_count as usize);
    assert!(remaining_entries.iter().all(|entry| entries.contains(entry)));
}
