//! Detects a log conflict caused by a rollback that no peer noticed.
//!
//! Invariant: a replica never truncates an entry that it knows is committed. Raft guarantees that
//! every later leader has the entry, and openraft relies on that without checking it.

use parking_lot::Mutex;

use super::ReplicaState;
use crate::FatalError;
use crate::encoding::decode_value;
use crate::messages::raft_types::{LogId, Vote};

/// The last entry that a replica knows to be committed.
#[derive(Default)]
pub(crate) struct LastCommitted(Mutex<Option<LogId>>);

impl LastCommitted {
    pub(super) fn advance(&self, log_id: Option<LogId>) {
        let mut last_log_id = self.0.lock();
        *last_log_id = log_id.max(*last_log_id);
    }
}

/// Whether both IDs can be in one log, where terms never decrease and each index has one entry.
fn can_share_log(first: LogId, second: LogId) -> bool {
    first.index.cmp(&second.index) == first.cmp(&second)
}

impl ReplicaState {
    /// Fails if the leader with `vote`, whose log has `log_ids`, lacks a committed entry.
    pub fn check_leader_log(
        &self,
        vote: Vote,
        log_ids: impl IntoIterator<Item = LogId>,
    ) -> Result<(), FatalError> {
        let Some(committed) = *self.last_committed.0.lock() else { return Ok(()) };
        let conflict = log_ids.into_iter().find(|&log_id| !can_share_log(committed, log_id));
        let Some(conflict) = conflict else { return Ok(()) };
        // A stale leader may have conflicting entries, but Raft rejects it by its `vote`.
        let local_vote =
            self.group.log().vote().and_then(|bytes| decode_value::<Vote>(&bytes).ok());
        if local_vote.is_some_and(|local_vote| vote.leader_id < local_vote.leader_id) {
            return Ok(());
        }
        Err(FatalError::CommittedConflict {
            group: self.group.id(),
            leader: vote.leader_id.node_id.node,
            committed: (committed.index, committed.leader_id.term),
            conflict: (conflict.index, conflict.leader_id.term),
        })
    }
}
