//! Timestamps that are unaffected by wall-clock jumps.

use braid_protocol::LeaderContext;
use serde::{Deserialize, Serialize};

/// Logic uses `elapsed_ms`. `unix_ms` is stored for display, so that its value is stable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Timestamp {
    pub elapsed_ms: i64,
    pub unix_ms: i64,
}

impl Timestamp {
    pub fn from_leader_context(leader_context: LeaderContext) -> Self {
        Self {
            elapsed_ms: leader_context.elapsed_ms.cast_signed(),
            unix_ms: leader_context.wall_ms.cast_signed(),
        }
    }

    pub fn saturating_add_ms(self, ms: i64) -> Self {
        Self {
            elapsed_ms: self.elapsed_ms.saturating_add(ms),
            unix_ms: self.unix_ms.saturating_add(ms),
        }
    }

    /// Converts `unix_ms` to a timestamp, using the clock offset in `now`.
    pub fn from_unix_ms(unix_ms: i64, now: LeaderContext) -> Self {
        let now = Self::from_leader_context(now);
        Self { unix_ms, ..now.saturating_add_ms(unix_ms.saturating_sub(now.unix_ms)) }
    }

    /// Returns the time elapsed since `self`, which is negative for a future timestamp.
    pub fn age_ms(self, now: LeaderContext) -> i64 {
        Self::from_leader_context(now).elapsed_ms.saturating_sub(self.elapsed_ms)
    }

    pub fn idle_ms(self, now: LeaderContext) -> u64 {
        self.age_ms(now).max(0).cast_unsigned()
    }
}
