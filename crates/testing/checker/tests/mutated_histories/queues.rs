//! Tests the queue workload's checks against mutated histories.

use std::time::Duration;

use braid_checker::Check::*;
use braid_checker::queues::QueueKey::{
    CopyTarget, Counter, Data, DeadLetters, Journal, Log, Tasks,
};
use braid_checker::queues::Side::{First, Second};
use braid_checker::queues::{
    Dataset, Item, Op, OpResult, Origin, QueueCall, QueueKey, build_final_read_ops,
};
use braid_checker::{Check, Outcome, Tag};
use braid_protocol::NodeId;

use super::{build_id, build_rejected_outcome, build_tag, build_unknown_outcome};

type Calls = Vec<QueueCall>;

fn build_number_result(number: u64) -> OpResult {
    OpResult { number, items: Vec::new() }
}

fn build_list_result(tags: &[Tag]) -> OpResult {
    let items = tags.iter().map(|&tag| Item { tag: Some(tag), ..Item::default() });
    OpResult { number: 0, items: items.collect() }
}

/// Builds a result with the tasks `serials`. Tasks 1 to 3 share a key, and task 2 is poisoned.
fn build_task_result(serials: &[u32]) -> OpResult {
    let build_task =
        |&serial: &u32| Item { id: build_id(serial), tag: Some(build_tag(serial)), origin: None };
    OpResult { number: 0, items: serials.iter().map(build_task).collect() }
}

fn build_dead_letter(serial: u32) -> Item {
    Item {
        id: build_id(99),
        tag: Some(build_tag(serial)),
        origin: Some(Origin { id: build_id(serial), delivery_count: 3 }),
    }
}

fn build_call(sent_ms: u64, ops: &[Op], outcome: Outcome<Vec<OpResult>>) -> QueueCall {
    let [sent_at, completed_at] = [sent_ms, sent_ms + 1].map(Duration::from_millis);
    QueueCall { node: NodeId(1), sent_at, completed_at, ops: ops.to_vec(), outcome }
}

fn build_single_op_call(sent_ms: u64, op: Op, result: OpResult) -> QueueCall {
    build_call(sent_ms, &[op], Ok(vec![result]))
}

fn build_transaction_ops(serial: u32) -> [Op; 3] {
    [Op::Increment, Op::Add(Journal, build_tag(serial)), Op::Add(Log, build_tag(serial))]
}

const MOVE_OP: Op = Op::Move { from: First, is_blocking: false };
const RENAME_OP: Op = Op::Rename { dataset: Dataset::Stream, from: First };

/// Moves one item, renames the stream and copies the list. Transaction 12 is in doubt.
pub fn build_valid_calls() -> Calls {
    let items = Dataset::Items.list_tags();
    let build_final_result = |op| match op {
        Op::List(Data(Dataset::Items, First)) => build_list_result(&items[1..]),
        Op::List(Data(Dataset::Items, Second)) => build_list_result(&items[..1]),
        Op::List(Data(Dataset::List, First) | CopyTarget(Dataset::List)) => {
            build_list_result(&Dataset::List.list_tags())
        }
        Op::List(Data(Dataset::Stream, Second)) => build_list_result(&Dataset::Stream.list_tags()),
        Op::List(Journal | Log) => build_list_result(&[build_tag(11), build_tag(12)]),
        Op::Count(Counter) => build_number_result(2),
        Op::List(Tasks) => build_task_result(&[1, 2, 3]),
        Op::List(DeadLetters) => OpResult { number: 0, items: vec![build_dead_letter(2)] },
        _ => OpResult::default(),
    };
    vec![
        build_single_op_call(10, MOVE_OP, build_list_result(&items[..1])),
        build_single_op_call(20, RENAME_OP, build_number_result(1)),
        build_single_op_call(
            30,
            Op::Copy { dataset: Dataset::List, from: First },
            build_number_result(1),
        ),
        build_call(
            40,
            &build_transaction_ops(11),
            Ok(vec![build_number_result(1), build_number_result(1), build_number_result(0)]),
        ),
        build_call(50, &build_transaction_ops(12), build_unknown_outcome()),
        build_call(60, &build_transaction_ops(13), build_rejected_outcome()),
        build_call(
            70,
            &[1, 2, 3].map(|it| Op::Add(Tasks, build_tag(it))),
            Ok(vec![build_number_result(0); 3]),
        ),
        build_single_op_call(80, Op::Deliver, build_task_result(&[1])),
        build_single_op_call(90, Op::Ack(build_id(1)), build_number_result(1)),
        build_single_op_call(100, Op::Deliver, build_task_result(&[2])),
        build_single_op_call(110, Op::Deliver, build_task_result(&[2])),
        build_single_op_call(120, Op::Deliver, build_task_result(&[2])),
        build_single_op_call(130, Op::Deliver, build_task_result(&[3])),
        build_single_op_call(140, Op::Count(DeadLetters), build_number_result(1)),
        build_single_op_call(150, Op::Ack(build_id(3)), build_number_result(1)),
        build_call(
            999,
            &build_final_read_ops(),
            Ok(build_final_read_ops().into_iter().map(build_final_result).collect()),
        ),
    ]
}

