//! A deterministic in-memory disk, which can lose any unsynced data in a simulated power loss.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind, IoSlice};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::{Disk, DiskFile, DiskSpace};

/// A power loss persists or discards each sector of an unsynced write independently.
const SECTOR_BYTES: usize = 512;
/// The granularity at which hole punching frees space.
const BLOCK_BYTES: usize = 4096;

/// Clones share the same state.
#[derive(Clone)]
pub struct SimDisk(Arc<Mutex<DiskState>>);

type FileTable = BTreeMap<String, Arc<Mutex<FileContents>>>;

struct DiskState {
    rng: StdRng,
    files: FileTable,
    /// The file table at the last sync, and after each later change. A power loss reverts to a
    /// random one of them.
    file_table_history: Vec<FileTable>,
    /// Incremented by each power loss, which invalidates all open files and locks.
    boot_count: u64,
    is_locked: bool,
    capacity_bytes: u64,
    /// The space used by files outside this directory.
    external_bytes: u64,
    operations_before_failure: Option<u64>,
    /// The number of file syncs that succeed before one fails.
    syncs_before_failure: Option<u32>,
    is_sync_disabled: bool,
    latency: Duration,
    /// `Some` while file syncs are blocked. Notified when they are unblocked.
    sync_blocker: Option<Arc<Condvar>>,
}

#[derive(Default)]
struct FileContents {
    /// The contents as seen through the page cache.
    current: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<UnsyncedChange>,
    /// The numbers of the deallocated blocks of `current`.
    holes: BTreeSet<usize>,
}

enum UnsyncedChange {
    Sector(usize, Vec<u8>),
    Resize(usize),
    Hole(Range<usize>),
}

impl UnsyncedChange {
    fn apply(&self, contents: &mut Vec<u8>) {
        match self {
            Self::Sector(offset, bytes) => {
                resize_buffer(contents, contents.len().max(offset + bytes.len()));
                contents[*offset..][..bytes.len()].copy_from_slice(bytes);
            }
            Self::Resize(size) => resize_buffer(contents, *size),
            Self::Hole(_) => self.apply_to_range(0, contents),
        }
    }

    /// Applies the change to `out`, which holds the file's contents from offset `start`.
    fn apply_to_range(&self, start: usize, out: &mut [u8]) {
        let changed_range = match self {
            Self::Sector(offset, bytes) => *offset..offset + bytes.len(),
            Self::Resize(size) => *size..usize::MAX,
            Self::Hole(range) => range.clone(),
        };
        let overlap = changed_range.start.max(start)..changed_range.end.min(start + out.len());
        if !overlap.is_empty() {
            let out = &mut out[overlap.start - start..overlap.end - start];
            match self {
                Self::Sector(offset, bytes) => {
                    out.copy_from_slice(&bytes[overlap.start - offset..overlap.end - offset]);
                }
                Self::Resize(_) | Self::Hole(_) => out.fill(0),
            }
        }
    }
}

/// In unoptimized builds, this is many times faster than `Vec::resize`.
fn resize_buffer(bytes: &mut Vec<u8>, size: usize) {
    bytes.truncate(size);
    bytes.extend_from_slice(&vec![0; size - bytes.len()]);
}

impl FileContents {
    fn apply_change(&mut self, change: UnsyncedChange) {
        change.apply(&mut self.current);
        match &change {
            UnsyncedChange::Sector(offset, _) => drop(self.holes.remove(&(offset / BLOCK_BYTES))),
            UnsyncedChange::Resize(size) => drop(self.holes.split_off(&(size / BLOCK_BYTES))),
            UnsyncedChange::Hole(range) => {
                let end = range.end.min(self.current.len());
                self.holes.extend(range.start.div_ceil(BLOCK_BYTES)..end / BLOCK_BYTES);
            }
        }
        self.unsynced.push(change);
    }

    fn used_bytes(&self) -> usize {
        self.current.len() - self.holes.len() * BLOCK_BYTES
    }

    /// Simulates direct I/O: reads the durable contents with the unsynced changes applied.
    fn read_uncached(&self, start: usize, out: &mut [u8]) {
        let durable = self.durable.get(start..).unwrap_or_default();
        let (stored, unwritten) = out.split_at_mut(durable.len().min(out.len()));
        stored.copy_from_slice(&durable[..stored.len()]);
        unwritten.fill(0);
        self.unsynced.iter().for_each(|change| change.apply_to_range(start, out));
    }

