//! Makes a stopped replica the only voter of its group, after applying its entire log.
//!
//! The change is a single checkpoint, so a crash leaves either the old state or the new one.

use std::collections::BTreeSet;
use std::io;

use braid_protocol::LogIndex;
use braid_state_machine::StateMachine;
use openraft::storage::{RaftLogStorage, RaftStateMachine};
use openraft::{EntryPayload, LogIdOptionExt, Membership, RaftLogReader, RaftSnapshotBuilder};

use super::state::store_catalog;
use super::{LogStore, ReplicaState, ReplicaStateMachine};
use crate::catalog::encoded::EncodedCatalog;
use crate::messages::raft_types::{Entry, LogId, Vote};

/// Advances a log index, term or catalog version past any value that a lost replica can have.
pub(crate) fn advance_to_next_epoch(counter: u64) -> u64 {
    (counter + 1).next_multiple_of(LogIndex::EPOCH_LENGTH)
}

impl ReplicaState {
    /// Raft must already be shut down. For the catalog's group, also stores `next_catalog`.
    pub async fn force_single_voter(&self, next_catalog: Option<EncodedCatalog>) -> io::Result<()> {
        self.close_state();
        let (storage, group) = (self.storage.clone(), self.group.id());
        // Use a detached channel, so that catalogs from uncommitted entries are not published.
        let (mut state_machine, replica_state) = ReplicaStateMachine::open(
            storage,
            group,
            self.raft_id,
            self.blocking.clone(),
            <_>::default(),
        )
        .await?;
        let mut log = LogStore::new(replica_state.clone());
        let end = log.get_log_state().await?.last_log_id.next_index();
        while let start = state_machine.applied_state().await?.0.next_index()
            && start < end
        {
            for entry in log.limited_get_log_entries(start, end).await? {
                state_machine.apply_entry(entry)?;
            }
        }

        let term = log.read_vote().await?.map_or(0, |vote| vote.leader_id.term);
        let vote = Vote::new(advance_to_next_epoch(term), self.raft_id);
        log.save_vote(&vote).await?;
        replica_state.with_applied_state(|applied_state| match next_catalog {
            Some(catalog) => store_catalog(&mut applied_state.state, catalog),
            // A router's session may be ahead of this replica, and would stay out of sequence.
            None => {
                StateMachine::expire_sessions(&mut applied_state.state).map_err(io::Error::other)
            }
        })?;
        let membership = Membership::new_with_defaults(vec![BTreeSet::from([self.raft_id])], []);
        let log_id = LogId::new(vote.leader_id, advance_to_next_epoch(end));
        state_machine
            .apply_entry(Entry { log_id, payload: EntryPayload::Membership(membership) })?;
        // At its next start, Raft purges the log up to this checkpoint.
        state_machine.get_snapshot_builder().await.build_snapshot().await?;
        replica_state.close_state();
        Ok(())
    }

    /// Releases the state store, so the group can be reopened while references to `self` remain.
    fn close_state(&self) {
        drop(self.applied_state.lock().take());
    }
}
