//! Plans the steps from a catalog's current placement to a balanced one, using only the catalog.
//!
//! Each step changes one replica of one group, and lowers a cost that has a lower bound. So any
//! catalog leader can resume the rebalancing, and it terminates.

use std::collections::{BTreeMap, BTreeSet};

use braid_protocol::{NodeId, ShardId};
use braid_storage::RaftGroupId;

use super::placement::{REPLICATION_FACTOR, build_node_ring};
use super::{Catalog, ReplicaMove, ReplicaSet};

/// A move's change to three costs, most important first: the number of replica pairs that share a
/// zone, and the sums of squares of the per-node counts of home shards and of all shards.
type CostDelta = [i64; 3];

/// Returns the catalog after the next step, if there is one. No move may be in progress.
pub(crate) fn plan_next_step(catalog: &Catalog) -> Option<Catalog> {
    let mut next_catalog = catalog.clone();
    let active_nodes = catalog.list_active_nodes();
    if let Some(node) = catalog.members.keys().find(|&&it| {
        catalog.is_being_removed(it) && catalog.iter_groups_on_node(it).next().is_none()
    }) {
        next_catalog.members.remove(node);
        let membership = &mut *next_catalog.membership;
        membership.decommissions.remove(node);
        membership.zones.remove(node);
        (membership.has_changed, _) = (true, membership.removed.insert(*node));
    } else if let Some(step) = find_required_move(catalog, &active_nodes)
        .or_else(|| find_improving_move(catalog, &active_nodes, 2))
    {
        begin_move(&mut next_catalog, step);
    } else if iter_shards(catalog).count() < active_nodes.len() {
        add_shard(&mut next_catalog, &active_nodes);
    } else if let Some(step) = find_improving_move(catalog, &active_nodes, 3) {
        begin_move(&mut next_catalog, step);
    } else if !balance_preferred_leaders(&mut next_catalog, &active_nodes) {
        return None;
    }
    Some(next_catalog)
}

pub(crate) fn begin_move(catalog: &mut Catalog, step: ReplicaMove) {
    if let Some(replica_set) = catalog.groups.get_mut(&step.group) {
        replica_set.nodes.retain(|&node| Some(node) != step.from);
        replica_set.nodes.extend(step.to);
    }
    catalog.membership.current_move = Some(step);
}

pub(crate) fn finish_move(catalog: &mut Catalog) {
    if let Some(replica_set) = catalog
        .membership
        .current_move
        .take()
        .and_then(|finished_move| catalog.groups.get_mut(&finished_move.group))
    {
        replica_set.initial_members.clear();
    }
}

pub(crate) fn is_balanced(catalog: &Catalog) -> bool {
    catalog.membership.current_move.is_none() && plan_next_step(catalog).is_none()
}

/// Counts the steps until the placement is balanced, including any move in progress.
pub(crate) fn count_remaining_steps(catalog: &Catalog) -> u32 {
    let finish_step = |mut catalog: Catalog| {
        finish_move(&mut catalog);
        catalog
    };
    let steps = std::iter::successors(Some(finish_step(catalog.clone())), |it| {
        plan_next_step(it).map(finish_step)
    });
    steps.count() as u32 - u32::from(catalog.membership.current_move.is_none())
}

/// Finds a move that takes a replica off a leaving node, or adds one to an under-replicated group.
fn find_required_move(catalog: &Catalog, active_nodes: &[NodeId]) -> Option<ReplicaMove> {
    let target_count = REPLICATION_FACTOR.min(active_nodes.len());
    let find_leaving_node = |replica_set: &ReplicaSet| {
        let leaving_nodes =
            replica_set.nodes.iter().copied().filter(|node| !active_nodes.contains(node));
        leaving_nodes.max_by_key(|&node| catalog.is_being_removed(node))
    };
    let candidates = catalog.groups.iter().map(|(&group, replica_set)| {
        (group, find_leaving_node(replica_set), replica_set.nodes.len())
    });
    // A node being removed may be dead, which leaves its groups one failure from losing quorum.
    let (group, from, replica_count) = (candidates
        .filter(|&(_, from, replica_count)| from.is_some() || replica_count < target_count))
    .min_by_key(|&(_, from, _)| !from.is_some_and(|node| catalog.is_being_removed(node)))?;
    let targets = active_nodes.iter().filter(|node| {
        !catalog.get_assigned_nodes(group).contains(node) && replica_count <= target_count
    });
    let moves = targets.map(|&to| ReplicaMove { group, from, to: Some(to) });
    let loads = NodeLoads::from_catalog(catalog);
    let moves: Vec<(CostDelta, ReplicaMove)> =
        moves.map(|step| (loads.compute_cost_delta(step), step)).collect();
    select_best_move(moves, active_nodes).or(Some(ReplicaMove { group, from, to: None }))
}