    /// As on Linux, sectors whose writeback failed remain in the page cache and are marked clean.
    fn fail_sync(&mut self, rng: &mut StdRng) {
        let probability = [0.0, 0.5, 1.0][rng.random_range(0..3)];
        self.unsynced
            .retain(|it| !matches!(it, UnsyncedChange::Sector(..)) || rng.random_bool(probability));
        self.unsynced.push(UnsyncedChange::Resize(self.current.len()));
    }
}

impl SimDisk {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(DiskState {
            rng: StdRng::seed_from_u64(seed),
            files: FileTable::new(),
            file_table_history: vec![FileTable::new()],
            boot_count: 0,
            is_locked: false,
            capacity_bytes: 1 << 40,
            external_bytes: 0,
            operations_before_failure: None,
            syncs_before_failure: None,
            is_sync_disabled: false,
            latency: Duration::ZERO,
            sync_blocker: None,
        })))
    }

    /// Returns a new disk with a synced copy of every file, as a file system snapshot would.
    pub fn copy_files(&self, seed: u64) -> Self {
        let copy = Self::new(seed);
        let mut state = copy.0.lock();
        for (name, file) in &self.0.lock().files {
            let file = file.lock();
            let (current, holes) = (file.current.clone(), file.holes.clone());
            let contents =
                FileContents { durable: current.clone(), current, unsynced: Vec::new(), holes };
            state.files.insert(name.clone(), Arc::new(Mutex::new(contents)));
        }
        state.file_table_history = vec![state.files.clone()];
        drop(state);
        copy
    }

    /// Sets [`Disk::simulated_latency`]. The value persists across a power loss.
    pub fn set_latency(&self, latency: Duration) {
        self.0.lock().latency = latency;
    }

    /// Makes file syncs block the calling thread until the returned guard is dropped.
    pub fn block_syncs(&self) -> SyncBlockGuard<'_> {
        self.0.lock().sync_blocker.get_or_insert_default();
        SyncBlockGuard(self)
    }

    fn wait_until_syncs_are_unblocked(&self) {
        let mut state = self.0.lock();
        while let Some(blocker) = state.sync_blocker.clone() {
            blocker.wait(&mut state);
        }
    }

    /// Discards a random subset of the unsynced changes, and restarts the disk. A storage writes
    /// when it is dropped, so first call `fail_after_operations(0)` and drop or close the storage.
    pub fn simulate_power_loss(&self) {
        let state = &mut *self.0.lock();
        state.files = state
            .file_table_history
            .swap_remove(state.rng.random_range(0..state.file_table_history.len()));
        state.file_table_history = vec![state.files.clone()];
        for file in state.files.values() {
            let FileContents { current, durable, unsynced, holes } = &mut *file.lock();
            let probability = [0.0, 0.5, 0.9, 1.0][state.rng.random_range(0..4)];
            let persisted = unsynced.drain(..).filter(|_| state.rng.random_bool(probability));
            persisted.for_each(|change| change.apply(durable));
            current.clone_from(durable);
            let get_block =
                |block: usize| current.get(block * BLOCK_BYTES..(block + 1) * BLOCK_BYTES);
            holes.retain(|&block| get_block(block) == Some(&[0; BLOCK_BYTES]));
        }
        state.boot_count += 1;
        (state.is_locked, state.operations_before_failure, state.syncs_before_failure) =
            (false, None, None);
    }

    /// Makes the next [`Self::simulate_power_loss`] discard every write that is currently unsynced.
    pub fn discard_unsynced_writes(&self) {
        self.0.lock().files.values().for_each(|file| file.lock().unsynced.clear());
    }

    /// Lets `operation_count` more modifications or syncs succeed. All later ones fail until the
    /// next [`Self::simulate_power_loss`].
    pub fn fail_after_operations(&self, operation_count: u64) {
        self.0.lock().operations_before_failure = Some(operation_count);
    }

    /// Cancels [`Self::fail_after_operations`] without data loss, as after a process crash.
    pub fn clear_failure(&self) {
        self.0.lock().operations_before_failure = None;
    }

    pub fn fail_next_sync(&self) {
        self.fail_sync_after(0);
    }

    /// Lets `sync_count` more file syncs succeed. The next one fails and may lose its writes, which
    /// cached reads still return until the next [`Self::simulate_power_loss`].
    pub fn fail_sync_after(&self, sync_count: u32) {
        self.0.lock().syncs_before_failure = Some(sync_count);
    }

    /// If `is_disabled` is true, file syncs report success without persisting anything.
    pub fn set_sync_disabled(&self, is_disabled: bool) {
        self.0.lock().is_sync_disabled = is_disabled;
    }

    pub fn set_capacity(&self, bytes: u64) {
        self.0.lock().capacity_bytes = bytes;
    }

    /// Simulates external disk usage that leaves `bytes` available. `None` removes that usage.
    pub fn set_available_bytes(&self, bytes: Option<u64>) {
        let mut state = self.0.lock();
        state.external_bytes = 0;
        state.external_bytes =
            bytes.map_or(0, |free_bytes| state.available_bytes().saturating_sub(free_bytes));
    }

    /// Panics if the file `name` does not exist, or `offset` is out of bounds.
    pub fn flip_bit(&self, name: &str, offset: usize) {
        let state = self.0.lock();
        let FileContents { current, durable, unsynced, .. } = &mut *state.files[name].lock();
        let bit = 1 << (offset % 8);
        current[offset] ^= bit;
        durable.get_mut(offset).into_iter().for_each(|byte| *byte ^= bit);
        for change in unsynced {
            if let UnsyncedChange::Sector(start, bytes) = change
                && let Some(byte) = offset.checked_sub(*start).and_then(|it| bytes.get_mut(it))
            {
                *byte ^= bit;
            }
        }
    }

    /// Like [`Self::flip_bit`], but leaves the byte in the page cache intact.
    pub fn flip_durable_bit(&self, name: &str, offset: usize) {
        self.0.lock().files[name].lock().durable[offset] ^= 1 << (offset % 8);
    }

    fn open_with_cache_mode(&self, name: &str, is_cached: bool) -> io::Result<Arc<dyn DiskFile>> {
        let state = self.0.lock();
        let contents = state.files.get(name).ok_or(ErrorKind::NotFound)?.clone();
        Ok(Arc::new(SimFile {
            disk: self.clone(),
            boot_count: state.boot_count,
            contents,
            is_cached,
        }))
    }

    fn modify_file_table(
        &self,
        modify: impl FnOnce(&mut FileTable) -> Option<()>,
    ) -> io::Result<()> {
        let state = &mut *self.0.lock();
        state.count_operation()?;
        modify(&mut state.files).ok_or(ErrorKind::NotFound)?;
        state.file_table_history.push(state.files.clone());
        Ok(())
    }
}

