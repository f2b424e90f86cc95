//! Discovers the new addresses of unreachable peers.
//!
//! The catalog distributes address changes, but only to nodes that are connected to a peer, and
//! only while its Raft group has a leader. Discovery requires neither.

use std::sync::Arc;
use std::time::Duration;

use braid_protocol::NodeId;
use futures_util::future::join_all;
use tokio::time::sleep;

use super::{Addresses, Node};
use crate::messages::PeerRequest;
use crate::transport::{ChannelKind, Peers};

const MIN_RETRY_INTERVAL: Duration = Duration::from_millis(250);
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(4);

/// Runs until the node stops. `join_contact` is the address that was given with `--join`.
pub(crate) async fn discover_addresses(node: Arc<Node>, join_contact: Option<String>) {
    let peers = &*node.peers;
    let (mut changes, mut interval) = (peers.subscribe_changes(), MIN_RETRY_INTERVAL);
    loop {
        let members = Vec::from_iter(peers.list_addresses().into_keys());
        if !members.iter().any(|&member| peers.is_unreachable(member)) {
            interval = MIN_RETRY_INTERVAL;
            let _ = changes.changed().await;
            continue;
        }
        // An address from the peer list may now belong to another member.
        let listed_peers =
            node.config.peers.iter().filter(|(member, _)| peers.is_unreachable(**member));
        let contacts = join_contact.iter().chain(listed_peers.map(|(_, address)| address));
        tokio::join!(
            join_all(contacts.map(|address| identify_contact(peers, address))),
            join_all(members.iter().map(|&member| request_addresses(peers, member))),
        );
        sleep(interval).await;
        interval = MAX_RETRY_INTERVAL.min(interval * 2);
    }
}

/// Records `address` as a fallback for the member that responds there.
async fn identify_contact(peers: &Peers, address: &str) {
    if let Ok((_, contact)) =
        peers.connect_to_address(address, NodeId::default(), ChannelKind::Join).await
    {
        // A contact's address may be a load balancer's, so prefer the advertised address.
        peers.add_fallback_address(contact.node, address);
        peers.add_fallback_address(contact.node, &contact.address);
    }
}

async fn request_addresses(peers: &Peers, member: NodeId) {
    let Some(link) = peers.get_link(member, ChannelKind::Control) else { return };
    for (node, address) in
        link.call_peer::<Addresses>(PeerRequest::Addresses).await.unwrap_or_default()
    {
        peers.add_fallback_address(node, &address);
    }
}
