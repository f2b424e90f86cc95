//! Entries with their IDs, merged from the partitions' batches without copying them.

use std::sync::Arc;
use std::vec;

use braid_memory::Reservation;
use braid_protocol::reply::UnlistedRange;
use braid_protocol::{Batch, EntryId, Extent, Fields};
use smallvec::SmallVec;

#[derive(Debug, Default)]
pub struct Entries {
    batches: Vec<Batch>,
    spans: Vec<Span>,
    pub(crate) is_descending: bool,
    /// The read position: an index into `spans`, and an offset within that span.
    cursor: (usize, u32),
    /// The remainder of a chunked read.
    pub(crate) remaining_chunks: Option<Box<ChunkedRead>>,
    /// Shared by the replies that were fetched together, and held for their later chunks.
    pub(crate) reservation: Option<Arc<Reservation>>,
}

/// The part of a read that has not been fetched yet.
#[derive(Debug, Default)]
pub(crate) struct ChunkedRead {
    pub listed_extents: vec::IntoIter<Extent>,
    pub unlisted_range: Option<UnlistedRange>,
    pub chunk_bytes: u64,
}

/// Entries with consecutive IDs that are contiguous in one batch.
#[derive(Debug)]
struct Span {
    first_id: EntryId,
    batch_index: u32,
    start: u32,
    count: u32,
}

impl Entries {
    /// `slices` has one item per batch slice of each extent: the batch, and the offset in it.
    pub(crate) fn from_extents(
        extents: &[Extent],
        slices: Vec<(Batch, u32)>,
        is_descending: bool,
    ) -> Self {
        let mut spans: Vec<Span> = Vec::with_capacity(extents.len());
        let mut base_index: usize = 0;
        for Extent { first, placement } in extents {
            let extent_slices = &slices[base_index..base_index + placement.slices.len()];
            if let [(_, start)] = *extent_slices {
                let (batch_index, count) = (base_index as u32, placement.entry_count());
                spans.push(Span { first_id: *first, batch_index, start, count });
            } else {
                let mut next_offsets: SmallVec<u32, 8> =
                    extent_slices.iter().map(|(_, start)| *start).collect();
                let first_span_index = spans.len();
                spans.extend((0..placement.entry_count()).map(|position| {
                    let slice_index = placement.find_slice_index(position);
                    next_offsets[slice_index] += 1;
                    let (batch_index, start) =
                        ((base_index + slice_index) as u32, next_offsets[slice_index] - 1);
                    Span {
                        first_id: first.saturating_add(position.into()),
                        batch_index,
                        start,
                        count: 1,
                    }
                }));
                if is_descending {
                    spans[first_span_index..].reverse();
                }
            }
            base_index += extent_slices.len();
        }
        let batches = slices.into_iter().map(|(batch, _)| batch).collect();
        Self { batches, spans, is_descending, ..Self::default() }
    }

    /// Iterates over all entries, or over the current chunk of a chunked read.
    pub fn iter(&self) -> impl Iterator<Item = (EntryId, Fields<'_>)> {
        self.spans
            .iter()
            .flat_map(move |span| (0..span.count).map(move |offset| self.get_entry(span, offset)))
    }

    /// Returns the chunk's next entry. After the last, call [`crate::Router::fetch_next_chunk`].
    #[inline]
    pub fn next_entry(&mut self) -> Option<(EntryId, Fields<'_>)> {
        let (span_index, offset) = self.cursor;
        let span = self.spans.get(span_index)?;
        self.cursor =
            if offset + 1 < span.count { (span_index, offset + 1) } else { (span_index + 1, 0) };
        Some(self.get_entry(span, offset))
    }

    #[inline]
    fn get_entry(&self, span: &Span, offset: u32) -> (EntryId, Fields<'_>) {
        let offset = if self.is_descending { span.count - 1 - offset } else { offset };
        (
            span.first_id.saturating_add(offset.into()),
            self.batches[span.batch_index as usize].get_entry(span.start + offset),
        )
    }
}
