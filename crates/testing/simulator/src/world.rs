//! Owns the simulated machines and network, and advances virtual time.
//!
//! Time advances in fixed steps. In each step, every process runs in turn, and then the network
//! delivers the packets that are due.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use braid_cluster::{Cluster, Config, JoinConfig, Platform, Shards, Topology};
use braid_protocol::{NodeId, ShardId};
use braid_state_machine::GARBAGE_GRACE_PERIOD;
use braid_storage::Options;
use futures_util::FutureExt;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::clients::Workload;
use crate::machine::{Machine, Process};
use crate::network::{Interface, Network, format_address};
use crate::run_state::SharedState;

/// The timeout for any cluster operation while no fault is active.
pub const WAIT_TIMEOUT_MS: u64 = 60_000;
pub const GRACE_EXPIRY_DELAY_MS: u64 = GARBAGE_GRACE_PERIOD.as_millis() as u64 + 5000;
/// Short enough that replicas compare their digests several times in a run.
const COMPARISON_INTERVAL: Duration = Duration::from_secs(5);
const RESTART_DELAY_MS: u64 = 300;
pub const RESERVE_BYTES: u64 = 64 << 20;

pub struct World {
    pub rng: StdRng,
    pub state: SharedState,
    pub network: Arc<Mutex<Network>>,
    pub machines: BTreeMap<NodeId, Machine>,
    /// The storage nodes. An edge is in `machines`, but not in this list.
    pub members: Vec<NodeId>,
    pub workload: Workload,
    pub now_ms: u64,
    /// The length of a simulation step, which is also the minimum network delay.
    pub step_ms: u64,
    /// The node whose disk may have undetected damage. While set, no other disk may be damaged.
    pub damaged_node: Option<NodeId>,
    /// Whether a fault may start while another is active.
    pub has_overlapping_faults: bool,
    pub storage_options: Options,
    /// The nodes in the original peer list. The others start with `--join`.
    initial_members: Vec<NodeId>,
    last_node_id: NodeId,
}

/// Draws limits so small that a short run fills segments and caches, checkpoints and purges logs.
fn draw_storage_options(rng: &mut StdRng) -> Options {
    let mut choose_size = |small: u64, large: u64| if rng.random() { small } else { large };
    Options {
        use_threads: false,
        reserve_bytes: RESERVE_BYTES,
        min_segment_bytes: choose_size(16 << 10, 128 << 10),
        entry_cache_bytes: choose_size(4 << 10, 1 << 20),
        batch_cache_bytes: choose_size(8 << 10, 1 << 20),
        checkpoint_log_bytes: choose_size(64 << 10, 1 << 20),
        retained_log_bytes: choose_size(2 << 10, 32 << 10),
        min_scrub_delay: Duration::from_secs(2),
        ..Options::new(Config::EDGE_NODE_ID, 0)
    }
}

impl World {
    pub fn new(mut rng: StdRng, node_count: u32, state: SharedState) -> Self {
        let members: Vec<_> = (1..=node_count).map(NodeId).collect();
        let edge = rng.random_bool(0.3).then_some(Config::EDGE_NODE_ID);
        let build_machine = |id| (id, Machine::new(id, rng.random(), state.clone(), 0));
        Self {
            machines: members.iter().copied().chain(edge).map(build_machine).collect(),
            network: Arc::new(Mutex::new(Network::new(StdRng::from_rng(&mut rng)))),
            workload: Workload::new(state.clone(), &mut rng),
            storage_options: draw_storage_options(&mut rng),
            step_ms: [1, 2, 4, 4][rng.random_range(0..4)],
            has_overlapping_faults: rng.random(),
            initial_members: members.clone(),
            last_node_id: NodeId(node_count),
            members,
            rng,
            state,
            now_ms: 0,
            damaged_node: None,
        }
    }

    pub fn machine_mut(&mut self, node: NodeId) -> &mut Machine {
        self.machines.get_mut(&node).expect("nodes are chosen from the machines")
    }

    /// Lists all nodes, including the edge.
    pub fn list_nodes(&self) -> Vec<NodeId> {
        self.machines.keys().copied().collect()
    }

