//! The messages that move a stream's entries out of shared batches.

use serde::{Deserialize, Serialize};

use crate::id::IdRun;
use crate::{Extent, Key};

/// A stream that is due for compaction, and its oldest extents in shared batches, if any remain.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CompactionTask {
    pub key: Key,
    /// Identifies the stream's row in the compaction queue.
    pub due_ms: u64,
    /// While this value is unchanged, an ID refers to the same entry.
    pub lineage: (u64, u64),
    pub extents: Vec<Extent>,
}

/// Completes a [`CompactionTask`]. Unless `ids` is empty, it owns the proposal's next batch, which
/// holds the entries with these IDs in order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Compaction {
    pub key: Key,
    pub due_ms: u64,
    pub lineage: (u64, u64),
    pub ids: Vec<IdRun>,
}

impl From<CompactionTask> for Compaction {
    fn from(CompactionTask { key, due_ms, lineage, extents }: CompactionTask) -> Self {
        Self { key, due_ms, lineage, ids: extents.iter().map(Extent::id_run).collect() }
    }
}
