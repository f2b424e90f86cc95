//! A request's authenticated caller, and the events that end its access.

use braid_protocol::Key;
use braid_router::{Caller, Permission, Revocation};
use futures_util::future::OptionFuture;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::error::Error;

/// Attached to every authenticated request as an extension.
#[derive(Clone, Default)]
pub struct AuthContext {
    pub caller: Caller,
    /// When the token expires, if the request used one.
    expires_at: Option<Instant>,
    shutdown: Option<CancellationToken>,
}

/// The reason why an open call or a live reader must be terminated.
#[derive(Clone, Copy)]
pub enum TerminationReason {
    TokenExpired,
    Revoked(Revocation),
    Shutdown,
}

impl TerminationReason {
    pub fn message(self) -> &'static str {
        match self {
            Self::TokenExpired => "the token has expired",
            Self::Revoked(Revocation::UserChanged) => "the user has been changed",
            Self::Revoked(Revocation::CatalogUnreachable) => "this node cannot reach the catalog",
            Self::Shutdown => "draining",
        }
    }

    /// Whether the same credentials may succeed on another node, or on a later retry.
    pub fn is_temporary(self) -> bool {
        matches!(self, Self::Shutdown | Self::Revoked(Revocation::CatalogUnreachable))
    }
}

impl AuthContext {
    pub(super) fn new(caller: Caller, expires_at: Option<Instant>) -> Self {
        Self { caller, expires_at, shutdown: None }
    }

    /// Makes `shutdown` a reason for termination.
    pub(crate) fn with_shutdown(self, shutdown: CancellationToken) -> Self {
        Self { shutdown: Some(shutdown), ..self }
    }

    /// Returns the key of `stream`, or fails if the caller lacks permission to read it.
    pub(crate) fn authorize_read(&self, stream: &str) -> Result<Key, Error> {
        let key = Key::new(0, stream.to_owned());
        self.caller.require_key_access(Permission::Read, &key)?;
        Ok(key)
    }

    pub fn wait_for_termination(&self) -> impl Future<Output = TerminationReason> + use<> {
        let (expires_at, revoked, shutdown) =
            (self.expires_at, self.caller.wait_for_revocation(), self.shutdown.clone());
        async move {
            let expiry = OptionFuture::from(expires_at.map(sleep_until));
            let shutdown = OptionFuture::from(shutdown.map(CancellationToken::cancelled_owned));
            tokio::select! {
                biased;
                Some(()) = expiry => TerminationReason::TokenExpired,
                revocation = revoked => TerminationReason::Revoked(revocation),
                Some(()) = shutdown => TerminationReason::Shutdown,
            }
        }
    }
}
