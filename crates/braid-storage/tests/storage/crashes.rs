//! Random operations and power losses, checked against a model.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use braid_state_machine::{Direction, MemoryStore};
use braid_storage::Error;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

/// The expected rows and live batches after applying an entry.
type Model = (MemoryStore, BTreeMap<u64, Batch>);

#[derive(Default)]
struct History {
    entries: Vec<Entry>,
    states: Vec<Model>,
    acknowledged_count: Arc<AtomicU64>,
    checkpointed_count: usize,
}

fn collect_rows(store: &dyn Store, start: u8, end: u8, direction: Direction) -> Vec<Vec<u8>> {
    let mut scanned_rows = Vec::new();
    let mut visit = |key: &[u8], value: &[u8]| {
        scanned_rows.push([key, value].concat());
        ControlFlow::Continue(())
    };
    store.scan(&[start][..]..&[end][..], direction, &mut visit).unwrap();
    scanned_rows
}

impl History {
    fn apply_next_entry(&mut self, replica: &mut TestReplica) -> Result<()> {
        let Some(entry) = self.entries.get(self.states.len()) else { return Ok(()) };
        let (mut store, mut batches) = self.states.last().cloned().unwrap_or_default();
        let (state, mut rng) = (&mut replica.state, StdRng::seed_from_u64(entry.index));
        let first_key = rng.random_range(0..40);
        let is_put = rng.random_bool(0.5);
        for key in first_key..first_key + rng.random_range(0..8) {
            for store in [&mut store as &mut dyn Store, state] {
                let result = if is_put {
                    store.put(&[key], entry.data.clone())
                } else {
                    store.delete(&[key])
                };
                result.unwrap();
            }
        }
        state.retain_batches(entry.index, &entry.batches)?;
        batches.insert(entry.index, entry.batches[0].clone());
        if batches.len() > 12 {
            let freed_index = *batches.keys().nth(rng.random_range(0..12)).unwrap();
            batches.remove(&freed_index);
            state.free_batches(&[make_batch_name(freed_index)]);
        }
        state.set_applied(entry.index, Bytes::new());
        let (start, end) = (rng.random_range(0..30), rng.random_range(10..50));
        for direction in [Direction::Forward, Direction::Backward] {
            assert_eq!(
                collect_rows(state, start, end, direction),
                collect_rows(&store, start, end, direction)
            );
        }
        assert_eq!(state.get(&[start]).unwrap(), store.get(&[start]).unwrap());
        self.states.push((store, batches));
        Ok(())
    }

    fn run_random_operation(&mut self, replica: &mut TestReplica, rng: &mut StdRng) -> Result<()> {
        let (log, index) = (replica.group.log(), self.entries.len() as u64);
        match rng.random_range(0..40) {
            0..16 => {
                let batches = vec![make_batch(rng.random(), rng.random_range(0..5000))];
                self.entries.push(Entry { batches, ..make_entry(index, 0) });
                let acknowledged_count = self.acknowledged_count.clone();
                log.append(self.entries.last().cloned(), move |result| {
                    result.iter().for_each(|()| acknowledged_count.store(index + 1, Relaxed));
                });
            }
            16..32 => self.apply_next_entry(replica)?,
            32..35 => drop(replica.storage.flush_log()?),
            35 => drop(replica.state.freeze()),
            36 => {
                replica.state.freeze().write()?;
                self.checkpointed_count = self.states.len();
            }
            37 => {
                // An entry from another leader, which is truncated before it is acknowledged.
                log.append([make_entry(index, 1)], drop);
                log.truncate(index)?;
            }
            _ => replica.advance_time(1)?,
        }
        Ok(())
    }

    /// Also runs the scrubber, which must not report the remains of a crash as damage.
    fn run_until_failure(&mut self, disk: &SimDisk, rng: &mut StdRng) {
        let mut run_operations = || -> Result<()> {
            let mut replica = TestReplica::open(disk, make_scrub_options())?;
            replica.storage.set_repairable(true);
            self.check_recovery(&replica);
            loop {
                self.run_random_operation(&mut replica, rng)?;
            }
        };
        let error = run_operations().unwrap_err();
        std::assert_matches!(error, Error::Io { .. }, "{error}");
    }

