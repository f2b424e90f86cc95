//! Decides when a follower starts an election. Every campaign begins with a pre-vote.
//!
//! openraft's election timer is disabled. It cannot distinguish an unresponsive leader from a pause
//! of this process, and it would wait for the full timeout even if the leader is known to be down.

use std::sync::atomic::Ordering;
use std::time::Duration;

use braid_protocol::NodeId;
use tokio::time::Instant;

use super::{ControllerContext, can_lead, can_reach_majority};
use crate::config::TICKS_PER_TIMEOUT;
use crate::messages::raft_types::Vote;

/// The election timeout of a node with clock skew or a slow disk, which may be the only one with
/// the full log. If it wins, it transfers leadership once another replica has caught up.
const DEGRADED_ELECTION_TIMEOUT_TICKS: u32 = 4 * TICKS_PER_TIMEOUT;
/// An election waits for two syncs after a replica has voted, and each may queue behind another.
const SYNCS_PER_ELECTION: u32 = 4;
/// Elections are staggered in catalog order, with this many time slots per tick.
const ELECTION_SLOTS_PER_TICK: u32 = 6;

#[derive(Default)]
pub(super) struct ElectionState {
    vote: Option<Vote>,
    /// This replica has received an append from a leader, or has voted, since startup.
    is_initialized: bool,
    ticks_since_append: u32,
    ticks_since_vote: u32,
    /// The time of the next campaign, and the retry delay after it.
    campaign: Option<(Instant, Duration)>,
}

impl ElectionState {
    pub fn next_campaign_at(&self) -> Option<Instant> {
        self.campaign.map(|(due_at, _)| due_at)
    }

    pub async fn campaign_if_due(
        &mut self,
        context: &ControllerContext<'_>,
        saved_vote: Option<Vote>,
    ) {
        let (replica, peers) = (context.replica, &context.node.peers);
        let has_leader_contact =
            (context.is_tick || self.campaign.is_some() || !self.is_initialized)
                && replica.has_leader_contact.swap(false, Ordering::Relaxed);
        if self.vote != saved_vote {
            *self = Self { vote: saved_vote, is_initialized: true, ..Self::default() };
        } else if has_leader_contact || context.metrics.state.is_leader() {
            (self.is_initialized, self.ticks_since_append, self.campaign) = (true, 0, None);
        } else {
            self.ticks_since_append =
                self.ticks_since_append.saturating_add(context.is_tick.into());
        }

        let vote = saved_vote.unwrap_or(context.metrics.vote);
        let leader = vote.leader_id.node_id;
        let is_leader_down =
            self.is_initialized && vote.committed && peers.is_unreachable(leader.node);
        let is_starting = !self.is_initialized && peers.leader(replica.group_id).is_none();
        // On slow disks, each campaign would otherwise interrupt the previous one.
        let disk_latency = peers.local_disk_latency();
        self.ticks_since_vote = self.ticks_since_vote.saturating_add(context.is_tick.into());
        let election_ticks = TICKS_PER_TIMEOUT + SYNCS_PER_ELECTION * disk_latency.max_ticks;
        let is_timed_out =
            |ticks| self.ticks_since_append >= ticks && self.ticks_since_vote >= election_ticks;
        let is_due = match can_lead(replica, replica.state.raft_id) {
            true => is_leader_down || is_starting || is_timed_out(TICKS_PER_TIMEOUT),
            false => {
                is_timed_out(DEGRADED_ELECTION_TIMEOUT_TICKS)
                    && !context.node.is_leaving()
                    && !disk_latency.is_stalled
            }
        };
        if !is_due || !can_reach_majority(context) {
            self.campaign = None;
            return;
        }
        // At startup the stagger is longer, so that the preferred leader can open its replica.
        let stagger_delay = if is_starting {
            replica.tick_interval * TICKS_PER_TIMEOUT
        } else {
            replica.tick_interval / ELECTION_SLOTS_PER_TICK
        };
        let now = Instant::now();
        let failed_leader = (!is_starting).then_some(leader.node);
        let first_campaign = (
            now + stagger_delay * compute_election_rank(context, failed_leader),
            replica.tick_interval / ELECTION_SLOTS_PER_TICK,
        );
        let (due_at, retry_delay) = *self.campaign.get_or_insert(first_campaign);
        if due_at <= now {
            self.campaign = Some((now + retry_delay, replica.tick_interval.min(2 * retry_delay)));
            if replica.try_expire_leader_lease().await {
                let _ = replica.raft.trigger().elect(true).await;
            }
        }
    }
}

/// Counts the running replicas, other than `failed_leader`, that campaign before this one.
fn compute_election_rank(context: &ControllerContext<'_>, failed_leader: Option<NodeId>) -> u32 {
    let (local_id, nodes) = (
        context.replica.state.raft_id,
        context.catalog.get_assigned_nodes(context.replica.group_id),
    );
    let preceding_nodes = nodes.iter().take_while(|&&node| node != local_id.node);
    preceding_nodes
        .filter(|&&node| Some(node) != failed_leader && context.node.peers.is_up(node))
        .count() as u32
}
