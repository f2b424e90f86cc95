//! A shard's state machine: sessions, transactions and the keyspace.
//!
//! This crate uses no async code, clock or randomness, and accesses all state through [`Store`].
//! So every replica that applies the same log reaches the same state.
//!
//! A log entry passes through `state_machine`, `session`, `request`, `transaction` if it belongs to
//! one, and `steps`. Then `keyspace` runs each command, and writes `rows` to the `store`.
//!
//! Logged and stored types are encoded with postcard, which is positional: add enum variants at
//! the end, and add fields to a row only through [`braid_protocol::Extra`] or with a new format
//! version. Change the effect of a logged command only under a new [`braid_protocol::RuleVersion`].

mod batch_references;
mod context;
mod invariants;
mod keyspace;
mod locks;
mod release_0_1;
mod request;
mod rows;
mod session;
mod state_machine;
mod steps;
mod store;
mod transaction;

pub use batch_references::GARBAGE_GRACE_PERIOD;
pub use context::ChangeNotifications;
pub use keyspace::{COMPACTION_DELAY, MAX_RECLAMATION_BACKLOG};
pub use request::{drop_added_data, has_data_adding_request};
pub use state_machine::{ApplyOutput, StateMachine};
pub use store::{Direction, MemoryStore, Row, Store, StoreError, Visitor};
pub use transaction::{LOCK_LEASE_TTL, TICK_ABORT_TIMEOUT};
