//! Index blocks, the row cache and compaction must not change any reply.

use std::collections::HashMap;

use braid_protocol::command::*;
use braid_protocol::*;
use braid_state_machine::COMPACTION_DELAY;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::entry_runs::make_random_trim;
use crate::test_shard::*;

const COMPACTION_DELAY_MS: u64 = COMPACTION_DELAY.as_millis() as u64;

/// A shard, and the contents of its batches. An entry's payload is a number.
struct ShardWithBatches {
    home: TestShard,
    batches: HashMap<BatchName, Vec<u64>>,
}

impl ShardWithBatches {
    fn new(home: TestShard) -> Self {
        Self { home, batches: HashMap::new() }
    }

    fn record_batch(&mut self, ordinal: u32, payloads: Vec<u64>) {
        let name = BatchName { shard: ShardId(0), index: LogIndex(self.home.index), ordinal };
        self.batches.insert(name, payloads);
    }

    fn append(
        &mut self,
        options: &AddOptions,
        payloads: Vec<u64>,
        is_shared: bool,
    ) -> RequestOutcome {
        // Release 0.1.0 had no shared batches.
        let is_shared = is_shared && self.home.leader_context.rule_version != RuleVersion::V1;
        let batch = if is_shared { BatchRef::Shared(0) } else { BatchRef::Inline(0) };
        let request = make_append_request(options, batch, payloads.len() as u32);
        let outcome = self.home.apply_request(request);
        self.record_batch(0, payloads);
        outcome
    }

    fn resolve_entries(&self, extents: &[Extent]) -> Vec<(EntryId, u64)> {
        let resolve_extent = |extent: &Extent| {
            let slice = &extent.placement.slices[0];
            let payloads = &self.batches[&slice.batch][slice.start as usize..];
            extent.id_run().iter_ids().zip(payloads.iter().copied()).collect::<Vec<_>>()
        };
        extents.iter().flat_map(resolve_extent).collect()
    }

    fn run_command(
        &mut self,
        command: &Command,
    ) -> Result<(Reply, Vec<(EntryId, u64)>), CommandError> {
        let steps = vec![Step::Run(command.clone())];
        let outcome = self.home.apply_request(ShardRequest { steps, ..ShardRequest::default() });
        let RequestOutcome::Executed(mut results) = outcome else { panic!("{outcome:?}") };
        results.remove(0).map(|output| (output.reply, self.resolve_entries(&output.extents)))
    }

    fn compact(&mut self, tasks: Vec<CompactionTask>) {
        let batches: Vec<_> =
            tasks.iter().map(|task| self.resolve_entries(&task.extents)).collect();
        self.home.apply_action(Action::Compact(tasks.into_iter().map(Compaction::from).collect()));
        for (ordinal, entries) in (0..).zip(batches.iter().filter(|it| !it.is_empty())) {
            self.record_batch(ordinal, entries.iter().map(|&(_, payload)| payload).collect());
        }
    }
}

fn make_range_command(
    low: EntryId,
    high: EntryId,
    count: Option<u64>,
    descending: bool,
) -> Command {
    make_stream_command(StreamOp::Range { low, high, count, descending })
}

fn make_random_commands(rng: &mut StdRng, ids: &[EntryId]) -> Vec<Command> {
    let mut pick_id = || ids.choose(rng).copied().unwrap_or_default();
    let (first_id, second_id) = (pick_id(), pick_id());
    let (low, high) = (first_id.min(second_id), first_id.max(second_id));
    let make_transfer =
        |from, to| Box::new(Transfer { from: make_key(from), to: make_key(to), replace: true });
    let make_delete = |ids: IdSet| make_stream_command(StreamOp::Delete(ids));
    match rng.random_range(0..100) {
        0 => vec![Command::Copy(make_transfer("s", "t"))],
        1 => {
            vec![Command::Rename(make_transfer("s", "u")), Command::Rename(make_transfer("t", "s"))]
        }
        2 => {
            let last = ids.last().copied().unwrap_or_default();
            let arguments = SetId { last, entries_added: None, max_deleted: None };
            vec![make_stream_command(StreamOp::SetId(Box::new(arguments)))]
        }
        3 => vec![make_delete(ids.iter().copied().filter(|id| (low..high).contains(id)).collect())],
        4 => vec![make_stream_command(StreamOp::Trim(make_random_trim(rng, low)))],
        5..20 => vec![make_delete([low, high].into_iter().collect())],
        20..35 => {
            let threshold = match rng.random_bool(0.5) {
                true => Threshold::MaxLen(ids.len().saturating_sub(rng.random_range(0..9)) as u64),
                false => Threshold::MinId(ids.get(rng.random_range(0..9)).copied().unwrap_or(low)),
            };
            let trim = Trim { threshold, ..make_random_trim(rng, low) };
            vec![make_stream_command(StreamOp::Trim(trim))]
        }
        _ => vec![make_range_command(low, high, Some(rng.random_range(1..80)), rng.random())],
    }
}

