//! Where in the log a shard request ran, and its results.

use braid_protocol::{CommandError, LogIndex, Output, RequestOutcome, ShardId};
use smallvec::SmallVec;

use crate::error::Error;

/// The log index at which a shard request ran, and its outcome.
pub(crate) type ShardRequestResult = Result<(LogIndex, RequestOutcome), Error>;

/// For each participating home shard, the last log index whose changes were fully observed.
pub(crate) type ObservedIndexes = SmallVec<(ShardId, LogIndex), 1>;

/// The position in the home shard's log at which a shard request ran.
#[derive(Clone, Copy)]
pub(crate) enum LogPosition {
    /// As a query, between this entry and the next.
    After(LogIndex),
    /// As part of this entry, without observing the entry's later shard requests.
    Within(LogIndex),
}

impl LogPosition {
    /// The index of the last entry that was applied when the result was returned.
    pub fn applied_index(self) -> LogIndex {
        let (Self::After(index) | Self::Within(index)) = self;
        index
    }

    pub fn observed_index(self) -> LogIndex {
        match self {
            Self::After(index) => index,
            Self::Within(index) => LogIndex(index.0.saturating_sub(1)),
        }
    }
}

/// Returns one result per step, or the error that failed the whole shard request.
pub(crate) fn extract_results(
    home: ShardId,
    outcome: RequestOutcome,
) -> Result<Vec<Result<Output, CommandError>>, Error> {
    match outcome {
        RequestOutcome::Executed(results) | RequestOutcome::Begun(_, results) => Ok(results),
        RequestOutcome::DiskFull => Err(Error::DiskFull(home)),
        RequestOutcome::Full(command_error) => Err(command_error.into()),
        _ => Err(Error::Unknown(home)),
    }
}
