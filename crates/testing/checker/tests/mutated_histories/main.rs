//! Tests that a valid history passes, and that each mutation of it fails the expected checks.

mod queues;

use std::time::Duration;

use braid_checker::Check::*;
use braid_checker::{
    Action, AllowedOutage, Call, Check, Entry, Failure, FinalState, History, Outcome, Replica, Tag,
    check_history,
};
use braid_protocol::{EntryId, NodeId, ShardId};

fn build_id(number: u32) -> EntryId {
    EntryId::new(number.into(), 0)
}

fn build_tag(serial: u32) -> Tag {
    Tag { writer: 1, serial }
}

fn build_entries(numbers: &[u32]) -> Vec<Entry> {
    numbers
        .iter()
        .map(|&number| Entry { id: build_id(number), tag: Some(build_tag(number)) })
        .collect()
}

fn build_rejected_outcome<T>() -> Outcome<T> {
    Err(Failure::Rejected("CLUSTERDOWN".into()))
}

fn build_unknown_outcome<T>() -> Outcome<T> {
    Err(Failure::Unknown("UNKNOWN".into()))
}

fn build_xadd(number: u32) -> Action {
    Action::Add { tag: build_tag(number), outcome: Ok(build_id(number)) }
}

fn build_xread(after: u32, count: usize, returned: &[u32]) -> Action {
    Action::Read { after: build_id(after), count, outcome: Ok(build_entries(returned)) }
}

fn build_xreadgroup(consumer: u32, count: usize, returned: &[u32]) -> Action {
    Action::Deliver { consumer, count, outcome: Ok(build_entries(returned)) }
}

fn build_xclaim(consumer: u32, returned: &[u32]) -> Action {
    Action::Claim { consumer, outcome: Ok(build_entries(returned)) }
}

fn build_xack(number: u32, preceding_writes: &[u32], outcome: Outcome<u64>) -> Action {
    Action::Ack {
        ids: vec![build_id(number)],
        preceding_writes: preceding_writes.iter().copied().map(build_tag).collect(),
        outcome,
    }
}

/// Appends a call on a new connection, which starts after all other calls have completed.
fn append_call(history: &mut History, action: Action) -> &mut Call {
    let connection_id = history.calls.len() as u32;
    let sent_at = Duration::from_secs(2 * u64::from(connection_id) + 1);
    let completed_at = sent_at + Duration::from_secs(1);
    history.calls.push(Call {
        connection_id,
        node: NodeId(1),
        stream_index: 0,
        sent_at,
        completed_at,
        action,
    });
    &mut history.calls[connection_id as usize]
}

/// Entry 10 is acknowledged, 20 is pending, and 30 and 40 are undelivered. The writes of 40 and 50
/// are in doubt.
fn build_valid_history() -> History {
    let final_state = FinalState {
        entries: build_entries(&[10, 20, 30, 40]),
        last_delivered: build_id(20),
        pending: vec![(build_id(20), 2)],
    };
    let build_replica =
        |node| Replica { shard: ShardId(0), node, applied_index: 9, digest: "abc".to_owned() };
    let mut history = History {
        calls: Vec::new(),
        final_states: vec![final_state],
        queue_calls: queues::build_valid_calls(),
        allowed_outages: vec![AllowedOutage {
            node: None,
            start: Duration::ZERO,
            end: Duration::from_secs(99),
        }],
        replicas: [1, 2, 3].map(NodeId).map(build_replica).into(),
    };
    let actions = [
        build_xadd(10),
        build_xadd(20),
        build_xadd(30),
        Action::Add { tag: build_tag(40), outcome: build_unknown_outcome() },
        Action::Add { tag: build_tag(50), outcome: build_unknown_outcome() },
        Action::Add { tag: build_tag(60), outcome: build_rejected_outcome() },
        build_xread(0, 3, &[10, 20, 30]),
        build_xreadgroup(1, 2, &[10, 20]),
        build_xack(10, &[30], Ok(1)),
        build_xclaim(2, &[20]),
    ];
    for action in actions {
        append_call(&mut history, action);
    }
    history
}

#[track_caller]
fn assert_failed_checks(expected: &[Check], mutate: impl FnOnce(&mut History)) {
    let mut history = build_valid_history();
    mutate(&mut history);
    let results = check_history(&history);
    assert_eq!(results.list_failed_checks(), expected, "\n{results}");
}

#[track_caller]
fn assert_failed_checks_after(expected: &[Check], actions: impl IntoIterator<Item = Action>) {
    assert_failed_checks(expected, |history| {
        actions.into_iter().for_each(|action| _ = append_call(history, action))
    });
}