    fn check_recovery(&mut self, replica: &TestReplica) {
        let log = replica.group.log();
        let applied_count = replica.state.applied().map_or(0, |it| it.index as usize + 1);
        let mut recovered_entries = log.read(0..u64::MAX, usize::MAX).unwrap();
        let first_index =
            log.first_index().map_or(applied_count, |first_index| first_index as usize);
        let end = first_index + recovered_entries.len();
        assert!(
            first_index <= applied_count
                && applied_count <= end
                && applied_count >= self.checkpointed_count
        );
        // A truncated entry may survive a crash that loses the truncation.
        let end = end
            - usize::from(
                recovered_entries.pop_if(|last| *last == make_entry(last.index, 1)).is_some(),
            );
        assert!(
            end as u64 >= self.acknowledged_count.load(Relaxed),
            "an acknowledged entry was lost"
        );
        assert_eq!(recovered_entries, self.entries[first_index..end]);
        self.entries.truncate(end);
        self.states.truncate(applied_count);
        let (store, batches) = self.states.last().cloned().unwrap_or_default();
        assert_eq!(
            collect_rows(&replica.state, 0, 99, Direction::Forward),
            collect_rows(&store, 0, 99, Direction::Forward)
        );
        for index in 0..end as u64 {
            assert_eq!(
                replica.group.read_batch(make_batch_name(index)).unwrap().as_ref(),
                batches.get(&index)
            );
        }
    }
}

#[test]
fn acknowledged_entries_survive_power_loss() {
    for seed in 0..24 {
        println!("seed {seed}");
        let (disk, mut rng) = (SimDisk::new(seed), StdRng::seed_from_u64(seed));
        let mut history = History::default();
        for _ in 0..12 {
            let max_operations = [60, 600, 600][rng.random_range(0..3)];
            disk.fail_after_operations(rng.random_range(0..max_operations));
            history.run_until_failure(&disk, &mut rng);
            disk.simulate_power_loss();
        }
        history.check_recovery(&TestReplica::open(&disk, make_options()).unwrap());
        assert!(history.acknowledged_count.load(Relaxed) > 20);
    }
}

#[test]
fn recovery_after_failed_sync_bypasses_page_cache() {
    for seed in 0..24 {
        println!("seed {seed}");
        let (disk, mut rng) = (SimDisk::new(seed), StdRng::seed_from_u64(seed));
        let mut history = History::default();
        for _ in 0..4 {
            for _ in 0..3 {
                disk.fail_sync_after(rng.random_range(0..80));
                history.run_until_failure(&disk, &mut rng);
            }
            disk.simulate_power_loss();
        }
        history.check_recovery(&TestReplica::open(&disk, make_options()).unwrap());
        assert!(history.acknowledged_count.load(Relaxed) > 20);
    }
}

#[test]
fn disabling_sync_loses_acknowledged_entries() {
    let is_entry_lost = |seed| {
        let disk = SimDisk::new(seed);
        let mut replica = TestReplica::open(&disk, make_options()).unwrap();
        disk.set_sync_disabled(true);
        replica.append_and_apply(make_entry(0, 2000));
        disk.fail_after_operations(0);
        drop(replica);
        disk.simulate_power_loss();
        TestReplica::open(&disk, make_options())
            .is_ok_and(|it| it.group.log().last_index().is_none())
    };
    assert!((0..8).any(is_entry_lost));
}

/// If a scan visited each deleted row, this test would take about 100 million steps.
#[test]
fn scans_skip_deleted_rows_at_both_ends_of_checkpoint() {
    let TestReplica { storage: _storage, mut state, .. } =
        TestReplica::open(&SimDisk::new(0), make_options()).unwrap();
    let mut keys: std::collections::VecDeque<_> = (0..20_000u16).map(u16::to_be_bytes).collect();
    keys.iter().for_each(|key| state.put(key, Bytes::new()).unwrap());
    state.set_applied(0, Bytes::new());
    state.freeze().write().unwrap();
    for direction in [Direction::Forward, Direction::Backward].into_iter().cycle().take(20_001) {
        let mut first_key = None;
        let mut visit = |key: &[u8], _: &[u8]| {
            first_key = <[u8; 2]>::try_from(key).ok();
            ControlFlow::Break(())
        };
        state.scan(&[][..]..&[255][..], direction, &mut visit).unwrap();
        let is_forward = direction == Direction::Forward;
        assert_eq!(first_key, if is_forward { keys.pop_front() } else { keys.pop_back() });
        first_key.iter().for_each(|key| state.delete(key).unwrap());
    }
}
