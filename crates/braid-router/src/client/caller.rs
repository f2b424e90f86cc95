//! The identity that a client's requests are authorized as.

use std::sync::Arc;

use braid_auth::{Principal, Revocation, UserId};
use braid_cluster::Permission;
use braid_protocol::Key;
use bytes::Bytes;

use crate::error::Error;

/// The principal that requests run as. Its checks fail with [`Error::Denied`]. Cheap to clone.
/// `Caller::default()` is the default user.
#[derive(Clone, Default)]
pub struct Caller(pub(crate) Principal);

impl Caller {
    /// Creates the caller for a token that permits reading `streams` in database 0.
    pub fn from_token(streams: Vec<String>, issuer: Self) -> Self {
        Self(Principal::from_token(streams, issuer.0))
    }

    pub fn user_id(&self) -> Option<UserId> {
        self.0.user_id()
    }

    /// Returns `None` unless the caller is a catalog user.
    pub fn user_name(&self) -> Option<&Arc<str>> {
        self.0.user_name()
    }

    /// See [`Principal::wait_for_revocation`].
    pub fn wait_for_revocation(&self) -> impl Future<Output = Revocation> + Send + use<> {
        self.0.wait_for_revocation()
    }

    /// Checks `permission` for an operation that has no key.
    pub fn require_permission(&self, permission: Permission) -> Result<(), Error> {
        Ok(self.0.require_permission(permission)?)
    }

    /// Checks `permission`, which is read or write, for `key`.
    pub fn require_key_access(&self, permission: Permission, key: &Key) -> Result<(), Error> {
        Ok(self.0.require_key_access(permission, key)?)
    }

    /// See [`Principal::require_channel_access`].
    pub fn require_channel_access(
        &self,
        permission: Permission,
        channel: &Bytes,
        is_pattern: bool,
    ) -> Result<(), Error> {
        Ok(self.0.require_channel_access(permission, channel, is_pattern)?)
    }
}
