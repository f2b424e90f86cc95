//! The queue workload: lists, transactions and an ordered group, on keys in different home shards.
//!
//! A [`Script`] generates a client's next call as [`Op`]s. The caller translates each op into a
//! command, and records the call.

mod call;
mod moves;
mod script;
mod tasks;
mod transactions;

pub use call::{Dataset, Item, KeyType, Op, OpResult, Origin, QueueCall, QueueKey, Side};
pub use script::{Role, Script, build_final_read_ops, build_setup_ops};
pub use tasks::{ACK_TIMEOUT, MAX_DELIVERIES, get_partition_key};

use crate::{Check, CheckResults};

pub(crate) fn check_queue_workload(calls: &[QueueCall], results: &mut CheckResults) {
    if calls.is_empty() {
        return;
    }
    // The final read is one transaction over every key, so any leaked lock makes it fail.
    let final_ops = build_final_read_ops();
    let last_read =
        calls.iter().filter(|call| call.ops == final_ops).max_by_key(|call| call.sent_at);
    let final_read = last_read.filter(|call| call.outcome.is_ok());
    results.add_examined(Check::EveryKeyAnswers, QueueKey::iter_all().count());
    let Some(final_read) = final_read else {
        return results.record_violation(Check::EveryKeyAnswers, || {
            match last_read.map(|it| &it.outcome) {
                Some(Err(failure)) => {
                    format!("the final read of all keys failed: {}", failure.message())
                }
                _ => "the history has no final read of all keys".to_owned(),
            }
        });
    };
    moves::check_moves(calls, final_read, results);
    transactions::check_transactions(calls, final_read, results);
    tasks::check_ordered_group(calls, final_read, results);
}
