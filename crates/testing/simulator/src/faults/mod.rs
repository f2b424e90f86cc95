//! Injects and reverts faults, one at a time or nested.
//!
//! A call may fail only during an allowed outage. A short fault allows none: it may only add
//! latency.

mod churn;
mod disks;
mod identity;
mod latency;
mod links;
mod membership;
mod power;
mod races;
mod rollback;
mod transactions;

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use braid_protocol::NodeId;
use rand::RngExt;
use rand::seq::{IndexedRandom, SliceRandom};

use self::membership::REPLICA_COUNT;
use crate::coverage::{CoverageKey, Fault};
use crate::crash_points::CrashTarget;
use crate::world::World;

/// This outage, a restart and an election together fit in the request timeout of 4 s.
const MAX_SHORT_OUTAGE_MS: u64 = 2500;

/// Faults that damage no data and have no preconditions, so they can overlap any other fault.
const NESTABLE_FAULTS: [Fault; 13] = [
    Fault::Kill,
    Fault::PowerCutOne,
    Fault::PowerCutMajority,
    Fault::PowerCutAll,
    Fault::Pause,
    Fault::Isolate,
    Fault::OneWay,
    Fault::Bridge,
    Fault::ResetConnections,
    Fault::ClockForward,
    Fault::ClockBack,
    Fault::SlowDisk,
    Fault::HangDisk,
];

impl World {
    pub fn inject_fault(&mut self, fault: Fault) -> Result<()> {
        let is_growth_fault = matches!(fault, Fault::Join | Fault::CrashInReplay);
        if self.is_single_node() && !fault.supports_single_node() && !is_growth_fault {
            self.grow_cluster(REPLICA_COUNT)?;
            self.recover_and_check_invariants()?;
        }
        self.log_message(&format!("fault: {}", fault.name()));
        self.state.lock().coverage.add_count(fault, 1);
        match fault {
            Fault::Kill => self.kill_random_node(),
            Fault::PowerCutOne => self.cut_power_of_random_nodes(1),
            Fault::PowerCutMajority => self.cut_power_of_random_nodes(self.members.len() / 2 + 1),
            Fault::PowerCutAll => self.cut_power_of_random_nodes(self.members.len()),
            Fault::Pause => self.pause_random_node(),
            Fault::Isolate => self.isolate_node(),
            Fault::OneWay => self.inject_one_way_partition(),
            Fault::Bridge => self.inject_bridge_partition(),
            Fault::Delay => self.delay_packets(),
            Fault::ResetConnections => self.reset_connections(),
            Fault::LoseReplies => self.drop_replies(),
            Fault::ClockForward => self.inject_clock_jump(1),
            Fault::ClockBack => self.inject_clock_jump(-1),
            Fault::FlipBits => self.flip_bits(),
            Fault::TruncateLog => self.truncate_log(),
            Fault::WipeDisk => self.wipe_disk(),
            Fault::FullDisk => self.fill_disks(),
            Fault::FailSync => self.fail_sync(),
            Fault::RollingRestart => self.run_rolling_restart(),
            Fault::Churn => self.inject_churn(),
            Fault::SlowDisk => self.inject_disk_latency(),
            Fault::HangDisk => self.hang_disk(),
            Fault::RollBack => self.roll_back_node(),
            Fault::Join => self.join_node(),
            Fault::Drain => self.drain_node_and_cancel(),
            Fault::Remove => self.remove_node(),
            Fault::RouterDies => self.kill_router_between_steps(),
            Fault::SlowOrder => self.race_fence_with_order_record(),
            Fault::SlowFetch => self.race_trim_with_fetch(),
            Fault::SlowReply => self.expire_session_in_doubt(),
            Fault::DeposeLeader => self.depose_leader(),
            Fault::CrashInRepair => self.crash_in_joint_membership(),
            Fault::CrashInSnapshot => self.crash_in_snapshot(),
            Fault::CompactInRepair => self.compact_during_snapshot(),
            Fault::RouterDiesInTransaction => self.kill_at_every_step(CrashTarget::Router),
            Fault::LeaderDiesInTransaction => self.kill_at_every_step(CrashTarget::Leader),
            Fault::DeadLetterMoverDies => self.kill_at_every_step(CrashTarget::Mover),
            Fault::StrandRouter => self.partition_lock_holder(),
            Fault::CrashInReplay => self.crash_leader_during_replay(),
            Fault::StaleVoter => self.restart_stale_voter(),
            Fault::RollBackVoter => self.roll_back_voter(),
        }
    }

