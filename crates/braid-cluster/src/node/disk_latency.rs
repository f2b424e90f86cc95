//! Measures this node's disk sync latency, and decides whether the node is too slow to lead.
//!
//! A disk is slow only relative to its peers' disks. If all are equally slow, a leadership transfer
//! would not help, and would itself wait for several syncs.

use std::collections::VecDeque;
use std::sync::Arc;

use braid_storage::{Storage, SyncProgress};

use super::Node;
use crate::config::TICKS_PER_TIMEOUT;
use crate::transport::DiskLatency;

/// A sync that takes this many ticks is stalled. A disk with a lower latency is never slow.
const SYNC_STALL_TIMEOUT_TICKS: u32 = TICKS_PER_TIMEOUT;
/// The latency is the maximum over this window, so a disk recovers only after a full window.
const WINDOW_TICKS: usize = 10 * TICKS_PER_TIMEOUT as usize;
/// The interval between probe syncs on a slow disk that is otherwise idle.
const PROBE_INTERVAL_TICKS: usize = 2 * TICKS_PER_TIMEOUT as usize;
/// A disk becomes slow at this multiple of its peers' latency. Identical disks can differ by up to
/// this factor, because starting a log segment takes four syncs.
const SLOW_RATIO: u32 = 4;
const RECOVERED_RATIO: u32 = 2;

#[derive(Default)]
struct LatencyTracker {
    previous: SyncProgress,
    /// Consecutive ticks in which a sync was pending and none completed.
    sync_ticks: u32,
    /// Consecutive ticks in which a group rejected writes because its checkpoints were behind.
    checkpoint_ticks: u32,
    window: VecDeque<u32>,
    is_slow: bool,
}

impl LatencyTracker {
    /// Must be called once per tick. `peer_ticks` holds the latency of each connected peer.
    fn record_sample(
        &mut self,
        progress: SyncProgress,
        is_checkpoint_behind: bool,
        mut peer_ticks: Vec<u32>,
    ) -> DiskLatency {
        let previous = std::mem::replace(&mut self.previous, progress);
        let is_waiting =
            previous.pending_count > 0 && previous.completed_count == progress.completed_count;
        self.sync_ticks = if is_waiting { self.sync_ticks + 1 } else { 0 };
        self.checkpoint_ticks = if is_checkpoint_behind { self.checkpoint_ticks + 1 } else { 0 };
        self.window.truncate(WINDOW_TICKS - 1);
        // A checkpoint takes two syncs.
        self.window.push_front(self.sync_ticks.max(self.checkpoint_ticks / 2));
        let max_ticks = self.window.iter().copied().max().unwrap_or(0);

        peer_ticks.sort_unstable();
        let median = peer_ticks.get(peer_ticks.len().saturating_sub(1) / 2);
        self.is_slow = median.map(|median_ticks| median_ticks + 1).is_some_and(|peer_ticks| {
            match self.is_slow {
                true => max_ticks > RECOVERED_RATIO * peer_ticks,
                false => max_ticks >= SYNC_STALL_TIMEOUT_TICKS.max(SLOW_RATIO * peer_ticks),
            }
        });
        DiskLatency {
            max_ticks,
            is_stalled: self.sync_ticks >= SYNC_STALL_TIMEOUT_TICKS,
            is_slow: self.is_slow,
        }
    }
}

/// Updates the [`DiskLatency`] that the node broadcasts. Never blocks on the disk.
pub(crate) async fn monitor_disk_latency(node: Arc<Node>, storage: Storage) {
    let peers = &node.peers;
    let (mut ticker, mut tracker) =
        (peers.clock.create_ticker(peers.tick_interval), LatencyTracker::default());
    let slow_gauge = metrics::gauge!("braid_disk_slow");
    for tick in (0..PROBE_INTERVAL_TICKS).cycle() {
        ticker.tick().await;
        let (progress, was_slow) = (storage.sync_progress(), tracker.is_slow);
        let is_behind =
            node.list_replicas().iter().any(|replica| replica.state.group.has_checkpoint_backlog());
        let peer_ticks = (peers.list_addresses().into_keys())
            .filter_map(|peer| peers.inspect_node(peer, |_, status| status.disk_latency.max_ticks));
        let latency = tracker.record_sample(progress, is_behind, peer_ticks.collect());
        match (was_slow, latency.is_slow) {
            (false, true) => tracing::warn!(
                "disk latency of {} ms is far above the other nodes'; transferring leadership",
                (peers.tick_interval * latency.max_ticks).as_millis()
            ),
            (true, false) => tracing::info!("disk latency is comparable to the other nodes' again"),
            _ => {}
        }
        slow_gauge.set(u8::from(latency.is_slow));
        peers.update_status(|status| {
            std::mem::replace(&mut status.disk_latency, latency) != latency
        });
        // Without a probe, an idle disk would appear to have recovered.
        let needs_probe = latency.is_slow || latency.max_ticks >= SYNC_STALL_TIMEOUT_TICKS;
        if needs_probe && tick == 0 && progress.pending_count == 0 {
            storage.queue_sync();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs back-to-back syncs that each span `sync_ticks` for a whole window, and returns whether
    /// the disk is slow afterwards.
    fn run_window(tracker: &mut LatencyTracker, sync_ticks: u64, peer_ticks: &[u32]) -> bool {
        let first_count = tracker.previous.completed_count + 1;
        for tick in 0..WINDOW_TICKS as u64 {
            let completed_count = first_count + tick / (sync_ticks + 1);
            let progress = SyncProgress { completed_count, pending_count: 1 };
            tracker.record_sample(progress, false, peer_ticks.to_vec());
        }
        tracker.is_slow
    }

    #[test]
    fn disk_is_slow_only_relative_to_median_peer_latency() {
        let is_slow = |ticks, peers: &[u32]| run_window(&mut <_>::default(), ticks, peers);
        assert!(is_slow(5, &[0, 0]));
        assert!(is_slow(40, &[0, 40]));
        assert!(is_slow(40, &[7, 7]));
        assert!(!is_slow(4, &[0, 0]));
        assert!(!is_slow(9, &[3, 3]));
        assert!(!is_slow(40, &[0, 40, 40, 40]));
        assert!(!is_slow(40, &[]));
    }

    #[test]
    fn slow_disk_recovery_has_hysteresis() {
        let mut tracker = LatencyTracker::default();
        assert!(run_window(&mut tracker, 6, &[0, 0]));
        assert!(run_window(&mut tracker, 6, &[1, 1]));
        assert!(run_window(&mut tracker, 3, &[0, 0]));
        assert!(!run_window(&mut tracker, 2, &[0, 0]));
    }

    #[test]
    fn checkpoint_backlog_marks_disk_slow_without_pending_syncs() {
        let mut tracker = LatencyTracker::default();
        let mut record_next_sample =
            || tracker.record_sample(SyncProgress::default(), true, vec![0, 0]);
        assert_eq!(
            (1..20).find(|_| record_next_sample().is_slow),
            Some(2 * SYNC_STALL_TIMEOUT_TICKS)
        );
    }
}
