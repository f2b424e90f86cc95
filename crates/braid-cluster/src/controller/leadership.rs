//! A leader's duties besides replication: advertising its leadership, and transferring it.

use std::sync::atomic::Ordering;

use braid_storage::RaftGroupId;
use openraft::Instant;

use super::membership::{MembershipReconciler, reconcile_catalog, report_move_completion};
use super::upgrade::UpgradeTimer;
use super::{
    ControllerContext, can_lead, can_reach_majority, get_log_length, get_matched_count,
    is_replica_running, iter_transfer_candidates,
};
use crate::config::{LEASE_TICKS, TICKS_PER_TIMEOUT};
use crate::identity::RaftId;
use crate::raft::has_majority;
use crate::replica::Replica;

/// The preferred leader must stay caught up for this long before it regains leadership, so that a
/// flapping node does not cause repeated write pauses.
const FAILBACK_DELAY_TICKS: u32 = 4 * TICKS_PER_TIMEOUT;

pub(super) struct LeaderState {
    pub term: u64,
    /// Consecutive ticks without a recent acknowledgement from a majority.
    ticks_without_quorum: u32,
    /// Consecutive ticks in which the preferred leader was caught up.
    caught_up_ticks: u32,
    /// The log length at the previous tick. A replica that has matched it is caught up.
    previous_log_length: Option<u64>,
    is_transferring: bool,
    reconciler: MembershipReconciler,
    balanced_version: Option<u64>,
    upgrade_timer: UpgradeTimer,
}

/// Advertises to the local router and all peers that `replica` leads in `term`. `None` withdraws
/// the claim.
pub(super) fn set_leader_claim(replica: &Replica, term: Option<u64>) {
    replica.peers.update_status(|status| match term {
        Some(term) => status.leader_terms.insert(replica.group_id, term) != Some(term),
        None => status.leader_terms.remove(&replica.group_id).is_some(),
    });
}

impl LeaderState {
    pub fn new(term: u64) -> Self {
        Self {
            term,
            ticks_without_quorum: 0,
            caught_up_ticks: 0,
            previous_log_length: None,
            is_transferring: false,
            reconciler: MembershipReconciler::default(),
            balanced_version: None,
            upgrade_timer: UpgradeTimer::default(),
        }
    }

    pub fn end_term(self, replica: &Replica) {
        set_leader_claim(replica, None);
        report_move_completion(replica, None);
        if self.is_transferring {
            replica.raft.runtime_config().elect(false);
        }
    }

    pub async fn run_step(&mut self, context: &ControllerContext<'_>) {
        let (replica, metrics) = (context.replica, context.metrics);
        let lease = replica.tick_interval * LEASE_TICKS;
        let is_only_voter = metrics.membership_config.voter_ids().eq([replica.state.raft_id]);
        let has_quorum =
            metrics.last_quorum_acked.is_some_and(|acked_at| acked_at.elapsed() < lease);
        self.ticks_without_quorum = match is_only_voter || has_quorum {
            true => 0,
            false => self.ticks_without_quorum.saturating_add(context.is_tick.into()),
        };
        // A single tick without quorum may be due to a pause of this process.
        set_leader_claim(
            replica,
            (self.ticks_without_quorum < 2 && can_reach_majority(context)).then_some(self.term),
        );
        replica.state.is_quorum_disk_full.store(is_quorum_disk_full(context), Ordering::Relaxed);
        if self.is_transferring {
            return;
        }
        let previous_log_length = self.previous_log_length;
        let is_caught_up =
            |id| previous_log_length.is_some_and(|length| get_matched_count(metrics, id) >= length);
        if let Some(candidate) = self.select_transfer_target(context, is_caught_up) {
            // If the transfer never completes, only openraft's timer can re-elect this leader.
            replica.raft.runtime_config().elect(!context.node.is_leaving());
            let _ = replica.raft.trigger().transfer_leader(candidate).await;
            self.is_transferring = true;
        } else if context.is_tick {
            self.reconciler.reconcile_membership(context, is_caught_up);
            if replica.group_id == RaftGroupId::Catalog {
                reconcile_catalog(context, &mut self.balanced_version, &mut self.upgrade_timer);
            }
            self.previous_log_length = Some(get_log_length(metrics));
        }
    }

    fn select_transfer_target(
        &mut self,
        context: &ControllerContext<'_>,
        is_caught_up: impl Fn(RaftId) -> bool,
    ) -> Option<RaftId> {
        let (replica, metrics) = (context.replica, context.metrics);
        let (local_id, nodes) =
            (replica.state.raft_id, context.catalog.get_assigned_nodes(replica.group_id));
        let iter_candidates =
            || iter_transfer_candidates(replica, metrics).filter(|id| nodes.contains(&id.node));
        if !can_lead(replica, local_id) && !is_slow_but_required(context)
            || !nodes.contains(&local_id.node)
        {
            // A transfer blocks writes until the target has the full log.
            let committed_count = metrics.local_committed.map_or(0, |id| id.index + 1);
            let ready_candidates = iter_candidates().filter(|&id| {
                is_caught_up(id) || get_matched_count(metrics, id) >= committed_count
            });
            return ready_candidates.max_by_key(|&id| get_matched_count(metrics, id));
        }
        let preferred = iter_candidates().find(|id| nodes.first() == Some(&id.node));
        let preferred = preferred.filter(|&id| is_caught_up(id) && !is_disk_full(context, id));
        if context.is_tick {
            self.caught_up_ticks = preferred.map_or(0, |_| self.caught_up_ticks + 1);
        }
        preferred.filter(|_| self.caught_up_ticks >= FAILBACK_DELAY_TICKS)
    }
}

/// Whether only a slow disk disqualifies this leader, and every available majority includes it.
fn is_slow_but_required(context: &ControllerContext<'_>) -> bool {
    let (peers, local_id) = (&context.node.peers, context.replica.state.raft_id);
    let can_sync = |id: RaftId| {
        is_replica_running(context, id)
            && peers.inspect_node(id.node, |_, it| it.disk_latency.is_stalled) == Some(false)
    };
    peers.inspect_node(local_id.node, |_, status| status.can_lead) == Some(true)
        && !has_majority(context.metrics.membership_config.get_joint_config(), |id| {
            id != local_id && can_sync(id)
        })
}

fn is_disk_full(context: &ControllerContext<'_>, id: RaftId) -> bool {
    context.node.peers.inspect_node(id.node, |_, status| status.is_disk_full).unwrap_or(false)
}

/// Whether some voter set has no available majority without a replica whose disk is full.
fn is_quorum_disk_full(context: &ControllerContext<'_>) -> bool {
    context.metrics.membership_config.get_joint_config().iter().any(|voters| {
        let has_free_space =
            |&&id: &&RaftId| is_replica_running(context, id) && !is_disk_full(context, id);
        voters.iter().any(|&id| is_disk_full(context, id))
            && voters.iter().filter(has_free_space).count() <= voters.len() / 2
    })
}
