//! Detached subtrees: a large removal unlinks them, and reclamation steps delete their pages.
//!
//! The root of each has a row in [`ObjectTable::DetachedPage`], whose value is whether the tree is
//! sorted. Reclamation does not know the collection's key, so it cannot update the header. It adds
//! the sizes of the deleted items to the [`ObjectTable::ReclaimedBytes`] row instead.

use std::ops::Range;

use super::{
    ROOT_PAGE, Tree, TreeHeader, adjust_link_count, count_items, decode_link_count,
    decode_link_page, make_page_key,
};
use crate::context::Context;
use crate::keyspace::collection::page::Page;
use crate::keyspace::collection::sorted_set;
use crate::keyspace::reclamation::{DetachedRows, ROWS_PER_SCAN, RowBudget};
use crate::rows::objects::{ObjectId, ObjectTable};
use crate::rows::{RowKey, TypedStore};
use crate::{Store, StoreError};

impl TreeHeader {
    /// Returns the total size of the stored items, including detached ones until they are deleted.
    pub fn load_size_bytes(&self, store: &dyn Store) -> Result<u64, StoreError> {
        Ok(match *self.has_detached_pages {
            true => self.size_bytes - load_reclaimed_bytes(store, self.object)?,
            false => self.size_bytes,
        })
    }
}

impl Tree {
    /// Unlinks every subtree that is entirely within `ranks`. Returns the new ranks of the other
    /// items of `ranks`, which are in at most two leaves.
    pub fn detach_subtrees(
        &mut self,
        cx: &mut Context<'_>,
        ranks: Range<u64>,
    ) -> Result<Range<u64>, StoreError> {
        let detached_count = self.detach_children(cx.store, ROOT_PAGE, ranks.clone())?;
        if detached_count > 0 {
            self.header.length -= detached_count;
            *self.header.has_detached_pages = true;
            if self.header.length == 0 {
                self.cached_pages.insert(ROOT_PAGE, (Page::new(true), true));
            }
            self.collapse_root(cx.store)?;
            DetachedRows::Pages.enqueue(cx, self.header.object)?;
        }
        Ok(ranks.start..ranks.end - detached_count)
    }

    /// Clears `has_detached_pages` if all detached pages are deleted.
    pub fn refresh_detached_state(&mut self, store: &dyn Store) -> Result<(), StoreError> {
        if *self.header.has_detached_pages
            && load_detached_pages(store, self.header.object, 1)?.is_empty()
        {
            self.header.size_bytes = self.header.load_size_bytes(store)?;
            (*self.header.has_detached_pages, self.has_obsolete_counter) = (false, true);
        }
        Ok(())
    }

    pub(super) fn remove_obsolete_counter(&self, store: &mut dyn Store) -> Result<(), StoreError> {
        match self.has_obsolete_counter {
            true => store.remove_row(&self.header.object.table_prefix(ObjectTable::ReclaimedBytes)),
            false => Ok(()),
        }
    }

    /// Returns the items of all detached subtrees, and asserts that their deletion is queued.
    pub(super) fn load_detached_items(
        &mut self,
        cx: &Context<'_>,
    ) -> Result<Vec<Vec<u8>>, StoreError> {
        let (object, mut items) = (self.header.object, Vec::new());
        let mut stack = load_detached_pages(cx.store, object, usize::MAX)?;
        assert!(
            stack.is_empty() || DetachedRows::load(cx, object)?.is_some(),
            "the detached pages of {object:?} are not queued"
        );
        assert!(
            *self.header.has_detached_pages
                || (stack.is_empty() && load_reclaimed_bytes(cx.store, object)? == 0),
            "{object:?} has detached pages or reclaimed bytes, but has_detached_pages is false"
        );
        while let Some((page_number, is_sorted)) = stack.pop() {
            let page = self.get_page(cx.store, page_number)?;
            let strings = (0..page.len()).map(|position| page.get(position));
            match page.is_leaf {
                true => items.extend(strings.map(<[u8]>::to_vec)),
                false => stack.extend(strings.map(|link| (decode_link_page(link), is_sorted))),
            }
        }
        Ok(items)
    }

