//! Parses redb's file to find the pages in use, because redb has no API that lists them.
//!
//! This is the only module that depends on redb's file format, version 3. Each quick-repair commit
//! stores the page allocator in a system table. Two more system tables list the pages that are
//! unreachable but still allocated, because a read transaction may reference them.

use std::io;
use std::ops::Range;

use fixedbitset::FixedBitSet;

use super::pages::PageFile;
use crate::Result;

pub(crate) const PAGE_BYTES: usize = 4096;
pub(crate) const HEADER_BYTES: usize = 320;
const FILE_FORMAT_VERSION: u8 = 3;

const ALLOCATOR_TABLE: &[u8] = b"allocator_state";
const UNREACHABLE_TABLES: [&[u8]; 2] = [b"data_pages_unreachable", b"system_pages_unreachable"];
/// The first byte of a key in [`ALLOCATOR_TABLE`].
const REGION_KEY: u8 = 3;
const TRANSACTION_ID_KEY: u8 = 5;
/// The type tags of leaf and branch nodes, which are a B-tree node's first byte.
const LEAF_NODE: u8 = 1;
const BRANCH_NODE: u8 = 2;

/// The state of each page as of one commit. Page 0, the header, is in neither set.
#[derive(Default)]
pub(crate) struct Allocation {
    /// Pages that no transaction can read, and that recovery does not need.
    pub free: FixedBitSet,
    /// Pages that the commit references.
    pub live: FixedBitSet,
    /// The size of all pages that are not free.
    pub allocated_bytes: u64,
    /// The part of `allocated_bytes` that a later commit will free.
    pub unreachable_bytes: u64,
}

impl Allocation {
    /// `header` must belong to a quick-repair commit, and no other commit may start concurrently.
    pub(super) fn read(pages: &PageFile, header: &RedbHeader) -> Result<Self> {
        let parser = AllocationParser { pages, header };
        parser.parse_allocation().ok_or_else(|| {
            let message = "the page allocator does not match redb file format 3";
            pages
                .first_read_error()
                .unwrap_or_else(|| pages.file.make_io_error(io::Error::other(message)))
        })
    }
}

#[derive(Clone)]
pub(crate) struct RedbHeader(pub [u8; HEADER_BYTES]);

impl RedbHeader {
    fn get_field(&self, offset: usize) -> usize {
        get_u32(&self.0, offset).unwrap_or_default()
    }

    /// The pages after the header are divided into regions, each with its own allocator.
    fn pages_per_region(&self) -> usize {
        self.get_field(20)
    }

    fn page_count(&self) -> usize {
        let (full_regions, trailing_pages) = (self.get_field(24), self.get_field(28));
        1 + full_regions * self.pages_per_region() + trailing_pages
    }

    /// redb grows the file before it updates the header, and shrinks it afterwards.
    pub fn min_file_bytes(&self) -> u64 {
        self.page_count().saturating_mul(PAGE_BYTES) as u64
    }

    /// Returns the slot of the last commit, or `None` if the file layout is unsupported.
    fn primary_slot(&self) -> Option<&[u8]> {
        let slot = &self.0[64 + 128 * usize::from(self.0[9] & 1)..][..128];
        let (page_bytes, region_header_pages) = (self.get_field(12), self.get_field(16));
        (slot[0] == FILE_FORMAT_VERSION && page_bytes == PAGE_BYTES && region_header_pages == 0)
            .then_some(slot)
    }

    /// Returns the page range of block `index`, which has `2^order` pages, in `region`.
    fn locate_block(&self, region: usize, order: usize, index: usize) -> Range<usize> {
        let start = 1 + region * self.pages_per_region() + (index << order);
        start..start + (1 << order)
    }

    /// Decodes the 8-byte page reference at `offset` in `bytes`.
    fn decode_reference(&self, bytes: &[u8], offset: usize) -> Option<Range<usize>> {
        let reference = u64::from_le_bytes(*bytes.get(offset..)?.first_chunk()?) as usize;
        let (order, region) = (reference >> 59, reference >> 20 & 0xF_FFFF);
        Some(self.locate_block(region, order, reference & 0xF_FFFF >> order))
    }
}

/// Each method returns `None` if a read fails, or the bytes lack the expected structure.
struct AllocationParser<'a> {
    pages: &'a PageFile,
    header: &'a RedbHeader,
}