#[test]
fn valid_history_passes_and_exercises_every_check() {
    let mut history = build_valid_history();
    history.allowed_outages[0].end = Duration::from_secs(12);
    for (index, result) in check_history(&history).0.iter().enumerate() {
        assert!(result.violation_count == 0 && result.examined_count > 0, "{result:?}");
        assert_eq!(result.check as usize, index);
    }
}

#[test]
fn lost_entry_is_detected() {
    assert_failed_checks_after(&[NothingLost], [build_xadd(70)]);
    // The write of 50 was never acknowledged, but a reader observed it.
    assert_failed_checks_after(&[NothingLost], [build_xread(30, 9, &[40, 50])]);
}

#[test]
fn retry_applied_twice_is_detected() {
    let duplicate = Entry { id: build_id(41), tag: Some(build_tag(40)) };
    assert_failed_checks(&[NothingDoubled], |history| {
        history.final_states[0].entries.push(duplicate)
    });
    assert_failed_checks(&[NothingDoubled], |history| {
        history.final_states[0].entries.extend(build_entries(&[40]))
    });
}

#[test]
fn idempotent_retry_must_return_original_id() {
    assert_failed_checks_after(&[], [build_xadd(40)]);
    assert_failed_checks(&[NothingDoubled], |history| {
        append_call(history, Action::Add { tag: build_tag(40), outcome: Ok(build_id(41)) });
        history.final_states[0].entries.push(Entry { id: build_id(41), tag: Some(build_tag(40)) });
    });
}

#[test]
fn modified_and_fabricated_entries_are_detected() {
    assert_failed_checks(&[NothingChanged], |history| {
        history.final_states[0].entries[3].tag = None
    });
    assert_failed_checks(&[NothingChanged], |history| {
        history.final_states[0].entries.extend(build_entries(&[99]))
    });
    let corrupt_outcome = Ok(vec![Entry { id: build_id(10), tag: None }]);
    assert_failed_checks_after(
        &[NothingChanged],
        [Action::Read { after: build_id(0), count: 1, outcome: corrupt_outcome }],
    );
}

#[test]
fn payload_checksum_detects_any_bit_flip() {
    for size_bytes in [0, 20, 100] {
        let payload = build_tag(7).to_payload(size_bytes);
        assert_eq!(
            (Tag::from_payload(&payload), payload.len()),
            (Some(build_tag(7)), size_bytes.max(13))
        );
        assert_eq!(Tag::from_payload(&payload[..payload.len() - 1]), None);
        for bit in 0..payload.len() * 8 {
            let mut flipped = payload.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(Tag::from_payload(&flipped), None, "bit {bit}");
        }
    }
}

#[test]
fn applied_rejected_write_is_detected() {
    assert_failed_checks(&[RefusedNeverAppears], |history| {
        history.final_states[0].entries.extend(build_entries(&[60]))
    });
}

#[test]
fn out_of_order_writes_and_read_gaps_are_detected() {
    assert_failed_checks(&[NothingLate, Linearizable], |history| {
        append_call(history, build_xadd(25));
        history.calls[6].action = build_xread(0, 1, &[10]);
        history.final_states[0].entries.insert(2, build_entries(&[25])[0]);
    });
    assert_failed_checks_after(&[NothingLate], [build_xread(0, 2, &[10, 30])]);
    assert_failed_checks_after(&[NothingLate], [build_xread(0, 1, &[20])]);
    assert_failed_checks_after(&[NothingLate], [build_xread(30, 2, &[40, 40])]);
}

#[test]
fn stale_reads_fail_freshness_and_linearizability_checks() {
    let length = |length| Action::Length { outcome: Ok(length) };
    let both_checks = [NothingStale, Linearizable];
    assert_failed_checks_after(
        &[],
        [length(3), build_xread(30, 9, &[]), length(4), build_xread(30, 9, &[40])],
    );
    assert_failed_checks_after(&both_checks, [build_xread(10, 9, &[20])]);
    assert_failed_checks_after(&both_checks, [length(2)]);
    assert_failed_checks_after(&both_checks, [length(5)]);
    assert_failed_checks_after(&both_checks, [length(4), length(3)]);
    assert_failed_checks_after(&both_checks, [length(4), build_xread(30, 9, &[])]);
}

#[test]
fn calls_with_equal_boundary_timestamps_are_concurrent() {
    assert_failed_checks(&[], |history| {
        let completed_at = history.calls[2].completed_at;
        append_call(history, Action::Length { outcome: Ok(2) }).sent_at = completed_at;
    });
}

