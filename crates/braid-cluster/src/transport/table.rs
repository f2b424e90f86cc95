//! Tracks the links and status of each storage peer, and derives each group's leader from them.
//!
//! A peer is up while both channels are connected to the same process, and it has sent its status.

use std::collections::BTreeMap;
use std::io::ErrorKind::InvalidData;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use braid_protocol::{ClusterVersion, NodeId};
use braid_storage::RaftGroupId;
use dashmap::DashMap;
use parking_lot::{Mutex, RwLock};
use rand::rngs::StdRng;
use tokio::sync::{Notify, Semaphore, watch};
use tokio_util::sync::CancellationToken;

use super::address::FallbackAddresses;
use super::foreign_peers::ForeignPeers;
use super::handshake::DialError;
use super::status::{DiskLatency, PeerStatus, StatusBroadcast};
use super::{ChannelKind, Link, Network, NodeIdentity};
use crate::PeerMismatch;
use crate::catalog::{ClusterId, MemberList};
use crate::clock::{self, Clock, ClockReading};
use crate::identity::RaftId;
use crate::identity::history::History;

/// The limit on concurrent incoming handshakes. Excess connections are closed, and peers redial.
const MAX_CONCURRENT_HANDSHAKES: usize = 64;

/// A node's claim to lead a group in a term. The greater of two claims is the newer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LeaderClaim {
    pub term: u64,
    pub node: NodeId,
}

#[derive(Default)]
pub(super) struct PeerEntry {
    pub address: String,
    pub fallbacks: FallbackAddresses,
    pub redial_notify: Arc<Notify>,
    control_link: Option<Arc<Link>>,
    data_link: Option<Arc<Link>>,
    /// The status from the last broadcast, and the offset of the peer's wall clock.
    last_status: Option<(PeerStatus, i64)>,
    /// The error of the last dial. Cleared by a successful dial.
    dial_error: Option<DialError>,
    is_logged_as_up: bool,
    /// The `run_id` of the last process that was logged as a duplicate of this peer's node ID.
    rejected_run_id: Option<u64>,
}

impl PeerEntry {
    fn link_mut(&mut self, channel: ChannelKind) -> &mut Option<Arc<Link>> {
        if channel == ChannelKind::Control { &mut self.control_link } else { &mut self.data_link }
    }

    pub(super) fn iter_links(&self) -> impl Iterator<Item = &Arc<Link>> {
        self.control_link.iter().chain(&self.data_link)
    }

    fn get_status_if_up(&self) -> Option<(&NodeIdentity, &PeerStatus, i64)> {
        let (status, offset) = self.last_status.as_ref().filter(|_| self.data_link.is_some())?;
        Some((&self.control_link.as_ref()?.peer, status, *offset))
    }
}

pub(crate) struct Peers {
    pub identity: NodeIdentity,
    pub clock: Clock,
    pub tick_interval: Duration,
    pub random: Mutex<StdRng>,
    /// Cancelled when this node stops.
    pub shutdown_token: CancellationToken,
    /// `None` on an edge.
    pub history: Option<Arc<History>>,
    pub foreign_peers: ForeignPeers,
    pub(super) secret: String,
    pub(super) supported_versions: RangeInclusive<ClusterVersion>,
    /// The highest cluster version in any catalog so far. Atomic, because every command reads it.
    pub(super) cluster_version: AtomicU32,
    /// The number of links from edges, by the edge's maximum cluster version.
    pub(super) edge_link_counts: Mutex<BTreeMap<ClusterVersion, isize>>,
    /// The addresses in this node's peer list.
    pub(super) listed_addresses: BTreeMap<NodeId, String>,
    pub(super) network: Arc<dyn Network>,
    pub(super) handshake_permits: Semaphore,
    pub(super) local_status: watch::Sender<PeerStatus>,
    pub(super) cluster: Mutex<Option<(ClusterId, MemberList)>>,
    pub(super) table: RwLock<BTreeMap<NodeId, PeerEntry>>,
    leader_claims: DashMap<RaftGroupId, watch::Sender<Option<LeaderClaim>>>,
    pub(super) changed: watch::Sender<()>,
}

