//! Injects and reverts each fault.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use braid_harness::Node;
use rand::seq::IndexedRandom;
use rustix::process::Signal;

use super::disks;
use super::proxy::LinkState;
use super::runner::{FaultWindow, Runner};
use super::scenario::{Fault, Step, Target};

/// The faults from which `Fault::Random` draws.
const RANDOM_FAULTS: [Fault; 8] = [
    Fault::Kill,
    Fault::Pause,
    Fault::Stop,
    Fault::Isolate,
    Fault::Mute,
    Fault::Deafen,
    Fault::Bridge,
    Fault::LosePeerReplies,
];

/// The effects of injected faults that are needed to revert them or to check the run.
#[derive(Default)]
pub struct FaultState {
    /// The nodes whose disks were damaged or wiped, with the time of any damage that may remain.
    pub damaged_disks: BTreeMap<u16, Option<Duration>>,
    pub has_restarted: bool,
    paused_nodes: BTreeSet<u16>,
    is_disk_full: bool,
    /// When the last signal was sent.
    last_signal_at: Duration,
}

impl Runner<'_> {
    fn node_mut(&mut self, id: u16) -> &mut Node {
        let position = self.cluster.nodes.partition_point(|node| node.id < id);
        &mut self.cluster.nodes[position]
    }

    pub async fn inject_fault(&mut self, step: &Step) -> Result<FaultWindow> {
        let fault = match step.fault {
            Fault::Random => *RANDOM_FAULTS
                .choose(&mut self.rng)
                .context("the list of random faults is empty")?,
            fault => fault,
        };
        let (targets, role_suffix) = self.resolve_target(step.target)?;
        let all_nodes: BTreeSet<u16> = (1..=self.scenario.router_count()).collect();
        let names = targets.iter().map(u16::to_string).collect::<Vec<_>>().join(", ");
        let target_text =
            format!("node{} {names}{role_suffix}", if targets.len() > 1 { "s" } else { "" });
        let (started_at, mut affected_nodes) = (self.elapsed(), targets.clone());
        let is_target = |node| targets.contains(&node);
        let crosses_partition = |from, to| is_target(from) != is_target(to);
        let description = match fault {
            Fault::None | Fault::Random => {
                affected_nodes.clear();
                "No fault".to_owned()
            }
            Fault::Kill | Fault::Pause | Fault::Stop => {
                format!("{} {target_text}", self.signal_nodes(fault, &targets).await?)
            }
            Fault::FlipBits | Fault::TruncateLog | Fault::WipeDisk => {
                self.signal_nodes(Fault::Kill, &targets).await?;
                format!("Kill {target_text} and {}", self.damage_disk(fault, &targets, started_at)?)
            }
            Fault::Isolate => {
                self.proxy.set_link_state(LinkState::Blocked, crosses_partition);
                format!("Isolate {target_text}")
            }
            Fault::Mute => {
                self.proxy.set_link_state(LinkState::Blocked, |from, to| {
                    crosses_partition(from, to) && is_target(from)
                });
                format!("Block outbound traffic of {target_text}")
            }
            Fault::Deafen => {
                self.proxy.set_link_state(LinkState::Blocked, |from, to| {
                    crosses_partition(from, to) && is_target(to)
                });
                format!("Block inbound traffic of {target_text}")
            }
            Fault::Bridge => {
                let bridge = self.find_non_target_node(&targets, false)?;
                self.proxy.set_link_state(LinkState::Blocked, |from, to| {
                    crosses_partition(from, to) && from != bridge && to != bridge
                });
                // Routers call leaders directly, so only the bridge is certain to reach them all.
                affected_nodes = &all_nodes - &[bridge].into();
                format!("Let {target_text} reach only node {bridge}")
            }
            Fault::Delay => {
                let delay_ms = step.delay_ms.context("the delay fault requires delay-ms")?;
                let delayed = LinkState::Delayed(Duration::from_millis(delay_ms.into()));
                self.proxy.set_link_state(delayed, |from, to| is_target(from) || is_target(to));
                affected_nodes.clear();
                format!("Delay {target_text} by {delay_ms} ms each way")
            }
            Fault::LosePeerReplies => {
                let router = self.find_non_target_node(&targets, true)?;
                self.proxy
                    .set_link_state(LinkState::Lossy, |from, to| is_target(from) && to == router);
                affected_nodes.insert(router);
                format!("Drop the replies of {target_text} to node {router}")
            }
            Fault::LoseClientReplies => {
                self.clients.shared.is_dropping_replies.store(true, Ordering::Relaxed);
                affected_nodes.clone_from(&all_nodes);
                "Drop every second reply to a client's write".to_owned()
            }
            Fault::FillDisk => {
                self.fault_state.is_disk_full = true;
                affected_nodes.clone_from(&all_nodes);
                format!("Fill the disks, with {} MiB", disks::fill_disk(self.node_mut(1)).await?)
            }
        };
        if !self.has_majority_in_every_shard(&(&affected_nodes | &self.collect_affected_nodes())) {
            affected_nodes = all_nodes;
        }
        let active_at = if self.fault_state.last_signal_at >= started_at {
            self.fault_state.last_signal_at
        } else {
            self.elapsed()
        };
        Ok(FaultWindow {
            description,
            started_at,
            active_at,
            reverted_at: Duration::MAX,
            recovered_at: Duration::MAX,
            affected_nodes,
        })
    }

    fn has_majority_in_every_shard(&self, excluded_nodes: &BTreeSet<u16>) -> bool {
        self.shards.iter().all(|shard| {
            let remaining =
                shard.replicas.iter().filter(|(node, _)| !excluded_nodes.contains(node));
            2 * remaining.count() > shard.replicas.len()
        })
    }

    /// Finds a non-target node. Prefers the edge if `may_be_edge`, then a home shard replica.
    fn find_non_target_node(&self, targets: &BTreeSet<u16>, may_be_edge: bool) -> Result<u16> {
        let edge = (may_be_edge && self.scenario.edge).then(|| self.scenario.router_count());
        let mut nodes =
            edge.into_iter().chain(self.list_home_replicas()).chain(1..=self.scenario.nodes);
        nodes.find(|node| !targets.contains(node)).context("every node is a target")
    }

    fn list_home_replicas(&self) -> Vec<u16> {
        let home_shard =
            self.shards.iter().filter(|shard| shard.id == self.run.partition_shards[0]);
        home_shard.flat_map(|shard| &shard.replicas).map(|(node, _)| *node).collect()
    }

    /// Resolves `target` to its current nodes, and a suffix that describes their role.
    fn resolve_target(&mut self, target: Target) -> Result<(BTreeSet<u16>, &'static str)> {
        let leader = self
            .leader_poller
            .get_leader(self.run.partition_shards[0])
            .context("the home shard has no leader")?;
        let mut followers = self.list_home_replicas();
        followers.retain(|&node| node != leader);
        let storage_nodes: Vec<_> = (1..=self.scenario.nodes).collect();
        let mut sample_nodes = |candidates: &[u16], count| {
            candidates.sample(&mut self.rng, count).copied().collect::<BTreeSet<_>>()
        };
        Ok(match target {
            Target::HomeLeader => ([leader].into(), " (the home shard's leader)"),
            Target::HomeFollower => {
                (sample_nodes(&followers, 1), " (a follower of the home shard)")
            }
            Target::PartitionLeader => {
                let shards = self
                    .run
                    .partition_shards
                    .iter()
                    .filter(|&&it| it != self.run.partition_shards[0]);
                let mut leaders: Vec<_> =
                    shards.filter_map(|&it| self.leader_poller.get_leader(it)).collect();
                if leaders.iter().any(|&node| node != leader) {
                    leaders.retain(|&node| node != leader);
                }
                (sample_nodes(&leaders, 1), " (a partition's leader)")
            }
            Target::Router if self.scenario.edge => {
                ([self.scenario.router_count()].into(), " (the edge)")
            }
            Target::Router => {
                let others: Vec<_> = storage_nodes
                    .iter()
                    .copied()
                    .filter(|&it| it != leader || storage_nodes.len() == 1)
                    .collect();
                (sample_nodes(&others, 1), " (its clients' router)")
            }
            Target::Majority => {
                let chosen_followers = sample_nodes(&followers, followers.len().div_ceil(2));
                (&chosen_followers | &[leader].into(), " (a majority of the home shard)")
            }
            Target::All | Target::Each => ((1..=self.scenario.router_count()).collect(), ""),
            Target::Any | Target::Receiver => (sample_nodes(&storage_nodes, 1), ""),
            Target::Node(node) => ([node].into(), ""),
        })
    }

    /// Signals all `targets` before waiting for any to exit. Returns the verb for the report.
    async fn signal_nodes(
        &mut self,
        fault: Fault,
        targets: &BTreeSet<u16>,
    ) -> Result<&'static str> {
        let (signal, verb) = match fault {
            Fault::Pause => (Signal::STOP, "Pause"),
            Fault::Stop => (Signal::TERM, "Gracefully stop"),
            _ => (Signal::KILL, "Kill"),
        };
        let mut running = targets.clone();
        running.retain(|&id| self.node_mut(id).is_started());
        for &id in &running {
            self.node_mut(id).process_mut()?.send_signal(signal)?;
        }
        self.fault_state.last_signal_at = self.elapsed();
        if fault == Fault::Pause {
            self.fault_state.paused_nodes.extend(running);
            return Ok(verb);
        }
        self.fault_state.has_restarted = true;
        for id in running {
            if self.fault_state.paused_nodes.remove(&id) && fault == Fault::Stop {
                self.node_mut(id).resume()?;
            }
            let status = self.node_mut(id).wait_for_exit().await?;
            ensure!(fault != Fault::Stop || status.success(), "node {id} stopped with {status}");
        }
        Ok(verb)
    }

    fn damage_disk(
        &mut self,
        fault: Fault,
        targets: &BTreeSet<u16>,
        now: Duration,
    ) -> Result<String> {
        let id = *targets.first().context("the disk fault has no target node")?;
        let data_dir = self.node_mut(id).data_dir.clone();
        if fault == Fault::WipeDisk {
            self.fault_state.damaged_disks.entry(id).or_default();
            std::fs::remove_dir_all(data_dir)?;
            return Ok("wipe its disk".to_owned());
        }
        self.fault_state.damaged_disks.entry(id).or_default().get_or_insert(now);
        match fault {
            Fault::FlipBits => disks::flip_bits(&data_dir, &mut self.rng),
            _ => disks::truncate_log(&data_dir, &mut self.rng),
        }
    }

    pub async fn revert_faults(&mut self) -> Result<()> {
        self.proxy.set_link_state(LinkState::Open, |_, _| true);
        self.clients.shared.is_dropping_replies.store(false, Ordering::Relaxed);
        for id in std::mem::take(&mut self.fault_state.paused_nodes) {
            self.node_mut(id).resume()?;
        }
        self.cluster
            .nodes
            .iter_mut()
            .filter(|node| !node.is_started())
            .try_for_each(Node::start)?;
        if std::mem::take(&mut self.fault_state.is_disk_full) {
            disks::free_disk_space(&self.cluster.nodes[0], &self.keys).await?;
        }
        Ok(())
    }

    /// Fails if any node has exited. A node that detects damage repairs itself without exiting.
    pub fn check_nodes_running(&mut self) -> Result<()> {
        let mut started = self.cluster.nodes.iter_mut().filter(|node| node.is_started());
        started.try_for_each(|node| node.process_mut()?.check_running())
    }
}
