//! Builds the cluster status as observed by one node.

use braid_protocol::NodeId;

use crate::catalog::{Catalog, Decommission, balance};
use crate::node::Node;
use crate::{ClusterStatus, NodeState, NodeStatus, RebalancingStatus, ShardStatus, controller};

pub(crate) fn build_cluster_status(
    node: &Node,
    this_node: NodeId,
    shards: Vec<ShardStatus>,
) -> ClusterStatus {
    let catalog = node.catalog();
    let nodes = catalog.iter().flat_map(|catalog| {
        catalog.members.iter().map(|(&id, member)| NodeStatus {
            id,
            peer_address: (node.peers.get_dial_address(id).filter(|_| node.peers.is_up(id)))
                .unwrap_or_else(|| node.config.peers.get(&id).unwrap_or(&member.address).clone()),
            is_reachable: node.peers.is_up(id),
            zone: catalog.membership.zones.get(&id).cloned(),
            state: get_node_state(catalog, id),
            max_version: node.peers.inspect_node(id, |identity, _| identity.max_version),
        })
    });
    let edge_versions = catalog
        .iter()
        .flat_map(|catalog| catalog.members.keys())
        .filter_map(|&id| node.peers.inspect_node(id, |_, status| status.edge_max_version)?);
    ClusterStatus {
        cluster_id: catalog.as_ref().map(|it| it.cluster_id.to_string()).unwrap_or_default(),
        cluster_version: node.peers.cluster_version(),
        edge_max_version: edge_versions.min(),
        this_node,
        nodes: nodes.collect(),
        shards,
        rebalancing: catalog.as_ref().and_then(|catalog| build_rebalancing_status(node, catalog)),
    }
}

fn get_node_state(catalog: &Catalog, node: NodeId) -> NodeState {
    match catalog.membership.decommissions.get(&node) {
        None => NodeState::Active,
        Some(Decommission::Remove) => NodeState::Removing,
        Some(Decommission::Drain) if catalog.iter_groups_on_node(node).next().is_some() => {
            NodeState::Draining
        }
        Some(Decommission::Drain) => NodeState::Drained,
    }
}

fn build_rebalancing_status(node: &Node, catalog: &Catalog) -> Option<RebalancingStatus> {
    let (steps_left @ 1.., current_move) =
        (balance::count_remaining_steps(catalog), catalog.membership.current_move)
    else {
        return None;
    };
    let activity = match (controller::find_blocking_node(catalog, &node.peers), current_move) {
        (Some(down_node), _) if !node.peers.is_up(down_node) => {
            format!("waiting for node {down_node}, which is down")
        }
        (_, Some(step)) => step.to_string(),
        (Some(lagging_node), None) => format!("waiting for node {lagging_node} to catch up"),
        (None, None) => "planning the next step".to_owned(),
    };
    Some(RebalancingStatus {
        steps_left,
        activity,
        receiver: current_move.and_then(|step| step.to),
    })
}