/// Finds a move that lowers the first `cost_count` costs, compared lexicographically.
fn find_improving_move(
    catalog: &Catalog,
    active_nodes: &[NodeId],
    cost_count: usize,
) -> Option<ReplicaMove> {
    let (loads, mut moves) = (NodeLoads::from_catalog(catalog), Vec::new());
    for (&group, replica_set) in &catalog.groups {
        for &to in active_nodes.iter().filter(|node| !replica_set.nodes.contains(node)) {
            let steps = replica_set.nodes.iter().map(|&from| ReplicaMove {
                group,
                from: Some(from),
                to: Some(to),
            });
            moves.extend(
                steps
                    .map(|step| (loads.compute_cost_delta(step), step))
                    .filter(|(cost_delta, _)| cost_delta[..cost_count] < [0; 3][..cost_count]),
            );
        }
    }
    select_best_move(moves, active_nodes)
}

/// Selects the move with the lowest cost delta. Ties go to the target that is first in the group's
/// ring order, and then to a move that keeps the preferred leader.
fn select_best_move(
    moves: Vec<(CostDelta, ReplicaMove)>,
    active_nodes: &[NodeId],
) -> Option<ReplicaMove> {
    let (min_cost_delta, ring) =
        (moves.iter().map(|it| it.0).min()?, build_node_ring(active_nodes));
    let get_ring_distance = |step: &ReplicaMove| {
        let shard =
            if let RaftGroupId::Shard(shard) = step.group { shard } else { ShardId(u16::MAX) };
        ring.replicas(shard).position(|&node| Some(node) == step.to)
    };
    moves
        .into_iter()
        .rev()
        .filter(|it| it.0 == min_cost_delta)
        .map(|(_, step)| step)
        .min_by_key(get_ring_distance)
}

/// Adds a shard that owns no keys, on the least loaded nodes.
fn add_shard(catalog: &mut Catalog, active_nodes: &[NodeId]) {
    let group = RaftGroupId::Shard(ShardId(iter_shards(catalog).count() as u16));
    catalog
        .groups
        .insert(group, ReplicaSet { nodes: Vec::new(), initial_members: BTreeSet::new() });
    while catalog.get_assigned_nodes(group).len() < REPLICATION_FACTOR
        && let Some(step) = find_required_move(catalog, active_nodes)
    {
        begin_move(catalog, step);
    }
    let initial_members = catalog.compute_initial_members(group);
    catalog
        .groups
        .entry(group)
        .and_modify(|replica_set| replica_set.initial_members = initial_members);
    catalog.membership.current_move = Some(ReplicaMove { group, from: None, to: None });
}

/// Shifts preferred leaderships along a path from one node to a node with at least two fewer.
/// Returns whether `catalog` changed.
fn balance_preferred_leaders(catalog: &mut Catalog, active_nodes: &[NodeId]) -> bool {
    let count_led_shards = |node: NodeId| {
        iter_shards(catalog).filter(|(_, replica_set)| replica_set.nodes[0] == node).count()
    };
    let path = active_nodes.iter().find_map(|&source| {
        find_transfer_path(
            catalog,
            source,
            &|node| count_led_shards(node) + 2 <= count_led_shards(source),
            &mut vec![source],
        )
    });
    for (group, index) in path.iter().flatten() {
        catalog.groups.entry(*group).and_modify(|replica_set| replica_set.nodes.swap(0, *index));
    }
    path.is_some()
}

fn find_transfer_path(
    catalog: &Catalog,
    leader: NodeId,
    is_underloaded: &dyn Fn(NodeId) -> bool,
    visited: &mut Vec<NodeId>,
) -> Option<Vec<(RaftGroupId, usize)>> {
    let led_shards = iter_shards(catalog).filter(|(_, replica_set)| replica_set.nodes[0] == leader);
    let mut candidates: Vec<(RaftGroupId, usize, NodeId)> = led_shards
        .flat_map(|(shard, replica_set)| {
            (1..)
                .zip(&replica_set.nodes[1..])
                .map(move |(index, &node)| (RaftGroupId::Shard(shard), index, node))
        })
        .collect();
    candidates.sort_by_key(|&(.., node)| !is_underloaded(node));
    candidates.into_iter().find_map(|(group, index, candidate)| {
        (!visited.contains(&candidate)).then(|| visited.push(candidate))?;
        let mut path = if is_underloaded(candidate) {
            Vec::new()
        } else {
            find_transfer_path(catalog, candidate, is_underloaded, visited)?
        };
        path.push((group, index));
        Some(path)
    })
}

/// The number of home shards, and of all shards, that each node has a replica of.
struct NodeLoads<'a> {
    catalog: &'a Catalog,
    by_node: BTreeMap<NodeId, [i64; 2]>,
}

impl<'a> NodeLoads<'a> {
    fn from_catalog(catalog: &'a Catalog) -> Self {
        let mut loads = Self { catalog, by_node: BTreeMap::new() };
        for (&group, replica_set) in &catalog.groups {
            let weight = loads.get_group_weight(group);
            for &node in &replica_set.nodes {
                let [home_count, shard_count] = loads.by_node.entry(node).or_default();
                (*home_count, *shard_count) = (*home_count + weight[0], *shard_count + weight[1]);
            }
        }
        loads
    }

