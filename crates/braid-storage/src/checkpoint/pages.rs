//! The database file, with a checksum for each 4 KiB page that every read verifies.
//!
//! The checksums are in a second file, so pages stay aligned and a lost write is detected too. The
//! two files need no atomic update: redb never overwrites a page of the last durable commit, and
//! switches to a new commit only after a sync, which here covers both files. A crash can therefore
//! leave a mismatch only in pages that nothing references. The exception is redb's header, which
//! is overwritten in place, and so shares one sector with its own checksum.

use std::collections::BTreeSet;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use fixedbitset::FixedBitSet;
use parking_lot::{Mutex, RwLock};

use super::allocation::{Allocation, HEADER_BYTES, PAGE_BYTES, RedbHeader};
use crate::directory::{CHECKSUMS_FILE, DATABASE_FILE};
use crate::disk::{DataDir, File};
use crate::{Error, Result};

const SECTOR_BYTES: usize = 512;
const CHECKSUM_BYTES: usize = size_of::<u32>();
/// The checksum file is written in whole blocks of this many checksums.
const CHECKSUMS_PER_BLOCK: usize = PAGE_BYTES / CHECKSUM_BYTES;
/// These limits bound how long one call of [`PageFile::punch_holes`] blocks writes.
const MAX_PUNCHED_RANGES: usize = 32;
const MAX_PUNCHED_PAGES: usize = 1024;

pub(crate) struct PageFile {
    pub file: File,
    checksum_file: File,
    salt: u32,
    /// Indexed by page number, and padded to whole blocks.
    checksums: RwLock<Vec<u32>>,
    /// Locked for the duration of each write, so that a hole is never punched over new data.
    write_state: Mutex<WriteState>,
    /// As of the last commit.
    allocation: Mutex<Arc<Allocation>>,
    /// The first read error. redb reports all later errors only as "previous I/O error".
    read_error: OnceLock<Error>,
}

struct WriteState {
    header: RedbHeader,
    /// Blocks of the checksum file that the next sync must write.
    dirty_blocks: BTreeSet<usize>,
    /// redb may write pages after a commit that the commit's allocation lists as free.
    written_since_commit: FixedBitSet,
    /// Pages that were free when they were selected, and have not been written since.
    punchable: FixedBitSet,
    /// Pages that were punched since the file was opened, and have not been written since.
    holes: FixedBitSet,
}

impl PageFile {
    /// Creates empty database and checksum files.
    pub fn create(dir: DataDir<'_>, disk_id: u64) -> Result<Self> {
        let page_file =
            Self::new(dir.create_file(DATABASE_FILE)?, dir.create_file(CHECKSUMS_FILE)?, disk_id);
        dir.sync().map(|()| page_file)
    }

    /// Loads the header and the checksums, bypassing the page cache. After a failed sync, the cache
    /// may hold a commit that is not on disk.
    pub fn open(dir: DataDir<'_>, disk_id: u64) -> Result<Self> {
        let page_file =
            Self::new(dir.open_file(DATABASE_FILE)?, dir.open_file(CHECKSUMS_FILE)?, disk_id);
        // After a process crash, the last writes may not be durable yet.
        page_file.file.sync()?;
        page_file.checksum_file.sync()?;
        let header = page_file.read_header_from_disk(dir)?;
        let file_bytes = page_file.file.get_size()?;
        if file_bytes < header.min_file_bytes() {
            let reason = format!("the file is truncated from {} bytes", header.min_file_bytes());
            return Err(page_file.file.make_damage_error(file_bytes, reason));
        }
        let stored_bytes = page_file.checksum_file.get_size()? as usize;
        let stored_checksums = dir.open_uncached(CHECKSUMS_FILE)?.read(0, stored_bytes)?;
        *page_file.checksums.write() = decode_checksums(&stored_checksums).collect();
        page_file.write_state.lock().header = header;
        page_file.resize_page_tables(&mut page_file.write_state.lock(), file_bytes);
        Ok(page_file)
    }

    /// Starts with no pages. Call [`Self::set_len`] before any other method.
    pub fn new(file: File, checksum_file: File, disk_id: u64) -> Self {
        let write_state = WriteState {
            header: RedbHeader([0; HEADER_BYTES]),
            dirty_blocks: BTreeSet::new(),
            written_since_commit: FixedBitSet::new(),
            punchable: FixedBitSet::new(),
            holes: FixedBitSet::new(),
        };
        Self {
            file,
            checksum_file,
            salt: (disk_id ^ disk_id >> 32) as u32,
            checksums: RwLock::default(),
            write_state: Mutex::new(write_state),
            allocation: Mutex::default(),
            read_error: OnceLock::new(),
        }
    }

