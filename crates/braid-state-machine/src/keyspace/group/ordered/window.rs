//! The window of an `ORDERED` group: its held and pending entries, stored in one row.
//!
//! Per-key deliveries are not contiguous, so they would need one row per entry instead of one per
//! run. With the window, a delivery or an acknowledgement of any size rewrites one row.

use braid_protocol::EntryId;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::StoreError;
use crate::context::Context;
use crate::rows::objects::{ObjectId, ObjectTable};
use crate::rows::{Timestamp, TypedStore};

/// A slot's state is `HELD`, `INDEXED`, or the number of its [`UnindexedDelivery`].
pub(super) const HELD: u32 = 0;
/// The entry is pending, and has rows in the pending indexes.
pub(super) const INDEXED: u32 = 1;

const SLOT_BYTES: usize = 24;

#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub id: EntryId,
    pub hash: u32,
    pub state: u32,
}

/// A delivery whose entries are pending and counted, but not yet written to the pending indexes.
#[derive(Serialize, Deserialize)]
pub(super) struct UnindexedDelivery {
    pub number: u32,
    pub owner: Bytes,
    pub delivered_at: Timestamp,
    pub pending_count: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Window {
    /// The slots of each key are sorted by ID, and only the first of them can be pending.
    #[serde(skip)]
    pub slots: Vec<Slot>,
    /// Sorted by ascending `number`.
    pub deliveries: Vec<UnindexedDelivery>,
    /// The number of keys in the spill store.
    pub spilled_key_count: u64,
    /// An entry with an unknown key is held or pending, so the cursor must not advance.
    pub has_barrier: bool,
}

impl Window {
    pub fn load(cx: &Context<'_>, group: ObjectId) -> Result<Self, StoreError> {
        let Some(row) = cx.store.get(group.table_prefix(ObjectTable::Window).as_ref())? else {
            return Ok(Self::default());
        };
        let (window, slots): (Self, &[u8]) = postcard::take_from_bytes(&row)?;
        let slots = slots.as_chunks::<SLOT_BYTES>().0.iter().map(|slot| {
            let read_word = |index: usize| u64::from_le_bytes(slot.as_chunks().0[index]);
            Slot {
                id: EntryId::new(read_word(0), read_word(1)),
                hash: read_word(2) as u32,
                state: (read_word(2) >> 32) as u32,
            }
        });
        Ok(Self { slots: slots.collect(), ..window })
    }

    pub fn save(&self, cx: &mut Context<'_>, group: ObjectId) -> Result<(), StoreError> {
        if self.is_empty() {
            return cx.store.remove_row(&group.table_prefix(ObjectTable::Window));
        }
        let mut row = postcard::to_vec(self)?;
        row.reserve_exact(self.slots.len() * SLOT_BYTES);
        for slot in &self.slots {
            let words =
                [slot.id.ms, slot.id.seq, u64::from(slot.state) << 32 | u64::from(slot.hash)];
            row.extend_from_slice(words.map(u64::to_le_bytes).as_flattened());
        }
        cx.store.put(group.table_prefix(ObjectTable::Window).as_ref(), row.into())
    }

    /// Returns whether no entry is pending or held back.
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty() && self.spilled_key_count == 0
    }
}
