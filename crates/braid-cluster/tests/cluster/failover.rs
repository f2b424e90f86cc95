//! Tests leader crashes, network partitions, leadership transfers and node restarts.

use std::sync::Arc;

use braid_cluster::{CallError, Shards};
use braid_protocol::NodeId;

use crate::harness::{TestCluster, format_node_address, run_with_timeout, wait_until};
use crate::stream::TestStream;

#[tokio::test]
async fn write_survives_crash_of_each_leader() {
    let nodes = TestCluster::start_new(3).await;
    for (leader, follower) in [(1, 2), (2, 3), (3, 1)] {
        let (client, shard) = (nodes.get_node(follower), nodes.wait_for_led_shard(leader).await);
        let mut stream = TestStream::open(&*client, shard).await;
        stream.append_entry(&*client, 100).await;
        tokio::join!(stream.append_entry(&*client, 100), nodes.stop_node(leader));
        stream.append_entry(&*client, 100).await;
        stream.assert_readable(&*client).await;
        stream.assert_replicated(&*nodes.start_node(leader).await).await;
    }
}

#[tokio::test]
async fn partitioned_leader_is_replaced_and_serves_no_stale_read() {
    let nodes = TestCluster::start_new(3).await;
    let shard = nodes.wait_for_led_shard(1).await;
    let (old_leader, follower) = (nodes.get_node(1), nodes.get_node(2));
    let mut stream = TestStream::open(&*old_leader, shard).await;
    stream.append_entry(&*old_leader, 100).await;

    nodes.network.partitioned.lock().insert(format_node_address(1));
    let write = old_leader.propose(shard, Arc::new(stream.build_next_proposal(7)));
    let read = old_leader.query(shard, Arc::new(stream.build_full_range_query()));
    let (write, read) =
        run_with_timeout("the calls to complete", async { tokio::join!(write, read) }).await;
    assert!(write.is_err() && read.is_err(), "{write:?} {read:?}");
    stream.append_entry(&*follower, 100).await;
    assert!(old_leader.query(shard, Arc::new(stream.build_full_range_query())).await.is_err());

    nodes.network.partitioned.lock().clear();
    stream.assert_replicated(&*old_leader).await;
    nodes.wait_for_led_shard(1).await;
}

#[tokio::test]
async fn proposals_are_rejected_until_majority_is_restored() {
    let nodes = TestCluster::start_new(3).await;
    let (client, shard) = (nodes.get_node(1), nodes.wait_for_led_shard(1).await);
    let mut stream = TestStream::open(&*client, shard).await;
    tokio::join!(nodes.stop_node(2), nodes.stop_node(3));
    wait_until("the leader to detect the quorum loss", async || {
        client.leader(shard).is_none().then_some(())
    })
    .await;
    let result = client.propose(shard, Arc::new(stream.build_next_proposal(7))).await;
    assert_eq!(result, Err(CallError::NoLeader));

    nodes.start_node(3).await;
    stream.append_entry(&*client, 100).await;
    stream.assert_readable(&*nodes.get_node(3)).await;
}

#[tokio::test]
async fn node_keeps_serving_after_leadership_transfer() {
    let nodes = TestCluster::start_new(3).await;
    let (old_leader, shard) = (nodes.get_node(1), nodes.wait_for_led_shard(1).await);
    nodes.wait_until_replicated().await;
    let mut stream = TestStream::open(&*old_leader, shard).await;
    tokio::join!(stream.append_entry(&*old_leader, 100), old_leader.transfer_leadership());
    let get_new_leader = async || old_leader.leader(shard).filter(|&leader| leader != NodeId(1));
    wait_until("another leader", get_new_leader).await;
    stream.append_entry(&*old_leader, 100).await;
    nodes.stop_node(1).await;
    stream.assert_readable(&*nodes.get_node(2)).await;
}

#[tokio::test]
async fn data_survives_full_cluster_restart() {
    for node_count in [1, 3] {
        let nodes = TestCluster::start_new(node_count).await;
        let cluster_id = nodes.get_node(1).get_status().await.cluster_id;
        let mut streams = TestStream::open_per_shard(&*nodes.get_node(1)).await;
        for _ in 0..2 {
            for stream in &mut streams {
                stream.append_entry(&*nodes.get_node(1), 1000).await;
            }
            nodes.stop_all().await;
            nodes.start_all().await;
            for stream in &streams {
                stream.assert_readable(&*nodes.get_node(node_count)).await;
            }
        }
        assert_eq!(nodes.get_node(1).get_status().await.cluster_id, cluster_id);
    }
}