    /// Covers the disk ID and the page number, so a page at the wrong offset is not valid.
    fn compute_checksum(&self, page_number: usize, bytes: &[u8]) -> u32 {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.salt ^ page_number as u32);
        hasher.update(bytes);
        hasher.finalize()
    }

    fn make_page_damage_error(&self, page_number: usize) -> Error {
        let reason = format!("page {page_number} does not match its checksum in {CHECKSUMS_FILE}");
        self.file.make_damage_error((page_number * PAGE_BYTES) as u64, reason)
    }

    /// Returns the number of the page at `offset`. Fails unless `offset` and `length` are
    /// page-aligned.
    fn get_first_page_number(&self, offset: u64, length: usize) -> Result<usize> {
        let offset = offset as usize;
        if offset.is_multiple_of(PAGE_BYTES) && length.is_multiple_of(PAGE_BYTES) {
            return Ok(offset / PAGE_BYTES);
        }
        let message = format!("an access of {length} bytes at offset {offset} is not page-aligned");
        Err(self.file.make_io_error(io::Error::other(message)))
    }

    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        if offset == 0 && out.len() <= HEADER_BYTES {
            out.copy_from_slice(&self.write_state.lock().header.0[..out.len()]);
            return Ok(());
        }
        self.read_pages(offset, out).inspect_err(|error| drop(self.read_error.set(error.clone())))
    }

    fn read_pages(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let first_page = self.get_first_page_number(offset, out.len())?;
        self.file.read_into(offset, out)?;
        for (page_number, page) in (first_page..).zip(out.chunks(PAGE_BYTES)) {
            let actual_checksum = self.compute_checksum(page_number, page);
            if self.checksums.read().get(page_number) != Some(&actual_checksum) {
                return Err(self.make_page_damage_error(page_number));
            }
        }
        Ok(())
    }

    /// The error of the first read that failed.
    pub fn first_read_error(&self) -> Option<Error> {
        self.read_error.get().cloned()
    }

    pub fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        if let (0, Ok(header)) = (offset, data.try_into()) {
            return self.write_header(RedbHeader(header));
        }
        self.record_checksums(offset, data, || self.file.write(offset, &mut [IoSlice::new(data)]))
    }

    /// Calls `write`, which must store `data` at `offset`, and records the checksums of its pages.
    pub fn record_checksums(
        &self,
        offset: u64,
        data: &[u8],
        write: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let first_page = self.get_first_page_number(offset, data.len())?;
        let mut state = self.write_state.lock();
        write()?;
        for (page_number, page) in (first_page..).zip(data.chunks(PAGE_BYTES)) {
            let checksum = self.compute_checksum(page_number, page);
            self.checksums.write()[page_number] = checksum;
            state.dirty_blocks.insert(page_number / CHECKSUMS_PER_BLOCK);
            state.written_since_commit.insert(page_number);
            state.punchable.remove(page_number);
            state.holes.remove(page_number);
        }
        Ok(())
    }

    /// This is the last write of every commit.
    fn write_header(&self, header: RedbHeader) -> Result<()> {
        let mut sector = header.0.to_vec();
        sector.resize(SECTOR_BYTES - CHECKSUM_BYTES, 0);
        sector.extend(self.compute_checksum(0, &sector).to_le_bytes());
        let mut state = self.write_state.lock();
        self.file.write(0, &mut [IoSlice::new(&sector)])?;
        state.header = header;
        state.written_since_commit.clear();
        Ok(())
    }

    pub fn read_header_from_disk(&self, dir: DataDir<'_>) -> Result<RedbHeader> {
        let sector = dir.open_uncached(DATABASE_FILE)?.read(0, SECTOR_BYTES)?;
        let (contents, checksum) = sector.split_at(SECTOR_BYTES - CHECKSUM_BYTES);
        match contents.first_chunk() {
            Some(&header) if checksum == self.compute_checksum(0, contents).to_le_bytes() => {
                Ok(RedbHeader(header))
            }
            _ => Err(self.file.make_damage_error(0u32, "header checksum mismatch")),
        }
    }

    pub fn set_len(&self, file_bytes: u64) -> Result<()> {
        let mut state = self.write_state.lock();
        self.file.resize(file_bytes)?;
        let checksum_bytes = self.resize_page_tables(&mut state, file_bytes);
        self.checksum_file.resize(checksum_bytes)
    }

    /// Returns the size of the checksum file for a database file of `file_bytes`.
    fn resize_page_tables(&self, state: &mut WriteState, file_bytes: u64) -> u64 {
        let page_count = file_bytes as usize / PAGE_BYTES;
        let block_count = page_count.div_ceil(CHECKSUMS_PER_BLOCK);
        let mut checksums = self.checksums.write();
        checksums.resize(block_count * CHECKSUMS_PER_BLOCK, 0);
        checksums.shrink_to_fit();
        for pages in [&mut state.written_since_commit, &mut state.punchable, &mut state.holes] {
            pages.grow(page_count);
            pages.remove_range(page_count..);
        }
        (block_count * PAGE_BYTES) as u64
    }

    pub fn sync(&self) -> Result<()> {
        let mut state = self.write_state.lock();
        let mut dirty_blocks = std::mem::take(&mut state.dirty_blocks);
        // The file may have been truncated after these blocks were marked dirty.
        dirty_blocks.retain(|block| block * CHECKSUMS_PER_BLOCK < self.checksums.read().len());
        for block in &dirty_blocks {
            let checksums = self.checksums.read();
            let checksums = &checksums[block * CHECKSUMS_PER_BLOCK..][..CHECKSUMS_PER_BLOCK];
            let bytes: Vec<u8> = checksums.iter().flat_map(|it| it.to_le_bytes()).collect();
            self.checksum_file.write((block * PAGE_BYTES) as u64, &mut [IoSlice::new(&bytes)])?;
        }
        drop(state);
        self.file.sync()?;
        if dirty_blocks.is_empty() { Ok(()) } else { self.checksum_file.sync() }
    }

    /// Call it after each commit, while holding the database lock.
    pub(super) fn reload_allocation(&self) -> Result<()> {
        let header = self.write_state.lock().header.clone();
        *self.allocation.lock() = Arc::new(Allocation::read(self, &header)?);
        Ok(())
    }

    pub fn allocation(&self) -> Arc<Allocation> {
        self.allocation.lock().clone()
    }

    /// The total size of the allocated pages and the checksums.
    pub fn used_bytes(&self) -> u64 {
        self.allocation().allocated_bytes + (self.checksums.read().len() * CHECKSUM_BYTES) as u64
    }

    /// Verifies the live pages in `pages` against their checksums, reading both from disk. Returns
    /// the number of bytes read. A concurrent commit can cause a spurious error.
    pub fn verify_on_disk(&self, dir: DataDir<'_>, pages: Range<usize>) -> Result<u64> {
        let allocation = self.allocation();
        let live_pages: Vec<_> = pages.filter(|&page| allocation.live.contains(page)).collect();
        let (Some(&first), Some(&last)) = (live_pages.first(), live_pages.last()) else {
            return Ok(0);
        };
        let read_range = |name, item_bytes: usize| {
            let (offset, length) = (first * item_bytes, (last + 1 - first) * item_bytes);
            dir.open_uncached(name)?.read(offset as u64, length)
        };
        let data = read_range(DATABASE_FILE, PAGE_BYTES)?;
        let stored_checksums: Vec<u32> =
            decode_checksums(&read_range(CHECKSUMS_FILE, CHECKSUM_BYTES)?).collect();
        for page_number in live_pages {
            let page = &data[(page_number - first) * PAGE_BYTES..][..PAGE_BYTES];
            let actual_checksum = self.compute_checksum(page_number, page);
            if self.checksums.read().get(page_number) != Some(&actual_checksum) {
                return Err(self.make_page_damage_error(page_number));
            }
            if stored_checksums[page_number - first] != actual_checksum {
                // The next commit rewrites the checksum block from memory.
                self.write_state.lock().dirty_blocks.insert(page_number / CHECKSUMS_PER_BLOCK);
                let reason = format!("the stored checksum of page {page_number} is corrupt");
                let offset = (page_number * CHECKSUM_BYTES) as u64;
                return Err(self.checksum_file.make_damage_error(offset, reason));
            }
        }
        Ok(data.len() as u64)
    }

    /// Selects the free pages that may still occupy disk space for [`Self::punch_holes`], and
    /// returns their total size. The caller must hold the database lock.
    pub fn select_punchable_pages(&self) -> u64 {
        let mut pages = self.allocation().free.clone();
        let mut state = self.write_state.lock();
        pages.difference_with(&state.written_since_commit);
        pages.difference_with(&state.holes);
        pages.grow(state.holes.len());
        state.punchable = pages;
        (state.punchable.count_ones(..) * PAGE_BYTES) as u64
    }

    /// Punches holes for some of the selected pages. Returns true if selected pages remain.
    pub fn punch_holes(&self) -> Result<bool> {
        let mut state = self.write_state.lock();
        let pages: Vec<_> = state.punchable.ones().take(MAX_PUNCHED_PAGES).collect();
        for adjacent_pages in
            pages.chunk_by(|page, next| page + 1 == *next).take(MAX_PUNCHED_RANGES)
        {
            let page_range = adjacent_pages[0]..adjacent_pages[0] + adjacent_pages.len();
            state.punchable.remove_range(page_range.clone());
            self.file.punch_hole(
                (page_range.start * PAGE_BYTES) as u64..(page_range.end * PAGE_BYTES) as u64,
            )?;
            state.holes.insert_range(page_range);
        }
        Ok(!state.punchable.is_clear())
    }
}

fn decode_checksums(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes)
}
