//! Decides, on the catalog leader, when to raise the cluster version.
//!
//! The check is not atomic with the commit. A node that is downgraded in between, or an old edge
//! that was disconnected, stops with a version error when it learns of the new version.

use std::time::Duration;

use braid_protocol::{ClusterVersion, NodeId};
use tokio::time::Instant;

use crate::catalog::Catalog;
use crate::transport::{MAX_REDIAL_DELAY, Peers};

/// The next version must be supported for this long, so that old edges can reconnect to members
/// that have just restarted.
const UPGRADE_DELAY: Duration = MAX_REDIAL_DELAY.saturating_mul(4);

#[derive(Default)]
pub(super) struct UpgradeTimer {
    /// The next version, and the time since which every check has found it supported.
    supported_since: Option<(ClusterVersion, Instant)>,
}

impl UpgradeTimer {
    /// Returns the version after that of `catalog`, once every member is up and supports it, as
    /// does every connected edge. Must be called once per tick.
    pub fn poll_next_version(
        &mut self,
        catalog: &Catalog,
        peers: &Peers,
    ) -> Option<ClusterVersion> {
        let next_version = ClusterVersion(catalog.cluster_version.0.checked_add(1)?);
        let supports_next_version = |&node: &NodeId| {
            let is_supported = peers.inspect_node(node, |identity, status| {
                identity.max_version >= next_version
                    && status.edge_max_version.is_none_or(|version| version >= next_version)
            });
            is_supported == Some(true)
        };
        if !catalog.members.keys().all(supports_next_version) {
            self.supported_since = None;
            return None;
        }
        self.supported_since.take_if(|(version, _)| *version != next_version);
        let (_, since) = self.supported_since.get_or_insert_with(|| (next_version, Instant::now()));
        (since.elapsed() >= UPGRADE_DELAY).then_some(next_version)
    }
}
