//! Cluster metrics, from this node's view of the cluster.

use braid_router::Status;
use metrics::gauge;

pub fn record_cluster_metrics(status: &Status) {
    let info_labels = [
        ("version", env!("CARGO_PKG_VERSION").to_owned()),
        ("cluster_id", status.cluster_id.clone()),
        ("node", status.this_node.to_string()),
    ];
    gauge!("braid_info", &info_labels).set(1);
    gauge!("braid_rebalance_steps").set(status.rebalancing.as_ref().map_or(0, |it| it.steps_left));
    for node in &status.nodes {
        gauge!("braid_node_reachable", "node" => node.id.to_string())
            .set(u8::from(node.is_reachable));
    }
    for shard in &status.shards {
        let id = shard.id.to_string();
        gauge!("braid_shard_leader", "shard" => id.clone()).set(shard.leader.map_or(0, |it| it.0));
        gauge!("braid_shard_term", "shard" => id.clone()).set(shard.term as f64);
        for (node, lag) in shard.replicas.iter().filter_map(|&(node, lag)| Some((node, lag?))) {
            gauge!("braid_replica_lag_entries", "shard" => id.clone(), "node" => node.to_string())
                .set(lag as f64);
        }
    }
}
