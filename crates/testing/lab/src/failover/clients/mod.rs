//! Runs the workload clients. Every node has the same set, which it keeps during faults.

mod queues;
mod roles;
mod session;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use braid_checker::Call;
use braid_checker::queues::{QueueCall, Role as QueueRole, Script};
use braid_harness::DEFAULT_TIMEOUT;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::sync::watch;
use tokio::task::JoinSet;

pub use self::queues::QueueWorkload;
use self::roles::StreamClient;
use self::session::Session;
pub use self::session::{DISK_FULL, SharedState};
use super::scenario::Scenario;
use super::streams::StreamKeys;

/// The total number of probe calls, which must be within the linearizability checker's limit.
const MAX_PROBE_CALLS: u32 = 9_000;
const MIN_PROBE_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
enum ClientKind {
    Producer,
    Reader,
    Consumer,
    Prober,
    Flood,
}

pub struct Clients {
    pub shared: Arc<SharedState>,
    tasks: JoinSet<Result<ClientHistory>>,
    /// Each client's node, and the send time of its last successful call.
    last_successes: Vec<(u16, watch::Receiver<Duration>)>,
    history: ClientHistory,
    queues: Option<QueueWorkload>,
}

#[derive(Default)]
pub struct ClientHistory {
    pub calls: Vec<Call>,
    pub queue_calls: Vec<QueueCall>,
    /// The number of entries that the flood clients wrote.
    pub flood_write_count: u64,
}

impl ClientHistory {
    /// Takes the calls of a finished client, and marks it as served so that no wait blocks on it.
    fn from_session(session: Session) -> Self {
        session.last_success.send_replace(Duration::MAX);
        Self { calls: session.calls, queue_calls: session.queue_calls, flood_write_count: 0 }
    }
}

impl Clients {
    pub fn start(
        scenario: &Scenario,
        addresses: &[SocketAddr],
        keys: &StreamKeys,
        queues: Option<QueueWorkload>,
        seed_rng: &mut StdRng,
    ) -> Self {
        let (shared, load) = (SharedState::new(), &scenario.load);
        let nodes: Vec<_> = (1..).zip(addresses.iter().copied()).collect();
        let router_count = u32::from(scenario.router_count());
        let entries_per_interval =
            router_count * u32::from(load.producers) * u32::from(load.pipeline);
        let write_interval = Duration::from_secs(entries_per_interval.into()) / load.rate;
        // Recovery adds to the run's duration, so the probes are spread over twice the minimum.
        let probe_count = MAX_PROBE_CALLS / router_count;
        let probe_interval =
            Duration::from_secs_f64(2.0 * scenario.min_duration_seconds()) / probe_count;
        let kinds = [
            (ClientKind::Producer, load.producers),
            (ClientKind::Reader, load.readers),
            (ClientKind::Consumer, load.consumers),
            (ClientKind::Prober, 1),
            (ClientKind::Flood, load.floods),
        ];
        let kinds = kinds.map(|(kind, count)| vec![kind; count.into()]).concat();

        let (mut tasks, mut last_successes) = (JoinSet::new(), Vec::new());
        for (index, &node) in nodes.iter().enumerate() {
            let next_node = nodes[(index + 1) % nodes.len()];
            for &kind in &kinds {
                let session = Session::new(&shared, node);
                last_successes.push((node.0, session.last_success.subscribe()));
                let (id, rng) = (last_successes.len() as u32, StdRng::from_rng(seed_rng));
                let (keys, load) = (keys.clone(), load.clone());
                let mut client = StreamClient { id, session, keys, load, rng, last_serial: 0 };
                tasks.spawn(async move {
                    match kind {
                        ClientKind::Producer => {
                            client.produce_entries(write_interval, [node, next_node]).await
                        }
                        ClientKind::Reader => client.tail_stream().await,
                        ClientKind::Consumer => client.consume_entries().await,
                        ClientKind::Prober => {
                            client
                                .probe_stream(
                                    probe_count as usize,
                                    probe_interval.max(MIN_PROBE_INTERVAL),
                                )
                                .await
                        }
                        ClientKind::Flood => client.write_unthrottled().await,
                    }?;
                    let flood_write_count =
                        if kind == ClientKind::Flood { client.last_serial.into() } else { 0 };
                    Ok(ClientHistory {
                        flood_write_count,
                        ..ClientHistory::from_session(client.session)
                    })
                });
            }
            let queue_roles = (0..load.queues).flat_map(|_| QueueRole::PER_NODE);
            for (queue_role, queues) in queue_roles.zip(queues.iter().cycle().cloned()) {
                let mut session = Session::new(&shared, node);
                last_successes.push((node.0, session.last_success.subscribe()));
                let script =
                    Script::new(queue_role, last_successes.len() as u32, seed_rng.random());
                tasks.spawn(async move {
                    queues.run_script(script, &mut session, |it| it.shared.is_stopping()).await?;
                    Ok(ClientHistory::from_session(session))
                });
            }
        }
        Self { shared, tasks, last_successes, history: ClientHistory::default(), queues }
    }

    /// Whether every client of the selected nodes has completed a call sent after `since`.
    /// Returns an error if any client task has failed.
    pub fn has_served_all(
        &mut self,
        since: Duration,
        is_selected: impl Fn(u16) -> bool,
    ) -> Result<bool> {
        while let Some(task_result) = self.tasks.try_join_next() {
            self.merge_history(task_result??);
        }
        Ok(self
            .last_successes
            .iter()
            .all(|(node, last_success)| !is_selected(*node) || *last_success.borrow() > since))
    }

    /// Stops the clients after their current calls, and returns their merged history.
    pub async fn stop(&mut self) -> Result<ClientHistory> {
        self.shared.is_stopping.store(true, Ordering::Relaxed);
        while let Some(task_result) = self.tasks.join_next().await {
            self.merge_history(task_result??);
        }
        Ok(std::mem::take(&mut self.history))
    }

    /// Consumes the remaining tasks and reads all keys of the queue workload, if it is enabled.
    pub async fn finalize_queues(&self, address: SocketAddr) -> Result<Vec<QueueCall>> {
        let Some(queues) = &self.queues else { return Ok(Vec::new()) };
        let mut session = Session::new(&self.shared, (1, address));
        let (script, deadline) = (
            Script::new(QueueRole::Finalizer, u32::MAX, 0),
            self.shared.elapsed() + 2 * DEFAULT_TIMEOUT,
        );
        queues.run_script(script, &mut session, |it| it.shared.elapsed() > deadline).await?;
        Ok(session.queue_calls)
    }

    fn merge_history(&mut self, history: ClientHistory) {
        self.history.calls.extend(history.calls);
        self.history.queue_calls.extend(history.queue_calls);
        self.history.flood_write_count += history.flood_write_count;
    }
}
