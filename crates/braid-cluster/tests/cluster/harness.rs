//! The test harness that starts, stops and waits for the nodes of one test.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use braid_cluster::{
    Cluster, Config, OPENRAFT_LOG_FILTER, Platform, Shards, StartError, WallClock,
};
use braid_protocol::{NodeId, ShardId};
use braid_storage::{Disk, Options};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use tracing::subscriber::DefaultGuard;

use crate::network::{NetworkState, TestNetwork};
use crate::simulated::Simulation;

const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn run_with_timeout<T>(description: &str, future: impl Future<Output = T>) -> T {
    timeout(WAIT_TIMEOUT, future)
        .await
        .unwrap_or_else(|_| panic!("timed out waiting for {description}"))
}

pub async fn wait_until<T>(description: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let poll_loop = async {
        loop {
            match check().await {
                Some(value) => return value,
                None => sleep(Duration::from_millis(5)).await,
            }
        }
    };
    run_with_timeout(description, poll_loop).await
}

pub struct TestCluster {
    pub network: Arc<NetworkState>,
    /// Modifies the storage options of nodes that are started later.
    pub configure_storage: fn(&mut Options),
    /// If set, replaces the real network, clock and disks.
    pub simulation: Option<Simulation>,
    /// Nodes that are started later use these disks instead of their default ones.
    pub disk_overrides: BTreeMap<u32, Arc<dyn Disk>>,
    node_count: u32,
    running: Mutex<BTreeMap<u32, Arc<Cluster>>>,
    clock_skews_ms: Mutex<BTreeMap<u32, Arc<AtomicI64>>>,
    log: LogBuffer,
    _subscriber_guard: DefaultGuard,
    directory: TempDir,
}

pub fn format_node_address(node: u32) -> String {
    format!("node{node}.test:6381")
}

impl TestCluster {
    pub fn new(node_count: u32) -> Self {
        let log = LogBuffer::default();
        let writer = log.clone();
        let subscriber =
            tracing_subscriber::fmt().with_env_filter(format!("info,{OPENRAFT_LOG_FILTER}"));
        let subscriber = subscriber.with_ansi(false).with_writer(move || writer.clone());
        Self {
            network: Arc::default(),
            configure_storage: |_| {},
            simulation: None,
            disk_overrides: BTreeMap::new(),
            node_count,
            running: Mutex::default(),
            clock_skews_ms: Mutex::default(),
            log,
            _subscriber_guard: tracing::subscriber::set_default(subscriber.finish()),
            directory: TempDir::new().unwrap(),
        }
    }

    pub async fn start_new(node_count: u32) -> Self {
        let nodes = Self::new(node_count);
        nodes.start_all().await;
        nodes
    }

    pub fn data_dir(&self, node: u32) -> PathBuf {
        self.directory.path().join(node.to_string())
    }

    pub fn build_config(&self, node: u32) -> Config {
        let peers =
            (1..=self.node_count).map(|peer| (NodeId(peer), format_node_address(peer))).collect();
        let config = Config::new(NodeId(node), self.data_dir(node), peers);
        Config { secret: Some("shared by the nodes of this test".into()), ..config }
    }

    pub async fn start_with_config(&self, config: Config) -> Result<Arc<Cluster>, StartError> {
        let node = config.node_id.0;
        let (mut platform, address) = match &self.simulation {
            Some(world) => (world.create_platform(config.node_id), format_node_address(node)),
            None => {
                let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
                let address = listener.local_addr().unwrap().to_string();
                (Platform::from_system(&config, listener), address)
            }
        };
        (self.configure_storage)(&mut platform.storage);
        platform.disk = self.disk_overrides.get(&node).cloned().unwrap_or(platform.disk);
        platform.clock = Arc::new(SkewedClock(platform.clock, self.get_clock_skew_ms(node)));
        let (network_state, inner) = (self.network.clone(), platform.network);
        platform.network =
            Arc::new(TestNetwork { name: format_node_address(node), network_state, inner });
        self.network.addresses.lock().insert(format_node_address(node), address);
        let result =
            run_with_timeout("node startup", Cluster::start_on_platform(config, platform)).await;
        match &result {
            Ok(cluster) => drop(self.running.lock().insert(node, cluster.clone())),
            Err(_) => drop(self.network.addresses.lock().remove(&format_node_address(node))),
        }
        result
    }

    pub async fn start_node(&self, node: u32) -> Arc<Cluster> {
        self.start_with_config(self.build_config(node)).await.unwrap()
    }

    pub async fn start_all(&self) {
        join_all((1..=self.node_count).map(|node| self.start_node(node))).await;
    }

    /// Peers observe a crash, unless the node has transferred its leadership first.
    pub async fn stop_node(&self, node: u32) {
        self.network.addresses.lock().remove(&format_node_address(node));
        let cluster = self.running.lock().remove(&node).unwrap();
        run_with_timeout("node shutdown", cluster.shutdown()).await;
    }

    pub async fn stop_all(&self) {
        let running: Vec<u32> = self.running.lock().keys().copied().collect();
        join_all(running.into_iter().map(|node| self.stop_node(node))).await;
    }

    pub fn get_node(&self, node: u32) -> Arc<Cluster> {
        self.running.lock()[&node].clone()
    }

    pub fn list_running_nodes(&self) -> Vec<Arc<Cluster>> {
        self.running.lock().values().cloned().collect()
    }

    pub fn get_clock_skew_ms(&self, node: u32) -> Arc<AtomicI64> {
        self.clock_skews_ms.lock().entry(node).or_default().clone()
    }

    pub fn has_logged(&self, text: &str) -> bool {
        self.log.0.lock().contains(text)
    }

    /// Waits until `node` leads the shard whose preferred leader it is, and returns that shard.
    pub async fn wait_for_led_shard(&self, node: u32) -> ShardId {
        let topology = self.get_node(node).topology();
        let shard = topology.shards().find(|&it| topology.replicas(it)[0] == NodeId(node)).unwrap();
        let is_leader_everywhere =
            || self.list_running_nodes().iter().all(|it| it.leader(shard) == Some(NodeId(node)));
        wait_until("the preferred leader", async || is_leader_everywhere().then_some(shard)).await
    }

    /// Waits until every replica of every shard is a voter and has the whole log.
    pub async fn wait_until_replicated(&self) {
        wait_until("every replica to catch up", async || {
            let status = self.list_running_nodes()[0].get_status().await;
            let mut replicas = status.shards.iter().flat_map(|shard| &shard.replicas);
            let are_all_reachable = status.nodes.iter().all(|node| node.is_reachable);
            (are_all_reachable && replicas.all(|&(_, lag)| lag == Some(0))).then_some(())
        })
        .await;
    }
}

struct SkewedClock(Arc<dyn WallClock>, Arc<AtomicI64>);

impl WallClock for SkewedClock {
    fn unix_ms(&self) -> u64 {
        self.0.unix_ms().saturating_add_signed(self.1.load(Ordering::Relaxed))
    }
}

/// Captures the nodes' log output, and prints it so that a failing test shows it.
#[derive(Clone, Default)]
struct LogBuffer(Arc<Mutex<String>>);

impl io::Write for LogBuffer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(line);
        print!("{text}");
        self.0.lock().push_str(&text);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
