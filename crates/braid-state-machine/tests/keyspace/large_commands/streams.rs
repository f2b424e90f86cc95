//! Stream trims, and the paged copy of a stream within its shard.

use rand::SeedableRng;

use super::*;

const NO_LIMIT: Precision = Precision::Blocks { limit: Some(0) };

fn make_trim_command(threshold: Threshold, precision: Precision) -> Command {
    make_stream_command(StreamOp::Trim(Trim { threshold, precision, references: References::Keep }))
}

fn make_range_command(low: EntryId, high: EntryId, descending: bool) -> Command {
    make_stream_command(StreamOp::Range { low, high, count: Some(40), descending })
}

fn make_rewind_command(last: EntryId) -> Command {
    let arguments = SetId { last, entries_added: None, max_deleted: None };
    make_stream_command(StreamOp::SetId(Box::new(arguments)))
}

#[test]
fn trims_access_few_rows_and_leave_only_rows_of_retained_entries() {
    for (extent_count, precision, is_by_length) in [
        (5000, Precision::Exact, true),
        (60_000, Precision::Exact, true),
        (60_000, Precision::Exact, false),
        (60_000, NO_LIMIT, true),
        (60_000, NO_LIMIT, false),
    ] {
        let mut home = TestShard::new();
        home.apply_request(make_bulk_append(&make_key("s"), 1, extent_count, 1));
        let threshold = match is_by_length {
            true => Threshold::MaxLen(200),
            false => Threshold::MinId(EntryId::new(u64::from(extent_count) - 199, 0)),
        };
        let access_count = count_accesses(&mut home, make_trim_command(threshold, precision));
        // An eager trim of 60,000 extents reads and deletes 1,875 blocks.
        assert!(access_count < 500, "{access_count} accesses for {extent_count} extents");
        assert_eq!(home.read_all_ids().len(), 200);
        home.assert_invariants();
        let row_count = count_value_rows(&mut home);
        assert!(row_count < 12, "{row_count} rows remain of {extent_count} extents");
    }
}

#[test]
fn rewind_after_trim_reuses_ids_of_detached_entries() {
    let mut home = TestShard::new();
    for _ in 0..2 {
        home.apply_request(make_bulk_append(&make_key("s"), 1, 5000, 1));
        assert_eq!(home.read_all_ids().len(), 5000);
        home.run_command(make_trim_command(Threshold::MaxLen(0), Precision::Exact));
        assert_eq!(home.query_reclamation_backlog(), 1);
        home.run_command(make_rewind_command(EntryId::MIN));
        home.assert_invariants();
    }
    assert_eq!(count_value_rows(&mut home), 1);
}

/// Returns a command on the stream whose entries are within `low_ms..=high_ms`.
fn make_random_command(rng: &mut StdRng, low_ms: u64, high_ms: u64, length: u64) -> Command {
    let id = EntryId::new(rng.random_range(low_ms..=high_ms), rng.random_range(0..2));
    let threshold = match rng.random_range(0..5) {
        0 => Threshold::MaxLen(0),
        1 | 2 => Threshold::MaxLen(rng.random_range(0..=length)),
        _ => Threshold::MinId(id),
    };
    let limits = [None, Some(0), Some(0), Some(rng.random_range(1..5000))];
    let precision = limits
        .get(rng.random_range(0..7))
        .map_or(Precision::Exact, |&limit| Precision::Blocks { limit });
    let references =
        [References::Keep, References::Delete, References::Acked][rng.random_range(0..3)];
    let old_id = EntryId::new(rng.random_range(0..=high_ms), 0);
    match rng.random_range(0..30) {
        0..5 => make_stream_command(StreamOp::Trim(Trim { threshold, precision, references })),
        5..8 => make_trim_command(Threshold::MaxLen(length.saturating_sub(300)), precision),
        8..14 => {
            let ms_range = id.ms..id.ms + [2, 50, 2500][rng.random_range(0..3)];
            make_stream_command(StreamOp::Delete(ms_range.map(|ms| EntryId { ms, ..id }).collect()))
        }
        14 => make_stream_command(StreamOp::Delete([old_id].into_iter().collect())),
        15..18 => {
            let max_deleted = Some(EntryId::new(0, 1));
            let arguments =
                SetId { last: EntryId::new(high_ms + 1, 0), entries_added: None, max_deleted };
            make_stream_command(StreamOp::SetId(Box::new(arguments)))
        }
        18..22 => make_rewind_command(old_id),
        22..26 => make_range_command(old_id, EntryId::MAX, false),
        _ => make_range_command(EntryId::MIN, id, true),
    }
}

