//! Extents: runs of consecutive IDs, and the batches that hold their entries.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

use crate::id::IdRun;
use crate::{BatchName, EntryId};

/// Consecutive entries of one batch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BatchSlice<B = BatchName> {
    pub partition: u16,
    pub batch: B,
    /// The position in the batch of the first entry.
    pub start: u32,
    pub count: u32,
    /// The entries' total size. The home shard has no payloads, so subslices prorate it by count.
    pub size_bytes: u32,
}

/// The partition key hashes of a run of entries, which define how its batch slices interleave.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyHashes {
    /// The stream's partition count when the run was written.
    pub partition_count: u16,
    /// The partition of the entries that have no `PARTITION-BY` field.
    pub keyless_partition: u16,
    /// One hash per entry, in entry order.
    pub hashes: Vec<u32>,
}

impl KeyHashes {
    pub const KEYLESS: u32 = 0;

    pub fn hash_key(partition_key: Option<&[u8]>) -> u32 {
        partition_key.map_or(Self::KEYLESS, |key| (xxh3_64(key) as u32).max(1))
    }

    pub fn get_partition(&self, hash: u32) -> u16 {
        match hash {
            Self::KEYLESS => self.keyless_partition,
            _ => (hash % u32::from(self.partition_count)) as u16,
        }
    }
}

/// The location of a run of entries: one batch slice, or one per partition if `key_hashes` is set.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EntryPlacement<B = BatchName> {
    /// Non-empty slices, sorted by partition.
    pub slices: SmallVec<BatchSlice<B>, 1>,
    pub key_hashes: Option<KeyHashes>,
}

impl<B: Copy> EntryPlacement<B> {
    pub fn from_slice(slice: BatchSlice<B>) -> Self {
        Self { slices: [slice].into(), key_hashes: None }
    }

    pub fn entry_count(&self) -> u32 {
        self.slices.iter().map(|slice| slice.count).sum()
    }

    pub fn size_bytes(&self) -> u64 {
        self.slices.iter().map(|slice| u64::from(slice.size_bytes)).sum()
    }

    /// Returns the index in `slices` of the slice that contains the entry at `position`.
    pub fn find_slice_index(&self, position: u32) -> usize {
        self.key_hashes.as_ref().map_or(0, |key_hashes| {
            let partition = key_hashes.get_partition(key_hashes.hashes[position as usize]);
            self.slices.partition_point(|slice| slice.partition < partition)
        })
    }

    /// Returns the entries at `positions`. The byte sizes of a run's parts sum exactly to its size.
    pub fn slice(&self, positions: Range<u32>) -> Self {
        let slices =
            self.select_slices(&mut self.count_per_slice(0..positions.start), positions.clone());
        let key_hashes = self.select_key_hashes(positions);
        Self { slices, key_hashes }
    }

    /// `offsets` has the per-slice entry counts before `positions`, and is advanced past them.
    fn select_slices(
        &self,
        offsets: &mut [u32],
        positions: Range<u32>,
    ) -> SmallVec<BatchSlice<B>, 1> {
        (self.slices.iter().zip(offsets).zip(self.count_per_slice(positions)))
            .filter(|&(_, count)| count > 0)
            .map(|((slice, offset), count)| {
                let skipped_count = std::mem::replace(offset, *offset + count);
                let prorate_bytes = |entry_count: u32| {
                    (u64::from(slice.size_bytes) * u64::from(entry_count) / u64::from(slice.count))
                        as u32
                };
                let size_bytes =
                    prorate_bytes(skipped_count + count) - prorate_bytes(skipped_count);
                BatchSlice { start: slice.start + skipped_count, count, size_bytes, ..*slice }
            })
            .collect()
    }

    fn select_key_hashes(&self, positions: Range<u32>) -> Option<KeyHashes> {
        self.key_hashes.as_ref().map(|key_hashes| KeyHashes {
            hashes: key_hashes.hashes[positions.start as usize..positions.end as usize].to_vec(),
            ..*key_hashes
        })
    }

    pub fn map_batches<C>(&self, mut map_batch: impl FnMut(B) -> C) -> EntryPlacement<C> {
        let slices =
            self.slices.iter().map(|&BatchSlice { partition, batch, start, count, size_bytes }| {
                BatchSlice { partition, batch: map_batch(batch), start, count, size_bytes }
            });
        EntryPlacement { slices: slices.collect(), key_hashes: self.key_hashes.clone() }
    }

    /// Counts the entries at `positions` in each slice.
    fn count_per_slice(&self, positions: Range<u32>) -> SmallVec<u32, 8> {
        let mut counts: SmallVec<u32, 8> = self.slices.iter().map(|_| 0).collect();
        match self.key_hashes {
            None => counts.fill(positions.len() as u32),
            Some(_) => positions.for_each(|position| counts[self.find_slice_index(position)] += 1),
        }
        counts
    }
}

/// A non-empty run of entries with consecutive IDs that start at `first`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub first: EntryId,
    pub placement: EntryPlacement,
}

impl Extent {
    pub fn entry_count(&self) -> u32 {
        self.placement.entry_count()
    }

    pub fn size_bytes(&self) -> u64 {
        self.placement.size_bytes()
    }

    pub fn id_run(&self) -> IdRun {
        IdRun { first: self.first, count: self.entry_count().into() }
    }

    pub fn last_id(&self) -> EntryId {
        self.first.saturating_add(u64::from(self.entry_count()) - 1)
    }

    pub fn slice(&self, positions: Range<u32>) -> Self {
        let first = self.first.saturating_add(positions.start.into());
        Self { first, placement: self.placement.slice(positions) }
    }

    /// Returns one extent per range, for a reply, in a single pass. `ranges` must be ascending.
    pub fn slice_ranges(
        &self,
        ranges: impl Iterator<Item = Range<u32>>,
    ) -> impl Iterator<Item = Self> {
        let (placement, mut previous_end) = (&self.placement, 0);
        let mut offsets = placement.count_per_slice(0..0);
        ranges.map(move |positions| {
            offsets
                .iter_mut()
                .zip(placement.count_per_slice(previous_end..positions.start))
                .for_each(|(offset, skipped_count)| *offset += skipped_count);
            previous_end = positions.end;
            let first = self.first.saturating_add(positions.start.into());
            let slices = placement.select_slices(&mut offsets, positions.clone());
            let key_hashes =
                if slices.len() > 1 { placement.select_key_hashes(positions) } else { None };
            Self { first, placement: EntryPlacement { slices, key_hashes } }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slicing_interleaved_placement_preserves_entry_locations() {
        let build_slice = |partition, count| BatchSlice {
            partition,
            batch: (),
            start: 5,
            count,
            size_bytes: 100,
        };
        let hashes = vec![3, 4, 0, 3, 3, 4];
        let key_hashes = Some(KeyHashes { partition_count: 3, keyless_partition: 2, hashes });
        let placement = EntryPlacement {
            slices: [build_slice(0, 3), build_slice(1, 2), build_slice(2, 1)].into(),
            key_hashes,
        };

        let (head, tail) = (placement.slice(0..3), placement.slice(3..6));
        let spans: Vec<_> =
            tail.slices.iter().map(|slice| (slice.partition, slice.start, slice.count)).collect();
        assert_eq!(spans, [(0, 6, 2), (1, 6, 1)]);
        assert_eq!([0, 1, 2].map(|position| tail.find_slice_index(position)), [0, 0, 1]);
        assert_eq!(
            head.slices.iter().chain(&tail.slices).map(|slice| slice.size_bytes).sum::<u32>(),
            300
        );
    }
}
