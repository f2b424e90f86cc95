//! The size limits of queues and subscriptions, derived from the pool for published messages.

use braid_memory::{MemoryBudget, PoolId};

#[derive(Clone, Copy)]
pub(crate) struct MemoryLimits {
    /// The total size of a node's queued messages at which it is under memory pressure.
    pub pressure_bytes: usize,
    /// A broker evicts a node whose queue exceeds this size. The node disconnects its subscribers.
    pub max_broker_queue_bytes: usize,
    /// The limit on the total size of a node's subscriptions.
    pub max_subscription_bytes: usize,
}

impl MemoryLimits {
    pub fn from_budget(budget: &MemoryBudget) -> Self {
        let pool_bytes = budget.pool(PoolId::PublishedMessages).capacity_bytes();
        Self {
            pressure_bytes: pool_bytes,
            max_broker_queue_bytes: pool_bytes * 4 / 3,
            max_subscription_bytes: pool_bytes * 4 / 3,
        }
    }

    /// A subscriber is dropped if a message of `message_bytes` takes its queue past the returned
    /// size. `total_queued_bytes` is the size of all of the node's queued messages.
    pub fn compute_queue_limit(&self, total_queued_bytes: usize, message_bytes: usize) -> usize {
        if total_queued_bytes < self.pressure_bytes {
            self.pressure_bytes * 2 / 3
        } else if total_queued_bytes < 2 * self.pressure_bytes {
            (self.pressure_bytes / 48).max(message_bytes)
        } else {
            message_bytes
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::MAX_MESSAGE_BYTES;

    #[test]
    fn queue_limit_falls_as_queued_messages_grow() {
        let limits = MemoryLimits::from_budget(&MemoryBudget::default());
        let queue_limits = [47, 48, 95, 96].map(|mib| limits.compute_queue_limit(mib << 20, 100));
        assert_eq!(queue_limits, [32 << 20, 1 << 20, 1 << 20, 100]);
        assert_eq!(limits.max_broker_queue_bytes, 64 << 20);
        assert_eq!(limits.max_subscription_bytes, 64 << 20);
    }

    #[test]
    fn largest_message_fits_in_smallest_budget() {
        let limits = MemoryLimits::from_budget(&MemoryBudget::new(MemoryBudget::MIN_MIB, None));
        assert!(limits.compute_queue_limit(0, MAX_MESSAGE_BYTES) >= MAX_MESSAGE_BYTES);
        assert!(limits.max_broker_queue_bytes >= MAX_MESSAGE_BYTES);
    }
}