    /// Runs for `duration_ms`. If `has_overlapping_faults` is set, may inject a nested fault.
    pub fn hold_fault(&mut self, duration_ms: u64) -> Result<()> {
        let end_ms = self.now_ms + duration_ms;
        if self.has_overlapping_faults && self.rng.random_bool(0.6) {
            let delay_ms = self.rng.random_range(0..=duration_ms);
            self.run_for(delay_ms)?;
            self.state.lock().allow_outage(None);
            let candidates = NESTABLE_FAULTS
                .iter()
                .filter(|it| it.supports_single_node() || !self.is_single_node());
            let candidates: Vec<_> = candidates.collect();
            let fault = **candidates
                .choose(&mut self.rng)
                .expect("some nestable fault supports a single node");
            self.has_overlapping_faults = false;
            self.inject_fault(fault)?;
            self.has_overlapping_faults = true;
        }
        self.run_for(end_ms.saturating_sub(self.now_ms))
    }

    fn hold_fault_up_to(&mut self, max_ms: u64) -> Result<()> {
        let duration_ms = self.rng.random_range(0..max_ms);
        self.hold_fault(duration_ms)
    }

    /// Holds a fault for a random duration, which sometimes exceeds the request timeout. The
    /// clients of `affected_nodes` may then fail, or all clients if it is `None`.
    fn run_outage(&mut self, affected_nodes: Option<&[NodeId]>) -> Result<()> {
        if self.rng.random_bool(0.85) {
            let duration_ms = self.rng.random_range(20..MAX_SHORT_OUTAGE_MS);
            return self.hold_fault(duration_ms);
        }
        // Disk damage can stop its node at any time, which would make two nodes unavailable.
        match affected_nodes.filter(|_| self.damaged_node.is_none() && !self.is_single_node()) {
            Some(nodes) => {
                nodes.iter().for_each(|&node| self.state.lock().allow_outage(Some(node)))
            }
            None => self.state.lock().allow_outage(None),
        }
        let duration_ms = self.rng.random_range(9000..13_000);
        self.hold_fault(duration_ms)
    }

    fn is_single_node(&self) -> bool {
        self.members.len() == 1
    }

    /// Chooses `node_count` storage nodes at random.
    fn choose_members(&mut self, node_count: usize) -> Vec<NodeId> {
        let mut nodes = self.members.clone();
        nodes.shuffle(&mut self.rng);
        nodes.truncate(node_count);
        nodes
    }

    fn choose_member(&mut self) -> NodeId {
        self.choose_members(1)[0]
    }

    fn add_clock_skew(&mut self, node: NodeId, offset_ms: i64) {
        self.machine_mut(node).clock.skew_ms.fetch_add(offset_ms, Relaxed);
    }

    fn inject_clock_jump(&mut self, sign: i64) -> Result<()> {
        let jump_ms = [400, 3000, 60_000, 3_600_000][self.rng.random_range(0..4)];
        let node_count = if self.rng.random_bool(0.7) { 1 } else { self.members.len() };
        let (nodes, offset_ms) = (self.choose_members(node_count), sign * jump_ms);
        self.log_message(&format!("moving the clocks of {nodes:?} by {offset_ms} ms"));
        if node_count > 1 && jump_ms >= 60_000 {
            // A new leader may interpret the jump as elapsed time, and expire sessions.
            self.state.lock().allow_outage(None);
        }
        nodes.iter().for_each(|&node| self.add_clock_skew(node, offset_ms));
        let duration_ms = self.rng.random_range(200..3000);
        self.hold_fault(duration_ms)?;
        nodes.iter().for_each(|&node| self.add_clock_skew(node, -offset_ms));
        Ok(())
    }
}
