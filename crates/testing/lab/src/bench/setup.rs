//! Selects and starts the servers for a benchmark.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use braid_harness::{Cluster, Redis, RedisBinary, RedisMode};
use clap::{Args, value_parser};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};

use super::driver::Target;
use super::systems::{Servers, System};

#[derive(Args)]
pub struct ServerOptions {
    /// The systems to compare
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        default_value = "braid,redis-replicated"
    )]
    systems: Vec<System>,

    /// Benchmark running servers at these loopback addresses. Keys created there are deleted
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_loopback_address)]
    #[arg(conflicts_with_all = ["systems", "nodes", "partitions", "braid", "node_flags"])]
    address: Vec<SocketAddr>,

    /// The Redis 8.8 server binary [default: $REDIS_SERVER, or redis-server on the PATH]
    #[arg(long, value_name = "PROGRAM")]
    redis_server: Option<PathBuf>,

    #[command(flatten)]
    cluster: ClusterOptions,
}

#[derive(Args)]
pub struct ClusterOptions {
    /// The number of Braid nodes to start
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u16).range(1..=64))]
    nodes: u16,

    /// The value of Braid's --partitions flag
    #[arg(long, value_name = "N")]
    partitions: Option<u16>,

    /// The braid binary [default: braid, in this binary's directory]
    #[arg(long, value_name = "PROGRAM")]
    braid: Option<PathBuf>,

    /// Additional flags for each Braid node
    #[arg(last = true, value_name = "FLAG")]
    node_flags: Vec<String>,
}

impl ClusterOptions {
    pub fn find_binary(&self) -> Result<PathBuf> {
        braid_harness::find_braid_binary(self.braid.clone())
    }

    pub async fn start_cluster(&self, binary: &Path) -> Result<Cluster> {
        let partitions_flag = self.partitions.map(|count| format!("--partitions={count}"));
        let flags: Vec<_> =
            partitions_flag.iter().chain(&self.node_flags).map(|flag| &flag[..]).collect();
        Cluster::start(binary, self.nodes, &flags).await
    }
}

fn parse_loopback_address(text: &str) -> Result<SocketAddr> {
    let address: SocketAddr = text.parse().context("expected IP:PORT, such as 127.0.0.1:6379")?;
    ensure!(address.ip().is_loopback(), "{address} is not a loopback address");
    Ok(address)
}

enum ServerBinary {
    Braid(PathBuf),
    Redis(RedisBinary, RedisMode),
    External,
}

/// Starts new servers of one system for each run.
pub struct Launcher<'a> {
    pub system: System,
    binary: ServerBinary,
    options: &'a ServerOptions,
}

impl ServerOptions {
    /// Resolves every binary up front, so that a missing one is reported before any run starts.
    pub fn create_launchers(&self) -> Result<Vec<Launcher<'_>>> {
        warn_if_results_unreliable();
        raise_open_file_limit()?;
        let find_redis = |mode| {
            RedisBinary::find(self.redis_server.clone())
                .map(|server| ServerBinary::Redis(server, mode))
        };
        let create_launcher = |&system| {
            let binary = match system {
                System::Braid | System::BraidPlain => {
                    ServerBinary::Braid(self.cluster.find_binary()?)
                }
                System::RedisReplicated => find_redis(RedisMode::Replicated)?,
                System::RedisFsync => find_redis(RedisMode::Fsync)?,
                System::RedisMemory => find_redis(RedisMode::Memory)?,
                System::Running => ServerBinary::External,
            };
            Ok(Launcher { system, binary, options: self })
        };
        let systems = if self.address.is_empty() { &self.systems[..] } else { &[System::Running] };
        systems.iter().map(create_launcher).collect()
    }

    /// Builds a JSON report of the server settings and the benchmark's `options` and `results`.
    pub fn build_report(&self, options: Value, results: impl serde::Serialize) -> Result<Value> {
        Ok(json!({
            "cores": std::thread::available_parallelism()?,
            "nodes": self.address.is_empty().then_some(self.cluster.nodes),
            "partitions": self.cluster.partitions,
            "node_flags": self.cluster.node_flags,
            "options": options,
            "results": results,
        }))
    }
}

impl Launcher<'_> {
    pub async fn start_servers(&self) -> Result<Servers> {
        let ServerOptions { cluster, address, .. } = self.options;
        Ok(match &self.binary {
            ServerBinary::Braid(binary) => Servers::Braid(cluster.start_cluster(binary).await?),
            ServerBinary::Redis(server, mode) => Servers::Redis(Redis::start(server, *mode).await?),
            ServerBinary::External => Servers::External(address.clone()),
        })
    }

    /// On external servers, `key` gets a random suffix to avoid collisions with existing keys.
    pub fn build_target(&self, servers: &Servers, key: &str, value_bytes: usize) -> Target {
        let key = match self.system {
            System::Running => format!("{key}-{:x}", rand::random::<u64>()),
            _ => key.to_owned(),
        };
        let uses_wait = self.system == System::RedisReplicated;
        Target { addresses: servers.addresses(), uses_wait, key, value_bytes, password: None }
    }
}

pub fn raise_open_file_limit() -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}

pub fn warn_if_results_unreliable() {
    if cfg!(debug_assertions) {
        eprintln!("warning: this is a debug build; build with --release for valid results");
    }
    #[cfg(target_os = "linux")]
    {
        const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;
        let temp_directory = std::env::temp_dir();
        if rustix::fs::statfs(&temp_directory).is_ok_and(|fs| fs.f_type == TMPFS_MAGIC) {
            eprintln!(
                "warning: {temp_directory:?} is on tmpfs, where fsync is a no-op; set TMPDIR to a disk"
            );
        }
    }
}
