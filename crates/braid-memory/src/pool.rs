//! A pool of bytes, with a FIFO queue of requests that wait for a reservation.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Up to this size needs no reservation, so that small requests never queue behind large ones.
const MAX_UNRESERVED_BYTES: u64 = 32 << 10;

/// Clones share the pool. A user that evicts instead of waiting needs only [`Self::capacity_bytes`].
#[derive(Clone, Debug)]
pub struct MemoryPool(Arc<PoolState>);

#[derive(Debug)]
struct PoolState {
    capacity_bytes: usize,
    free_bytes: Arc<Semaphore>,
    /// Each waiter holds a clone, so the strong count tracks the number of waiters.
    waiter_token: Arc<()>,
}

/// Returns its bytes to the pool when dropped.
pub type Reservation = OwnedSemaphorePermit;

impl MemoryPool {
    pub(crate) fn new(capacity_bytes: usize) -> Self {
        let free_bytes = Arc::new(Semaphore::new(capacity_bytes));
        Self(Arc::new(PoolState { capacity_bytes, free_bytes, waiter_token: Arc::default() }))
    }

    pub fn capacity_bytes(&self) -> usize {
        self.0.capacity_bytes
    }

    /// Waits until `bytes` are reserved, or half of the pool if that is less. Returns `None` for a
    /// size that needs no reservation.
    pub async fn reserve(&self, bytes: u64) -> Option<Reservation> {
        if bytes <= MAX_UNRESERVED_BYTES {
            return None;
        }
        let PoolState { capacity_bytes, free_bytes, waiter_token } = &*self.0;
        let bytes = u32::try_from(bytes.min(*capacity_bytes as u64 / 2)).unwrap_or(u32::MAX);
        if let Ok(reservation) = free_bytes.clone().try_acquire_many_owned(bytes) {
            return Some(reservation);
        }
        let _waiter_token = waiter_token.clone();
        Box::pin(free_bytes.clone().acquire_many_owned(bytes)).await.ok()
    }

    pub fn has_waiters(&self) -> bool {
        Arc::strong_count(&self.0.waiter_token) > 1
    }

    /// Whether more than half of the pool is unreserved.
    pub fn is_mostly_free(&self) -> bool {
        self.0.free_bytes.available_permits() > self.0.capacity_bytes / 2
    }
}
