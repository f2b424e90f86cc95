//! Submits a catalog change to the catalog leader, which validates and proposes it.

use std::time::Duration;

use braid_protocol::{MAX_PARTITIONS, NodeId};
use braid_storage::RaftGroupId;
use tokio::time::{Instant, timeout};

use crate::catalog::change::CatalogChange;
use crate::catalog::encoded::EncodedCatalog;
use crate::catalog::placement::REPLICATION_FACTOR;
use crate::catalog::{Catalog, Decommission, Member};
use crate::error::{CatalogChangeError, check_cluster_version, format_node_ids};
use crate::messages::PeerRequest;
use crate::node::Node;
use crate::transport::{ChannelKind, Peers};

pub(crate) const CATALOG_CHANGE_TIMEOUT: Duration = Duration::from_secs(8);
/// How long each side of a join request waits for the other.
pub(crate) const JOIN_TIMEOUT: Duration = CATALOG_CHANGE_TIMEOUT.saturating_mul(2);
const PROPAGATION_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) type CatalogChangeResult = Result<EncodedCatalog, CatalogChangeError>;

/// Submits `change` to the catalog leader, and returns a catalog that includes it.
pub(crate) async fn submit_change(node: &Node, change: &CatalogChange) -> CatalogChangeResult {
    let deadline = Instant::now() + CATALOG_CHANGE_TIMEOUT;
    while Instant::now() < deadline {
        let mut changes = node.peers.subscribe_changes();
        let result = match node.peers.leader(RaftGroupId::Catalog) {
            Some(leader) if node.peers.is_local(leader) => propose_change(node, change),
            leader => forward_to_leader(node, leader, change).await,
        };
        if let Some(result) = result {
            return result;
        }
        let _ = timeout(RETRY_INTERVAL, changes.changed()).await;
    }
    Err(CatalogChangeError::Unconfirmed)
}

/// Waits up to `PROPAGATION_TIMEOUT` until every connected storage node has catalog `version`.
pub(crate) async fn wait_for_propagation(node: &Node, version: u64) {
    wait_until(node, || {
        iter_peer_catalog_versions(node).all(|peer_version| peer_version >= version)
    })
    .await;
}

/// Waits up to `PROPAGATION_TIMEOUT` until this node has the latest catalog that a peer reports.
pub(crate) async fn wait_for_latest_catalog(node: &Node) {
    let latest_version = iter_peer_catalog_versions(node).max();
    wait_until(node, || node.catalog().map(|catalog| catalog.version) >= latest_version).await;
}

fn iter_peer_catalog_versions(node: &Node) -> impl Iterator<Item = u64> {
    let get_version =
        |peer: NodeId| Some(node.peers.inspect_node(peer, |_, status| status.catalog_version)??.1);
    node.peers.list_addresses().into_keys().filter_map(get_version)
}

async fn wait_until(node: &Node, is_done: impl Fn() -> bool) {
    let mut changes = node.peers.subscribe_changes();
    let completion = async { while !is_done() && changes.changed().await.is_ok() {} };
    let _ = timeout(PROPAGATION_TIMEOUT, completion).await;
}

async fn forward_to_leader(
    node: &Node,
    leader: Option<NodeId>,
    change: &CatalogChange,
) -> Option<CatalogChangeResult> {
    let link = node.peers.get_link(leader?, ChannelKind::Control)?;
    link.call_peer(PeerRequest::ChangeCatalog(change.clone())).await?
}

/// Runs on the catalog leader. Returns `None` until `change` is applied or rejected.
pub(crate) fn propose_change(node: &Node, change: &CatalogChange) -> Option<CatalogChangeResult> {
    let (catalog, replica) = (node.catalog()?, node.replica(RaftGroupId::Catalog)?);
    let mut next_catalog = Catalog::clone(&catalog);
    if let Err(error) = change.apply(&mut next_catalog, &node.peers) {
        return Some(Err(error));
    }
    if next_catalog == *catalog {
        return Some(Ok(catalog.encode()));
    }
    next_catalog.version += 1;
    replica.propose(next_catalog.encode().into(), Vec::new(), drop);
    None
}