type Rows = Vec<(Vec<u8>, Vec<u8>)>;

impl AllocationParser<'_> {
    fn parse_allocation(&self) -> Option<Allocation> {
        let (slot, page_count) = (self.header.primary_slot()?, self.header.page_count());
        let (system_root, transaction_id) =
            (self.header.decode_reference(slot, 40)?, &slot[104..112]);
        let mut tables = Rows::new();
        self.read_tree(system_root, None, &mut tables)?;

        let mut free = FixedBitSet::with_capacity(page_count);
        let mut is_current = false;
        for (key, value) in self.read_table(&tables, ALLOCATOR_TABLE)? {
            match *key.first()? {
                REGION_KEY => self.add_free_pages(get_u32(&key, 1)?, &value, &mut free)?,
                TRANSACTION_ID_KEY => is_current = value == transaction_id,
                _ => {}
            }
        }

        let mut live = FixedBitSet::with_capacity(page_count);
        live.insert_range(1..);
        live.difference_with(&free);
        let allocated_page_count = live.count_ones(..);
        for name in UNREACHABLE_TABLES {
            for (_, list) in self.read_table(&tables, name)? {
                for index in 0..get_u16(&list, 0)? {
                    let pages = self.header.decode_reference(&list, 2 + 8 * index)?;
                    (pages.end <= page_count).then(|| live.remove_range(pages))?;
                }
            }
        }
        is_current.then(|| Allocation {
            allocated_bytes: ((1 + allocated_page_count) * PAGE_BYTES) as u64,
            unreachable_bytes: ((allocated_page_count - live.count_ones(..)) * PAGE_BYTES) as u64,
            free,
            live,
        })
    }

    /// `allocator` is a buddy allocator with one bitmap per order, in which 0 marks a free block.
    fn add_free_pages(
        &self,
        region: usize,
        allocator: &[u8],
        free: &mut FixedBitSet,
    ) -> Option<()> {
        let order_count = usize::from(*allocator.first()?) + 1;
        for order in 0..order_count {
            // Each bitmap is a tree of summaries, of which only the last level is needed.
            let levels = get_section(allocator, 8, order_count, order)?;
            let level_count = get_u32(levels, 0)?;
            let bitmap = get_section(levels, 4, level_count, level_count.checked_sub(1)?)?;
            let block_count = get_u32(bitmap, 0)?;
            for (byte_index, &byte) in bitmap[4..].iter().enumerate().filter(|it| *it.1 != u8::MAX)
            {
                let indexes =
                    (0..8).filter(|bit| byte >> bit & 1 == 0).map(|bit| byte_index * 8 + bit);
                for index in indexes.filter(|&index| index < block_count) {
                    // The commit may have truncated free pages after it stored the allocator.
                    let pages = self.header.locate_block(region, order, index);
                    free.insert_range(pages.start.min(free.len())..pages.end.min(free.len()));
                }
            }
        }
        Some(())
    }

    /// `tables` maps names to definitions. A table that does not exist has no rows.
    fn read_table(&self, tables: &Rows, name: &[u8]) -> Option<Rows> {
        let mut rows = Rows::new();
        if let Some((_, definition)) = tables.iter().find(|(key, _)| key == name)
            && *definition.get(9)? != 0
        {
            let root = self.header.decode_reference(definition, 10)?;
            self.read_tree(root, Some(get_u32(definition, 43)?), &mut rows)?;
        }
        Some(rows)
    }

    /// Appends a tree's rows to `rows`. Values have variable length. `key_bytes` is the key length,
    /// if it is fixed.
    fn read_tree(
        &self,
        root: Range<usize>,
        key_bytes: Option<usize>,
        rows: &mut Rows,
    ) -> Option<()> {
        let mut node = vec![0; root.len() * PAGE_BYTES];
        self.pages.read((root.start * PAGE_BYTES) as u64, &mut node).ok()?;
        let key_count = get_u16(&node, 2)?;
        match node[0] {
            // After 8 bytes, a 16-byte checksum for each child, and then the references.
            BRANCH_NODE => (0..=key_count).try_for_each(|index| {
                let offset = 8 + 16 * (key_count + 1) + 8 * index;
                self.read_tree(self.header.decode_reference(&node, offset)?, key_bytes, rows)
            }),
            LEAF_NODE => (0..key_count).try_for_each(|index| {
                let (key, value) = get_leaf_row(&node, key_count, key_bytes, index)?;
                rows.push((key.to_vec(), value.to_vec()));
                Some(())
            }),
            _ => None,
        }
    }
}

