//! The batch format: an immutable, checksummed sequence of encoded entries.
//!
//! ```text
//! batch = entry*  end:u32*  count:u32  crc32:u32     (little-endian; `end` is each entry's end)
//! entry = strings:varint  (length:varint bytes)*     (field names and values, alternating)
//! ```
//!
//! A batch contains no IDs. The home shard assigns them later and stores them in extents.

use std::fmt;
use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

const U32_BYTES: usize = size_of::<u32>();

/// The input bytes have an invalid batch checksum or layout.
#[derive(Debug, thiserror::Error)]
#[error("batch has an invalid checksum or layout")]
pub struct CorruptBatch;

/// An encoded sequence of entries. Clones share the underlying buffer.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Bytes", into = "Bytes")]
pub struct Batch(Bytes);

impl Batch {
    pub fn as_bytes(&self) -> &Bytes {
        &self.0
    }

    pub fn entry_count(&self) -> u32 {
        read_u32(&self.0, self.0.len() - 2 * U32_BYTES)
    }

    /// Returns the entry at `position`, which must be less than [`Self::entry_count`].
    pub fn get_entry(&self, position: u32) -> Fields<'_> {
        Fields::new(&self.0[self.get_byte_range(position..position + 1)])
    }

    /// Returns the entries at `positions` as a new batch, or `None` if the range is out of bounds.
    pub fn slice(&self, positions: Range<u32>) -> Option<Self> {
        if positions == (0..self.entry_count()) {
            return Some(self.clone());
        }
        (positions.end <= self.entry_count()).then(|| {
            let mut builder = BatchBuilder::default();
            positions.for_each(|position| builder.push_encoded(self.get_entry(position)));
            builder.finish()
        })
    }

    /// Returns whether the entries exactly cover the data section, and each entry's strings exactly
    /// cover that entry. The accessors rely on this.
    fn is_well_formed(&self) -> bool {
        let (data, table) =
            self.0.split_at(self.0.len() - (self.entry_count() as usize + 2) * U32_BYTES);
        let mut remaining = data;
        let has_valid_entries = (0..self.entry_count() as usize).all(|position| {
            let (remaining_bytes, string_count) = (remaining.len(), read_varint(&mut remaining));
            let has_valid_strings = (0..string_count).all(|_| {
                let (has_length_prefix, length) =
                    (!remaining.is_empty(), read_varint(&mut remaining));
                has_length_prefix && remaining.split_off(..length).is_some()
            });
            let end = read_u32(table, position * U32_BYTES) as usize;
            remaining_bytes > 0 && has_valid_strings && end == data.len() - remaining.len()
        });
        has_valid_entries && remaining.is_empty()
    }

    fn get_byte_range(&self, positions: Range<u32>) -> Range<usize> {
        let table_offset = self.0.len() - (self.entry_count() as usize + 2) * U32_BYTES;
        let get_start_offset = |position: u32| match position {
            0 => 0,
            _ => read_u32(&self.0, table_offset + (position as usize - 1) * U32_BYTES) as usize,
        };
        get_start_offset(positions.start)..get_start_offset(positions.end)
    }
}

impl TryFrom<Bytes> for Batch {
    type Error = CorruptBatch;

    fn try_from(bytes: Bytes) -> Result<Self, CorruptBatch> {
        let body_bytes = bytes
            .len()
            .checked_sub(U32_BYTES)
            .filter(|&body_bytes| body_bytes >= U32_BYTES)
            .ok_or(CorruptBatch)?;
        let is_intact = crc32fast::hash(&bytes[..body_bytes]) == read_u32(&bytes, body_bytes)
            && (read_u32(&bytes, body_bytes - U32_BYTES) as usize) < body_bytes / U32_BYTES;
        is_intact.then_some(Self(bytes)).filter(Self::is_well_formed).ok_or(CorruptBatch)
    }
}

impl From<Batch> for Bytes {
    fn from(batch: Batch) -> Self {
        batch.0
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Batch({} entries, {} bytes)", self.entry_count(), self.0.len())
    }
}

/// Accumulates encoded entries for a [`Batch`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BatchBuilder {
    data: Vec<u8>,
    /// Inline for a single entry, as in a pipeline whose keys alternate.
    end_offsets: SmallVec<u32, 2>,
}

impl BatchBuilder {
    /// A batch is full at either limit, which bounds the data loaded to read a single entry.
    const MAX_BYTES: usize = 128 << 10;
    const MAX_ENTRIES: usize = 1024;

    /// Preallocates `size_bytes` for entries, plus the offset table that [`Self::finish`] appends.
    pub fn with_capacity(entry_count: usize, size_bytes: usize) -> Self {
        let data = Vec::with_capacity(size_bytes + (entry_count + 2) * U32_BYTES);
        Self { data, end_offsets: SmallVec::with_capacity(entry_count) }
    }

