//! Tests the detection of a replica whose state has diverged although its checksums are valid.

use std::sync::Arc;
use std::time::Duration;

use braid_cluster::{Config, Shards};
use braid_protocol::{NodeId, ShardId};
use braid_state_machine::Store;
use braid_storage::{Options, RaftGroupId, RealDisk, Storage};
use futures_util::future::join_all;

use crate::harness::{TestCluster, wait_until};
use crate::repair::disable_log_retention;
use crate::stream::TestStream;

/// Adds a row to a stopped node's checkpoint, to simulate memory corruption. Returns `false` if
/// `shard` has no checkpoint yet.
fn insert_divergent_row(nodes: &TestCluster, node: u32, shard: ShardId) -> bool {
    let disk = Arc::new(RealDisk::new(nodes.data_dir(node)));
    let storage = Storage::open(disk, Options::new(NodeId(node), 0)).unwrap();
    let (_, mut state) = storage.open_group(RaftGroupId::Shard(shard)).unwrap();
    let Some(applied) = state.applied().cloned() else { return false };
    state.put(b"\xff stray", "row".into()).unwrap();
    state.set_applied(applied.index, applied.meta);
    state.freeze().write().unwrap().is_some()
}

#[tokio::test]
async fn only_diverged_replica_is_replaced() {
    let mut nodes = TestCluster::new(3);
    nodes.configure_storage = disable_log_retention;
    let start_node = async |node: u32| {
        let comparison_interval = Duration::from_millis(300);
        nodes
            .start_with_config(Config { comparison_interval, ..nodes.build_config(node) })
            .await
            .unwrap()
    };
    join_all([1, 2, 3].map(&start_node)).await;
    let shard = nodes.wait_for_led_shard(1).await;
    let mut stream = TestStream::open(&*nodes.get_node(1), shard).await;
    wait_until("a checkpoint to modify", async || {
        stream.append_entry(&*nodes.get_node(1), 100).await;
        stream.assert_replicated(&*nodes.get_node(3)).await;
        tokio::time::sleep(Duration::from_millis(300)).await;
        nodes.stop_node(3).await;
        assert!(!nodes.has_logged("differ at entry"));
        let is_changed = insert_divergent_row(&nodes, 3, shard);
        start_node(3).await;
        is_changed.then_some(())
    })
    .await;

    let expected_log = format!("this node's replica of shard {shard} differs from a majority");
    wait_until("the replica replacement", async || nodes.has_logged(&expected_log).then_some(()))
        .await;
    let digests = wait_until("the replicas to apply the same entries", async || {
        let digests =
            join_all(nodes.list_running_nodes().iter().map(|node| node.compute_digests()))
                .await
                .concat();
        let digests: Vec<_> = digests.into_iter().filter(|it| it.shard == shard).collect();
        (digests.len() == 3 && digests.iter().all(|it| it.applied == digests[0].applied))
            .then_some(digests)
    });
    assert!(digests.await.array_windows().all(|[first, second]| first == second));
    nodes.wait_until_replicated().await;
    nodes.stop_node(1).await;
    stream.append_entry(&*nodes.get_node(3), 100).await;
    stream.assert_replicated(&*nodes.get_node(3)).await;
}
