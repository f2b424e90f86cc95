//! Confirms that the local copy of the catalog is current, with a linearizable read of its version.

use std::time::Duration;

use braid_storage::RaftGroupId;
use tokio::time::{Instant, timeout_at};

use super::change;
use crate::messages::PeerRequest;
use crate::node::Node;
use crate::transport::ChannelKind;

/// The lease outlasts a catalog election, so that it survives the failure of one node.
const LEASE_ELECTION_TIMEOUTS: u32 = 16;
const MIN_LEASE_TTL: Duration = Duration::from_secs(8);

/// Returns the lease's expiry, measured from before the read so that a late reply can't extend it.
pub(crate) async fn acquire_lease(node: &Node) -> Option<Instant> {
    let lease_ttl = MIN_LEASE_TTL.max(node.config.election_timeout * LEASE_ELECTION_TIMEOUTS);
    let started_at = Instant::now();
    let confirmation = async {
        let committed_version = match node.peers.leader(RaftGroupId::Catalog)? {
            leader if node.peers.is_local(leader) => read_committed_version(node).await?,
            leader => {
                let link = node.peers.get_link(leader, ChannelKind::Control)?;
                link.call_peer::<Option<u64>>(PeerRequest::CatalogVersion).await??
            }
        };
        change::wait_for_latest_catalog(node).await;
        (node.catalog()?.version >= committed_version).then_some(started_at + lease_ttl)
    };
    timeout_at(started_at + lease_ttl / 4, confirmation).await.ok()?
}

/// Returns the committed catalog version, or `None` if this node is not the catalog leader.
pub(crate) async fn read_committed_version(node: &Node) -> Option<u64> {
    let replica = node.replica(RaftGroupId::Catalog)?;
    replica.wait_until_applied(replica.get_read_index().await.ok()?).await;
    let applied_version =
        node.committed_catalog.borrow().as_ref().map(|catalog| catalog.header.version);
    applied_version.max(node.catalog().map(|catalog| catalog.version))
}
