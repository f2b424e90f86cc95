//! Compares an `ORDERED` consumer group with a model that has one FIFO queue per key.

use std::collections::{BTreeMap, VecDeque};

use braid_protocol::command::*;
use braid_protocol::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::test_shard::{
    TestShard, collect_entry_ids, make_create_group_command, make_group_command,
    make_pending_command, make_read_group_command, make_stream_command,
};

fn make_policy_command(setting: GroupSetting) -> Command {
    make_group_command(GroupOp::Policy(vec![setting]))
}

fn enable_ordering(home: &mut TestShard) {
    home.run_command(make_stream_command(StreamOp::Settings(vec![StreamSetting::PartitionBy(
        Some("k".into()),
    )])));
    home.run_command(make_policy_command(GroupSetting::Ordered(true)));
}

fn create_shard_with_ordered_group() -> TestShard {
    let mut home = TestShard::new();
    home.run_command(make_create_group_command());
    enable_ordering(&mut home);
    home
}

fn read_entries(home: &mut TestShard, count: u64) -> Vec<EntryId> {
    collect_entry_ids(&home.run_command(make_read_group_command(count, None)))
}

fn acknowledge_entries(home: &mut TestShard, ids: &[EntryId]) {
    let reply =
        home.run_command(make_group_command(GroupOp::Ack(ids.iter().copied().collect()))).reply;
    assert_eq!(reply, Reply::Integer(ids.len() as i64));
}

/// The unacknowledged entries of each key, the key of each such entry, and the pending subset.
#[derive(Default)]
struct Model {
    queues: BTreeMap<u32, VecDeque<EntryId>>,
    keys: BTreeMap<EntryId, u32>,
    pending: BTreeMap<EntryId, u32>,
}

impl Model {
    fn read_and_check(&mut self, home: &mut TestShard, count: u64) {
        let unblocked_key_count = self.queues.len() - self.pending.len();
        let ids = read_entries(home, count);
        assert!(ids.len() <= count as usize && ids.is_sorted());
        assert_eq!(
            ids.is_empty(),
            unblocked_key_count == 0,
            "{unblocked_key_count} keys have no pending entry"
        );
        for id in ids {
            let key = self.keys[&id];
            assert_eq!(self.queues[&key].front(), Some(&id), "out-of-order delivery");
            assert!(self.pending.insert(id, key).is_none(), "the entry was delivered twice");
        }
    }

    fn remove_entry(&mut self, id: EntryId) {
        let key = self.keys.remove(&id).unwrap();
        self.pending.remove(&id);
        self.queues.get_mut(&key).unwrap().retain(|other| *other != id);
        self.queues.retain(|_, queue| !queue.is_empty());
    }

    fn check_group_info(&self, home: &mut TestShard) {
        let Reply::Groups(groups) = home.run_command(make_stream_command(StreamOp::Groups)).reply
        else {
            panic!()
        };
        assert_eq!(groups[0].pending, self.pending.len() as u64);
        let undelivered = self.keys.keys().find(|id| !self.pending.contains_key(id));
        assert!(undelivered.is_none_or(|&id| groups[0].last_delivered < id));
        let Reply::Pending(runs) =
            home.run_command(make_pending_command(EntryId::MIN, u64::MAX)).reply
        else {
            panic!()
        };
        assert!(runs.iter().flat_map(|run| run.ids.iter_ids()).eq(self.pending.keys().copied()));
    }
}

#[test]
fn random_operations_preserve_key_order_without_loss_or_stalls() {
    for (seed, key_count) in [3, 40, 300, 20_000].into_iter().enumerate() {
        let (mut rng, mut home) =
            (StdRng::seed_from_u64(seed as u64), create_shard_with_ordered_group());
        let mut model = Model::default();
        for _ in 0..250 {
            home.advance_time(rng.random_range(0..2));
            match rng.random_range(0..10) {
                0..=1 => {
                    let hashes: Vec<u32> = (0..rng.random_range(1..700))
                        .map(|_| rng.random_range(1..=key_count))
                        .collect();
                    let first_id = home.add_keyed_entries(hashes.clone());
                    for (offset, key) in hashes.into_iter().enumerate() {
                        model
                            .queues
                            .entry(key)
                            .or_default()
                            .push_back(first_id.saturating_add(offset as u64));
                        model.keys.insert(first_id.saturating_add(offset as u64), key);
                    }
                }
                2..=5 => model.read_and_check(&mut home, [1, 10, 500][rng.random_range(0..3)]),
                6..=7 => {
                    let ids: Vec<EntryId> = model
                        .pending
                        .keys()
                        .copied()
                        .filter(|_| rng.random_bool(0.3))
                        .take(50)
                        .collect();
                    acknowledge_entries(&mut home, &ids);
                    ids.into_iter().for_each(|id| model.remove_entry(id));
                }
                8 => {
                    let undelivered =
                        model.keys.keys().copied().filter(|id| !model.pending.contains_key(id));
                    let ids: Vec<EntryId> =
                        undelivered.take(200).filter(|_| rng.random_bool(0.1)).collect();
                    home.run_command(make_stream_command(StreamOp::Delete(
                        ids.iter().copied().collect(),
                    )));
                    ids.into_iter().for_each(|id| model.remove_entry(id));
                }
                _ => model.check_group_info(&mut home),
            }
        }
        // With ordering disabled, each remaining entry is delivered exactly once.
        home.run_command(make_policy_command(GroupSetting::Ordered(false)));
        let mut remaining_ids: Vec<EntryId> = model.pending.keys().copied().collect();
        remaining_ids.extend(
            std::iter::repeat_with(|| read_entries(&mut home, 5000))
                .take_while(|ids| !ids.is_empty())
                .flatten(),
        );
        remaining_ids.sort_unstable();
        assert!(remaining_ids.into_iter().eq(model.keys.into_keys()), "with {key_count} keys");
    }
}

