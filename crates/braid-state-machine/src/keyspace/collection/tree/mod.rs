//! A counted B+ tree of byte strings, searchable by rank and, if it is sorted, by value.
//!
//! A branch page holds one link per child: `count:u64 page:u64 separator`. In a sorted tree, all
//! items before a child are <= its separator, and all items from that child on are >= it. The first
//! link's separator is unused. Pages are deleted when empty, and are never merged.

mod detached;

use std::collections::hash_map::Entry;
use std::ops::{ControlFlow, Range};

use braid_protocol::Extra;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub(in crate::keyspace) use self::detached::delete_detached_pages;
use super::page::Page;
use super::sorted_set;
use crate::context::Context;
use crate::rows::objects::{ObjectId, ObjectTable};
use crate::rows::{RowKey, TypedStore};
use crate::{Direction, Store, StoreError};

const ROOT_PAGE: u64 = 0;
/// Small enough that a page and its row key fit in one 4 KiB page of the store.
const MAX_PAGE_BYTES: usize = 3900;
/// Smaller, because a sorted set is modified at random positions and each change rewrites a leaf.
const MAX_SORTED_LEAF_BYTES: usize = 1280;
const MAX_BRANCH_LINKS: usize = 48;
const SEPARATOR_OFFSET: usize = 16;
/// Above this number of cached pages, a scan evicts each unmodified leaf after visiting it.
const MAX_CACHED_PAGES: usize = 64;

/// The part of a list or sorted set that is stored in its key's row.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(in crate::keyspace) struct TreeHeader {
    pub object: ObjectId,
    pub length: u64,
    /// While `has_detached_pages` is set, this includes the detached items.
    size_bytes: u64,
    last_page_number: u64,
    /// Set by [`Tree::detach_subtrees`]. The first modification after their reclamation clears it.
    pub(super) has_detached_pages: Extra<bool>,
}

/// Modifications are persisted only by [`Self::save`].
pub(super) struct Tree {
    pub header: TreeHeader,
    is_sorted: bool,
    /// The loaded pages by number, each with its dirty flag.
    cached_pages: FxHashMap<u64, (Page, bool)>,
    deleted_pages: Vec<u64>,
    /// The header accounts for the `ObjectTable::ReclaimedBytes` row, which must be removed.
    has_obsolete_counter: bool,
}

/// A position before, between or after items.
pub(super) struct TreePosition {
    /// The page number and the position within that page, for each level from the root to the leaf.
    path: SmallVec<(u64, usize), 6>,
    pub rank: u64,
}

impl Tree {
    pub fn new(header: TreeHeader, is_sorted: bool) -> Self {
        let mut cached_pages = FxHashMap::default();
        if header.length == 0 {
            cached_pages.insert(ROOT_PAGE, (Page::new(true), false));
        }
        Self {
            header,
            is_sorted,
            cached_pages,
            deleted_pages: Vec::new(),
            has_obsolete_counter: false,
        }
    }

    pub fn save(&mut self, store: &mut dyn Store) -> Result<(), StoreError> {
        let object = self.header.object;
        self.remove_obsolete_counter(store)?;
        self.deleted_pages
            .drain(..)
            .try_for_each(|page_number| store.remove_row(&make_page_key(object, page_number)))?;
        let mut dirty: Vec<_> =
            self.cached_pages.drain().filter(|(_, (_, dirty))| *dirty).collect();
        dirty.sort_unstable_by_key(|(page_number, _)| *page_number);
        dirty.into_iter().try_for_each(|(page_number, (page, _))| match page.len() {
            0 => store.remove_row(&make_page_key(object, page_number)),
            _ => store.put(make_page_key(object, page_number).as_ref(), page.encode()),
        })
    }

