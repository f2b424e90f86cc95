//! The systems under test and their running servers.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use braid_harness::usage::ResourceUsage;
use braid_harness::{Client, Cluster, Redis, Sandbox};
use clap::ValueEnum;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum System {
    /// A Braid cluster, with clients on every node
    Braid,
    /// A primary and two replicas with appendfsync always, and WAIT 1 0 after each pipeline
    RedisReplicated,
    /// One Redis with appendfsync always
    RedisFsync,
    /// One Redis server without persistence
    RedisMemory,
    /// Braid with an unordered group, as the baseline for an `ORDERED` group.
    #[value(skip)]
    BraidPlain,
    #[value(skip)]
    Running,
}

impl System {
    pub fn name(self) -> String {
        let hidden_name = if self == Self::BraidPlain { "braid-plain" } else { "running" };
        self.to_possible_value().map_or(hidden_name.to_owned(), |value| value.get_name().to_owned())
    }
}

pub enum Servers {
    Braid(Cluster),
    Redis(Redis),
    /// Servers that the lab did not start, given by `--address`.
    External(Vec<SocketAddr>),
}

impl Servers {
    pub fn addresses(&self) -> Vec<SocketAddr> {
        match self {
            Self::Braid(cluster) => cluster.addresses(),
            Self::Redis(redis) => vec![redis.address()],
            Self::External(addresses) => addresses.clone(),
        }
    }

    /// Returns the addresses for a reader, separate from writers if possible: any Braid node, or
    /// the Redis replicas.
    pub fn readable_addresses(&self) -> Vec<SocketAddr> {
        match self {
            Self::Redis(redis) if !redis.replica_addresses().is_empty() => {
                redis.replica_addresses()
            }
            _ => self.addresses(),
        }
    }

    /// Reads the resource usage of each process that the lab started.
    pub fn read_usage(&self) -> Result<Vec<ResourceUsage>> {
        match self {
            Self::Braid(cluster) => cluster.read_usage(),
            Self::Redis(redis) => redis.read_usage(),
            Self::External(_) => Ok(Vec::new()),
        }
    }

    /// Reads the total CPU time of all server processes, or `None` if it is unavailable.
    pub fn read_cpu_time(&self) -> Result<Option<Duration>> {
        match self {
            _ if !cfg!(target_os = "linux") => Ok(None),
            Self::Braid(cluster) => cluster.read_cpu_time().map(Some),
            Self::Redis(redis) => redis.read_cpu_time().map(Some),
            Self::External(_) => Ok(None),
        }
    }

    /// Returns `result`. Prints the server logs on failure, and deletes `keys` on external servers.
    pub async fn finish_run<T>(&self, keys: &[String], result: Result<T>) -> Result<T> {
        let sandbox: &Sandbox = match self {
            Self::Braid(cluster) => &cluster.sandbox,
            Self::Redis(redis) => &redis.sandbox,
            Self::External(addresses) => {
                let delete_command = format!("DEL {}", keys.join(" "));
                let delete_future = async {
                    Client::connect(addresses[0]).await?.run_command(&delete_command).await
                };
                let delete_result = delete_future.await;
                return result.and_then(|value| delete_result.map(|_| value));
            }
        };
        result.inspect_err(|_| eprint!("{}", sandbox.read_log_tails()))
    }
}
