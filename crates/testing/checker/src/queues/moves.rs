//! Checks that each dataset is always in exactly one key, and that its moves match the replies.

use super::{Dataset, Op, QueueCall, QueueKey, Side};
use crate::{Check, CheckResults, Tag};

pub(super) fn check_moves(calls: &[QueueCall], final_read: &QueueCall, results: &mut CheckResults) {
    for dataset in Dataset::ALL {
        let expected_tags: Vec<_> = dataset.list_tags().into_iter().map(Some).collect();
        let copies = calls.iter().filter(|call| {
            let is_copy = |op| matches!(op, Op::Copy { dataset: copied_dataset, .. } if copied_dataset == dataset);
            call.iter_results().any(|(op, result)| is_copy(op) && result.number == 1)
        });
        let first_copied_at = copies.map(|call| call.completed_at).min();
        let list_op = Op::List(QueueKey::Data(dataset, Side::First));
        for call in calls.iter().filter(|call| call.find_result(list_op).is_some()) {
            let [first_tags, second_tags] = [Side::First, Side::Second]
                .map(|it| call.collect_tags(QueueKey::Data(dataset, it)));
            let mut all_tags = [&first_tags[..], &second_tags].concat();
            if dataset == Dataset::Items {
                all_tags.sort();
            }
            results.check_condition(Check::MovedOnce, all_tags == expected_tags, || {
                format!(
                    "{call} read {} and {} from the two keys",
                    format_tags(&first_tags),
                    format_tags(&second_tags)
                )
            });
            if dataset != Dataset::Items {
                results.check_condition(
                    Check::NeverHalfDone,
                    first_tags.is_empty() || second_tags.is_empty(),
                    || format!("{call} read {dataset:?} from both keys"),
                );
                let copy_tags = call.collect_tags(QueueKey::CopyTarget(dataset));
                let may_be_empty =
                    first_copied_at.is_none_or(|copied_at| copied_at >= call.sent_at);
                results.check_condition(
                    Check::NeverHalfDone,
                    copy_tags == expected_tags || may_be_empty && copy_tags.is_empty(),
                    || format!("{call} read {} from the copy target", format_tags(&copy_tags)),
                );
            }
        }
        check_move_counts(dataset, calls, final_read, results);
    }
}

fn format_tags(tags: &[Option<Tag>]) -> String {
    let tags = tags.iter().map(|tag| tag.map_or("?".to_owned(), |tag| tag.to_string()));
    format!("[{}]", tags.collect::<Vec<_>>().join(" "))
}

/// Returns the side from which `op` moves `dataset`, if it does.
fn get_source_side(op: Op, dataset: Dataset) -> Option<Side> {
    match op {
        Op::Move { from, .. } if dataset == Dataset::Items => Some(from),
        Op::Rename { dataset: renamed_dataset, from } if renamed_dataset == dataset => Some(from),
        _ => None,
    }
}

/// Each element's final side must match its moves. Each in-doubt move can explain one extra move.
fn check_move_counts(
    dataset: Dataset,
    calls: &[QueueCall],
    final_read: &QueueCall,
    results: &mut CheckResults,
) {
    let mut elements = dataset.list_tags();
    if dataset != Dataset::Items {
        // `RENAME` moves all elements together, so the first represents them.
        elements.truncate(1);
    }
    let second_tags = final_read.collect_tags(QueueKey::Data(dataset, Side::Second));
    // For each element, the net number of moves to `Side::Second` that no reply accounts for.
    let mut unexplained_moves: Vec<_> =
        elements.iter().map(|&it| i64::from(second_tags.contains(&Some(it)))).collect();
    let mut in_doubt_counts = [0, 0];
    for call in calls {
        let Some(from) = get_source_side(call.ops[0], dataset) else { continue };
        in_doubt_counts[from as usize] += i64::from(call.is_in_doubt());
        let Some(result) = call.find_result(call.ops[0]) else { continue };
        let renamed_tag = (result.number == 1).then_some(Some(elements[0]));
        for tag in result.items.iter().map(|item| item.tag).chain(renamed_tag) {
            let element = elements.iter().position(|&element| Some(element) == tag);
            results.check_condition(Check::MovedOnce, element.is_some(), || {
                format!("{call} returned {}, which is not in the dataset", format_tags(&[tag]))
            });
            if let Some(element) = element {
                unexplained_moves[element] += if from == Side::First { -1 } else { 1 };
            }
        }
    }
    for (from, sign) in [(Side::First, 1), (Side::Second, -1)] {
        let unexplained_count: i64 =
            unexplained_moves.iter().map(|move_count| (sign * move_count).max(0)).sum();
        let in_doubt_count = in_doubt_counts[from as usize];
        results.check_condition(Check::MovedOnce, unexplained_count <= in_doubt_count, || {
            format!("{dataset:?} has {unexplained_count} unacknowledged moves from {from:?}, but only {in_doubt_count} in doubt")
        });
    }
}
