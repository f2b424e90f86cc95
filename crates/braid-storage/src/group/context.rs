//! The lower layers and the caches that all of a node's Raft groups share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use braid_protocol::Batch;
use parking_lot::Mutex;

use crate::Options;
use crate::cache::Cache;
use crate::checkpoint::{BatchKey, CheckpointStore};
use crate::group_id::GroupSerial;
use crate::health::Health;
use crate::segment::{SegmentId, SegmentStore};
use crate::wal::Wal;

const CACHED_BATCH_OVERHEAD_BYTES: u64 = 192;

type BatchesByEntry = Cache<(GroupSerial, u64), Box<[Batch]>>;

/// Asks all Raft groups to purge their logs.
#[derive(Clone, Copy, Default)]
pub(crate) struct PurgeRequest {
    /// Purge the entries in this segment and all earlier segments.
    pub last_segment: SegmentId,
    /// Purge even the entries that a follower lacks.
    pub is_urgent: bool,
}

pub(crate) struct GroupContext {
    pub options: Options,
    pub health: Arc<Health>,
    pub segments: Arc<SegmentStore>,
    pub wal: Arc<Wal>,
    pub checkpoints: CheckpointStore,
    pub purge_request: Mutex<PurgeRequest>,
    /// Separate from `read_batch_cache`, so that reads of old batches cannot evict new batches.
    pub(super) applied_batch_cache: Mutex<BatchesByEntry>,
    pub(super) read_batch_cache: Mutex<Cache<(GroupSerial, BatchKey), Batch>>,
    /// The time since the storage was opened, as of the last maintenance step.
    now_ms: AtomicU64,
}

impl GroupContext {
    pub fn new(
        options: Options,
        health: Arc<Health>,
        segments: Arc<SegmentStore>,
        wal: Arc<Wal>,
        checkpoints: CheckpointStore,
    ) -> Self {
        let cache_bytes = options.batch_cache_bytes / 2;
        Self {
            options,
            health,
            segments,
            wal,
            checkpoints,
            purge_request: Mutex::default(),
            applied_batch_cache: Mutex::new(Cache::new(cache_bytes)),
            read_batch_cache: Mutex::new(Cache::new(cache_bytes)),
            now_ms: AtomicU64::new(0),
        }
    }

    pub(super) fn now(&self) -> Duration {
        Duration::from_millis(self.now_ms.load(Relaxed))
    }

    pub fn set_now(&self, now: Duration) {
        self.now_ms.store(now.as_millis() as u64, Relaxed);
    }

    pub fn evict_expired_batches(&self, now: Duration) {
        self.applied_batch_cache.lock().evict_expired(now);
        self.read_batch_cache.lock().evict_expired(now);
    }
}

pub(super) fn compute_cache_weight(batch: &Batch) -> u64 {
    batch.as_bytes().len() as u64 + CACHED_BATCH_OVERHEAD_BYTES
}
