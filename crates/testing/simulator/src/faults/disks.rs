//! Injects disk faults. Only one node at a time loses data, the most that three replicas tolerate.

use anyhow::{Result, ensure};
use braid_protocol::NodeId;
use braid_storage::Disk;
use braid_storage::sim::SimDisk;
use rand::RngExt;
use rand::seq::IndexedRandom;

use crate::world::{RESERVE_BYTES, World};

/// Lists each file that `is_selected` accepts, with its length up to the last non-zero byte.
fn list_written_files(
    disk: &SimDisk,
    is_selected: impl Fn(&str) -> bool,
) -> Result<Vec<(String, usize)>> {
    let mut files = Vec::new();
    for name in disk.list_files()?.into_iter().filter(|name| is_selected(name)) {
        let mut bytes = vec![0; disk.get_file_size(&name)? as usize];
        disk.open_file(&name)?.read(0, &mut bytes)?;
        files.extend(
            bytes.iter().rposition(|&byte| byte != 0).map(|last_offset| (name, last_offset + 1)),
        );
    }
    Ok(files)
}

impl World {
    /// Waits until all replicas are up to date, then chooses a node that can safely lose its data.
    pub(super) fn choose_data_loss_target(&mut self) -> Result<NodeId> {
        self.wait_until_recovered()?;
        Ok(self.damaged_node.unwrap_or(self.choose_member()))
    }

    /// Chooses a node that can safely lose its data, and marks it as damaged.
    pub(super) fn choose_and_mark_damaged_node(&mut self) -> Result<NodeId> {
        let node = self.choose_data_loss_target()?;
        self.damaged_node = Some(node);
        self.machine_mut(node).may_lose_data = true;
        Ok(node)
    }

    /// Waits until every replica is up to date and no disk has undetected damage.
    pub(super) fn replace_damaged_disk(&mut self) -> Result<()> {
        self.wait_until_recovered()?;
        let Some(node) = self.damaged_node else { return Ok(()) };
        self.replace_disk(node)?;
        self.wait_until_recovered()
    }

    pub(super) fn flip_bits(&mut self) -> Result<()> {
        let (node, is_powered_off) =
            (self.choose_and_mark_damaged_node()?, self.rng.random_bool(0.7));
        if is_powered_off {
            self.cut_power(node);
        }
        let disk = self.machine_mut(node).disk.clone();
        let files =
            list_written_files(&disk, |name| name != "spare" && !name.starts_with("damage"))?;
        for _ in 0..self.rng.random_range(1..6) {
            let Some((name, length)) = files.choose(&mut self.rng) else { break };
            let offset = self.rng.random_range(0..*length);
            self.log_message(&format!("flipping a bit of {name} at {offset} on node {node}"));
            disk.flip_bit(name, offset);
        }
        self.start_with_random_crash(node)?;
        self.hold_fault(1500)
    }

    /// Runs `damage_disk` on a node in the worst case: one peer lacks the newest entries, and the
    /// peer that has them is isolated. The damaged node must not vote for a leader that lacks
    /// those entries.
    fn damage_disk_in_worst_case(
        &mut self,
        damage_disk: fn(&mut Self, NodeId) -> Result<()>,
    ) -> Result<()> {
        let node = self.choose_and_mark_damaged_node()?;
        let peers: Vec<_> =
            self.choose_members(3).into_iter().filter(|&peer| peer != node).collect();
        let (lagging_peer, isolated_peer, start_ms) = (peers[0], peers[1], self.now_ms);
        self.with_blocked_links(self.list_node_links(lagging_peer), |world| world.run_for(900))?;
        self.with_blocked_links(self.list_node_links(isolated_peer), |world| {
            damage_disk(world, node)?;
            world.run_for(1500)
        })?;
        self.allow_loss_of_majority(start_ms);
        self.hold_fault(500)
    }

    pub(super) fn truncate_log(&mut self) -> Result<()> {
        self.damage_disk_in_worst_case(Self::truncate_node_log)
    }

    fn truncate_node_log(&mut self, node: NodeId) -> Result<()> {
        self.cut_power(node);
        let disk = self.machine_mut(node).disk.clone();
        let log_files = list_written_files(&disk, |name| name.ends_with(".log"))?;
        let log_file =
            if self.rng.random() { log_files.last() } else { log_files.choose(&mut self.rng) };
        if let Some((name, length)) = log_file {
            let new_length = self.rng.random_range(0..*length);
            self.log_message(&format!(
                "truncating {name} from {length} to {new_length} bytes on node {node}"
            ));
            let file = disk.open_file(name)?;
            file.resize(new_length as u64)?;
            file.sync()?;
        }
        self.start_node(node)
    }

    /// Restarts `node` with an empty disk.
    pub(super) fn replace_disk(&mut self, node: NodeId) -> Result<()> {
        self.cut_power(node);
        self.log_message(&format!("wiping the disk of node {node}"));
        self.machine_mut(node).disk = SimDisk::new(self.rng.random());
        self.damaged_node = None;
        let downtime_ms = self.rng.random_range(0..1000);
        self.run_for(downtime_ms)?;
        self.start_with_random_crash(node)
    }

    pub(super) fn wipe_disk(&mut self) -> Result<()> {
        self.damage_disk_in_worst_case(Self::replace_disk)
    }

    /// Simulates another process filling disks: usually into the reserve, sometimes completely.
    pub(super) fn fill_disks(&mut self) -> Result<()> {
        let node_count = self.rng.random_range(1..=self.members.len());
        let (nodes, is_reserve_exhausted) =
            (self.choose_members(node_count), self.rng.random_bool(0.2));
        let duration_ms =
            self.rng.random_range(1500..if is_reserve_exhausted { 4000 } else { 12_000 });
        self.with_full_disks(&nodes, is_reserve_exhausted, duration_ms)
    }

    pub(super) fn with_full_disks(
        &mut self,
        nodes: &[NodeId],
        is_reserve_exhausted: bool,
        duration_ms: u64,
    ) -> Result<()> {
        let free_bytes = if is_reserve_exhausted { 0 } else { RESERVE_BYTES / 2 };
        self.log_message(&format!("leaving {free_bytes} bytes free on {nodes:?}"));
        self.state.lock().has_full_disk = true;
        if is_reserve_exhausted {
            self.state.lock().allow_outage(None);
        }
        for &node in nodes {
            self.machine_mut(node).disk.set_available_bytes(Some(free_bytes));
            self.machine_mut(node).is_reserve_exhausted = is_reserve_exhausted;
        }
        self.hold_fault(duration_ms)?;
        self.log_message("freeing disk space");
        nodes.iter().for_each(|&node| self.machine_mut(node).disk.set_available_bytes(None));
        self.run_for(2000)?;
        nodes.iter().for_each(|&node| self.machine_mut(node).is_reserve_exhausted = false);
        self.state.lock().has_full_disk = false;
        Ok(())
    }

    pub(super) fn fail_sync(&mut self) -> Result<()> {
        self.wait_until_recovered()?;
        let node = self.choose_member();
        self.log_message(&format!("failing the next sync of node {node}"));
        self.machine_mut(node).may_stop = true;
        self.machine_mut(node).disk.fail_next_sync();
        let has_stopped =
            self.run_until(20_000, |world| world.machines[&node].process.is_none())?;
        ensure!(has_stopped, "node {node} kept running after a failed sync");
        self.hold_fault(1000)
    }
}
