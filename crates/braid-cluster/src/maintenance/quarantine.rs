//! Deletes quarantined data once the cluster no longer depends on it.

use std::sync::Arc;
use std::time::Duration;

use super::damage::is_voter_in_all_groups;
use crate::catalog::balance;
use crate::node::Node;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Waits until every group has a leader, and the repair has finished or has run out of disk space.
pub(super) async fn delete_quarantined_data_after_repair(node: Arc<Node>) {
    let Some(storage) = node.storage.clone() else { return };
    let task_storage = storage.clone();
    let Ok(directories) = node.blocking.run(move || task_storage.list_damaged_directories()).await
    else {
        return;
    };
    for directory in directories {
        while !can_delete_quarantined_data(&node, storage.is_full()) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        let storage = storage.clone();
        match node.blocking.run(move || storage.remove_damaged_directory(&directory)).await {
            Ok(path) => tracing::info!("deleted the damaged data in {path}"),
            Err(error) => tracing::warn!("cannot delete the damaged data: {error}"),
        }
    }
}

fn can_delete_quarantined_data(node: &Node, is_disk_full: bool) -> bool {
    let Some(catalog) = node.catalog() else { return false };
    // A catalog that does not record this disk may be stale, or belong to a second cluster.
    let is_recorded =
        catalog.has_member_disk(node.config.node_id, Some(node.peers.identity.disk_id));
    let is_repaired = || balance::is_balanced(&catalog) && is_voter_in_all_groups(node, &catalog);
    is_recorded
        && catalog.members.len() > 1
        && catalog.groups.keys().all(|&group| node.peers.leader(group).is_some())
        && (is_disk_full || is_repaired())
}
