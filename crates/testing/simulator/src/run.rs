//! Runs one seed: bootstraps a cluster, applies load, injects faults, recovers and checks the
//! history.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use braid_checker::queues::{self, QueueKey, Role, Script};
use braid_checker::{Action, Call, FinalState, History};
use braid_protocol::command::{GroupOp, PendingRange, StreamOp};
use braid_protocol::{Command, EntryId, NodeId, Reply};
use braid_router::{Request, Response, Router};
use clap::ValueEnum;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde::{Deserialize, Serialize};

use crate::connection::Connection;
use crate::coverage::{Coverage, Event, Fault};
use crate::interceptor_state::Bug;
use crate::log_subscriber::LogSubscriber;
use crate::run_state::{NOT_ENDED, RunState, SharedState};
use crate::streams::{self, Stream};
use crate::world::World;

/// The simulation step after the clients have stopped.
const IDLE_STEP_MS: u64 = 10;
const REPLAYED_LOG_BYTES: u64 = 8 << 20;

#[derive(Clone, clap::Args)]
pub struct RunOptions {
    /// Inject these faults in order, instead of drawing them from the seed
    #[arg(long = "fault", value_name = "FAULT", value_delimiter = ',')]
    pub faults: Vec<Fault>,
    /// The number of faults to draw
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    pub length: u16,
    /// The number of storage nodes at the start, instead of one drawn from the seed
    #[arg(long, value_parser = parse_node_count)]
    pub nodes: Option<u32>,
    /// With --fault, also run the queue workload, which always runs without that option
    #[arg(long)]
    pub queues: bool,
    /// Inject a known bug, to verify that the checks detect it
    #[arg(long, value_name = "BUG")]
    pub plant: Option<Bug>,
}

fn parse_node_count(text: &str) -> Result<u32> {
    let count = text.parse()?;
    ensure!(matches!(count, 1 | 3..=9), "the node count must be 1, or 3 to 9, but is {count}");
    Ok(count)
}

#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    /// Empty if the seed passed.
    pub failures: Vec<String>,
    pub coverage: Coverage,
    pub call_count: usize,
    pub virtual_ms: u64,
    /// A hash of the history and the nodes' logs.
    pub fingerprint: u64,
}

/// Runs `seed`. Only the first run in a process is reproducible: see [`crate::entropy`].
pub fn run_simulation(
    seed: u64,
    options: &RunOptions,
    is_verbose: bool,
    state: SharedState,
) -> Report {
    state.lock().is_verbose = is_verbose;
    state.lock().interceptor.bug = options.plant;
    let _subscriber_guard = tracing::subscriber::set_default(LogSubscriber::new(state.clone()));
    let mut rng = StdRng::seed_from_u64(seed);
    let faults = match options.faults.is_empty() {
        true => draw_faults(seed, options.length, &mut rng),
        false => options.faults.clone(),
    };
    let node_count = draw_node_count(&faults, &mut rng);
    let mut world = World::new(rng, options.nodes.unwrap_or(node_count), state.clone());
    if faults[0] == Fault::CrashInReplay {
        // A purged log would be replaced by a snapshot instead of being replayed.
        world.storage_options.retained_log_bytes = REPLAYED_LOG_BYTES;
    }
    let has_queues =
        options.queues || options.faults.is_empty() || faults.iter().any(|it| it.needs_queues());
    if let Err(error) = world.run_scenario(&faults, has_queues) {
        state.lock().record_failure(format!("{error:#}"));
    }
    let mut state = state.lock();
    Report {
        fingerprint: state.compute_fingerprint(),
        failures: std::mem::take(&mut state.failures),
        coverage: std::mem::take(&mut state.coverage),
        call_count: state.calls.len() + state.queue_calls.len(),
        virtual_ms: world.now_ms,
    }
}

/// Draws `fault_count` faults. One rotates with `seed`, so consecutive seeds cover every fault.
fn draw_faults(seed: u64, fault_count: u16, rng: &mut StdRng) -> Vec<Fault> {
    let all_faults = Fault::value_variants();
    let mut faults: Vec<_> =
        (1..fault_count).map(|_| all_faults[rng.random_range(0..all_faults.len())]).collect();
    faults.insert(
        rng.random_range(0..=faults.len()),
        all_faults[(seed % all_faults.len() as u64) as usize],
    );
    // `CrashInReplay` runs first, because it needs a cluster that has not grown yet.
    faults.sort_by_key(|&fault| fault != Fault::CrashInReplay);
    faults
}