    fn get_group_weight(&self, group: RaftGroupId) -> [i64; 2] {
        match group {
            RaftGroupId::Shard(shard) => {
                [self.catalog.homes.binary_search(&shard).is_ok().into(), 1]
            }
            RaftGroupId::Catalog => [0, 0],
        }
    }

    fn compute_cost_delta(&self, ReplicaMove { group, from, to }: ReplicaMove) -> CostDelta {
        let (zones, weight) = (&self.catalog.membership.zones, self.get_group_weight(group));
        let other_nodes =
            self.catalog.get_assigned_nodes(group).iter().filter(|&&node| Some(node) != from);
        // The cost of a replica on `node`. `existing_count` is 1 if its load already includes it.
        let compute_cost = |node: Option<NodeId>, existing_count: i64| {
            let Some(node) = node else { return [0; 3] };
            let zone = zones.get(&node);
            let same_zone_count = other_nodes
                .clone()
                .filter(|other| zone.is_some() && zones.get(other) == zone)
                .count();
            let load = self.by_node.get(&node).copied().unwrap_or_default();
            let [home_cost, shard_cost] =
                [0, 1].map(|index| weight[index] * (2 * (load[index] - existing_count) + 1));
            [same_zone_count as i64, home_cost, shard_cost]
        };
        let (added_cost, removed_cost) = (compute_cost(to, 0), compute_cost(from, 1));
        std::array::from_fn(|index| added_cost[index] - removed_cost[index])
    }
}

fn iter_shards(catalog: &Catalog) -> impl Iterator<Item = (ShardId, &ReplicaSet)> {
    catalog.groups.iter().filter_map(|(group, replica_set)| match group {
        RaftGroupId::Shard(shard) => Some((*shard, replica_set)),
        RaftGroupId::Catalog => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::{ClusterId, Decommission, Member};

    fn create_member() -> Member {
        Member { disk_id: 1, address: String::new() }
    }

    fn bootstrap_catalog(node_count: u32) -> Catalog {
        Catalog::bootstrap(
            braid_protocol::ClusterVersion::MIN,
            ClusterId(0),
            (1..=node_count).map(|node| (NodeId(node), create_member())).collect(),
        )
    }

    fn run_all_steps(catalog: &mut Catalog) {
        for _ in 0..count_remaining_steps(catalog) {
            *catalog = plan_next_step(catalog).unwrap();
            finish_move(catalog);
        }
        assert!(plan_next_step(catalog).is_none());
    }

    fn assert_balanced(catalog: &Catalog) {
        let nodes = catalog.list_active_nodes();
        let get_imbalance = |is_counted: &dyn Fn(NodeId, &ReplicaSet) -> bool| {
            let shard_counts = nodes
                .iter()
                .map(|&node| iter_shards(catalog).filter(|(_, it)| is_counted(node, it)).count());
            shard_counts.clone().max().unwrap() - shard_counts.min().unwrap()
        };
        for replica_set in catalog.groups.values() {
            let distinct: BTreeSet<_> =
                replica_set.nodes.iter().filter(|node| nodes.contains(node)).collect();
            assert_eq!(
                [distinct.len(), replica_set.nodes.len()],
                [REPLICATION_FACTOR.min(nodes.len()); 2]
            );
        }
        assert!(iter_shards(catalog).count() >= nodes.len());
        assert!(
            get_imbalance(&|node, replica_set| replica_set.nodes.contains(&node)) <= 1,
            "{catalog:?}"
        );
        assert!(
            get_imbalance(&|node, replica_set| replica_set.nodes[0] == node) <= 1,
            "{catalog:?}"
        );
    }

    #[test]
    fn placement_is_balanced_after_bootstrap_scale_out_and_scale_in() {
        for (initial_count, max_count, join_batch_size) in
            [(1, 7, 1), (2, 6, 4), (3, 6, 3), (3, 9, 1), (5, 7, 2)]
        {
            let mut catalog = bootstrap_catalog(initial_count);
            assert_eq!(count_remaining_steps(&catalog), 0);
            let joining_nodes: Vec<NodeId> = (initial_count + 1..=max_count).map(NodeId).collect();
            for join_batch in joining_nodes.chunks(join_batch_size) {
                catalog.members.extend(join_batch.iter().map(|&node| (node, create_member())));
                run_all_steps(&mut catalog);
                assert_balanced(&catalog);
            }
            for node in (1..max_count).map(NodeId) {
                catalog.membership.decommissions.insert(node, Decommission::Remove);
                run_all_steps(&mut catalog);
                assert!(catalog.membership.removed.contains(&node));
                assert_balanced(&catalog);
            }
        }
    }

    #[test]
    fn group_replicas_are_placed_in_distinct_zones() {
        let mut catalog = bootstrap_catalog(6);
        catalog.membership.zones =
            (1..=6).map(|node| (NodeId(node), ((node - 1) / 2).to_string())).collect();
        run_all_steps(&mut catalog);
        for replica_set in catalog.groups.values() {
            assert_eq!(
                replica_set
                    .nodes
                    .iter()
                    .map(|it| &catalog.membership.zones[it])
                    .collect::<BTreeSet<_>>()
                    .len(),
                3
            );
        }
        assert_balanced(&catalog);
    }
}
