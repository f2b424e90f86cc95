//! Node-to-node calls that involve no shard. Their payloads are opaque to the cluster.

use braid_protocol::NodeId;
use bytes::Bytes;

use crate::messages::PeerRequest;
use crate::node::Relay;
use crate::transport::ChannelKind;
use crate::{CallError, Cluster};

impl Cluster {
    /// Sets the handler for relayed calls. Only the first call has an effect.
    pub fn set_relay_handler(&self, relay: Relay) {
        self.node.relay_handler.get_or_init(|| relay);
    }

    /// Lists the storage nodes.
    pub fn list_members(&self) -> Vec<NodeId> {
        self.node.catalog().map(|it| it.members.keys().copied().collect()).unwrap_or_default()
    }

    /// Notifies when the members may have changed. Spurious notifications are frequent.
    pub fn subscribe_member_changes(&self) -> tokio::sync::watch::Receiver<()> {
        self.node.peers.subscribe_changes()
    }

    pub fn is_reachable(&self, node: NodeId) -> bool {
        self.node.peers.is_up(node)
    }

    /// Sends `request` to the storage node `target`, which may be this one.
    /// [`CallError::NoLeader`] means that it was not sent.
    pub async fn relay_request(&self, target: NodeId, request: Bytes) -> Result<Bytes, CallError> {
        let response = if self.node.peers.is_local(target) {
            self.node.relay_handler.get().ok_or(CallError::NoLeader)?(request).await
        } else {
            let link = self.node.peers.get_link(target, ChannelKind::Data);
            let pending = link.and_then(|link| link.start_call(&PeerRequest::Relay, [request]));
            pending.ok_or(CallError::NoLeader)?.await.and_then(|parts| parts.into_iter().nth(1))
        };
        response.ok_or(CallError::NoResponse)
    }
}
