//! Abstracts a node's network, wall clock, disk and randomness, so a simulation can replace them.
//!
//! The rest of the crate uses only this module and tokio's time.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use braid_storage::{Disk, Options, RealDisk};
use tokio::net::TcpListener;

use crate::blocking::BlockingExecutor;
use crate::clock::WallClock;
use crate::transport::{TcpNetwork, create_system_resolver};
use crate::{Config, Network, Resolver};

struct SystemClock;

impl WallClock for SystemClock {
    fn unix_ms(&self) -> u64 {
        SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .map_or(0, |since_epoch| since_epoch.as_millis() as u64)
    }
}

pub struct Platform {
    pub network: Arc<dyn Network>,
    pub clock: Arc<dyn WallClock>,
    pub disk: Arc<dyn Disk>,
    /// If `use_threads` is off, the node starts no threads, and drives the storage from a task.
    pub storage: Options,
    /// Seeds the cluster ID and the handshake challenges, so it must never repeat.
    pub seed: [u8; 32],
}

impl Platform {
    pub fn from_system(config: &Config, peer_listener: TcpListener) -> Self {
        Self::with_resolver(config, peer_listener, create_system_resolver())
    }

    /// Like [`Self::from_system`], but uses `resolver` instead of the system resolver.
    pub fn with_resolver(config: &Config, peer_listener: TcpListener, resolver: Resolver) -> Self {
        let mut storage = Options::new(config.node_id, rand::random());
        storage.quota_bytes = config.quota_bytes;
        Self {
            network: Arc::new(TcpNetwork::new(peer_listener, config.tls.clone(), resolver)),
            clock: Arc::new(SystemClock),
            disk: Arc::new(RealDisk::new(config.data_dir.clone())),
            storage,
            seed: rand::random(),
        }
    }

    pub(crate) fn create_blocking_executor(&self) -> BlockingExecutor {
        if self.storage.use_threads {
            BlockingExecutor::Threads
        } else {
            BlockingExecutor::Inline(self.disk.clone())
        }
    }
}
