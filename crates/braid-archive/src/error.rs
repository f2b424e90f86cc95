//! Defines the errors of an export or import.

use std::io;

use crate::Blob;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("line {line}: {cause}")]
    InvalidLine { line: u64, cause: String },
    #[error("the archive is truncated after line {0}")]
    Truncated(u64),
    /// A key could not be read or built. `line` is its line number, if the source is an archive.
    #[error("{}key {key}: {cause}", line.map(|line| format!("line {line}, ")).unwrap_or_default())]
    Key { line: Option<u64>, key: Blob, cause: String },
    /// An error reply from the server, or another reason why a key was rejected.
    #[error("{0}")]
    Rejected(String),
    #[error("cannot communicate with {server}: {cause}")]
    Connection { server: String, cause: String },
    #[error("unexpected reply (expected the format of Braid or Redis 8.8): {0}")]
    UnexpectedReply(String),
    #[error("{0}")]
    InvalidAddress(&'static str),
    #[error("the operation was interrupted")]
    Interrupted,
    /// Stored as text, because each object store error already includes its causes.
    #[error("{0}")]
    Storage(String),
}

impl Error {
    /// Whether the server reported that the key no longer exists, or has another type.
    pub(crate) fn is_key_changed(&self) -> bool {
        matches!(self, Self::Rejected(message) if message == "ERR no such key" || message.starts_with("WRONGTYPE "))
    }

    /// Adds `line` and `key` to an error that is specific to a key.
    pub(crate) fn with_key(self, line: Option<u64>, key: &Blob) -> Self {
        match self {
            Self::Rejected(_) | Self::UnexpectedReply(_) => {
                Self::Key { line, key: key.clone(), cause: self.to_string() }
            }
            other => other,
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Storage(error.to_string())
    }
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        Self::Storage(error.to_string())
    }
}

impl From<object_store::path::Error> for Error {
    fn from(error: object_store::path::Error) -> Self {
        Self::Storage(error.to_string())
    }
}

impl From<redis::ParsingError> for Error {
    fn from(error: redis::ParsingError) -> Self {
        Self::UnexpectedReply(format!("{:.200}", error.to_string()))
    }
}
