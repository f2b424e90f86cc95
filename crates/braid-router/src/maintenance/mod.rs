//! Periodic tasks for the shards that this node leads: timer ticks, reclamation, compaction, garbage
//! collection, moving dead letters and resolving orphaned transactions.
//!
//! Every step is idempotent, and safe to run on two nodes concurrently.

mod compaction;
mod dead_letters;
mod garbage_collection;
mod orphaned_transactions;
mod pacing;
mod reclamation;

use std::sync::{Arc, Weak};
use std::time::Duration;

use braid_cluster::Shards;
use braid_protocol::{Action, Proposal, ProposalOutcome, Query, QueryResult, ShardId};
use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use tokio::time::{sleep, timeout};

use self::compaction::compact_streams;
use self::dead_letters::DeadLetterMover;
use self::garbage_collection::collect_garbage_with_pause;
use self::orphaned_transactions::resolve_orphaned_transactions;
use self::pacing::BacklogCounters;
use self::reclamation::reclaim_rows;
use crate::pipeline::PipelineExecutor;
use crate::shard_client::ShardClients;
use crate::timeout::SHARD_CALL_TIMEOUT;

const TICK_INTERVAL: Duration = Duration::from_millis(250);
/// Clients wait for the locks of an orphaned transaction, so this is part of their latency.
const ORPHAN_CHECK_INTERVAL: Duration = Duration::from_millis(100);
const GARBAGE_COLLECTION_INTERVAL: Duration = Duration::from_secs(2);
/// Limits a task's consecutive steps on one shard, so that its backlog cannot starve other shards.
const MAX_CONSECUTIVE_STEPS: usize = 64;

/// The tasks end when `executor` and its shard clients are dropped.
pub(crate) fn spawn_periodic_tasks(executor: &Arc<PipelineExecutor>) {
    let downgrade_clients = || Arc::downgrade(executor.shard_clients());
    tokio::spawn(run_periodic_task(downgrade_clients(), TICK_INTERVAL, propose_tick));
    tokio::spawn(run_periodic_task(downgrade_clients(), TICK_INTERVAL, compact_streams));
    let (lowest_backlogs, full_step_counts) =
        (BacklogCounters::default(), BacklogCounters::default());
    tokio::spawn(run_periodic_task(downgrade_clients(), TICK_INTERVAL, move |clients, shard| {
        reclaim_rows(clients, shard, lowest_backlogs.clone())
    }));
    tokio::spawn(run_periodic_task(
        downgrade_clients(),
        GARBAGE_COLLECTION_INTERVAL,
        move |clients, shard| collect_garbage_with_pause(clients, shard, full_step_counts.clone()),
    ));
    tokio::spawn(run_on_all_shards(
        downgrade_clients(),
        ORPHAN_CHECK_INTERVAL,
        resolve_orphaned_transactions,
    ));
    let mover = Arc::new(DeadLetterMover::new(executor));
    tokio::spawn(run_periodic_task(downgrade_clients(), TICK_INTERVAL, move |_, shard| {
        mover.clone().move_dead_letters(shard)
    }));
}

/// Every `interval`, runs `step` on each shard that this node leads, while it returns true.
async fn run_periodic_task<F: Future<Output = bool>>(
    shard_clients: Weak<ShardClients>,
    interval: Duration,
    step: impl Fn(Arc<ShardClients>, ShardId) -> F,
) {
    run_on_all_shards(shard_clients, interval, move |shard_clients, shard| {
        let step = is_leader(shard_clients.shards(), shard).then(|| step(shard_clients, shard));
        OptionFuture::from(step).map(|should_repeat| should_repeat == Some(true))
    })
    .await;
}

/// Every `interval`, runs `step` on each shard, while it returns true.
async fn run_on_all_shards<F: Future<Output = bool>>(
    shard_clients: Weak<ShardClients>,
    interval: Duration,
    step: impl Fn(Arc<ShardClients>, ShardId) -> F,
) {
    loop {
        sleep(interval).await;
        let Some(shard_clients) = shard_clients.upgrade() else { return };
        for shard in shard_clients.topology().shards() {
            for _ in 0..MAX_CONSECUTIVE_STEPS {
                if !step(shard_clients.clone(), shard).await {
                    break;
                }
            }
        }
    }
}

fn is_leader(shards: &dyn Shards, shard: ShardId) -> bool {
    shards.leader(shard) == Some(shards.local_node_id())
}

async fn propose_tick(shard_clients: Arc<ShardClients>, shard: ShardId) -> bool {
    shard_clients.shards().query_local_replica(shard, &Query::NeedsTick)
        == Some(QueryResult::Flag(true))
        && propose_action(shard_clients.shards(), shard, Action::Tick).await.is_some()
}

async fn propose_action(
    shards: &dyn Shards,
    shard: ShardId,
    action: Action,
) -> Option<ProposalOutcome> {
    propose_with_timeout(shards, shard, action.into()).await
}

async fn propose_with_timeout(
    shards: &dyn Shards,
    shard: ShardId,
    proposal: Proposal,
) -> Option<ProposalOutcome> {
    timeout(SHARD_CALL_TIMEOUT, shards.propose(shard, Arc::new(proposal))).await.ok()?.ok()
}