#[test]
fn blocks_cache_and_compaction_match_single_uncached_rows() {
    let mut compacted_extent_count = 0;
    for seed in 0..12 {
        let mut rng = StdRng::seed_from_u64(seed);
        let homes = [TestShard::without_cache(), TestShard::without_cache(), TestShard::new()];
        let mut shards = homes.map(ShardWithBatches::new);
        shards[0].home.leader_context.rule_version = RuleVersion::V1;
        let mut commands = vec![Command::ConfigSet(vec![(Setting::NodeMaxEntries, 7)])];
        let mut listed_tasks: Option<Vec<CompactionTask>> = None;
        for step in 0..500_u64 {
            commands.push(make_range_command(EntryId::MIN, EntryId::MAX, None, false));
            let mut ids = Vec::new();
            for command in commands.drain(..) {
                let [expected, actual @ ..] = shards.each_mut().map(|it| it.run_command(&command));
                assert_eq!(
                    actual,
                    [expected.clone(), expected.clone()],
                    "seed {seed}, step {step}: {command:?}"
                );
                ids = expected.iter().flat_map(|(_, entries)| entries).map(|&(id, _)| id).collect();
            }
            // Tasks are applied one step after they were listed, so they can be stale.
            match listed_tasks.take() {
                Some(tasks) => shards[1..].iter_mut().for_each(|it| it.compact(tasks.clone())),
                None => listed_tasks = Some(shards[2].home.list_compaction_tasks()),
            }
            compacted_extent_count +=
                listed_tasks.iter().flatten().flat_map(|it| &it.extents).count();

            let count = if rng.random_ratio(1, 60) { 20 } else { rng.random_range(1..4) };
            let trim = (seed % 3 == 0).then_some(Trim {
                threshold: Threshold::MaxLen(150),
                precision: Precision::Blocks { limit: None },
                references: References::Keep,
            });
            let (options, is_shared) = (AddOptions { trim, ..AddOptions::default() }, rng.random());
            let duration_ms = [0, 1, 700][rng.random_range(0..3)];
            let outcomes = shards.each_mut().map(|shard| {
                shard.home.advance_time(duration_ms);
                shard.append(&options, (step * 100..step * 100 + count).collect(), is_shared)
            });
            assert!(outcomes.iter().all(|it| *it == outcomes[0]), "seed {seed}, step {step}");
            commands = make_random_commands(&mut rng, &ids);
            if step % 50 == 0 {
                shards[2].home.assert_invariants();
            }
        }
        shards.iter_mut().for_each(|shard| shard.home.flush());
        assert_eq!(shards[1].home.store.rows, shards[2].home.store.rows, "seed {seed}");
    }
    assert!(compacted_extent_count > 1000, "{compacted_extent_count} extents were compacted");
}

#[test]
fn compaction_releases_every_shared_batch_and_then_stops() {
    let mut shard = ShardWithBatches::new(TestShard::new());
    for payload in 0..3000 {
        shard.home.advance_time(1);
        shard.append(&AddOptions::default(), vec![payload], true);
    }
    assert_eq!(shard.home.list_compaction_tasks(), []);
    shard.home.advance_time(COMPACTION_DELAY_MS + 1);
    let mut step_count = 0;
    while let tasks = shard.home.list_compaction_tasks()
        && !tasks.is_empty()
    {
        shard.compact(tasks);
        step_count += 1;
    }
    assert_eq!(step_count, 3);
    shard.home.collect_garbage();
    assert_eq!(shard.home.batch_counts.1, 3000);
    let (_, entries) =
        shard.run_command(&make_range_command(EntryId::MIN, EntryId::MAX, None, false)).unwrap();
    assert!(entries.iter().map(|&(_, payload)| payload).eq(0..3000));
}

#[test]
fn small_appends_and_trims_that_remove_nothing_access_no_rows_of_the_stream() {
    let mut home = TestShard::new();
    let trim = Trim {
        threshold: Threshold::MaxLen(100),
        precision: Precision::Blocks { limit: None },
        references: References::Keep,
    };
    let options = AddOptions { trim: Some(trim), ..AddOptions::default() };
    (0..130).for_each(|_| _ = home.add_entries(&options, 1));
    let [single_access_count, many_access_count] = [1, 20].map(|order_count| {
        let mut request = make_append_request(&options, BatchRef::Inline(0), 1);
        request.steps = vec![request.steps[0].clone(); order_count];
        home.store.access_count.set(0);
        home.apply_request(request);
        home.store.access_count.get()
    });
    assert_eq!(single_access_count, many_access_count);
}
