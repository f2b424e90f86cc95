//! The error of a rejected command. A rejected command has no effect.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::EntryId;

/// The category of a [`CommandError`]. In RESP it is the error's first word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorCode {
    Err,
    WrongType,
    NoGroup,
    BusyGroup,
    /// A stream is at `MAX-BYTES`. The producer's later pipelined acknowledgements must not run.
    Full,
    /// The producer's previous idempotency key is not tracked, so duplicates cannot be detected.
    Forgotten,
}

impl ErrorCode {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Err => "ERR",
            Self::WrongType => "WRONGTYPE",
            Self::NoGroup => "NOGROUP",
            Self::BusyGroup => "BUSYGROUP",
            Self::Full => "FULL",
            Self::Forgotten => "FORGOTTEN",
        }
    }
}

/// A command error. `message` is bytes because it may contain a key or a group name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub struct CommandError {
    pub code: ErrorCode,
    pub message: Bytes,
}

impl CommandError {
    pub fn new(code: ErrorCode, message: impl Into<Bytes>) -> Self {
        Self { code, message: message.into() }
    }

    /// Creates an error with the generic code, [`ErrorCode::Err`].
    pub fn from_message(message: impl Into<Bytes>) -> Self {
        Self::new(ErrorCode::Err, message)
    }

    /// Returns the error for the remainder of a run, of which `count` entries got IDs from `first`.
    pub fn from_partial_append(first: EntryId, count: u32) -> Self {
        let last = first.saturating_add(count.saturating_sub(1).into());
        if last == EntryId::MAX { Self::ids_exhausted() } else { Self::stream_full() }
    }

    /// Returns the error for a reply variant that is invalid for its command.
    pub fn unexpected_reply() -> Self {
        Self::from_message("unexpected reply type from the home shard")
    }

    pub fn no_such_key() -> Self {
        Self::from_message("no such key")
    }

    pub fn stream_full() -> Self {
        Self::new(
            ErrorCode::Full,
            "the stream is at MAX-BYTES, and KEEP-UNREAD retains the entries that its groups have \
             not acknowledged; the entry was not added",
        )
    }

    pub fn untracked_sequence() -> Self {
        Self::new(
            ErrorCode::Forgotten,
            "the stream has no idempotency key for this producer's previous batch, so it cannot \
             detect whether this batch is a duplicate",
        )
    }

    pub fn ids_exhausted() -> Self {
        Self::from_message(
            "The stream has exhausted the last possible ID, unable to add more items",
        )
    }
}

impl fmt::Display for CommandError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.code.as_str(), self.message.escape_ascii())
    }
}
