//! Opens a node's storage, and reinitializes it if it is damaged and peers can repair it.

use std::sync::Arc;

use braid_storage::{Damage, Error, Identity, Storage};

use super::{PeerWaiter, obtain_initial_catalog};
use crate::catalog::Catalog;
use crate::catalog::encoded::EncodedCatalog;
use crate::catalog::placement::REPLICATION_FACTOR;
use crate::error::FatalErrorCell;
use crate::identity::history::History;
use crate::maintenance::has_repair_sources;
use crate::membership::sync::{check_peer_versions, sync_catalog};
use crate::node::discovery::discover_addresses;
use crate::node::{Addresses, Node};
use crate::service::create_peer_service;
use crate::{Config, FatalError, Platform, StartError};

/// Opens the data directory. Damaged data is quarantined, but only once peers can rebuild all of
/// it. If `member_addresses` is empty, it is then filled from the damaged directory's catalog.
pub(crate) async fn open_storage(
    config: &Config,
    platform: &Platform,
    member_addresses: &mut Addresses,
    fatal_error: &FatalErrorCell,
) -> Result<(Storage, Arc<History>), StartError> {
    // Checked first: recovery writes to the directory, and may take a newer format for damage.
    let stored_catalog =
        decode_stored_catalog(Storage::read_identity(&*platform.disk).as_ref(), config)?;
    let blocking = platform.create_blocking_executor();
    let try_open = || {
        let (disk, mut options) = (platform.disk.clone(), platform.storage.clone());
        // Set only after a successful open, because a failed open may be retried.
        let (fatal_error, error_cell) =
            (fatal_error.clone(), Arc::new(std::sync::OnceLock::<FatalErrorCell>::new()));
        let hook_cell = error_cell.clone();
        options.on_fatal = Arc::new(move |error| {
            hook_cell
                .get()
                .into_iter()
                .for_each(|fatal_error| fatal_error.set_error(error.clone().into()));
        });
        blocking.run(move || {
            Storage::open(disk, options).inspect(|_| drop(error_cell.set(fatal_error)))
        })
    };
    let storage = match try_open().await {
        Err(Error::Damaged(damage)) => {
            if let Some(catalog) = stored_catalog.filter(|_| member_addresses.is_empty()) {
                *member_addresses = catalog.list_addresses();
            }
            if config.peers.len().max(member_addresses.len()) < REPLICATION_FACTOR {
                return Err(StartError::Damaged(damage));
            }
            wait_for_repair_sources(config, platform, member_addresses, &damage).await?;
            let disk = platform.disk.clone();
            let quarantine_path = blocking.run(move || Storage::move_damaged_files(&*disk)).await?;
            tracing::warn!(
                "moved the damaged data to {quarantine_path}; repairing this node from its peers: \
                 the damaged data is deleted after the repair"
            );
            try_open().await?
        }
        result => result?,
    };
    let history =
        History::open(storage.clone(), blocking.clone(), platform.storage.new_disk_id).await?;
    Ok((storage, Arc::new(history)))
}

/// Decodes the catalog in a data directory's `identity`, if it has one. Fails if its cluster
/// version is not in `config.supported_versions`.
pub(super) fn decode_stored_catalog(
    identity: Option<&Identity>,
    config: &Config,
) -> Result<Option<Arc<Catalog>>, FatalError> {
    let Some(bytes) = identity.and_then(|it| it.cluster.clone()) else { return Ok(None) };
    let catalog = EncodedCatalog::try_from(bytes).map_err(|_| FatalError::UndecodableCatalog)?;
    catalog.decode(&config.supported_versions).map(Some)
}

/// Connects as an edge, and waits until each of this node's groups has a leader and all of its
/// other replicas.
async fn wait_for_repair_sources(
    config: &Config,
    platform: &Platform,
    member_addresses: &Addresses,
    damage: &Damage,
) -> Result<(), StartError> {
    tracing::error!("{damage}");
    let local_node_id = config.node_id;
    let peers = member_addresses
        .clone()
        .into_iter()
        .chain(config.peers.clone())
        .filter(|(it, _)| *it != local_node_id)
        .collect();
    let join_contact = config.join.as_ref().map(|join| join.contact.clone());
    let config = Config { is_edge: true, join: None, peers, ..config.clone() };
    let observer =
        Node::new(config, platform, None, FatalErrorCell::default(), create_peer_service);
    let _shutdown_guard = observer.shutdown_token.clone().drop_guard();
    observer.start_networking(platform, &Addresses::new());
    observer.spawn(discover_addresses(observer.clone(), join_contact));
    let catalog = obtain_initial_catalog(&observer).await?;
    if !catalog.members.contains_key(&local_node_id) {
        return Err(StartError::Damaged(damage.clone()));
    }
    let mut waiter = PeerWaiter::new(&observer);
    loop {
        check_peer_versions(&observer).map_err(FatalError::from)?;
        sync_catalog(&observer).await?;
        let catalog = observer.catalog().unwrap_or_else(|| catalog.clone());
        if has_repair_sources(&observer, &catalog, local_node_id) {
            return Ok(());
        }
        waiter
            .wait_for_change(|| {
                "waiting for the other replicas, to repair this node from them".into()
            })
            .await;
    }
}
