//! Reconciles the catalog with the running nodes, and each Raft membership with the catalog.
//!
//! Each step depends only on the current state, so a new leader resumes where the last one stopped.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use braid_protocol::NodeId;
use braid_storage::RaftGroupId;
use openraft::{ChangeMembers, EmptyNode, LogIdOptionExt};
use tokio::sync::oneshot;
use tokio::sync::oneshot::error::TryRecvError;

use super::upgrade::UpgradeTimer;
use super::{ControllerContext, get_matched_count, is_replica_running, rebalancing};
use crate::catalog::{Member, balance};
use crate::identity::RaftId;
use crate::replica::Replica;

#[derive(Default)]
pub(super) struct MembershipReconciler {
    /// Closes when the membership change in progress ends.
    pending_change: Option<oneshot::Receiver<()>>,
}

impl MembershipReconciler {
    pub fn reconcile_membership(
        &mut self,
        context: &ControllerContext<'_>,
        is_caught_up: impl Fn(RaftId) -> bool,
    ) {
        if self.pending_change.as_mut().is_some_and(|it| it.try_recv() == Err(TryRecvError::Empty))
        {
            return;
        }
        let change =
            plan_membership_change(context, is_caught_up).filter(|_| has_latest_catalog(context));
        let current_move = context
            .catalog
            .membership
            .current_move
            .filter(|it| it.group == context.replica.group_id);
        context.replica.state.is_moving.store(current_move.is_some(), Ordering::Relaxed);
        report_move_completion(
            context.replica,
            current_move
                .filter(|_| is_membership_converged(context))
                .map(|_| context.catalog.version),
        );
        let Some(change) = change else { return };
        let (replica, (completion_sender, completion)) =
            (context.replica.clone(), oneshot::channel());
        self.pending_change = Some(completion);
        context.node.spawn(async move {
            let description = match change {
                ChangeMembers::AddNodes(_) => "has added a learner",
                ChangeMembers::RemoveNodes(_) => "has removed an obsolete learner",
                _ => "has changed its voters",
            };
            if replica.raft.change_membership(change, false).await.is_ok() {
                tracing::info!("{} {description}", replica.group_id);
            }
            drop(completion_sender);
        });
    }
}

/// Advertises the catalog `version` at which the group's move completed. `None` clears it.
pub(super) fn report_move_completion(replica: &Replica, version: Option<u64>) {
    replica.peers.update_status(|status| match version {
        Some(version) => {
            status.completed_move.replace((replica.group_id, version))
                != Some((replica.group_id, version))
        }
        None => status.completed_move.take_if(|(group, _)| *group == replica.group_id).is_some(),
    });
}

/// Whether the committed membership equals the target, and every voter has replicated it.
fn is_membership_converged(context: &ControllerContext<'_>) -> bool {
    let membership = &context.metrics.membership_config;
    let Some(target) = compute_target_voters(context) else { return false };
    let has_membership_entry = |&id: &RaftId| {
        get_matched_count(context.metrics, id) >= membership.log_id().next_index()
            || rebalancing::is_down_and_being_removed(context.catalog, &context.node.peers, id.node)
    };
    membership.log_id() == context.metrics.committed_membership_config.log_id()
        && membership.get_joint_config()[..] == [target.clone()]
        && membership.nodes().count() == target.len()
        && target.iter().all(has_membership_entry)
}

/// Whether no member has a newer catalog. A leader with a stale catalog would revert a move.
fn has_latest_catalog(context: &ControllerContext<'_>) -> bool {
    let local_version = Some((context.catalog.cluster_id, context.catalog.version));
    let is_ahead = |&node: &NodeId| {
        context.node.peers.inspect_node(node, |_, it| it.catalog_version > local_version)
            == Some(true)
    };
    !context.catalog.members.keys().any(is_ahead)
}

/// Returns the Raft ID on each of the group's nodes, or `None` while any of them is unknown.
///
/// A shard accepts a replica on a new disk only after the catalog has recorded that disk.
fn compute_target_voters(context: &ControllerContext<'_>) -> Option<BTreeSet<RaftId>> {
    let (group, membership) = (context.replica.group_id, &context.metrics.membership_config);
    let find_replica = |&node: &NodeId| {
        let running_disk_id = context.node.peers.inspect_node(node, |peer, _| peer.disk_id);
        let is_recorded = context.catalog.has_member_disk(node, running_disk_id);
        let running_id = context.node.peers.find_raft_id(group, node);
        let mut known_ids = membership.voter_ids().chain(membership.nodes().map(|(&id, _)| id));
        (running_id.filter(|_| is_recorded || group == RaftGroupId::Catalog))
            .or_else(|| known_ids.find(|id| id.node == node))
    };
    context.catalog.get_assigned_nodes(group).iter().map(find_replica).collect()
}

