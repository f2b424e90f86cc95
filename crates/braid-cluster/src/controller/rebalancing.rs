//! Executes the steps that [`balance`] plans, one at a time, on the catalog leader.
//!
//! A node that loses a replica deletes it, including its vote. So a move finishes only when every
//! voter has the new membership, and no step starts until every member has the current catalog.

use braid_protocol::NodeId;

use crate::catalog::{Catalog, ReplicaMove, balance};
use crate::transport::Peers;

/// Returns the catalog after the next step, if one is due.
pub(super) fn advance_rebalancing(catalog: &Catalog, peers: &Peers) -> Option<Catalog> {
    if find_blocking_node(catalog, peers).is_some() {
        return None;
    }
    let Some(current_move) = catalog.membership.current_move else {
        let next_catalog = balance::plan_next_step(catalog)?;
        next_catalog.membership.current_move.iter().for_each(|step| tracing::info!("{step}"));
        return Some(next_catalog);
    };
    let mut next_catalog = catalog.clone();
    if let Some(lost_node) =
        current_move.to.filter(|&to| is_down_and_being_removed(catalog, peers, to))
    {
        balance::begin_move(
            &mut next_catalog,
            ReplicaMove { from: Some(lost_node), to: current_move.from, ..current_move },
        );
    } else {
        let completed_move = peers
            .inspect_node(peers.leader(current_move.group)?, |_, status| status.completed_move)?;
        (completed_move == Some((current_move.group, catalog.version)))
            .then(|| balance::finish_move(&mut next_catalog))?;
    }
    Some(next_catalog)
}

/// Finds a member that blocks rebalancing: it is down, has a stale catalog, or is under repair.
pub(crate) fn find_blocking_node(catalog: &Catalog, peers: &Peers) -> Option<NodeId> {
    let is_current = |node: NodeId, disk_id: u64| {
        let has_catalog = peers.inspect_node(node, |peer, status| {
            peer.disk_id == disk_id
                && status.catalog_version >= Some((catalog.cluster_id, catalog.version))
        });
        has_catalog == Some(true) || is_down_and_being_removed(catalog, peers, node)
    };
    catalog
        .members
        .iter()
        .find(|(node, member)| !is_current(**node, member.disk_id))
        .map(|(&node, _)| node)
}

pub(super) fn is_down_and_being_removed(catalog: &Catalog, peers: &Peers, node: NodeId) -> bool {
    catalog.is_being_removed(node) && !peers.is_up(node)
}
