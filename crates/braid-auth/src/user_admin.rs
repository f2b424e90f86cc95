//! Creates, updates and deletes users.

use std::sync::Arc;
use std::time::Duration;

use braid_cluster::{CatalogChange, CatalogChangeError, Permission, User, UserChange, Users};
use bytes::Bytes;
use tokio::time::timeout;

use crate::accounts::{Accounts, DEFAULT_USER};
use crate::error::AccessError;
use crate::password::Password;
use crate::principal::Principal;

const MAX_NAME_BYTES: usize = 128;
const MAX_PASSWORDS: usize = 8;
/// Limits a user's patterns in total, because every key of every command is matched against them.
const MAX_PATTERN_BYTES: usize = 16 << 10;
/// How many times a change is attempted when it conflicts with concurrent changes.
const MAX_ATTEMPTS: usize = 8;

/// One change to a user. A new user is disabled, and has no passwords, permissions or patterns.
#[derive(Clone)]
pub enum Rule {
    Enable(bool),
    AddPassword(Password),
    RemovePassword(Password),
    /// Removes every password.
    ResetPasswords {
        accepts_any_password: bool,
    },
    Grant(Permission),
    Revoke(Permission),
    ReadableKeys(Bytes),
    WritableKeys(Bytes),
    ResetKeys,
    Channels(Bytes),
    ResetChannels,
}

