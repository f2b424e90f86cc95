//! Tracks the available disk space, and whether the storage is full.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};

use super::{Disk, DiskSpace};
use crate::Options;

const MIN_SEGMENT_BYTES: u64 = 4 << 10;
const MAX_SEGMENT_BYTES: u64 = 1 << 30;

pub(crate) struct DiskMonitor {
    quota_bytes: u64,
    reserve_bytes: u64,
    /// The configured bounds of a segment's size.
    segment_size_bounds: RangeInclusive<u64>,
    is_full: AtomicBool,
    available_bytes: AtomicU64,
    max_segment_bytes: AtomicU32,
}

impl DiskMonitor {
    pub fn new(options: &Options) -> Self {
        Self {
            quota_bytes: options.quota_bytes.unwrap_or(u64::MAX),
            reserve_bytes: options.reserve_bytes,
            segment_size_bounds: options.min_segment_bytes..=options.max_segment_bytes,
            is_full: AtomicBool::new(false),
            available_bytes: AtomicU64::new(0),
            max_segment_bytes: AtomicU32::new(0),
        }
    }

    pub fn is_full(&self) -> bool {
        self.is_full.load(Relaxed)
    }

    /// The number of bytes that can be written before the storage is full.
    pub fn available_bytes(&self) -> u64 {
        self.available_bytes.load(Relaxed)
    }

    /// Small enough that several segments fit in the reserve, because compaction needs space too.
    pub fn max_segment_bytes(&self) -> u32 {
        self.max_segment_bytes.load(Relaxed)
    }

    /// Records that the storage occupies `used_bytes` of `disk`. Those include
    /// `preallocated_bytes`, which count as free.
    pub fn record_usage(
        &self,
        disk: &dyn Disk,
        space: DiskSpace,
        used_bytes: u64,
        preallocated_bytes: u64,
    ) {
        let quota_bytes = self.quota_bytes;
        let reserve_bytes = self.reserve_bytes.min(space.total_bytes.min(quota_bytes) / 4);
        let free_bytes = space
            .available_bytes
            .min(quota_bytes.saturating_sub(used_bytes))
            .saturating_add(preallocated_bytes);
        // Hysteresis, so that `is_full` does not flap with each segment near the limit.
        let is_full =
            free_bytes < reserve_bytes + if self.is_full() { reserve_bytes / 8 } else { 0 };
        match (self.is_full.swap(is_full, Relaxed), is_full) {
            (false, true) => {
                tracing::warn!("{} is full: {free_bytes} bytes free", disk.format_path(""))
            }
            (true, false) => tracing::info!("{} is no longer full", disk.format_path("")),
            _ => {}
        }
        metrics::gauge!("braid_disk_used_bytes").set(used_bytes as f64);
        metrics::gauge!("braid_disk_room_bytes")
            .set(free_bytes.saturating_sub(reserve_bytes) as f64);
        self.available_bytes.store(free_bytes.saturating_sub(reserve_bytes), Relaxed);
        metrics::gauge!("braid_disk_full").set(u8::from(is_full));
        let max_segment_bytes = (*self.segment_size_bounds.end()).min(reserve_bytes / 8);
        let max_segment_bytes = max_segment_bytes.clamp(MIN_SEGMENT_BYTES, MAX_SEGMENT_BYTES);
        self.max_segment_bytes.store(max_segment_bytes as u32, Relaxed);
    }

    /// Returns the size for new log segments: the larger of 1/16 of `stored_bytes` and
    /// `bytes_per_second`, rounded up to a power of two and clamped to the limits.
    pub fn compute_segment_size(&self, stored_bytes: u64, bytes_per_second: u64) -> u32 {
        let target_bytes = (stored_bytes / 16).max(bytes_per_second);
        let target_bytes = target_bytes.next_power_of_two().max(*self.segment_size_bounds.start());
        target_bytes.clamp(MIN_SEGMENT_BYTES, self.max_segment_bytes().into()) as u32
    }
}
