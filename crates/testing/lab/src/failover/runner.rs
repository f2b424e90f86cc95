//! Runs a scenario: injects each fault, checks availability, reverts it and waits for recovery.
//!
//! It waits for conditions instead of fixed delays, so a slow machine only lengthens a run.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use braid_checker::{AllowedOutage, History, Replica};
use braid_harness::{Cluster, Node, wait_until};
use braid_protocol::NodeId;
use rand::SeedableRng;
use rand::rngs::StdRng;
use tokio::time::sleep;

use super::clients::{Clients, QueueWorkload};
use super::disks;
use super::faults::FaultState;
use super::proxy::Proxy;
use super::scenario::{Resize, Scenario, Step, Target};
use super::status_poller::{self, LeaderPoller, LeaderTerms};
use super::streams::{self, StreamKeys};
use crate::shard_status::{ShardStatus, fetch_shards};

/// The timeline of one fault, from its injection until every client is served again.
#[derive(Clone, Debug)]
pub struct FaultWindow {
    pub description: String,
    pub started_at: Duration,
    /// When the fault had definitely taken effect.
    pub active_at: Duration,
    /// When the fault was reverted.
    pub reverted_at: Duration,
    pub recovered_at: Duration,
    /// The nodes whose clients may receive errors during this fault.
    pub affected_nodes: BTreeSet<u16>,
}

/// The data that one run recorded.
#[derive(Default)]
pub struct RunRecord {
    pub history: History,
    pub fault_windows: Vec<FaultWindow>,
    pub leader_terms: LeaderTerms,
    pub partition_shards: Vec<u16>,
    pub duration: Duration,
    pub flood_write_count: u64,
    /// The number of times that nodes detected damage and repaired it, if any log was damaged.
    pub repair_count: Option<usize>,
    /// The total CPU time of the nodes, if none was restarted.
    pub cpu_time: Option<Duration>,
    /// The error that aborted the run, followed by the nodes' logs.
    pub failure: Option<String>,
}

pub struct Runner<'a> {
    pub scenario: &'a Scenario,
    pub cluster: Cluster,
    pub proxy: Proxy,
    pub clients: Clients,
    pub leader_poller: LeaderPoller,
    pub rng: StdRng,
    pub shards: Vec<ShardStatus>,
    pub fault_state: FaultState,
    pub run: RunRecord,
    pub keys: StreamKeys,
    /// The highest node ID assigned so far.
    pub last_node_id: u16,
}

impl<'a> Runner<'a> {
    pub async fn start(scenario: &'a Scenario, braid_path: &Path, seed: u64) -> Result<Self> {
        let mut cluster = plan_cluster(scenario, braid_path)?;
        let proxy = match scenario.steps.iter().any(|step| step.fault.needs_proxy()) {
            true => Proxy::start_for_nodes(&mut cluster.nodes).await?,
            false => Proxy::default(),
        };
        cluster.start_all().await?;
        let addresses = cluster.addresses();
        let balanced_shards = wait_until("each node to lead a shard", async || {
            let collect_leaders = |shards: &[ShardStatus]| {
                shards.iter().flat_map(|it| it.leader).collect::<BTreeSet<_>>()
            };
            Ok(fetch_shards(addresses[0])
                .await
                .filter(|shards| collect_leaders(shards).len() == shards.len()))
        });
        let shards = balanced_shards.await.with_context(|| cluster.sandbox.read_log_tails())?;
        let mut client = cluster.nodes[0].connect().await?;
        let (keys, partition_shards) = streams::create_streams(&mut client, scenario.nodes).await?;
        let queues = match scenario.load.queues {
            0 => None,
            _ => Some(QueueWorkload::create(&mut client, scenario.nodes).await?),
        };
        let mut rng = StdRng::seed_from_u64(seed);
        let clients = Clients::start(scenario, &addresses, &keys, queues, &mut rng);
        let leader_poller = LeaderPoller::start(&addresses, &shards, &clients.shared);
        let (fault_state, run) =
            (FaultState::default(), RunRecord { partition_shards, ..RunRecord::default() });
        Ok(Self {
            last_node_id: scenario.router_count(),
            scenario,
            cluster,
            proxy,
            clients,
            leader_poller,
            rng,
            shards,
            fault_state,
            run,
            keys,
        })
    }

    pub fn elapsed(&self) -> Duration {
        self.clients.shared.elapsed()
    }