impl Peers {
    pub fn new(
        identity: NodeIdentity,
        config: &crate::Config,
        network: Arc<dyn Network>,
        clock: Clock,
        random: StdRng,
        history: Option<Arc<History>>,
    ) -> Self {
        Self {
            identity,
            clock,
            tick_interval: config.tick_interval(),
            random: Mutex::new(random),
            shutdown_token: CancellationToken::new(),
            history,
            foreign_peers: ForeignPeers::default(),
            secret: config.secret.clone().unwrap_or_default(),
            supported_versions: config.supported_versions.clone(),
            cluster_version: AtomicU32::new(config.supported_versions.start().0),
            edge_link_counts: Mutex::default(),
            listed_addresses: config.peers.clone(),
            network,
            handshake_permits: Semaphore::new(MAX_CONCURRENT_HANDSHAKES),
            local_status: watch::Sender::default(),
            cluster: Mutex::default(),
            table: RwLock::default(),
            leader_claims: DashMap::new(),
            changed: watch::Sender::default(),
        }
    }

    pub fn is_local(&self, node: NodeId) -> bool {
        !self.identity.is_edge && node == self.identity.node
    }

    /// Notifies when a peer connects or disconnects, or when any status changes, local or remote.
    pub fn subscribe_changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub fn get_link(&self, node: NodeId, channel: ChannelKind) -> Option<Arc<Link>> {
        let table = self.table.read();
        let peer = table.get(&node).filter(|peer| peer.get_status_if_up().is_some())?;
        if channel == ChannelKind::Control {
            peer.control_link.clone()
        } else {
            peer.data_link.clone()
        }
    }

    /// Calls `inspect` with the identity and status of `node`, if it is up. It may be this node.
    pub fn inspect_node<T>(
        &self,
        node: NodeId,
        inspect: impl FnOnce(&NodeIdentity, &PeerStatus) -> T,
    ) -> Option<T> {
        if self.is_local(node) {
            return Some(inspect(&self.identity, &self.local_status.borrow()));
        }
        self.table
            .read()
            .get(&node)?
            .get_status_if_up()
            .map(|(identity, status, _)| inspect(identity, status))
    }

    pub fn is_up(&self, node: NodeId) -> bool {
        self.inspect_node(node, |_, _| ()).is_some()
    }

    /// Returns the ID of the replica of `group` on `node`, if the node is up and has one.
    pub fn find_raft_id(&self, group: RaftGroupId, node: NodeId) -> Option<RaftId> {
        let incarnation =
            self.inspect_node(node, |_, status| status.replicas.get(&group).copied())??;
        Some(RaftId { node, incarnation })
    }

    pub fn is_running(&self, group: RaftGroupId, id: RaftId) -> bool {
        self.find_raft_id(group, id.node) == Some(id)
    }

    pub fn local_disk_latency(&self) -> DiskLatency {
        self.local_status.borrow().disk_latency
    }

    pub async fn wait_for_local_disk_stall(&self) {
        let _ =
            self.local_status.subscribe().wait_for(|status| status.disk_latency.is_stalled).await;
    }

    /// Whether the last dial of `node` failed, which means that it is down rather than slow.
    pub fn is_unreachable(&self, node: NodeId) -> bool {
        self.table.read().get(&node).is_some_and(|peer| peer.dial_error.is_some())
    }

    pub fn list_addresses(&self) -> BTreeMap<NodeId, String> {
        self.table.read().iter().map(|(&node, peer)| (node, peer.address.clone())).collect()
    }

