//! A tree page: packed byte strings, which are read and written without per-string decoding.
//!
//! ```text
//! page = string*  end:u32*  count:u32  is_leaf:u8        (little-endian)
//! ```

use std::ops::Range;

use bytes::Bytes;

use crate::StoreError;

const U32_BYTES: usize = size_of::<u32>();

pub(super) struct Page {
    pub is_leaf: bool,
    data: Vec<u8>,
    end_offsets: Vec<u32>,
}

impl Page {
    pub fn new(is_leaf: bool) -> Self {
        Self { is_leaf, data: Vec::new(), end_offsets: Vec::new() }
    }

    pub fn decode(row: &[u8]) -> Result<Self, StoreError> {
        let try_decode = || {
            let (&is_leaf, remaining) = row.split_last()?;
            let (remaining, count) = remaining.split_last_chunk::<U32_BYTES>()?;
            let table_offset =
                remaining.len().checked_sub(u32::from_le_bytes(*count) as usize * U32_BYTES)?;
            let (data, ends) = remaining.split_at(table_offset);
            let end_offsets =
                ends.as_chunks().0.iter().map(|end| u32::from_le_bytes(*end)).collect();
            Some(Self { is_leaf: is_leaf == 1, data: data.to_vec(), end_offsets })
        };
        try_decode().ok_or_else(|| StoreError::Damaged("failed to decode a collection page".into()))
    }

    pub fn encode(&self) -> Bytes {
        let mut row = Vec::with_capacity(self.size_bytes());
        row.extend_from_slice(&self.data);
        row.extend(self.end_offsets.iter().flat_map(|end| end.to_le_bytes()));
        row.extend((self.len() as u32).to_le_bytes());
        row.push(self.is_leaf.into());
        row.into()
    }

    pub fn len(&self) -> usize {
        self.end_offsets.len()
    }

    /// The encoded size.
    pub fn size_bytes(&self) -> usize {
        self.data.len() + (self.len() + 1) * U32_BYTES + 1
    }

    pub fn get(&self, position: usize) -> &[u8] {
        &self.data[self.get_offset(position)..self.get_offset(position + 1)]
    }

    pub fn get_mut(&mut self, position: usize) -> &mut [u8] {
        let byte_range = self.get_offset(position)..self.get_offset(position + 1);
        &mut self.data[byte_range]
    }

    /// Returns the first position at or after `start` whose string does not satisfy `is_before`.
    pub fn partition_point(&self, start: usize, is_before: impl Fn(&[u8]) -> bool) -> usize {
        let (mut low, mut high) = (start, self.len());
        while low < high {
            let middle = low.midpoint(high);
            if is_before(self.get(middle)) { low = middle + 1 } else { high = middle }
        }
        low
    }

    pub fn insert(&mut self, position: usize, string: &[u8]) {
        let (start, old_end) = (self.get_offset(position), self.data.len());
        self.data.extend_from_slice(string);
        if start < old_end {
            self.data.copy_within(start..old_end, start + string.len());
            self.data[start..][..string.len()].copy_from_slice(string);
        }
        self.end_offsets.insert(position, start as u32);
        self.end_offsets[position..].iter_mut().for_each(|end| *end += string.len() as u32);
    }

    /// Returns the total size of the removed strings.
    pub fn remove(&mut self, positions: Range<usize>) -> usize {
        let byte_range = self.get_offset(positions.start)..self.get_offset(positions.end);
        self.data.drain(byte_range.clone());
        self.end_offsets.drain(positions.clone());
        self.end_offsets[positions.start..]
            .iter_mut()
            .for_each(|end| *end -= byte_range.len() as u32);
        byte_range.len()
    }

    pub fn split_off(&mut self, position: usize) -> Self {
        let start = self.get_offset(position);
        let end_offsets =
            self.end_offsets.drain(position..).map(|end| end - start as u32).collect();
        Self { is_leaf: self.is_leaf, data: self.data.split_off(start), end_offsets }
    }

    fn get_offset(&self, position: usize) -> usize {
        position.checked_sub(1).map_or(0, |previous| self.end_offsets[previous] as usize)
    }
}
