//! Executes one shard request atomically: all of its steps without interleaving, or none.

mod disk_full;

use braid_protocol::{BatchName, RequestOutcome, ShardRequest, Step};

pub use disk_full::{drop_added_data, has_data_adding_request};

use crate::context::Context;
use crate::steps::{check_preconditions, execute_steps, predict_overflow};
use crate::{StoreError, batch_references, keyspace, locks, transaction};

/// Executes `request`. The batches that it carries are numbered from `first_batch`.
pub(crate) fn execute_request(
    cx: &mut Context<'_>,
    request: &ShardRequest,
    first_batch: BatchName,
) -> Result<RequestOutcome, StoreError> {
    if cx.leader_context.is_disk_full && disk_full::is_rejected(cx, request)? {
        return Ok(RequestOutcome::DiskFull);
    }
    match request.steps.first() {
        Some(Step::Transaction(step)) => {
            return transaction::execute_transaction_step(cx, step, request, first_batch);
        }
        Some(Step::Stage { home }) => {
            batch_references::record_staged_batches(cx, *home, first_batch, request.batch_count)?;
            return Ok(RequestOutcome::Staged(first_batch));
        }
        Some(Step::Order(_) | Step::Run(_) | Step::Multi | Step::Ticket(_)) | None => {}
    }
    if let Some(outcome) = locks::check_request_locks(cx, request)? {
        return Ok(outcome);
    }
    if let Some(outcome) = check_preconditions(cx, request)? {
        return Ok(outcome);
    }
    if request.steps.first() == Some(&Step::Multi)
        && let Some(error) = predict_overflow(cx, &request.steps, first_batch)?
    {
        return Ok(RequestOutcome::Full(error));
    }
    keyspace::assert_locked_keys_unchanged(cx, |cx| execute_steps(cx, &request.steps, first_batch))
        .map(RequestOutcome::Executed)
}
