//! Asserts that the batch indexes, live byte counts, logs and segments are consistent.

use crate::Result;
use crate::group::GroupContext;
use crate::segment::Span;

/// Blocking. Reads every checkpointed batch index.
pub(super) fn assert_invariants(context: &GroupContext) -> Result<()> {
    let database = context.checkpoints.lock_database()?;
    let segments = context.segments.pin();
    let assert_stored =
        |span: Span| assert!(segments.contains(span.segment), "{span:?} is in a freed segment");
    context.health.stop_if_fatal(database.assert_usage_matches_index(assert_stored))?;

    let meta = database.metadata.meta;
    let journal = context.wal.journal.lock();
    assert!(meta.recovery_point <= meta.synced, "the recovery point is past the synced position");
    for (serial, log) in &journal.logs {
        log.assert_invariants();
        // A segment's file is created only when its first frame is written.
        log.index.spans().filter(|span| span.is_before(journal.synced)).for_each(assert_stored);
        let row = &database.metadata.groups[serial];
        let replay_index = row.applied.as_ref().map_or(0, |applied| applied.index + 1);
        let indexes = log.index.index_range();
        assert!(
            indexes.is_empty() || indexes.start <= replay_index,
            "the log of {} has indexes {indexes:?}, but replay starts at {replay_index}",
            row.id
        );
    }
    Ok(())
}