    /// Returns the position before the item at `rank`, or after the last item.
    pub fn locate_rank(
        &mut self,
        store: &dyn Store,
        rank: u64,
    ) -> Result<TreePosition, StoreError> {
        let (mut path, mut page_number) = (SmallVec::new(), ROOT_PAGE);
        let (mut relative_rank, mut subtree_count) = (rank, self.header.length);
        loop {
            let page = self.get_page(store, page_number)?;
            if page.is_leaf {
                path.push((page_number, relative_rank as usize));
                return Ok(TreePosition { path, rank });
            }
            // Queues are accessed at their ends, so check the last child before a linear search.
            let mut position = page.len() - 1;
            match relative_rank.checked_sub(subtree_count - decode_link_count(page.get(position))) {
                Some(child_rank) => relative_rank = child_rank,
                None => {
                    position = 0;
                    while let Some(remaining_rank) =
                        relative_rank.checked_sub(decode_link_count(page.get(position)))
                    {
                        (relative_rank, position) = (remaining_rank, position + 1);
                    }
                }
            }
            path.push((page_number, position));
            (subtree_count, page_number) =
                (decode_link_count(page.get(position)), decode_link_page(page.get(position)));
        }
    }

    /// In a sorted tree, returns the position after all items that satisfy `is_before`.
    pub fn find_partition_point(
        &mut self,
        store: &dyn Store,
        is_before: impl Fn(&[u8]) -> bool,
    ) -> Result<TreePosition, StoreError> {
        let (mut path, mut page_number, mut rank) = (SmallVec::new(), ROOT_PAGE, 0);
        loop {
            let page = self.get_page(store, page_number)?;
            if page.is_leaf {
                let position = page.partition_point(0, is_before);
                path.push((page_number, position));
                return Ok(TreePosition { path, rank: rank + position as u64 });
            }
            let position = page.partition_point(1, |link| is_before(&link[SEPARATOR_OFFSET..])) - 1;
            rank += (0..position).map(|sibling| decode_link_count(page.get(sibling))).sum::<u64>();
            path.push((page_number, position));
            page_number = decode_link_page(page.get(position));
        }
    }

    /// Calls `visit` with the rank and value of each item in `ranks`, until it returns `Break`.
    pub fn scan_ranks(
        &mut self,
        store: &dyn Store,
        mut ranks: Range<u64>,
        direction: Direction,
        mut visit: impl FnMut(u64, &[u8]) -> ControlFlow<()>,
    ) -> Result<(), StoreError> {
        let is_forward = direction == Direction::Forward;
        while !ranks.is_empty() {
            let rank = if is_forward { ranks.start } else { ranks.end - 1 };
            let (page_number, position) = self.locate_rank(store, rank)?.leaf_position();
            let (page, base_rank) = (self.get_page(store, page_number)?, rank - position as u64);
            let leaf_ranks =
                ranks.start.max(base_rank)..ranks.end.min(base_rank + page.len() as u64);
            let visit_rank = |rank: u64| visit(rank, page.get((rank - base_rank) as usize));
            let flow = if is_forward {
                leaf_ranks.clone().try_for_each(visit_rank)
            } else {
                leaf_ranks.clone().rev().try_for_each(visit_rank)
            };
            if flow.is_break() {
                break;
            }
            ranks =
                if is_forward { leaf_ranks.end..ranks.end } else { ranks.start..leaf_ranks.start };
            if self.cached_pages.len() > MAX_CACHED_PAGES && !self.cached_pages[&page_number].1 {
                self.cached_pages.remove(&page_number);
            }
        }
        Ok(())
    }

    /// Returns whether a sorted tree contains `item`.
    pub fn contains(&mut self, store: &dyn Store, item: &[u8]) -> Result<bool, StoreError> {
        let (rank, mut is_found) = (self.find_partition_point(store, |it| it < item)?.rank, false);
        self.scan_ranks(store, rank..self.header.length, Direction::Forward, |_, next_item| {
            is_found = next_item == item;
            ControlFlow::Break(())
        })?;
        Ok(is_found)
    }

