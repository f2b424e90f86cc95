//! Injects many short faults under peak load, each before the cluster recovers from the last.

use std::time::Duration;

use anyhow::Result;
use rand::RngExt;

use crate::world::World;

impl World {
    pub(super) fn inject_churn(&mut self) -> Result<()> {
        self.state.lock().allow_outage(None);
        self.state.lock().is_peak_load = true;
        for _ in 0..16 {
            self.run_churn_step()?;
            let delay_ms = self.rng.random_range(0..400);
            self.run_for(delay_ms)?;
        }
        self.state.lock().is_peak_load = false;
        self.network.lock().faults.blocked_links.clear();
        for node in self.members.clone() {
            self.set_paused(node, false);
            self.set_disk_latency(node, Duration::ZERO);
            self.wait_until_stopped(node)?;
            self.start_node(node)?;
        }
        Ok(())
    }

    /// Clears the faults of one random node, then injects a fault on it or on another node.
    fn run_churn_step(&mut self) -> Result<()> {
        let (healed_node, node) = (self.choose_member(), self.choose_member());
        self.network
            .lock()
            .faults
            .blocked_links
            .retain(|&(from, to)| from != healed_node && to != healed_node);
        self.set_paused(healed_node, false);
        self.set_disk_latency(healed_node, Duration::ZERO);
        self.start_node(healed_node)?;
        match self.rng.random_range(0..10) {
            0 => self.cut_power(node),
            1 => self.kill_node(node),
            2 => self.set_paused(node, true),
            3 => self.machine_mut(node).send_sigterm(),
            4 | 5 => {
                let mut links = self.list_node_links(node);
                links.retain(|_| self.rng.random_bool(0.7));
                self.block_links(&links);
            }
            6 => self.reset_node_connections(node),
            7 => self.set_disk_latency(node, Duration::MAX),
            _ => {}
        }
        Ok(())
    }
}
