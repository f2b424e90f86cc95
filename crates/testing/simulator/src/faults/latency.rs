//! Injects slow and hung disks. The node's process keeps running and responding to its peers.

use std::time::Duration;

use anyhow::Result;
use braid_protocol::NodeId;
use rand::RngExt;

use crate::world::World;

/// The limit for a single slow disk, without which the other replicas still form a quorum.
const MAX_SINGLE_LATENCY_MS: u64 = 400;
/// The limit for several slow disks, where every commit of some shard waits for one of them.
const MAX_SHARED_LATENCY_MS: u64 = 60;

impl World {
    pub(super) fn set_disk_latency(&mut self, node: NodeId, latency: Duration) {
        self.log_message(&format!("setting the disk latency of node {node} to {latency:?}"));
        self.machine_mut(node).disk.set_latency(latency);
    }

    pub(super) fn inject_disk_latency(&mut self) -> Result<()> {
        let (nodes, max_latency_ms) = match !self.is_single_node() && self.rng.random() {
            true => (self.choose_members(1), MAX_SINGLE_LATENCY_MS),
            false => (self.choose_members(self.members.len()), MAX_SHARED_LATENCY_MS),
        };
        for &node in &nodes {
            let latency = Duration::from_millis(self.rng.random_range(2..=max_latency_ms));
            self.set_disk_latency(node, latency);
        }
        let duration_ms = self.rng.random_range(500..5000);
        self.hold_fault(duration_ms)?;
        nodes.into_iter().for_each(|node| self.set_disk_latency(node, Duration::ZERO));
        Ok(())
    }

    /// Hangs one disk. It then resumes, or the machine loses power and its pending writes.
    pub(super) fn hang_disk(&mut self) -> Result<()> {
        let node = self.choose_member();
        self.set_disk_latency(node, Duration::MAX);
        self.run_outage(Some(&[node]))?;
        self.set_disk_latency(node, Duration::ZERO);
        if self.rng.random_bool(0.3) {
            self.cut_power(node);
            self.start_node(node)?;
        }
        Ok(())
    }
}