#[test]
fn blocked_key_does_not_slow_other_keys_and_resumes_in_order() {
    let mut home = create_shard_with_ordered_group();
    let first_id = (0..30).map(|_| home.add_keyed_entries(vec![1; 1000])).min().unwrap();
    let other_id = home.add_keyed_entries(vec![2; 2]);
    assert_eq!(
        (read_entries(&mut home, 1), read_entries(&mut home, 1)),
        (vec![first_id], vec![other_id])
    );
    home.store.access_count.set(0);
    acknowledge_entries(&mut home, &[other_id]);
    assert_eq!(read_entries(&mut home, 10), [other_id.saturating_add(1)]);
    assert!(home.store.access_count.get() < 80, "{} rows", home.store.access_count.get());
    assert!(
        home.query_command(make_read_group_command(10, None)).unwrap().reply.is_empty_result(),
        "the poll must be empty"
    );
    for offset in 0..200 {
        acknowledge_entries(&mut home, &[first_id.saturating_add(offset)]);
        assert_eq!(read_entries(&mut home, 10), [first_id.saturating_add(offset + 1)]);
    }
    // Queued entries that are trimmed are never delivered.
    let (precision, references) = (Precision::Exact, References::Keep);
    home.run_command(make_stream_command(StreamOp::Trim(Trim {
        threshold: Threshold::MaxLen(3),
        precision,
        references,
    })));
    acknowledge_entries(&mut home, &[first_id.saturating_add(200)]);
    assert_eq!(read_entries(&mut home, 10), [first_id.saturating_add(29_999)]);
}

#[test]
fn timed_out_entry_is_redelivered_before_its_successor() {
    let mut home = create_shard_with_ordered_group();
    home.run_command(make_policy_command(GroupSetting::AckTimeoutMs(Some(100))));
    let first_id = home.add_keyed_entries(vec![1, 1]);
    for (wait_ms, expected) in [(0, vec![first_id]), (99, vec![]), (1, vec![first_id]), (0, vec![])]
    {
        home.advance_time(wait_ms);
        assert_eq!(read_entries(&mut home, 10), expected);
    }
    acknowledge_entries(&mut home, &[first_id]);
    assert_eq!(read_entries(&mut home, 10), [first_id.saturating_add(1)]);
}

#[test]
fn entries_added_before_partition_key_are_delivered_serially() {
    let mut home = TestShard::new();
    home.run_command(make_create_group_command());
    let first_id = home.add_entries(&AddOptions::default(), 3);
    assert_eq!(read_entries(&mut home, 1), [first_id]);
    enable_ordering(&mut home);
    home.add_keyed_entries(vec![1, 2, 0, 0]);
    for (acknowledged_offset, expected_offsets) in [(0, 1..2), (1, 2..3), (2, 3..7)] {
        assert_eq!(read_entries(&mut home, 10), []);
        acknowledge_entries(&mut home, &[first_id.saturating_add(acknowledged_offset)]);
        assert!(
            read_entries(&mut home, 10)
                .into_iter()
                .eq(expected_offsets.map(|offset| first_id.saturating_add(offset)))
        );
    }
}

#[test]
fn entries_pending_before_ordering_are_redelivered_serially() {
    let mut home = create_shard_with_ordered_group();
    let first_id = home.add_keyed_entries(vec![1; 4]);
    assert_eq!(read_entries(&mut home, 10), [first_id]);
    home.run_command(make_policy_command(GroupSetting::Ordered(false)));
    assert_eq!(read_entries(&mut home, 1), [first_id.saturating_add(1)]);
    home.run_command(make_policy_command(GroupSetting::Ordered(true)));
    home.run_command(make_policy_command(GroupSetting::AckTimeoutMs(Some(100))));
    assert_eq!(read_entries(&mut home, 10), []);
    home.advance_time(100);
    for offset in 0..4 {
        assert_eq!(read_entries(&mut home, 10), [first_id.saturating_add(offset)]);
        acknowledge_entries(&mut home, &[first_id.saturating_add(offset)]);
    }
}

