//! The state that all of a node's tasks share: peers, storage, catalog and replicas.

pub(crate) mod discovery;
pub(crate) mod disk_latency;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use braid_protocol::NodeId;
use braid_storage::{RaftGroupId, Storage};
use bytes::Bytes;
use dashmap::DashMap;
use futures_util::future::BoxFuture;
use parking_lot::RwLock;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::blocking::BlockingExecutor;
use crate::catalog::Catalog;
use crate::catalog::encoded::EncodedCatalog;
use crate::clock::{Clock, MAX_CLOCK_SKEW_MS};
use crate::error::FatalErrorCell;
use crate::identity::history::History;
use crate::replica::Replica;
use crate::transport::{NodeIdentity, PeerService, Peers};
use crate::{Config, FatalError, Platform, Topology, Users};
use disk_latency::monitor_disk_latency;

pub(crate) type Addresses = BTreeMap<NodeId, String>;

/// Handles the relayed calls that a storage node receives.
pub type Relay = Box<dyn Fn(Bytes) -> BoxFuture<'static, Option<Bytes>> + Send + Sync>;

/// Creates the handler of the requests that a node receives from its peers.
type ServiceFactory = fn(Arc<Node>) -> Arc<dyn PeerService>;

pub(crate) struct Node {
    pub relay_handler: std::sync::OnceLock<Relay>,
    pub config: Config,
    pub peers: Arc<Peers>,
    /// `None` on an edge.
    pub storage: Option<Storage>,
    pub blocking: BlockingExecutor,
    pub fatal_error: FatalErrorCell,
    /// The last catalog that the local catalog replica applied. It may not be stored yet.
    pub committed_catalog: watch::Sender<Option<EncodedCatalog>>,
    /// The users in the current catalog.
    pub users: watch::Sender<Arc<Users>>,
    /// Held from requesting a peer's catalog until that catalog is stored.
    pub catalog_lock: tokio::sync::Mutex<()>,
    pub shutdown_token: CancellationToken,
    catalog: RwLock<(Option<Arc<Catalog>>, Arc<Topology>)>,
    pub replicas: DashMap<RaftGroupId, Arc<Replica>>,
    is_leaving: AtomicBool,
    tasks: TaskTracker,
    create_service: ServiceFactory,
}

impl Node {
    pub fn new(
        config: Config,
        platform: &Platform,
        stored_state: Option<(Storage, Arc<History>)>,
        fatal_error: FatalErrorCell,
        create_service: ServiceFactory,
    ) -> Arc<Self> {
        let (storage, history) = stored_state.unzip();
        let mut seed = platform.seed;
        // A joining or damaged node first runs as an edge, and must not reuse a challenge.
        seed[0] ^= u8::from(config.is_edge) | u8::from(config.join.is_some()) << 1;
        let mut random = StdRng::from_seed(seed);
        let identity = NodeIdentity {
            node: config.node_id,
            is_edge: config.is_edge,
            disk_id: storage.as_ref().map_or(0, |storage| storage.identity().disk_id),
            run_id: random.random(),
            address: config.peers.get(&config.node_id).cloned().unwrap_or_default(),
            listed_nodes: config.peers.keys().copied().filter(|_| config.join.is_none()).collect(),
            zone: config.zone.clone(),
            max_version: *config.supported_versions.end(),
        };
        let clock = Clock::new(platform.clock.clone());
        let peers = Arc::new(Peers::new(
            identity,
            &config,
            platform.network.clone(),
            clock,
            random,
            history,
        ));
        Arc::new(Self {
            relay_handler: Default::default(),
            shutdown_token: peers.shutdown_token.clone(),
            peers,
            config,
            storage,
            blocking: platform.create_blocking_executor(),
            fatal_error,
            committed_catalog: watch::Sender::default(),
            users: watch::Sender::default(),
            catalog_lock: tokio::sync::Mutex::default(),
            catalog: RwLock::new((None, Arc::new(Topology::new(Vec::new(), [].into(), 0)))),
            replicas: DashMap::new(),
            is_leaving: AtomicBool::new(false),
            tasks: TaskTracker::new(),
            create_service,
        })
    }

