//! Runs Redis 8.8 as child processes, as the reference for comparisons with Braid.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::usage::ResourceUsage;
use crate::{Client, Host, Ports, Process, Sandbox, wait_until};

/// The path of a `redis-server` binary of the version that Braid is compatible with.
#[derive(Clone, Debug)]
pub struct RedisBinary(PathBuf);

impl RedisBinary {
    /// Uses `explicit_path`, or else `$REDIS_SERVER`, or else `redis-server` on the `PATH`.
    pub fn find(explicit_path: Option<PathBuf>) -> Result<Self> {
        const USAGE_HINT: &str = "specify a Redis 8.8 binary with --redis-server or REDIS_SERVER";
        let path = explicit_path.or_else(|| std::env::var_os("REDIS_SERVER").map(PathBuf::from));
        let path = path.unwrap_or_else(|| "redis-server".into());
        let output = Command::new(&path).arg("--version").output();
        let output = output.with_context(|| format!("cannot run {path:?}; {USAGE_HINT}"))?;
        let version_output = String::from_utf8_lossy(&output.stdout);
        let version = version_output.split_whitespace().find_map(|word| word.strip_prefix("v="));
        let version = version.unwrap_or("unknown");
        ensure!(version.starts_with("8.8."), "{path:?} has version {version:?}; {USAGE_HINT}");
        Ok(Self(path))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RedisMode {
    /// One server without persistence.
    Memory,
    /// One server with `appendfsync always`.
    Fsync,
    /// A primary and two replicas, all with `appendfsync always`.
    Replicated,
}

#[derive(Debug)]
pub struct Redis {
    /// The primary, followed by any replicas.
    processes: Vec<Process>,
    hosts: [Host; 3],
    ports: Ports,
    pub sandbox: Sandbox,
}

impl Redis {
    /// Starts the servers, and waits until they accept commands and the replicas are in sync.
    pub async fn start(binary: &RedisBinary, mode: RedisMode) -> Result<Self> {
        Self::start_on_hosts([Host::LOCAL; 3], binary, mode).await
    }

    /// Like [`Self::start`], on `hosts`. The primary runs on the first host.
    pub async fn start_on_hosts(
        hosts: [Host; 3],
        binary: &RedisBinary,
        mode: RedisMode,
    ) -> Result<Self> {
        let replica_count = if mode == RedisMode::Replicated { 2 } else { 0 };
        let (sandbox, ports) = (Sandbox::new()?, Ports::reserve(1 + replica_count)?);
        let mut redis = Self { processes: Vec::new(), hosts, ports, sandbox };
        for index in 0..=replica_count {
            redis.spawn_server(binary, mode, index).await?;
        }
        if replica_count > 0 {
            // A replica starts to receive writes some time after it loads the initial snapshot.
            let mut client = redis.connect().await?;
            client.run_command("SET probe 1").await?;
            client.run_command("DEL probe").await?;
            let replication_ready = wait_until("the Redis replicas to synchronize", async || {
                Ok((client.run_command("WAIT 2 100").await?.as_integer()? == 2).then_some(()))
            });
            replication_ready.await.with_context(|| redis.sandbox.read_log_tails())?;
        }
        Ok(redis)
    }

    async fn spawn_server(
        &mut self,
        binary: &RedisBinary,
        mode: RedisMode,
        index: u16,
    ) -> Result<()> {
        let (name, address) = (format_server_name(index), self.get_server_address(index));
        std::fs::create_dir(self.sandbox.path().join(&name))?;
        let mut command = self.hosts[usize::from(index)].build_command(&self.sandbox, &binary.0);
        command.args(["--bind", &address.ip().to_string(), "--port", &address.port().to_string()]);
        if !address.ip().is_loopback() {
            // Safe, because only the lab can reach hosts in its network namespace.
            command.args(["--protected-mode", "no"]);
        }
        command.args(["--dir", &name, "--save", "", "--repl-diskless-sync-delay", "0"]);
        if mode != RedisMode::Memory {
            command.args(["--appendonly", "yes", "--appendfsync", "always"]);
        }
        if index > 0 {
            let primary = self.address();
            command.args(["--replicaof", &primary.ip().to_string(), &primary.port().to_string()]);
        }
        let mut process = self.sandbox.spawn(&name, &mut command)?;
        wait_until("Redis to accept commands", async || {
            process.check_running()?;
            let Ok(mut client) = Client::connect(address).await else { return Ok(None) };
            Ok(client.run_command("PING").await.ok())
        })
        .await?;
        self.processes.push(process);
        Ok(())
    }

    /// The primary's address.
    pub fn address(&self) -> SocketAddr {
        self.get_server_address(0)
    }

    fn get_server_address(&self, index: u16) -> SocketAddr {
        (self.hosts[usize::from(index)].ip, self.ports.address(index).port()).into()
    }

    pub fn replica_addresses(&self) -> Vec<SocketAddr> {
        (1..self.processes.len() as u16).map(|index| self.get_server_address(index)).collect()
    }

    pub fn primary_process(&self) -> &Process {
        &self.processes[0]
    }

    pub async fn connect(&self) -> Result<Client> {
        Client::connect(self.address()).await
    }

    /// Reads the total CPU time of all Redis processes.
    pub fn read_cpu_time(&self) -> Result<Duration> {
        self.processes.iter().map(Process::read_cpu_time).sum()
    }

    pub fn read_usage(&self) -> Result<Vec<ResourceUsage>> {
        let read_process_usage = |(process, index)| {
            ResourceUsage::from_process(
                process,
                &self.sandbox.path().join(format_server_name(index)),
            )
        };
        self.processes.iter().zip(0..).map(read_process_usage).collect()
    }
}

/// Returns the name of server `index`, used for both its process and its data directory.
fn format_server_name(index: u16) -> String {
    format!("redis-{index}")
}
