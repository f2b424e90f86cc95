//! Detects that a home shard lags behind this router's writes, which lowers the minimum size of a
//! batch that is distributed to other partitions.
//!
//! A fixed size threshold is not enough. A slow link splits a heavy load into small batches, and if
//! those all stay in the home shard, the other nodes' links are idle.

use std::time::Duration;

use braid_cluster::Topology;
use parking_lot::Mutex;
use tokio::time::Instant;

/// Below this batch size, a second commit costs more than distributing the batch saves. It is also
/// the number of overdue bytes at which a home shard counts as congested.
const MIN_DISTRIBUTED_BYTES: usize = 16 << 10;
/// The threshold under congestion. Below it, the second commit's overhead exceeds the batch size.
const MIN_DISTRIBUTED_BYTES_CONGESTED: usize = 1 << 10;
/// Hysteresis: distributing batches clears the congestion, and must continue after it clears.
const CONGESTION_TTL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Congestion(Mutex<CongestionState>);

#[derive(Default)]
struct CongestionState {
    overdue_bytes: usize,
    congested_until: Option<Instant>,
}

impl Congestion {
    /// Counts `bytes` as overdue until `append_batch` completes.
    pub async fn track_overdue_batch(&self, bytes: usize, append_batch: impl Future) {
        self.update_overdue_bytes(|overdue_bytes| overdue_bytes + bytes);
        append_batch.await;
        self.update_overdue_bytes(|overdue_bytes| overdue_bytes - bytes);
    }

    fn update_overdue_bytes(&self, update: impl FnOnce(usize) -> usize) {
        let mut state = self.0.lock();
        state.overdue_bytes = update(state.overdue_bytes);
        if state.overdue_bytes >= MIN_DISTRIBUTED_BYTES {
            state.congested_until = Some(Instant::now() + CONGESTION_TTL);
        }
    }

    /// The minimum size of a batch that leaves the home shard, for a stream with default settings.
    pub fn min_distributed_bytes(&self, topology: &Topology) -> usize {
        let is_congested =
            self.0.lock().congested_until.is_some_and(|until| Instant::now() < until);
        match is_congested {
            true => MIN_DISTRIBUTED_BYTES_CONGESTED,
            // Every node stores the batch wherever it goes, so a second commit relieves nothing.
            false if topology.is_fully_replicated() => usize::MAX,
            false => MIN_DISTRIBUTED_BYTES,
        }
    }
}
