//! Detects the appends that fail because a stream is at `MAX-BYTES`.

use braid_protocol::{CommandError, ErrorCode, Output, Reply, Step};

use super::StepResults;
use crate::context::Context;
use crate::{StoreError, keyspace};

/// Returns whether a step appends to a stream that can be full, possibly due to an earlier step.
pub(super) fn can_overflow(cx: &mut Context<'_>, steps: &[Step]) -> Result<bool, StoreError> {
    let appends_end = steps
        .iter()
        .rposition(|step| matches!(step, Step::Order(_)))
        .map_or(0, |last_index| last_index + 1);
    for step in &steps[..appends_end] {
        match step {
            Step::Order(order) if keyspace::has_keep_unread(cx, &order.key)? => return Ok(true),
            Step::Run(command) if command.can_change_layout() => return Ok(true),
            Step::Order(_)
            | Step::Run(_)
            | Step::Stage { .. }
            | Step::Multi
            | Step::Transaction(_)
            | Step::Ticket(_) => {}
        }
    }
    Ok(false)
}

/// Returns the error of the first entry that was rejected because its stream was full.
pub(crate) fn find_overflow_error(steps: &[Step], results: &StepResults) -> Option<CommandError> {
    let steps_with_results =
        steps.iter().filter(|step| matches!(step, Step::Order(_) | Step::Run(_)));
    steps_with_results.zip(results).find_map(|(step, result)| get_overflow_error(step, result))
}

pub(super) fn get_overflow_error(
    step: &Step,
    result: &Result<Output, CommandError>,
) -> Option<CommandError> {
    let Step::Order(order) = step else { return None };
    let error = match result {
        &Ok(Output { reply: Reply::Added { first: first_id, count }, .. })
            if count < order.placement.entry_count() =>
        {
            CommandError::from_partial_append(first_id, count)
        }
        Ok(_) => return None,
        Err(error) => error.clone(),
    };
    (error.code == ErrorCode::Full).then_some(error)
}
