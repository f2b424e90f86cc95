//! The state that all of a node's RESP connections share.

pub mod clients;
pub mod slowlog;
pub mod stats;

use std::time::Instant;

use braid_memory::MemoryBudget;
use braid_pubsub::PubSub;
use braid_router::{LoginThrottle, Router};
use braid_tls::Tls;

use self::clients::ClientRegistry;
use self::slowlog::SlowLog;
use self::stats::Stats;

#[derive(Clone)]
pub struct Options {
    pub max_connections: usize,
    /// If set, clients must authenticate with `AUTH` before they can run commands.
    pub password: Option<String>,
    pub tls: Option<Tls>,
    /// Must be the router's budget, so that idle clients are evicted when its reads need memory.
    pub memory: MemoryBudget,
    /// Shared with the node's other listeners.
    pub login_throttle: LoginThrottle,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            max_connections: 50_000,
            password: None,
            tls: None,
            memory: MemoryBudget::default(),
            login_throttle: LoginThrottle::default(),
        }
    }
}

pub struct Server {
    pub router: Router,
    pub pubsub: PubSub,
    pub options: Options,
    pub started_at: Instant,
    pub clients: ClientRegistry,
    pub stats: Stats,
    pub slowlog: SlowLog,
}