fn plan_membership_change(
    context: &ControllerContext<'_>,
    is_caught_up: impl Fn(RaftId) -> bool,
) -> Option<ChangeMembers<RaftId, EmptyNode>> {
    let membership = &context.metrics.membership_config;
    if membership.log_id() != context.metrics.committed_membership_config.log_id() {
        return None;
    }
    let voters = match &membership.get_joint_config()[..] {
        [voters] => voters,
        joint => return joint.last().cloned().map(ChangeMembers::ReplaceAllVoters),
    };
    let mut target = compute_target_voters(context)?;
    // If no current voter is in the target, keep this leader until it can transfer to a new voter.
    if target.is_disjoint(voters) {
        target.insert(context.replica.state.raft_id);
    }
    let current_ids: BTreeSet<RaftId> = membership.nodes().map(|(&id, _)| id).collect();
    let (missing_ids, obsolete_ids) = (&target - &current_ids, &(&current_ids - voters) - &target);
    if !missing_ids.is_empty() {
        Some(ChangeMembers::AddNodes(
            missing_ids.into_iter().map(|id| (id, EmptyNode {})).collect(),
        ))
    } else if !obsolete_ids.is_empty() {
        Some(ChangeMembers::RemoveNodes(obsolete_ids))
    } else {
        // A leader outside the target transfers leadership, and its successor removes it.
        let is_ready = target.difference(voters).all(|&learner| is_caught_up(learner));
        (target != *voters && is_ready && target.contains(&context.replica.state.raft_id))
            .then_some(ChangeMembers::ReplaceAllVoters(target))
    }
}

/// Returns the current disk ID and address of `node`, if it is up and has a catalog.
fn get_observed_member(context: &ControllerContext<'_>, node: NodeId) -> Option<Member> {
    context.node.peers.inspect_node(node, |peer, status| {
        status
            .catalog_version
            .map(|_| Member { disk_id: peer.disk_id, address: peer.address.clone() })
    })?
}

/// Runs on the catalog leader. Records each member's current disk, address and zone, and raises the
/// cluster version, or else takes one rebalancing step. `balanced_version` is the last catalog
/// version found to be balanced.
///
/// A new disk is recorded only once it is a voter in the catalog's group. So when a node's shards
/// show no lag, its repair is complete, and it is safe to replace the next disk.
pub(super) fn reconcile_catalog(
    context: &ControllerContext<'_>,
    balanced_version: &mut Option<u64>,
    upgrade_timer: &mut UpgradeTimer,
) {
    let iter_voters = || context.metrics.committed_membership_config.voter_ids();
    let mut next_catalog = context.catalog.clone();
    for (&node, member) in &mut next_catalog.members {
        if let Some(observed_member) = get_observed_member(context, node)
            && iter_voters().all(|id| id.node != node || is_replica_running(context, id))
        {
            *member = observed_member;
        }
        match context.node.peers.inspect_node(node, |peer, _| peer.zone.clone()) {
            Some(Some(zone)) => drop(next_catalog.membership.zones.insert(node, zone)),
            Some(None) => drop(next_catalog.membership.zones.remove(&node)),
            None => {}
        }
    }
    if let Some(version) = upgrade_timer.poll_next_version(context.catalog, &context.node.peers) {
        next_catalog.cluster_version = version;
    }
    if next_catalog == *context.catalog && *balanced_version != Some(next_catalog.version) {
        if balance::is_balanced(context.catalog) {
            *balanced_version = Some(next_catalog.version);
        } else if let Some(rebalanced_catalog) =
            rebalancing::advance_rebalancing(context.catalog, &context.node.peers)
        {
            next_catalog = rebalanced_catalog;
        }
    }
    if next_catalog != *context.catalog {
        next_catalog.version += 1;
        context.replica.propose(next_catalog.encode().into(), Vec::new(), drop);
    }
}
