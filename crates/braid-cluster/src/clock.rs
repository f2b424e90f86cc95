//! A node's time sources: tickers, clock skew detection, and a leader's elapsed time.

use std::sync::Arc;
use std::time::Duration;

use braid_protocol::LeaderContext;
use tokio::time::{Instant, Interval, MissedTickBehavior};

/// Two wall clocks agree if they differ by at most this.
pub(crate) const MAX_CLOCK_SKEW_MS: u64 = 1500;

#[derive(Clone)]
pub(crate) struct Clock {
    wall_clock: Arc<dyn WallClock>,
    started_at: Instant,
}

/// A simultaneous reading of the wall clock and the monotonic clock.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ClockReading {
    pub wall_ms: u64,
    monotonic_ms: u64,
}

impl Clock {
    pub fn new(wall_clock: Arc<dyn WallClock>) -> Self {
        Self { wall_clock, started_at: Instant::now() }
    }

    pub fn now(&self) -> ClockReading {
        ClockReading {
            wall_ms: self.wall_clock.unix_ms(),
            monotonic_ms: self.started_at.elapsed().as_millis() as u64,
        }
    }

    /// Timeouts are counted in ticks and missed ticks are skipped, so a pause of this process never
    /// counts towards a peer's timeout. All tickers share one phase, which coalesces wake-ups.
    pub fn create_ticker(&self, period: Duration) -> Interval {
        let mut ticker = tokio::time::interval_at(self.started_at, period);
        ticker.set_missed_tick_behavior(MissedTickBehavior::Skip);
        ticker
    }
}

impl ClockReading {
    /// Returns the offset of a wall clock that reads `wall_ms` from this node's monotonic clock.
    /// The offset is constant until that wall clock jumps.
    pub fn compute_offset_ms(self, wall_ms: u64) -> i64 {
        wall_ms.wrapping_sub(self.monotonic_ms) as i64
    }
}

/// Returns the distance from `local_offset` to a majority of members that agree with each other,
/// but only if no majority agrees with `local_offset`.
pub(crate) fn find_excess_skew_ms(
    local_offset: i64,
    peer_offsets: impl Iterator<Item = i64> + Clone,
    member_count: usize,
) -> Option<u64> {
    let offsets = peer_offsets.chain([local_offset]);
    let has_majority = |offset: i64| {
        offsets.clone().filter(|other| other.abs_diff(offset) <= MAX_CLOCK_SKEW_MS).count()
            > member_count / 2
    };
    if has_majority(local_offset) {
        return None;
    }
    offsets
        .clone()
        .filter(|&offset| has_majority(offset))
        .map(|offset| offset.abs_diff(local_offset))
        .max()
}

/// A shard's elapsed time during one leader term. Wall clock jumps do not affect it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TermClock {
    elapsed_ms: u64,
    start_monotonic_ms: u64,
}

impl TermClock {
    /// Uses wall time for the gap since `last_context`, which another node may have created.
    pub fn from_last_context(last_context: LeaderContext, now: ClockReading) -> Self {
        let elapsed_ms = last_context
            .elapsed_ms
            .saturating_add(now.wall_ms.saturating_sub(last_context.wall_ms));
        Self { elapsed_ms, start_monotonic_ms: now.monotonic_ms }
    }

    pub fn elapsed_ms(self, now: ClockReading) -> u64 {
        self.elapsed_ms.saturating_add(now.monotonic_ms.saturating_sub(self.start_monotonic_ms))
    }
}

pub trait WallClock: Send + Sync + 'static {
    fn unix_ms(&self) -> u64;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clock_is_distrusted_only_if_agreeing_majority_differs() {
        assert_eq!(find_excess_skew_ms(0, [900, 60_000].into_iter(), 3), None);
        assert_eq!(find_excess_skew_ms(60_000, [0, 900].into_iter(), 3), Some(60_000));
        assert_eq!(find_excess_skew_ms(60_000, [0, -60_000].into_iter(), 3), None);
        assert_eq!(find_excess_skew_ms(60_000, [0].into_iter(), 3), None);
    }

    #[test]
    fn elapsed_time_is_monotonic_and_ignores_wall_clock_jumps() {
        let last_context =
            LeaderContext { wall_ms: 1000, elapsed_ms: 5000, ..LeaderContext::default() };
        let clock = TermClock::from_last_context(
            last_context,
            ClockReading { wall_ms: 1300, monotonic_ms: 10 },
        );
        assert_eq!(clock.elapsed_ms(ClockReading { wall_ms: 900_000, monotonic_ms: 30 }), 5320);
        let earlier_reading = ClockReading { wall_ms: 400, monotonic_ms: 10 };
        assert_eq!(
            TermClock::from_last_context(last_context, earlier_reading).elapsed_ms(earlier_reading),
            5000
        );
    }
}
