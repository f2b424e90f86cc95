//! Implements `--join`: requests membership and a node ID from a member, before storage is opened.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use braid_protocol::NodeId;
use braid_storage::Storage;
use tokio::time::{Instant, sleep};

use super::storage::decode_stored_catalog;
use crate::catalog::Catalog;
use crate::catalog::change::CatalogChange;
use crate::error::{CatalogChangeError, FatalErrorCell};
use crate::membership::change::{CatalogChangeResult, JOIN_TIMEOUT};
use crate::node::Node;
use crate::service::create_peer_service;
use crate::transport::DialError;
use crate::{Config, JoinConfig, PeerMismatch, Platform, StartError};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// Sets the node ID in `config` and `platform`, and returns the members' addresses.
pub(crate) async fn join_cluster(
    join: &JoinConfig,
    config: &mut Config,
    platform: &mut Platform,
) -> Result<BTreeMap<NodeId, String>, StartError> {
    let temporary_node = Node::new(
        Config { is_edge: true, ..config.clone() },
        platform,
        None,
        FatalErrorCell::default(),
        create_peer_service,
    );
    if config.is_edge {
        config.join = None;
        return Ok(request_catalog_with_retry(&temporary_node, join, None).await?.list_addresses());
    }
    let identity = Storage::read_identity(&*platform.disk);
    let node = Some(config.node_id)
        .filter(|&it| it != Config::EDGE_NODE_ID)
        .or(identity.as_ref().map(|it| it.node));
    let disk_id = identity.as_ref().map_or(platform.storage.new_disk_id, |it| it.disk_id);
    let stored_catalog = decode_stored_catalog(identity.as_ref(), config)?;
    let has_local_address = |catalog: &Catalog, node: NodeId| {
        catalog.members.get(&node).is_some_and(|it| it.address == join.address)
    };
    // A member may start while its contact is down, but not on another cluster's directory.
    if let Some(stored_catalog) = &stored_catalog
        && let Ok(Ok(contact_catalog)) = request_catalog(&temporary_node, join, None).await
        && contact_catalog.header.cluster_id != stored_catalog.cluster_id
    {
        return Err(StartError::Contact {
            address: join.contact.clone(),
            mismatch: PeerMismatch::Cluster,
        });
    }
    // Another node's directory is rejected later, when the storage is opened.
    let is_foreign_directory = identity.is_some_and(|it| Some(it.node) != node);
    // A member with a new address skips the catalog change, whose quorum may depend on it.
    let is_member = |catalog: &Catalog| node.is_some_and(|it| catalog.members.contains_key(&it));
    let catalog = match stored_catalog.filter(|it| is_foreign_directory || is_member(it)) {
        Some(stored_catalog) => stored_catalog,
        None => {
            let (address, supported_versions) =
                (join.address.clone(), config.supported_versions.clone());
            let change = CatalogChange::Join { node, disk_id, address, supported_versions };
            request_catalog_with_retry(&temporary_node, join, Some(change)).await?
        }
    };
    let node = node
        .or_else(|| catalog.members.keys().copied().find(|&it| has_local_address(&catalog, it)));
    config.node_id = node.ok_or(StartError::Join(CatalogChangeError::Unconfirmed))?;
    config.peers.insert(config.node_id, join.address.clone());
    platform.storage.node_id = config.node_id;
    Ok(catalog.list_addresses())
}

async fn request_catalog_with_retry(
    temporary_node: &Node,
    join: &JoinConfig,
    change: Option<CatalogChange>,
) -> Result<Arc<Catalog>, StartError> {
    let mut next_log_at = Instant::now();
    loop {
        let reason = match request_catalog(temporary_node, join, change.as_ref()).await {
            Ok(Ok(catalog)) => {
                return Ok(catalog.decode(&temporary_node.config.supported_versions)?);
            }
            Ok(Err(rejection @ CatalogChangeError::Rejected(_))) => {
                return Err(StartError::Join(rejection));
            }
            Err(DialError::Mismatch(mismatch)) => {
                return Err(StartError::Contact { address: join.contact.clone(), mismatch });
            }
            Ok(Err(CatalogChangeError::Unconfirmed | CatalogChangeError::Conflict)) => {
                "cannot reach the catalog leader".to_owned()
            }
            Err(error) => error.to_string(),
        };
        if Instant::now() >= next_log_at {
            tracing::info!("waiting to join: the node at {} {reason}", join.contact);
            next_log_at = Instant::now() + LOG_INTERVAL;
        }
        sleep(RETRY_INTERVAL).await;
    }
}

async fn request_catalog(
    temporary_node: &Node,
    join: &JoinConfig,
    change: Option<&CatalogChange>,
) -> Result<CatalogChangeResult, DialError> {
    let mut connection = temporary_node.peers.dial_join_contact(&join.contact).await?;
    connection.send(&change);
    connection.receive(JOIN_TIMEOUT).await.ok_or(DialError::NoResponse)
}
