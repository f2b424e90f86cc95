//! Operations on whole replicas, outside Raft: digest comparison, replacement, and rebuilding a
//! group from a surviving replica.

mod comparison;
mod damage;
mod quarantine;
mod recovery;

use std::sync::Arc;

use braid_storage::RaftGroupId;
use bytes::Bytes;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

pub(crate) use self::damage::has_repair_sources;
use crate::FatalError;
use crate::encoding::{decode_value, encode_value};
use crate::identity::RaftId;
use crate::messages::{MaintenanceOperation, PeerRequest};
use crate::node::Node;
use crate::transport::ChannelKind;

pub(crate) use self::recovery::{execute_recovery, plan_recovery};

pub(crate) fn spawn_maintenance_tasks(node: &Arc<Node>) {
    node.spawn(comparison::compare_replicas_periodically(node.clone()));
    node.spawn(damage::coordinate_repairs(node.clone()));
    node.spawn(quarantine::delete_quarantined_data_after_repair(node.clone()));
}

/// Runs `operation` on the local or remote replica `id`. Returns `None` if there is no result.
async fn call_replica<T: DeserializeOwned>(
    node: &Arc<Node>,
    group: RaftGroupId,
    id: RaftId,
    operation: MaintenanceOperation,
) -> Option<T> {
    let result: Bytes = if node.peers.is_local(id.node) {
        run_operation(node, group, id, operation).await?
    } else {
        let link = node.peers.get_link(id.node, ChannelKind::Control)?;
        link.call_peer(PeerRequest::Maintenance(group, id, operation)).await?
    };
    decode_value(&result).ok()
}

/// Returns the encoded result. The operation completes even if the caller is cancelled.
pub(crate) async fn run_operation(
    node: &Arc<Node>,
    group: RaftGroupId,
    id: RaftId,
    operation: MaintenanceOperation,
) -> Option<Bytes> {
    let (sender, result) = oneshot::channel();
    let task_node = node.clone();
    node.spawn(async move {
        match dispatch_operation(&task_node, group, id, operation).await {
            Ok(encoded) => drop(sender.send(encoded)),
            Err(error) => task_node.fatal_error.set_error(error),
        }
    });
    result.await.ok()?
}

async fn dispatch_operation(
    node: &Arc<Node>,
    group: RaftGroupId,
    id: RaftId,
    operation: MaintenanceOperation,
) -> Result<Option<Bytes>, FatalError> {
    // Installing a catalog also creates and deletes replicas, so take the same lock.
    let is_exclusive =
        matches!(operation, MaintenanceOperation::Replace | MaintenanceOperation::Rebuild(_));
    let _catalog_lock = if is_exclusive { Some(node.catalog_lock.lock().await) } else { None };
    let replica = node.replica(group).filter(|replica| replica.state.raft_id == id);
    let Some((replica, catalog)) = replica.zip(node.catalog()) else { return Ok(None) };
    match operation {
        MaintenanceOperation::ReadDigest(index) => {
            return Ok(comparison::read_digest(&replica, index).await.as_ref().map(encode_value));
        }
        MaintenanceOperation::Report => {
            return Ok(recovery::build_replica_report(&replica).await.as_ref().map(encode_value));
        }
        MaintenanceOperation::Replace => {
            tracing::error!("this node's replica of {group} differs from a majority: replacing it");
            node.delete_replica(group).await?;
        }
        MaintenanceOperation::Rebuild(next_catalog) => {
            node.stop_replica(group).await;
            let result = replica.state.force_single_voter(next_catalog).await;
            result.map_err(|error| {
                FatalError::from_replica_failure(&replica.state.storage, group, &error)
            })?;
            tracing::warn!("rebuilt {group} with this node's replica as its only voter");
        }
    }
    node.start_replicas(&catalog).await?;
    Ok(Some(encode_value(&())))
}
