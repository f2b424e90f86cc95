//! Selects the segments to free or compact, and requests log purges that release segments.
//!
//! A segment is freed only when no checkpoint references a batch in it, no log has an entry in it,
//! and a recovery point that reflects this is durable. A batch applied since the last checkpoint
//! is safe, because its log entry cannot be purged yet.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::compaction::compact_segments;
use crate::Result;
use crate::checkpoint::{CheckpointStore, Database};
use crate::group::{GroupContext, PurgeRequest};
use crate::segment::{SEGMENT_HEADER_BYTES, SegmentId, SegmentStore};
use crate::wal::Wal;

/// The delay before a sparse segment is reclaimed. Its remaining batches are usually freed by then,
/// and a restarting replica may still need its entries.
const RECLAIM_DELAY: Duration = Duration::from_secs(20);

struct ReclaimCandidate {
    id: SegmentId,
    size_bytes: u64,
    live_bytes: u64,
    has_log_entries: bool,
}

#[derive(Default)]
pub(super) struct Reclaimer {
    sparse_since: BTreeMap<SegmentId, Duration>,
    /// Segments that compaction cannot empty. Each is freed once its damaged batches are trimmed.
    damaged_segments: BTreeSet<SegmentId>,
}

impl Reclaimer {
    /// Returns true if it compacted segments, which the next call can free.
    pub fn reclaim_segments(&mut self, context: &GroupContext, now: Duration) -> Result<bool> {
        let GroupContext { options, health, segments, wal, checkpoints, purge_request, .. } =
            context;
        let mut database = checkpoints.lock_database()?;
        checkpoints.drop_abandoned_generations(&mut database)?;
        let is_full = segments.disk_monitor.is_full();
        let (sparse_segments, mut small_packs) =
            find_reclaim_candidates(segments, wal, checkpoints, &database, is_full);
        let get_sparse_since =
            |it: &ReclaimCandidate| (it.id, *self.sparse_since.get(&it.id).unwrap_or(&now));
        self.sparse_since = sparse_segments.iter().map(get_sparse_since).collect();
        let is_delay_elapsed =
            |it: &&ReclaimCandidate| is_full || self.sparse_since[&it.id] + RECLAIM_DELAY <= now;

        let (in_log, not_in_log): (Vec<_>, Vec<_>) =
            sparse_segments.iter().partition(|it| it.has_log_entries);
        let max_dead_bytes = options.retained_log_bytes * checkpoints.groups.lock().len() as u64;
        let get_dead_bytes = |it: &&ReclaimCandidate| it.size_bytes - it.live_bytes;
        let is_under_pressure =
            is_full || in_log.iter().map(get_dead_bytes).sum::<u64>() > max_dead_bytes;
        let purgeable: Vec<_> =
            in_log.into_iter().filter(|it| is_under_pressure || is_delay_elapsed(it)).collect();
        // Once the dead bytes exceed this, a snapshot is cheaper for a follower than the log.
        let live_bytes: u64 = database.used_segments().map(|id| database.sum_live_bytes(id)).sum();
        *purge_request.lock() = PurgeRequest {
            last_segment: purgeable.last().map(|it| it.id).unwrap_or_default(),
            is_urgent: is_under_pressure
                || purgeable.iter().map(get_dead_bytes).sum::<u64>() > live_bytes,
        };

        let (empty_segments, mut candidates): (Vec<_>, Vec<_>) =
            not_in_log.into_iter().partition(|it| it.live_bytes == 0);
        if empty_segments.iter().any(|it| !it.id.is_pack()) {
            checkpoints.save_recovery_point(&mut database)?;
        }
        empty_segments.iter().for_each(|it| segments.retire_segment(it.id));
        drop(database);

        let pin = segments.pin();
        self.damaged_segments.retain(|&id| pin.contains(id));
        candidates.retain(|it| is_delay_elapsed(it) && !self.damaged_segments.contains(&it.id));
        small_packs.retain(|it| !self.damaged_segments.contains(&it.id));
        candidates.sort_by_key(|it| it.live_bytes * 1024 / it.size_bytes);
        if candidates.is_empty() {
            return Ok(false);
        }
        let mut budget_bytes = u64::from(segments.disk_monitor.max_segment_bytes());
        let selected = candidates.into_iter().chain(&small_packs).take_while(|it| {
            let has_budget = budget_bytes > 0;
            budget_bytes = budget_bytes.saturating_sub(it.live_bytes);
            has_budget
        });
        compact_segments(
            segments,
            checkpoints,
            &health.latent_damage,
            &selected.map(|it| it.id).collect::<Vec<_>>(),
            &mut self.damaged_segments,
        )
    }
}

/// Returns the closed segments with at least 1/4 dead bytes (1/8 if `is_full`), and the packs that
/// are small enough to merge.
fn find_reclaim_candidates(
    segments: &SegmentStore,
    wal: &Wal,
    checkpoints: &CheckpointStore,
    database: &Database,
    is_full: bool,
) -> (Vec<ReclaimCandidate>, Vec<ReclaimCandidate>) {
    let groups: Vec<_> =
        checkpoints.groups.lock().values().map(|it| (it.serial, it.checkpoint_index())).collect();
    let current_segment = wal.journal.lock().synced.segment;
    let small_pack_bytes = u64::from(segments.compute_segment_size(0)) / 4;
    let (mut sparse_segments, mut small_packs) = (Vec::new(), Vec::new());
    for (id, size_bytes) in
        segments.pin().iter_sizes().filter(|&(id, _)| id < current_segment || id.is_pack())
    {
        let live_bytes = database.sum_live_bytes(id);
        let payload_bytes = size_bytes.saturating_sub(SEGMENT_HEADER_BYTES.into());
        if live_bytes > 0
            && live_bytes >= if is_full { payload_bytes / 8 * 7 } else { payload_bytes / 4 * 3 }
        {
            if id.is_pack() && size_bytes < small_pack_bytes {
                small_packs.push(ReclaimCandidate {
                    id,
                    size_bytes,
                    live_bytes,
                    has_log_entries: false,
                });
            }
            continue;
        }
        let journal = wal.journal.lock();
        let (mut has_log_entries, mut is_checkpointed) = (false, true);
        for (serial, checkpoint_index) in &groups {
            let last_index =
                journal.logs.get(serial).and_then(|log| log.index.find_last_index_in(id));
            has_log_entries |= last_index.is_some();
            // A segment's live byte count is unknown until its entries are checkpointed.
            is_checkpointed &= last_index <= *checkpoint_index;
        }
        if is_checkpointed {
            sparse_segments.push(ReclaimCandidate { id, size_bytes, live_bytes, has_log_entries });
        }
    }
    (sparse_segments, small_packs)
}
