//! This node's cache of the catalog's users as accounts, and login against them.
//!
//! Invariant: an account's access only grows. If a user loses any access, its account is revoked
//! and the next login creates a new one.

mod lease;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use braid_cluster::{Shards, User, Users};
use parking_lot::{Mutex, RwLock};
use sha2::{Digest, Sha256};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use crate::error::LoginError;
use crate::password::Password;
use crate::throttle::LoginSource;

/// How long a login waits for the permit to compute a password hash.
const HASH_PERMIT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a login waits for an expired lease to be renewed, for example after startup.
const LEASE_WAIT_TIMEOUT: Duration = Duration::from_secs(3);

/// The user whose password `--password-file` sets. It has all permissions, and is not stored in
/// the catalog.
pub const DEFAULT_USER: &str = "default";

/// Why a principal's open connections must be closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Revocation {
    /// The user was deleted or disabled, or lost a permission, a pattern or a password.
    UserChanged,
    /// The lease expired, so this node cannot detect changes to the user.
    CatalogUnreachable,
}

/// An opaque identifier of a user, stable from its creation to its deletion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UserId(pub u128);

impl UserId {
    /// Derives the ID from the user's salt, which is generated at creation and never changes.
    fn from_user(user: &User) -> Self {
        let digest = Sha256::digest(user.salt);
        Self(u128::from_be_bytes(std::array::from_fn(|index| digest[index])))
    }
}

pub(crate) struct Account {
    pub name: Arc<str>,
    pub id: UserId,
    pub user: RwLock<User>,
    pub revocation_token: CancellationToken,
    /// Set before `revocation_token` is cancelled.
    pub revocation: OnceLock<Revocation>,
    /// The passwords that this node has verified, keyed by their stored hashes.
    verified_passwords: Mutex<BTreeMap<[u8; 32], Password>>,
}

/// A node has one.
pub struct Accounts {
    pub(crate) shards: Arc<dyn Shards>,
    by_name: Mutex<BTreeMap<Arc<str>, Arc<Account>>>,
    /// Allows one hash at a time, which bounds the memory and CPU that password guesses can use.
    hash_permits: Arc<Semaphore>,
    /// The time until which this node's copy of the users is valid.
    lease_expiry: watch::Sender<Instant>,
}

impl Accounts {
    /// Starts the tasks that follow the catalog's users. They end when the result is dropped.
    pub fn start(shards: Arc<dyn Shards>) -> Arc<Self> {
        let mut users = shards.subscribe_users();
        let hash_permits = Arc::new(Semaphore::new(1));
        let (lease_expiry, expiry_changes) = watch::channel(Instant::now());
        let accounts =
            Arc::new(Self { shards, by_name: Mutex::default(), hash_permits, lease_expiry });
        let weak_accounts = Arc::downgrade(&accounts);
        tokio::spawn(lease::renew_lease(weak_accounts.clone(), users.clone()));
        tokio::spawn(lease::enforce_lease(weak_accounts.clone(), expiry_changes));
        tokio::spawn(async move {
            while users.changed().await.is_ok()
                && let Some(accounts) = weak_accounts.upgrade()
            {
                accounts.refresh();
            }
        });
        accounts
    }

    /// Reconciles the accounts with this node's copy of the catalog.
    pub(crate) fn refresh(&self) {
        let mut by_name = self.by_name.lock();
        reconcile_accounts(&mut by_name, &self.shards.subscribe_users().borrow());
    }

    /// Whether the lease is valid, or unnecessary because the catalog has no users.
    pub fn is_current(&self) -> bool {
        Instant::now() < *self.lease_expiry.borrow()
            || self.shards.subscribe_users().borrow().is_empty()
    }

    fn revoke_all(&self) {
        let accounts = std::mem::take(&mut *self.by_name.lock());
        if !accounts.is_empty() {
            tracing::warn!("the catalog is unreachable; closing its users' connections");
        }
        accounts.values().for_each(|account| account.revoke(Revocation::CatalogUnreachable));
    }

    async fn wait_until_current(&self) -> Result<(), LoginError> {
        self.shards.wait_for_latest_catalog().await;
        if self.is_current() {
            return Ok(());
        }
        let mut expiry = self.lease_expiry.subscribe();
        let renewal = expiry.wait_for(|&expiry| Instant::now() < expiry);
        let is_renewed = timeout(LEASE_WAIT_TIMEOUT, renewal).await.is_ok();
        is_renewed.then_some(()).ok_or(LoginError::CatalogUnreachable)
    }

