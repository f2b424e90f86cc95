//! A node's storage: one log shared by its Raft groups, and each group's rows and batches.
//!
//! All handles are `Send + Sync`. A method documented as blocking waits for disk I/O. Blocking
//! methods run the log writer themselves, so they also work without background threads.
//!
//! The layers, each of which uses only earlier ones:
//!
//! 1. `disk`: the file system interface.
//! 2. `segment`: the files that hold log records and batches.
//! 3. `directory` and `health`: the identity file, and the error that stops the storage.
//! 4. `wal`: the write-ahead log, with group commit and recovery.
//! 5. `checkpoint`: the database that holds each group's rows and batch index.
//! 6. `group`: a Raft group's handles. `scrub` and `maintenance`: the background tasks.
//! 7. `storage`: opens, connects and closes all of the above.
//!
//! Lock order: database, writer, groups, a group's pending changes, journal, segments.

mod cache;
mod checkpoint;
mod directory;
mod disk;
mod error;
mod group;
mod group_id;
mod health;
mod maintenance;
mod migration;
mod options;
mod scrub;
mod segment;
mod storage;
mod wal;

pub use checkpoint::LastApplied;
pub use directory::Identity;
pub use disk::{Disk, DiskFile, DiskSpace, RealDisk};
pub use error::{Damage, Error, Result};
pub use group::{
    Checkpoint, DigestCursor, Log, RaftGroup, RangeDigest, Snapshot, SnapshotChunk, SnapshotCursor,
    SnapshotReceiver, State,
};
pub use group_id::RaftGroupId;
pub use options::{FatalHook, Options};
pub use storage::{Storage, SyncProgress};
pub use wal::Entry;

/// A simulated disk and a log replayer, for tests and fuzzing.
#[cfg(feature = "sim")]
pub mod sim {
    pub use crate::disk::sim::*;
    pub use crate::wal::replay::replay_frames;
}
