//! A feed's newest entries, limited in size per feed and per node.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use braid_protocol::EntryId;

use crate::response::{Chunk, FeedSlice};

pub(super) const MAX_WINDOW_BYTES: usize = 4 << 20;

/// The memory that all of a node's windows use.
pub(super) struct WindowMemory {
    used_bytes: AtomicUsize,
    /// Above this total, each window keeps only the entries of its last refresh.
    capacity_bytes: usize,
}

impl WindowMemory {
    pub fn new(capacity_bytes: usize) -> Self {
        Self { used_bytes: AtomicUsize::new(0), capacity_bytes }
    }

    fn is_exhausted(&self) -> bool {
        self.used_bytes.load(Relaxed) > self.capacity_bytes
    }
}

pub(super) struct Window {
    /// The window holds every entry above this ID.
    pub floor: EntryId,
    chunks: VecDeque<Arc<Chunk>>,
    size_bytes: usize,
    memory: Arc<WindowMemory>,
}

impl Window {
    pub fn new(memory: Arc<WindowMemory>) -> Self {
        Self { floor: EntryId::MIN, chunks: VecDeque::new(), size_bytes: 0, memory }
    }

    pub fn reset(&mut self, floor: EntryId) {
        self.raise_floor(EntryId::MAX);
        self.floor = floor;
    }

    pub fn raise_floor(&mut self, floor: EntryId) {
        self.floor = self.floor.max(floor);
        while let Some(chunk) = self.chunks.pop_front_if(|chunk| chunk.last_id() <= floor) {
            self.size_bytes -= chunk.size_bytes();
            self.memory.used_bytes.fetch_sub(chunk.size_bytes(), Relaxed);
        }
    }

    pub fn push(&mut self, chunk: Arc<Chunk>) {
        self.size_bytes += chunk.size_bytes();
        self.memory.used_bytes.fetch_add(chunk.size_bytes(), Relaxed);
        while let Some(oldest) = self.chunks.front()
            && (self.size_bytes > MAX_WINDOW_BYTES || self.memory.is_exhausted())
        {
            self.raise_floor(oldest.last_id());
        }
        self.chunks.push_back(chunk);
    }

    pub fn has_entries_after(&self, after: EntryId) -> bool {
        self.chunks.back().is_some_and(|chunk| chunk.last_id() > after)
    }

    /// Returns the first `count` entries above `after`.
    pub fn iter_slices_after(
        &self,
        after: EntryId,
        mut count: usize,
    ) -> impl Iterator<Item = FeedSlice> {
        // Search backwards, because most readers are near the end of the window.
        let newer_chunk_count =
            self.chunks.iter().rev().take_while(|chunk| chunk.last_id() > after).count();
        self.chunks.range(self.chunks.len() - newer_chunk_count..).map_while(move |chunk| {
            let slice = chunk.slice_after(after, count)?;
            count -= slice.entry_count() as usize;
            Some(slice)
        })
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        self.memory.used_bytes.fetch_sub(self.size_bytes, Relaxed);
    }
}
