//! A shard's state machine: applies log entries and answers queries.

use braid_protocol::{
    Action, BatchName, LeaderContext, Limits, LogIndex, ProposalOutcome, Query, QueryResult,
    RequestOutcome, SessionId, SessionRequest, ShardId,
};

use crate::context::{ChangeNotifications, Context, Generations, VolatileState};
use crate::request::execute_request;
use crate::rows::{RowKey, Table, TypedStore};
use crate::session::{Admission, Session};
use crate::store::{CachedStore, ReadOnly, RowCache};
use crate::{Store, StoreError, batch_references, invariants, keyspace, transaction};

/// The memory for one shard's decoded rows. It holds about 50,000 active streams.
const ROW_CACHE_BYTES: usize = 48 << 20;

/// The result of applying one log entry, and the follow-up actions for the replica.
#[derive(Debug)]
pub struct ApplyOutput {
    pub outcome: ProposalOutcome,
    /// The entry's batches must survive log truncation, until they appear in `freed`.
    pub keep_batches: bool,
    /// The batches of this shard to delete. Some may already be deleted.
    pub freed: Vec<BatchName>,
    pub notifications: ChangeNotifications,
}

/// The state machine of one shard. Every call must pass the same [`Store`], which holds all
/// replicated state after a call to [`Self::flush`].
#[derive(Debug)]
pub struct StateMachine {
    shard: ShardId,
    volatile: VolatileState,
    row_cache: RowCache,
}

impl StateMachine {
    pub fn new(shard: ShardId) -> Self {
        Self::with_cache_capacity(shard, ROW_CACHE_BYTES)
    }

    pub fn with_cache_capacity(shard: ShardId, capacity_bytes: usize) -> Self {
        let row_cache = RowCache::with_capacity(capacity_bytes);
        Self { shard, volatile: VolatileState::default(), row_cache }
    }

    /// Writes the modified rows that are only cached. Call it before `store` is checkpointed,
    /// hashed or compared.
    pub fn flush(&mut self, store: &mut dyn Store) -> Result<(), StoreError> {
        self.row_cache.flush(store)
    }

    /// Loads the context of the last applied entry. A new leader resumes elapsed time from it.
    pub fn load_last_leader_context(store: &dyn Store) -> Result<LeaderContext, StoreError> {
        Ok(store.load_row(&RowKey::new(Table::Clock))?.unwrap_or_default())
    }

    /// Closes every router session, as if each had exceeded the idle timeout.
    pub fn expire_sessions(store: &mut dyn Store) -> Result<(), StoreError> {
        Session::expire_idle_sessions(
            store,
            LeaderContext { elapsed_ms: u64::MAX, ..LeaderContext::default() },
        )
    }

    /// Scans every row, so it is intended for tests and the simulation.
    ///
    /// # Panics
    /// If the rows violate an invariant.
    pub fn assert_invariants(&mut self, store: &dyn Store) -> Result<(), StoreError> {
        let base = &mut ReadOnly(store);
        let cached_store = CachedStore::new(base, &mut self.row_cache);
        invariants::assert_invariants(&Context {
            generations: Generations::load(&cached_store)?,
            store: &mut ReadOnly(&cached_store),
            leader_context: Self::load_last_leader_context(store)?,
            index: LogIndex::default(),
            default_partitions: None,
            default_limits: Limits::default(),
            notifications: &mut ChangeNotifications::AllKeys,
            volatile: None,
        })
    }

    /// Applies the committed entry at `index`. After an error the store must not be used.
    pub fn apply(
        &mut self,
        store: &mut dyn Store,
        index: LogIndex,
        leader_context: LeaderContext,
        action: &Action,
    ) -> Result<ApplyOutput, StoreError> {
        let monotonic_context = clamp_elapsed_time(store, leader_context)?;
        store.save_row(&RowKey::new(Table::Clock), &monotonic_context)?;
        let (mut notifications, mut keep_batches, mut freed) =
            (ChangeNotifications::default(), false, Vec::new());
        let mut cached_store = CachedStore::new(store, &mut self.row_cache);
        let cx = &mut Context {
            generations: Generations::load(&cached_store)?,
            store: &mut cached_store,
            leader_context: monotonic_context,
            index,
            default_partitions: None,
            default_limits: Limits::default(),
            notifications: &mut notifications,
            volatile: None,
        };
        let mut outcome = ProposalOutcome::Done;
        match action {
            Action::OpenSession => {
                Session::open(cx.store, SessionId(index.0), monotonic_context)?;
                outcome = ProposalOutcome::Opened(SessionId(index.0));
            }
            Action::SessionRequest(session_request) => {
                match Session::admit_request(cx.store, session_request)? {
                    Admission::Resolved(stored_outcome) => outcome = stored_outcome,
                    Admission::Next(session) => {
                        outcome = ProposalOutcome::Executed(
                            index,
                            apply_session_request(cx, self.shard, session_request)?,
                        );
                        session.record_outcome(
                            cx.store,
                            session_request,
                            &outcome,
                            monotonic_context,
                        )?;
                        keep_batches = !monotonic_context.is_disk_full;
                    }
                }
            }
            Action::Fence(fence) => {
                outcome = ProposalOutcome::Garbage(batch_references::advance_fence(cx, fence)?)
            }
            Action::Free { home, below, garbage } => {
                batch_references::mark_fenced(cx, *home, *below)?;
                freed.clone_from(garbage);
            }
            Action::Freed(garbage) => batch_references::remove_freed_batches(cx, garbage)?,
            Action::Tick => apply_tick(cx)?,
            Action::Reclaim => apply_reclamation_step(cx)?,
            Action::Digest(_) => {}
            // A full shard's leader has dropped the batches. The streams stay queued.
            Action::Compact(_) if monotonic_context.is_disk_full => {}
            Action::Compact(compactions) => {
                let first_batch = BatchName { shard: self.shard, index, ordinal: 0 };
                keyspace::assert_locked_keys_unchanged(cx, |cx| {
                    keyspace::apply_compactions(cx, compactions, first_batch)
                })?;
                keep_batches = true;
            }
        }
        Ok(ApplyOutput { outcome, keep_batches, freed, notifications })
    }

