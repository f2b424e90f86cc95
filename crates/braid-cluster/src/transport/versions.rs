//! Tracks the cluster version, and the versions that connected edges support.
//!
//! Invariant: no link stays open to a peer whose maximum is below the cluster version. The peer
//! redials, and the handshake tells it why it is rejected.

use std::sync::atomic::Ordering;

use braid_protocol::ClusterVersion;

use super::Peers;
use super::table::PeerEntry;

impl Peers {
    /// Returns this node's minimum version until it has a catalog.
    pub fn cluster_version(&self) -> ClusterVersion {
        ClusterVersion(self.cluster_version.load(Ordering::Acquire))
    }

    /// Has no effect unless `version` is higher than the current one.
    pub fn raise_cluster_version(&self, version: ClusterVersion) {
        if version <= self.cluster_version() {
            return;
        }
        // A link from an edge is not in the table. Its keepalive loop closes it.
        let table = self.table.read();
        let links = table.values().flat_map(PeerEntry::iter_links);
        links.filter(|link| link.version < version).for_each(|link| link.close());
        drop(table);
        self.cluster_version.fetch_max(version.0, Ordering::AcqRel);
        tracing::info!("the cluster version is {version}");
    }

    /// Adds `delta` to the number of links from edges with `max_version`.
    pub(super) fn update_edge_link_count(&self, max_version: ClusterVersion, delta: isize) {
        self.update_status(|status| {
            let mut link_counts = self.edge_link_counts.lock();
            *link_counts.entry(max_version).or_default() += delta;
            link_counts.retain(|_, link_count| *link_count > 0);
            let lowest_version = link_counts.keys().next().copied();
            std::mem::replace(&mut status.edge_max_version, lowest_version) != lowest_version
        });
    }
}
