//! Router sessions: a session's proposals are applied in sequence order, exactly once.

use std::ops::Range;
use std::time::Duration;

use braid_protocol::{LeaderContext, ProposalOutcome, SessionId, SessionRequest};
use serde::{Deserialize, Serialize};

use crate::rows::{RowKey, Table, TypedStore};
use crate::{Store, StoreError};

/// A session is closed after this long without a proposal.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize)]
pub(crate) struct Session {
    id: SessionId,
    /// The sequence numbers whose results are stored. `end` is the next number to apply.
    stored_seqs: Range<u64>,
    last_used_ms: u64,
}

pub(crate) enum Admission {
    /// The request is next in sequence: run it, then call [`Session::record_outcome`].
    Next(Session),
    /// The request must not run. This is its outcome.
    Resolved(ProposalOutcome),
}

impl Session {
    pub fn open(
        store: &mut dyn Store,
        id: SessionId,
        now: LeaderContext,
    ) -> Result<(), StoreError> {
        store.save_row(
            &build_session_key(id),
            &Self { id, stored_seqs: 0..0, last_used_ms: now.elapsed_ms },
        )
    }

    pub fn admit_request(
        store: &dyn Store,
        session_request: &SessionRequest,
    ) -> Result<Admission, StoreError> {
        Ok(match store.load_row::<Self>(&build_session_key(session_request.session))? {
            None => Admission::Resolved(ProposalOutcome::SessionExpired),
            Some(session) if session_request.seq == session.stored_seqs.end => {
                Admission::Next(session)
            }
            Some(session) if session_request.seq > session.stored_seqs.end => {
                Admission::Resolved(ProposalOutcome::OutOfSequence)
            }
            // A missing result was already received, so no caller waits for this duplicate.
            Some(_) => Admission::Resolved(
                store
                    .load_row(&build_result_key(session_request.session, session_request.seq))?
                    .unwrap_or(ProposalOutcome::Done),
            ),
        })
    }

    /// Stores `outcome` for retries, and deletes the results that the router has received.
    pub fn record_outcome(
        mut self,
        store: &mut dyn Store,
        session_request: &SessionRequest,
        outcome: &ProposalOutcome,
        now: LeaderContext,
    ) -> Result<(), StoreError> {
        self.delete_results(store, session_request.received_below)?;
        store.insert_row(&build_result_key(self.id, session_request.seq), outcome)?;
        self.stored_seqs.end += 1;
        self.last_used_ms = now.elapsed_ms;
        store.save_row(&build_session_key(self.id), &self)
    }

    pub fn expire_idle_sessions(
        store: &mut dyn Store,
        now: LeaderContext,
    ) -> Result<(), StoreError> {
        let sessions = store
            .load_range::<Self>(&RowKey::new(Table::Session).into_prefix_range(), usize::MAX)?;
        for (key, mut session) in sessions {
            if Duration::from_millis(now.elapsed_ms.saturating_sub(session.last_used_ms))
                > IDLE_TIMEOUT
            {
                session.delete_results(store, u64::MAX)?;
                store.remove_row(&key)?;
            }
        }
        Ok(())
    }

    /// The stored results must be exactly those that a router may still retry.
    pub fn assert_invariants(store: &dyn Store) -> Result<(), StoreError> {
        let mut expected = Vec::new();
        for (_, Self { id, stored_seqs, .. }) in store.load_all(RowKey::new(Table::Session))? {
            expected.extend(stored_seqs.map(|seq| (build_result_key(id, seq), ())));
        }
        assert_eq!(store.load_all(RowKey::new(Table::SessionResult))?, expected, "session results");
        Ok(())
    }

    fn delete_results(&mut self, store: &mut dyn Store, below: u64) -> Result<(), StoreError> {
        while self.stored_seqs.start < below.min(self.stored_seqs.end) {
            store.remove_row(&build_result_key(self.id, self.stored_seqs.start))?;
            self.stored_seqs.start += 1;
        }
        Ok(())
    }
}

fn build_session_key(id: SessionId) -> RowKey {
    RowKey::new(Table::Session).with_number(id.0)
}

fn build_result_key(id: SessionId, seq: u64) -> RowKey {
    RowKey::new(Table::SessionResult).with_number(id.0).with_number(seq)
}
