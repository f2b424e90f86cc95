//! Injects faults that kill, restart or pause a process.

use std::time::Duration;

use anyhow::{Result, ensure};
use braid_checker::AllowedOutage;
use braid_protocol::NodeId;
use rand::RngExt;

use super::MAX_SHORT_OUTAGE_MS;
use crate::interceptor_state::Bug;
use crate::run_state::NOT_ENDED;
use crate::world::{WAIT_TIMEOUT_MS, World};

impl World {
    /// Makes the disk of `node` fail within 40 changes, and waits up to 1 s for the node to stop.
    pub(super) fn interrupt_write(&mut self, node: NodeId) -> Result<()> {
        let change_count = self.rng.random_range(0..40);
        self.machine_mut(node).may_stop = true;
        self.machine_mut(node).disk.fail_after_operations(change_count);
        self.run_until(1000, |world| world.machines[&node].process.is_none()).map(drop)
    }

    /// Starts `node`, and sometimes cuts its power once during crash recovery.
    pub(super) fn start_with_random_crash(&mut self, node: NodeId) -> Result<()> {
        if self.machine_mut(node).process.is_none() && self.rng.random_bool(0.3) {
            self.start_node(node)?;
            self.interrupt_write(node)?;
            self.cut_power(node);
        }
        self.start_node(node)
    }

    /// Kills a node. Its unsynced writes stay in the page cache, so a later power cut loses them.
    pub(super) fn kill_random_node(&mut self) -> Result<()> {
        let (node, start_ms) = (self.choose_node(&self.list_nodes()), self.now_ms);
        self.interrupt_write(node)?;
        self.kill_node(node);
        self.run_outage(Some(&[]))?;
        self.start_with_random_crash(node)?;
        if self.is_single_node() {
            self.allow_loss_of_majority(start_ms);
        }
        Ok(())
    }

    /// Allows failures for a shard that has had no majority since `start_ms`. Waits for a crashed
    /// router's locks, and interrupted restarts, can extend that to about the request timeout.
    pub(super) fn allow_loss_of_majority(&mut self, start_ms: u64) {
        self.state.lock().transaction_outage_end = Duration::from_millis(self.now_ms);
        if self.now_ms - start_ms > MAX_SHORT_OUTAGE_MS {
            let start = Duration::from_millis(start_ms + MAX_SHORT_OUTAGE_MS);
            self.state.lock().allowed_outages.push(AllowedOutage {
                node: None,
                start,
                end: NOT_ENDED,
            });
        }
    }

    pub(super) fn cut_power_of_random_nodes(&mut self, node_count: usize) -> Result<()> {
        let (nodes, start_ms) = (self.choose_members(node_count), self.now_ms);
        if self.state.lock().interceptor.bug == Some(Bug::SkippedFsync) {
            self.machines.values().for_each(|machine| machine.disk.set_sync_disabled(true));
            self.run_for(300)?;
            for &node in &nodes {
                self.kill_node(node);
                self.machine_mut(node).disk.discard_unsynced_writes();
            }
            self.machines.values().for_each(|machine| machine.disk.set_sync_disabled(false));
        } else if self.rng.random() {
            self.interrupt_write(nodes[0])?;
        }
        nodes.iter().for_each(|&node| self.cut_power(node));
        self.run_outage((node_count == 1).then_some(&[]))?;
        for node in nodes {
            self.start_with_random_crash(node)?;
            let delay_ms = self.rng.random_range(0..300);
            self.run_for(delay_ms)?;
        }
        if node_count > 1 || self.is_single_node() {
            self.allow_loss_of_majority(start_ms);
        }
        Ok(())
    }

    pub(super) fn set_paused(&mut self, node: NodeId, is_paused: bool) {
        self.log_message(&format!(
            "{} node {node}",
            if is_paused { "pausing" } else { "resuming" }
        ));
        self.machine_mut(node).process.iter_mut().for_each(|process| process.is_paused = is_paused);
    }

    pub(super) fn pause_random_node(&mut self) -> Result<()> {
        let node = self.choose_member();
        self.set_paused(node, true);
        self.run_outage(Some(&[node]))?;
        self.set_paused(node, false);
        Ok(())
    }

    pub(super) fn wait_until_stopped(&mut self, node: NodeId) -> Result<()> {
        let has_stopped =
            self.run_until(WAIT_TIMEOUT_MS, |world| !world.machines[&node].is_stopping())?;
        ensure!(has_stopped, "node {node} did not stop within {WAIT_TIMEOUT_MS} ms of SIGTERM");
        Ok(())
    }

    pub(super) fn run_rolling_restart(&mut self) -> Result<()> {
        for node in self.choose_members(self.members.len()) {
            self.machine_mut(node).send_sigterm();
            self.wait_until_stopped(node)?;
            self.start_node(node)?;
            let delay_ms = self.rng.random_range(100..1000);
            self.hold_fault(delay_ms)?;
        }
        Ok(())
    }
}