    /// Runs `query` against the state at `applied_index`, the index of the last applied entry.
    pub fn execute_query(
        &mut self,
        store: &dyn Store,
        applied_index: LogIndex,
        now: LeaderContext,
        query: &Query,
    ) -> Result<QueryResult, StoreError> {
        let base = &mut ReadOnly(store);
        let cached_store = CachedStore::new(base, &mut self.row_cache);
        let cx = &mut Context {
            generations: Generations::load(&cached_store)?,
            store: &mut ReadOnly(&cached_store),
            leader_context: clamp_elapsed_time(store, now)?,
            index: applied_index,
            default_partitions: None,
            default_limits: Limits::default(),
            notifications: &mut ChangeNotifications::AllKeys,
            volatile: Some(&mut self.volatile),
        };
        Ok(match query {
            Query::Requests(requests) => {
                let first_batch = BatchName { shard: self.shard, index: applied_index, ordinal: 0 };
                let outcomes = requests.iter().map(|request| {
                    Ok(catch_would_write(execute_request(cx, request, first_batch))?
                        .unwrap_or(RequestOutcome::NeedsLog))
                });
                QueryResult::Requests(applied_index, outcomes.collect::<Result<_, StoreError>>()?)
            }
            Query::NextFence { home } => {
                QueryResult::Fence(batch_references::compute_next_fence(cx, self.shard, *home)?)
            }
            Query::HasGarbage(shard) => {
                QueryResult::Flag(!batch_references::list_due_garbage(cx, *shard, 1)?.is_empty())
            }
            Query::NeedsTick => QueryResult::Flag(catch_would_write(apply_tick(cx))?.is_none()),
            Query::OrphanedTransactions => {
                QueryResult::OrphanedTransactions(transaction::list_orphaned_transactions(cx)?)
            }
            Query::TransactionStatus(id) => {
                QueryResult::TransactionStatus(transaction::get_transaction_status(cx, *id)?)
            }
            Query::DeadLetterRoutes => {
                QueryResult::DeadLetterRoutes(keyspace::list_dead_letter_routes(cx)?)
            }
            Query::CompactionTasks => {
                QueryResult::CompactionTasks(keyspace::list_compaction_tasks(cx)?)
            }
            Query::ReclamationBacklog => QueryResult::ReclamationBacklog(match catch_would_write(
                apply_reclamation_step(cx),
            )? {
                Some(()) => 0,
                None => keyspace::count_reclamation_tasks(cx)?,
            }),
        })
    }
}

fn apply_session_request(
    cx: &mut Context<'_>,
    shard: ShardId,
    session_request: &SessionRequest,
) -> Result<Vec<RequestOutcome>, StoreError> {
    (cx.default_partitions, cx.default_limits) =
        (session_request.default_partitions, *session_request.default_limits);
    let mut first_batch = BatchName { shard, index: cx.index, ordinal: 0 };
    let mut outcomes: Vec<RequestOutcome> = Vec::with_capacity(session_request.requests.len());
    for request in &session_request.requests {
        let outcome = execute_request(cx, request, first_batch)?;
        let end_ordinal = first_batch.ordinal + request.batch_count;
        if !matches!(outcome, RequestOutcome::Staged(_) | RequestOutcome::DiskFull) {
            (first_batch.ordinal..end_ordinal).try_for_each(|ordinal| {
                batch_references::discard_if_unreferenced(cx, BatchName { ordinal, ..first_batch })
            })?;
        }
        first_batch.ordinal = end_ordinal;
        outcomes.push(outcome);
    }
    Ok(outcomes)
}

fn apply_tick(cx: &mut Context<'_>) -> Result<(), StoreError> {
    Session::expire_idle_sessions(cx.store, cx.leader_context)?;
    transaction::abort_expired_transactions(cx)?;
    keyspace::assert_locked_keys_unchanged(cx, |cx| {
        keyspace::run_tick(cx, transaction::is_object_locked)
    })
}

fn apply_reclamation_step(cx: &mut Context<'_>) -> Result<(), StoreError> {
    keyspace::assert_locked_keys_unchanged(cx, |cx| {
        keyspace::run_reclamation_step(cx, transaction::is_object_locked)
    })
}

fn clamp_elapsed_time(
    store: &dyn Store,
    leader_context: LeaderContext,
) -> Result<LeaderContext, StoreError> {
    Ok(LeaderContext {
        elapsed_ms: leader_context
            .elapsed_ms
            .max(StateMachine::load_last_leader_context(store)?.elapsed_ms),
        ..leader_context
    })
}

fn catch_would_write<T>(result: Result<T, StoreError>) -> Result<Option<T>, StoreError> {
    match result {
        Err(StoreError::WouldWrite) => Ok(None),
        other => other.map(Some),
    }
}
