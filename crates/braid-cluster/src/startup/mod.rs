//! Obtains a node's catalog: from storage, from a peer, or by bootstrapping a cluster.
//!
//! Only the lowest listed ID bootstraps, and only after every listed peer has reported that it has
//! no catalog, and no member of an existing cluster has dialed it. The catalog is stored before it
//! is published, so a crash cannot create a second cluster.

pub(crate) mod join;
mod storage;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use braid_protocol::NodeId;
use braid_storage::Storage;
use rand::RngExt;
use tokio::time::{Instant, timeout, timeout_at};

use crate::catalog::encoded::EncodedCatalog;
use crate::catalog::{Catalog, ClusterId, Member};
use crate::error::format_node_ids;
use crate::membership::sync::{check_membership, sync_catalog, sync_catalog_continuously};
use crate::messages::PeerRequest;
use crate::node::{Addresses, Node};
use crate::transport::{ChannelKind, MAX_REDIAL_DELAY};
use crate::{PeerMismatch, Platform, StartError, maintenance};
use storage::decode_stored_catalog;
pub(crate) use storage::open_storage;

const FIRST_LOG_DELAY: Duration = Duration::from_secs(1);
const LOG_INTERVAL: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// Within this time after startup, every running member that lists this node has dialed it.
const DISCOVERY_TIMEOUT: Duration = MAX_REDIAL_DELAY.saturating_mul(2);

/// Obtains the catalog, and starts the node's replicas and background tasks.
pub(crate) async fn initialize_node(
    node: &Arc<Node>,
    platform: &Platform,
    member_addresses: &Addresses,
) -> Result<(), StartError> {
    let identity = node.storage.as_ref().map(Storage::identity);
    if let Some(catalog) = decode_stored_catalog(identity.as_ref(), &node.config)? {
        if !catalog.to_member_list().is_compatible_with(&node.peers.identity.listed_nodes) {
            let stored = catalog.members.keys().copied().collect();
            return Err(StartError::MemberListMismatch {
                stored,
                listed: node.peers.identity.listed_nodes.clone(),
            });
        }
        node.delete_moved_replicas(&catalog).await?;
        node.publish_catalog(&catalog);
        node.start_networking(platform, member_addresses);
        wait_for_handshakes(node).await;
        check_membership(node)?;
        sync_catalog(node).await?;
        node.start_replicas(&node.catalog().unwrap_or(catalog)).await?;
    } else {
        node.start_networking(platform, member_addresses);
        obtain_initial_catalog(node).await?;
    }
    maintenance::spawn_maintenance_tasks(node);
    let task_node = node.clone();
    node.spawn(async move {
        let Err(error) = sync_catalog_continuously(&task_node).await;
        task_node.fatal_error.set_error(error);
    });
    Ok(())
}

/// Lets every running peer report that this node's data is rolled back, fenced or from another
/// cluster, before the node votes or serves. Also waits if no peer is known, as some may exist.
async fn wait_for_handshakes(node: &Node) {
    let (peers, mut changes) = (&node.peers, node.peers.subscribe_changes());
    let is_complete = || {
        let addresses = peers.list_addresses();
        !addresses.is_empty()
            && addresses.keys().all(|&it| peers.is_up(it) || peers.is_unreachable(it))
    };
    let completion = async { while !is_complete() && changes.changed().await.is_ok() {} };
    let _ = timeout(DISCOVERY_TIMEOUT, completion).await;
}

async fn obtain_initial_catalog(node: &Arc<Node>) -> Result<Arc<Catalog>, StartError> {
    let mut waiter = PeerWaiter::new(node);
    let discovery_deadline = Instant::now() + DISCOVERY_TIMEOUT;
    loop {
        let (foreign_peers, known_peers) =
            (node.peers.foreign_peers.list_addresses(), node.peers.list_addresses());
        node.dial_peers(foreign_peers.iter().filter(|(peer, _)| !known_peers.contains_key(peer)));
        check_peers(node)?;
        sync_catalog(node).await?;
        if node.catalog().is_none() && Instant::now() < discovery_deadline {
            let _ = timeout_at(discovery_deadline, waiter.changes.changed()).await;
            continue;
        }
        if node.catalog().is_none()
            && let Some(catalog) = try_bootstrap_catalog(node).await
        {
            tracing::info!("bootstrapping cluster {}", catalog.cluster_id);
            node.install_catalog(Arc::new(catalog)).await?;
        }
        if let Some(catalog) = node.catalog() {
            return Ok(catalog);
        }
        waiter.wait_for_change(|| describe_wait_reason(node)).await;
    }
}

