//! Checks the ordered group: the tasks of each key are delivered sequentially, and each task
//! completes exactly once, by acknowledgement or as a dead letter.

use std::collections::BTreeMap;
use std::time::Duration;

use braid_protocol::EntryId;

use super::transactions::check_writes;
use super::{Item, Op, QueueCall, QueueKey};
use crate::{Check, CheckResults, Tag};

pub const ACK_TIMEOUT: Duration = Duration::from_millis(300);
pub const MAX_DELIVERIES: u64 = 3;

/// Returns a task's partition key. A producer sends up to four consecutive tasks with one key.
pub fn get_partition_key(tag: Tag) -> u32 {
    (tag.writer + tag.serial / 4) % 16
}

/// Whether the task is one that no worker acknowledges.
pub(super) fn is_poisoned(tag: Tag) -> bool {
    tag.serial % 13 == 2
}

/// The deliveries, acknowledgements and dead letters of one task.
#[derive(Default)]
struct TaskHistory<'a> {
    tag: Option<Tag>,
    deliveries: Vec<&'a QueueCall>,
    /// The `XACK` calls that returned a non-zero count for the task, or are in doubt.
    acks: Vec<&'a QueueCall>,
    /// The task's positions in the dead-letter stream.
    dead_letter_positions: Vec<u64>,
}

impl TaskHistory<'_> {
    fn iter_successful_acks(&self) -> impl Iterator<Item = &&QueueCall> {
        self.acks.iter().filter(|ack| ack.outcome.is_ok())
    }
}

pub(super) fn check_ordered_group(
    calls: &[QueueCall],
    final_read: &QueueCall,
    results: &mut CheckResults,
) {
    check_writes(calls, final_read, QueueKey::Tasks, results);
    let histories = collect_task_histories(calls, final_read, results);
    let dead_letter_counts = calls.iter().filter_map(|call| {
        Some((call.sent_at, call.find_result(Op::Count(QueueKey::DeadLetters))?.number))
    });
    let mut dead_letter_counts: Vec<_> = dead_letter_counts.collect();
    dead_letter_counts.sort();
    let mut last_task_by_key = BTreeMap::new();
    for (&id, history) in &histories {
        check_task_completion(id, history, results);
        let Some(key) = history.tag.map(get_partition_key) else { continue };
        let Some((previous_id, previous)) = last_task_by_key.insert(key, (id, history)) else {
            continue;
        };
        for call in &history.deliveries {
            let next_count = dead_letter_counts.get(
                dead_letter_counts.partition_point(|(sent_at, _)| *sent_at <= call.completed_at),
            );
            let violation =
                find_order_violation(call, previous, next_count.map(|(_, count)| *count));
            results.check_condition(Check::KeysKeepOrder, violation.is_none(), || {
                format!(
                    "{call} returned {id}, but the preceding task {previous_id} {}",
                    violation.unwrap_or_default()
                )
            });
        }
    }
}

fn collect_task_histories<'a>(
    calls: &'a [QueueCall],
    final_read: &QueueCall,
    results: &mut CheckResults,
) -> BTreeMap<EntryId, TaskHistory<'a>> {
    let build_history =
        |task: &Item| (task.id, TaskHistory { tag: task.tag, ..TaskHistory::default() });
    let mut histories: BTreeMap<_, _> =
        final_read.get_items(QueueKey::Tasks).iter().map(build_history).collect();
    for call in calls {
        for task in call.find_result(Op::Deliver).iter().flat_map(|result| &result.items) {
            let history = histories.get_mut(&task.id).filter(|history| history.tag == task.tag);
            results.check_condition(Check::NothingLost, history.is_some(), || {
                format!("{call} returned {}, which is missing from the final task stream", task.id)
            });
            history.into_iter().for_each(|history| history.deliveries.push(call));
        }
        for &op in &call.ops {
            let Op::Ack(id) = op else { continue };
            if call.is_in_doubt() || call.find_result(op).is_some_and(|result| result.number > 0) {
                histories.entry(id).and_modify(|history| history.acks.push(call));
            }
        }
    }
    for (position, dead_letter) in (0..).zip(final_read.get_items(QueueKey::DeadLetters)) {
        let origin = dead_letter.origin.filter(|origin| origin.delivery_count == MAX_DELIVERIES);
        let history =
            origin.and_then(|it| histories.get_mut(&it.id)).filter(|it| it.tag == dead_letter.tag);
        results.check_condition(Check::DeadLettersOnce, history.is_some(), || {
            format!("{dead_letter:?} matches no task with {MAX_DELIVERIES} deliveries")
        });
        history.into_iter().for_each(|history| history.dead_letter_positions.push(position));
    }
    histories
}

/// Describes the order violation, if any, in `delivery` of the task after `previous`.
/// `dead_letter_count` is the first length of the dead-letter stream read after `delivery`.
fn find_order_violation(
    delivery: &QueueCall,
    previous: &TaskHistory,
    dead_letter_count: Option<u64>,
) -> Option<&'static str> {
    let is_not_earlier =
        |it: &&QueueCall| std::ptr::eq(*it, delivery) || it.sent_at > delivery.completed_at;
    let is_acked = previous.acks.iter().any(|ack| ack.sent_at <= delivery.completed_at);
    let is_dead_lettered = previous
        .dead_letter_positions
        .iter()
        .any(|&position| dead_letter_count.is_none_or(|count| position < count));
    if previous.deliveries.iter().any(is_not_earlier) {
        Some("was delivered in the same call or later")
    } else if previous.iter_successful_acks().any(|ack| ack.sent_at > delivery.completed_at) {
        Some("was still pending afterwards")
    } else {
        (!is_acked && !is_dead_lettered).then_some("was not yet acknowledged or dead-lettered")
    }
}

fn check_task_completion(id: EntryId, history: &TaskHistory, results: &mut CheckResults) {
    let completion_count =
        history.iter_successful_acks().count() + history.dead_letter_positions.len();
    let is_redelivered_after =
        |ack: &&QueueCall| history.deliveries.iter().any(|it| it.sent_at > ack.completed_at);
    let violation = if completion_count > 1 {
        Some(format!(
            "completed {completion_count} times, {} of them as a dead letter",
            history.dead_letter_positions.len()
        ))
    } else if history.acks.is_empty() && history.dead_letter_positions.is_empty() {
        Some("was neither acknowledged nor dead-lettered".to_owned())
    } else if history.deliveries.len() as u64 > MAX_DELIVERIES {
        Some(format!("has {} deliveries, above {MAX_DELIVERIES}", history.deliveries.len()))
    } else {
        history
            .iter_successful_acks()
            .find(|ack| is_redelivered_after(ack))
            .map(|ack| format!("was redelivered after {ack}"))
    };
    results.check_condition(Check::DeadLettersOnce, violation.is_none(), || {
        format!("task {id} {}", violation.unwrap_or_default())
    });
}
