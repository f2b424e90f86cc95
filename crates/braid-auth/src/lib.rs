//! Users, passwords and permissions: authenticates logins, and authorizes commands.
//!
//! The catalog stores the users. Each node caches them under a lease, so a node that is partitioned
//! from the catalog stops accepting a user that may have been deleted.

mod accounts;

mod error;
mod password;
mod principal;
mod throttle;
mod user_admin;

pub use accounts::{Accounts, DEFAULT_USER, Revocation, UserId};

pub use error::{AccessError, LoginError};
pub use password::Password;
pub use principal::Principal;
pub use throttle::{LoginSource, LoginThrottle};
pub use user_admin::{Rule, UserAdminError};