    /// `ranks` are relative to the subtree of `page_number`. Returns the number of detached items.
    fn detach_children(
        &mut self,
        store: &mut dyn Store,
        page_number: u64,
        ranks: Range<u64>,
    ) -> Result<u64, StoreError> {
        let page = self.get_page(store, page_number)?;
        if page.is_leaf {
            return Ok(0);
        }
        let (link_count, mut child_end, mut detached_count) = (page.len(), count_items(page), 0);
        for position in (0..link_count).rev() {
            let link = self.get_page(store, page_number)?.get(position);
            let (item_count, child) = (decode_link_count(link), decode_link_page(link));
            let child_start = child_end - item_count;
            let overlap = ranks.start.max(child_start)..ranks.end.min(child_end);
            if overlap == (child_start..child_end) {
                let row = build_detached_key(self.header.object, child);
                store.insert_row(&row, &self.is_sorted)?;
                self.get_page_mut(store, page_number)?.remove(position..position + 1);
                detached_count += item_count;
            } else if !overlap.is_empty() {
                let child_ranks = overlap.start - child_start..overlap.end - child_start;
                let count = self.detach_children(store, child, child_ranks)?;
                let link = self.get_page_mut(store, page_number)?.get_mut(position);
                adjust_link_count(link, -count.cast_signed());
                detached_count += count;
            }
            child_end = child_start;
        }
        Ok(detached_count)
    }

    /// Opens the sorted tree of `object` for searches, without its header.
    fn open_from_root(store: &dyn Store, object: ObjectId) -> Result<Self, StoreError> {
        let root = store.get(make_page_key(object, ROOT_PAGE).as_ref())?;
        let root = root.map(|row| Page::decode(&row)).transpose()?;
        let length = root.as_ref().map_or(0, count_items);
        Ok(Self::new(TreeHeader { object, length, ..TreeHeader::default() }, true))
    }
}

/// Deletes the detached pages of `object` within `budget`. Returns whether none remains.
pub(in crate::keyspace) fn delete_detached_pages(
    cx: &mut Context<'_>,
    object: ObjectId,
    budget: &mut RowBudget,
) -> Result<bool, StoreError> {
    let (mut tree, mut deleted_bytes) = (Tree::open_from_root(cx.store, object)?, 0);
    let mut stack = load_detached_pages(cx.store, object, ROWS_PER_SCAN)?;
    let has_all_pages = stack.len() < ROWS_PER_SCAN;
    while !budget.is_exhausted()
        && let Some((page_number, is_sorted)) = stack.pop()
    {
        let page_key = make_page_key(object, page_number);
        let page = Page::decode(&cx.store.get(page_key.as_ref())?.unwrap_or_default())?;
        cx.store.remove_row(&page_key)?;
        cx.store.remove_row(&build_detached_key(object, page_number))?;
        budget.consume(2, page.size_bytes());
        for string in (0..page.len()).map(|position| page.get(position)) {
            if !page.is_leaf {
                let child = decode_link_page(string);
                cx.store.insert_row(&build_detached_key(object, child), &is_sorted)?;
                stack.push((child, is_sorted));
                budget.consume(1, 0);
                continue;
            }
            deleted_bytes += string.len() as u64;
            if is_sorted {
                sorted_set::remove_detached_member(cx.store, &mut tree, string)?;
                budget.consume(1, 0);
            }
        }
    }
    if deleted_bytes > 0 {
        let reclaimed_bytes = load_reclaimed_bytes(cx.store, object)? + deleted_bytes;
        cx.store.save_row(&object.table_prefix(ObjectTable::ReclaimedBytes), &reclaimed_bytes)?;
    }
    Ok(has_all_pages && stack.is_empty())
}

/// Returns up to `limit` roots of detached subtrees: the page number, and whether it is sorted.
fn load_detached_pages(
    store: &dyn Store,
    object: ObjectId,
    limit: usize,
) -> Result<Vec<(u64, bool)>, StoreError> {
    let table = object.table_prefix(ObjectTable::DetachedPage).into_prefix_range();
    let decode_row = |(row, is_sorted): (RowKey, bool)| {
        (row.as_ref().last_chunk().map_or(0, |number| u64::from_be_bytes(*number)), is_sorted)
    };
    Ok(store.load_range(&table, limit)?.into_iter().map(decode_row).collect())
}

fn load_reclaimed_bytes(store: &dyn Store, object: ObjectId) -> Result<u64, StoreError> {
    Ok(store.load_row(&object.table_prefix(ObjectTable::ReclaimedBytes))?.unwrap_or(0))
}

fn build_detached_key(object: ObjectId, page_number: u64) -> RowKey {
    object.table_prefix(ObjectTable::DetachedPage).with_number(page_number)
}
