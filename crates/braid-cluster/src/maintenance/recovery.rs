//! Rebuilds each group that has permanently lost its majority from its most complete replica.
//!
//! The catalog first fences the lost replicas, so that any that returns is deleted. Then each
//! survivor becomes its group's only voter, and the rebalancer restores the other replicas. An
//! interrupted recovery can be planned and run again.

use std::sync::Arc;
use std::time::Duration;

use braid_state_machine::StateMachine;
use braid_storage::RaftGroupId;
use futures_util::future::join_all;
use openraft::storage::RaftLogStorage;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use xxhash_rust::xxh3::xxh3_64;

use super::call_replica;
use crate::catalog::Catalog;
use crate::catalog::encoded::EncodedCatalog;
use crate::catalog::placement::REPLICATION_FACTOR;
use crate::catalog::recovery::{GroupRecovery, RecoveryPlan};
use crate::encoding::encode_value;
use crate::identity::RaftId;
use crate::membership::change;
use crate::messages::MaintenanceOperation;
use crate::messages::raft_types::LogId;
use crate::node::Node;
use crate::raft::{LogStore, advance_to_next_epoch};
use crate::replica::Replica;
use crate::{CatalogChange, CatalogChangeError};

/// How long a rebuilt group may take to elect its survivor.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(30);

/// A replica's log state, and the availability of its group as observed by its node.
#[derive(Serialize, Deserialize)]
pub(super) struct ReplicaReport {
    last_log_id: LogId,
    last_write_unix_ms: Option<u64>,
    has_majority: bool,
    unreachable_voters: Vec<RaftId>,
}

/// Returns `None` if the log of `replica` is empty.
pub(super) async fn build_replica_report(replica: &Replica) -> Option<ReplicaReport> {
    let log_state = LogStore::new(replica.state.clone()).get_log_state().await.ok()?;
    let last_write =
        StateMachine::load_last_leader_context(&replica.state.applied_state.lock().as_ref()?.state)
            .ok()?;
    let membership = replica.metrics().membership_config;
    let is_running = |id: &RaftId| replica.peers.is_running(replica.group_id, *id);
    let mut unreachable_voters: Vec<_> =
        membership.voter_ids().filter(|id| !is_running(id)).collect();
    unreachable_voters.sort_unstable();
    Some(ReplicaReport {
        last_log_id: log_state.last_log_id?,
        last_write_unix_ms: Some(last_write.wall_ms).filter(|&unix_ms| unix_ms > 0),
        has_majority: replica.peers.leader(replica.group_id).is_some()
            || replica.can_reach_majority(membership.get_joint_config()),
        unreachable_voters,
    })
}

/// Computes the recovery plan, without side effects.
pub(crate) async fn plan_recovery(node: &Arc<Node>) -> RecoveryPlan {
    change::wait_for_latest_catalog(node).await;
    let Some(catalog) = node.catalog() else { return RecoveryPlan::default() };
    let leaderless = catalog.groups.keys().filter(|&&group| node.peers.leader(group).is_none());
    let groups =
        join_all(leaderless.map(|&group| plan_group_recovery(node, &catalog, group))).await;
    let groups: Vec<GroupRecovery> = groups.into_iter().flatten().collect();
    let replicas: Vec<_> =
        groups.iter().map(|it| (it.group, &it.survivors, &it.lost_replicas)).collect();
    RecoveryPlan { token: xxh3_64(&encode_value(&(catalog.cluster_id, replicas))), groups }
}

/// Returns `None` if `group` can elect a leader without a recovery.
async fn plan_group_recovery(
    node: &Arc<Node>,
    catalog: &Catalog,
    group: RaftGroupId,
) -> Option<GroupRecovery> {
    let running_ids =
        catalog.members.keys().filter_map(|&member| node.peers.find_raft_id(group, member));
    let reports = running_ids.map(async |id| {
        Some((id, call_replica(node, group, id, MaintenanceOperation::Report).await?))
    });
    let mut reports: Vec<(RaftId, ReplicaReport)> =
        join_all(reports).await.into_iter().flatten().collect();
    reports.sort_by_key(|(_, report)| std::cmp::Reverse(report.last_log_id));
    let survivors = reports.iter().take(REPLICATION_FACTOR).map(|&(id, _)| id).collect();
    let (lost_replicas, last_write_unix_ms) = match reports.into_iter().next() {
        Some((_, best_report)) if best_report.has_majority => return None,
        Some((_, best_report)) => (best_report.unreachable_voters, best_report.last_write_unix_ms),
        None => (catalog.compute_initial_members(group).into_iter().collect(), None),
    };
    Some(GroupRecovery { group, last_write_unix_ms, survivors, lost_replicas })
}

/// Runs the current plan if its token equals `token`. Returns once its groups have leaders.
pub(crate) async fn execute_recovery(
    node: &Arc<Node>,
    token: u64,
) -> Result<RecoveryPlan, CatalogChangeError> {
    let plan = plan_recovery(node).await;
    if plan.groups.is_empty() {
        return Ok(plan);
    }
    if plan.token != token {
        return Err(CatalogChangeError::Rejected(format!(
            "the confirmation {token:016x} does not match the current recovery plan, so nothing was \
             changed: review the plan again"
        )));
    }
    let (catalog_plan, shard_plans) =
        plan.groups.split_at(usize::from(plan.groups[0].group == RaftGroupId::Catalog));
    if let [catalog_plan] = catalog_plan {
        let mut next_catalog =
            Catalog::clone(&*node.catalog().ok_or(CatalogChangeError::Unconfirmed)?);
        // Lost replicas may hold later catalog versions, which must never supersede this one.
        next_catalog.version = advance_to_next_epoch(next_catalog.version);
        plan.fence_lost_replicas(&mut next_catalog);
        next_catalog.version += 1;
        rebuild_group(node, catalog_plan, Some(next_catalog.encode())).await?;
    }
    let fenced_catalog =
        change::submit_change(node, &CatalogChange::Recover(Box::new(plan.clone()))).await?;
    change::wait_for_propagation(node, fenced_catalog.header.version).await;
    let recoverable = shard_plans.iter().filter(|shard_plan| shard_plan.source_node().is_some());
    let rebuilds = recoverable.map(|shard_plan| rebuild_group(node, shard_plan, None));
    join_all(rebuilds).await.into_iter().collect::<Result<(), _>>()?;
    Ok(plan)
}

async fn rebuild_group(
    node: &Arc<Node>,
    GroupRecovery { group, survivors, .. }: &GroupRecovery,
    next_catalog: Option<EncodedCatalog>,
) -> Result<(), CatalogChangeError> {
    let &survivor = survivors.first().ok_or_else(|| {
        CatalogChangeError::Rejected(format!(
            "{group} has no surviving replica: start one of its nodes"
        ))
    })?;
    let mut leader_watch = node.peers.subscribe_leader(*group);
    let result =
        call_replica::<()>(node, *group, survivor, MaintenanceOperation::Rebuild(next_catalog))
            .await;
    if result.is_some()
        && timeout(ELECTION_TIMEOUT, leader_watch.wait_for(Option::is_some)).await.is_ok()
    {
        return Ok(());
    }
    Err(CatalogChangeError::Rejected(format!(
        "node {} did not confirm that it leads {group}: run the recovery again",
        survivor.node
    )))
}
