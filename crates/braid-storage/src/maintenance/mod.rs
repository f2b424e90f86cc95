//! Background maintenance: seals the log, sizes and preallocates segments, saves recovery points
//! and reclaims space.

mod compaction;
mod hole_punching;
mod reclaim;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hole_punching::HolePuncher;
use reclaim::Reclaimer;

use crate::Result;
use crate::cache::CACHE_TTL;
use crate::group::GroupContext;
use crate::segment::{FILL_CHUNK_BYTES, SegmentStore};
use crate::wal::Wal;

pub(crate) const TICK_INTERVAL: Duration = Duration::from_millis(100);
const SLOW_TICK_INTERVAL: Duration = Duration::from_secs(1);
/// From this average frame size on, writing each block twice costs more than faster syncs save.
const LARGE_FRAME_BYTES: u64 = 8 << 10;

#[derive(Default)]
pub(crate) struct Maintenance {
    reclaimer: Reclaimer,
    hole_puncher: HolePuncher,
    last_tick: WriteSample,
    last_slow_tick: WriteSample,
    last_idle_cache_check: Duration,
    has_more_to_reclaim: bool,
}

#[derive(Clone, Copy, Default)]
struct WriteSample {
    timestamp: Duration,
    synced_bytes: u64,
    synced_frame_count: u64,
}

impl Maintenance {
    /// Returns true if work remains, so that the caller should call it again immediately.
    pub fn run_step(&mut self, context: &GroupContext, now: Duration) -> Result<bool> {
        let GroupContext { options, segments, wal, checkpoints, .. } = context;
        let disk_monitor = &segments.disk_monitor;
        context.set_now(now);
        let sample = self.seal_log_if_idle(wal, now);
        let previous = std::mem::replace(&mut self.last_tick, sample);
        let is_slow_tick = now >= self.last_slow_tick.timestamp + SLOW_TICK_INTERVAL;
        if is_slow_tick {
            self.update_segment_size(wal, segments, sample);
            self.expire_caches(context, now);
            wal.position_file.sync_if_dirty()?;
            self.hole_puncher.select_free_pages(
                checkpoints,
                disk_monitor,
                options.min_segment_bytes,
                now,
            )?;
        }
        let has_more_holes =
            self.hole_puncher.punch_due_holes(&checkpoints.pages, disk_monitor, now)?;
        if is_slow_tick || self.has_more_to_reclaim {
            self.has_more_to_reclaim = self.reclaimer.reclaim_segments(context, now)?;
        }
        if sample.synced_bytes
            > checkpoints.recovery_point_bytes.load(Relaxed) + options.checkpoint_log_bytes
        {
            checkpoints.save_recovery_point(&mut *checkpoints.lock_database()?)?;
        }
        let segment_bytes = u64::from(wal.journal.lock().next_segment_bytes);
        let mut has_changed =
            is_slow_tick || sample.synced_frame_count != previous.synced_frame_count;
        segments.remove_oversized_preallocation(segment_bytes * 2)?;
        while let Some((id, size)) = segments.pop_unpinned_segment() {
            segments.recycle_or_remove_segment(id, size, segment_bytes)?;
            has_changed = true;
        }
        let (written_bytes, frame_count) = (
            sample.synced_bytes - previous.synced_bytes,
            sample.synced_frame_count - previous.synced_frame_count,
        );
        if written_bytes < frame_count * LARGE_FRAME_BYTES && !disk_monitor.is_full() {
            // Stays just ahead of the log. Filling a whole segment stalls commits for tens of ms.
            segments.grow_preallocated_segment(
                segment_bytes,
                (written_bytes * 2).next_multiple_of(FILL_CHUNK_BYTES),
            )?;
        }
        if has_changed {
            segments.update_disk_usage()?;
        }
        Ok(self.has_more_to_reclaim || has_more_holes)
    }

    fn seal_log_if_idle(&self, wal: &Wal, timestamp: Duration) -> WriteSample {
        let mut journal = wal.journal.lock();
        let is_idle = journal.queued_bytes == self.last_tick.synced_bytes
            && timestamp > self.last_tick.timestamp;
        if is_idle && !std::mem::replace(&mut journal.is_sealed, true) {
            journal.seal();
            wal.frames_queued.notify_one();
        }
        WriteSample {
            timestamp,
            synced_bytes: journal.synced_bytes,
            synced_frame_count: journal.synced_frame_count,
        }
    }

    fn update_segment_size(&mut self, wal: &Wal, segments: &SegmentStore, sample: WriteSample) {
        let previous = std::mem::replace(&mut self.last_slow_tick, sample);
        let elapsed_seconds = (sample.timestamp - previous.timestamp).as_secs().max(1);
        let segment_bytes = segments
            .compute_segment_size((sample.synced_bytes - previous.synced_bytes) / elapsed_seconds);
        let mut journal = wal.journal.lock();
        journal.next_segment_bytes = segment_bytes;
        // The active segment cannot be freed, so close it if it was sized for a higher write rate.
        if journal.segment_bytes / 4 >= segment_bytes
            && sample.synced_bytes == previous.synced_bytes
        {
            journal.segment_bytes = 0;
            journal.seal();
            wal.frames_queued.notify_one();
        }
    }

    fn expire_caches(&mut self, context: &GroupContext, now: Duration) {
        context.evict_expired_batches(now);
        if now >= self.last_idle_cache_check + CACHE_TTL {
            self.last_idle_cache_check = now;
            context.wal.journal.lock().clear_idle_caches();
        }
    }
}