fn describe_wait_reason(node: &Node) -> String {
    let listed_nodes = node.peers.list_addresses().into_keys().chain([node.config.node_id]);
    let listed_nodes: Vec<NodeId> = listed_nodes.collect();
    let down_nodes: Vec<NodeId> =
        listed_nodes.iter().copied().filter(|&peer| !node.peers.is_up(peer)).collect();
    match (node.config.is_edge, listed_nodes.into_iter().min()) {
        (false, Some(lowest_node)) if down_nodes.is_empty() => {
            format!("waiting for node {lowest_node} to bootstrap the cluster")
        }
        (false, _) => format!(
            "waiting for nodes {} to bootstrap or join the cluster",
            format_node_ids(&down_nodes)
        ),
        (true, _) => "waiting for any peer that belongs to a cluster".into(),
    }
}

/// Fails on any peer mismatch. A node without a cluster has nothing to serve, so it can stop.
fn check_peers(node: &Node) -> Result<(), StartError> {
    let addresses = node.peers.list_addresses();
    let mut clusters = addresses.keys().filter_map(|&peer| {
        Some((peer, node.peers.inspect_node(peer, |_, status| status.catalog_version)??.0))
    });
    let first_cluster_id = clusters.next().map(|(_, cluster)| cluster);
    let conflicting_peer = clusters.find(|&(_, cluster)| Some(cluster) != first_cluster_id);
    match node
        .peers
        .list_mismatches()
        .pop()
        .or(conflicting_peer.map(|(peer, _)| (peer, PeerMismatch::Cluster)))
    {
        Some((node, mismatch)) => {
            let address = addresses.get(&node).cloned().unwrap_or_default();
            Err(StartError::Peer { node, address, mismatch })
        }
        None => Ok(()),
    }
}

/// Creates the initial catalog, if this node has the lowest ID and no peer has a catalog. Its
/// cluster version is the highest that every member supports.
async fn try_bootstrap_catalog(node: &Node) -> Option<Catalog> {
    let peers = &node.peers;
    peers.identity.listed_nodes.first().filter(|&&lowest_node| peers.is_local(lowest_node))?;
    let (mut members, mut cluster_version) = (BTreeMap::new(), peers.identity.max_version);
    for &peer in node.config.peers.keys() {
        let mut identity = peers.identity.clone();
        if !peers.is_local(peer) {
            let link = peers.get_link(peer, ChannelKind::Control)?;
            identity = link.peer.clone();
            cluster_version = cluster_version.min(link.version);
            link.call_peer::<Option<EncodedCatalog>>(PeerRequest::Catalog)
                .await?
                .is_none()
                .then_some(())?;
        }
        members.insert(peer, Member { disk_id: identity.disk_id, address: identity.address });
    }
    let has_only_listed_peers =
        peers.list_addresses().keys().all(|peer| members.contains_key(peer));
    (has_only_listed_peers && peers.foreign_peers.list_addresses().is_empty()).then(|| {
        Catalog::bootstrap(cluster_version, ClusterId(peers.random.lock().random()), members)
    })
}

/// Waits for peer status changes, and periodically logs the reason for waiting.
struct PeerWaiter {
    changes: tokio::sync::watch::Receiver<()>,
    next_log_at: Instant,
}

impl PeerWaiter {
    fn new(node: &Node) -> Self {
        Self {
            changes: node.peers.subscribe_changes(),
            next_log_at: Instant::now() + FIRST_LOG_DELAY,
        }
    }

    async fn wait_for_change(&mut self, describe_reason: impl FnOnce() -> String) {
        if Instant::now() >= self.next_log_at {
            tracing::info!("{}", describe_reason());
            self.next_log_at = Instant::now() + LOG_INTERVAL;
        }
        let _ = timeout(RETRY_INTERVAL, self.changes.changed()).await;
    }
}