/// Why the catalog was not changed.
#[derive(Debug, thiserror::Error)]
pub enum UserAdminError {
    #[error(transparent)]
    Denied(#[from] AccessError),
    #[error(transparent)]
    Catalog(#[from] CatalogChangeError),
}

fn build_rejection_error(reason: impl Into<String>) -> UserAdminError {
    CatalogChangeError::Rejected(reason.into()).into()
}

/// Each method requires that `admin` has the admin permission.
impl Accounts {
    /// Returns the catalog's users, which exclude the default user.
    pub async fn list_users(&self, admin: &Principal) -> Result<Arc<Users>, AccessError> {
        admin.require_permission(Permission::Admin)?;
        self.shards.wait_for_latest_catalog().await;
        Ok(self.shards.subscribe_users().borrow().clone())
    }

    /// Applies `rules` atomically, and creates the user if it does not exist.
    pub async fn set_user(
        &self,
        admin: &Principal,
        name: &[u8],
        rules: &[Rule],
        proposal_timeout: Duration,
    ) -> Result<(), UserAdminError> {
        // The salt is generated once, so a retry of an attempt that was applied is identical to it.
        let initial_user = User { salt: rand::random(), ..User::default() };
        let build_updated_user = async |old_user: Option<User>| {
            let busy_error = || {
                build_rejection_error(
                    "timed out waiting for other password hashes on this node; try again",
                )
            };
            let permit = self.acquire_hash_permit().await.ok_or_else(busy_error)?;
            let (user, rules) = (old_user.unwrap_or_else(|| initial_user.clone()), rules.to_vec());
            let update_task =
                tokio::task::spawn_blocking(move || (apply_rules(user, rules), permit));
            update_task.await.map_err(|_| busy_error())?.0.map(Some)
        };
        let name = validate_user_name(name)?;
        for _ in 0..MAX_ATTEMPTS {
            let old_user = self.list_users(admin).await?.get(name).cloned();
            if self
                .replace_user(
                    name,
                    old_user.clone(),
                    build_updated_user(old_user).await?,
                    proposal_timeout,
                )
                .await?
            {
                return Ok(());
            }
        }
        Err(CatalogChangeError::Conflict.into())
    }

    /// Returns whether the user existed.
    pub async fn remove_user(
        &self,
        admin: &Principal,
        name: &[u8],
        proposal_timeout: Duration,
    ) -> Result<bool, UserAdminError> {
        let name = validate_user_name(name)?;
        for _ in 0..MAX_ATTEMPTS {
            let old_user = self.list_users(admin).await?.get(name).cloned();
            if self.replace_user(name, old_user.clone(), None, proposal_timeout).await? {
                return Ok(old_user.is_some());
            }
        }
        Err(CatalogChangeError::Conflict.into())
    }

    /// Compare-and-swap. Returns false if the stored user no longer equals `old_user`.
    async fn replace_user(
        &self,
        name: &str,
        old_user: Option<User>,
        new_user: Option<User>,
        proposal_timeout: Duration,
    ) -> Result<bool, UserAdminError> {
        let change = Box::new(UserChange { name: name.to_owned(), old: old_user, new: new_user });
        let proposal = self.shards.change_catalog(CatalogChange::User(change));
        let result = timeout(proposal_timeout, proposal).await;
        let result = result.unwrap_or(Err(CatalogChangeError::Unconfirmed));
        self.refresh();
        if result == Err(CatalogChangeError::Conflict) {
            Ok(false)
        } else {
            Ok(result.map(|()| true)?)
        }
    }
}

fn validate_user_name(name: &[u8]) -> Result<&str, UserAdminError> {
    // In HTTP Basic authentication, a colon ends the user name.
    let has_valid_characters =
        |name: &&str| name.bytes().all(|byte| byte.is_ascii_graphic() && byte != b':');
    let name = str::from_utf8(name).ok().filter(has_valid_characters);
    match name.filter(|name| (1..=MAX_NAME_BYTES).contains(&name.len())) {
        Some(DEFAULT_USER) => Err(build_rejection_error(
            "the default user cannot be changed: --password-file sets its password",
        )),
        Some(name) => Ok(name),
        None => Err(build_rejection_error(format!(
            "a user name must be 1 to {MAX_NAME_BYTES} ASCII characters, without spaces or colons"
        ))),
    }
}

fn apply_rules(mut user: User, rules: Vec<Rule>) -> Result<User, UserAdminError> {
    let too_many_passwords_error =
        || build_rejection_error(format!("a user may have at most {MAX_PASSWORDS} passwords"));
    let needs_hash = |rule: &&Rule| matches!(rule, Rule::AddPassword(_) | Rule::RemovePassword(_));
    if rules.iter().filter(needs_hash).count() > 2 * MAX_PASSWORDS {
        return Err(too_many_passwords_error());
    }
    for rule in rules {
        match rule {
            Rule::Enable(is_enabled) => user.is_enabled = is_enabled,
            Rule::AddPassword(password) => {
                user.password_hashes.insert(password.hash(&user.salt));
                user.accepts_any_password = false;
            }
            Rule::RemovePassword(password) => {
                if !user.password_hashes.remove(&password.hash(&user.salt)) {
                    return Err(build_rejection_error("the user has no such password to remove"));
                }
            }
            Rule::ResetPasswords { accepts_any_password } => {
                user.password_hashes.clear();
                user.accepts_any_password = accepts_any_password;
            }
            Rule::Grant(permission) => _ = user.permissions.insert(permission),
            Rule::Revoke(permission) => _ = user.permissions.remove(&permission),
            Rule::ReadableKeys(pattern) => _ = user.readable_keys.insert(pattern),
            Rule::WritableKeys(pattern) => _ = user.writable_keys.insert(pattern),
            Rule::ResetKeys => (user.readable_keys, user.writable_keys) = Default::default(),
            Rule::Channels(pattern) => _ = user.channels.insert(pattern),
            Rule::ResetChannels => user.channels.clear(),
        }
    }
    let patterns = user.readable_keys.union(&user.writable_keys).chain(&user.channels);
    if patterns.map(|pattern| pattern.len() + 1).sum::<usize>() > MAX_PATTERN_BYTES {
        let limit_kib = MAX_PATTERN_BYTES >> 10;
        return Err(build_rejection_error(format!(
            "the total size of the user's patterns exceeds the limit of {limit_kib} KiB"
        )));
    }
    if user.password_hashes.len() > MAX_PASSWORDS {
        Err(too_many_passwords_error())
    } else {
        Ok(user)
    }
}
