//! The storage's error types, which let a caller distinguish damage from other failures.

use std::io;
use std::sync::Arc;

use braid_protocol::NodeId;
use braid_state_machine::StoreError;
use serde::{Deserialize, Serialize};

use crate::RaftGroupId;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Data corruption: the stored bytes differ from those that were written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub struct Damage {
    /// The file's path. Empty if the whole directory is affected.
    pub file: String,
    pub offset: u64,
    pub reason: String,
}

impl std::fmt::Display for Damage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { file, offset, reason } = self;
        match file.is_empty() {
            true => write!(f, "the data directory {reason}"),
            false => write!(f, "{file} is damaged at offset {offset}: {reason}"),
        }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// Fatal. Every later open reports it again, until [`crate::Storage::move_damaged_files`].
    #[error(transparent)]
    Damaged(#[from] Damage),
    /// Fatal: after a failed write or sync, the on-disk state is unknown.
    #[error("I/O error on {file}: {cause}")]
    Io { file: String, cause: Arc<io::Error> },
    #[error("{0} is in use by another process: stop it, or choose another data directory")]
    Locked(String),
    #[error("{directory} contains the unknown file {file:?}: choose an empty data directory")]
    UnknownFile { directory: String, file: String },
    #[error("{file} has format version {found}, but the maximum is {max_supported}: upgrade Braid")]
    NewerFormat { file: String, found: u32, max_supported: u32 },
    /// The directory is unchanged, so the previous version of Braid can still open it.
    #[error(
        "upgrading {directory} to format 2 needs {needed_bytes} bytes of free disk space: \
         free that amount and restart"
    )]
    MigrationNeedsSpace { directory: String, needed_bytes: u64 },
    #[error(
        "{directory} belongs to node {found}, not node {expected}: \
         correct the node ID, or choose another data directory"
    )]
    NodeIdMismatch { directory: String, found: NodeId, expected: NodeId },
    #[error("the storage is closed")]
    Closed,
    #[error("{0} was removed from this node")]
    GroupRemoved(RaftGroupId),
    /// A snapshot was rejected. The group's existing state is unchanged.
    #[error("insufficient disk space for the snapshot")]
    DiskFull,
    /// The caller violated a documented precondition. Nothing was modified.
    #[error("invalid storage call: {0}")]
    InvalidCall(&'static str),
}

impl Error {
    pub(crate) fn is_out_of_space(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Self::Io { cause, .. } if matches!(cause.kind(), StorageFull | QuotaExceeded))
    }
}

impl From<Error> for StoreError {
    fn from(error: Error) -> Self {
        Self::Damaged(error.to_string())
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}
