//! Joins, drains and removes nodes. Each fault leaves at least three active members.

use anyhow::{Context, Result, ensure};
use braid_cluster::{CatalogChange, CatalogChangeError, ClusterStatus, NodeState, Shards};
use braid_protocol::NodeId;
use rand::RngExt;

use crate::coverage::Event;
use crate::world::{WAIT_TIMEOUT_MS, World};

pub(super) const REPLICA_COUNT: usize = 3;
/// Each member adds clients and a shard, which increases the CPU time of a run.
const MAX_MEMBER_COUNT: usize = 5;

impl World {
    /// Joins nodes, with overlapping rebalances, until the cluster has `member_count` members.
    pub(super) fn grow_cluster(&mut self, member_count: usize) -> Result<()> {
        if self.is_single_node() {
            self.state.lock().count_event(Event::GrewFromOneNode);
        }
        while self.members.len() < member_count {
            let node = self.add_member();
            self.start_with_random_crash(node)?;
            self.hold_fault_up_to(1000)?;
        }
        Ok(())
    }

    pub(super) fn join_node(&mut self) -> Result<()> {
        if self.members.len() >= MAX_MEMBER_COUNT {
            self.remove_node()?;
        }
        self.grow_cluster(REPLICA_COUNT.max(self.members.len() + 1))?;
        self.hold_fault_up_to(4000)
    }

    /// Cancels the drain either midway or after the node has lost all of its replicas.
    pub(super) fn drain_node_and_cancel(&mut self) -> Result<()> {
        let node = self.choose_data_loss_target()?;
        self.change_catalog(CatalogChange::Drain(node))?;
        self.hold_fault_up_to(3000)?;
        if self.rng.random() {
            self.wait_until_drained(node)?;
        }
        self.change_catalog(CatalogChange::CancelDecommission(node))?;
        self.hold_fault_up_to(3000)
    }

    /// Removes a running or a powered-off node, and sometimes tries to cancel the removal.
    pub(super) fn remove_node(&mut self) -> Result<()> {
        let node = self.choose_data_loss_target()?;
        if self.members.len() == REPLICA_COUNT && self.rng.random() {
            self.grow_cluster(REPLICA_COUNT + 1)?;
        }
        if self.rng.random() {
            self.cut_power(node);
        }
        self.begin_removal(node)?;
        self.hold_fault_up_to(3000)?;
        if self.rng.random_bool(0.25) && self.cancel_removal(node)? {
            return self.start_node(node);
        }
        self.finish_removal(node)?;
        self.grow_cluster(REPLICA_COUNT)
    }

    pub(super) fn begin_removal(&mut self, node: NodeId) -> Result<()> {
        self.machine_mut(node).is_being_removed = true;
        self.change_catalog(CatalogChange::Remove(node))
    }

    /// Returns false if the removal had already finished.
    fn cancel_removal(&mut self, node: NodeId) -> Result<bool> {
        let is_cancelled = self.retry_until_ok(200, |world| {
            match world.submit_catalog_change(CatalogChange::CancelDecommission(node))? {
                Err(CatalogChangeError::Rejected(_)) => Ok(false),
                result => Ok(result.map(|()| true)?),
            }
        })?;
        self.machine_mut(node).is_being_removed = !is_cancelled;
        Ok(is_cancelled)
    }

    /// Waits until the catalog no longer lists `node`, which must then stop if it runs or restarts.
    pub(super) fn finish_removal(&mut self, node: NodeId) -> Result<()> {
        self.wait_for_state(node, None)?;
        self.start_node(node)?;
        self.run_until(WAIT_TIMEOUT_MS, |world| world.machines[&node].was_rejected_as_removed)?;
        ensure!(self.machine_mut(node).was_rejected_as_removed, "removed node {node} did not stop");
        self.delete_member(node);
        self.state.lock().count_event(Event::NodeRemoved);
        Ok(())
    }

    pub(super) fn wait_until_drained(&mut self, node: NodeId) -> Result<()> {
        self.wait_for_state(node, Some(NodeState::Drained))?;
        self.state.lock().count_event(Event::NodeDrained);
        Ok(())
    }

    /// Waits until `node` has the `expected` state. `None` means that it is not a member.
    fn wait_for_state(&mut self, node: NodeId, expected: Option<NodeState>) -> Result<()> {
        self.retry_until_ok(100, |world| {
            let ClusterStatus { nodes, rebalancing, .. } = world.fetch_status()?;
            let state = nodes.iter().find(|it| it.id == node).map(|it| it.state);
            ensure!(
                state == expected,
                "node {node} has state {state:?}, expected {expected:?}; {rebalancing:?}"
            );
            Ok(())
        })
    }

    fn fetch_status(&mut self) -> Result<ClusterStatus> {
        let contact = self.choose_contact().context("no member is running")?;
        self.run_on_node(contact, |cluster| async move { cluster.get_status().await })
    }

    /// Retries until the catalog accepts `change`. It is rejected only while some node is down.
    pub(super) fn change_catalog(&mut self, change: CatalogChange) -> Result<()> {
        self.retry_until_ok(200, |world| Ok(world.submit_catalog_change(change.clone())??))
            .with_context(|| format!("the catalog did not accept {change:?}"))
    }

    fn submit_catalog_change(
        &mut self,
        change: CatalogChange,
    ) -> Result<Result<(), CatalogChangeError>> {
        let contact = self.choose_contact().context("no member is running")?;
        self.log_message(&format!("submitting {change:?} through node {contact}"));
        self.run_on_node(contact, |cluster| async move { cluster.change_catalog(change).await })
    }
}
