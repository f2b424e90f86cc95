//! Why a pub/sub request failed.

use crate::protocol::MAX_MESSAGE_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("no storage node is reachable; nothing was published")]
    Unreachable,
    #[error("a storage node did not reply; the message may or may not have been published")]
    Unknown,
    #[error("a message and its channel name may total at most {} MiB", MAX_MESSAGE_BYTES >> 20)]
    MessageTooLarge,
    #[error("this node's subscription memory limit has been reached")]
    TooManySubscriptions,
}
