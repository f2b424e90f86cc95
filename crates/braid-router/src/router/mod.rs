//! The front ends' handle on the router. It creates the components, and connects them.

mod cluster_admin;
mod listing;
mod readiness;
mod recovery;
mod users;

use std::sync::Arc;

use braid_auth::{Accounts, Revocation};
use braid_cluster::{Permission, Shards};
use braid_memory::{MemoryBudget, PoolId};
use braid_protocol::{EntryId, Key, Limits};

pub use self::cluster_admin::{AdminError, Partition, Status};
use self::listing::LagCounters;
pub use self::listing::{GroupSummary, Listing, MAX_PAGE_ITEMS, StreamSummary};
use self::readiness::ReadinessCache;
pub use self::readiness::ReadinessError;
use crate::blocking::Waiters;
use crate::client::{Caller, Client, ClientContext};
use crate::error::Error;
use crate::fanout::{FeedSubscriber, Feeds, PartitionReader, Start};
use crate::maintenance::spawn_periodic_tasks;
use crate::pipeline::PipelineExecutor;
use crate::read::{ChunkedReadError, fetch_next_chunk};
use crate::response::Entries;
use crate::shard_client::{ShardClients, StreamDefaults};
use crate::timeout::RequestTimeout;
use crate::transaction::MoveQueues;
use crate::write::Writer;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The partition count of every new stream, if configured.
    pub default_partitions: Option<u16>,
    pub default_limits: Limits,
    pub request_timeout: RequestTimeout,
    /// The router uses the pools for fetched entries and for feeds.
    pub memory: MemoryBudget,
}

/// A handle on the router that authorizes every operation as one caller. Cheap to clone.
#[derive(Clone)]
pub struct Router {
    shared: Arc<SharedRouter>,
    caller: Caller,
}

/// What all handles share. Only the methods of [`Router`] use it.
struct SharedRouter {
    client_context: Arc<ClientContext>,
    accounts: Arc<Accounts>,
    lag_counters: LagCounters,
    readiness: ReadinessCache,
}

impl Router {
    /// Starts the router's tasks, which end when the last clone and client are dropped. The
    /// returned handle has all permissions.
    pub fn start(shards: Arc<dyn Shards>, options: Options) -> Self {
        let Options { default_partitions, default_limits, request_timeout, memory } = options;
        let accounts = Accounts::start(shards.clone());
        let waiters = Waiters::new(shards.clone());
        let stream_defaults =
            StreamDefaults { partitions: default_partitions, limits: default_limits };
        let shard_clients = Arc::new(ShardClients::new(shards, request_timeout, stream_defaults));
        let writer = Writer::new(&shard_clients, default_partitions);
        let memory_pool = memory.pool(PoolId::FetchedEntries).clone();
        let executor = Arc::new(PipelineExecutor::new(shard_clients, writer, memory_pool));
        spawn_periodic_tasks(&executor);
        let feed_capacity_bytes = memory.pool(PoolId::Feeds).capacity_bytes();
        let client_context = Arc::new(ClientContext {
            feeds: Arc::new(Feeds::new(executor.clone(), waiters.clone(), feed_capacity_bytes)),
            move_queues: Arc::new(MoveQueues::new(executor.clone())),
            executor,
            waiters,
        });
        let (lag_counters, readiness) = (LagCounters::default(), ReadinessCache::default());
        let shared = Arc::new(SharedRouter { client_context, accounts, lag_counters, readiness });
        Self { shared, caller: Caller::default() }
    }

    pub fn with_caller(&self, caller: Caller) -> Self {
        Self { shared: self.shared.clone(), caller }
    }

    pub fn require_permission(&self, permission: Permission) -> Result<(), Error> {
        self.caller.require_permission(permission)
    }

    /// See [`Caller::wait_for_revocation`].
    pub fn wait_for_revocation(&self) -> impl Future<Output = Revocation> + Send + use<> {
        self.caller.wait_for_revocation()
    }

    pub fn request_timeout(&self) -> RequestTimeout {
        self.shard_clients().request_timeout()
    }

    /// Creates the client for one connection.
    pub fn create_client(&self) -> Client {
        let mut client = Client::new(self.shared.client_context.clone());
        client.set_caller(self.caller.clone());
        client
    }

    /// Replaces the consumed `entries` with their next chunk. Returns false if there is none.
    pub async fn fetch_next_chunk(&self, entries: &mut Entries) -> Result<bool, ChunkedReadError> {
        fetch_next_chunk(self.shard_clients(), entries).await
    }

    /// Returns the number of blocked clients, and the number of keys that they wait on.
    pub fn count_blocked_clients_and_keys(&self) -> (usize, usize) {
        let (client_count, mut keys) =
            self.shared.client_context.waiters.summarize_blocked_clients();
        keys.extend(self.shared.client_context.feeds.list_blocked_keys().iter().map(Key::digest));
        (client_count + self.shared.client_context.feeds.blocked_client_count(), keys.len())
    }

    /// Subscribes to the stream at `key`, which need not exist yet.
    pub async fn subscribe(&self, key: &Key, start: Start) -> Result<FeedSubscriber, Error> {
        self.caller.require_key_access(Permission::Read, key)?;
        FeedSubscriber::start(&self.shared.client_context.feeds, key, start).await
    }

    /// Subscribes to `partition` of a stream, after the ID `after`, or else from the end.
    pub async fn read_partition(
        &self,
        key: &Key,
        partition: u16,
        after: Option<EntryId>,
    ) -> Result<PartitionReader, Error> {
        self.caller.require_key_access(Permission::Read, key)?;
        let ClientContext { executor, waiters, .. } = &*self.shared.client_context;
        PartitionReader::start(executor, waiters.clone(), key, partition, after).await
    }

    /// Returns the number of feeds on this node, and their total number of readers.
    pub fn count_feeds_and_readers(&self) -> (usize, usize) {
        self.shared.client_context.feeds.count_feeds_and_readers()
    }

    /// Counts the keys that have a blocked group reader, which deleting the key would wake.
    pub fn count_keys_with_group_waiters(&self) -> usize {
        self.shared.client_context.waiters.count_keys_with_group_waiters()
    }

    fn shard_clients(&self) -> &ShardClients {
        self.shared.client_context.executor.shard_clients()
    }

    fn shards(&self) -> &dyn Shards {
        self.shard_clients().shards()
    }
}
