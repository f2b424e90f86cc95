//! Tracks the storage nodes that recently dialed this node from a cluster that it is not in.
//!
//! A node that has lost its disk discovers its former cluster through them.

use std::collections::BTreeMap;
use std::time::Duration;

use braid_protocol::NodeId;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::ChannelKind;
use super::handshake::Hello;

/// How long an entry is kept. A peer redials several times within this period.
const ENTRY_TTL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct ForeignPeers(Mutex<BTreeMap<NodeId, (String, Instant)>>);

impl ForeignPeers {
    /// Records the sender of the authenticated hello `remote`, if it is a foreign peer. Returns
    /// whether it is new.
    pub(super) fn record_peer(&self, local: &Hello, remote: &Hello) -> bool {
        let get_cluster_id = |hello: &Hello| hello.cluster.as_ref().map(|&(cluster, _)| cluster);
        let is_dialing_local_node = matches!(
            remote.dial_target,
            Some((node, ChannelKind::Control | ChannelKind::Data)) if node == local.identity.node
        );
        let is_foreign = is_dialing_local_node
            && !remote.identity.is_edge
            && get_cluster_id(remote).is_some()
            && get_cluster_id(remote) != get_cluster_id(local);
        let mut foreign_peers = self.0.lock();
        foreign_peers.retain(|_, (_, dialed_at)| dialed_at.elapsed() < ENTRY_TTL);
        let (node, address) = (remote.identity.node, &remote.identity.address);
        is_foreign && foreign_peers.insert(node, (address.clone(), Instant::now())).is_none()
    }

    pub fn list_addresses(&self) -> BTreeMap<NodeId, String> {
        let foreign_peers = self.0.lock();
        let recent =
            foreign_peers.iter().filter(|(_, (_, dialed_at))| dialed_at.elapsed() < ENTRY_TTL);
        recent.map(|(&node, (address, _))| (node, address.clone())).collect()
    }

    /// Called when this node gets its first catalog, since the recorded peers are in that cluster.
    pub(super) fn clear(&self) {
        self.0.lock().clear();
    }
}