    /// Adds one entry, given as field names and values, alternating.
    pub fn push<'a>(&mut self, strings: impl ExactSizeIterator<Item = &'a [u8]>) {
        write_varint(&mut self.data, strings.len());
        for string in strings {
            write_varint(&mut self.data, string.len());
            self.data.extend_from_slice(string);
        }
        self.end_offsets.push(self.data.len() as u32);
    }

    /// Adds an already encoded entry from another batch.
    pub fn push_encoded(&mut self, entry: Fields<'_>) {
        self.data.extend_from_slice(entry.encoded);
        self.end_offsets.push(self.data.len() as u32);
    }

    pub fn extend(&mut self, other: &Self) {
        let base_offset = self.data.len() as u32;
        self.data.extend_from_slice(&other.data);
        self.end_offsets.extend(other.end_offsets.iter().map(|end| base_offset + end));
    }

    pub fn iter_entries(&self) -> impl Iterator<Item = Fields<'_>> {
        self.end_offsets.iter().scan(0, |start: &mut usize, &end| {
            Some(Fields::new(&self.data[std::mem::replace(start, end as usize)..end as usize]))
        })
    }

    pub fn entry_count(&self) -> u32 {
        self.end_offsets.len() as u32
    }

    /// The size of the encoded entries.
    pub fn size_bytes(&self) -> usize {
        self.data.len()
    }

    pub fn is_full(&self) -> bool {
        Self::is_full_at(self.end_offsets.len(), self.data.len())
    }

    pub fn is_full_at(entry_count: usize, size_bytes: usize) -> bool {
        entry_count >= Self::MAX_ENTRIES || size_bytes >= Self::MAX_BYTES
    }

    pub fn finish(self) -> Batch {
        let Self { mut data, end_offsets } = self;
        data.reserve_exact((end_offsets.len() + 2) * U32_BYTES);
        end_offsets.iter().for_each(|end| data.extend_from_slice(&end.to_le_bytes()));
        data.extend_from_slice(&(end_offsets.len() as u32).to_le_bytes());
        data.extend_from_slice(&crc32fast::hash(&data).to_le_bytes());
        // Caches account for a batch by its length.
        if data.capacity() > 2 * data.len() {
            data = data.to_vec();
        }
        Batch(data.into())
    }
}

/// An iterator over one entry's field names and values, alternating, in their original order.
#[derive(Clone, Debug)]
pub struct Fields<'a> {
    encoded: &'a [u8],
    remaining: &'a [u8],
    remaining_count: usize,
}

impl<'a> Fields<'a> {
    fn new(encoded: &'a [u8]) -> Self {
        let mut remaining = encoded;
        let remaining_count = read_varint(&mut remaining);
        Self { encoded, remaining, remaining_count }
    }

    /// Returns the value of the first field called `name`.
    pub fn find_value(mut self, name: &[u8]) -> Option<&'a [u8]> {
        loop {
            let (field, value) = (self.next()?, self.next()?);
            if field == name {
                return Some(value);
            }
        }
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        self.remaining_count = self.remaining_count.checked_sub(1)?;
        let length = read_varint(&mut self.remaining);
        self.remaining.split_off(..length)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.remaining_count, Some(self.remaining_count))
    }
}

impl ExactSizeIterator for Fields<'_> {}

#[inline]
fn read_u32(bytes: &[u8], offset: usize) -> u32 {
    u32::from_le_bytes([bytes[offset], bytes[offset + 1], bytes[offset + 2], bytes[offset + 3]])
}

#[inline]
fn write_varint(output: &mut Vec<u8>, mut value: usize) {
    while value >= 0x80 {
        output.push(value as u8 | 0x80);
        value >>= 7;
    }
    output.push(value as u8);
}

#[inline]
fn read_varint(input: &mut &[u8]) -> usize {
    let (mut value, mut shift) = (0, 0_u32);
    while let Some(&byte) = input.split_off_first() {
        value |= usize::from(byte & 0x7f).unbounded_shl(shift);
        if byte < 0x80 {
            break;
        }
        shift = shift.saturating_add(7);
    }
    value
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_sample_batch() -> (Vec<Vec<Vec<u8>>>, Batch) {
        let entries = vec![
            vec![b"a".to_vec(), vec![]],
            vec![b"a".to_vec(), vec![0xff; 20_000], b"a".to_vec(), b"again".to_vec()],
            vec![vec![], b"\r\n".to_vec()],
        ];
        let mut builder = BatchBuilder::default();
        entries.iter().for_each(|entry| builder.push(entry.iter().map(Vec::as_slice)));
        (entries, builder.finish())
    }

    #[test]
    fn entries_round_trip_through_encoding_and_slicing() {
        let (entries, batch) = build_sample_batch();
        let tail = Batch::try_from(batch.slice(1..3).unwrap().as_bytes().clone()).unwrap();
        assert_eq!(batch.get_entry(0).collect::<Vec<_>>(), entries[0]);
        assert_eq!(tail.get_entry(0).collect::<Vec<_>>(), entries[1]);
        assert_eq!(tail.get_entry(1).collect::<Vec<_>>(), entries[2]);
        assert_eq!(batch.slice(2..4), None);
    }

    #[test]
    fn decoding_rejects_bit_flips_and_truncation() {
        let bytes = build_sample_batch().1.as_bytes().clone();
        for offset in (0..bytes.len()).step_by(97) {
            let mut corrupted = bytes.to_vec();
            corrupted[offset] ^= 4;
            assert!(Batch::try_from(Bytes::from(corrupted)).is_err());
            assert!(Batch::try_from(bytes.slice(..offset)).is_err());
        }
    }
}
