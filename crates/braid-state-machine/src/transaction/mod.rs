//! A home shard's side of a cross-shard transaction: two-phase commit with presumed abort.
//!
//! Steps are prepared under locks, using the time of lock acquisition, and applied on commit. The
//! commit at the first shard, the coordinator, is the decision. A transaction that is unknown to
//! the coordinator was aborted, so an abort needs no record.

mod commit;
mod invariants;
mod prepare;
mod records;
mod recovery;

use braid_protocol::{
    BatchName, Extra, LockSet, RequestOutcome, ShardId, ShardRequest, TransactionId,
    TransactionStep,
};

pub(crate) use invariants::assert_invariants;
pub use recovery::{LOCK_LEASE_TTL, TICK_ABORT_TIMEOUT};
pub(crate) use recovery::{
    abort_expired_transactions, get_transaction_status, list_orphaned_transactions,
};

use self::records::{OpenTransaction, build_transaction_key, load_open_transactions};
use crate::context::Context;
use crate::rows::objects::ObjectId;
use crate::rows::{Table, TypedStore};
use crate::steps::{check_preconditions, find_overflow_error};
use crate::{StoreError, keyspace, locks};

/// The role of a shard in a transaction.
enum Role {
    /// Assigns the transaction's number, and makes the commit decision for these participants.
    Coordinator(Vec<ShardId>),
    Participant(TransactionId),
}

pub(crate) fn execute_transaction_step(
    cx: &mut Context<'_>,
    step: &TransactionStep,
    request: &ShardRequest,
    first_batch: BatchName,
) -> Result<RequestOutcome, StoreError> {
    let outcome = match step {
        TransactionStep::Begin { keys, participants } => {
            let role = Role::Coordinator(participants.clone());
            return lock_and_prepare(cx, role, keys, request, first_batch);
        }
        TransactionStep::Join { id, keys } => {
            return lock_and_prepare(cx, Role::Participant(*id), keys, request, first_batch);
        }
        TransactionStep::Forget(id) => {
            cx.store.remove_row(&build_transaction_key(Table::Decision, *id))?;
            return Ok(build_empty_outcome());
        }
        TransactionStep::Prepare(id) => run_if_open(cx, *id, request, |cx, mut transaction| {
            transaction.prepare_request(cx, &request.steps, first_batch)
        })?,
        TransactionStep::Import { id, object_number, rows } => {
            run_if_open(cx, *id, request, |cx, mut transaction| {
                transaction.import_rows(cx, *object_number, rows, first_batch)
            })?
        }
        TransactionStep::Renew(id) => run_if_open(cx, *id, request, |cx, mut transaction| {
            transaction.renewed_ms = cx.leader_context.elapsed_ms;
            transaction.save(cx).map(|()| build_empty_outcome())
        })?,
        TransactionStep::Commit(id) => run_if_open(cx, *id, request, |cx, transaction| {
            transaction.commit_transaction(cx, &request.steps, first_batch)
        })?,
        TransactionStep::Finish { id, commit } => {
            let outcome = run_if_open(cx, *id, request, |cx, transaction| {
                transaction
                    .finish_transaction(cx, commit.then_some(&[]), first_batch)
                    .map(RequestOutcome::Executed)
            })?;
            return Ok(outcome.unwrap_or_else(build_empty_outcome));
        }
    };
    Ok(outcome.unwrap_or(RequestOutcome::Aborted))
}

/// Calls `run` if the preconditions of `request` hold. Returns `None` if `id` is not open.
fn run_if_open(
    cx: &mut Context<'_>,
    id: TransactionId,
    request: &ShardRequest,
    run: impl FnOnce(&mut Context<'_>, OpenTransaction) -> Result<RequestOutcome, StoreError>,
) -> Result<Option<RequestOutcome>, StoreError> {
    let row_key = build_transaction_key(Table::Transaction, id);
    let Some(transaction) = cx.store.load_row::<OpenTransaction>(&row_key)? else {
        return Ok(None);
    };
    match transaction.with_lock_context(cx, |cx| check_preconditions(cx, request))? {
        Some(rejection) => Ok(Some(rejection)),
        None => run(cx, transaction).map(Some),
    }
}

fn lock_and_prepare(
    cx: &mut Context<'_>,
    role: Role,
    keys: &LockSet,
    request: &ShardRequest,
    first_batch: BatchName,
) -> Result<RequestOutcome, StoreError> {
    if let Some(outcome) = locks::check_lock_conflict(cx, request, keys)? {
        return Ok(outcome);
    }
    if let Some(outcome) = check_preconditions(cx, request)? {
        return Ok(outcome);
    }
    let (id, participants) = match role {
        Role::Coordinator(participants) => {
            let number = ObjectId::allocate(cx.store)?.to_number();
            (TransactionId { coordinator: first_batch.shard, number }, Some(participants))
        }
        Role::Participant(id) => (id, None),
    };
    let mut transaction = OpenTransaction {
        id,
        keys: keys.clone(),
        participants,
        lock_context: cx.leader_context,
        default_partitions: cx.default_partitions,
        renewed_ms: cx.leader_context.elapsed_ms,
        page_count: 0,
        imported_objects: Vec::new(),
        default_limits: Extra(cx.default_limits),
    };
    let results = transaction.dry_run_steps(cx, &request.steps, first_batch)?;
    if let Some(error) = find_overflow_error(&request.steps, &results) {
        return Ok(RequestOutcome::Full(error));
    }
    locks::acquire_locks(cx, keys)?;
    transaction.prepare_steps(cx, &request.steps, first_batch)?;
    transaction.save(cx)?;
    Ok(RequestOutcome::Begun(id, results))
}

/// Returns whether `object` is imported by a transaction, or is the value of a locked key.
pub(crate) fn is_object_locked(cx: &Context<'_>, object: ObjectId) -> Result<bool, StoreError> {
    for transaction in load_open_transactions(cx)? {
        let Some(keys) =
            transaction.keys.filter(|_| !transaction.imported_objects.contains(&object))
        else {
            return Ok(true);
        };
        for key in &keys {
            if keyspace::find_object_id(cx, key)? == Some(object) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

fn build_empty_outcome() -> RequestOutcome {
    RequestOutcome::Executed(Vec::new())
}
