//! The settings of a node's storage.

use std::sync::Arc;
use std::time::Duration;

use braid_protocol::NodeId;

use crate::Error;

/// Called once, on any thread, with the error that stopped the storage. It must not block or call
/// back into the storage.
pub type FatalHook = Arc<dyn Fn(&Error) + Send + Sync>;

#[derive(Clone)]
pub struct Options {
    /// Opening fails if the directory belongs to a node with another ID.
    pub node_id: NodeId,
    /// A newly generated random number, which becomes the disk ID if the directory is new.
    pub new_disk_id: u64,
    pub on_fatal: FatalHook,
    /// Whether to spawn background threads. If false, the caller must call
    /// [`crate::Storage::flush_log`] and [`crate::Storage::run_maintenance`].
    pub use_threads: bool,
    /// Called when frames are queued for [`crate::Storage::flush_log`], except those that
    /// `run_maintenance` queues. It must not call back into the storage.
    pub on_queued: Option<Arc<dyn Fn() + Send + Sync>>,
    /// The storage is full when its size approaches this limit, regardless of free disk space.
    pub quota_bytes: Option<u64>,
    /// The disk space reserved for small records, capped at a quarter of the disk or the quota.
    pub reserve_bytes: u64,
    /// The initial segment size. It grows with the write rate and the amount of stored data.
    pub min_segment_bytes: u64,
    pub max_segment_bytes: u64,
    /// The capacity of the cache of recent log entries, shared by all groups.
    pub entry_cache_bytes: u64,
    /// Split equally between recently applied batches and batches read from disk.
    pub batch_cache_bytes: u64,
    pub row_cache_bytes: usize,
    /// A checkpoint is due when a group's changes use this much memory.
    pub checkpoint_overlay_bytes: u64,
    /// A checkpoint is due when this much was appended to a group's log since the last one.
    pub checkpoint_log_bytes: u64,
    /// A checkpoint is due this long after a group's oldest unwritten change.
    pub checkpoint_interval: Duration,
    /// The amount of checkpointed log that each group retains for lagging replicas.
    pub retained_log_bytes: u64,
    /// The scrubber's read rate limit during a pass.
    pub scrub_bytes_per_second: u64,
    /// The minimum delay between two scrub passes.
    pub min_scrub_delay: Duration,
}

impl Options {
    pub fn new(node_id: NodeId, new_disk_id: u64) -> Self {
        Self {
            node_id,
            new_disk_id,
            on_fatal: Arc::new(|_| {}),
            use_threads: true,
            on_queued: None,
            quota_bytes: None,
            reserve_bytes: 256 << 20,
            min_segment_bytes: 1 << 20,
            max_segment_bytes: 32 << 20,
            entry_cache_bytes: 16 << 20,
            batch_cache_bytes: 64 << 20,
            row_cache_bytes: 16 << 20,
            checkpoint_overlay_bytes: 8 << 20,
            checkpoint_log_bytes: 64 << 20,
            checkpoint_interval: Duration::from_secs(3),
            retained_log_bytes: 256 << 20,
            scrub_bytes_per_second: 8 << 20,
            min_scrub_delay: Duration::from_secs(60),
        }
    }
}
