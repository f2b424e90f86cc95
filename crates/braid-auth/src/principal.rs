//! An authenticated identity, and the checks of its permissions.

use std::sync::Arc;

use braid_cluster::{Permission, User};
use braid_protocol::{CommandProperties, Key, Reply, matches_glob};
use bytes::Bytes;

use crate::accounts::{Account, Accounts, DEFAULT_USER, Revocation, UserId};
use crate::error::{AccessError, LoginError};
use crate::password::Password;
use crate::throttle::LoginSource;

/// The identity that requests run as. Cheap to clone. `Principal::default()` is the default user.
#[derive(Clone, Default)]
pub struct Principal(PrincipalKind);

#[derive(Clone, Default)]
enum PrincipalKind {
    #[default]
    DefaultUser,
    User(Arc<Account>),
    Token(Arc<TokenScope>),
}

struct TokenScope {
    streams: Vec<String>,
    /// The token's access is limited to the issuer's current access.
    issuer: Principal,
}

impl Principal {
    /// Authenticates the user `name`. `default_password` is the default user's password, if the
    /// node has one. Any other user requires `accounts`.
    pub async fn log_in(
        (name, password): (&[u8], &[u8]),
        source: &LoginSource,
        default_password: Option<&str>,
        accounts: Option<&Accounts>,
    ) -> Result<Self, LoginError> {
        let password = Password::new(password);
        if name == DEFAULT_USER.as_bytes() {
            let Some(expected_password) = default_password else { return Ok(Self::default()) };
            let verification = async {
                password
                    .matches(&Password::new(expected_password.as_bytes()))
                    .then_some(())
                    .ok_or(LoginError::InvalidCredentials)
            };
            Box::pin(source.verify_login(Some(DEFAULT_USER.into()), password, verification))
                .await?;
            return Ok(Self::default());
        }
        // No user has an empty name, so invalid UTF-8 fails like any unknown user.
        let name = str::from_utf8(name).unwrap_or_default();
        let accounts = accounts.ok_or(LoginError::Busy)?;
        Ok(Self(PrincipalKind::User(Box::pin(accounts.log_in(name, password, source)).await?)))
    }

    /// Returns the user that issued a token, if that user may still issue tokens.
    pub async fn find_token_issuer(accounts: &Accounts, id: UserId) -> Result<Self, LoginError> {
        let account = Box::pin(accounts.find_by_id(id)).await?;
        let issuer = account.map(|account| Self(PrincipalKind::User(account)));
        issuer
            .filter(|it| it.require_permission(Permission::Admin).is_ok())
            .ok_or(LoginError::TokenRevoked)
    }

    /// Creates the principal for a token that permits reading `streams` in database 0.
    pub fn from_token(streams: Vec<String>, issuer: Self) -> Self {
        Self(PrincipalKind::Token(Arc::new(TokenScope { streams, issuer })))
    }

    /// The account of the catalog user, or for a token that of its issuer.
    fn account(&self) -> Option<&Arc<Account>> {
        match &self.0 {
            PrincipalKind::DefaultUser => None,
            PrincipalKind::User(account) => Some(account),
            PrincipalKind::Token(scope) => scope.issuer.account(),
        }
    }

    /// The default user passes every check.
    #[inline]
    pub fn is_default_user(&self) -> bool {
        matches!(self.0, PrincipalKind::DefaultUser)
    }

    pub fn user_id(&self) -> Option<UserId> {
        self.account().map(|account| account.id)
    }

    /// Returns `None` unless the principal is a catalog user.
    pub fn user_name(&self) -> Option<&Arc<str>> {
        if let PrincipalKind::User(account) = &self.0 { Some(&account.name) } else { None }
    }

