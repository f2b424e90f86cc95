//! Assigns nodes to each shard at bootstrap.
//!
//! Every node is the preferred leader of one shard, and holds the same number of replicas.

use std::collections::BTreeMap;

use braid_protocol::{NodeId, ShardId};
use consistent_hash_ring::{Ring, RingBuilder};
use xxhash_rust::xxh3::Xxh3DefaultBuilder;

use super::topology::RING_VNODE_COUNT;

pub(crate) const REPLICATION_FACTOR: usize = 3;

pub(crate) fn build_node_ring(nodes: &[NodeId]) -> Ring<NodeId, Xxh3DefaultBuilder> {
    RingBuilder::new(Xxh3DefaultBuilder).vnodes(RING_VNODE_COUNT).nodes(nodes).build()
}

/// Returns one shard per node, each with its replica nodes. The first is the preferred leader.
pub(crate) fn place_shards(nodes: &[NodeId]) -> BTreeMap<ShardId, Vec<NodeId>> {
    let ring = build_node_ring(nodes);
    let shards = (0..nodes.len() as u16).map(ShardId);
    let preferences: Vec<Vec<NodeId>> =
        shards.clone().map(|shard| ring.replicas(shard).copied().collect()).collect();
    let mut assignments = vec![Vec::new(); nodes.len()];
    // Each iteration adds one replica to every shard and to every node, which bounds the load.
    for _ in 0..REPLICATION_FACTOR.min(nodes.len()) {
        let mut matching = ShardMatching {
            preferences: &preferences,
            assignments: &assignments,
            shard_by_node: BTreeMap::new(),
        };
        for shard in 0..nodes.len() {
            matching.assign_shard(shard, &mut Vec::new());
        }
        for (node, shard) in matching.shard_by_node {
            assignments[shard].push(node);
        }
    }
    shards.zip(assignments).collect()
}

/// A bipartite matching of shards to nodes. A perfect matching always exists, because every shard
/// and every node has the same number of excluded pairs, so the graph is regular.
struct ShardMatching<'a> {
    preferences: &'a [Vec<NodeId>],
    assignments: &'a [Vec<NodeId>],
    shard_by_node: BTreeMap<NodeId, usize>,
}

impl ShardMatching<'_> {
    /// Assigns `shard` the first free node in its ring order, or else follows an augmenting path.
    fn assign_shard(&mut self, shard: usize, visited: &mut Vec<NodeId>) -> bool {
        let assigned_nodes = &self.assignments[shard];
        let mut candidates =
            self.preferences[shard].iter().copied().filter(|node| !assigned_nodes.contains(node));
        let free_node = candidates.clone().find(|node| !self.shard_by_node.contains_key(node));
        let selected_node = free_node.or_else(|| {
            candidates.find(|&node| {
                !visited.contains(&node) && {
                    visited.push(node);
                    self.assign_shard(self.shard_by_node[&node], visited)
                }
            })
        });
        selected_node.map(|node| self.shard_by_node.insert(node, shard)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn placement_balances_leaders_and_replicas_across_nodes() {
        for (node_count, stride) in
            (1..=12).flat_map(|node_count| (1..=20).map(move |it| (node_count, it)))
        {
            let nodes: Vec<_> = (1..=node_count).map(|index| NodeId(index * stride)).collect();
            let (shards, replica_count) =
                (place_shards(&nodes), REPLICATION_FACTOR.min(nodes.len()));
            assert_eq!(shards.len(), nodes.len());
            assert!(
                shards.values().all(|replica_nodes| replica_nodes
                    .iter()
                    .collect::<BTreeSet<_>>()
                    .len()
                    == replica_count)
            );
            for node in &nodes {
                assert_eq!(
                    shards.values().filter(|replica_nodes| replica_nodes.contains(node)).count(),
                    replica_count
                );
                assert_eq!(
                    shards.values().filter(|replica_nodes| replica_nodes[0] == *node).count(),
                    1
                );
            }
        }
    }
}
