//! Entries that a feed's readers share, each encoded at most once per protocol.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use braid_protocol::{EntryId, Fields, Key};
use bytes::Bytes;

use super::entries::Entries;

/// The bookkeeping overhead that is counted per entry, and per chunk.
const ENTRY_OVERHEAD_BYTES: usize = 64;
const CHUNK_OVERHEAD_BYTES: usize = 512;

#[derive(Clone, Copy, Debug)]
pub enum Protocol {
    Resp,
    Events,
    WebSocket,
    Grpc,
}

/// A protocol's entry encoding. Encodings are cached by `protocol`, so each must have only one.
#[derive(Clone, Copy)]
pub struct Format {
    pub protocol: Protocol,
    pub encode_entry: fn(&mut Vec<u8>, &Key, EntryId, Fields<'_>),
}

/// The entries that one read returned. Never empty.
#[derive(Debug)]
pub(crate) struct Chunk {
    key: Key,
    entries: Entries,
    ids: Vec<EntryId>,
    size_bytes: usize,
    encoded: [OnceLock<EncodedChunk>; 4],
}

#[derive(Debug)]
struct EncodedChunk {
    bytes: Bytes,
    /// The start offset of each entry in `bytes`, followed by the end offset of the last entry.
    offsets: Vec<usize>,
}

impl Chunk {
    pub fn new(key: &Key, entries: Entries) -> Option<Arc<Self>> {
        let mut size_bytes = CHUNK_OVERHEAD_BYTES;
        let ids: Vec<EntryId> = (entries.iter())
            .map(|(id, fields)| {
                size_bytes += ENTRY_OVERHEAD_BYTES + fields.map(<[u8]>::len).sum::<usize>();
                id
            })
            .collect();
        let (key, encoded) = (key.clone(), Default::default());
        (!ids.is_empty()).then(|| Arc::new(Self { key, entries, ids, size_bytes, encoded }))
    }

    /// Returns up to `max_count` entries above `after`, or `None` if that is no entry.
    pub fn slice_after(self: &Arc<Self>, after: EntryId, max_count: usize) -> Option<FeedSlice> {
        let start = self.ids.partition_point(|&id| id <= after);
        let end = start + max_count.min(self.ids.len() - start);
        (start < end).then(|| FeedSlice { chunk: self.clone(), range: start..end })
    }

    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    pub fn last_id(&self) -> EntryId {
        self.ids[self.ids.len() - 1]
    }

    fn get_or_encode(&self, format: &Format) -> &EncodedChunk {
        self.encoded[format.protocol as usize].get_or_init(|| {
            let (mut bytes, mut offsets) = (Vec::with_capacity(self.size_bytes), vec![0]);
            for (id, fields) in self.entries.iter() {
                (format.encode_entry)(&mut bytes, &self.key, id, fields);
                offsets.push(bytes.len());
            }
            EncodedChunk { bytes: bytes.into(), offsets }
        })
    }
}

/// Consecutive entries of a feed. Never empty.
#[derive(Debug)]
pub struct FeedSlice {
    chunk: Arc<Chunk>,
    range: Range<usize>,
}

impl FeedSlice {
    pub fn entry_count(&self) -> u64 {
        self.range.len() as u64
    }

    pub fn last_id(&self) -> EntryId {
        self.chunk.ids[self.range.end - 1]
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (EntryId, Fields<'_>)> {
        self.chunk.entries.iter().skip(self.range.start).take(self.range.len())
    }

    /// Returns the concatenated encodings of the entries. All readers share these bytes.
    pub fn get_encoded_bytes(&self, format: &Format) -> &[u8] {
        let EncodedChunk { bytes, offsets } = self.chunk.get_or_encode(format);
        &bytes[offsets[self.range.start]..offsets[self.range.end]]
    }

    /// Like [`Self::get_encoded_bytes`], but as a zero-copy handle. Returns `None` if the slice is
    /// under half of its chunk, since the handle keeps the whole chunk's buffer alive.
    pub(crate) fn get_shared_bytes(&self, format: &Format) -> Option<Bytes> {
        let (chunk_bytes, slice_bytes) =
            (&self.chunk.get_or_encode(format).bytes, self.get_encoded_bytes(format));
        (slice_bytes.len() >= chunk_bytes.len() / 2).then(|| chunk_bytes.slice_ref(slice_bytes))
    }

    /// Truncates the slice to `max_bytes`, but keeps at least one entry. Returns whether it shrank.
    pub(crate) fn truncate(&mut self, format: &Format, max_bytes: usize) -> bool {
        let offsets = &self.chunk.get_or_encode(format).offsets[self.range.start..=self.range.end];
        let fitting_count =
            offsets[1..].partition_point(|&end| end - offsets[0] <= max_bytes).max(1);
        std::mem::replace(&mut self.range.end, self.range.start + fitting_count) > self.range.end
    }
}
