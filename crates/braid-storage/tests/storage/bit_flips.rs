//! Flips single bits in every file of a node with a large state. No read may return corrupt data.

use std::collections::BTreeMap;

use braid_storage::Error;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::*;

const FLIP_COUNT: u64 = 500;
const ROW_COUNT: u32 = 34_000;
const VALUE_BYTES: usize = 4000;
const BATCH_COUNT: u64 = 300;
const BATCH_BYTES: usize = 2000;
const PAGE_BYTES: usize = 4096;
const BRANCH_PAGE_TYPE: u8 = 2;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum FlipOutcome {
    DetectedAtOpen,
    DetectedByRead,
    DetectedByScrubber,
    /// All reads were correct and the scrubber found no damage, so the byte was unused.
    UnusedByte,
}

/// A label for a kind of data, and the file names and byte ranges that hold it.
type FlipTarget = (&'static str, Vec<(String, Range<usize>)>);

struct Fixture {
    disk: SimDisk,
    file_names: Vec<String>,
    identity: Vec<u8>,
    log: Vec<Entry>,
}

fn make_small_cache_options() -> Options {
    Options { row_cache_bytes: 2 << 20, ..make_scrub_options() }
}

fn is_freed(index: u64) -> bool {
    index < 100 && index.is_multiple_of(2)
}

impl Fixture {
    fn new() -> Self {
        let disk = SimDisk::new(0);
        let mut replica = TestReplica::open(&disk, make_options()).unwrap();
        replica.storage.write_history(&"history".into()).unwrap();
        (0..BATCH_COUNT).for_each(|index| replica.append_and_apply(make_entry(index, BATCH_BYTES)));
        let freed = (0..BATCH_COUNT).filter(|&index| is_freed(index));
        replica.state.free_batches(&freed.map(make_batch_name).collect::<Vec<_>>());
        replica.write_rows(0..0, None);
        replica.advance_time(8).unwrap();
        for start in (0..ROW_COUNT).step_by(2000) {
            replica.write_rows(start..start + 2000, Some(VALUE_BYTES));
        }
        let next_index = replica.group.log().last_index().unwrap() + 1;
        (next_index..next_index + 20)
            .for_each(|index| replica.append_and_apply(make_entry(index, BATCH_BYTES)));
        let log = replica.group.log().read(0..u64::MAX, usize::MAX).unwrap();
        replica.kill(&disk);
        assert!(ROW_COUNT as usize * VALUE_BYTES > 128 << 20);

        let _ = disk.remove_file("spare");
        let file_names = disk.list_files().unwrap();
        file_names.iter().for_each(|name| disk.open_file(name).unwrap().sync().unwrap());
        // No later write becomes durable, so `restore_disk` can revert all of them.
        disk.set_sync_disabled(true);
        Self { identity: read_file(&disk, "identity"), disk, file_names, log }
    }

    fn restore_disk(&self, flipped_name: &str, flipped_offset: usize) {
        for name in
            self.disk.list_files().unwrap().iter().filter(|name| !self.file_names.contains(name))
        {
            self.disk.remove_file(name).unwrap();
        }
        self.disk.sync().unwrap();
        self.disk.discard_unsynced_writes();
        self.disk.simulate_power_loss();
        assert_eq!(self.disk.list_files().unwrap(), self.file_names);
        if flipped_name == "identity" {
            // The scrubber may have replaced the file.
            self.disk.set_sync_disabled(false);
            overwrite_file(&self.disk, "identity", 0, &self.identity);
            self.disk.set_sync_disabled(true);
        } else {
            self.disk.flip_bit(flipped_name, flipped_offset);
        }
    }

    /// Uniformly random flips would rarely hit a small file, the header or a branch page.
    fn list_targets(&self) -> Vec<FlipTarget> {
        let list_files = |suffix: &'static str| {
            let names = self.file_names.iter().filter(|name| name.ends_with(suffix));
            let get_range = |name: &String| {
                let last_nonzero_offset =
                    read_file(&self.disk, name).iter().rposition(|&byte| byte != 0);
                (name.clone(), 0..last_nonzero_offset.unwrap() + 1)
            };
            (suffix, names.map(get_range).collect())
        };
        let database = read_file(&self.disk, "state.redb");
        let branch_pages = (PAGE_BYTES..database.len())
            .step_by(PAGE_BYTES)
            .filter(|&start| database[start] == BRANCH_PAGE_TYPE)
            .map(|start| ("state.redb".to_owned(), start..start + PAGE_BYTES));
        let suffixes =
            ["identity", "history", "log-position", ".log", ".pack", ".checksums", ".redb"];
        let mut targets = Vec::from(suffixes.map(list_files));
        targets.push(("branch page", branch_pages.collect()));
        targets.push(("database header", vec![("state.redb".into(), 0..512)]));
        targets
    }

    /// Panics on an incorrect result. Reads the log, the history, all batches, and every
    /// `row_step`-th row.
    fn check_reads(&self, replica: &TestReplica, row_step: usize) -> Result<()> {
        assert!(replica.group.log().read(0..u64::MAX, usize::MAX)? == self.log, "log mismatch");
        assert_eq!(replica.storage.read_history()?, Some("history".into()));
        for index in 0..BATCH_COUNT {
            let expected = (!is_freed(index)).then(|| make_batch(index, BATCH_BYTES));
            assert!(
                replica.group.read_batch(make_batch_name(index))? == expected,
                "batch {index} differs"
            );
        }
        replica.check_rows((0..ROW_COUNT).step_by(row_step), VALUE_BYTES)
    }

    fn run_flip(&self, name: &str, offset: usize, is_running: bool) -> FlipOutcome {
        let mut outcome = FlipOutcome::DetectedAtOpen;
        let mut detect_flip = || {
            if !is_running {
                self.disk.flip_bit(name, offset);
            }
            let replica = TestReplica::open(&self.disk, make_small_cache_options())?;
            if is_running {
                self.disk.flip_bit(name, offset);
            }
            outcome = FlipOutcome::DetectedByRead;
            self.check_reads(&replica, if name.starts_with("state.") { 1 } else { 100 })?;
            outcome = FlipOutcome::DetectedByScrubber;
            replica.storage.set_repairable(true);
            replica.storage.run_maintenance(Duration::ZERO)?;
            outcome = FlipOutcome::UnusedByte;
            Ok(())
        };
        let result = detect_flip();
        std::assert_matches!(result, Ok(()) | Err(Error::Damaged(_)));
        self.restore_disk(name, offset);
        outcome
    }
}

#[test]
fn bit_flips_in_large_state_never_return_corrupt_data() {
    let fixture = Fixture::new();
    let targets = fixture.list_targets();
    let mut counts = BTreeMap::<_, BTreeMap<_, u32>>::new();
    for (seed, (kind, ranges)) in (0..FLIP_COUNT).zip(targets.iter().cycle()) {
        let mut rng = StdRng::seed_from_u64(seed);
        let (name, range) = ranges.choose(&mut rng).unwrap();
        let (offset, is_running) = (rng.random_range(range.clone()), rng.random());
        println!("seed {seed}: {name} at {offset}, running: {is_running}");
        let outcome = fixture.run_flip(name, offset, is_running);
        *counts.entry(outcome).or_default().entry(kind).or_default() += 1;
    }
    println!("{counts:#?}");
    let detections =
        [FlipOutcome::DetectedAtOpen, FlipOutcome::DetectedByRead, FlipOutcome::DetectedByScrubber];
    assert!(detections.iter().all(|outcome| counts.contains_key(outcome)));
    // The disk was restored exactly each time, so each detection was caused by its own flip.
    fixture
        .check_reads(&TestReplica::open(&fixture.disk, make_small_cache_options()).unwrap(), 1)
        .unwrap();
}