    pub fn insert(
        &mut self,
        store: &dyn Store,
        tree_position: &TreePosition,
        item: &[u8],
    ) -> Result<(), StoreError> {
        self.header.length += 1;
        self.header.size_bytes += item.len() as u64;
        // The link to the page that was split off at the level below.
        let mut new_link: Option<Vec<u8>> = None;
        let is_sorted = self.is_sorted;
        for &(page_number, mut position) in tree_position.path.iter().rev() {
            let page = self.get_page_mut(store, page_number)?;
            if page.is_leaf {
                page.insert(position, item);
            } else {
                adjust_link_count(page.get_mut(position), 1);
                let Some(link) = new_link.take() else { continue };
                adjust_link_count(page.get_mut(position), -decode_link_count(&link).cast_signed());
                position += 1;
                page.insert(position, &link);
            }
            if is_overfull(page, is_sorted) {
                // An insert at either end splits off one item, so sequential inserts fill pages.
                let split_position = match position {
                    0 => 1,
                    last if last == page.len() - 1 => last,
                    _ => page.len() / 2,
                };
                let right_page = page.split_off(split_position);
                let separator = match right_page.is_leaf {
                    true if is_sorted => {
                        find_shortest_separator(page.get(split_position - 1), right_page.get(0))
                            .to_vec()
                    }
                    true => Vec::new(),
                    false => right_page.get(0)[SEPARATOR_OFFSET..].to_vec(),
                };
                new_link = Some(self.add_page(right_page, &separator));
            }
        }
        if let Some(right_link) = new_link {
            let old_root =
                std::mem::replace(self.get_page_mut(store, ROOT_PAGE)?, Page::new(false));
            let left_link = self.add_page(old_root, &[]);
            let root = self.get_page_mut(store, ROOT_PAGE)?;
            root.insert(0, &left_link);
            root.insert(1, &right_link);
        }
        Ok(())
    }

    pub fn remove(&mut self, store: &dyn Store, mut ranks: Range<u64>) -> Result<(), StoreError> {
        while !ranks.is_empty() {
            let tree_position = self.locate_rank(store, ranks.start)?;
            let (page_number, position) = tree_position.leaf_position();
            let leaf = self.get_page_mut(store, page_number)?;
            let count = ((leaf.len() - position) as u64).min(ranks.end - ranks.start);
            let removed_bytes = leaf.remove(position..position + count as usize);
            let mut emptied_page = (leaf.len() == 0).then_some(page_number);
            for &(page_number, position) in tree_position.path.iter().rev().skip(1) {
                let was_emptied =
                    emptied_page.take().map(|child| self.delete_page(child)).is_some();
                let branch = self.get_page_mut(store, page_number)?;
                adjust_link_count(branch.get_mut(position), -count.cast_signed());
                if was_emptied {
                    branch.remove(position..position + 1);
                    emptied_page = (branch.len() == 0).then_some(page_number);
                }
            }
            self.header.length -= count;
            self.header.size_bytes -= removed_bytes as u64;
            ranks.end -= count;
            self.collapse_root(store)?;
        }
        Ok(())
    }

    /// Replaces the root with its child while it has exactly one child.
    fn collapse_root(&mut self, store: &dyn Store) -> Result<(), StoreError> {
        while let root = self.get_page(store, ROOT_PAGE)?
            && !root.is_leaf
            && root.len() == 1
        {
            let child = decode_link_page(root.get(0));
            let page = std::mem::replace(self.get_page_mut(store, child)?, Page::new(true));
            self.delete_page(child);
            self.cached_pages.insert(ROOT_PAGE, (page, true));
        }
        Ok(())
    }

    /// Assigns a number to `page`, and returns the encoded link to it.
    fn add_page(&mut self, page: Page, separator: &[u8]) -> Vec<u8> {
        self.header.last_page_number += 1;
        let count = count_items(&page);
        let link =
            [&count.to_le_bytes(), &self.header.last_page_number.to_le_bytes(), separator].concat();
        self.cached_pages.insert(self.header.last_page_number, (page, true));
        link
    }

    fn delete_page(&mut self, page_number: u64) {
        self.cached_pages.remove(&page_number);
        self.deleted_pages.push(page_number);
    }

    fn get_page(&mut self, store: &dyn Store, page_number: u64) -> Result<&Page, StoreError> {
        self.load_page(store, page_number).map(|(page, _)| &*page)
    }

    fn get_page_mut(
        &mut self,
        store: &dyn Store,
        page_number: u64,
    ) -> Result<&mut Page, StoreError> {
        let (page, is_dirty) = self.load_page(store, page_number)?;
        *is_dirty = true;
        Ok(page)
    }