impl DiskState {
    fn count_operation(&mut self) -> io::Result<()> {
        if let Some(remaining_count) = &mut self.operations_before_failure {
            *remaining_count = remaining_count
                .checked_sub(1)
                .ok_or_else(|| io::Error::other("simulated disk failure"))?;
        }
        Ok(())
    }

    fn available_bytes(&self) -> u64 {
        let used_bytes: usize = self.files.values().map(|file| file.lock().used_bytes()).sum();
        self.capacity_bytes.saturating_sub(used_bytes as u64 + self.external_bytes)
    }
}

pub struct SyncBlockGuard<'a>(&'a SimDisk);

impl Drop for SyncBlockGuard<'_> {
    fn drop(&mut self) {
        if let Some(blocker) = self.0.0.lock().sync_blocker.take() {
            blocker.notify_all();
        }
    }
}

struct DirectoryLock(SimDisk, u64);

impl Drop for DirectoryLock {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.is_locked &= state.boot_count != self.1;
    }
}

impl Disk for SimDisk {
    fn lock(&self) -> io::Result<Box<dyn Send + Sync>> {
        let mut state = self.0.lock();
        match std::mem::replace(&mut state.is_locked, true) {
            true => Err(ErrorKind::WouldBlock.into()),
            false => Ok(Box::new(DirectoryLock(self.clone(), state.boot_count))),
        }
    }

    fn format_path(&self, name: &str) -> String {
        format!("sim/{name}")
    }

    fn list_files(&self) -> io::Result<Vec<String>> {
        let state = self.0.lock();
        let get_first_component = |name: &String| name.split('/').next().map(String::from);
        let mut names: Vec<_> = state.files.keys().filter_map(get_first_component).collect();
        names.dedup();
        Ok(names)
    }

    fn get_file_size(&self, name: &str) -> io::Result<u64> {
        self.open_file(name)?.get_size()
    }

    fn open_file(&self, name: &str) -> io::Result<Arc<dyn DiskFile>> {
        self.open_with_cache_mode(name, true)
    }

    fn open_uncached(&self, name: &str) -> io::Result<Arc<dyn DiskFile>> {
        self.open_with_cache_mode(name, false)
    }

    fn create_file(&self, name: &str) -> io::Result<Arc<dyn DiskFile>> {
        self.modify_file_table(|files| {
            files.insert(name.into(), Arc::default()).map(drop).or(Some(()))
        })?;
        self.open_file(name)
    }

