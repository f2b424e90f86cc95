//! Runs nodes in virtual time with seeded faults, and without sockets, files or threads.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use braid_cluster::{AcceptHandler, EnvelopeStream, Network, Platform, Shards, WallClock};
use braid_protocol::{NodeId, Query, QueryResult, ShardId};
use braid_storage::Options;
use braid_storage::sim::SimDisk;
use futures_util::future::{BoxFuture, join_all, pending, ready};
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep};

use crate::harness::{TestCluster, format_node_address};
use crate::repair::disable_log_retention;
use crate::stream::TestStream;

type Listeners = Arc<Mutex<BTreeMap<String, AcceptHandler>>>;

pub struct Simulation {
    random: Mutex<StdRng>,
    started_at: Instant,
    listeners: Listeners,
    disks: Mutex<BTreeMap<NodeId, Arc<SimDisk>>>,
}

impl Simulation {
    pub fn create_platform(&self, node: NodeId) -> Platform {
        let (mut random, mut disks) = (self.random.lock(), self.disks.lock());
        let disk = disks.entry(node).or_insert_with(|| Arc::new(SimDisk::new(random.random())));
        let delay = Duration::from_millis(random.random_range(0..4));
        let (address, listeners) = (format_node_address(node.0), self.listeners.clone());
        Platform {
            network: Arc::new(InMemoryNetwork { address, listeners, delay }),
            clock: Arc::new(VirtualClock(self.started_at)),
            disk: disk.clone(),
            storage: Options { use_threads: false, ..Options::new(node, random.random()) },
            seed: random.random(),
        }
    }

    pub fn wipe_disk(&self, node: u32) {
        self.disks.lock().remove(&NodeId(node));
    }

    fn pick_random_below(&self, limit: u32) -> u32 {
        self.random.lock().random_range(0..limit)
    }
}

impl TestCluster {
    pub fn get_simulated_disk(&self, node: u32) -> Arc<SimDisk> {
        self.simulation.as_ref().unwrap().disks.lock()[&NodeId(node)].clone()
    }
}

struct VirtualClock(Instant);

impl WallClock for VirtualClock {
    fn unix_ms(&self) -> u64 {
        1_800_000_000_000 + self.0.elapsed().as_millis() as u64
    }
}

struct InMemoryNetwork {
    address: String,
    listeners: Listeners,
    delay: Duration,
}

impl Network for InMemoryNetwork {
    fn dial(
        &self,
        address: &str,
        outgoing: EnvelopeStream,
    ) -> BoxFuture<'static, io::Result<EnvelopeStream>> {
        let delay = self.delay;
        let add_delay =
            |envelopes: EnvelopeStream| envelopes.then(move |it| sleep(delay).map(|()| it)).boxed();
        let accept = self.listeners.lock().get(address).cloned();
        let incoming = accept.map(|accept| add_delay(accept(add_delay(outgoing))));
        ready(incoming.ok_or(io::ErrorKind::ConnectionRefused.into())).boxed()
    }

    fn listen(&self, accept: AcceptHandler) -> BoxFuture<'static, io::Error> {
        self.listeners.lock().insert(self.address.clone(), accept);
        pending().boxed()
    }
}

pub async fn start_default_simulated_cluster(node_count: u32, seed: u64) -> TestCluster {
    start_simulated_cluster(node_count, seed, disable_log_retention).await
}

pub async fn start_simulated_cluster(
    node_count: u32,
    seed: u64,
    configure_storage: fn(&mut Options),
) -> TestCluster {
    let mut nodes = create_simulated_cluster(node_count, seed);
    nodes.configure_storage = configure_storage;
    nodes.start_all().await;
    nodes
}

/// Creates a simulated cluster without starting its nodes.
pub fn create_simulated_cluster(node_count: u32, seed: u64) -> TestCluster {
    let mut nodes = TestCluster::new(node_count);
    nodes.simulation = Some(Simulation {
        random: Mutex::new(StdRng::seed_from_u64(seed)),
        started_at: Instant::now(),
        listeners: Listeners::default(),
        disks: Mutex::default(),
    });
    nodes
}

