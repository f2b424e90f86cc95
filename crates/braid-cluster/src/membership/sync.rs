//! Keeps this node's copy of the catalog current: fetches, stores and publishes newer versions.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;

use crate::catalog::encoded::EncodedCatalog;
use crate::catalog::{Catalog, ClusterId};
use crate::messages::PeerRequest;
use crate::node::Node;
use crate::transport::ChannelKind;
use crate::{FatalError, PeerMismatch, VersionError};

/// Installs a newer catalog, if the local catalog replica or any peer has one.
pub(crate) async fn sync_catalog(node: &Arc<Node>) -> Result<(), FatalError> {
    let _catalog_guard = node.catalog_lock.lock().await;
    let is_newer = |(cluster, version): (ClusterId, u64)| {
        node.catalog().is_none_or(|local_catalog| {
            local_catalog.cluster_id == cluster && local_catalog.version < version
        })
    };
    let committed_catalog = node.committed_catalog.borrow().clone();
    if let Some(catalog) =
        committed_catalog.filter(|it| is_newer((it.header.cluster_id, it.header.version)))
    {
        node.install_catalog(catalog.decode(&node.config.supported_versions)?).await?;
    }
    for peer in node.peers.list_addresses().into_keys() {
        if node
            .peers
            .inspect_node(peer, |_, status| status.catalog_version)
            .flatten()
            .is_some_and(is_newer)
            && let Some(link) = node.peers.get_link(peer, ChannelKind::Control)
            && let Some(Some(catalog)) =
                link.call_peer::<Option<EncodedCatalog>>(PeerRequest::Catalog).await
            && is_newer((catalog.header.cluster_id, catalog.header.version))
        {
            node.install_catalog(catalog.decode(&node.config.supported_versions)?).await?;
        }
    }
    Ok(())
}

/// Fails if a peer has reported a cluster version above this node's maximum.
pub(crate) fn check_peer_versions(node: &Node) -> Result<(), VersionError> {
    node.peers.list_mismatches().into_iter().try_for_each(|(_, mismatch)| match mismatch {
        PeerMismatch::LocalNodeTooOld { version, max_version } => {
            Err(VersionError::NodeTooOld { version, max_version })
        }
        _ => Ok(()),
    })
}

/// Fails if this node was removed or is too old, or if most storage nodes are in another cluster.
pub(crate) fn check_membership(node: &Node) -> Result<(), FatalError> {
    let mismatches = node.peers.list_mismatches();
    if mismatches.iter().any(|it| it.1 == PeerMismatch::LocalNodeRemoved) {
        return Err(FatalError::Removed);
    }
    check_peer_versions(node)?;
    let dialed_peers =
        mismatches.into_iter().filter(|it| it.1 == PeerMismatch::Cluster).map(|it| it.0);
    let foreign_peers: BTreeSet<_> =
        dialed_peers.chain(node.peers.foreign_peers.list_addresses().into_keys()).collect();
    if foreign_peers.len() > usize::from(node.topology().storage_node_count()) / 2 {
        return Err(FatalError::ClusterMismatch(foreign_peers.into_iter().collect()));
    }
    Ok(())
}

pub(crate) async fn sync_catalog_continuously(
    node: &Arc<Node>,
) -> Result<std::convert::Infallible, FatalError> {
    let (mut peer_changes, mut committed_catalog) =
        (node.peers.subscribe_changes(), node.committed_catalog.subscribe());
    loop {
        sync_catalog(node).await?;
        check_membership(node)?;
        tokio::select! {
            biased;
            _ = peer_changes.changed() => {}
            _ = committed_catalog.changed() => {}
        }
    }
}

impl Node {
    /// Persists a newer `catalog` before applying or publishing it.
    pub async fn install_catalog(
        self: &Arc<Self>,
        catalog: Arc<Catalog>,
    ) -> Result<(), FatalError> {
        self.delete_fenced_replicas(&catalog).await?;
        if let Some(storage) = self.storage.clone() {
            let bytes = Bytes::from(catalog.encode());
            self.blocking.run(move || storage.set_cluster(bytes)).await?;
        }
        self.delete_moved_replicas(&catalog).await?;
        self.publish_catalog(&catalog);
        self.start_replicas(&catalog).await
    }

    pub fn publish_catalog(self: &Arc<Self>, catalog: &Arc<Catalog>) {
        crate::trace::record_catalog(catalog);
        self.peers.raise_cluster_version(catalog.cluster_version);
        self.set_catalog(catalog);
        if **self.users.borrow() != catalog.membership.extension.users {
            self.users.send_replace(Arc::new(catalog.membership.extension.users.clone()));
        }
        self.peers.set_member_list(catalog.cluster_id, catalog.to_member_list());
        let version = Some((catalog.cluster_id, catalog.version));
        self.peers.update_status(|status| {
            std::mem::replace(&mut status.catalog_version, version) != version
        });
        self.dial_peers(catalog.members.iter().map(|(id, member)| (id, &member.address)));
    }
}