    /// Resolves when the principal's account is revoked. Its open connections must then close, and
    /// all of its further requests are rejected.
    pub fn wait_for_revocation(&self) -> impl Future<Output = Revocation> + Send + use<> {
        // Boxed, so that the future stays small for the many readers that have no account.
        let revocation_future = self.account().cloned().map(|account| {
            Box::pin(async move {
                account.revocation_token.cancelled().await;
                account.revocation.get().copied().unwrap_or(Revocation::UserChanged)
            })
        });
        async move {
            match revocation_future {
                Some(revocation_future) => revocation_future.await,
                None => std::future::pending().await,
            }
        }
    }

    /// Checks `permission` for an operation that has no key.
    pub fn require_permission(&self, permission: Permission) -> Result<(), AccessError> {
        self.check_access(permission, |_, _| Ok(()))
    }

    /// The cluster status contains no keys, so the read permission is enough for monitoring.
    pub fn require_status_access(&self) -> Result<(), AccessError> {
        self.require_permission(Permission::Admin)
            .or_else(|_| self.require_permission(Permission::Read))
    }

    /// Checks `permission`, which is read or write, for `key`.
    pub fn require_key_access(&self, permission: Permission, key: &Key) -> Result<(), AccessError> {
        if let (PrincipalKind::Token(scope), Permission::Read) = (&self.0, permission) {
            let is_in_scope =
                key.db == 0 && scope.streams.iter().any(|it| *it.as_bytes() == key.name);
            is_in_scope.then_some(()).ok_or(AccessError::OutsideTokenScope)?;
            // The issuer's own error would disclose its user name to the token holder.
            return scope
                .issuer
                .require_key_access(permission, key)
                .map_err(|_| AccessError::IssuerDenied);
        }
        self.check_access(permission, |name, user| {
            let patterns = if permission == Permission::Read {
                &user.readable_keys
            } else {
                &user.writable_keys
            };
            let is_match = patterns.iter().any(|pattern| matches_glob(pattern, &key.name));
            is_match
                .then_some(())
                .ok_or_else(|| AccessError::KeyDenied(name.clone(), permission, key.name.clone()))
        })
    }

    /// The read permission allows subscribing. A pattern is allowed only if the user was granted
    /// exactly that pattern or `*`, since one glob can match another and still cover less.
    pub fn require_channel_access(
        &self,
        permission: Permission,
        channel: &Bytes,
        is_pattern: bool,
    ) -> Result<(), AccessError> {
        self.check_access(permission, |name, user| {
            let is_match = user.channels.iter().any(|granted_pattern| match is_pattern {
                true => granted_pattern == channel || granted_pattern == "*",
                false => matches_glob(granted_pattern, channel),
            });
            is_match
                .then_some(())
                .ok_or_else(|| AccessError::ChannelDenied(name.clone(), channel.clone()))
        })
    }

    /// Checks every permission that a command with these `properties` requires.
    pub fn authorize_command(&self, properties: &CommandProperties<'_>) -> Result<(), AccessError> {
        properties.iter_required_permissions().try_for_each(|(permission, key)| match key {
            Some(key) => self.require_key_access(permission, key),
            None => self.require_permission(permission),
        })
    }

    /// Removes the keys that the principal may not read from the listing in `reply`.
    pub fn filter_readable_keys(&self, reply: &mut Reply) {
        if let Reply::Scanned { names, .. } | Reply::Strings(names) = reply {
            names.retain(|name| {
                self.require_key_access(Permission::Read, &Key::new(0, name.clone())).is_ok()
            });
        }
    }

    fn check_access(
        &self,
        permission: Permission,
        check_scope: impl FnOnce(&Arc<str>, &User) -> Result<(), AccessError>,
    ) -> Result<(), AccessError> {
        let account = match &self.0 {
            PrincipalKind::DefaultUser => return Ok(()),
            PrincipalKind::Token(_) => return Err(AccessError::TokenReadOnly),
            PrincipalKind::User(account) => account,
        };
        let (name, user) = (&account.name, account.user.read());
        if account.revocation_token.is_cancelled() {
            return Err(AccessError::Revoked(name.clone()));
        }
        if !user.permissions.contains(&permission) {
            return Err(AccessError::MissingPermission(name.clone(), permission));
        }
        check_scope(name, &user)
    }
}