    pub async fn run_scenario(mut self, mut on_fault: impl FnMut(&FaultWindow)) -> RunRecord {
        let steps_result = self.run_steps(&mut on_fault).await;
        self.run.duration = self.elapsed();
        self.run.leader_terms = self.leader_poller.leader_terms();
        self.run.cpu_time =
            self.cluster.read_cpu_time().ok().filter(|_| !self.fault_state.has_restarted);
        let logs = steps_result.is_err().then(|| self.cluster.sandbox.read_log_tails());
        let finish_result = self.collect_history(steps_result).await;
        let has_disk_damage = self.fault_state.damaged_disks.values().any(Option::is_some);
        self.run.repair_count =
            has_disk_damage.then(|| self.cluster.nodes.iter().map(disks::count_repairs).sum());
        let logs = logs.unwrap_or_else(|| self.cluster.sandbox.read_log_tails());
        self.run.failure = finish_result.err().map(|error| format!("{error:#}\n{logs}"));
        self.run
    }

    async fn run_steps(&mut self, on_fault: &mut impl FnMut(&FaultWindow)) -> Result<()> {
        self.run_without_faults().await?;
        let scenario = self.scenario;
        for step in &scenario.steps {
            let targets = match step.target {
                Target::Each => (1..=scenario.nodes).map(Target::Node).collect(),
                target => vec![target],
            };
            for &target in (0..step.repeat).flat_map(|_| &targets) {
                self.run_step(&Step { target, ..step.clone() }, on_fault).await?;
            }
        }
        Ok(())
    }

    async fn run_step(
        &mut self,
        step: &Step,
        on_fault: &mut impl FnMut(&FaultWindow),
    ) -> Result<()> {
        let mut step = step.clone();
        if let Some(resize) = step.resize {
            let receiver = self.begin_resize(resize).await?;
            step.target =
                if step.target == Target::Receiver { Target::Node(receiver) } else { step.target };
            self.refresh_shards().await?;
        }
        let mut fault_window = self.inject_fault(&step).await?;
        if let Some(resize) = step.resize {
            fault_window.description += if resize == Resize::Join {
                " while a node joins"
            } else {
                " while a node is drained"
            };
        }
        on_fault(&fault_window);
        self.run.fault_windows.push(fault_window);
        let (injected_at, affected_nodes) = (self.elapsed(), self.collect_affected_nodes());
        sleep(Duration::from_secs_f64(step.seconds)).await;
        // Keep the fault active until the unaffected clients have been served.
        self.wait_until_served(injected_at, |node| !affected_nodes.contains(&node)).await?;
        if step.overlap {
            return Ok(());
        }
        self.set_end_times(|fault_window| &mut fault_window.reverted_at);
        self.revert_faults().await?;
        if let Some(resize) = step.resize {
            self.end_resize(resize).await?;
        }
        self.wait_until_healthy().await?;
        self.wait_until_served(self.elapsed(), |_| true).await?;
        self.set_end_times(|fault_window| &mut fault_window.recovered_at);
        self.run_without_faults().await
    }

    fn set_end_times(&mut self, select_time: impl Fn(&mut FaultWindow) -> &mut Duration) {
        let now = self.elapsed();
        self.run
            .fault_windows
            .iter_mut()
            .map(select_time)
            .for_each(|end_time| *end_time = now.min(*end_time));
    }

    /// Returns the nodes whose clients may fail because of the active faults.
    pub fn collect_affected_nodes(&self) -> BTreeSet<u16> {
        let active_windows = self
            .run
            .fault_windows
            .iter()
            .filter(|fault_window| fault_window.recovered_at == Duration::MAX);
        active_windows
            .flat_map(|fault_window| fault_window.affected_nodes.iter().copied())
            .collect()
    }

    async fn run_without_faults(&mut self) -> Result<()> {
        let since = self.elapsed();
        sleep(Duration::from_secs_f64(self.scenario.calm_seconds)).await;
        self.wait_until_served(since, |_| true).await
    }

    async fn wait_until_served(
        &mut self,
        since: Duration,
        is_selected: impl Fn(u16) -> bool,
    ) -> Result<()> {
        wait_until("clients to be served", async || {
            self.check_nodes_running()?;
            Ok(self.clients.has_served_all(since, &is_selected)?.then_some(()))
        })
        .await
    }

