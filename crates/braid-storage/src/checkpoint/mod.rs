//! Stores each Raft group's rows and batch index in a redb database, under in-memory layers of
//! the changes since the last checkpoint.

mod allocation;
mod backend;
mod database;
mod invariants;
mod negative_cache;
mod overlay;
mod pages;
mod pending;
mod ranges;
mod store;
mod tables;
mod writer;

pub(crate) use allocation::{HEADER_BYTES, PAGE_BYTES};
pub(crate) use backend::open_redb;
pub use database::LastApplied;
pub(crate) use database::{Database, GroupRow};
pub(crate) use overlay::{Layer, LayerStack};
pub(crate) use pages::PageFile;
pub(crate) use pending::{BatchChanges, FrozenChanges, GroupState, StateView};
pub(crate) use ranges::KeyRange;
pub(crate) use store::{CheckpointStore, LiveBatch};
pub(crate) use tables::{BatchKey, CheckpointTables, Generation, TableAccessor};
