//! Forces races that random faults rarely reach. The coverage counters show whether each occurred.

use anyhow::Result;
use braid_protocol::{NodeId, ShardId};
use rand::RngExt;

use crate::coverage::Event;
use crate::interceptor_state::{Breakpoint, BreakpointHit};
use crate::streams::{EVENTS, JOBS};
use crate::world::{GRACE_EXPIRY_DELAY_MS, World};

const CHECKPOINT_WAIT_MS: u64 = 4000;
const SESSION_EXPIRY_DELAY_MS: u64 = 11 * 60_000;

impl World {
    /// Sets `breakpoint`. If it is hit, blocks that router's requests to the shard during `action`.
    pub(super) fn with_breakpoint(
        &mut self,
        breakpoint: Breakpoint,
        action: impl FnOnce(&mut Self, BreakpointHit) -> Result<()>,
    ) -> Result<()> {
        self.wait_until_recovered()?;
        self.state.lock().interceptor.faults.breakpoint = Some(breakpoint);
        // Dead-letter transactions occur several seconds apart.
        let timeout_ms =
            if matches!(breakpoint, Breakpoint::CrashPoint(_)) { 15_000 } else { 5000 };
        self.run_until(timeout_ms, |world| world.state.lock().interceptor.faults.hit.is_some())?;
        let hit = self.state.lock().interceptor.faults.hit;
        if let Some(hit @ BreakpointHit { node, shard, .. }) = hit {
            self.log_message(&format!("blocking the requests of node {node} to shard {shard}"));
            action(self, hit)?;
        }
        self.state.lock().interceptor.faults = Default::default();
        Ok(())
    }

    /// Advances the time of `shard` by `offset_ms`. All clocks jump while its leader is paused, so
    /// the next leader can't distinguish the jump from elapsed time.
    fn advance_shard_time(&mut self, shard: ShardId, offset_ms: u64) -> Result<()> {
        let Some(leader) = self.find_leader(shard) else { return Ok(()) };
        self.log_message(&format!("advancing every clock by {offset_ms} ms"));
        self.set_paused(leader, true);
        self.list_nodes().into_iter().for_each(|node| self.add_clock_skew(node, offset_ms as i64));
        self.run_for(1200)?;
        self.set_paused(leader, false);
        Ok(())
    }

    pub(super) fn get_home_shard(&self, stream_index: usize) -> Result<ShardId> {
        Ok(self.get_topology()?.home_shard(self.workload.streams[stream_index].key()))
    }

    pub(super) fn kill_router_between_steps(&mut self) -> Result<()> {
        self.with_breakpoint(Breakpoint::OrderRecord, |world, BreakpointHit { node, .. }| {
            world.cut_power(node);
            world.state.lock().count_event(Event::RouterDiedBetweenSteps);
            world.hold_fault(500)?;
            world.start_node(node)
        })
    }

    /// Delays an order record past its fence. After a clock jump the client may still be waiting,
    /// so its router must rewrite the batch. Otherwise the record arrives after the call timed out.
    pub(super) fn race_fence_with_order_record(&mut self) -> Result<()> {
        self.with_breakpoint(
            Breakpoint::OrderRecord,
            |world, BreakpointHit { node, partition, .. }| match partition {
                Some(partition) if world.rng.random_bool(0.85) => {
                    world.advance_shard_time(partition, GRACE_EXPIRY_DELAY_MS)?;
                    world.run_for(1500)?;
                    if world.rng.random() {
                        return Ok(());
                    }
                    // This delays the order record past the request timeout.
                    world.state.lock().allow_outage(Some(node));
                    world.run_for(2500)
                }
                _ => {
                    world.state.lock().allow_outage(Some(node));
                    world.hold_fault(GRACE_EXPIRY_DELAY_MS)
                }
            },
        )
    }

    pub(super) fn race_trim_with_fetch(&mut self) -> Result<()> {
        self.wait_until_recovered()?;
        self.state.lock().interceptor.faults.is_blocking_fetches = true;
        // With the clock jump, the waits total less than the request timeout, so the fetch is live.
        self.run_for(1400)?;
        if self.rng.random() {
            // The delivered entries will be freed, so the delivery must report an unknown outcome.
            self.state.lock().allow_outage(None);
            self.advance_shard_time(self.get_home_shard(JOBS)?, GRACE_EXPIRY_DELAY_MS)?;
            self.run_for(1300)?;
        }
        self.state.lock().interceptor.faults.is_blocking_fetches = false;
        Ok(())
    }

    pub(super) fn expire_session_in_doubt(&mut self) -> Result<()> {
        self.with_breakpoint(Breakpoint::Reply, |world, BreakpointHit { shard, .. }| {
            world.state.lock().allow_outage(None);
            world.advance_shard_time(shard, SESSION_EXPIRY_DELAY_MS)?;
            world.run_for(1000)
        })
    }

    /// Pauses a home shard's leader during an election, then resumes it while it is still isolated.
    pub(super) fn depose_leader(&mut self) -> Result<()> {
        self.wait_until_recovered()?;
        let Some(leader) = self.find_leader(self.get_home_shard(EVENTS)?) else { return Ok(()) };
        self.with_blocked_links(self.list_node_links(leader), |world| {
            world.set_paused(leader, true);
            world.run_for(2000)?;
            world.set_paused(leader, false);
            world.run_for(1000)
        })
    }

    pub(super) fn crash_in_joint_membership(&mut self) -> Result<()> {
        let node = self.choose_and_mark_damaged_node()?;
        self.replace_disk(node)?;
        self.run_until(10_000, |world| world.state.lock().joint_membership.is_some())?;
        let Some((leader, _)) = self.state.lock().joint_membership.clone() else { return Ok(()) };
        self.state.lock().allow_outage(None);
        self.cut_power(leader);
        self.hold_fault(1000)?;
        self.start_node(leader)
    }

    /// Wipes a node's disk or makes the node lag, then waits until it is offered a snapshot.
    fn trigger_snapshot(&mut self) -> Result<NodeId> {
        // A log is purged only up to a checkpoint.
        self.run_for(CHECKPOINT_WAIT_MS.saturating_sub(self.now_ms))?;
        let node = if self.rng.random() {
            let node = self.choose_and_mark_damaged_node()?;
            self.replace_disk(node).map(|()| node)?
        } else {
            let node = self.choose_member();
            self.cut_power(node);
            self.run_for(CHECKPOINT_WAIT_MS)?;
            self.start_node(node).map(|()| node)?
        };
        self.state.lock().allow_outage(None);
        let offer_count = self.state.lock().snapshot_offer_count;
        self.run_until(3000, |world| world.state.lock().snapshot_offer_count > offer_count)?;
        Ok(node)
    }

    pub(super) fn crash_in_snapshot(&mut self) -> Result<()> {
        let node = self.trigger_snapshot()?;
        self.interrupt_write(node)?;
        self.cut_power(node);
        self.hold_fault(300)?;
        self.start_with_random_crash(node)
    }

    /// Slows a snapshot transfer while low disk space makes its sender compact aggressively.
    pub(super) fn compact_during_snapshot(&mut self) -> Result<()> {
        let node = self.trigger_snapshot()?;
        self.network.lock().faults.max_delays_ms.insert(node, 300);
        let senders: Vec<_> = self.members.iter().copied().filter(|&it| it != node).collect();
        self.with_full_disks(&senders, false, 4000)?;
        self.network.lock().faults.max_delays_ms.clear();
        Ok(())
    }
}
