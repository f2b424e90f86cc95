//! Starts the servers of one fan-out run and reads their cumulative resource usage.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use braid_harness::{Cluster, Node, Redis, RedisBinary, RedisMode, Sandbox};
use tokio::runtime::Handle;

use super::ReadMethod;
use crate::failover::Proxy;

pub enum Deployment {
    /// Three storage nodes, and an edge that serves all readers and reaches the nodes via a proxy.
    Braid {
        cluster: Cluster,
        edge: Box<Node>,
        proxy: Proxy,
    },
    Redis(Redis),
}

#[derive(Clone, Copy)]
pub struct DeploymentUsage {
    /// The CPU time of the process that serves the readers. This field and
    /// `frontend_resident_bytes` are 0 after that process is killed.
    pub frontend_cpu: Duration,
    pub frontend_resident_bytes: u64,
    pub storage_cpu: Duration,
    /// The bytes transferred between the edge and the storage nodes, in both directions.
    pub traffic_bytes: u64,
}

impl Deployment {
    /// Runs the proxy on `background_runtime`, so that reader tasks cannot delay it.
    pub async fn start_braid(
        binary: &Path,
        edge_flags: &[String],
        background_runtime: &Handle,
    ) -> Result<Self> {
        let cluster = Cluster::start(binary, 3, &[]).await?;
        let mut edge = Box::new(Node::new(binary, 4, &cluster.sandbox)?);
        edge.peers = cluster.nodes[0].peers.clone();
        edge.args = edge_flags.iter().cloned().chain(["--edge".to_owned()]).collect();
        let proxy_task = background_runtime.spawn(async move {
            Proxy::start_for_nodes(std::slice::from_mut(&mut *edge))
                .await
                .map(|proxy| (edge, proxy))
        });
        let (mut edge, proxy) = proxy_task.await??;
        edge.start()?;
        edge.wait_until_ready().await?;
        Ok(Self::Braid { cluster, edge, proxy })
    }

    pub async fn start_redis(server: &RedisBinary, reader_count: usize) -> Result<Self> {
        let redis = Redis::start(server, RedisMode::Memory).await?;
        redis
            .connect()
            .await?
            .run_command(&format!("CONFIG SET maxclients {}", reader_count + 16))
            .await?;
        Ok(Self::Redis(redis))
    }

    /// Returns the address that readers connect to, and their fallback if that node is killed.
    pub fn reader_addresses(&self, method: ReadMethod) -> [SocketAddr; 2] {
        let get_address = |node: &Node| {
            if method == ReadMethod::Events { node.http_address } else { node.resp_address }
        };
        match self {
            Self::Braid { cluster, edge, .. } => {
                [get_address(edge), get_address(&cluster.nodes[1])]
            }
            Self::Redis(redis) => [redis.address(); 2],
        }
    }

    pub fn producer_address(&self) -> SocketAddr {
        match self {
            Self::Braid { cluster, .. } => cluster.nodes[0].resp_address,
            Self::Redis(redis) => redis.address(),
        }
    }

    pub fn kill_edge(&mut self) -> Result<()> {
        if let Self::Braid { edge, .. } = self { edge.kill() } else { Ok(()) }
    }

    pub fn read_usage(&mut self) -> Result<DeploymentUsage> {
        let (frontend, storage_cpu, traffic_bytes) = match self {
            Self::Braid { cluster, edge, proxy } => (
                edge.process_mut().ok().map(|it| &*it),
                cluster.read_cpu_time()?,
                proxy.received_bytes(),
            ),
            Self::Redis(redis) => (Some(redis.primary_process()), Duration::ZERO, 0),
        };
        let frontend_usage = frontend
            .map(|it| anyhow::Ok((it.read_cpu_time()?, it.read_resident_bytes()?)))
            .transpose()?;
        let (frontend_cpu, frontend_resident_bytes) = frontend_usage.unwrap_or_default();
        Ok(DeploymentUsage { frontend_cpu, frontend_resident_bytes, storage_cpu, traffic_bytes })
    }

    pub fn sandbox(&self) -> &Sandbox {
        match self {
            Self::Braid { cluster, .. } => &cluster.sandbox,
            Self::Redis(redis) => &redis.sandbox,
        }
    }
}
