//! Why a request failed.

use braid_auth::AccessError;
use braid_protocol::{CommandError, ErrorCode, ShardId};

/// Only `Unknown` and `PartlyLocked` may have changed anything.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Rejected(#[from] CommandError),
    /// Safe to retry.
    #[error("shard {0} has no reachable majority or is overloaded; nothing was applied")]
    Unavailable(ShardId),
    #[error(
        "shard {0} did not reply before the request timeout; the command may or may not have been applied"
    )]
    Unknown(ShardId),
    #[error(
        "shard {0} is out of disk space; nothing was applied. Trim or delete streams, or free disk space"
    )]
    DiskFull(ShardId),
    /// The command acknowledges or removes, and an earlier write may not have been applied.
    #[error("not run, because a write sent before it on this connection failed")]
    EarlierWriteFailed,
    /// Safe to retry.
    #[error("not run, because it was queued behind a command that timed out; nothing was applied")]
    EarlierCommandTimedOut,
    /// Safe to retry.
    #[error("one of the keys is locked by a transaction; nothing was applied")]
    Locked,
    /// The request was read-only, or did not start. Safe to retry.
    #[error("this node's read memory pool is exhausted; retry, or lower COUNT")]
    Busy,
    /// The command ran separately for each key, and some of the keys were locked.
    #[error(
        "one of the keys is locked by a transaction; the command was applied to some of the others"
    )]
    PartlyLocked,
    #[error(transparent)]
    Denied(#[from] AccessError),
}

impl Error {
    /// Whether the request failed because of the cluster's state, rather than a command error.
    pub fn is_outage(&self) -> bool {
        matches!(
            self,
            Self::Unavailable(_)
                | Self::Unknown(_)
                | Self::DiskFull(_)
                | Self::EarlierCommandTimedOut
                | Self::Locked
                | Self::PartlyLocked
        )
    }

    /// Whether a write that fails with this error blocks the acknowledgements sent after it.
    pub fn is_failed_write(&self) -> bool {
        self.is_outage()
            || matches!(self, Self::Denied(_))
            || matches!(self, Self::Rejected(command_error) if command_error.code == ErrorCode::Full)
    }

    pub(crate) fn from_unexpected_reply() -> Self {
        CommandError::unexpected_reply().into()
    }
}
