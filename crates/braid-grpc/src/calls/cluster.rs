//! The `GetCluster` call.

use braid_api::v1::node::State;
use braid_api::v1::{Cluster, GetClusterRequest, Node, Rebalancing, Replica, Shard};

use crate::context::CallContext;
use crate::status::Result;

pub async fn get_cluster(context: CallContext, _: GetClusterRequest) -> Result<Cluster> {
    let status = context.router.get_status().await?;
    let nodes = status.nodes.into_iter().map(|node| {
        let state = State::from_str_name(&format!("STATE_{}", node.state.as_str().to_uppercase()));
        Node {
            id: node.id.0,
            peer_address: node.peer_address,
            reachable: node.is_reachable,
            zone: node.zone.unwrap_or_default(),
            state: state.unwrap_or_default().into(),
        }
    });
    let shards = status.shards.into_iter().map(|shard| Shard {
        id: shard.id.0.into(),
        leader: shard.leader.map(|node| node.0),
        term: shard.term,
        applied: shard.applied.0,
        replicas: shard.replicas.iter().map(|&(node, lag)| Replica { node: node.0, lag }).collect(),
    });
    Ok(Cluster {
        id: status.cluster_id,
        node: status.this_node.0,
        nodes: nodes.collect(),
        shards: shards.collect(),
        rebalancing: (status.rebalancing)
            .map(|it| Rebalancing { steps_left: it.steps_left, activity: it.activity }),
    })
}
