//! Commands on large values take effect at once, and reclamation steps delete the rows later.

mod collections;
mod consumers;
mod flush;
mod streams;

use braid_protocol::command::*;
use braid_protocol::*;
use rand::RngExt;
use rand::rngs::StdRng;

use crate::test_shard::*;

/// The first bytes of the row keys that values use: batch states, garbage, keys, expiry, objects and
/// the three reclamation queues.
const VALUE_TABLES: [u8; 8] = [5, 6, 8, 10, 12, 14, 27, 28];
/// An upper bound on the row accesses of one reclamation step.
const MAX_ACCESSES_PER_STEP: u64 = 8000;

/// Three shards that apply the same log. The first has rule version 1, and so deletes eagerly.
struct Replicas {
    shards: [TestShard; 3],
    seed: u64,
}

impl Replicas {
    fn new(seed: u64) -> Self {
        let mut shards = [TestShard::new(), TestShard::without_cache(), TestShard::new()];
        shards[0].leader_context.rule_version = RuleVersion::V1;
        Self { shards, seed }
    }

    #[track_caller]
    fn apply_request(&mut self, request: &ShardRequest) -> RequestOutcome {
        let [expected, actual @ ..] =
            self.shards.each_mut().map(|shard| shard.apply_request(request.clone()));
        for actual in actual {
            assert!(
                actual == expected,
                "seed {}: {:.500}: expected {:.500}, got {:.500}",
                self.seed,
                format!("{request:?}"),
                format!("{expected:?}"),
                format!("{actual:?}"),
            );
        }
        expected
    }

    /// Returns `None` if `command` is rejected.
    #[track_caller]
    fn run_command(&mut self, command: Command) -> Option<Output> {
        let outcome = self.apply_request(&make_request([Step::Run(command)]));
        let RequestOutcome::Executed(mut results) = outcome else { panic!("{outcome:?}") };
        results.remove(0).ok()
    }

    fn apply_action(&mut self, action: &Action) {
        self.shards.iter_mut().for_each(|shard| _ = shard.apply_action(action.clone()));
    }

    /// Applies a reclamation step with the probability `1 / interval`.
    fn maybe_reclaim(&mut self, rng: &mut StdRng, interval: u32) {
        if rng.random_ratio(1, interval) {
            self.apply_action(&Action::Reclaim);
        }
    }

    /// Asserts that the cache affects no row, and that deleting all keys leaves no row.
    fn assert_equal_and_reclaimable(mut self) {
        self.shards.iter_mut().for_each(TestShard::flush);
        let [_, uncached, cached] = &mut self.shards;
        assert!(uncached.store.rows == cached.store.rows, "seed {}: rows differ", self.seed);
        cached.assert_invariants();
        cached.apply_due_ticks();
        cached.assert_invariants();
        cached.run_command(Command::Flush { db: None });
        assert_eq!(count_value_rows(cached), 0, "seed {}", self.seed);
    }
}

fn make_request(steps: impl IntoIterator<Item = Step>) -> ShardRequest {
    ShardRequest { steps: steps.into_iter().collect(), ..ShardRequest::default() }
}

fn make_transfer(from: &'static str, to: &'static str) -> Box<Transfer> {
    Box::new(Transfer { from: make_key(from), to: make_key(to), replace: true })
}

/// Appends `extent_count` extents with non-consecutive IDs to `key`, all in one batch.
fn make_bulk_append(key: &Key, first_ms: u64, extent_count: u32, entry_count: u32) -> ShardRequest {
    let make_step = |index: u32| {
        let id = NewId::InMillisecond(first_ms + u64::from(index));
        let slice = BatchSlice {
            partition: (index % 3) as u16,
            batch: BatchRef::Inline(0),
            start: index * entry_count,
            count: entry_count,
            size_bytes: entry_count * (10 + index % 7),
        };
        Step::Order(OrderRecord {
            key: key.clone(),
            options: AddOptions { id, ..AddOptions::default() },
            layout: Layout::default(),
            placement: EntryPlacement::from_slice(slice),
        })
    };
    ShardRequest { batch_count: 1, ..make_request((0..extent_count).map(make_step)) }
}

fn count_accesses(home: &mut TestShard, command: Command) -> u64 {
    home.store.access_count.set(0);
    home.run_command(command);
    home.store.access_count.get()
}

/// Runs reclamation and garbage collection to the end, and counts the rows of [`VALUE_TABLES`].
fn count_value_rows(home: &mut TestShard) -> usize {
    while home.query_reclamation_backlog() > 0 {
        home.store.access_count.set(0);
        home.apply_action(Action::Reclaim);
        let access_count = home.store.access_count.get();
        assert!(access_count < MAX_ACCESSES_PER_STEP, "a step accessed {access_count} rows");
    }
    home.collect_garbage();
    home.store.rows.0.keys().filter(|key| VALUE_TABLES.contains(&key[0])).count()
}