    /// Runs `task` until it completes or the node stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.shutdown_token.clone().run_until_cancelled_owned(task));
    }

    pub fn catalog(&self) -> Option<Arc<Catalog>> {
        self.catalog.read().0.clone()
    }

    /// Waits for any catalog sync in progress before returning `None`, which permits a bootstrap.
    pub async fn get_catalog_after_sync(&self) -> Option<Arc<Catalog>> {
        if self.catalog().is_none() {
            drop(self.catalog_lock.lock().await);
        }
        self.catalog()
    }

    pub fn set_catalog(&self, catalog: &Arc<Catalog>) {
        *self.catalog.write() = (Some(catalog.clone()), Arc::new(catalog.to_topology()));
    }

    pub fn topology(&self) -> Arc<Topology> {
        self.catalog.read().1.clone()
    }

    pub fn replica(&self, group: RaftGroupId) -> Option<Arc<Replica>> {
        self.replicas.get(&group).map(|replica| replica.clone())
    }

    pub fn list_replicas(&self) -> Vec<Arc<Replica>> {
        let mut replicas: Vec<_> = self.replicas.iter().map(|replica| replica.clone()).collect();
        replicas.sort_by_key(|replica| replica.group_id);
        replicas
    }

    /// Dials the configured peers and `extra_peers`, and starts accepting peer connections.
    pub fn start_networking(self: &Arc<Self>, platform: &Platform, extra_peers: &Addresses) {
        self.dial_peers(extra_peers.iter().chain(&self.config.peers));
        let Some(storage) = self.storage.clone() else { return };
        let node = Arc::downgrade(self);
        let listener = platform.network.listen(Arc::new(move |incoming| {
            let Some(node) = node.upgrade() else { return Box::pin(futures_util::stream::empty()) };
            let service = (node.create_service)(node.clone());
            let (outgoing, serve_task) = node.peers.clone().accept_connection(incoming, service);
            node.spawn(serve_task);
            outgoing
        }));
        let fatal_error = self.fatal_error.clone();
        self.spawn(async move {
            fatal_error.set_error(FatalError::Listener(listener.await.to_string()))
        });
        self.spawn(monitor_disk_latency(self.clone(), storage.clone()));
        self.spawn(self.clone().monitor_local_status(storage));
        if let Some(history) = self.peers.history.clone() {
            self.spawn(async move { history.save_periodically().await });
        }
    }

    pub fn dial_peers<'a>(self: &Arc<Self>, peers: impl Iterator<Item = (&'a NodeId, &'a String)>) {
        let service = (self.create_service)(self.clone());
        for task in peers.flat_map(|(&peer, address)| self.peers.add_peer(peer, address, &service))
        {
            self.spawn(task);
        }
    }

    pub fn is_leaving(&self) -> bool {
        self.is_leaving.load(Ordering::Relaxed)
    }

    pub fn mark_leaving(&self) {
        self.is_leaving.store(true, Ordering::Relaxed);
        self.peers.update_status(|status| std::mem::take(&mut status.can_lead));
    }

    /// Updates this node's status from its clock skew and free disk space, once per tick.
    async fn monitor_local_status(self: Arc<Self>, storage: Storage) {
        let mut ticker = self.peers.clock.create_ticker(self.peers.tick_interval);
        let (mut was_trusted, mut was_full) = (true, false);
        loop {
            let skew_ms = self.peers.find_excess_skew_ms(self.peers.clock.now());
            let (is_trusted, is_full) = (skew_ms.is_none(), storage.is_full());
            match (std::mem::replace(&mut was_trusted, is_trusted), skew_ms) {
                (true, Some(skew_ms)) => tracing::warn!(
                    "clock skew exceeds the limit of {MAX_CLOCK_SKEW_MS} ms: this clock is \
                     {skew_ms} ms from the majority's; transferring leadership"
                ),
                (false, None) => tracing::info!("clock skew is within the limit again"),
                _ => {}
            }
            match (std::mem::replace(&mut was_full, is_full), is_full) {
                (false, true) => tracing::warn!("the disk is full; rejecting new entries"),
                (true, false) => tracing::info!("the disk has free space again"),
                _ => {}
            }
            self.peers.update_status(|status| {
                let previous = (status.can_lead, status.is_disk_full);
                (status.can_lead, status.is_disk_full) =
                    (is_trusted && !self.is_leaving() && !status.is_damaged, is_full);
                previous != (status.can_lead, status.is_disk_full)
            });
            ticker.tick().await;
        }
    }

    /// Runs storage writes and maintenance in a task, if storage threads are disabled.
    pub fn spawn_storage_driver(&self, write_queued: Arc<Notify>) {
        let Some(storage) = self.storage.clone().filter(|_| self.blocking.is_inline()) else {
            return;
        };
        let blocking = self.blocking.clone();
        self.spawn(async move {
            let opened_at = Instant::now();
            let mut maintenance_ticker = tokio::time::interval(Duration::from_millis(100));
            maintenance_ticker.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
            // Errors reach `fatal_error` through the storage's `on_fatal` hook.
            loop {
                let is_maintenance_due = tokio::select! {
                    biased;
                    _ = maintenance_ticker.tick() => true,
                    () = write_queued.notified() => false,
                };
                if !is_maintenance_due {
                    // Simulates sync latency, during which a power failure loses pending writes.
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
                blocking.wait_for_simulated_disk().await;
                while is_maintenance_due
                    && matches!(storage.run_maintenance(opened_at.elapsed()), Ok(true))
                {
                }
                while matches!(storage.flush_log(), Ok(true)) {}
            }
        });
    }

    pub async fn shutdown(&self) {
        self.shutdown_token.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.peers.update_status(|status| !std::mem::take(&mut status.leader_terms).is_empty());
        let replicas = self.list_replicas();
        self.replicas.clear();
        let stop_replicas =
            futures_util::future::join_all(replicas.iter().map(|it| it.raft.shutdown()));
        // Close concurrently: without storage threads, a Raft that awaits a sync would never stop.
        let close_storage = async {
            let storage = self.storage.clone()?;
            self.blocking.run(move || storage.close()).await.err()
        };
        if let (_, Some(error)) = tokio::join!(stop_replicas, close_storage) {
            tracing::error!("cannot close the storage: {error}");
        }
    }
}
