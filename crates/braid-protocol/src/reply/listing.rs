//! The reply types for the listings of streams and consumer groups.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Usage;
use crate::{EntryId, Key, Layout};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamOverview {
    pub length: u64,
    pub entries_added: u64,
    /// The IDs of the first and last entries, or `None` if the stream is empty.
    pub bounds: Option<(EntryId, EntryId)>,
    pub groups: u64,
    pub layout: Layout,
    /// Indexed by partition.
    pub usage: Vec<Usage>,
}

/// A page of a stream's consumer groups, sorted by name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupOverviews {
    pub groups: Vec<GroupOverview>,
    pub has_more: bool,
    pub last_generated: EntryId,
    pub removals: Removals,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupOverview {
    pub name: Bytes,
    pub consumers: u64,
    pub pending: u64,
    pub last_delivered: EntryId,
    pub dead_letter: Option<Key>,
    /// The number of undelivered entries, excluding those at or above `uncounted_from`.
    pub lag: u64,
    /// The first ID that was not counted, if counting stopped at the row limit.
    pub uncounted_from: Option<EntryId>,
}

/// A summary of a stream's removals, used to check whether an earlier entry count is still valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Removals {
    pub lineage: (u64, u64),
    pub count: u64,
    pub removed_through: EntryId,
}

impl Removals {
    /// Returns whether no entry at or above `low` has been removed since `earlier`.
    pub fn is_intact_since(&self, earlier: &Self, low: EntryId) -> bool {
        self == earlier || (self.lineage == earlier.lineage && self.removed_through < low)
    }
}
