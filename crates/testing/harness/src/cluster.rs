//! A Braid cluster of child processes. A node keeps its ports and data directory across restarts.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

use crate::usage::{ResourceUsage, measure_disk_bytes};
use crate::{Client, Host, Ports, Process, Sandbox, get_http_status, wait_until};

#[derive(Debug)]
pub struct Cluster {
    /// `nodes[i]` has the ID `i + 1`.
    pub nodes: Vec<Node>,
    pub sandbox: Arc<Sandbox>,
}

impl Cluster {
    /// Starts `node_count` nodes with the additional flags `args`, and waits until all are ready.
    pub async fn start(binary: &Path, node_count: u16, args: &[&str]) -> Result<Self> {
        let mut cluster = Self::new(binary, node_count, args)?;
        cluster.start_all().await?;
        Ok(cluster)
    }

    /// Assigns ports and data directories but starts no node, so callers can configure each first.
    pub fn new(binary: &Path, node_count: u16, args: &[&str]) -> Result<Self> {
        let sandbox = Arc::new(Sandbox::new()?);
        let nodes = (1..=node_count).map(|id| Node::new(binary, id, &sandbox));
        let mut nodes = nodes.collect::<Result<Vec<_>>>()?;
        let peers: BTreeMap<_, _> = nodes.iter().map(|node| (node.id, node.peer_address)).collect();
        for node in &mut nodes {
            node.peers = peers.clone();
            node.args = args.iter().map(|&arg| arg.to_owned()).collect();
        }
        Ok(Self { nodes, sandbox })
    }

    /// Creates a stopped node that will join the cluster through the first node.
    pub fn create_joining_node(&self, id: u16) -> Result<Node> {
        let first = self.nodes.first().context("cannot join a cluster that has no nodes")?;
        Ok(Node {
            join_address: Some(first.peer_address),
            ..Node::new(&first.binary, id, &self.sandbox)?
        })
    }

    /// Starts the stopped nodes, and waits until all nodes are ready.
    pub async fn start_all(&mut self) -> Result<()> {
        for node in self.nodes.iter_mut().filter(|node| !node.is_started()) {
            node.start()?;
        }
        let readiness = wait_until("every node to be ready", async || {
            let mut is_all_ready = true;
            for node in &mut self.nodes {
                is_all_ready &= node.is_ready().await?;
            }
            Ok(is_all_ready.then_some(()))
        });
        readiness.await.with_context(|| self.sandbox.read_log_tails())
    }

    /// Sends SIGKILL to all running nodes before waiting for any of them to exit.
    pub fn kill_all(&mut self) -> Result<()> {
        for node in self.nodes.iter_mut().filter(|node| node.is_started()) {
            node.process_mut()?.send_signal(Signal::KILL)?;
        }
        self.nodes.iter_mut().for_each(|node| node.process = None);
        Ok(())
    }

    /// The RESP address of each node.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.nodes.iter().map(|node| node.resp_address).collect()
    }

    /// Reads the total CPU time of the running nodes.
    pub fn read_cpu_time(&self) -> Result<Duration> {
        self.nodes.iter().flat_map(|node| &node.process).map(Process::read_cpu_time).sum()
    }

    /// Reads the disk usage of each node's data directory.
    pub fn read_disk_bytes(&self) -> Result<Vec<u64>> {
        self.nodes.iter().map(|node| measure_disk_bytes(&node.data_dir)).collect()
    }

    /// Reads the resource usage of each running node.
    pub fn read_usage(&self) -> Result<Vec<ResourceUsage>> {
        let read_node_usage =
            |node: &Node| Some(ResourceUsage::from_process(node.process.as_ref()?, &node.data_dir));
        self.nodes.iter().filter_map(read_node_usage).collect()
    }
}

/// One `braid serve` process. Changes to public fields take effect at the next [`Self::start`].
#[derive(Debug)]
pub struct Node {
    pub id: u16,
    pub resp_address: SocketAddr,
    pub http_address: SocketAddr,
    /// The listen address for peer connections.
    pub peer_address: SocketAddr,
    /// The address at which this node dials each node ID, which may be a proxy.
    pub peers: BTreeMap<u16, SocketAddr>,
    /// The peer address of the member to join through, passed as `--join`.
    pub join_address: Option<SocketAddr>,
    pub data_dir: PathBuf,
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
    pub host: Host,
    binary: PathBuf,
    process: Option<Process>,
    sandbox: Arc<Sandbox>,
    _ports: Ports,
}

