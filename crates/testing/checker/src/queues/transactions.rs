//! Checks transactions across three home shards: the counter, journal and log must always agree.

use std::collections::BTreeMap;

use super::{Op, QueueCall, QueueKey};
use crate::running_max::RunningMax;
use crate::{Check, CheckResults, Tag};

pub(super) const TRANSACTION_KEYS: [QueueKey; 3] =
    [QueueKey::Counter, QueueKey::Journal, QueueKey::Log];

pub(super) fn check_transactions(
    calls: &[QueueCall],
    final_read: &QueueCall,
    results: &mut CheckResults,
) {
    let observed_counts = calls
        .iter()
        .flat_map(|call| iter_transaction_counts(call).map(|count| (call.completed_at, count)));
    let observed_counts = RunningMax::new(observed_counts.collect());
    for call in calls {
        let counts: Vec<_> = iter_transaction_counts(call).collect();
        let Some(&first_count) = counts.first() else { continue };
        results.check_condition(
            Check::NeverHalfDone,
            counts.iter().all(|&it| it == first_count),
            || format!("{call} returned inconsistent transaction counts {counts:?}"),
        );
        // The earlier count may come from any key: single-key reads also wait for transactions.
        let previous_count = observed_counts.get_max_before(call.sent_at);
        results.check_condition(Check::NeverHalfDone, first_count >= previous_count, || {
            format!("{call} counted {first_count} transactions, after a reply had returned {previous_count}")
        });
    }

    let journal = final_read.collect_tags(QueueKey::Journal);
    results.check_condition(
        Check::NeverHalfDone,
        journal == final_read.collect_tags(QueueKey::Log),
        || "the final journal and log contain different transactions".to_owned(),
    );
    for (call, position) in
        check_writes(calls, final_read, QueueKey::Journal, results).into_values()
    {
        let Some(increment_result) = call.find_result(Op::Increment) else { continue };
        results.check_condition(
            Check::NeverHalfDone,
            increment_result.number == position as u64 + 1,
            || {
                format!(
                    "{call} incremented the counter to {}, but is at position {} in the journal",
                    increment_result.number,
                    position + 1
                )
            },
        );
    }
}

/// Iterates over the transaction count that each result of `call` implies.
fn iter_transaction_counts(call: &QueueCall) -> impl Iterator<Item = u64> {
    call.iter_results().filter_map(|(op, result)| match op {
        Op::Increment | Op::Add(QueueKey::Journal, _) => Some(result.number),
        Op::Count(key) if TRANSACTION_KEYS.contains(&key) => Some(result.number),
        Op::List(key) if TRANSACTION_KEYS.contains(&key) => Some(result.items.len() as u64),
        _ => None,
    })
}

/// Checks that `key` finally holds exactly its writes. Returns each tag's call and position.
pub(super) fn check_writes<'a>(
    calls: &'a [QueueCall],
    final_read: &QueueCall,
    key: QueueKey,
    results: &mut CheckResults,
) -> BTreeMap<Tag, (&'a QueueCall, usize)> {
    let mut call_by_tag = BTreeMap::new();
    for call in calls {
        call_by_tag.extend(call.ops.iter().filter_map(|&op| match op {
            Op::Add(destination, tag) if destination == key => Some((tag, call)),
            _ => None,
        }));
    }
    let mut stored = BTreeMap::new();
    for (position, tag) in final_read.collect_tags(key).into_iter().enumerate() {
        let write = tag.and_then(|tag| call_by_tag.get_key_value(&tag));
        results.check_condition(Check::NothingChanged, write.is_some(), || {
            format!("item {position} of {key:?} matches no write")
        });
        let Some((&tag, &call)) = write else { continue };
        results.check_condition(
            Check::NothingDoubled,
            stored.insert(tag, (call, position)).is_none(),
            || format!("{key:?} contains write {tag} twice"),
        );
    }
    for (tag, call) in call_by_tag {
        let is_stored = stored.contains_key(&tag);
        if call.is_rejected() {
            results.check_condition(Check::RefusedNeverAppears, !is_stored, || {
                format!("{call} was rejected, but {tag} is in {key:?}")
            });
        } else if call.outcome.is_ok() {
            results.check_condition(Check::NothingLost, is_stored, || {
                format!("{call} succeeded, but {tag} is missing from {key:?} in the final read")
            });
        }
    }
    stored
}