#[track_caller]
fn assert_failed_checks(expected: &[Check], mutate: impl FnOnce(&mut Calls)) {
    super::assert_failed_checks(expected, |history| mutate(&mut history.queue_calls));
}

/// Adds `calls`, each replacing any call with the same send time, and asserts the failed checks.
#[track_caller]
fn assert_failed_checks_with(expected: &[Check], calls: impl IntoIterator<Item = QueueCall>) {
    assert_failed_checks(expected, |history_calls| {
        for call in calls {
            history_calls.retain(|it| it.sent_at != call.sent_at);
            history_calls.push(call);
        }
    });
}

fn final_items_mut(calls: &mut Calls, key: QueueKey) -> &mut Vec<Item> {
    let final_read = calls.last_mut().expect("the history has a final read");
    let op_index = final_read
        .ops
        .iter()
        .position(|&op| op == Op::List(key))
        .expect("the final read lists the key");
    &mut final_read.outcome.as_mut().expect("the final read succeeded")[op_index].items
}

#[test]
fn lost_or_duplicated_item_is_detected() {
    let (first_key, second_key) = (Data(Dataset::Items, First), Data(Dataset::Items, Second));
    assert_failed_checks(&[MovedOnce], |calls| _ = final_items_mut(calls, first_key).pop());
    assert_failed_checks(&[MovedOnce], |calls| {
        let moved = final_items_mut(calls, second_key)[0];
        final_items_mut(calls, first_key).push(moved);
    });
    // The read observes the moved item in neither list.
    let observed =
        vec![build_list_result(&Dataset::Items.list_tags()[1..]), build_list_result(&[])];
    assert_failed_checks_with(
        &[MovedOnce],
        [build_call(5, &[first_key, second_key].map(Op::List), Ok(observed))],
    );
    assert_failed_checks_with(
        &[MovedOnce],
        [build_single_op_call(5, MOVE_OP, build_list_result(&[build_tag(7)]))],
    );
}

#[test]
fn unacknowledged_move_requires_in_doubt_call() {
    for (sent_ms, op) in [(10, MOVE_OP), (20, RENAME_OP)] {
        assert_failed_checks_with(&[], [build_call(sent_ms, &[op], build_unknown_outcome())]);
        assert_failed_checks_with(
            &[MovedOnce],
            [build_call(sent_ms, &[op], build_rejected_outcome())],
        );
    }
    assert_failed_checks_with(
        &[MovedOnce],
        [build_call(10, &[Op::Move { from: Second, is_blocking: true }], build_unknown_outcome())],
    );
    // This move was acknowledged, but is missing from the final state.
    assert_failed_checks_with(
        &[MovedOnce],
        [build_single_op_call(15, MOVE_OP, build_list_result(&Dataset::Items.list_tags()[1..2]))],
    );
}

#[test]
fn partial_rename_or_copy_is_detected() {
    assert_failed_checks(&[MovedOnce, NeverHalfDone], |calls| {
        *final_items_mut(calls, Data(Dataset::Stream, First)) =
            build_list_result(&Dataset::Stream.list_tags()).items;
    });
    assert_failed_checks(&[MovedOnce], |calls| {
        _ = final_items_mut(calls, Data(Dataset::Stream, Second)).pop()
    });
    assert_failed_checks(&[MovedOnce], |calls| {
        final_items_mut(calls, Data(Dataset::List, First)).reverse()
    });
    assert_failed_checks(&[NeverHalfDone], |calls| {
        _ = final_items_mut(calls, CopyTarget(Dataset::List)).pop()
    });
    assert_failed_checks(&[NeverHalfDone], |calls| {
        final_items_mut(calls, CopyTarget(Dataset::List)).clear()
    });
}

