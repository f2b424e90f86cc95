//! Tests of the storage's public API.
#![allow(clippy::unwrap_used)]

mod bit_flips;
mod caches;
mod crashes;
mod faults;
mod golden_bytes;
mod hole_punching;
mod migration;
mod scrub;
mod snapshots;
mod space;

use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use braid_protocol::{Batch, BatchBuilder, BatchName, LogIndex, NodeId, ShardId};
use braid_state_machine::Store;
use braid_storage::sim::SimDisk;
use braid_storage::{Disk, Entry, Options, RaftGroup, RaftGroupId, Result, State, Storage};
use bytes::Bytes;

/// Uses limits small enough that a short test fills segments and overflows caches.
fn make_options() -> Options {
    Options {
        use_threads: false,
        min_segment_bytes: 32 << 10,
        max_segment_bytes: 64 << 10,
        entry_cache_bytes: 8 << 10,
        batch_cache_bytes: 8 << 10,
        checkpoint_log_bytes: 128 << 10,
        ..Options::new(NodeId(1), 77)
    }
}

/// With these options, each call of `run_maintenance` performs a full scrub pass.
fn make_scrub_options() -> Options {
    Options { scrub_bytes_per_second: u64::MAX, min_scrub_delay: Duration::ZERO, ..make_options() }
}

fn read_file(disk: &impl Disk, name: &str) -> Vec<u8> {
    let mut bytes = vec![0; disk.get_file_size(name).unwrap() as usize];
    disk.open_file(name).unwrap().read(0, &mut bytes).unwrap();
    bytes
}

fn overwrite_file(disk: &impl Disk, name: &str, offset: usize, bytes: &[u8]) {
    let file = disk.open_file(name).unwrap();
    file.write(offset as u64, &mut [IoSlice::new(bytes)]).unwrap();
    file.sync().unwrap();
}

/// Returns the name of the first file that has `suffix` and contains `needle`, and the offset of
/// the match.
fn find_bytes(disk: &impl Disk, suffix: &str, needle: &[u8]) -> (String, usize) {
    let names = disk.list_files().unwrap().into_iter().filter(|name| name.ends_with(suffix));
    let search_file = |name: String| {
        let offset = read_file(disk, &name).windows(needle.len()).position(|it| it == needle)?;
        Some((name, offset))
    };
    { names }.find_map(search_file).unwrap()
}

fn make_key(number: u32) -> [u8; 4] {
    number.to_be_bytes()
}

fn make_value(number: u32, value_bytes: usize) -> Bytes {
    format!("row{number:05}").repeat(value_bytes / 8).into()
}

fn make_batch(seed: u64, value_bytes: usize) -> Batch {
    let mut builder = BatchBuilder::default();
    builder.push([&seed.to_le_bytes()[..], &vec![seed as u8; value_bytes]].into_iter());
    builder.finish()
}

fn make_batch_name(index: u64) -> BatchName {
    BatchName { shard: ShardId(0), index: LogIndex(index), ordinal: 0 }
}

fn make_entry(index: u64, value_bytes: usize) -> Entry {
    Entry {
        index,
        data: format!("head {index}").into(),
        batches: vec![make_batch(index, value_bytes)],
    }
}

struct TestReplica {
    storage: Storage,
    group: RaftGroup,
    state: State,
    now: Duration,
}

impl TestReplica {
    fn open(disk: &(impl Disk + Clone), options: Options) -> Result<Self> {
        let storage = Storage::open(Arc::new(disk.clone()), options)?;
        let (group, state) = storage.open_group(RaftGroupId::Shard(ShardId(0)))?;
        Ok(Self { storage, group, state, now: Duration::ZERO })
    }

    fn append_and_apply(&mut self, entry: Entry) {
        self.group.log().append([entry.clone()], Result::unwrap);
        self.storage.flush_log().unwrap();
        self.state.retain_batches(entry.index, &entry.batches).unwrap();
        self.state.set_applied(entry.index, Bytes::new());
    }

    /// Writes the rows in `numbers`, or deletes them if `value_bytes` is `None`, and checkpoints.
    fn write_rows(&mut self, numbers: Range<u32>, value_bytes: Option<usize>) {
        for number in numbers {
            let key = make_key(number);
            match value_bytes {
                Some(bytes) => self.state.put(&key, make_value(number, bytes)).unwrap(),
                None => self.state.delete(&key).unwrap(),
            }
        }
        self.append_and_apply(make_entry(
            self.state.applied().map_or(0, |applied| applied.index + 1),
            1,
        ));
        self.state.freeze().write().unwrap();
    }

    /// Panics on an incorrect value. Returns the storage's error if a read fails.
    fn check_rows(&self, numbers: impl Iterator<Item = u32>, value_bytes: usize) -> Result<()> {
        for number in numbers {
            let row = self.state.get(&make_key(number));
            let row = row.map_err(|_| self.storage.fatal_error().unwrap())?;
            assert!(
                row.as_deref() == Some(&make_value(number, value_bytes)),
                "row {number} has an incorrect value"
            );
        }
        Ok(())
    }

    /// Simulates a process crash: nothing more is written, and the page cache survives.
    fn kill(self, disk: &SimDisk) {
        disk.fail_after_operations(0);
        drop(self);
        disk.clear_failure();
    }

    /// Advances the clock by 11 s, `step_count` times. Each step runs maintenance, and any due
    /// checkpoint and log purge.
    fn advance_time(&mut self, step_count: u32) -> Result<()> {
        for _ in 0..step_count {
            self.now += Duration::from_secs(11);
            while self.storage.run_maintenance(self.now)? {}
            if self.group.is_checkpoint_due() {
                self.state.freeze().write()?;
            }
            if let Some(purge_index) = self.group.get_purge_index(None) {
                self.group.log().purge(purge_index, Bytes::new())?;
            }
            self.storage.flush_log()?;
        }
        Ok(())
    }
}