#[test]
fn commands_during_reclamation_of_detached_extents_match_eager_trims() {
    let mut detach_count = 0;
    for seed in 0..8 {
        let (mut rng, mut replicas) = (StdRng::seed_from_u64(seed), Replicas::new(seed));
        // With odd seeds, the stream starts with the rows of release 0.1.0.
        let mut rule_version = if seed % 2 == 1 { RuleVersion::V1 } else { RuleVersion::V2 };
        let mut last_ms = 0;
        for step in 0..120 {
            replicas.shards[1..]
                .iter_mut()
                .for_each(|it| it.leader_context.rule_version = rule_version);
            if step % 6 == 0 {
                let (extent_count, entry_count) =
                    (rng.random_range(500..5000), [1, 1, 3, 17][rng.random_range(0..4)]);
                replicas.apply_request(&make_bulk_append(
                    &make_key("s"),
                    last_ms + 1,
                    extent_count,
                    entry_count,
                ));
                rule_version = RuleVersion::V2;
            }
            let reply =
                replicas.run_command(make_stream_command(StreamOp::Overview)).unwrap().reply;
            let Reply::Overview(overview) = reply else { panic!("{reply:?}") };
            let (low, high) = overview.bounds.unwrap_or((EntryId::MIN, EntryId::new(last_ms, 0)));
            let backlog = replicas.shards[2].query_reclamation_backlog();
            replicas.run_command(make_random_command(&mut rng, low.ms, high.ms, overview.length));
            detach_count += u32::from(replicas.shards[2].query_reclamation_backlog() > backlog);
            if rng.random_ratio(1, 40) {
                replicas.run_command(Command::Copy(make_transfer("s", "copy")));
                replicas.run_command(Command::Rename(make_transfer("copy", "s")));
            }
            replicas.run_command(make_stream_command(StreamOp::Info));
            replicas.run_command(Command::Key { key: make_key("s"), op: KeyOp::MemoryUsage });
            let tail = Tail {
                after: EntryId::MIN,
                selection: TailSelection::Oldest,
                count: 5,
                max_bytes: 1000,
            };
            let reply = replicas
                .run_command(make_stream_command(StreamOp::Tail(Box::new(tail))))
                .unwrap()
                .reply;
            let Reply::Tail(info) = reply else { panic!("{reply:?}") };
            last_ms = info.last_generated.ms;
            replicas.maybe_reclaim(&mut rng, 2);
            if step % 15 == 0 {
                replicas.shards[2].assert_invariants();
            }
        }
        replicas.assert_equal_and_reclaimable();
    }
    assert!(detach_count > 20, "{detach_count} trims detached a prefix");
}

#[test]
fn paged_copy_within_shard_shares_fenced_batches_and_omits_detached_rows() {
    let mut home = TestShard::new();
    home.apply_request(make_bulk_append(&make_key("s"), 1, 9000, 1));
    home.collect_garbage();
    home.run_command(make_trim_command(Threshold::MaxLen(5000), Precision::Exact));
    let expected_ids = home.read_all_ids();
    let keys = Some(vec![make_key("copy"), make_key("s")]);
    let begin = TransactionStep::Begin { keys, participants: Vec::new() };
    let outcome = home.apply_request(make_request([Step::Transaction(begin)]));
    let RequestOutcome::Begun(id, _) = outcome else { panic!("{outcome:?}") };
    let mut run_step = |step, command: Option<Command>| {
        let steps = std::iter::once(Step::Transaction(step)).chain(command.map(Step::Run));
        let outcome = home.apply_request(make_request(steps));
        let RequestOutcome::Executed(mut results) = outcome else { panic!("{outcome:?}") };
        results.remove(0).unwrap().reply
    };
    let (mut from, mut object_number) = (RowName::default(), None);
    let value_header = loop {
        let export = Command::Export { key: make_key("s"), from };
        let Reply::TransferPage(page) = run_step(TransactionStep::Prepare(id), Some(export)) else {
            panic!()
        };
        let rows =
            page.rows.into_iter().map(|TransferRow { name, value, placement }| TransferRow {
                name,
                value,
                placement: placement.map(|it| it.map_batches(BatchRef::Staged)),
            });
        let import = TransactionStep::Import { id, object_number, rows: rows.collect() };
        let Reply::Integer(number) = run_step(import, None) else { panic!() };
        object_number = Some(number as u64);
        match page.next {
            Some(next) => from = next,
            None => break Box::new(page.value_header),
        }
    };
    let install = Command::Install { key: make_key("copy"), value_header, object_number };
    run_step(TransactionStep::Commit(id), Some(install));
    home.run_command(Command::Rename(make_transfer("copy", "s")));
    home.collect_garbage();
    assert_eq!((home.read_all_ids(), home.batch_counts.1), (expected_ids, 0));
}
