//! `XGROUP DELCONSUMER`.

use rand::SeedableRng;

use super::*;

fn make_read_command(consumer: &'static str, count: u64, claim_idle_ms: Option<u64>) -> Command {
    let mut command = make_read_group_command(count, claim_idle_ms);
    let Command::Read(read) = &mut command else { panic!() };
    read.reader.as_mut().unwrap().consumer = consumer.into();
    command
}

#[test]
fn deleting_dominant_consumer_accesses_rows_independent_of_its_pending_count() {
    let [small_count, large_count] = [2000, 10_000].map(|entry_count| {
        let mut home = TestShard::without_cache();
        home.run_command(make_create_group_command());
        home.apply_request(make_bulk_append(&make_key("s"), 1, entry_count, 1));
        home.run_command(make_read_command("small", 10, None));
        home.run_command(make_read_command("large", entry_count.into(), None));
        let command = make_group_command(GroupOp::DeleteConsumer("large".into()));
        let access_count = count_accesses(&mut home, command);
        home.run_command(make_stream_command(StreamOp::Trim(Trim {
            threshold: Threshold::MaxLen(0),
            precision: Precision::Exact,
            references: References::Keep,
        })));
        // The key, the group, one consumer, and its pending entries in three indexes.
        assert_eq!(count_value_rows(&mut home), 3 + 3 * 10);
        access_count
    });
    assert_eq!(small_count, large_count);
}

#[test]
fn commands_during_reclamation_of_deleted_consumer_match_eager_deletion() {
    for seed in 0..3 {
        let (mut rng, mut replicas) = (StdRng::seed_from_u64(seed), Replicas::new(seed));
        replicas.run_command(make_create_group_command());
        replicas.apply_request(&make_bulk_append(&make_key("s"), 1, 9000, 1));
        for step in 0..150 {
            let consumer = ["a", "b", "c"][rng.random_range(0..3)];
            let id = EntryId::new(rng.random_range(1..9000), 0);
            replicas.run_command(match (step % 30, rng.random_range(0..6)) {
                (5, _) => make_read_command("a", 1500, None),
                (15, _) => make_group_command(GroupOp::DeleteConsumer("a".into())),
                (_, 0) => make_read_command(consumer, 20, None),
                (_, 1) => make_read_command(consumer, 20, Some(0)),
                (_, 2) => make_group_command(GroupOp::Ack([id].into_iter().collect())),
                (_, 3) => {
                    let nack = Nack {
                        mode: NackMode::Fail,
                        ids: vec![id],
                        delivery_count: None,
                        force: true,
                    };
                    make_group_command(GroupOp::Nack(Box::new(nack)))
                }
                (_, 4) => make_group_command(GroupOp::Consumers),
                _ => make_pending_command(EntryId::MIN, 200),
            });
            replicas.run_command(make_group_command(GroupOp::PendingSummary));
            replicas.maybe_reclaim(&mut rng, 5);
            if step % 30 == 15 {
                replicas.shards[2].assert_invariants();
            }
        }
        replicas.assert_equal_and_reclaimable();
    }
}
