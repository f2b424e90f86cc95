//! Runs each node's workload clients, inside the node's process so that a crash also ends them.

use std::time::Duration;

use braid_checker::queues::{Role as QueueRole, Script};
use braid_checker::{Action, Tag};
use braid_protocol::command::StreamOp;
use braid_protocol::{EntryId, NodeId};
use braid_router::Router;
use rand::rngs::StdRng;
use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::connection::{Connection, PlannedRequest, build_unknown_outcome};
use crate::queues::QueueWorkload;
use crate::run_state::SharedState;
use crate::streams::{self, AUDIT, EVENTS, JOBS, RESULTS, Stream};

const READ_COUNT: usize = 100;
const SMALL_VALUE_BYTES: usize = 32;

#[derive(Clone)]
pub struct Workload {
    pub state: SharedState,
    pub streams: [Stream; streams::STREAM_COUNT],
    pub queues: QueueWorkload,
    pub start_signal: CancellationToken,
    pub stop_signal: CancellationToken,
    pub seed: u64,
    /// The maximum delay between a client's calls.
    pub max_think_time_ms: u64,
}

#[derive(Clone, Copy)]
enum Role {
    Producer,
    IdempotentProducer,
    TailReader,
    Consumer,
    Prober,
}

impl Workload {
    pub fn new(state: SharedState, rng: &mut StdRng) -> Self {
        let (streams, max_think_time_ms) =
            (streams::build_streams(rng.random()), rng.random_range(300..900));
        let (queues, start_signal, stop_signal) = Default::default();
        Self { state, streams, queues, start_signal, stop_signal, seed: 0, max_think_time_ms }
    }

    pub fn spawn_clients(
        &self,
        node: NodeId,
        router: &Router,
        drain_signal: &CancellationToken,
    ) -> JoinSet<()> {
        use Role::{Consumer, IdempotentProducer, Prober, Producer, TailReader};
        let mut rng = StdRng::seed_from_u64(self.seed);
        let connect = || Connection::new(&self.state, node, router, drain_signal.clone());
        let mut clients = JoinSet::new();
        for role in [Producer, Producer, IdempotentProducer, TailReader, Consumer, Prober] {
            let (workload, connection, rng) = (self.clone(), connect(), StdRng::from_rng(&mut rng));
            clients.spawn(
                StreamClient {
                    workload,
                    connection,
                    rng,
                    last_serial: 0,
                    last_read_ids: Default::default(),
                }
                .run_role(role),
            );
        }
        for role in QueueRole::PER_NODE {
            let (workload, connection) = (self.clone(), connect());
            let script = Script::new(role, connection.id, rng.random());
            clients.spawn(async move {
                workload.start_signal.cancelled().await;
                workload
                    .queues
                    .run_script(script, connection, || workload.get_max_think_time())
                    .await;
            });
        }
        clients
    }

    /// Returns the current maximum delay between a client's calls.
    fn get_max_think_time(&self) -> Duration {
        let speedup = if self.state.lock().is_peak_load { 6 } else { 1 };
        Duration::from_millis(self.max_think_time_ms / speedup)
    }
}

struct StreamClient {
    workload: Workload,
    connection: Connection,
    rng: StdRng,
    last_serial: u32,
    /// The last ID that this client has read from each stream.
    last_read_ids: [EntryId; streams::STREAM_COUNT],
}

impl StreamClient {
    async fn run_role(mut self, role: Role) {
        self.workload.start_signal.cancelled().await;
        loop {
            sleep(self.workload.get_max_think_time().mul_f64(self.rng.random())).await;
            if self.connection.drain_signal.is_cancelled() {
                return;
            }
            match role {
                Role::Producer => self.produce_entries().await,
                Role::IdempotentProducer => self.produce_idempotent_entries().await,
                Role::TailReader => self.tail_stream().await,
                Role::Consumer => self.consume_entries().await,
                Role::Prober => self.probe_streams().await,
            }
        }
    }

    fn generate_tag(&mut self) -> Tag {
        self.last_serial += 1;
        Tag { writer: self.connection.id, serial: self.last_serial }
    }

    fn choose_stream(&mut self, stream_indexes: &[usize]) -> Stream {
        self.workload.streams[stream_indexes[self.rng.random_range(0..stream_indexes.len())]]
            .clone()
    }

    fn plan_xadd(&mut self, stream: &Stream) -> PlannedRequest {
        let tags: Vec<_> = (0..self.rng.random_range(1..5)).map(|_| self.generate_tag()).collect();
        let value_bytes = match self.rng.random_range(0..100) {
            0 => 6000,
            1..10 => 700,
            _ => SMALL_VALUE_BYTES,
        };
        PlannedRequest::build_xadd(stream, &tags, value_bytes, false)
    }