/// Injects one random fault into `node`, for a random duration.
async fn inject_random_fault(nodes: &TestCluster, simulation: &Simulation, node: u32) {
    let sleep_randomly = || sleep(Duration::from_millis(simulation.pick_random_below(1200).into()));
    match simulation.pick_random_below(5) {
        0 => {
            nodes.network.partitioned.lock().insert(format_node_address(node));
            sleep_randomly().await;
            nodes.network.partitioned.lock().clear();
        }
        1 => {
            nodes.get_clock_skew_ms(node).store(-60_000, Ordering::Relaxed);
            sleep_randomly().await;
            nodes.get_clock_skew_ms(node).store(0, Ordering::Relaxed);
        }
        kind => {
            if kind == 2 {
                nodes.get_node(node).transfer_leadership().await;
            }
            let disk = simulation.disks.lock()[&NodeId(node)].clone();
            // Fail the disk first, so that shutdown cannot sync writes that a power failure loses.
            disk.fail_after_operations(0);
            nodes.stop_node(node).await;
            disk.simulate_power_loss();
            let wiped_count =
                simulation.disks.lock().extract_if(.., |it, _| kind == 3 && it.0 == node).count();
            sleep_randomly().await;
            nodes.start_node(node).await;
            if wiped_count > 0 {
                nodes.wait_until_replicated().await;
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn random_faults_do_not_lose_duplicate_or_block_writes() {
    let seed_count = std::env::var("BRAID_SEEDS").map_or(2, |value| value.parse().unwrap());
    for seed in 0..seed_count {
        println!("seed {seed}");
        let node_count = 3 + seed as u32 % 2;
        let nodes = start_default_simulated_cluster(node_count, seed).await;
        let simulation = nodes.simulation.as_ref().unwrap();
        let edge_config = braid_cluster::Config { is_edge: true, ..nodes.build_config(9) };
        let edge = nodes.start_with_config(edge_config).await.unwrap();
        let mut streams = TestStream::open_per_shard(&*edge).await;
        for _ in 0..6 {
            let fault = inject_random_fault(
                &nodes,
                simulation,
                1 + simulation.pick_random_below(node_count),
            )
            .shared();
            let writers = streams.iter_mut().map(async |stream| {
                while fault.peek().is_none() {
                    stream.append_entry(&*edge, 100).await;
                    sleep(Duration::from_millis(simulation.pick_random_below(200).into())).await;
                }
                stream.assert_readable(&*edge).await;
            });
            tokio::join!(fault.clone(), join_all(writers));
        }
        join_all((1..=node_count).map(|node| nodes.wait_for_led_shard(node))).await;
        for stream in &streams {
            for replica in edge.topology().replicas(stream.shard) {
                stream.assert_replicated(&*nodes.get_node(replica.0)).await;
            }
        }
        nodes.stop_all().await;
    }
}

#[tokio::test(start_paused = true)]
async fn local_query_observes_elapsed_time_in_idle_shard() {
    let nodes = start_default_simulated_cluster(3, 0).await;
    let (shard, client) = (ShardId(0), nodes.get_node(1));
    TestStream::open(&*client, shard).await.stage_unreferenced_batch(&*client).await;
    let count_staged_batches = |node: &dyn Shards| match node
        .query_local_replica(shard, &Query::NextFence { home: shard })
    {
        Some(QueryResult::Fence(fence)) => fence.staged.len(),
        other => panic!("{other:?}"),
    };
    assert!(nodes.list_running_nodes().iter().all(|node| count_staged_batches(&**node) == 0));
    sleep(braid_state_machine::GARBAGE_GRACE_PERIOD + Duration::from_secs(1)).await;
    assert!(nodes.list_running_nodes().iter().all(|node| count_staged_batches(&**node) == 1));
}