#[test]
fn trimmed_entries_may_be_absent_but_must_not_reappear() {
    let build_xtrim = || Action::Trim { min_id: build_id(20), outcome: Ok(()) };
    let assert_with_trim = |expected: &[Check], action: Action| {
        assert_failed_checks(expected, |history| {
            append_call(history, build_xtrim());
            append_call(history, action);
            history.final_states[0].entries.remove(0);
        });
    };
    assert_with_trim(&[], build_xread(0, 2, &[20, 30]));
    assert_with_trim(&[NothingLate], build_xread(0, 1, &[30]));
    assert_with_trim(&[NothingStale], build_xread(0, 1, &[10]));
    assert_failed_checks_after(&[NothingLate], [build_xtrim()]);
}

#[test]
fn invalid_group_delivery_is_detected() {
    assert_failed_checks_after(&[Groups], [build_xreadgroup(2, 1, &[20])]);
    assert_failed_checks_after(&[Groups], [build_xclaim(2, &[10])]);
    assert_failed_checks_after(&[Groups], [build_xack(10, &[], Ok(1))]);
    assert_failed_checks(&[Groups], |history| history.calls[8].action = build_xack(10, &[], Ok(0)));
    let assert_with_delivery_after = |expected: &[Check], first_action: Action| {
        assert_failed_checks(expected, |history| {
            append_call(history, first_action);
            append_call(history, build_xreadgroup(1, 1, &[30]));
            history.final_states[0].last_delivered = build_id(30);
            history.final_states[0].pending.push((build_id(30), 1));
        });
    };
    assert_with_delivery_after(&[], build_xclaim(1, &[]));
    assert_with_delivery_after(&[Groups], build_xreadgroup(1, 1, &[]));
}

#[test]
fn invalid_final_group_state_is_detected() {
    assert_failed_checks(&[Groups], |history| history.final_states[0].pending.clear());
    assert_failed_checks(&[Groups], |history| {
        history.final_states[0].pending.push((build_id(10), 1))
    });
    assert_failed_checks(&[Groups], |history| {
        history.final_states[0].pending.push((build_id(20), 2))
    });
    assert_failed_checks(&[Groups], |history| history.final_states[0].pending[0].1 = 1);
    assert_failed_checks(&[Groups], |history| {
        history.final_states[0].last_delivered = build_id(10)
    });
    assert_failed_checks(&[Groups], |history| {
        history.final_states[0].last_delivered = build_id(30)
    });
}

#[test]
fn unreceived_pending_entry_requires_in_doubt_delivery() {
    for (outcome, expected) in
        [(build_unknown_outcome(), &[][..]), (build_rejected_outcome(), &[Groups])]
    {
        assert_failed_checks(expected, |history| {
            append_call(history, Action::Deliver { consumer: 3, count: 1, outcome });
            history.final_states[0].last_delivered = build_id(30);
            history.final_states[0].pending.push((build_id(30), 3));
        });
    }
}

#[test]
fn reordered_pipeline_is_detected() {
    assert_failed_checks(&[Pipelines], |history| {
        // The in-doubt write of 40 applies after a later write on the same connection.
        let connection_id = history.calls[3].connection_id;
        append_call(history, build_xadd(35)).connection_id = connection_id;
        history.final_states[0].entries.insert(3, build_entries(&[35])[0]);
    });
    assert_failed_checks(&[Pipelines], |history| {
        history.calls[8].action = build_xack(10, &[50], Ok(1))
    });
    assert_failed_checks(&[Pipelines], |history| {
        history.calls[8].action = build_xack(10, &[50], build_unknown_outcome())
    });
    assert_failed_checks_after(&[], [build_xack(20, &[50], build_unknown_outcome())]);
}

#[test]
fn error_requires_allowed_outage_matching_node_and_time() {
    assert_failed_checks(&[OnlyAPause], |history| {
        history.allowed_outages[0].node = Some(NodeId(2))
    });
    assert_failed_checks(&[OnlyAPause], |history| {
        history.allowed_outages[0].end = Duration::from_secs(10)
    });
    assert_failed_checks(&[], |history| history.allowed_outages[0].node = Some(NodeId(1)));
}

#[test]
fn divergent_replicas_are_detected() {
    assert_failed_checks(&[ReplicasAgree], |history| history.replicas[2].digest.push('x'));
    assert_failed_checks(&[ReplicasAgree], |history| history.replicas[1].applied_index -= 1);
}