    fn plan_xlen(stream: &Stream) -> PlannedRequest {
        let action = Action::Length { outcome: build_unknown_outcome() };
        PlannedRequest::from_command(stream, stream.build_command(StreamOp::Len), Some(action))
    }

    async fn produce_entries(&mut self) {
        let mut pipeline = Vec::new();
        for _ in 0..self.rng.random_range(1..4) {
            let stream = self.choose_stream(&[EVENTS, JOBS, JOBS, RESULTS]);
            let latest_id = self.workload.state.lock().latest_ids[stream.index];
            pipeline.push(match self.rng.random_range(0..40) {
                0 if stream.index != RESULTS => PlannedRequest::from_command(
                    &stream,
                    stream.build_set_partitions(self.rng.random_range(2..6)),
                    None,
                ),
                1..6 if stream.index == JOBS => {
                    let action =
                        Action::Trim { min_id: latest_id, outcome: build_unknown_outcome() };
                    PlannedRequest::from_command(
                        &stream,
                        stream.build_xtrim(latest_id),
                        Some(action),
                    )
                }
                1..6 => Self::plan_xlen(&stream),
                _ => self.plan_xadd(&stream),
            });
            if stream.index == RESULTS {
                pipeline.push(self.plan_xadd(&self.workload.streams[AUDIT].clone()));
            }
        }
        self.connection.send_pipeline(pipeline).await;
    }

    /// Adds a new entry, after resending up to two unconfirmed or in-flight writes of any producer.
    async fn produce_idempotent_entries(&mut self) {
        let new_tag = self.generate_tag();
        let tags = {
            let unconfirmed_tags = &mut self.workload.state.lock().unconfirmed_tags;
            let mut tags = unconfirmed_tags.iter().copied().sample(&mut self.rng, 2);
            tags.push(new_tag);
            unconfirmed_tags.insert(new_tag);
            tags
        };
        let plan_write = |tag| {
            PlannedRequest::build_xadd(
                &self.workload.streams[EVENTS],
                &[tag],
                SMALL_VALUE_BYTES,
                true,
            )
        };
        self.connection.send_pipeline(tags.into_iter().map(plan_write).collect()).await;
    }

    async fn tail_stream(&mut self) {
        let stream = self.choose_stream(&[EVENTS, JOBS, RESULTS, AUDIT]);
        for _ in 0..2 {
            let after = self.last_read_ids[stream.index];
            let action =
                Action::Read { after, count: READ_COUNT, outcome: build_unknown_outcome() };
            let ids = self
                .connection
                .send_blocking_read(&stream, stream.build_xread(after, READ_COUNT), action)
                .await;
            self.last_read_ids[stream.index] = ids.last().copied().unwrap_or(after);
        }
    }

    /// Reads entries, writes a result and acknowledges them. Leaves some pending for `XAUTOCLAIM`.
    async fn consume_entries(&mut self) {
        let (stream, consumer) = (self.choose_stream(&[EVENTS, JOBS, JOBS]), self.connection.id);
        let ids = if self.rng.random_bool(0.15) {
            let action = Action::Claim { consumer, outcome: build_unknown_outcome() };
            let claim = PlannedRequest::from_command(
                &stream,
                stream.build_xautoclaim(consumer),
                Some(action),
            );
            self.connection.send_pipeline(vec![claim]).await
        } else {
            let count = self.rng.random_range(1..40);
            let action = Action::Deliver { consumer, count, outcome: build_unknown_outcome() };
            self.connection
                .send_blocking_read(&stream, stream.build_xreadgroup(consumer, count), action)
                .await
        };
        if !ids.is_empty() && self.rng.random_bool(0.9) {
            let tag = self.generate_tag();
            let result = PlannedRequest::build_xadd(
                &self.workload.streams[RESULTS],
                &[tag],
                SMALL_VALUE_BYTES,
                false,
            );
            self.connection
                .send_pipeline(vec![result, PlannedRequest::build_xack(&stream, ids, tag)])
                .await;
        }
    }

    /// Sends non-blocking reads, which detect a stale leader.
    async fn probe_streams(&mut self) {
        let latest_ids = self.workload.state.lock().latest_ids;
        let pipeline = self.workload.streams.iter().map(|stream| {
            if stream.index != JOBS && self.rng.random() {
                return Self::plan_xlen(stream);
            }
            let after = latest_ids[stream.index].checked_previous().unwrap_or_default();
            let action =
                Action::Read { after, count: READ_COUNT, outcome: build_unknown_outcome() };
            PlannedRequest::from_command(
                stream,
                stream.build_xread(after, READ_COUNT),
                Some(action),
            )
        });
        self.connection.send_pipeline(pipeline.collect()).await;
    }
}
