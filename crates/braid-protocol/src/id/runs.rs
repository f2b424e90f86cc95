//! Runs of consecutive entry IDs, and sets of IDs that are stored as runs.

use std::borrow::Borrow;

use serde::{Deserialize, Serialize};

use super::EntryId;

/// A non-empty range of consecutive IDs that starts at `first`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdRun {
    pub first: EntryId,
    pub count: u64,
}

impl IdRun {
    pub fn from_id(first: EntryId) -> Self {
        Self { first, count: 1 }
    }

    /// Run-length encodes `ids`, preserving their order and duplicates.
    pub fn from_ids(ids: impl IntoIterator<Item = impl Borrow<EntryId>>) -> Vec<Self> {
        let mut runs: Vec<Self> = Vec::new();
        for id in ids.into_iter().map(|id| *id.borrow()) {
            match runs.last_mut() {
                Some(run) if run.last_id().checked_next() == Some(id) => run.count += 1,
                _ => runs.push(Self::from_id(id)),
            }
        }
        runs
    }

    pub fn last_id(self) -> EntryId {
        self.first.saturating_add(self.count.saturating_sub(1))
    }

    /// Returns the first `count` IDs, or the whole run if it is shorter.
    pub fn with_max_count(self, count: u64) -> Self {
        Self { count: self.count.min(count), ..self }
    }

    pub fn iter_ids(self) -> impl Iterator<Item = EntryId> {
        (0..self.count).map(move |index| self.first.saturating_add(index))
    }
}

/// A set of IDs, stored as sorted, disjoint runs. Build it with `collect`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdSet(Vec<IdRun>);

impl IdSet {
    pub fn as_runs(&self) -> &[IdRun] {
        &self.0
    }
}

impl FromIterator<EntryId> for IdSet {
    fn from_iter<I: IntoIterator<Item = EntryId>>(ids: I) -> Self {
        let mut runs = IdRun::from_ids(ids);
        runs.sort_unstable_by_key(|run| run.first);
        runs.dedup_by(|next, run| {
            let can_merge = next.first <= run.last_id().saturating_add(1);
            if can_merge {
                run.count =
                    (next.last_id().max(run.last_id()).to_bits() - run.first.to_bits()) as u64 + 1;
            }
            can_merge
        });
        Self(runs)
    }
}