    pub fn log_message(&self, line: &str) {
        self.state.lock().log_message(line);
    }

    pub fn choose_node(&mut self, nodes: &[NodeId]) -> NodeId {
        *nodes.choose(&mut self.rng).expect("a cluster has nodes")
    }

    /// Adds a powered-off machine with an empty disk, whose clock agrees with the others'.
    pub fn add_member(&mut self) -> NodeId {
        self.last_node_id.0 += 1;
        let node = self.last_node_id;
        let skew_ms = self.machines[&self.members[0]].clock.skew_ms.load(Relaxed);
        let machine = Machine::new(node, self.rng.random(), self.state.clone(), skew_ms);
        self.machines.insert(node, machine);
        self.members.push(node);
        node
    }

    pub fn delete_member(&mut self, node: NodeId) {
        self.kill_node(node);
        self.machines.remove(&node);
        self.members.retain(|&member| member != node);
        self.damaged_node.take_if(|damaged_node| *damaged_node == node);
    }

    /// Chooses a random running member that is not being removed.
    pub fn choose_contact(&mut self) -> Option<NodeId> {
        let mut contacts = self.members.clone();
        contacts.retain(|node| {
            let machine = &self.machines[node];
            machine.cluster().is_some() && !machine.is_being_removed
        });
        contacts.choose(&mut self.rng).copied()
    }

    /// An initial member keeps its peer list, unless it may need a repair that needs other peers.
    fn build_config(&mut self, node: NodeId) -> Config {
        let configure_peers = |peers: &[NodeId]| {
            Config::new(node, "".into(), peers.iter().map(|&it| (it, format_address(it))).collect())
        };
        if node == Config::EDGE_NODE_ID {
            return Config { is_edge: true, ..configure_peers(&self.members) };
        }
        let initial_member_count =
            self.initial_members.iter().filter(|it| self.members.contains(it)).count();
        let needs_contact = self.machines[&node].may_lose_data && initial_member_count < 3;
        if self.initial_members.contains(&node) && !needs_contact {
            return configure_peers(&self.initial_members);
        }
        let contact = self.choose_contact().unwrap_or_else(|| {
            let is_eligible = |it: &NodeId| *it != node && !self.machines[it].is_being_removed;
            self.members.iter().copied().find(is_eligible).expect("a joining node has a peer")
        });
        let join = JoinConfig { contact: format_address(contact), address: format_address(node) };
        Config { join: Some(join), ..configure_peers(&[]) }
    }

    pub fn start_node(&mut self, node_id: NodeId) -> Result<()> {
        if self.machine_mut(node_id).process.is_some() {
            return Ok(());
        }
        self.log_message(&format!("starting node {node_id}"));
        let config =
            Config { comparison_interval: COMPARISON_INTERVAL, ..self.build_config(node_id) };
        let platform = Platform {
            network: Arc::new(Interface { node: node_id, network: self.network.clone() }),
            clock: self.machine_mut(node_id).clock.clone(),
            disk: Arc::new(self.machine_mut(node_id).disk.clone()),
            storage: Options {
                node_id,
                new_disk_id: self.rng.random(),
                ..self.storage_options.clone()
            },
            seed: self.rng.random(),
        };
        let workload = Workload { seed: self.rng.random(), ..self.workload.clone() };
        self.network.lock().unreachable_nodes.remove(&node_id);
        self.machine_mut(node_id).process =
            Some(Process::start(config, platform, workload, self.now_ms)?);
        self.machine_mut(node_id).restarts_at_ms = None;
        Ok(())
    }

    pub fn kill_node(&mut self, node: NodeId) {
        self.log_message(&format!("killing node {node}"));
        self.machine_mut(node).kill_process();
    }

    /// Cuts the power of `node`. With probability 0.5, its peers see their connections close.
    pub fn cut_power(&mut self, node: NodeId) {
        self.log_message(&format!("cutting the power of node {node}"));
        self.machine_mut(node).kill_process();
        self.machine_mut(node).disk.simulate_power_loss();
        if self.rng.random() {
            self.network.lock().unreachable_nodes.insert(node);
        }
        self.state.lock().record_power_loss(node);
    }

