//! Copies the live batches of sparse segments into a pack, and updates the batch index.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::checkpoint::{CheckpointStore, LiveBatch};
use crate::health::LatentDamage;
use crate::segment::{PackWriter, SegmentId, SegmentStore};
use crate::{Error, Result};

/// Returns false if no batch was moved, because none was live or the disk is full. A damaged batch
/// is not moved, and its segment is added to `damaged_segments`.
pub(super) fn compact_segments(
    segments: &Arc<SegmentStore>,
    checkpoints: &CheckpointStore,
    latent_damage: &LatentDamage,
    source_segments: &[SegmentId],
    damaged_segments: &mut BTreeSet<SegmentId>,
) -> Result<bool> {
    let pin = segments.pin();
    let mut pack_writer = PackWriter::new(segments.clone());
    let mut moves = BTreeMap::<_, Vec<_>>::new();
    for &segment in source_segments {
        for LiveBatch { generation, key, location } in checkpoints.list_live_batches(segment)? {
            match pin
                .read_batch(segments, location)
                .and_then(|batch| pack_writer.append_batch(&batch))
            {
                Err(Error::DiskFull) => return Ok(false),
                Err(Error::Damaged(damage)) => {
                    if damaged_segments.insert(segment) {
                        latent_damage.record(damage);
                    }
                }
                new_location => moves.entry(generation).or_default().push((key, new_location?)),
            }
        }
    }
    pack_writer.sync()?;

    let mut database = checkpoints.lock_database()?;
    pack_writer.register_packs();
    checkpoints.commit(&mut database, |change| {
        moves.iter().try_for_each(|(&generation, moves)| change.move_batches(generation, moves))
    })?;
    tracing::debug!("compacted {} segments", source_segments.len());
    Ok(!moves.is_empty())
}
