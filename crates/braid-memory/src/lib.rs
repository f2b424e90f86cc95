//! One memory budget for a node's requests and replies, divided into named pools.

mod budget;
mod pool;

pub use budget::{MemoryBudget, PoolId};
pub use pool::{MemoryPool, Reservation};
