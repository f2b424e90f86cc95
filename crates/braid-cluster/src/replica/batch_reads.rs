//! Reads batches from the local replica, for this node or for a peer.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use braid_protocol::{Batch, BatchName, LogIndex};
use bytes::Bytes;
use tokio::time::timeout;

use super::Replica;
use crate::transport::ReplySender;
use crate::{FetchError, FetchRange};

/// A reply ends with the range that exceeds this size. The caller requests the remainder again.
const MAX_REPLY_BYTES: usize = 4 << 20;

/// How long to wait for the local replica to apply an entry that it knows is committed.
const APPLY_TIMEOUT: Duration = Duration::from_millis(20);

/// How long to wait for the commit notice of a log entry that is already stored locally, and the
/// minimum stream entry count for which waiting is cheaper than a remote fetch.
const COMMIT_NOTICE_TIMEOUT: Duration = Duration::from_millis(4);
const MIN_ENTRIES_TO_AWAIT_COMMIT: usize = 256;

pub(crate) async fn serve_fetch(
    replica: Arc<Replica>,
    ranges: Vec<FetchRange>,
    reply: ReplySender,
) {
    let sliced_batches =
        read_batches(&replica, &ranges, MAX_REPLY_BYTES).await.and_then(|batches| {
            let sliced_batches =
                batches.iter().zip(ranges).map(|(batch, range)| batch.slice(range.positions));
            sliced_batches.collect::<Option<Vec<_>>>().ok_or(FetchError::Unreachable)
        });
    match sliced_batches {
        Ok(batches) => {
            reply.send_with_payload(&Ok::<_, FetchError>(()), batches.into_iter().map(Bytes::from))
        }
        Err(error) => reply.send(&Err::<(), _>(error)),
    }
}

/// Reads the whole batch of each of `ranges`, in order, until the total reaches `max_bytes`.
pub(crate) async fn read_batches(
    replica: &Replica,
    ranges: &[FetchRange],
    max_bytes: usize,
) -> Result<Vec<Batch>, FetchError> {
    if !wait_until_ranges_applied(replica, ranges).await {
        return Err(FetchError::Unreachable);
    }
    let group = &replica.state.group;
    let mut collector =
        BatchCollector { batches: Vec::new(), last_name: None, remaining_bytes: max_bytes };
    let names = ranges.iter().map(|range| range.batch);
    if collector
        .collect_batches(names.clone(), |name| group.get_cached_batch(name).ok_or(()))
        .is_ok()
    {
        return Ok(collector.batches);
    }
    let (group, remaining_names) =
        (group.clone(), names.skip(collector.batches.len()).collect::<Vec<_>>());
    let permit = replica.disk_read_permits.clone().acquire_owned().await;
    let read_from_disk = move || {
        // The thread holds the permit, because it outlives a caller that times out on a hung disk.
        let _permit = permit;
        collector.collect_batches(remaining_names.into_iter(), |name| {
            group.read_batch(name).map_err(|_| FetchError::Unreachable)?.ok_or(FetchError::Freed)
        })?;
        Ok(collector.batches)
    };
    replica.state.blocking.run(read_from_disk).await
}

struct BatchCollector {
    batches: Vec<Batch>,
    last_name: Option<BatchName>,
    remaining_bytes: usize,
}

impl BatchCollector {
    fn collect_batches<E>(
        &mut self,
        names: impl Iterator<Item = BatchName>,
        get_batch: impl Fn(BatchName) -> Result<Batch, E>,
    ) -> Result<(), E> {
        for name in names {
            let repeated_batch =
                self.batches.last().filter(|_| self.last_name == Some(name)).cloned();
            let batch = repeated_batch.map_or_else(|| get_batch(name), Ok)?;
            self.remaining_bytes = self.remaining_bytes.saturating_sub(batch.as_bytes().len());
            self.batches.push(batch);
            self.last_name = Some(name);
            if self.remaining_bytes == 0 {
                break;
            }
        }
        Ok(())
    }
}

async fn wait_until_ranges_applied(replica: &Replica, ranges: &[FetchRange]) -> bool {
    let replica_state = &replica.state;
    let max_index = ranges.iter().map(|range| range.batch.index).max().unwrap_or(LogIndex(0));
    if *replica_state.applied_index.borrow() >= max_index {
        return true;
    }
    let entry_count: usize = ranges.iter().map(|range| range.positions.len()).sum();
    let wait_timeout = if replica_state.committed_index.load(Ordering::Relaxed) >= max_index.0 {
        APPLY_TIMEOUT
    } else if entry_count >= MIN_ENTRIES_TO_AWAIT_COMMIT
        && replica_state.group.log().last_index() >= Some(max_index.0)
    {
        COMMIT_NOTICE_TIMEOUT
    } else {
        return false;
    };
    timeout(wait_timeout, replica.wait_until_applied(max_index)).await.is_ok()
}