    pub(crate) async fn log_in(
        &self,
        name: &str,
        password: Password,
        source: &LoginSource,
    ) -> Result<Arc<Account>, LoginError> {
        self.wait_until_current().await?;
        let account = self.get_or_create_account(name)?;
        let verification = async {
            let account = account.as_ref().ok_or(LoginError::InvalidCredentials)?;
            let is_match = match account.check_cached_password(&password) {
                Some(is_match) => is_match,
                None => self.verify_password_hash(account, password).await?,
            };
            is_match.then_some(()).ok_or(LoginError::InvalidCredentials)
        };
        source
            .verify_login(account.as_ref().map(|it| it.name.clone()), password, verification)
            .await?;
        account.ok_or(LoginError::InvalidCredentials)
    }

    /// Returns `None` if the user has been deleted or disabled.
    pub(crate) async fn find_by_id(&self, id: UserId) -> Result<Option<Arc<Account>>, LoginError> {
        self.wait_until_current().await?;
        let cached_account = self.by_name.lock().values().find(|it| it.id == id).cloned();
        let users = self.shards.subscribe_users().borrow().clone();
        let name = cached_account.as_ref().map(|account| &*account.name).or_else(|| {
            users.iter().find(|(_, user)| UserId::from_user(user) == id).map(|(name, _)| &**name)
        });
        let Some(name) = name else { return Ok(None) };
        Ok(self.get_or_create_account(name)?.filter(|account| account.id == id))
    }

    fn get_or_create_account(&self, name: &str) -> Result<Option<Arc<Account>>, LoginError> {
        let mut by_name = self.by_name.lock();
        // Checked under the lock, so that no account is created just after `revoke_all`.
        if !self.is_current() {
            return Err(LoginError::CatalogUnreachable);
        }
        let users = self.shards.subscribe_users().borrow().clone();
        let Some(user) = users.get(name).filter(|user| user.is_enabled) else { return Ok(None) };
        if by_name.get(name).is_some_and(|account| *account.user.read() != *user) {
            reconcile_accounts(&mut by_name, &users);
        }
        if let Some(account) = by_name.get(name) {
            return Ok(Some(account.clone()));
        }
        let account = Arc::new(Account {
            name: name.into(),
            id: UserId::from_user(user),
            user: user.clone().into(),
            revocation_token: CancellationToken::new(),
            revocation: OnceLock::new(),
            verified_passwords: Mutex::default(),
        });
        by_name.insert(account.name.clone(), account.clone());
        Ok(Some(account))
    }

    async fn verify_password_hash(
        &self,
        account: &Arc<Account>,
        password: Password,
    ) -> Result<bool, LoginError> {
        let permit = self.acquire_hash_permit().await.ok_or(LoginError::Busy)?;
        // Of concurrent logins with the same password, only the first computes the hash.
        if let Some(is_match) = account.check_cached_password(&password) {
            return Ok(is_match);
        }
        let account = account.clone();
        let hash_task = tokio::task::spawn_blocking(move || {
            let (salt, _permit) = (account.user.read().salt, permit);
            let hash = password.hash(&salt);
            let is_match = account.user.read().password_hashes.contains(&hash);
            account.verified_passwords.lock().extend(is_match.then_some((hash, password)));
            is_match
        });
        hash_task.await.map_err(|_| LoginError::Busy)
    }

    /// Acquires the permit to compute password hashes. Returns `None` on timeout.
    pub(crate) async fn acquire_hash_permit(&self) -> Option<OwnedSemaphorePermit> {
        timeout(HASH_PERMIT_TIMEOUT, self.hash_permits.clone().acquire_owned()).await.ok()?.ok()
    }
}

impl Account {
    fn revoke(&self, revocation: Revocation) {
        self.revocation.get_or_init(|| revocation);
        self.revocation_token.cancel();
    }

    /// Whether `password` is correct, or `None` if that requires computing its hash.
    fn check_cached_password(&self, password: &Password) -> Option<bool> {
        let (user, verified_passwords) = (self.user.read(), self.verified_passwords.lock());
        let is_match =
            user.accepts_any_password || verified_passwords.values().any(|it| it.matches(password));
        (is_match || verified_passwords.len() == user.password_hashes.len()).then_some(is_match)
    }
}

fn reconcile_accounts(accounts: &mut BTreeMap<Arc<str>, Arc<Account>>, users: &Users) {
    accounts.retain(|name, account| {
        let mut cached_user = account.user.write();
        let updated_user = users.get(&**name).filter(|user| is_access_superset(user, &cached_user));
        match updated_user {
            Some(user) => cached_user.clone_from(user),
            None => account.revoke(Revocation::UserChanged),
        }
        updated_user.is_some()
    });
}

fn is_access_superset(new_user: &User, old_user: &User) -> bool {
    new_user.is_enabled
        && new_user.salt == old_user.salt
        && new_user.accepts_any_password >= old_user.accepts_any_password
        && new_user.password_hashes.is_superset(&old_user.password_hashes)
        && new_user.permissions.is_superset(&old_user.permissions)
        && new_user.readable_keys.is_superset(&old_user.readable_keys)
        && new_user.writable_keys.is_superset(&old_user.writable_keys)
        && new_user.channels.is_superset(&old_user.channels)
}
