//! Injects network faults.

use std::time::Duration;

use anyhow::Result;
use braid_protocol::NodeId;
use rand::RngExt;

use super::MAX_SHORT_OUTAGE_MS;
use crate::world::World;

/// A transaction takes about 20 one-way delays, and may wait as long for another one's locks.
const MAX_TRANSACTION_DELAY_MS: u64 = 100;
/// A commit takes four one-way delays. A write can take four commits: it opens a session with a
/// partition and with the home shard, and commits in each.
const MAX_WRITE_DELAY_MS: u64 = 250;

type Links = Vec<(NodeId, NodeId)>;

impl World {
    pub(super) fn list_node_links(&self, node: NodeId) -> Links {
        let peers = self.machines.keys().filter(|&&peer| peer != node);
        peers.flat_map(|&peer| [(node, peer), (peer, node)]).collect()
    }

    pub(super) fn block_links(&self, links: &Links) {
        let link_names: Vec<_> = links.iter().map(|(from, to)| format!("{from}>{to}")).collect();
        self.log_message(&format!("blocking links {}", link_names.join(" ")));
        self.network.lock().faults.blocked_links.extend(links);
    }

    pub(super) fn reset_node_connections(&self, node: NodeId) {
        self.log_message(&format!("resetting the connections of node {node}"));
        self.network.lock().reset_connections(node);
    }

    pub(super) fn with_blocked_links(
        &mut self,
        links: Links,
        action: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.block_links(&links);
        action(self)?;
        self.log_message("unblocking links");
        self.network.lock().faults.blocked_links.retain(|link| !links.contains(link));
        Ok(())
    }

    pub(super) fn isolate_node(&mut self) -> Result<()> {
        let node = self.choose_member();
        self.with_blocked_links(self.list_node_links(node), |world| world.run_outage(Some(&[node])))
    }

    /// Blocks either all inbound or all outbound traffic of one node.
    pub(super) fn inject_one_way_partition(&mut self) -> Result<()> {
        let (node, is_ingress_blocked) = (self.choose_member(), self.rng.random_bool(0.5));
        let mut links = self.list_node_links(node);
        links.retain(|&(_, to)| (to == node) == is_ingress_blocked);
        self.with_blocked_links(links, |world| world.run_outage(Some(&[node])))
    }

    /// Blocks the links between two nodes, while all other nodes can reach both.
    pub(super) fn inject_bridge_partition(&mut self) -> Result<()> {
        let endpoints = self.choose_members(2);
        let links = vec![(endpoints[0], endpoints[1]), (endpoints[1], endpoints[0])];
        self.with_blocked_links(links, |world| world.run_outage(Some(&endpoints)))
    }

    pub(super) fn delay_packets(&mut self) -> Result<()> {
        let node_count = self.rng.random_range(1..=self.members.len());
        for node in self.choose_members(node_count) {
            let max_node_delay_ms = self.rng.random_range(10..400);
            self.log_message(&format!(
                "delaying the packets of node {node} by up to {max_node_delay_ms} ms"
            ));
            self.network.lock().faults.max_delays_ms.insert(node, max_node_delay_ms);
        }
        let duration_ms = self.rng.random_range(500..4000);
        let max_delay_ms = self.network.lock().faults.max_delays_ms.values().copied().max();
        if max_delay_ms > Some(MAX_WRITE_DELAY_MS) && duration_ms > MAX_SHORT_OUTAGE_MS {
            self.state.lock().allow_outage(None);
        }
        if max_delay_ms > Some(MAX_TRANSACTION_DELAY_MS) {
            self.state.lock().transaction_outage_end =
                Duration::from_millis(self.now_ms + duration_ms);
        }
        self.hold_fault(duration_ms)?;
        self.network.lock().faults.max_delays_ms.clear();
        Ok(())
    }

    pub(super) fn reset_connections(&mut self) -> Result<()> {
        for _ in 0..self.rng.random_range(1..8) {
            let (node, delay_ms) = (self.choose_member(), self.rng.random_range(0..300));
            self.reset_node_connections(node);
            self.run_for(delay_ms)?;
        }
        Ok(())
    }

    pub(super) fn drop_replies(&mut self) -> Result<()> {
        self.state.lock().interceptor.faults.replies_to_drop = self.rng.random_range(5..40);
        self.hold_fault(1000)?;
        self.state.lock().interceptor.faults.replies_to_drop = 0;
        Ok(())
    }
}
