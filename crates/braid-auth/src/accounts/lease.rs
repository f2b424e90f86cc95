//! The lease on this node's copy of the users.
//!
//! A node that is partitioned from the catalog cannot learn that a user was deleted. So it accepts
//! catalog users only while the catalog's leader has recently confirmed its copy.

use std::sync::{Arc, Weak};
use std::time::Duration;

use braid_cluster::Users;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};

use super::Accounts;

const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Renews the lease while the catalog has users. With no users, it sends no requests.
pub(super) async fn renew_lease(accounts: Weak<Accounts>, mut users: watch::Receiver<Arc<Users>>) {
    while users.wait_for(|users| !users.is_empty()).await.is_ok()
        && let Some(accounts) = accounts.upgrade()
    {
        let expiry = accounts.shards.confirm_catalog().await;
        if let Some(expiry) = expiry {
            accounts.refresh();
            accounts.lease_expiry.send_replace(expiry);
        }
        drop(accounts);
        sleep(if expiry.is_some() { RENEWAL_INTERVAL } else { RETRY_INTERVAL }).await;
    }
}

/// Revokes every account whenever the lease expires.
pub(super) async fn enforce_lease(accounts: Weak<Accounts>, mut expiry: watch::Receiver<Instant>) {
    while expiry.changed().await.is_ok() {
        let deadline = *expiry.borrow_and_update();
        match timeout_at(deadline, expiry.changed()).await {
            Ok(Ok(())) => expiry.mark_changed(),
            Ok(Err(_)) => return,
            Err(_) => accounts.upgrade().into_iter().for_each(|accounts| accounts.revoke_all()),
        }
    }
}
