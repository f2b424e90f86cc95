//! Tracks the maximum value observed up to each time in a history.

use std::time::Duration;

/// A running maximum over time.
pub(crate) struct RunningMax<T>(Vec<(Duration, T)>);

impl<T: Copy + Default + Ord> RunningMax<T> {
    pub fn new(mut points: Vec<(Duration, T)>) -> Self {
        points.sort_unstable();
        points.dedup_by(|next, previous| next.1 <= previous.1);
        Self(points)
    }

    /// Excludes `time` itself: on a coarse or virtual clock, equal timestamps imply no order.
    pub fn get_max_before(&self, time: Duration) -> T {
        self.get_prefix_max(self.0.partition_point(|point| point.0 < time))
    }

    pub fn get_max_at(&self, time: Duration) -> T {
        self.get_prefix_max(self.0.partition_point(|point| point.0 <= time))
    }

    pub fn get_final_max(&self) -> T {
        self.get_prefix_max(self.0.len())
    }

    fn get_prefix_max(&self, point_count: usize) -> T {
        self.0[..point_count].last().map(|point| point.1).unwrap_or_default()
    }
}
