//! Divides a node's memory budget among its pools.
//!
//! The shares are fixed, so clients that exhaust one pool can't starve the users of another.

use std::sync::Arc;

use crate::MemoryPool;

/// What a pool's memory holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolId {
    /// RESP clients' input, open transactions, running commands and unsent replies.
    Clients,
    /// Stream entries that were fetched for a reply and are not yet sent.
    FetchedEntries,
    /// Estimates for RESP replies whose size is unknown until they are in memory.
    UnsizedReplies,
    JsonBodies,
    GrpcRequests,
    GrpcPages,
    /// Published messages that subscribers have not yet received.
    PublishedMessages,
    /// The recent entries that feeds keep for live readers.
    Feeds,
}

impl PoolId {
    /// In declaration order, so a variant's discriminant is its index.
    const ALL: [Self; 8] = [
        Self::Clients,
        Self::FetchedEntries,
        Self::UnsizedReplies,
        Self::JsonBodies,
        Self::GrpcRequests,
        Self::GrpcPages,
        Self::PublishedMessages,
        Self::Feeds,
    ];

    fn share_percent(self) -> usize {
        match self {
            Self::Clients => 40,
            Self::PublishedMessages => 12,
            Self::FetchedEntries
            | Self::UnsizedReplies
            | Self::JsonBodies
            | Self::GrpcRequests
            | Self::GrpcPages
            | Self::Feeds => 8,
        }
    }
}

/// A node has one. Clones share its pools.
#[derive(Clone, Debug)]
pub struct MemoryBudget(Arc<[MemoryPool; PoolId::ALL.len()]>);

impl MemoryBudget {
    pub const DEFAULT_MIB: u32 = 400;
    /// At this size the smallest pool holds 16 MiB, which is two full pages of entries.
    pub const MIN_MIB: u32 = 200;

    /// `client_mib` replaces the share of [`PoolId::Clients`], and leaves the other pools unchanged.
    pub fn new(total_mib: u32, client_mib: Option<u32>) -> Self {
        let to_bytes = |mib: u32| (mib as usize) << 20;
        Self(Arc::new(PoolId::ALL.map(|id| {
            let share_bytes = to_bytes(total_mib) * id.share_percent() / 100;
            MemoryPool::new(
                client_mib.filter(|_| id == PoolId::Clients).map_or(share_bytes, to_bytes),
            )
        })))
    }

    pub fn pool(&self, id: PoolId) -> &MemoryPool {
        &self.0[id as usize]
    }
}

impl Default for MemoryBudget {
    fn default() -> Self {
        Self::new(Self::DEFAULT_MIB, None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_capacities_mib(budget: &MemoryBudget) -> [usize; 8] {
        PoolId::ALL.map(|id| budget.pool(id).capacity_bytes() >> 20)
    }

    #[test]
    fn pools_divide_the_whole_budget() {
        assert_eq!(
            list_capacities_mib(&MemoryBudget::default()),
            [160, 32, 32, 32, 32, 32, 48, 32]
        );
        assert_eq!(list_capacities_mib(&MemoryBudget::new(1000, None)).iter().sum::<usize>(), 1000);
    }

    #[test]
    fn client_override_changes_one_pool() {
        let budget = MemoryBudget::new(200, Some(8));
        assert_eq!(list_capacities_mib(&budget), [8, 16, 16, 16, 16, 16, 24, 16]);
    }
}