#[test]
fn partial_transaction_is_detected() {
    let build_count_call = |counts: [u64; 3]| {
        build_call(
            55,
            &[Counter, Journal, Log].map(Op::Count),
            Ok(counts.map(build_number_result).into()),
        )
    };
    assert_failed_checks_with(&[], [build_count_call([2, 2, 2])]);
    assert_failed_checks_with(&[NeverHalfDone], [build_count_call([2, 2, 1])]);
    let separate_reads = [
        build_single_op_call(53, Op::Count(Counter), build_number_result(2)),
        build_single_op_call(56, Op::Count(Log), build_number_result(1)),
    ];
    assert_failed_checks_with(&[NeverHalfDone], separate_reads);
    assert_failed_checks(&[NeverHalfDone], |calls| _ = final_items_mut(calls, Log).pop());
    assert_failed_checks(&[NeverHalfDone], |calls| final_items_mut(calls, Log).reverse());
    assert_failed_checks(&[NeverHalfDone], |calls| {
        [Journal, Log].into_iter().for_each(|it| final_items_mut(calls, it).reverse())
    });
}

#[test]
fn lost_duplicated_or_applied_rejected_transaction_is_detected() {
    assert_failed_checks_with(
        &[RefusedNeverAppears],
        [build_call(50, &build_transaction_ops(12), build_rejected_outcome())],
    );
    assert_failed_checks_with(
        &[NothingLost],
        [build_call(60, &build_transaction_ops(13), Ok(vec![build_number_result(2); 3]))],
    );
    assert_failed_checks(&[NothingDoubled], |calls| {
        calls[3].outcome = build_unknown_outcome();
        [Journal, Log]
            .into_iter()
            .for_each(|it| final_items_mut(calls, it)[1].tag = Some(build_tag(11)));
    });
}

#[test]
fn out_of_order_task_delivery_is_detected() {
    // Task 2 is delivered before the acknowledgement of task 1 is sent.
    assert_failed_checks(&[KeysKeepOrder], |calls| {
        calls[9] = build_single_op_call(85, Op::Deliver, build_task_result(&[2]))
    });
    assert_failed_checks(&[KeysKeepOrder], |calls| {
        calls[8] = build_call(105, &[Op::Ack(build_id(1))], build_unknown_outcome())
    });
    assert_failed_checks_with(
        &[],
        [build_call(90, &[Op::Ack(build_id(1))], build_unknown_outcome())],
    );
    // Task 3 is delivered before or with task 2's last delivery, or before its dead letter exists.
    assert_failed_checks_with(
        &[KeysKeepOrder],
        [build_single_op_call(115, Op::Deliver, build_task_result(&[3]))],
    );
    assert_failed_checks_with(
        &[KeysKeepOrder],
        [build_single_op_call(120, Op::Deliver, build_task_result(&[2, 3]))],
    );
    assert_failed_checks_with(
        &[KeysKeepOrder],
        [build_single_op_call(140, Op::Count(DeadLetters), build_number_result(0))],
    );
}

#[test]
fn lost_duplicated_or_invalid_dead_letter_is_detected() {
    assert_failed_checks(&[KeysKeepOrder, DeadLettersOnce], |calls| {
        final_items_mut(calls, DeadLetters).clear()
    });
    assert_failed_checks(&[DeadLettersOnce], |calls| {
        final_items_mut(calls, DeadLetters).push(build_dead_letter(2))
    });
    assert_failed_checks(&[DeadLettersOnce], |calls| {
        final_items_mut(calls, DeadLetters).push(build_dead_letter(3))
    });
    assert_failed_checks(&[KeysKeepOrder, DeadLettersOnce], |calls| {
        final_items_mut(calls, DeadLetters)[0].tag = None
    });
    assert_failed_checks(&[KeysKeepOrder, DeadLettersOnce], |calls| {
        final_items_mut(calls, DeadLetters)[0].origin =
            Some(Origin { id: build_id(2), delivery_count: 2 });
    });
}

#[test]
fn uncompleted_or_redelivered_task_is_detected() {
    assert_failed_checks_with(
        &[DeadLettersOnce],
        [build_single_op_call(150, Op::Ack(build_id(3)), build_number_result(0))],
    );
    assert_failed_checks_with(
        &[DeadLettersOnce],
        [build_single_op_call(160, Op::Deliver, build_task_result(&[3]))],
    );
    assert_failed_checks_with(
        &[DeadLettersOnce],
        [build_single_op_call(125, Op::Deliver, build_task_result(&[2]))],
    );
    assert_failed_checks(&[NothingLost], |calls| _ = final_items_mut(calls, Tasks).pop());
}

#[test]
fn failed_or_missing_final_read_is_detected() {
    assert_failed_checks_with(
        &[EveryKeyAnswers],
        [build_call(999, &build_final_read_ops(), build_rejected_outcome())],
    );
    assert_failed_checks(&[EveryKeyAnswers], |calls| _ = calls.pop());
}

#[test]
fn queue_call_error_requires_allowed_outage() {
    assert_failed_checks_with(
        &[OnlyAPause],
        [build_call(100_000, &[MOVE_OP], build_rejected_outcome())],
    );
}
