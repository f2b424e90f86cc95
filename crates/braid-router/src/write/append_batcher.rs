//! The two-step write (stage, then order) for one home shard's requests that append entries.
//!
//! An append batch is the set of requests that arrived while earlier ones were in flight. Within
//! it, `XADD *`-only requests for one stream are merged into one batch and one order record.

use std::sync::{Arc, Weak};
use std::time::Duration;

use braid_protocol::command::AddOptions;
use braid_protocol::{
    BatchBuilder, CommandError, Key, OrderRecord, Reply, RequestOutcome, ShardId, Step,
};
use futures_util::FutureExt;
use futures_util::future::join_all;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::{Instant, timeout};

use super::batch_planner::{AppendRun, BatchPlanner, PlacementPolicy, RouteCache, WriteStep};
use super::congestion::Congestion;
use super::staging::stage_batches;
use crate::error::Error;
use crate::request::Request;
use crate::shard_client::{LockWait, RequestPreamble, ShardClients, ShardRequestResult};

const MAX_APPEND_BATCHES_IN_FLIGHT: usize = 2;
/// After this timeout an append batch releases its in-flight permit, so that an unavailable
/// partition does not block other streams.
const IN_FLIGHT_PERMIT_TIMEOUT: Duration = Duration::from_millis(50);

pub(super) struct AppendBatcher {
    home: ShardId,
    sender: mpsc::UnboundedSender<PendingWrite>,
}

/// One shard request. It has several reply senders only if it is one run with a part from each.
struct PendingWrite {
    preamble: RequestPreamble,
    steps: Vec<WriteStep>,
    deadline: Instant,
    reply_senders: SmallVec<oneshot::Sender<ShardRequestResult>, 1>,
}

impl AppendBatcher {
    pub fn start(
        shard_clients: Weak<ShardClients>,
        routes: Arc<RouteCache>,
        home: ShardId,
    ) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        tokio::spawn(process_append_batches(shard_clients, routes, home, receiver));
        Self { home, sender }
    }

    pub fn submit(
        &self,
        preamble: RequestPreamble,
        requests: Vec<Request>,
        deadline: Instant,
    ) -> impl Future<Output = ShardRequestResult> + use<> {
        let write_steps = requests.into_iter().map(|request| match request {
            Request::Command(command) => WriteStep::Command(command),
            Request::Append(append) => WriteStep::Append(AppendRun {
                key: append.key,
                options: append.options,
                parts: [append.entries].into(),
            }),
        });
        let (reply_sender, result) = oneshot::channel();
        let write = PendingWrite {
            preamble,
            steps: write_steps.collect(),
            deadline,
            reply_senders: [reply_sender].into(),
        };
        let _ = self.sender.send(write);
        let home = self.home;
        result.map(move |result| result.unwrap_or(Err(Error::Unknown(home))))
    }
}

async fn process_append_batches(
    shard_clients: Weak<ShardClients>,
    routes: Arc<RouteCache>,
    home: ShardId,
    mut receiver: mpsc::UnboundedReceiver<PendingWrite>,
) {
    let in_flight_permits = Arc::new(Semaphore::new(MAX_APPEND_BATCHES_IN_FLIGHT));
    let congestion = Arc::new(Congestion::default());
    while let Ok(permit) = in_flight_permits.clone().acquire_owned().await
        && let Some(first_write) = receiver.recv().await
        && let Some(shard_clients) = shard_clients.upgrade()
    {
        let incoming_writes =
            std::iter::once(first_write).chain(std::iter::from_fn(|| receiver.try_recv().ok()));
        let writes = merge_runs(incoming_writes);
        let (bytes, congestion) =
            (writes.iter().map(PendingWrite::size_bytes).sum(), congestion.clone());
        let routes = routes.clone();
        tokio::spawn(async move {
            let min_distributed_bytes = congestion.min_distributed_bytes(&shard_clients.topology());
            let writes = writes.into_iter().map(|write| {
                write.commit_and_reply(&shard_clients, &routes, home, min_distributed_bytes)
            });
            let mut append_batch = join_all(writes);
            let is_completed = timeout(IN_FLIGHT_PERMIT_TIMEOUT, &mut append_batch).await.is_ok();
            drop(permit);
            if !is_completed {
                congestion.track_overdue_batch(bytes, append_batch).await;
            }
        });
    }
}