/// A single node grows to three before the first fault that needs peers. The cluster keeps its one
/// home shard, so it can't run the transaction faults.
fn draw_node_count(faults: &[Fault], rng: &mut StdRng) -> u32 {
    let is_single_shard_allowed = !faults.iter().any(|fault| fault.needs_queues());
    if faults[0] == Fault::CrashInReplay || is_single_shard_allowed && rng.random_bool(0.25) {
        return 1;
    }
    [3, 3, 3, 3, 4, 5][rng.random_range(0..6)]
}

impl World {
    fn run_scenario(&mut self, faults: &[Fault], has_queues: bool) -> Result<()> {
        self.bootstrap_cluster()?;
        if has_queues {
            self.set_up_queues()?;
        }
        self.workload.start_signal.cancel();
        self.run_for(1000)?;
        for &fault in faults {
            self.inject_fault(fault)?;
            // With overlapping faults, the next one may start while the cluster is recovering.
            if self.has_overlapping_faults && self.rng.random() {
                self.state.lock().allow_outage(None);
            } else {
                self.recover_and_check_invariants()?;
            }
            let delay_ms = self.rng.random_range(0..500);
            self.run_for(delay_ms)?;
        }
        self.recover_and_check_invariants()?;
        self.run_for(700)?;
        self.workload.stop_signal.cancel();
        self.retry_until_ok(50, |world| {
            let state = world.state.lock();
            let in_flight = state.calls.iter().find(|call| call.completed_at == NOT_ENDED);
            in_flight.map_or(Ok(()), |call| Err(anyhow!("{call} never completed")))?;
            let in_flight = state.queue_calls.iter().find(|call| call.completed_at == NOT_ENDED);
            in_flight.map_or(Ok(()), |call| bail!("{call} never completed"))
        })?;
        if has_queues {
            self.retry_until_ok(1000, |world| world.run_queue_client(Role::Finalizer))?;
            self.wait_until_unlocked()?;
        }
        self.run_final_checks()
    }

    fn bootstrap_cluster(&mut self) -> Result<()> {
        for node in self.list_nodes() {
            self.start_node(node)?;
            let delay_ms = self.rng.random_range(0..100);
            self.run_for(delay_ms)?;
        }
        self.hold_fault(50)?;
        self.recover_and_check_invariants()?;
        for stream in self.workload.streams.clone() {
            let partition_count = self.rng.random_range(2..6);
            self.run_commands(stream.build_setup_commands(partition_count))?;
        }
        Ok(())
    }

    fn set_up_queues(&mut self) -> Result<()> {
        let queue_workload = self.workload.queues.clone();
        queue_workload.assign_hash_tags(&*self.get_topology()?, self.rng.random());
        self.state.lock().interceptor.dead_letters.keys =
            [QueueKey::Tasks, QueueKey::DeadLetters].map(|it| queue_workload.build_key(it)).into();
        queues::build_setup_ops()
            .into_iter()
            .try_for_each(|op| self.send_pipeline(vec![queue_workload.build_request(op)]).map(drop))
    }

    /// Runs the script of a queue client with `role` to completion.
    fn run_queue_client(&mut self, role: Role) -> Result<()> {
        let (node, router) = self.choose_router()?;
        let connection = Connection::new(&self.state, node, &router, Default::default());
        let (queue_workload, script) =
            (self.workload.queues.clone(), Script::new(role, connection.id, 0));
        self.run_on_node(node, |_| async move {
            queue_workload.run_script(script, connection, Duration::default).await
        })
    }

    fn choose_router(&mut self) -> Result<(NodeId, Router)> {
        let node = self.choose_node(&self.members.clone());
        Ok((node, self.machine_mut(node).router().context("the chosen node has not started")?))
    }

    pub fn recover_and_check_invariants(&mut self) -> Result<()> {
        self.wait_until_recovered()?;
        self.state.lock().end_outages();
        self.assert_invariants();
        Ok(())
    }

    /// Runs `commands` without recording them in the history.
    fn run_commands(&mut self, commands: Vec<Command>) -> Result<Vec<Response>> {
        self.send_pipeline(commands.into_iter().map(Request::Command).collect())
    }

