//! Entries that are added as one run must behave like entries that are added individually.
use braid_protocol::command::*;
use braid_protocol::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::test_shard::*;

pub fn make_random_trim(rng: &mut StdRng, base_id: EntryId) -> Trim {
    let threshold = match rng.random_bool(0.7) {
        true => Threshold::MaxLen(rng.random_range(0..30)),
        false => Threshold::MinId(EntryId {
            seq: (base_id.seq + 5).saturating_sub(rng.random_range(0..20)),
            ..base_id
        }),
    };
    let precision = match rng.random_range(0..3) {
        0 => Precision::Exact,
        1 => Precision::Blocks { limit: None },
        _ => Precision::Blocks { limit: Some(rng.random_range(0..9)) },
    };
    let references =
        [References::Keep, References::Delete, References::Acked][rng.random_range(0..3)];
    Trim { threshold, precision, references }
}

/// Runs the same random commands on two shards, and returns the first. The first shard receives its
/// entries in runs, and the second individually.
fn run_random_commands(seed: u64) -> TestShard {
    let (mut rng, mut homes) = (StdRng::seed_from_u64(seed), [TestShard::new(), TestShard::new()]);
    let mut commands =
        vec![make_create_group_command(), Command::ConfigSet(vec![(Setting::NodeMaxEntries, 4)])];
    commands.drain(..usize::from(seed.is_multiple_of(4)));
    let mut last_id = EntryId::MIN;
    for step in 0..60 {
        for command in commands.drain(..) {
            let [run_reply, single_reply] =
                homes.each_mut().map(|home| home.run_command(command.clone()).reply);
            assert_eq!(run_reply, single_reply, "seed {seed}, step {step}: {command:?}");
        }
        let trim = rng.random_bool(0.5).then(|| make_random_trim(&mut rng, last_id));
        let (options, count) =
            (AddOptions { trim, ..AddOptions::default() }, rng.random_range(1..12));
        last_id = homes[0].add_entries(&options, count).saturating_add(u64::from(count) - 1);
        (0..count).for_each(|_| _ = homes[1].add_entries(&options, 1));
        let [ids, single_ids] = homes.each_mut().map(TestShard::read_all_ids);
        assert_eq!(ids, single_ids, "seed {seed}, step {step}: {count} of {options:?}");

        let mut sample_ids =
            |probability| ids.iter().copied().filter(|_| rng.random_bool(probability)).collect();
        commands.extend([
            make_stream_command(StreamOp::Delete(sample_ids(0.1))),
            make_group_command(GroupOp::Ack(sample_ids(0.4))),
        ]);
        if !seed.is_multiple_of(4) {
            commands.extend([
                make_read_group_command(rng.random_range(1..12), None),
                make_stream_command(StreamOp::Groups),
            ]);
            commands.push(make_group_command(GroupOp::PendingSummary));
        }
    }
    homes.into_iter().next().unwrap()
}

#[test]
fn entry_run_trims_like_individual_adds() {
    (0..60).for_each(|seed| drop(run_random_commands(seed)));
}

#[test]
fn each_batch_is_freed_once_after_last_stream_copy_is_deleted() {
    for seed in 0..8 {
        let mut home = run_random_commands(seed);
        let idempotency = Idempotency { producer: "p".into(), key: "k".into() };
        home.add_entries(
            &AddOptions { idempotency: Some(Box::new(idempotency)), ..AddOptions::default() },
            1,
        );
        let ids = home.read_all_ids();
        let make_transfer =
            |from, to| Box::new(Transfer { from: make_key(from), to: make_key(to), replace: true });
        home.run_command(Command::Copy(make_transfer("s", "t")));
        home.run_command(Command::Rename(make_transfer("t", "s")));
        home.collect_garbage();
        assert_eq!(home.read_all_ids(), ids);
        assert!(home.batch_counts.1 < home.batch_counts.0);

        home.run_command(Command::Flush { db: None });
        home.advance_time(100_000);
        home.collect_garbage();
        assert_eq!(home.batch_counts.1, home.batch_counts.0, "seed {seed}");
        // Rows: the clock, a session and its result, a fence, counters, settings, two tombstones.
        assert_eq!(home.store.rows.0.len(), 9, "seed {seed}: {:?}", home.store.rows);
    }
}