    /// Waits until every node is ready, and every replica has caught up with its leader's index
    /// at the first poll.
    async fn wait_until_healthy(&mut self) -> Result<()> {
        wait_until("every node to be ready", async || {
            self.check_nodes_running()?;
            let mut are_all_ready = true;
            for node in &mut self.cluster.nodes {
                are_all_ready &= node.is_ready().await.unwrap_or(false);
            }
            Ok(are_all_ready.then_some(()))
        })
        .await?;
        let list_replicas = |shard: &ShardStatus| {
            shard.replicas.iter().map(|it| (shard.id, it.0)).collect::<Vec<_>>()
        };
        let mut lagging_replicas: BTreeSet<_> =
            self.shards.iter().flat_map(list_replicas).collect();
        let mut target_indexes = std::collections::BTreeMap::new();
        let catch_up = wait_until("every replica to catch up", async || {
            self.check_nodes_running()?;
            for shard in
                fetch_shards(self.cluster.nodes[0].resp_address).await.into_iter().flatten()
            {
                for (node, lag) in
                    shard.replicas.iter().filter_map(|&(node, lag)| Some((node, lag?)))
                {
                    let target_index =
                        *target_indexes.entry(shard.id).or_insert(shard.applied_index);
                    // A new replica reports non-zero lag until it becomes a voter.
                    let is_new = self.fault_state.damaged_disks.contains_key(&node);
                    if lag == 0 || !is_new && shard.applied_index >= target_index + lag {
                        lagging_replicas.remove(&(shard.id, node));
                    }
                }
            }
            Ok(lagging_replicas.is_empty().then_some(()))
        });
        catch_up
            .await
            .with_context(|| format!("lagging replicas, as (shard, node): {lagging_replicas:?}"))
    }

    /// Collects the history. A failed run has no final states, so it can't be checked.
    async fn collect_history(&mut self, steps_result: Result<()>) -> Result<()> {
        if steps_result.is_err() {
            // Kill the nodes, because clients may be waiting for replies that will never arrive.
            self.cluster.nodes.clear();
        }
        let history = self.clients.stop().await;
        self.run.flood_write_count =
            history.as_ref().map_or(0, |history| history.flood_write_count);
        let history_result = history.map(|history| {
            (self.run.history.calls, self.run.history.queue_calls) =
                (history.calls, history.queue_calls);
        });
        steps_result.and(history_result)?;
        let final_queue_calls =
            self.clients.finalize_queues(self.cluster.nodes[0].resp_address).await?;
        self.run.history.queue_calls.extend(final_queue_calls);
        self.run.history.replicas = self.wait_for_digests().await?;
        self.wait_until_healthy().await?;
        let mut final_states = Vec::new();
        let mut client = self.cluster.nodes[0].connect().await?;
        for key in &self.keys {
            final_states.push(streams::read_final_state(&mut client, key).await?);
        }
        self.check_nodes_running()?;
        self.run.history.final_states = final_states;
        let fault_outages = self.run.fault_windows.iter().flat_map(|fault_window| {
            let FaultWindow { started_at: start, recovered_at: end, .. } = *fault_window;
            fault_window.affected_nodes.iter().map(move |&node| (node, start, end))
        });
        // A node may detect disk damage, and stop serving, at any later time.
        let damage_outages = self
            .fault_state
            .damaged_disks
            .iter()
            .filter_map(|(&node, &start)| Some((node, start?, Duration::MAX)));
        let build_outage = |(node, start, end): (u16, _, _)| AllowedOutage {
            node: Some(NodeId(node.into())),
            start,
            end,
        };
        self.run.history.allowed_outages =
            fault_outages.chain(damage_outages).map(build_outage).collect();
        Ok(())
    }

    /// Waits until each shard's replicas have the same applied index, and returns their digests.
    async fn wait_for_digests(&mut self) -> Result<Vec<Replica>> {
        let expected_count: usize = self.shards.iter().map(|shard| shard.replicas.len()).sum();
        let mut last_digests = String::new();
        let convergence = wait_until("replicas to apply the same entries", async || {
            self.check_nodes_running()?;
            let requests = self.cluster.nodes.iter().map(status_poller::fetch_digests);
            let digests = futures_util::future::try_join_all(requests)
                .await
                .map(|node_digests| node_digests.concat());
            last_digests = format!("{digests:?}");
            Ok(digests.ok().filter(|replicas| {
                let applied_indexes: BTreeSet<_> =
                    replicas.iter().map(|it| (it.shard, it.applied_index)).collect();
                (replicas.len(), applied_indexes.len()) == (expected_count, self.shards.len())
            }))
        });
        convergence.await.context(last_digests)
    }
}

fn plan_cluster(scenario: &Scenario, braid_path: &Path) -> Result<Cluster> {
    let mut cluster = Cluster::new(braid_path, scenario.nodes, &[])?;
    if scenario.edge {
        let mut edge = Node::new(braid_path, scenario.router_count(), &cluster.sandbox)?;
        (edge.peers, edge.args) = (cluster.nodes[0].peers.clone(), vec!["--edge".to_owned()]);
        cluster.nodes.push(edge);
    }
    for node in &mut cluster.nodes {
        node.args.extend(scenario.partitions.map(|count| format!("--partitions={count}")));
        node.args.extend(scenario.max_disk_mib.map(|mib| format!("--max-disk-mib={mib}")));
    }
    Ok(cluster)
}