/// Merges the writes that consist of a single run and have the same key and options.
fn merge_runs(incoming_writes: impl Iterator<Item = PendingWrite>) -> Vec<PendingWrite> {
    /// The index of the write that accepts further parts, its entry count and its size in bytes.
    type OpenRun = (usize, usize, usize);
    let mut writes: Vec<PendingWrite> = Vec::new();
    let mut open_runs: FxHashMap<(Key, AddOptions), OpenRun> = FxHashMap::default();
    for mut write in incoming_writes {
        if let [WriteStep::Append(run)] = &mut write.steps[..]
            && write.preamble == RequestPreamble::default()
            && run.options.can_coalesce()
        {
            let new_run: OpenRun = (writes.len(), 0, 0);
            let open_run =
                open_runs.entry((run.key.clone(), run.options.clone())).or_insert(new_run);
            if BatchBuilder::is_full_at(open_run.1, open_run.2) {
                *open_run = new_run;
            }
            *open_run = (open_run.0, open_run.1 + run.entry_count(), open_run.2 + run.size_bytes());
            if let Some(earlier_write) = writes.get_mut(open_run.0)
                && let [WriteStep::Append(merged_run)] = &mut earlier_write.steps[..]
            {
                merged_run.parts.append(&mut run.parts);
                earlier_write.reply_senders.append(&mut write.reply_senders);
                earlier_write.deadline = earlier_write.deadline.min(write.deadline);
                continue;
            }
        }
        writes.push(write);
    }
    writes
}

impl PendingWrite {
    fn size_bytes(&self) -> usize {
        self.steps
            .iter()
            .map(
                |write_step| {
                    if let WriteStep::Append(run) = write_step { run.size_bytes() } else { 0 }
                },
            )
            .sum()
    }

    async fn commit_and_reply(
        mut self,
        shard_clients: &ShardClients,
        routes: &RouteCache,
        home: ShardId,
        min_distributed_bytes: usize,
    ) {
        let result = self.commit(shard_clients, routes, home, min_distributed_bytes).await;
        if let ([WriteStep::Append(run)], 2..) = (&self.steps[..], self.reply_senders.len()) {
            let mut preceding_count: u32 = 0;
            for (reply_sender, part) in self.reply_senders.into_iter().zip(&run.parts) {
                let _ = reply_sender.send(extract_part_result(
                    result.clone(),
                    preceding_count,
                    part.entry_count(),
                ));
                preceding_count += part.entry_count();
            }
        } else if let Some(reply_sender) = self.reply_senders.pop() {
            let _ = reply_sender.send(result);
        }
    }

    /// Stages the batches and commits the order records. Retries while the home shard rejects the
    /// request without applying it.
    async fn commit(
        &self,
        shard_clients: &ShardClients,
        routes: &RouteCache,
        home: ShardId,
        min_distributed_bytes: usize,
    ) -> ShardRequestResult {
        let can_share_batches = !matches!(self.preamble.initial_step, Some(Step::Transaction(_)));
        let mut policy =
            PlacementPolicy { should_use_home: false, min_distributed_bytes, can_share_batches };
        let mut lock_wait = LockWait::default();
        while Instant::now() < self.deadline {
            let plan = BatchPlanner::new(shard_clients.shards(), routes, home, policy)
                .build_plan(&self.steps);
            let (batch_refs, inline_batches) =
                match stage_batches(shard_clients, home, plan.batches, self.deadline).await {
                    Ok(staged) => staged,
                    Err(error) if policy.should_use_home => return Err(error),
                    Err(error) if Instant::now() >= self.deadline => return Err(error),
                    Err(_) => {
                        policy.should_use_home = true;
                        continue;
                    }
                };
            let mut runs = plan.runs.into_iter();
            let steps = self.steps.iter().filter_map(|write_step| match write_step {
                WriteStep::Command(command) => Some(Step::Run(command.clone())),
                WriteStep::Append(run) => runs.next().map(|(layout, placement)| {
                    let placement = placement.map_batches(|batch| batch_refs[batch]);
                    let (key, options) = (run.key.clone(), run.options.clone());
                    Step::Order(OrderRecord { key, options, layout, placement })
                }),
            });
            let shard_request = self.preamble.clone().into_shard_request(
                inline_batches.len() as u32,
                steps.chain(lock_wait.build_ticket_step()),
            );
            match shard_clients
                .get_or_start(home)
                .session
                .submit(shard_request, inline_batches, self.deadline)
                .await?
            {
                (_, RequestOutcome::Fenced) => {}
                (_, RequestOutcome::Locked(key, ticket)) => {
                    Box::pin(lock_wait.wait_until_unlocked(
                        shard_clients,
                        home,
                        &self.preamble,
                        (key, ticket),
                        self.deadline,
                    ))
                    .await?
                }
                (_, RequestOutcome::StaleLayouts(layouts)) => {
                    layouts.into_iter().for_each(|(key, layout)| routes.update_layout(key, layout));
                }
                result => return Ok(result),
            }
        }
        Err(Error::Unavailable(home))
    }
}

/// Extracts from a merged run's `result` that of the `part_count` entries after `preceding_count`.
fn extract_part_result(
    mut result: ShardRequestResult,
    preceding_count: u32,
    part_count: u32,
) -> ShardRequestResult {
    if let Ok((_, RequestOutcome::Executed(steps))) = &mut result
        && let [step] = &mut steps[..]
        && let Ok(output) = step
        && let Reply::Added { first, count } = output.reply
    {
        *step = match count.saturating_sub(preceding_count).min(part_count) {
            0 => Err(CommandError::from_partial_append(first, count)),
            count => {
                Ok(Reply::Added { first: first.saturating_add(preceding_count.into()), count }
                    .into())
            }
        };
    }
    result
}
