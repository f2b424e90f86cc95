//! Restores a node's data directory from an older copy.
//!
//! Every peer observes the node's newer state first, because only a peer can detect a rollback.

use anyhow::{Result, ensure};
use braid_protocol::NodeId;
use braid_storage::sim::SimDisk;
use rand::RngExt;

use crate::coverage::Event;
use crate::world::World;

impl World {
    /// Restores a backup taken after a clean stop, or a file system snapshot of the running node.
    pub(super) fn roll_back_node(&mut self) -> Result<()> {
        let node = self.choose_data_loss_target()?;
        let backup = match self.rng.random() {
            true => self.back_up_stopped_node(node)?,
            false => self.machines[&node].disk.copy_files(self.rng.random()),
        };
        if self.rng.random_bool(0.2) {
            self.drain_node_and_cancel()?;
        }
        self.hold_fault_up_to(5000)?;
        self.wait_until_recovered()?;
        self.run_for(1000)?;
        self.restore_backup(node, backup);
        self.start_with_random_crash(node)?;
        self.hold_fault(1500)?;
        self.wait_until_rollback_detected(node)
    }

    pub(super) fn back_up_stopped_node(&mut self, node: NodeId) -> Result<SimDisk> {
        self.machine_mut(node).send_sigterm();
        self.wait_until_stopped(node)?;
        self.log_message(&format!("copying the data directory of node {node}"));
        let backup = self.machines[&node].disk.copy_files(self.rng.random());
        self.start_node(node).map(|()| backup)
    }

    /// Leaves `node` powered off.
    pub(super) fn restore_backup(&mut self, node: NodeId, backup: SimDisk) {
        self.cut_power(node);
        self.log_message(&format!("restoring the old data directory of node {node}"));
        let machine = self.machine_mut(node);
        machine.disk = backup;
        machine.restored_disk_id = machine.read_disk_id();
        machine.may_lose_data = true;
    }

    pub(super) fn wait_until_rollback_detected(&mut self, node: NodeId) -> Result<()> {
        self.retry_until_ok(100, |world| {
            ensure!(
                !world.machine_mut(node).is_rolled_back(),
                "node {node} kept its rolled-back data"
            );
            Ok(())
        })?;
        self.state.lock().count_event(Event::RollbackDetected);
        Ok(())
    }
}