    fn run_step(&mut self) -> Result<()> {
        let (from_ms, to_ms) = (self.now_ms, self.now_ms + self.step_ms);
        let mut nodes_to_restart = Vec::new();
        for (&node, machine) in &mut self.machines {
            nodes_to_restart.extend(
                machine.restarts_at_ms.filter(|&restart_ms| restart_ms <= to_ms).map(|_| node),
            );
            let Some(process) = machine.process.as_mut().filter(|it| !it.is_paused) else {
                continue;
            };
            self.state.lock().current_node = Some(node);
            let Some(exit_result) = process.run_interval(from_ms, to_ms) else { continue };
            let is_damaged = self.damaged_node == Some(node);
            let has_bad_disk = machine.may_stop || machine.is_reserve_exhausted || is_damaged;
            machine.kill_process();
            let Err(cause) = exit_result.map_err(|cause| format!("{cause:#}")) else { continue };
            let is_removal = machine.is_being_removed && cause.contains("was removed");
            // Only a peer can distinguish damage to the last log frame from a torn write.
            let is_rollback =
                cause.contains("was rolled back") && (is_damaged || machine.is_rolled_back());
            let is_disk_error = has_bad_disk && cause.contains("sim/");
            self.state.lock().record_node_exit(
                node,
                &cause,
                is_removal || is_rollback || is_disk_error,
            );
            machine.was_rejected_as_removed |= is_removal;
            machine.restarts_at_ms = (!is_removal).then_some(to_ms + RESTART_DELAY_MS);
        }
        self.now_ms = to_ms;
        self.state.lock().set_time_ms(to_ms);
        self.network.lock().advance_to(to_ms);
        self.sample_invariants(from_ms..to_ms);
        nodes_to_restart.into_iter().try_for_each(|node| self.start_node(node))
    }

    /// Advances time until `is_done` returns true. Returns false if `timeout_ms` elapses first.
    pub fn run_until(&mut self, timeout_ms: u64, is_done: impl Fn(&Self) -> bool) -> Result<bool> {
        let deadline_ms = self.now_ms + timeout_ms;
        while !is_done(self) {
            if self.now_ms >= deadline_ms {
                return Ok(false);
            }
            self.run_step()?;
        }
        Ok(true)
    }

    pub fn run_for(&mut self, duration_ms: u64) -> Result<()> {
        self.run_until(duration_ms, |_| false).map(drop)
    }

    /// Calls `attempt` every `interval_ms` until it succeeds. On timeout, returns its last error.
    pub fn retry_until_ok<T>(
        &mut self,
        interval_ms: u64,
        mut attempt: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let deadline_ms = self.now_ms + 2 * WAIT_TIMEOUT_MS;
        loop {
            match attempt(self) {
                Err(_) if self.now_ms < deadline_ms => self.run_for(interval_ms)?,
                result => return result,
            }
        }
    }

    /// Runs `task` in the process of `node`, bypassing the interceptor.
    pub fn run_on_node<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &mut self,
        node: NodeId,
        task: impl FnOnce(Arc<Cluster>) -> F,
    ) -> Result<T> {
        let machine = self.machine_mut(node);
        let (Some(process), Some(cluster)) = (&machine.process, machine.cluster()) else {
            bail!("node {node} has not started");
        };
        let task = process.runtime.spawn(task(cluster.clone()));
        self.run_until(WAIT_TIMEOUT_MS, |_| task.is_finished())?;
        let timeout = Duration::from_millis(WAIT_TIMEOUT_MS);
        Ok(task
            .now_or_never()
            .with_context(|| format!("a task on node {node} timed out after {timeout:?}"))??)
    }

    pub fn get_topology(&self) -> Result<Arc<Topology>> {
        let cluster = self.machines.values().find_map(Machine::cluster);
        Ok(cluster.context("no node has started")?.topology())
    }

    /// Finds the first running member that believes it is the leader of `shard`.
    pub fn find_leader(&self, shard: ShardId) -> Option<NodeId> {
        self.members.iter().copied().find(|node| {
            self.machines[node].cluster().is_some_and(|it| it.leader(shard) == Some(*node))
        })
    }
}
