//! Maps keys and partitions to shards, and shards to nodes, according to the current catalog.

use std::collections::BTreeMap;
use std::fmt;

use braid_protocol::{Key, NodeId, SLOT_COUNT, ShardId};
use consistent_hash_ring::{Ring, RingBuilder};
use xxhash_rust::xxh3::Xxh3DefaultBuilder;

/// Virtual nodes per member of a hash ring. Fewer give a badly skewed distribution.
pub(crate) const RING_VNODE_COUNT: usize = 256;

pub struct Topology {
    /// The slot table: equal-sized ranges of hash slots map to these shards, in order.
    homes: Vec<ShardId>,
    replicas: BTreeMap<ShardId, Vec<NodeId>>,
    storage_node_count: u16,
    ring: Ring<ShardId, Xxh3DefaultBuilder>,
}

impl Topology {
    /// `homes` must not be empty, and each of its shards must be a key of `replicas`.
    pub fn new(
        homes: Vec<ShardId>,
        replicas: BTreeMap<ShardId, Vec<NodeId>>,
        storage_node_count: u16,
    ) -> Self {
        let ring = RingBuilder::new(Xxh3DefaultBuilder).vnodes(RING_VNODE_COUNT);
        let ring = ring.nodes_iter(replicas.keys().copied()).build();
        Self { homes, replicas, storage_node_count, ring }
    }

    pub fn home_shard(&self, key: &Key) -> ShardId {
        self.homes[usize::from(key.hash_slot()) * self.homes.len() / usize::from(SLOT_COUNT)]
    }

    /// Returns the shards that own keys.
    pub fn home_shards(&self) -> &[ShardId] {
        &self.homes
    }

    pub fn shards(&self) -> impl Iterator<Item = ShardId> {
        self.replicas.keys().copied()
    }

    pub fn replicas(&self, shard: ShardId) -> &[NodeId] {
        self.replicas.get(&shard).map_or(&[], Vec::as_slice)
    }

    pub fn storage_node_count(&self) -> u16 {
        self.storage_node_count
    }

    /// Whether every storage node has a replica of every shard.
    pub fn is_fully_replicated(&self) -> bool {
        self.replicas.values().all(|nodes| nodes.len() >= usize::from(self.storage_node_count))
    }

    /// Returns the shard of each partition of the stream `key`: its home shard, then the others in
    /// ring order, repeating. Extents store the shard ID, so reads never depend on this mapping.
    pub fn compute_partition_shards(&self, key: &Key, partition_count: u16) -> Vec<ShardId> {
        let home = self.home_shard(key);
        let other_shards =
            self.ring.replicas(&key.name[..]).copied().filter(|&shard| shard != home);
        let order: Vec<ShardId> = std::iter::once(home).chain(other_shards).collect();
        order.into_iter().cycle().take(partition_count.into()).collect()
    }
}

impl fmt::Debug for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(&self.replicas).finish()
    }
}
