//! The state that a leader keeps in memory only.

use std::collections::BTreeMap;

use crate::rows::Timestamp;
use crate::rows::objects::ObjectId;

/// Unreplicated state that queries update on the leader: each consumer's last empty poll.
#[derive(Debug, Default)]
pub(crate) struct VolatileState {
    /// Keyed by the consumer group and the hash of the consumer name.
    pub last_poll_times: BTreeMap<(ObjectId, u128), Timestamp>,
}
