//! The rules of release 0.1.0, for replaying the log entries that it wrote.
//!
//! This is the only module that compares a `RuleVersion`.

use braid_protocol::command::{ListOp, SortedOp};
use braid_protocol::{Command, LeaderContext, RuleVersion, ShardRequest, Step, TransactionStep};

/// Returns whether `RENAME` and `COPY` accept a stream's own dead-letter key as the destination.
pub(crate) fn allows_transfer_to_dead_letter_key(leader_context: LeaderContext) -> bool {
    is_in_effect(leader_context)
}

/// Returns whether an `ORDERED` group redelivers a released entry before the replay that follows
/// `XGROUP SETID` reaches it.
pub(crate) fn redelivers_before_replay(leader_context: LeaderContext) -> bool {
    is_in_effect(leader_context)
}

/// Returns whether every extent is stored in its own row, so that a stream's header has no index
/// state.
pub(crate) fn stores_single_index_rows(leader_context: LeaderContext) -> bool {
    is_in_effect(leader_context)
}

/// Returns whether a flush, a trim or a range removal deletes all of its rows in its own log entry,
/// and a tick deletes the rows of deleted keys.
pub(crate) fn deletes_rows_eagerly(leader_context: LeaderContext) -> bool {
    is_in_effect(leader_context)
}

/// Returns whether a value transfer rejects a batch below its fence even if it is referenced.
pub(crate) fn imports_only_new_batches(leader_context: LeaderContext) -> bool {
    is_in_effect(leader_context)
}

/// Returns whether a shard with a full disk rejects the steps of `request`, or `None` if the log
/// entry has newer rules.
pub(crate) fn is_rejected_when_disk_full(
    leader_context: LeaderContext,
    request: &ShardRequest,
) -> Option<bool> {
    is_in_effect(leader_context).then(|| request.steps.iter().any(is_data_adding_step))
}

fn is_in_effect(leader_context: LeaderContext) -> bool {
    leader_context.rule_version == RuleVersion::V1
}

/// The set is closed, so it does not depend on [`Command::properties`].
fn is_data_adding_step(step: &Step) -> bool {
    let is_list_insertion = |op: &ListOp| {
        matches!(op, ListOp::Push { .. } | ListOp::Set { .. } | ListOp::Insert { .. })
    };
    let is_sorted_set_insertion = |op: &SortedOp| matches!(op, SortedOp::Add { .. });
    matches!(
        step,
        Step::Order(_)
            | Step::Transaction(TransactionStep::Import { .. })
            | Step::Run(Command::Copy(_) | Command::StoreRange { .. })
    ) || matches!(step, Step::Run(Command::List { ops, .. }) if ops.iter().any(is_list_insertion))
        || matches!(step, Step::Run(Command::Sorted { ops, .. }) if ops.iter().any(is_sorted_set_insertion))
}
