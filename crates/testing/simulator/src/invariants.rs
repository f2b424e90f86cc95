//! Checks the invariants that clients can't observe.
//!
//! The invariants of a node's stored state require a full scan, so they are sampled. The Raft
//! monitor checks Raft's invariants at every event.

use std::ops::Range;

use crate::machine::Machine;
use crate::world::World;

const SAMPLE_INTERVAL_MS: u64 = 500;

impl World {
    /// Checks the next node in round-robin order, if a sample is due in the interval `step_ms`.
    pub fn sample_invariants(&self, step_ms: Range<u64>) {
        let sample_index = step_ms.end / SAMPLE_INTERVAL_MS;
        if sample_index > step_ms.start / SAMPLE_INTERVAL_MS {
            let node = self.members[sample_index as usize % self.members.len()];
            self.machines[&node].cluster().iter().for_each(|it| it.assert_invariants());
        }
    }

    pub fn assert_invariants(&self) {
        self.machines.values().filter_map(Machine::cluster).for_each(|it| it.assert_invariants());
    }
}
