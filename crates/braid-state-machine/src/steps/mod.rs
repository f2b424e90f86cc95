//! Runs a sequence of steps on the keyspace, for a plain request or for a transaction.

mod overflow;
mod preconditions;

use braid_protocol::{BatchName, BatchRef, Command, CommandError, EntryPlacement, Output, Step};

pub(crate) use overflow::find_overflow_error;
pub(crate) use preconditions::{check_preconditions, is_fenced};

use self::overflow::{can_overflow, get_overflow_error};
use crate::context::{ChangeNotifications, Context, ExecutionError, execute_dry_run};
use crate::store::ReadOnly;
use crate::{StoreError, keyspace};

pub(crate) type StepResults = Vec<Result<Output, CommandError>>;

/// Returns one result for each step that is an order record or a command.
pub(crate) fn execute_steps(
    cx: &mut Context<'_>,
    steps: &[Step],
    first_batch: BatchName,
) -> Result<StepResults, StoreError> {
    let (mut results, mut has_overflowed): (StepResults, bool) =
        (Vec::with_capacity(steps.len()), false);
    let mut remaining_steps = steps;
    while let Some(step) = remaining_steps.split_off_first() {
        if let &Step::Run(Command::Multi { count }) = step
            && let Some(block) = remaining_steps.get(..count as usize)
            && let Some(error) = match has_overflowed && block.iter().any(is_removal) {
                true => Some(build_earlier_write_error()),
                false => predict_overflow(cx, block, first_batch)?,
            }
        {
            results.extend(std::iter::repeat_n(Err(error), 1 + block.len()));
            (remaining_steps, has_overflowed) = (&remaining_steps[block.len()..], true);
            continue;
        }
        let result = match step {
            Step::Order(order) => {
                keyspace::add_entries(cx, order, resolve_batches(&order.placement, first_batch))
            }
            Step::Run(_) if has_overflowed && is_removal(step) => {
                Err(build_earlier_write_error().into())
            }
            Step::Run(command) => {
                let result = keyspace::execute_command(cx, command);
                debug_assert!(
                    !matches!(result, Err(ExecutionError::Rejected(_)))
                        || !attempts_write(cx, command),
                    "{command:?} wrote to the store before it was rejected"
                );
                result
            }
            Step::Stage { .. } | Step::Multi | Step::Transaction(_) | Step::Ticket(_) => {
                continue;
            }
        };
        let result = keyspace::split_store_error(result)?;
        has_overflowed |= get_overflow_error(step, &result).is_some();
        results.push(result);
    }
    Ok(results)
}

/// Returns the error of the first entry in `block` that a full stream would reject.
pub(crate) fn predict_overflow(
    cx: &mut Context<'_>,
    block: &[Step],
    first_batch: BatchName,
) -> Result<Option<CommandError>, StoreError> {
    if !can_overflow(cx, block)? {
        return Ok(None);
    }
    let results = execute_dry_run(cx, |cx| execute_steps(cx, block, first_batch))?;
    Ok(find_overflow_error(block, &results))
}

fn is_removal(step: &Step) -> bool {
    matches!(step, Step::Run(command) if command.access_mode().is_removal())
}

fn build_earlier_write_error() -> CommandError {
    CommandError::from_message("not run, because a write sent before it on this connection failed")
}

/// Returns whether `command` tries to write. It must have just run, so its keys are expired.
fn attempts_write(cx: &Context<'_>, command: &Command) -> bool {
    let (store, notifications) = (&mut ReadOnly(cx.store), &mut ChangeNotifications::AllKeys);
    let result = keyspace::execute_command(
        &mut Context { store, notifications, volatile: None, ..*cx },
        command,
    );
    cx.volatile.is_none() && matches!(result, Err(ExecutionError::Store(StoreError::WouldWrite)))
}

pub(crate) fn resolve_batches(
    placement: &EntryPlacement<BatchRef>,
    first_batch: BatchName,
) -> EntryPlacement {
    placement.map_batches(|batch| match batch {
        BatchRef::Inline(index) | BatchRef::Shared(index) => {
            BatchName { ordinal: first_batch.ordinal + index, ..first_batch }
        }
        BatchRef::Staged(name) => name,
    })
}