impl CatalogChange {
    fn apply(&self, catalog: &mut Catalog, peers: &Peers) -> Result<(), CatalogChangeError> {
        let result = match *self {
            Self::User(ref change) => return change.apply(&mut catalog.membership.extension.users),
            Self::Recover(ref plan) => {
                plan.fence_lost_replicas(catalog);
                Ok(())
            }
            Self::Join { node, disk_id, ref address, ref supported_versions } => {
                // The version may have risen since the handshake. A member that can never run would
                // block rebalancing.
                check_cluster_version(catalog.cluster_version, supported_versions)
                    .map_err(|error| CatalogChangeError::Rejected(error.to_string()))?;
                add_member(catalog, peers, node, Member { disk_id, address: address.clone() })
            }
            Self::Remove(node) if catalog.membership.removed.contains(&node) => Ok(()),
            Self::Drain(node) => set_decommission(catalog, peers, node, Some(Decommission::Drain)),
            Self::Remove(node) => {
                set_decommission(catalog, peers, node, Some(Decommission::Remove))
            }
            Self::CancelDecommission(node) => set_decommission(catalog, peers, node, None),
        };
        result.map_err(CatalogChangeError::Rejected)
    }
}

fn set_decommission(
    catalog: &mut Catalog,
    peers: &Peers,
    node: NodeId,
    decommission: Option<Decommission>,
) -> Result<(), String> {
    if !catalog.members.contains_key(&node) {
        return Err(format!(
            "there is no node {node}: the nodes are {}",
            format_node_ids(&catalog.to_member_list().members)
        ));
    }
    let Some(decommission) = decommission else {
        catalog.membership.decommissions.remove(&node);
        return Ok(());
    };
    if catalog.membership.decommissions.insert(node, decommission) == Some(decommission) {
        return Ok(());
    }
    if decommission == Decommission::Drain && !peers.is_up(node) {
        return Err(format!(
            "node {node} is down: start it, or remove it if it is permanently lost"
        ));
    }
    check_majorities(catalog, peers, node)
}

/// Checks that every group keeps a majority. `catalog` must already mark `node` as leaving.
fn check_majorities(catalog: &Catalog, peers: &Peers, node: NodeId) -> Result<(), String> {
    let active_nodes = catalog.list_active_nodes();
    if active_nodes.is_empty() {
        return Err(format!(
            "node {node} is the last active storage node, so its data cannot move"
        ));
    }
    let replica_count = REPLICATION_FACTOR.min(active_nodes.len());
    for (group, replica_set) in catalog.iter_groups_on_node(node) {
        if peers.leader(group).is_none() {
            return Err(format!("{group} has no majority to commit the removal of node {node}"));
        }
        let down_nodes = replica_set
            .nodes
            .iter()
            .copied()
            .filter(|&it| active_nodes.contains(&it) && !peers.is_up(it));
        let down_nodes: Vec<NodeId> = down_nodes.collect();
        if 2 * down_nodes.len() >= replica_count {
            let down_nodes = format_node_ids(&down_nodes);
            return Err(format!(
                "{group} would lose its majority without node {node}, as node {down_nodes} is down"
            ));
        }
    }
    Ok(())
}

fn add_member(
    catalog: &mut Catalog,
    peers: &Peers,
    requested_id: Option<NodeId>,
    member: Member,
) -> Result<(), String> {
    let address_owner =
        catalog.members.iter().find(|(_, it)| it.address == member.address).map(|(&node, _)| node);
    let max_id =
        catalog.members.keys().chain(&catalog.membership.removed).max().map_or(0, |it| it.0);
    let get_unused_id = || max_id.checked_add(1).map(NodeId);
    let node = requested_id
        .or(address_owner)
        .or_else(get_unused_id)
        .ok_or("cannot assign a node ID: set --node-id")?;
    if let Some(owner) = address_owner.filter(|&owner| owner != node) {
        return Err(format!(
            "node {owner} has the address {}: choose another, or remove that node",
            member.address
        ));
    }
    let is_full = catalog.members.len() >= MAX_PARTITIONS.into();
    let is_id_in_use =
        peers.inspect_node(node, |identity, _| identity.disk_id != member.disk_id) == Some(true);
    match catalog.members.get_mut(&node) {
        Some(_) if is_id_in_use => {
            return Err(format!("node {node} is running: choose another ID and address"));
        }
        // A new disk ID is recorded only after that disk has replaced the old one.
        Some(existing_member) => existing_member.address = member.address,
        None if catalog.membership.removed.contains(&node) => {
            return Err(format!(
                "node {node} was removed: join with an empty data directory and another ID"
            ));
        }
        None if is_full => {
            return Err(format!("a cluster may have at most {MAX_PARTITIONS} nodes"));
        }
        None => {
            catalog.members.insert(node, member);
            catalog.membership.has_changed = true;
        }
    }
    Ok(())
}
