//! Adds and removes nodes, so that faults can be injected while replicas move.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use braid_harness::{Value, wait_until};

use super::runner::Runner;
use super::scenario::Resize;
use crate::shard_status::fetch_shards;

impl Runner<'_> {
    /// Starts `resize`, waits until a replica is moving, and returns the node that receives it.
    pub async fn begin_resize(&mut self, resize: Resize) -> Result<u16> {
        match resize {
            Resize::Join => self.add_node().await?,
            Resize::Remove => self.send_last_node_command("DRAIN").await?,
        }
        wait_until("a replica to be moving", async || {
            self.check_nodes_running()?;
            Ok(self
                .fetch_rebalancing_status()
                .await
                .and_then(|progress| progress.get_number("receiver").ok()))
        })
        .await
    }

    pub async fn end_resize(&mut self, resize: Resize) -> Result<()> {
        // The wait timeout applies to each rebalancing step separately.
        let mut remaining_steps = u32::MAX;
        while remaining_steps > 0 {
            let next_step = wait_until("the replicas to move", async || {
                self.check_nodes_running()?;
                let step_count = self
                    .fetch_rebalancing_status()
                    .await
                    .map(|progress| progress.get_number("steps-left").unwrap_or(0));
                Ok(step_count.filter(|&step_count| step_count < remaining_steps))
            });
            remaining_steps = next_step.await?;
        }
        if resize == Resize::Remove {
            self.send_last_node_command("REMOVE").await?;
            let mut node = self.cluster.nodes.pop().context("no node has joined")?;
            ensure!(
                node.wait_for_exit().await?.success(),
                "node {} failed as it was removed",
                node.id
            );
        }
        self.refresh_shards().await
    }

    /// Refreshes `shards` from the first node.
    pub async fn refresh_shards(&mut self) -> Result<()> {
        let address = self.cluster.nodes[0].resp_address;
        self.shards =
            wait_until("the first node", async || Ok(fetch_shards(address).await)).await?;
        Ok(())
    }

    async fn add_node(&mut self) -> Result<()> {
        self.last_node_id += 1;
        let mut node = self.cluster.create_joining_node(self.last_node_id)?;
        // Each node pair needs a connection that the newer node dials, so only that is proxied.
        node.peers = BTreeMap::from([(node.id, node.peer_address)]);
        for member in &self.cluster.nodes {
            node.peers.insert(
                member.id,
                self.proxy.add_listener(node.id, member.id, member.peer_address).await?,
            );
        }
        node.args.clone_from(&self.cluster.nodes[0].args);
        node.start()?;
        self.cluster.nodes.push(node);
        Ok(())
    }

    async fn send_last_node_command(&self, action: &str) -> Result<()> {
        let last_node_id = self.cluster.nodes.last().context("the cluster has no nodes")?.id;
        self.cluster.nodes[0]
            .connect()
            .await?
            .run_command(&format!("BRAID.NODE {last_node_id} {action}"))
            .await
            .map(drop)
    }

    async fn fetch_rebalancing_status(&self) -> Option<Value> {
        let status =
            self.cluster.nodes[0].connect().await.ok()?.run_command("BRAID.CLUSTER").await.ok()?;
        status.get_field("rebalancing").ok().cloned()
    }
}
