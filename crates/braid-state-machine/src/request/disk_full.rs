//! Classifies the requests that a shard rejects while it is out of disk space.
//!
//! It rejects the steps that add data. [`Command::properties`] classifies the commands.

use braid_protocol::command::{GroupOp, StreamOp};
use braid_protocol::{Action, Command, DiskUsage, ShardRequest, Step, TransactionStep};

use crate::context::{Context, execute_dry_run};
use crate::{StoreError, keyspace, release_0_1};

/// Returns whether a shard with a full disk rejects `request`. Does not write to the store.
pub(super) fn is_rejected(cx: &Context<'_>, request: &ShardRequest) -> Result<bool, StoreError> {
    if request.batch_count > 0 {
        return Ok(true);
    }
    if let Some(is_rejected) = release_0_1::is_rejected_when_disk_full(cx.leader_context, request) {
        return Ok(is_rejected);
    }
    for step in &request.steps {
        let adds_data = match classify_step(step) {
            DiskUsage::Never => false,
            DiskUsage::Always => true,
            DiskUsage::IfStreamMissing(key) => {
                let op = StreamOp::Settings(Vec::new());
                is_lookup_rejected(cx, &Command::Stream { key: key.clone(), op })?
            }
            DiskUsage::IfGroupMissing { key, group } => {
                let (key, group, op) = (key.clone(), group.clone(), GroupOp::Policy(Vec::new()));
                is_lookup_rejected(cx, &Command::Group { key, group, op })?
            }
        };
        if adds_data {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Uses a dry run, because a read deletes an expired key, and this key may be locked.
fn is_lookup_rejected(cx: &Context<'_>, lookup: &Command) -> Result<bool, StoreError> {
    execute_dry_run(cx, |cx| keyspace::split_store_error(keyspace::execute_command(cx, lookup)))
        .map(|result| result.is_err())
}

/// Returns whether a full shard would reject one of the requests regardless of key state.
pub fn has_data_adding_request(action: &Action) -> bool {
    matches!(action, Action::SessionRequest(session_request) if session_request.requests.iter().any(is_always_adding_data))
}

/// Replaces data-adding requests with empty ones that a full shard also rejects, so that their
/// values use no log space.
pub fn drop_added_data(action: &mut Action) {
    let Action::SessionRequest(session_request) = action else { return };
    for request in
        session_request.requests.iter_mut().filter(|request| is_always_adding_data(request))
    {
        *request = ShardRequest { batch_count: 1, ..ShardRequest::default() };
    }
}

fn is_always_adding_data(request: &ShardRequest) -> bool {
    request.batch_count > 0
        || request.steps.iter().any(|step| classify_step(step) == DiskUsage::Always)
}

fn classify_step(step: &Step) -> DiskUsage<'_> {
    match step {
        Step::Run(command) => command.properties().disk_usage,
        Step::Stage { .. } | Step::Order(_) | Step::Transaction(TransactionStep::Import { .. }) => {
            DiskUsage::Always
        }
        // A transaction's commands are classified in the requests that prepare them.
        Step::Transaction(
            TransactionStep::Begin { .. }
            | TransactionStep::Join { .. }
            | TransactionStep::Prepare(_)
            | TransactionStep::Renew(_)
            | TransactionStep::Commit(_)
            | TransactionStep::Finish { .. }
            | TransactionStep::Forget(_),
        )
        | Step::Multi
        | Step::Ticket(_) => DiskUsage::Never,
    }
}
