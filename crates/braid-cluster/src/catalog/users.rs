//! The user records stored in the catalog. The router interprets and enforces them.

use std::collections::{BTreeMap, BTreeSet};

use braid_protocol::Permission;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::CatalogChangeError;
use crate::encoding::encode_value;

/// The limit on all encoded users, because every catalog change sends them to every node.
const MAX_USERS_BYTES: usize = 1 << 20;

pub type Users = BTreeMap<String, User>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub is_enabled: bool,
    pub accepts_any_password: bool,
    /// Shared by all of the user's passwords, so that a login computes one hash.
    pub salt: [u8; 16],
    pub password_hashes: BTreeSet<[u8; 32]>,
    pub permissions: BTreeSet<Permission>,
    /// Glob patterns, which apply in every database.
    pub readable_keys: BTreeSet<Bytes>,
    pub writable_keys: BTreeSet<Bytes>,
    pub channels: BTreeSet<Bytes>,
}

/// A compare-and-swap of the user `name` from `old` to `new`. `None` means that it does not exist.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UserChange {
    pub name: String,
    pub old: Option<User>,
    pub new: Option<User>,
}

impl UserChange {
    pub(crate) fn apply(&self, users: &mut Users) -> Result<(), CatalogChangeError> {
        if ![&self.old, &self.new].map(Option::as_ref).contains(&users.get(&self.name)) {
            return Err(CatalogChangeError::Conflict);
        }
        match &self.new {
            Some(user) => users.insert(self.name.clone(), user.clone()),
            None => users.remove(&self.name),
        };
        if encode_value(users).len() > MAX_USERS_BYTES {
            let limit_mib = MAX_USERS_BYTES >> 20;
            return Err(CatalogChangeError::Rejected(format!(
                "the total size of all users exceeds the limit of {limit_mib} MiB"
            )));
        }
        Ok(())
    }
}