    pub fn list_mismatches(&self) -> Vec<(NodeId, PeerMismatch)> {
        let table = self.table.read();
        let mismatches = table.iter().filter_map(|(&node, peer)| match &peer.dial_error {
            Some(DialError::Mismatch(mismatch)) => Some((node, mismatch.clone())),
            _ => None,
        });
        mismatches.collect()
    }

    /// Returns this node's clock skew at `now`, if it exceeds the limit for a leader.
    pub fn find_excess_skew_ms(&self, now: ClockReading) -> Option<u64> {
        let table = self.table.read();
        let offsets = table.values().filter_map(|peer| Some(peer.get_status_if_up()?.2));
        clock::find_excess_skew_ms(now.compute_offset_ms(now.wall_ms), offsets, table.len() + 1)
    }

    pub fn leader(&self, group: RaftGroupId) -> Option<NodeId> {
        self.leader_claims.get(&group)?.borrow().map(|claim| claim.node)
    }

    pub fn subscribe_leader(&self, group: RaftGroupId) -> watch::Receiver<Option<LeaderClaim>> {
        let existing_receiver = self.leader_claims.get(&group).map(|sender| sender.subscribe());
        existing_receiver
            .unwrap_or_else(|| self.leader_claims.entry(group).or_default().subscribe())
    }

    /// Applies `update` to this node's status, and publishes the status if `update` returns `true`.
    pub fn update_status(&self, update: impl FnOnce(&mut PeerStatus) -> bool) {
        if self.local_status.send_if_modified(update) {
            self.publish_changes(&mut self.table.write());
        }
    }

    /// Stores the cluster's `member_list`, and closes the links to removed nodes.
    pub fn set_member_list(&self, cluster_id: ClusterId, member_list: MemberList) {
        let removed = member_list.removed.clone();
        if let Some(history) = &self.history {
            history.retain_peers(|peer| !removed.contains(&peer));
        }
        if self.cluster.lock().replace((cluster_id, member_list)).is_none() {
            self.foreign_peers.clear();
        }
        let mut table = self.table.write();
        let removed_peers: Vec<PeerEntry> =
            removed.iter().filter_map(|node| table.remove(node)).collect();
        removed_peers.iter().flat_map(PeerEntry::iter_links).for_each(|link| link.close());
        if !removed_peers.is_empty() {
            self.publish_changes(&mut table);
        }
    }

    pub(super) fn is_removed(&self, node: NodeId) -> bool {
        self.cluster
            .lock()
            .as_ref()
            .is_some_and(|(_, member_list)| member_list.removed.contains(&node))
    }

    pub(super) fn attach_link(&self, channel: ChannelKind, link: &Arc<Link>) {
        let mut table = self.table.write();
        // A newly joined node redials until this node's catalog includes it.
        let Some(peer) = table.get_mut(&link.peer.node) else { return link.close() };
        // A second process with the same node ID must not displace the running one.
        if peer
            .get_status_if_up()
            .is_some_and(|(running_identity, ..)| running_identity.run_id != link.peer.run_id)
        {
            if peer.rejected_run_id.replace(link.peer.run_id) != Some(link.peer.run_id) {
                tracing::warn!("a second process runs as node {}: rejecting it", link.peer.node);
            }
            return link.close();
        }
        for existing_channel in [ChannelKind::Control, ChannelKind::Data] {
            let is_replaced = |old: &mut Arc<Link>| {
                existing_channel == channel || old.peer.run_id != link.peer.run_id
            };
            if let Some(old) = peer.link_mut(existing_channel).take_if(is_replaced) {
                old.close();
                peer.last_status.take_if(|_| existing_channel == ChannelKind::Control);
            }
        }
        *peer.link_mut(channel) = Some(link.clone());
        peer.redial_notify.notify_waiters();
        self.publish_changes(&mut table);
    }

