//! Logins, and the administration of users.

use std::sync::Arc;

use braid_auth::{LoginError, LoginSource, Principal, Rule, UserAdminError, UserId};
use braid_cluster::Users;

use super::Router;
use super::cluster_admin::AdminError;
use crate::client::Caller;
use crate::error::Error;

impl From<UserAdminError> for AdminError {
    fn from(error: UserAdminError) -> Self {
        match error {
            UserAdminError::Denied(access_error) => Self::Denied(access_error.into()),
            UserAdminError::Catalog(catalog_error) => Self::Catalog(catalog_error),
        }
    }
}

impl Caller {
    /// Authenticates a user by name and password. `default_password` is the default user's
    /// password, if the node has one. Any other user requires `router`.
    pub async fn log_in(
        credentials: (&[u8], &[u8]),
        source: &LoginSource,
        default_password: Option<&str>,
        router: Option<&Router>,
    ) -> Result<Self, LoginError> {
        let accounts = router.map(|router| &*router.shared.accounts);
        Principal::log_in(credentials, source, default_password, accounts).await.map(Self)
    }
}

impl Router {
    /// Returns the user that issued a token, if that user may still issue tokens.
    pub async fn find_token_issuer(&self, id: UserId) -> Result<Caller, LoginError> {
        Principal::find_token_issuer(&self.shared.accounts, id).await.map(Caller)
    }

    /// Returns the catalog's users, which exclude the default user.
    pub async fn list_users(&self) -> Result<Arc<Users>, Error> {
        Ok(self.shared.accounts.list_users(&self.caller.0).await?)
    }

    /// Applies `rules` atomically, and creates the user if it does not exist.
    pub async fn set_user(&self, name: &[u8], rules: &[Rule]) -> Result<(), AdminError> {
        let timeout = self.request_timeout().duration();
        Ok(self.shared.accounts.set_user(&self.caller.0, name, rules, timeout).await?)
    }

    /// Returns whether the user existed.
    pub async fn remove_user(&self, name: &[u8]) -> Result<bool, AdminError> {
        let timeout = self.request_timeout().duration();
        Ok(self.shared.accounts.remove_user(&self.caller.0, name, timeout).await?)
    }
}