    pub fn send_pipeline(&mut self, pipeline: Vec<Request>) -> Result<Vec<Response>> {
        let (node, router) = self.choose_router()?;
        let results = self.run_on_node(node, |_| async move {
            router.create_client().run_pipeline(pipeline).await
        })?;
        Ok(results.into_iter().collect::<Result<_, _>>()?)
    }

    fn read_final_state(&mut self, stream: &Stream) -> Result<FinalState> {
        let (low, high, consumer) = (EntryId::MIN, EntryId::MAX, None);
        let full_range =
            PendingRange { low, high, count: u32::MAX.into(), min_idle_ms: 0, consumer };
        let pending_command = stream.build_group_command(GroupOp::Pending(Box::new(full_range)));
        let responses = self.run_commands(vec![
            stream.build_full_xrange(),
            stream.build_command(StreamOp::Groups),
            pending_command,
        ])?;
        let (Reply::Groups(groups), Reply::Pending(pending_runs)) =
            (&responses[1].reply, &responses[2].reply)
        else {
            bail!("unexpected replies to XINFO GROUPS and XPENDING: {:?}", &responses[1..]);
        };
        ensure!(
            groups.len() == 1,
            "stream {} has {} groups, expected 1",
            stream.index,
            groups.len()
        );
        let mut pending = Vec::new();
        for run in pending_runs {
            let owner = std::str::from_utf8(&run.consumer)?.parse()?;
            pending.extend(run.ids.iter_ids().map(|id| (id, owner)));
        }
        let (entries, last_delivered) =
            (streams::parse_entries(&responses[0]), groups[0].last_delivered);
        Ok(FinalState { entries, last_delivered, pending })
    }

    /// Runs the final checks. Reading after garbage collection detects any live batch it freed.
    fn run_final_checks(&mut self) -> Result<()> {
        self.step_ms = IDLE_STEP_MS;
        let replicas = self.retry_until_ok(100, Self::collect_replica_digests)?;
        self.assert_invariants();
        self.wait_for_garbage_collection()?;
        self.assert_invariants();
        let mut final_states = Vec::new();
        for stream in self.workload.streams.clone() {
            final_states.push(self.retry_until_ok(1000, |world| world.read_final_state(&stream))?);
        }
        if self.workload.queues.is_enabled() {
            self.retry_until_ok(1000, |world| world.run_queue_client(Role::Finalizer))?;
        }
        let state = Arc::clone(&self.state);
        let mut state = state.lock();
        let (calls, allowed_outages) = (state.calls.clone(), state.allowed_outages.clone());
        let queue_calls = state.queue_calls.clone();
        count_history_races(&mut state, &calls);
        let check_results = braid_checker::check_history(&History {
            calls,
            queue_calls,
            final_states,
            allowed_outages,
            replicas,
        });
        if state.is_verbose {
            eprint!("{check_results}");
        }
        for result in check_results.0.iter().filter(|result| result.violation_count > 0) {
            let example = result.examples.first().map_or("", String::as_str);
            state.failures.push(format!("{:?}: {example}", result.check));
        }
        Ok(())
    }
}

/// Counts the races that are visible only in the history.
fn count_history_races(state: &mut RunState, calls: &[Call]) {
    let trims: Vec<_> =
        calls.iter().filter(|it| matches!(it.action, Action::Trim { .. })).collect();
    let mut added_ids = std::collections::BTreeSet::new();
    for call in calls {
        match &call.action {
            Action::Deliver { outcome: Ok(entries), .. } if !entries.is_empty() => {
                let removed_entry = |trim: &&Call| {
                    matches!(trim.action, Action::Trim { min_id, outcome: Ok(()) } if min_id > entries[0].id)
                        && (trim.stream_index, trim.completed_at < call.completed_at)
                            == (call.stream_index, true)
                };
                state
                    .coverage
                    .add_count(Event::DeliveryRacedTrim, trims.iter().any(removed_entry).into());
            }
            Action::Add { outcome: Ok(id), .. } if !added_ids.insert((call.stream_index, *id)) => {
                state.count_event(Event::IdempotentRetryOfAppliedWrite);
            }
            _ => {}
        }
    }
}
