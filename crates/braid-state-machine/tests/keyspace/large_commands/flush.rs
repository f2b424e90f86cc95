//! `FLUSHDB` and `FLUSHALL`.

use rand::SeedableRng;

use super::*;

fn make_numbered_key(db: u8, number: u32) -> Key {
    Key::new(db, format!("key-{number}"))
}

fn make_set_step(key: Key, ttl_ms: Option<i64>) -> Step {
    let mut set = Set { value: "1".into(), ..Set::default() };
    if let Some(ttl_ms) = ttl_ms {
        set.ttl = Ttl::Set(Expiry::InMs(ttl_ms));
    }
    Step::Run(Command::Key { key, op: KeyOp::Set(Box::new(set)) })
}

/// Creates strings with and without an expiry, lists and streams.
fn make_fill_request(db: u8, numbers: std::ops::Range<u32>) -> ShardRequest {
    let make_step = |number: u32| {
        let key = make_numbered_key(db, number);
        match number % 4 {
            0 => make_set_step(key, None),
            1 => make_set_step(key, Some(i64::from(number % 50 + 1) * 10)),
            2 => {
                let push =
                    ListOp::Push { end: End::Back, items: ["a".into()].into(), create: true };
                Step::Run(Command::List { key, ops: vec![push] })
            }
            _ => {
                let mut step = make_bulk_append(&key, 1, 1, 1).steps.remove(0);
                let Step::Order(order) = &mut step else { panic!() };
                order.placement.slices[0].start = number;
                step
            }
        }
    };
    ShardRequest { batch_count: 1, ..make_request(numbers.map(make_step)) }
}

#[test]
fn flush_row_accesses_are_independent_of_key_count_and_no_row_remains() {
    let [small_count, large_count] = [500, 5000].map(|key_count| {
        let mut home = TestShard::without_cache();
        home.apply_request(make_fill_request(0, 0..key_count));
        let access_count = count_accesses(&mut home, Command::Flush { db: None });
        assert_eq!(home.run_command(Command::DbSize { db: 0 }).reply, Reply::Integer(0));
        home.assert_invariants();
        assert_eq!(count_value_rows(&mut home), 0);
        access_count
    });
    assert_eq!(small_count, large_count);
}

#[test]
fn flush_wakes_blocked_readers() {
    let mut home = TestShard::new();
    home.apply_request(make_fill_request(0, 0..500));
    home.run_command(Command::Flush { db: Some(0) });
    assert_eq!(home.last_notifications, braid_state_machine::ChangeNotifications::AllKeys);
}

#[test]
fn flush_keeps_locked_key_until_its_transaction_commits() {
    let mut home = TestShard::new();
    home.apply_request(make_fill_request(0, 0..500));
    let key = make_numbered_key(0, 1);
    let begin = TransactionStep::Begin { keys: Some(vec![key.clone()]), participants: Vec::new() };
    let outcome = home.apply_request(make_request([Step::Transaction(begin)]));
    let RequestOutcome::Begun(id, _) = outcome else { panic!("{outcome:?}") };
    for _ in 0..2 {
        home.apply_request(make_fill_request(0, 2..500));
        home.run_command(Command::Flush { db: None });
        home.assert_invariants();
    }
    home.apply_due_ticks();
    home.assert_invariants();
    let increment = Step::Run(Command::Key { key, op: KeyOp::Increment(1) });
    let commit = make_request([Step::Transaction(TransactionStep::Commit(id)), increment]);
    let expected = RequestOutcome::Executed(vec![Ok(Reply::Integer(2).into())]);
    assert_eq!(home.apply_request(commit), expected);
    assert_eq!(count_value_rows(&mut home), 0);
}

#[test]
fn commands_during_reclamation_of_flushed_keys_match_eager_flush() {
    let mut watch_outcome_counts = [0, 0];
    for seed in 0..4 {
        let (mut rng, mut replicas) = (StdRng::seed_from_u64(seed), Replicas::new(seed));
        for step in 0..600 {
            let db = rng.random_range(0..2);
            let key = make_numbered_key(db, rng.random_range(0..900));
            match rng.random_range(0..40) {
                0 => {
                    _ = replicas
                        .run_command(Command::Flush { db: rng.random_bool(0.7).then_some(db) })
                }
                1 | 2 => {
                    _ = replicas.apply_request(&make_fill_request(db, 0..rng.random_range(1..800)))
                }
                3..6 => {
                    replicas.shards.iter_mut().for_each(|shard| shard.advance_time(10));
                    replicas.apply_action(&Action::Tick);
                }
                6..12 => _ = replicas.apply_request(&make_request([make_set_step(key, Some(20))])),
                12..15 => _ = replicas.run_command(Command::Delete(vec![key])),
                15..20 => {
                    let op = KeyOp::TimeToLive(TimeUnit::Milliseconds);
                    replicas.run_command(Command::Key { key, op });
                }
                20..24 => {
                    let scan = Scan {
                        db,
                        cursor: rng.random(),
                        pattern: None,
                        count: 10,
                        type_name: None,
                    };
                    replicas.run_command(Command::Scan(scan.into()));
                }
                _ => {
                    let since =
                        LogIndex(replicas.shards[0].index.saturating_sub(rng.random_range(0..60)));
                    let watched_keys = vec![WatchedKey { key, since }];
                    let request = ShardRequest { watched_keys, ..make_request([Step::Multi]) };
                    let outcome = replicas.apply_request(&request);
                    watch_outcome_counts
                        [usize::from(outcome == RequestOutcome::WatchedKeyModified)] += 1;
                }
            }
            replicas.run_command(Command::Databases);
            replicas.maybe_reclaim(&mut rng, 12);
            if step % 25 == 0 {
                replicas.shards[2].assert_invariants();
            }
        }
        replicas.assert_equal_and_reclaimable();
    }
    assert!(watch_outcome_counts.iter().all(|&count| count > 100), "{watch_outcome_counts:?}");
}
