//! Injects faults at each transaction step. The coverage counters show which steps were reached.

use std::time::Duration;

use anyhow::Result;
use braid_state_machine::LOCK_LEASE_TTL;
use rand::RngExt;
use rand::seq::SliceRandom;

use crate::coverage::Event;
use crate::crash_points::{CrashPoint, CrashTarget, CrashTiming, TransactionStage};
use crate::interceptor_state::{Breakpoint, BreakpointHit};
use crate::run_state::NOT_ENDED;
use crate::world::{WAIT_TIMEOUT_MS, World};

/// A queue workload call blocks for up to 200 ms. A longer call is waiting for a lock.
const MAX_NORMAL_CALL_MS: u64 = 400;

impl World {
    pub(super) fn kill_at_every_step(&mut self, target: CrashTarget) -> Result<()> {
        let mut crash_points = CrashPoint::list_for_target(target);
        crash_points.shuffle(&mut self.rng);
        for crash_point in crash_points {
            self.with_breakpoint(Breakpoint::CrashPoint(crash_point), |world, hit| {
                world.crash_target(crash_point, hit)
            })?;
        }
        Ok(())
    }

    /// Partitions a router that holds locks in one home shard from the leader of the next, for
    /// longer than any client timeout. Routers that can reach both shards must acquire the keys.
    pub(super) fn partition_lock_holder(&mut self) -> Result<()> {
        let crash_point = CrashPoint {
            target: CrashTarget::Router,
            timing: CrashTiming::Before,
            stage: TransactionStage::Join,
        };
        self.with_breakpoint(
            Breakpoint::CrashPoint(crash_point),
            |world, BreakpointHit { node, shard, .. }| {
                let Some(leader) = world.find_leader(shard).filter(|&it| it != node) else {
                    return Ok(());
                };
                world.state.lock().count_event(Event::RouterStrandedWithLocks);
                world.state.lock().interceptor.faults = Default::default();
                // Disk damage can stop its node at any time, and then a shard has no majority.
                for affected_node in
                    [node, leader].map(|it| world.damaged_node.is_none().then_some(it))
                {
                    world.state.lock().allow_outage(affected_node);
                }
                world.with_blocked_links([(node, leader), (leader, node)].into(), |world| {
                    world.run_for(12_000)
                })
            },
        )
    }

    fn crash_target(
        &mut self,
        crash_point: CrashPoint,
        BreakpointHit { node, shard, .. }: BreakpointHit,
    ) -> Result<()> {
        let target_node = if crash_point.target == CrashTarget::Leader {
            self.find_leader(shard)
        } else {
            Some(node)
        };
        let Some(target_node) = target_node else { return Ok(()) };
        self.cut_power(target_node);
        if crash_point.stage.get_trigger_delay().is_some() {
            // Calls have already waited for the locks of the delayed transaction.
            self.state.lock().transaction_outage_end = Duration::from_millis(self.now_ms);
        }
        self.state.lock().coverage.add_count(crash_point, 1);
        // A surviving router resumes immediately, and sends the step to the crashed leader.
        self.state.lock().interceptor.faults = Default::default();
        // Wait for the lease to expire, so that no call waits for two crashed routers' locks.
        let unlock_delay_ms =
            if target_node == node { LOCK_LEASE_TTL.as_millis() as u64 + 500 } else { 0 };
        let downtime_ms = self.rng.random_range(20..3000);
        self.hold_fault(downtime_ms)?;
        self.start_node(target_node)?;
        self.run_for(unlock_delay_ms.saturating_sub(downtime_ms))?;
        // The router on a crashed leader's node may also have held locks.
        self.run_until(WAIT_TIMEOUT_MS, |world| !world.has_waiting_queue_call()).map(drop)
    }

    fn has_waiting_queue_call(&self) -> bool {
        let sent_before = Duration::from_millis(self.now_ms.saturating_sub(MAX_NORMAL_CALL_MS));
        let state = self.state.lock();
        state
            .queue_calls
            .iter()
            .any(|call| call.completed_at == NOT_ENDED && call.sent_at < sent_before)
    }
}
