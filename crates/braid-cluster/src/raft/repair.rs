//! Retains what a leader needs to repair a follower from a snapshot: the snapshot, so that an
//! interrupted transfer can resume, and the log after it, until the follower has caught up.
//!
//! Invariant: no purge is requested at or past the `next_index` of a repair.

use std::collections::BTreeMap;
use std::time::Duration;

use braid_storage::{RaftGroup, Snapshot};
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::identity::RaftId;

/// A repair that makes no progress for this long releases its snapshot and log.
pub(crate) const PROGRESS_TIMEOUT: Duration = Duration::from_secs(60);
/// The extra log bytes that may be retained per snapshot byte sent. While the link is faster than
/// the write rate, the log grows by less than one byte per byte sent.
const LOG_BYTES_PER_SENT_BYTE: u64 = 2;

#[derive(Default)]
pub(crate) struct Repairs {
    followers: BTreeMap<RaftId, Repair>,
    /// The highest index through which a purge was requested.
    purge_index: u64,
}

struct Repair {
    /// `None` once the follower has installed the snapshot.
    snapshot: Option<Snapshot>,
    /// The index of the first log entry that the follower needs.
    next_index: u64,
    sent_bytes: u64,
    last_progress_at: Instant,
    has_delayed_purge: bool,
    /// Cancels the transfer when the repair is dropped.
    cancellation: DropGuard,
}

impl Repairs {
    /// Returns the snapshot of an unfinished transfer. openraft assumes that a follower installs
    /// the snapshot that openraft selected, so it must be given this one instead of the newest.
    pub(super) fn find_retained_snapshot(&self) -> Option<Snapshot> {
        self.followers.values().find_map(|repair| repair.snapshot.clone())
    }

    /// Starts or resumes the repair of `follower`, and returns its transfer's cancellation token.
    /// Returns `None` if the log after `snapshot` is already being purged.
    pub(super) fn start_repair(
        &mut self,
        follower: RaftId,
        snapshot: &Snapshot,
    ) -> Option<CancellationToken> {
        let next_index = snapshot.applied().index + 1;
        if self.purge_index >= next_index {
            return None;
        }
        self.followers.retain(|&id, repair| id != follower || repair.next_index == next_index);
        let repair = self.followers.entry(follower).or_insert_with(|| Repair {
            snapshot: Some(snapshot.clone()),
            next_index,
            sent_bytes: 0,
            last_progress_at: Instant::now(),
            has_delayed_purge: false,
            cancellation: CancellationToken::new().drop_guard(),
        });
        Some(repair.cancellation.token().clone())
    }

    pub(super) fn record_sent_bytes(&mut self, follower: RaftId, bytes: usize) {
        if let Some(repair) = self.followers.get_mut(&follower) {
            repair.sent_bytes += bytes as u64;
            repair.last_progress_at = Instant::now();
        }
    }

    /// Whether the log is being retained beyond its usual bounds for `follower`.
    pub(super) fn has_delayed_purge(&self, follower: RaftId) -> bool {
        self.followers.get(&follower).is_some_and(|repair| repair.has_delayed_purge)
    }

    /// Removes the repairs that have finished or timed out. `get_next_index` returns the first
    /// index that a follower lacks, or `None` if this replica does not replicate to it.
    pub fn update_progress(
        &mut self,
        committed_index: u64,
        get_next_index: impl Fn(RaftId) -> Option<u64>,
    ) {
        self.followers.retain(|&follower, repair| {
            let Some(next_index) = get_next_index(follower) else { return false };
            repair.snapshot.take_if(|_| next_index >= repair.next_index);
            if next_index > repair.next_index {
                (repair.next_index, repair.last_progress_at) = (next_index, Instant::now());
            }
            next_index <= committed_index && repair.last_progress_at.elapsed() < PROGRESS_TIMEOUT
        });
    }

    /// Returns how far `group` may purge its log, at most through `due_index`. Cancels any repair
    /// whose log can no longer be retained.
    pub fn limit_purge(&mut self, group: &RaftGroup, due_index: u64) -> Option<u64> {
        let sent_bytes: u64 = self.followers.values().map(|repair| repair.sent_bytes).sum();
        self.followers.retain(|follower, repair| {
            if repair.next_index > due_index {
                return true;
            }
            repair.has_delayed_purge = true;
            let can_retain =
                group.can_retain_log(repair.next_index, LOG_BYTES_PER_SENT_BYTE * sent_bytes);
            if !can_retain {
                tracing::warn!(
                    "the log of {} exceeds the retention limit for repairing node {}, \
                     or the disk is nearly full; \
                     continuing from a newer snapshot",
                    group.id(),
                    follower.node
                );
            }
            can_retain
        });
        let limits = self.followers.values().map(|repair| repair.next_index - 1);
        let index = limits.fold(due_index, u64::min);
        self.purge_index = self.purge_index.max(index);
        group.log().first_index().is_some_and(|first| first <= index).then_some(index)
    }
}