    pub(super) fn detach_link(&self, channel: ChannelKind, link: &Arc<Link>) {
        let mut table = self.table.write();
        let Some(peer) = table.get_mut(&link.peer.node) else { return };
        if peer.link_mut(channel).take_if(|current_link| Arc::ptr_eq(current_link, link)).is_some()
        {
            peer.last_status.take_if(|_| channel == ChannelKind::Control);
            self.publish_changes(&mut table);
        }
    }

    pub(super) fn record_broadcast(&self, link: &Arc<Link>, broadcast: StatusBroadcast) {
        let offset = self.clock.now().compute_offset_ms(broadcast.wall_ms);
        let mut table = self.table.write();
        let Some(peer) = table.get_mut(&link.peer.node) else { return };
        if peer.control_link.as_ref().is_some_and(|current_link| Arc::ptr_eq(current_link, link)) {
            if let Some((history, progress)) = self.history.as_ref().zip(broadcast.progress) {
                history.record_progress(link.peer.node, progress);
            }
            let has_changed =
                peer.last_status.as_ref().is_none_or(|(old, _)| *old != broadcast.status);
            peer.last_status = Some((broadcast.status, offset));
            if has_changed {
                self.publish_changes(&mut table);
            }
        }
    }

    pub(super) fn record_dial_result(&self, node: NodeId, dial_error: Option<DialError>) {
        let mut table = self.table.write();
        let Some(peer) = table.get_mut(&node) else { return };
        let has_changed = match (&peer.dial_error, &dial_error) {
            (Some(DialError::Mismatch(old)), Some(DialError::Mismatch(new))) => old != new,
            (_, Some(DialError::Mismatch(_))) => true,
            // Report a certificate error even if an earlier connection error was already reported.
            (Some(DialError::Io(old)), Some(DialError::Io(new))) if new.kind() == InvalidData => {
                old.kind() != InvalidData
            }
            (old, new) => old.is_some() != new.is_some(),
        };
        match &dial_error {
            Some(DialError::Mismatch(mismatch)) if has_changed => {
                tracing::warn!("node {node} at {} {mismatch}", peer.address);
            }
            Some(error) if has_changed => tracing::info!("node {node} at {} {error}", peer.address),
            _ => {}
        }
        peer.dial_error = dial_error;
        if has_changed {
            self.publish_changes(&mut table);
        }
    }

    fn publish_changes(&self, table: &mut BTreeMap<NodeId, PeerEntry>) {
        let mut newest_claims: BTreeMap<RaftGroupId, LeaderClaim> = BTreeMap::new();
        let mut merge_claims = |node: NodeId, status: &PeerStatus| {
            for (&group, &term) in &status.leader_terms {
                let claim = LeaderClaim { term, node };
                newest_claims
                    .entry(group)
                    .and_modify(|old| *old = claim.max(*old))
                    .or_insert(claim);
            }
        };
        merge_claims(self.identity.node, &self.local_status.borrow());
        for (&node, peer) in table {
            let is_up =
                peer.get_status_if_up().map(|(_, status, _)| merge_claims(node, status)).is_some();
            match (std::mem::replace(&mut peer.is_logged_as_up, is_up), is_up) {
                (false, true) => tracing::info!("node {node} is up"),
                (true, false) if !self.shutdown_token.is_cancelled() => {
                    tracing::warn!("node {node} is down")
                }
                _ => {}
            }
        }
        let mut groups: Vec<RaftGroupId> =
            self.leader_claims.iter().map(|entry| *entry.key()).collect();
        groups.extend(newest_claims.keys());
        groups.sort_unstable();
        groups.dedup();
        for group in groups {
            let new_claim = newest_claims.get(&group).copied();
            let sender = self.leader_claims.entry(group).or_default();
            if sender.send_if_modified(|old| std::mem::replace(old, new_claim) != new_claim)
                && let Some(LeaderClaim { term, node }) = new_claim
            {
                tracing::info!("node {node} leads {group} in term {term}");
            }
        }
        self.changed.send_replace(());
    }
}