    fn rename_file(&self, from: &str, to: &str) -> io::Result<()> {
        self.modify_file_table(|files| {
            files.remove(from).map(|it| drop(files.insert(to.into(), it)))
        })
    }

    fn remove_file(&self, name: &str) -> io::Result<()> {
        self.modify_file_table(|files| files.remove(name).map(drop))
    }

    fn remove_directory(&self, name: &str) -> io::Result<()> {
        let prefix = format!("{name}/");
        self.modify_file_table(|files| {
            files.extract_if(.., |it, _| it.starts_with(&prefix)).last().map(drop)
        })
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.0.lock();
        state.count_operation()?;
        state.file_table_history = vec![state.files.clone()];
        Ok(())
    }

    fn get_space(&self) -> io::Result<DiskSpace> {
        let state = self.0.lock();
        Ok(DiskSpace {
            available_bytes: state.available_bytes(),
            total_bytes: state.capacity_bytes,
        })
    }

    fn simulated_latency(&self) -> Duration {
        self.0.lock().latency
    }
}

struct SimFile {
    disk: SimDisk,
    boot_count: u64,
    contents: Arc<Mutex<FileContents>>,
    is_cached: bool,
}

impl SimFile {
    /// Checks that a write to `range`, which may extend the file, can succeed, and counts the
    /// operation.
    fn begin_operation(&self, range: Range<u64>) -> io::Result<MutexGuard<'_, DiskState>> {
        let mut state = self.disk.0.lock();
        if state.boot_count != self.boot_count {
            return Err(io::Error::other("stale file handle after a simulated power loss"));
        }
        state.count_operation()?;
        let blocks = range.start as usize / BLOCK_BYTES..(range.end as usize).div_ceil(BLOCK_BYTES);
        let filled_bytes = self.contents.lock().holes.range(blocks).count() * BLOCK_BYTES;
        let growth_bytes = range.end.saturating_sub(self.get_size()?) + filled_bytes as u64;
        if growth_bytes > 0 && growth_bytes > state.available_bytes() {
            return Err(ErrorKind::StorageFull.into());
        }
        Ok(state)
    }
}

impl DiskFile for SimFile {
    fn get_size(&self) -> io::Result<u64> {
        Ok(self.contents.lock().current.len() as u64)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.begin_operation(size..size)
            .map(|_drive| self.contents.lock().apply_change(UnsyncedChange::Resize(size as usize)))
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        let (contents, start) = (self.contents.lock(), offset as usize);
        let bytes = contents.current.get(start..start + out.len());
        let bytes = bytes.ok_or(ErrorKind::UnexpectedEof)?;
        match self.is_cached {
            true => out.copy_from_slice(bytes),
            false => contents.read_uncached(start, out),
        }
        Ok(())
    }

    fn write(&self, offset: u64, buffers: &mut [IoSlice<'_>]) -> io::Result<()> {
        let bytes = buffers.iter().map(|buffer| &**buffer).collect::<Vec<_>>().concat();
        let _drive = self.begin_operation(offset..offset + bytes.len() as u64)?;
        let mut offset = offset as usize;
        let (first_sector, remaining) =
            bytes.split_at(bytes.len().min(SECTOR_BYTES - offset % SECTOR_BYTES));
        for sector in [first_sector].into_iter().chain(remaining.chunks(SECTOR_BYTES)) {
            self.contents.lock().apply_change(UnsyncedChange::Sector(offset, sector.to_vec()));
            offset += sector.len();
        }
        Ok(())
    }

    fn punch_hole(&self, range: Range<u64>) -> io::Result<()> {
        let hole = UnsyncedChange::Hole(range.start as usize..range.end as usize);
        self.begin_operation(0..0).map(|_drive| self.contents.lock().apply_change(hole))
    }

    fn sync(&self) -> io::Result<()> {
        self.disk.wait_until_syncs_are_unblocked();
        let mut state = self.begin_operation(0..0)?;
        let sync_count = state.syncs_before_failure;
        state.syncs_before_failure = sync_count.and_then(|count| count.checked_sub(1));
        if sync_count == Some(0) {
            self.contents.lock().fail_sync(&mut state.rng);
            return Err(io::Error::other("simulated sync failure"));
        }
        if !state.is_sync_disabled {
            let FileContents { durable, unsynced, .. } = &mut *self.contents.lock();
            unsynced.drain(..).for_each(|change| change.apply(durable));
        }
        Ok(())
    }
}
