//! The change notifications that applying a log entry produces.

use braid_protocol::KeyDigest;
use serde::{Deserialize, Serialize};

/// The keys whose blocked readers should retry.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ChangeNotifications {
    Keys(Vec<KeyDigest>),
    AllKeys,
}

impl Default for ChangeNotifications {
    fn default() -> Self {
        Self::Keys(Vec::new())
    }
}
