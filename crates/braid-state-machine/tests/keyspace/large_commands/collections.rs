//! `LTRIM` and the `ZREMRANGE` family.

use bytes::Bytes;
use rand::SeedableRng;

use super::*;

fn make_item(number: u32) -> Bytes {
    format!("{number:060}").into()
}

fn make_list_command(ops: impl Into<Vec<ListOp>>) -> Command {
    Command::List { key: make_key("c"), ops: ops.into() }
}

fn make_sorted_command(ops: impl Into<Vec<SortedOp>>) -> Command {
    Command::Sorted { key: make_key("c"), ops: ops.into() }
}

fn make_push_op(numbers: std::ops::Range<u32>) -> ListOp {
    ListOp::Push { end: End::Back, items: numbers.map(make_item).collect(), create: true }
}

fn make_add_op(numbers: std::ops::Range<u32>, score_offset: u32) -> SortedOp {
    let make_member = |number| (make_item(number), f64::from(number / 10 + score_offset));
    SortedOp::Add { options: AddIf::default(), members: numbers.map(make_member).collect() }
}

fn make_remove_ranks_op(start: i64, stop: i64) -> SortedOp {
    SortedOp::RemoveRange(Box::new(Interval::Ranks { start, stop }))
}

#[test]
fn range_removals_access_few_rows_and_leave_only_rows_of_retained_items() {
    for item_count in [3000, 40_000] {
        let list_commands = [make_push_op(0..item_count), ListOp::Trim { start: 1500, stop: 1509 }];
        let sorted_commands = [make_add_op(0..item_count, 0), make_remove_ranks_op(5, -6)];
        for [fill, removal] in [
            list_commands.map(|op| make_list_command([op])),
            sorted_commands.map(|op| make_sorted_command([op])),
        ] {
            let mut home = TestShard::without_cache();
            home.run_command(fill);
            let access_count = count_accesses(&mut home, removal);
            assert!(access_count < 250, "{access_count} accesses for {item_count} items");
            home.assert_invariants();
            let row_count = count_value_rows(&mut home);
            assert!(row_count < 20, "{row_count} rows remain of {item_count} items");
            let op = KeyOp::MemoryUsage;
            let usage = home.run_command(Command::Key { key: make_key("c"), op }).reply;
            assert!(matches!(usage, Reply::Integer(600..800)), "{usage:?}");
        }
    }
}

fn make_random_sorted_op(rng: &mut StdRng) -> SortedOp {
    let (number, rank) = (rng.random_range(0..4000), rng.random_range(0..1500));
    match rng.random_range(0..24) {
        0..3 => make_add_op(number / 2..number + 500, rng.random_range(0..2)),
        3 => make_remove_ranks_op(rank, rank + rng.random_range(0..2000)),
        4 => make_remove_ranks_op(rng.random_range(0..2), -rng.random_range(1..3)),
        5 => {
            let low = SortedBound::BeforeScore(f64::from(number / 10));
            let high = SortedBound::AfterScore(f64::from(number / 10 + 80));
            SortedOp::RemoveRange(Box::new(Interval::Between(low, high)))
        }
        6..10 => make_add_op(number..number + 20, rng.random_range(0..2)),
        10..13 => SortedOp::Remove((number..number + 20).map(make_item).collect()),
        13..15 => SortedOp::Pop { end: End::Front, count: Some(30) },
        15..18 => SortedOp::Rank { member: make_item(number), descending: false, with_score: true },
        _ => SortedOp::Scores((0..4500).step_by(37).map(make_item).collect()),
    }
}

fn make_random_list_op(rng: &mut StdRng) -> ListOp {
    let (number, rank) = (rng.random_range(0..4000), rng.random_range(0..900));
    match rng.random_range(0..12) {
        0..3 => make_push_op(0..number + 1),
        3 => ListOp::Trim { start: rank, stop: -rng.random_range(1..900) },
        4 => ListOp::Trim { start: rank, stop: rank + rng.random_range(-20..100) },
        5..7 => ListOp::Pop { end: End::Back, count: Some(30) },
        7 => ListOp::Insert { pivot: make_item(number), after: true, item: make_item(0) },
        _ => ListOp::Range { start: rank, stop: rank + 100 },
    }
}

#[test]
fn commands_during_reclamation_of_detached_pages_match_eager_removal() {
    for seed in 0..6 {
        let (mut rng, mut replicas) = (StdRng::seed_from_u64(seed), Replicas::new(seed));
        for step in 0..150 {
            let op_indexes = 0..rng.random_range(1..4);
            replicas.run_command(match seed % 3 {
                0 => make_list_command(Vec::from_iter(
                    op_indexes.map(|_| make_random_list_op(&mut rng)),
                )),
                _ => make_sorted_command(Vec::from_iter(
                    op_indexes.map(|_| make_random_sorted_op(&mut rng)),
                )),
            });
            if rng.random_ratio(1, 25) {
                replicas.run_command(Command::Copy(make_transfer("c", "copy")));
                replicas.run_command(Command::Rename(make_transfer("copy", "c")));
            }
            replicas.maybe_reclaim(&mut rng, 1);
            if step % 10 == 0 {
                replicas.shards[2].assert_invariants();
            }
        }
        replicas.assert_equal_and_reclaimable();
    }
}

#[test]
fn detached_pages_of_locked_key_are_not_reclaimed() {
    let mut home = TestShard::new();
    home.run_command(make_sorted_command([make_add_op(0..1000, 0), make_remove_ranks_op(1, -1)]));
    let begin =
        TransactionStep::Begin { keys: Some(vec![make_key("c")]), participants: Vec::new() };
    let outcome = home.apply_request(make_request([Step::Transaction(begin)]));
    let RequestOutcome::Begun(id, _) = outcome else { panic!("{outcome:?}") };
    assert_eq!(home.query_reclamation_backlog(), 0);
    home.apply_request(make_request([Step::Transaction(TransactionStep::Commit(id))]));
    assert_eq!(home.query_reclamation_backlog(), 1);
}