    fn load_page(
        &mut self,
        store: &dyn Store,
        page_number: u64,
    ) -> Result<&mut (Page, bool), StoreError> {
        Ok(match self.cached_pages.entry(page_number) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let row = store.get(make_page_key(self.header.object, page_number).as_ref())?;
                entry.insert((Page::decode(&row.unwrap_or_default())?, false))
            }
        })
    }
}

impl TreeHeader {
    /// Asserts that the counts in the header and in every branch page match the leaves.
    pub fn assert_invariants(&self, cx: &Context<'_>, is_sorted: bool) -> Result<(), StoreError> {
        let (object, mut tree) = (self.object, Tree::new(*self, is_sorted));
        let store: &dyn Store = cx.store;
        let (mut stack, mut items) = (vec![(ROOT_PAGE, self.length)], Vec::new());
        while let Some((page_number, expected_count)) = stack.pop() {
            let page = tree.get_page(store, page_number)?;
            let strings = (0..page.len()).map(|position| page.get(position));
            let item_count = if page.is_leaf {
                items.extend(strings.map(<[u8]>::to_vec));
                page.len() as u64
            } else {
                stack.extend(
                    strings
                        .clone()
                        .rev()
                        .map(|link| (decode_link_page(link), decode_link_count(link))),
                );
                strings.map(decode_link_count).sum()
            };
            assert!(item_count > 0, "page {page_number} of {object:?} is empty");
            assert_eq!(
                item_count, expected_count,
                "item count of page {page_number} of {object:?}"
            );
        }
        assert!(!is_sorted || items.is_sorted(), "the items of {object:?} are out of order");
        let detached_items = tree.load_detached_items(cx)?;
        let size_bytes: usize = items.iter().chain(&detached_items).map(Vec::len).sum();
        assert_eq!(
            (
                store.load_all::<()>(object.table_prefix(ObjectTable::Page))?.len(),
                self.load_size_bytes(store)? as usize
            ),
            (tree.cached_pages.len(), size_bytes),
            "page row count and size in bytes of {object:?}"
        );
        let [items, detached_items] =
            if is_sorted { [items, detached_items] } else { Default::default() };
        sorted_set::assert_member_rows(store, object, &items, &detached_items)
    }
}

impl TreePosition {
    fn leaf_position(&self) -> (u64, usize) {
        self.path[self.path.len() - 1]
    }
}

/// Returns the number of items in the subtree of `page`.
fn count_items(page: &Page) -> u64 {
    match page.is_leaf {
        true => page.len() as u64,
        false => (0..page.len()).map(|position| decode_link_count(page.get(position))).sum(),
    }
}

fn is_overfull(page: &Page, is_sorted: bool) -> bool {
    const MIN_BRANCH_LINKS: usize = 8;
    match page.is_leaf {
        true => {
            page.len() > 1
                && page.size_bytes()
                    > if is_sorted { MAX_SORTED_LEAF_BYTES } else { MAX_PAGE_BYTES }
        }
        false => {
            page.len() > MAX_BRANCH_LINKS
                || (page.len() > MIN_BRANCH_LINKS && page.size_bytes() > MAX_PAGE_BYTES)
        }
    }
}

/// Returns the shortest prefix of `high` that is greater than `low`.
fn find_shortest_separator<'a>(low: &[u8], high: &'a [u8]) -> &'a [u8] {
    let common_length = low.iter().zip(high).take_while(|(low, high)| low == high).count();
    &high[..high.len().min(common_length + 1)]
}

fn decode_link_count(link: &[u8]) -> u64 {
    link.first_chunk().map_or(0, |count| u64::from_le_bytes(*count))
}

fn decode_link_page(link: &[u8]) -> u64 {
    decode_link_count(&link[8..])
}

fn adjust_link_count(link: &mut [u8], delta: i64) {
    let count = decode_link_count(link).wrapping_add_signed(delta);
    link[..8].copy_from_slice(&count.to_le_bytes());
}

fn make_page_key(object: ObjectId, page_number: u64) -> RowKey {
    object.table_prefix(ObjectTable::Page).with_number(page_number)
}
