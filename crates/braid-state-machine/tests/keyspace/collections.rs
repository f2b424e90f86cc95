//! Compares lists and sorted sets that have multi-level trees with a `Vec` model.

use braid_protocol::command::*;
use braid_protocol::*;
use bytes::Bytes;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::test_shard::{TestShard, make_key};

/// Most items are large enough that a page holds only a few.
fn make_random_item(rng: &mut StdRng) -> Bytes {
    let number: usize = rng.random_range(0..3000);
    format!("{number:04}{}", "x".repeat([0, 300, 1500, 5000][number % 4])).into()
}

fn assert_no_leaked_rows(home: &mut TestShard) {
    home.apply_due_ticks();
    assert!(home.store.rows.0.len() < 10, "{} rows remain", home.store.rows.0.len());
}

#[test]
fn random_list_operations_match_model() {
    for seed in 0..4 {
        let (mut rng, mut home, mut model) =
            (StdRng::seed_from_u64(seed), TestShard::new(), Vec::new());
        for iteration in 0..300 {
            let ops = (0..rng.random_range(1..20)).map(|_| {
                let (item, index) =
                    (make_random_item(&mut rng), rng.random_range(0..model.len().max(1)));
                match rng.random_range(if iteration < 200 { 0..7 } else { 3..10 }) {
                    0 | 1 => {
                        model.push(item.clone());
                        ListOp::Push { end: End::Back, items: [item].into(), create: true }
                    }
                    3 if !model.is_empty() => {
                        let pivot: Bytes = model[index].clone();
                        model.insert(
                            model.iter().position(|it| *it == pivot).unwrap() + 1,
                            item.clone(),
                        );
                        ListOp::Insert { pivot, after: true, item }
                    }
                    4 if !model.is_empty() => {
                        model[index] = item.clone();
                        ListOp::Set { index: index as i64, item }
                    }
                    5 => {
                        model.retain(|it| *it != item);
                        ListOp::Remove { count: 0, item }
                    }
                    7 | 8 => {
                        model.drain(..model.len().min(3));
                        ListOp::Pop { end: End::Front, count: Some(3) }
                    }
                    9 => {
                        model.truncate(model.len().saturating_sub(4));
                        ListOp::Trim { start: 0, stop: -5 }
                    }
                    _ => {
                        model.insert(0, item.clone());
                        ListOp::Push { end: End::Front, items: [item].into(), create: true }
                    }
                }
            });
            home.run_command(Command::List { key: make_key("l"), ops: ops.collect() });
            if iteration % 20 == 0 {
                let range_command = Command::List {
                    key: make_key("l"),
                    ops: vec![ListOp::Range { start: 0, stop: -1 }],
                };
                assert!(
                    home.query_command(range_command).unwrap().reply
                        == Reply::Strings(model.clone()),
                    "seed {seed}"
                );
            }
        }
        home.run_command(Command::List {
            key: make_key("l"),
            ops: vec![ListOp::Trim { start: 1, stop: 0 }],
        });
        assert_no_leaked_rows(&mut home);
    }
}

#[test]
fn sorted_set_order_and_ranks_match_model() {
    for seed in 0..4 {
        let (mut rng, mut home) = (StdRng::seed_from_u64(seed), TestShard::new());
        let mut model: Vec<(Bytes, f64)> = Vec::new();
        let mut run_op =
            |op| home.run_command(Command::Sorted { key: make_key("z"), ops: vec![op] }).reply;
        for iteration in 0..3000 {
            let (member, score) =
                (make_random_item(&mut rng), f64::from(rng.random_range(-40..40)) / 2.0);
            let rank = model.iter().position(|(it, _)| *it == member);
            let rank_op =
                SortedOp::Rank { member: member.clone(), descending: false, with_score: false };
            assert_eq!(
                run_op(rank_op),
                rank.map_or(Reply::Nil, |rank| Reply::Integer(rank as i64))
            );
            let interval = Box::new(Interval::Between(
                SortedBound::BeforeScore(score),
                SortedBound::AfterScore(score),
            ));
            if iteration % 100 == 99 {
                let removed_count = model.extract_if(.., |(_, it)| *it == score).count();
                assert_eq!(
                    run_op(SortedOp::RemoveRange(interval)),
                    Reply::Integer(removed_count as i64)
                );
                continue;
            }
            model.retain(|(it, _)| *it != member);
            let index = model
                .partition_point(|(other, other_score)| (*other_score, other) < (score, &member));
            model.insert(index, (member.clone(), score));
            run_op(SortedOp::Add { options: AddIf::default(), members: [(member, score)].into() });
        }
        model.reverse();
        assert!(
            run_op(SortedOp::Pop { end: End::Back, count: Some(9999) }) == Reply::Scored(model)
        );
        assert_no_leaked_rows(&mut home);
    }
}

#[test]
fn empty_pop_skips_log_and_long_list_pop_accesses_few_rows() {
    let mut home = TestShard::new();
    let make_list_command = |op| Command::List { key: make_key("l"), ops: vec![op] };
    let make_pop_command = || make_list_command(ListOp::Pop { end: End::Front, count: None });
    assert_eq!(home.query_command(make_pop_command()).unwrap().reply, Reply::Nil);
    let items = std::iter::repeat_n(Bytes::from(vec![0; 100]), 100_000).collect();
    home.run_command(make_list_command(ListOp::Push { end: End::Back, items, create: true }));
    home.store.access_count.set(0);
    home.run_command(make_pop_command());
    assert!(home.store.access_count.get() < 24, "{} rows", home.store.access_count.get());
}
