//! Error replies. The error code (the first word) is chosen by how client libraries react to it.

use braid_protocol::CommandError;
use braid_router::{AdminError, CatalogChangeError, Error, LoginError};
use bytes::Bytes;

/// The maximum amount of client input that Redis quotes in an error message.
const MAX_QUOTED_BYTES: usize = 128;

#[derive(Clone, Debug)]
pub struct ErrorReply {
    pub code: &'static str,
    pub message: Bytes,
}

impl ErrorReply {
    pub fn new(code: &'static str, message: impl Into<Bytes>) -> Self {
        Self { code, message: message.into() }
    }

    pub fn from_message(message: impl Into<Bytes>) -> Self {
        Self::new("ERR", message)
    }

    /// Whether client libraries retry the command automatically.
    pub fn is_retryable(&self) -> bool {
        matches!(self.code, "CLUSTERDOWN" | "TRYAGAIN")
    }

    /// Whether the command timed out waiting for a shard, a lock or memory.
    pub fn is_timeout(&self) -> bool {
        self.is_retryable() || self.code == "UNKNOWN"
    }
}

impl From<CommandError> for ErrorReply {
    fn from(error: CommandError) -> Self {
        Self::new(error.code.as_str(), error.message)
    }
}

impl From<Error> for ErrorReply {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Rejected(error) => return error.into(),
            // Clients retry on this code, so it is used only if nothing was applied.
            Error::Unavailable(_) => "CLUSTERDOWN",
            Error::Locked | Error::Busy | Error::EarlierCommandTimedOut => "TRYAGAIN",
            Error::Unknown(_) | Error::PartlyLocked => "UNKNOWN",
            Error::Denied(_) => "NOPERM",
            _ => "ERR",
        };
        Self::new(code, error.to_string())
    }
}

impl From<AdminError> for ErrorReply {
    fn from(error: AdminError) -> Self {
        match error {
            AdminError::Denied(error) => error.into(),
            AdminError::Catalog(CatalogChangeError::Unconfirmed) => {
                Self::new("UNKNOWN", error.to_string())
            }
            AdminError::Catalog(_) => Self::from_message(error.to_string()),
        }
    }
}

impl From<LoginError> for ErrorReply {
    fn from(error: LoginError) -> Self {
        let code = if error == LoginError::InvalidCredentials { "WRONGPASS" } else { "TRYAGAIN" };
        Self::new(code, error.to_string())
    }
}

impl From<braid_pubsub::Error> for ErrorReply {
    fn from(error: braid_pubsub::Error) -> Self {
        let code = match error {
            braid_pubsub::Error::Unreachable => "CLUSTERDOWN",
            braid_pubsub::Error::Unknown => "UNKNOWN",
            _ => "ERR",
        };
        Self::new(code, error.to_string())
    }
}

/// Builds the `EXECABORT` reply for an `EXEC` that ran no command because of `cause`.
pub fn build_exec_abort_error(cause: &ErrorReply) -> ErrorReply {
    let code = if cause.code == "ERR" { String::new() } else { format!("{} ", cause.code) };
    let reason = [b"Transaction discarded because of: ", code.as_bytes(), &cause.message];
    ErrorReply::new("EXECABORT", reason.concat())
}

pub fn build_syntax_error() -> CommandError {
    CommandError::from_message("syntax error")
}

pub fn build_arity_error(command: &str) -> CommandError {
    CommandError::from_message(format!("wrong number of arguments for '{command}' command"))
}

/// Builds an error that quotes the client's `text`. Like Redis, strips trailing line breaks.
pub fn build_error_with_client_text(prefix: &str, text: &[u8], suffix: &str) -> CommandError {
    let mut message = [prefix.as_bytes(), truncate_at_nul(text), suffix.as_bytes()].concat();
    while message.pop_if(|byte| matches!(byte, b'\r' | b'\n')).is_some() {}
    CommandError::from_message(message)
}

pub fn build_unknown_command_error<'a>(
    name: &[u8],
    args: impl Iterator<Item = &'a [u8]>,
) -> CommandError {
    let mut quoted = Vec::new();
    for arg in args {
        let Some(remaining_bytes @ 1..) = MAX_QUOTED_BYTES.checked_sub(quoted.len()) else { break };
        quoted.extend([b"'", truncate_text(arg, remaining_bytes), b"' "].concat());
    }
    let separator: &[u8] = if quoted.is_empty() { b"'" } else { b"', with args beginning with: " };
    CommandError::from_message(
        [b"unknown command '", truncate_text(name, MAX_QUOTED_BYTES), separator, &quoted].concat(),
    )
}

/// Builds an error for the subcommand `raw_name` of `parent`, starting with `message`.
pub fn build_subcommand_error(message: &str, raw_name: &[u8], parent: &str) -> CommandError {
    let hint = format!("'. Try {} HELP.", parent.to_ascii_uppercase());
    build_error_with_client_text(
        &format!("{message} '"),
        truncate_text(raw_name, MAX_QUOTED_BYTES),
        &hint,
    )
}

fn truncate_text(text: &[u8], max_bytes: usize) -> &[u8] {
    truncate_at_nul(&text[..text.len().min(max_bytes)])
}

fn truncate_at_nul(text: &[u8]) -> &[u8] {
    &text[..memchr::memchr(0, text).unwrap_or(text.len())]
}
