//! Tracks the memory of all connections: input, open transactions, pipelines and unsent replies.
//!
//! As usage grows, the node first stops reading ahead and uses smaller pipelines and output chunks.
//! Then large requests wait, and idle clients that hold memory are evicted to free it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use braid_memory::{MemoryBudget, MemoryPool, PoolId};
use braid_pubsub::PubSub;

/// The bytes that a reservation does not count, so that small commands update no shared state.
const UNTRACKED_BYTES: usize = 24 << 10;
/// Only reservations up to this size may use the last eighth of the pool.
const MAX_SMALL_REQUEST_BYTES: usize = 256 << 10;
/// How long an idle client may hold memory while the node is under memory pressure.
const PRESSURE_EVICTION_TIMEOUT: Duration = Duration::from_secs(30);
/// How long an idle client may hold memory while other clients are waiting for memory.
const CONTENTION_EVICTION_TIMEOUT: Duration = Duration::from_secs(1);

/// The usage of [`PoolId::Clients`], and the rules for evicting clients.
pub struct ClientMemory {
    used_bytes: AtomicUsize,
    limit_bytes: usize,
    /// Each connection that waits for memory holds a clone, so the reference count tracks waiters.
    pub waiters: Arc<()>,
    /// The pool for replies whose size is unknown until they are in memory.
    pub reply_pool: MemoryPool,
    /// The router and `pubsub` limit their own memory, but cannot evict a client.
    pub fetched_entry_pool: MemoryPool,
    pubsub: PubSub,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReservationPurpose {
    /// The connection cannot make progress until the reservation succeeds.
    Request,
    ReadAhead,
}

impl ClientMemory {
    pub fn new(budget: &MemoryBudget, pubsub: PubSub) -> Self {
        Self {
            used_bytes: AtomicUsize::new(0),
            limit_bytes: budget.pool(PoolId::Clients).capacity_bytes(),
            waiters: Arc::default(),
            reply_pool: budget.pool(PoolId::UnsizedReplies).clone(),
            fetched_entry_pool: budget.pool(PoolId::FetchedEntries).clone(),
            pubsub,
        }
    }

    fn read_ahead_limit_bytes(&self) -> usize {
        self.limit_bytes / 5 * 2
    }

    #[inline]
    pub fn is_under_pressure(&self) -> bool {
        self.used_bytes.load(Relaxed) >= self.read_ahead_limit_bytes() / 8 * 7
    }

    /// Whether to evict a client that has held memory without making progress for `idle_time`.
    pub fn should_evict(&self, idle_time: Duration, is_out_of_memory: bool) -> bool {
        // HTTP and gRPC pools are excluded, because evicting a client frees none of them.
        let is_contended = || {
            Arc::strong_count(&self.waiters) > 1
                || self.used_bytes.load(Relaxed) > self.limit_bytes
                || self.reply_pool.has_waiters()
                || self.fetched_entry_pool.has_waiters()
                || self.pubsub.is_under_memory_pressure()
        };
        idle_time >= PRESSURE_EVICTION_TIMEOUT && (is_out_of_memory || self.is_under_pressure())
            || idle_time >= CONTENTION_EVICTION_TIMEOUT && is_contended()
    }
}

/// A reservation of part of the client pool, released on drop.
pub struct ClientReservation {
    pub memory: Arc<ClientMemory>,
    bytes: usize,
}

impl ClientReservation {
    pub fn new(memory: Arc<ClientMemory>) -> Self {
        Self { memory, bytes: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// Resizes the reservation to `bytes` with no limit check, for memory already allocated.
    #[inline]
    pub fn resize(&mut self, bytes: usize) {
        let bytes = bytes.saturating_sub(UNTRACKED_BYTES);
        if bytes != self.bytes {
            self.memory.used_bytes.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
            self.bytes = bytes;
        }
    }

    /// Resizes the reservation to `bytes` if the limit for `purpose` allows. Shrinking never fails.
    #[inline]
    pub fn try_resize(&mut self, bytes: usize, purpose: ReservationPurpose) -> bool {
        let (memory, additional_bytes) =
            (&self.memory, bytes.saturating_sub(UNTRACKED_BYTES + self.bytes));
        let is_within_limit = additional_bytes == 0
            || memory.used_bytes.load(Relaxed) + additional_bytes
                <= match purpose {
                    ReservationPurpose::ReadAhead => memory.read_ahead_limit_bytes(),
                    ReservationPurpose::Request if bytes <= MAX_SMALL_REQUEST_BYTES => {
                        memory.limit_bytes
                    }
                    ReservationPurpose::Request => memory.limit_bytes / 8 * 7,
                };
        if is_within_limit {
            self.resize(bytes);
        }
        is_within_limit
    }
}

impl Drop for ClientReservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}
