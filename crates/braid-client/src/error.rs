//! Why a call failed, and whether it may have had an effect.

use braid_api::{NOT_APPLIED, OUTCOME};
use tonic::{Code, ConnectError, Status};

/// Only [`Error::Unknown`] means that the call may have been applied.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An option or an entry is invalid. Nothing was sent.
    #[error("{0}")]
    Invalid(String),
    /// A node rejected the call, and any other node would too.
    #[error("{message}")]
    Refused { code: Code, message: String },
    /// No node could serve the call before the retry timeout. Contains the last failure.
    #[error("no node can serve the request: {0}")]
    Unavailable(String),
    /// The write may have been applied, or may still be.
    #[error("the write may or may not have been applied: {0}")]
    Unknown(String),
    /// The entry was not sent, because an earlier entry failed.
    #[error("not sent, because the producer has stopped")]
    Stopped,
}

/// The classification of a failed attempt.
pub(crate) struct AttemptFailure {
    /// The call may succeed on another node, or on a later attempt.
    pub is_retryable: bool,
    pub may_have_applied: bool,
    pub cause: String,
}

impl AttemptFailure {
    pub fn from_status(status: &Status) -> Self {
        let outcome = status.metadata().get(OUTCOME);
        let is_retryable = match status.code() {
            Code::Unavailable | Code::Unknown => true,
            Code::Unimplemented | Code::Unauthenticated | Code::PermissionDenied => false,
            // A broken connection can have any code.
            _ => outcome.is_none(),
        };
        let may_have_applied = match outcome {
            Some(outcome) => outcome != NOT_APPLIED,
            None => {
                is_retryable && !iter_error_chain(status).any(|cause| cause.is::<ConnectError>())
            }
        };
        let message = if status.message().is_empty() {
            status.code().description()
        } else {
            status.message()
        };
        let cause =
            iter_error_chain(status).nth(1).map_or_else(|| message.into(), format_root_cause);
        Self { is_retryable, may_have_applied, cause }
    }
}

type DynError = dyn std::error::Error + 'static;

fn iter_error_chain(error: &DynError) -> impl Iterator<Item = &DynError> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// Returns the innermost error's message, because a transport's outer errors have little detail.
pub(crate) fn format_root_cause(error: &DynError) -> String {
    iter_error_chain(error).last().unwrap_or(error).to_string()
}
