//! The replica controller, a task that drives elections, leadership, membership and checkpoints.
//!
//! It only triggers Raft operations, so a wrong decision can affect liveness but not safety.

mod election;
mod lag;
mod leadership;
mod membership;
mod purge;
mod rebalancing;
mod upgrade;

use std::sync::Arc;

use openraft::LogIdOptionExt;
use tokio::time::{Instant, sleep_until};

use crate::FatalError;
use crate::catalog::Catalog;
use crate::identity::RaftId;
use crate::node::Node;
use crate::raft::Metrics;
use crate::replica::Replica;
use election::ElectionState;
pub(crate) use lag::{ReplicationLag, get_replication_lag};
use leadership::LeaderState;
use purge::LogPurger;
pub(crate) use rebalancing::find_blocking_node;

/// The delay before the first warning about a leaderless group, and the interval between repeats.
const FIRST_WARNING_DELAY_TICKS: u64 = 30;
const WARNING_INTERVAL_TICKS: u64 = 600;

/// The inputs to one iteration of the controller loop.
struct ControllerContext<'a> {
    node: &'a Node,
    replica: &'a Arc<Replica>,
    catalog: &'a Catalog,
    metrics: &'a Metrics,
    /// The iteration was triggered by the ticker, not by an event.
    is_tick: bool,
}

pub(crate) async fn run_replica_controller(node: Arc<Node>, replica: Arc<Replica>) {
    let (mut ticker, mut changes) =
        (node.peers.clock.create_ticker(replica.tick_interval), node.peers.subscribe_changes());
    let (mut election, mut leader_state) = (ElectionState::default(), None::<LeaderState>);
    let (mut purger, mut leaderless_ticks) = (LogPurger::default(), 0);
    let elections_won = metrics::counter!("braid_elections_won_total");
    loop {
        let campaign_at = election.next_campaign_at();
        let is_tick = tokio::select! {
            biased;
            () = replica.stop_token.cancelled() => break,
            _ = ticker.tick() => true,
            () = replica.state.role_changed.notified() => false,
            _ = changes.changed() => false,
            () = sleep_until(campaign_at.unwrap_or_else(Instant::now)), if campaign_at.is_some() => false,
        };
        let metrics = replica.metrics();
        if replica.stop_token.is_cancelled() {
            break;
        }
        if let Err(cause) = &metrics.running_state {
            node.fatal_error.set_error(FatalError::from_replica_failure(
                &replica.state.storage,
                replica.group_id,
                cause,
            ));
            return leadership::set_leader_claim(&replica, None);
        }
        if is_tick && metrics.state.is_leader() {
            let _ = replica.raft.trigger().heartbeat().await;
        }
        let Some(catalog) = node.catalog() else { continue };
        let context = ControllerContext {
            node: &node,
            replica: &replica,
            catalog: &catalog,
            metrics: &metrics,
            is_tick,
        };
        let role = *replica.state.role.lock();
        let term = role.leader_id.map(|leader| leader.term);
        if let Some(previous_state) = leader_state.take_if(|it| Some(it.term) != term) {
            previous_state.end_term(&replica);
        }
        if let Some(term) = term {
            elections_won.increment(leader_state.is_none().into());
            leader_state.get_or_insert_with(|| LeaderState::new(term)).run_step(&context).await;
        }
        election.campaign_if_due(&context, role.vote).await;
        if is_tick {
            let has_leader = node.peers.leader(replica.group_id).is_some();
            leaderless_ticks = if has_leader { 0 } else { leaderless_ticks + 1 };
            if leaderless_ticks % WARNING_INTERVAL_TICKS == FIRST_WARNING_DELAY_TICKS {
                warn_leaderless_group(&context);
            }
            if replica.state.group.is_checkpoint_due() {
                let _ = replica.raft.trigger().snapshot().await;
            }
            purger.purge_if_due(&context).await;
            replica.state.staging.discard_if_expired();
        }
    }
    leader_state.into_iter().for_each(|it| it.end_term(&replica));
}

fn warn_leaderless_group(context: &ControllerContext<'_>) {
    let peers = &context.node.peers;
    let down_voters = context
        .metrics
        .membership_config
        .voter_ids()
        .filter(|&id| !is_replica_running(context, id));
    let reasons = down_voters.map(|RaftId { node, .. }| match peers.is_up(node) {
        true => format!("node {node} has lost its replica"),
        false => format!("node {node} is down"),
    });
    let reasons = reasons.collect::<Vec<_>>().join(", ");
    if reasons.is_empty() {
        return;
    }
    let group = context.replica.group_id;
    if can_reach_majority(context) {
        tracing::warn!("{group} has no leader, although a majority is available: {reasons}");
    } else {
        tracing::warn!("{group} has no leader and no available majority: {reasons}");
    }
}

fn is_replica_running(context: &ControllerContext<'_>, id: RaftId) -> bool {
    context.node.peers.is_running(context.replica.group_id, id)
}

fn can_reach_majority(context: &ControllerContext<'_>) -> bool {
    context.replica.can_reach_majority(context.metrics.membership_config.get_joint_config())
}

/// Whether the replica `id`, in the same group as `replica`, is running and eligible to lead.
pub(crate) fn can_lead(replica: &Replica, id: RaftId) -> bool {
    replica.peers.is_running(replica.group_id, id)
        && replica
            .peers
            .inspect_node(id.node, |_, status| status.can_lead && !status.disk_latency.is_slow)
            == Some(true)
}

/// Yields the other voters that are eligible to lead.
pub(crate) fn iter_transfer_candidates(
    replica: &Replica,
    metrics: &Metrics,
) -> impl Iterator<Item = RaftId> {
    let voters = metrics.membership_config.voter_ids();
    voters.filter(|&id| id != replica.state.raft_id && can_lead(replica, id))
}

/// Returns how many of the leader's log entries the replica `id` is known to have.
fn get_matched_count(metrics: &Metrics, id: RaftId) -> u64 {
    metrics
        .replication
        .as_ref()
        .and_then(|progress| progress.get(&id))
        .map_or(0, |last_log_id| last_log_id.next_index())
}

fn get_log_length(metrics: &Metrics) -> u64 {
    metrics.last_log_index.map_or(0, |last_index| last_index + 1)
}