impl Node {
    /// Creates a stopped node with no `peers`, such as an edge to add to a cluster.
    pub fn new(binary: &Path, id: u16, sandbox: &Arc<Sandbox>) -> Result<Self> {
        let ports = Ports::reserve(3)?;
        Ok(Self {
            id,
            resp_address: ports.address(0),
            http_address: ports.address(1),
            peer_address: ports.address(2),
            peers: BTreeMap::new(),
            join_address: None,
            data_dir: sandbox.path().join(format!("node-{id}")),
            args: Vec::new(),
            env: Vec::new(),
            host: Host::LOCAL,
            binary: binary.to_owned(),
            process: None,
            sandbox: Arc::clone(sandbox),
            _ports: ports,
        })
    }

    fn process_name(&self) -> String {
        format!("node-{}", self.id)
    }

    /// Builds a command that runs the `braid` binary on the node's host, with no arguments.
    pub fn build_command(&self) -> Command {
        self.host.build_command(&self.sandbox, &self.binary)
    }

    /// Spawns the process without waiting for readiness.
    pub fn start(&mut self) -> Result<()> {
        ensure!(!self.is_started(), "node {} is already running", self.id);
        let mut command = self.build_command();
        command.arg("serve").arg("--data-dir").arg(&self.data_dir);
        for (flag, address) in [
            ("--resp", self.resp_address),
            ("--http", self.http_address),
            ("--peer", self.peer_address),
        ] {
            command.args([flag, &address.to_string()]);
        }
        if !self.peers.is_empty() {
            let peers: Vec<_> =
                self.peers.iter().map(|(id, address)| format!("{id}={address}")).collect();
            command.args(["--node-id", &self.id.to_string(), "--peers", &peers.join(",")]);
        }
        command.args(self.join_address.map(|join_address| format!("--join={join_address}")));
        command.args(&self.args).envs(self.env.iter().cloned());
        self.process = Some(self.sandbox.spawn(&self.process_name(), &mut command)?);
        Ok(())
    }

    /// Whether the node was started and not stopped since. The process may have exited on its own.
    pub fn is_started(&self) -> bool {
        self.process.is_some()
    }

    pub fn process_mut(&mut self) -> Result<&mut Process> {
        self.process.as_mut().with_context(|| format!("node {} is not running", self.id))
    }

    /// Queries `/readyz`. Fails if the process has exited.
    pub async fn is_ready(&mut self) -> Result<bool> {
        self.process_mut()?.check_running()?;
        Ok(get_http_status(self.http_address, "/readyz").await.is_ok_and(|status| status == 200))
    }

    pub async fn wait_until_ready(&mut self) -> Result<()> {
        let description = format!("node {} to be ready", self.id);
        let result =
            wait_until(&description, async || Ok(self.is_ready().await?.then_some(()))).await;
        result.with_context(|| self.sandbox.read_log_tails())
    }

    pub async fn connect(&self) -> Result<Client> {
        Client::connect(self.resp_address).await
    }

    /// Sends SIGKILL. Fails if the process has already exited, so that a crash is not masked.
    pub fn kill(&mut self) -> Result<()> {
        self.process_mut()?.send_signal(Signal::KILL)?;
        self.process = None;
        Ok(())
    }

    /// Sends SIGTERM and waits for the process to exit.
    pub async fn terminate(&mut self) -> Result<ExitStatus> {
        self.process_mut()?.send_signal(Signal::TERM)?;
        self.wait_for_exit().await
    }

    /// Waits for the process to exit, without sending a signal.
    pub async fn wait_for_exit(&mut self) -> Result<ExitStatus> {
        let status = self.process_mut()?.wait_for_exit().await?;
        self.process = None;
        Ok(status)
    }

    pub fn pause(&mut self) -> Result<()> {
        self.process_mut()?.send_signal(Signal::STOP)
    }

    pub fn resume(&mut self) -> Result<()> {
        self.process_mut()?.send_signal(Signal::CONT)
    }

    /// Reads the node's stdout and stderr, accumulated across restarts.
    pub fn read_log(&self) -> String {
        self.sandbox.read_log(&self.process_name())
    }
}

/// Returns `explicit_path`, or else the `braid` binary in the current executable's directory.
pub fn find_braid_binary(explicit_path: Option<PathBuf>) -> Result<PathBuf> {
    let Some(explicit_path) = explicit_path else {
        let default_path = std::env::current_exe()?.with_file_name("braid");
        ensure!(
            default_path.exists(),
            "{default_path:?} does not exist; build it, or pass --braid"
        );
        return Ok(default_path);
    };
    Ok(explicit_path)
}