/// After 4 bytes, a leaf has the end offset of each variable-length key and of each value, and then
/// the keys and the values.
fn get_leaf_row(
    leaf: &[u8],
    row_count: usize,
    key_bytes: Option<usize>,
    index: usize,
) -> Option<(&[u8], &[u8])> {
    let Some(key_bytes) = key_bytes else {
        let [key, value] =
            [index, row_count + index].map(|it| get_section(leaf, 4, 2 * row_count, it));
        return key.zip(value);
    };
    let get_key_offset = |index: usize| 4 + 4 * row_count + key_bytes * index;
    let value_start =
        if index == 0 { get_key_offset(row_count) } else { get_u32(leaf, 4 * index)? };
    let value = leaf.get(value_start..get_u32(leaf, 4 + 4 * index)?)?;
    Some((leaf.get(get_key_offset(index)..get_key_offset(index + 1))?, value))
}

/// Returns section `index` of `count` adjacent sections. Their end offsets are in a table at
/// `table_offset`, directly before the first section.
fn get_section(bytes: &[u8], table_offset: usize, count: usize, index: usize) -> Option<&[u8]> {
    let get_end = |index: usize| get_u32(bytes, table_offset + 4 * index);
    let start = index.checked_sub(1).map_or(Some(table_offset + 4 * count), get_end)?;
    bytes.get(start..get_end(index)?)
}

fn get_u16(bytes: &[u8], offset: usize) -> Option<usize> {
    Some(u16::from_le_bytes(*bytes.get(offset..)?.first_chunk()?).into())
}

fn get_u32(bytes: &[u8], offset: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?) as usize)
}

#[cfg(all(test, feature = "sim"))]
mod tests {
    use std::sync::Arc;

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};
    use redb::{ReadableDatabase, ReadableTable};

    use super::super::backend::open_redb;
    use super::super::tables::define_table;
    use super::*;
    use crate::disk::DataDir;
    use crate::disk::sim::SimDisk;

    /// Fails if a redb release changes the file format. Punching a page in use would destroy it,
    /// which `old_reader` or redb's integrity check would detect.
    #[test]
    fn parsed_allocation_matches_redb_stats() {
        let disk = SimDisk::new(0);
        let pages = Arc::new(PageFile::create(DataDir(&disk), 7).unwrap());
        let mut builder = redb::Database::builder();
        builder.set_cache_size(64 << 10);
        let mut database = open_redb(&builder, &pages, Arc::default()).unwrap();
        let (mut rng, mut old_reader) = (StdRng::seed_from_u64(0), None);
        for iteration in 0..40_u32 {
            let mut transaction = database.begin_write().unwrap();
            transaction.set_quick_repair(true);
            let mut rows = transaction.open_table(define_table("rows")).unwrap();
            for _ in 0..if iteration % 20 < 12 { 150 } else { 0 } {
                let value = vec![1; [50, 900, 3000, 40_000][rng.random_range(0..4)]];
                rows.insert(&rng.random::<[u8; 2]>()[..], &value[..]).unwrap();
            }
            rows.retain(|_, _| iteration % 20 < 12 || rng.random_bool(0.4)).unwrap();
            drop(rows);
            transaction.commit().unwrap();
            pages.reload_allocation().unwrap();
            pages.select_punchable_pages();
            while pages.punch_holes().unwrap() {}

            let allocation = pages.allocation();
            pages.verify_on_disk(DataDir(&disk), 0..allocation.live.len()).unwrap();
            // While the last commit has a reader, redb frees no pages after the next commit.
            let reader = database.begin_read().unwrap().open_table(define_table("rows")).unwrap();
            if let Some(previous) = old_reader.replace(reader) {
                previous.iter().unwrap().for_each(|row| drop(row.unwrap()));
                let stats = database.begin_write().unwrap().stats().unwrap();
                let expected_pages = 1 + stats.allocated_pages();
                assert_eq!(
                    allocation.allocated_bytes,
                    expected_pages * PAGE_BYTES as u64,
                    "iteration {iteration}"
                );
            }
        }
        drop(old_reader);
        assert!(database.check_integrity().unwrap());
    }
}