#[test]
fn nack_after_rewind_queues_entry_once_without_losing_others() {
    for reads_before_nack in [false, true] {
        let mut home = create_shard_with_ordered_group();
        home.run_command(make_policy_command(GroupSetting::Ordered(false)));
        let first_id = home.add_keyed_entries(vec![1; 3]);
        assert_eq!(read_entries(&mut home, 2), [first_id, first_id.saturating_add(1)]);
        home.run_command(make_policy_command(GroupSetting::Ordered(true)));
        home.run_command(make_group_command(GroupOp::SetId {
            position: Position::Id(EntryId::MIN),
            entries_read: None,
        }));
        if reads_before_nack {
            assert_eq!(read_entries(&mut home, 10), []);
        }
        let nack =
            Nack { mode: NackMode::Fail, ids: vec![first_id], delivery_count: None, force: false };
        home.run_command(make_group_command(GroupOp::Nack(Box::new(nack))));
        acknowledge_entries(&mut home, &[first_id.saturating_add(1)]);
        for offset in 0..3 {
            assert_eq!(read_entries(&mut home, 10), [first_id.saturating_add(offset)]);
            acknowledge_entries(&mut home, &[first_id.saturating_add(offset)]);
        }
        let next_id = home.add_keyed_entries(vec![1]);
        assert_eq!(read_entries(&mut home, 10), [next_id]);
    }
}

#[test]
fn released_entry_is_not_retried_before_replay_after_rewind() {
    type Operation = fn(&mut TestShard, EntryId);
    let rewind: Operation = |home, _| {
        home.run_command(make_group_command(GroupOp::SetId {
            position: Position::Id(EntryId::MIN),
            entries_read: None,
        }));
    };
    let nack: Operation = |home, id| {
        let nack = Nack { mode: NackMode::Fail, ids: vec![id], delivery_count: None, force: false };
        home.run_command(make_group_command(GroupOp::Nack(Box::new(nack))));
    };
    let time_out: Operation = |home, _| {
        home.run_command(make_policy_command(GroupSetting::AckTimeoutMs(Some(100))));
        home.advance_time(200);
        home.apply_due_ticks();
    };
    let expire_consumer: Operation = |home, _| {
        home.run_command(make_policy_command(GroupSetting::ConsumerExpiryMs(Some(100))));
        home.advance_time(200);
        home.apply_due_ticks();
    };
    let poll: Operation = |home, _| assert_eq!(read_entries(home, 10), []);
    let disable: Operation =
        |home, _| drop(home.run_command(make_policy_command(GroupSetting::Ordered(false))));
    let enable: Operation =
        |home, _| drop(home.run_command(make_policy_command(GroupSetting::Ordered(true))));

    for (release_index, release) in [nack, time_out, expire_consumer].into_iter().enumerate() {
        let scenarios: [&[Operation]; 4] = [
            &[release, rewind],
            &[rewind, release],
            &[rewind, poll, release],
            &[disable, release, rewind, enable],
        ];
        for (scenario_index, scenario) in scenarios.into_iter().enumerate() {
            let mut home = create_shard_with_ordered_group();
            let first_id = home.add_keyed_entries(vec![1; 2]);
            assert_eq!(read_entries(&mut home, 10), [first_id]);
            acknowledge_entries(&mut home, &[first_id]);
            assert_eq!(read_entries(&mut home, 10), [first_id.saturating_add(1)]);
            scenario.iter().for_each(|operation| operation(&mut home, first_id.saturating_add(1)));
            let last_id = home.add_keyed_entries(vec![1]);
            for expected in [first_id, first_id.saturating_add(1), last_id] {
                let delivered = read_entries(&mut home, 10);
                assert_eq!(delivered, [expected], "{release_index}, {scenario_index}");
                acknowledge_entries(&mut home, &delivered);
            }
            assert_eq!(read_entries(&mut home, 10), []);
        }
    }
}

#[test]
fn rule_version_1_retries_released_entry_before_replay() {
    let mut home = create_shard_with_ordered_group();
    home.leader_context.rule_version = RuleVersion::V1;
    let first_id = home.add_keyed_entries(vec![1; 2]);
    assert_eq!(read_entries(&mut home, 10), [first_id]);
    acknowledge_entries(&mut home, &[first_id]);
    let ids = read_entries(&mut home, 10);
    let nack = Nack { mode: NackMode::Fail, ids, delivery_count: None, force: false };
    home.run_command(make_group_command(GroupOp::Nack(Box::new(nack))));
    home.run_command(make_group_command(GroupOp::SetId {
        position: Position::Id(EntryId::MIN),
        entries_read: None,
    }));
    assert_eq!(read_entries(&mut home, 10), [first_id.saturating_add(1)]);
}
