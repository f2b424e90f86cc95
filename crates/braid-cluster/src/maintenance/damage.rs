//! Decides when a node that has detected damage may stop for repair.
//!
//! Invariant: such a stop never makes a group lose its majority. Nodes that share a group stop in
//! order of node ID, and each waits until the previous one is a voter again.

use std::sync::Arc;

use braid_protocol::NodeId;

use crate::catalog::Catalog;
use crate::catalog::placement::REPLICATION_FACTOR;
use crate::config::TICKS_PER_TIMEOUT;
use crate::node::Node;

pub(super) async fn coordinate_repairs(node: Arc<Node>) {
    let Some(storage) = node.storage.clone() else { return };
    let mut ticker = node.peers.clock.create_ticker(node.peers.tick_interval * TICKS_PER_TIMEOUT);
    let mut was_damaged = false;
    loop {
        storage.set_has_peers(node.catalog().is_some_and(|catalog| catalog.members.len() > 1));
        let is_damaged = storage.latent_damage().is_some();
        let is_voter =
            node.catalog().is_some_and(|catalog| is_voter_in_all_groups(&node, &catalog));
        node.peers.update_status(|status| {
            let previous = (status.is_damaged, status.is_voter);
            (status.is_damaged, status.is_voter) = (is_damaged, is_voter);
            previous != (is_damaged, is_voter)
        });
        // Give peers with higher IDs one interval to observe the damage, or to stop first.
        let is_announced = std::mem::replace(&mut was_damaged, is_damaged) && is_damaged;
        storage.set_repairable(
            is_announced && node.catalog().is_some_and(|it| can_stop_for_repair(&node, &it)),
        );
        ticker.tick().await;
    }
}

pub(super) fn is_voter_in_all_groups(node: &Node, catalog: &Catalog) -> bool {
    catalog.iter_groups_on_node(node.config.node_id).all(|(group, _)| {
        node.replica(group).is_some_and(|replica| {
            let membership = replica.metrics().committed_membership_config;
            let voter_sets = &membership.get_joint_config()[..];
            matches!(voter_sets, [voters] if voters.contains(&replica.state.raft_id))
        })
    })
}

fn can_stop_for_repair(node: &Node, catalog: &Catalog) -> bool {
    let local_node_id = node.config.node_id;
    let is_available_voter = |peer: NodeId| {
        let has_repair_priority = |is_damaged: bool| is_damaged && peer < local_node_id;
        node.peers.inspect_node(peer, |_, status| {
            status.is_voter && !has_repair_priority(status.is_damaged)
        })
    };
    has_repair_sources(node, catalog, local_node_id)
        && catalog.iter_groups_on_node(local_node_id).all(|(_, replica_set)| {
            replica_set.nodes.len() >= REPLICATION_FACTOR
                && replica_set
                    .nodes
                    .iter()
                    .all(|&it| it == local_node_id || is_available_voter(it) == Some(true))
        })
}

/// Whether `observer` sees a leader and all other replicas for each group on `damaged_node`.
pub(crate) fn has_repair_sources(observer: &Node, catalog: &Catalog, damaged_node: NodeId) -> bool {
    let peers = &observer.peers;
    catalog.iter_groups_on_node(damaged_node).all(|(group, replica_set)| {
        let has_replica = |node: NodeId| {
            catalog.has_member_disk(node, peers.inspect_node(node, |peer, _| peer.disk_id))
                && peers.find_raft_id(group, node).is_some()
        };
        peers.leader(group).is_some()
            && replica_set.nodes.iter().all(|&node| node == damaged_node || has_replica(node))
    })
}
