//! Receives a snapshot. Staged data outlives the connection, so that a transfer can resume.

use std::sync::Arc;
use std::time::Duration;

use braid_storage::{SnapshotChunk, SnapshotReceiver};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::{Instant, timeout};

use super::ReplicaState;
use super::repair::PROGRESS_TIMEOUT;
use super::snapshot::SnapshotOffer;
use crate::transport::Connection;

/// Staged data is deleted if its transfer has not been resumed within this time.
const RESUME_TIMEOUT: Duration = Duration::from_secs(600);

/// The snapshot that a replica is receiving. It is locked while a chunk is being written.
#[derive(Default)]
pub(crate) struct SnapshotStaging(Arc<Mutex<Option<SnapshotTransfer>>>);

struct SnapshotTransfer {
    receiver: SnapshotReceiver,
    /// Each offer supersedes the earlier ones, whose connections may still be open.
    offer: Arc<SnapshotOffer>,
    last_progress_at: Instant,
}

impl SnapshotStaging {
    /// Returns `None` after `PROGRESS_TIMEOUT`, when a write to a hung disk holds the lock.
    async fn lock(&self) -> Option<OwnedMutexGuard<Option<SnapshotTransfer>>> {
        timeout(PROGRESS_TIMEOUT, self.0.clone().lock_owned()).await.ok()
    }

    pub fn discard_if_expired(&self) {
        if let Ok(mut transfer) = self.0.try_lock() {
            transfer.take_if(|it| it.last_progress_at.elapsed() >= RESUME_TIMEOUT);
        }
    }
}

/// Stages the chunks of `offer`, and returns the receiver once it has all of them.
pub(crate) async fn receive_chunks(
    connection: &mut Connection,
    replica_state: &ReplicaState,
    offer: &Arc<SnapshotOffer>,
) -> Option<SnapshotReceiver> {
    let mut slot = replica_state.staging.lock().await?;
    // Staged data is dropped if the disk is full, to free its space.
    let previous = slot.take().map(|transfer| transfer.receiver);
    let receiver = previous.or_else(|| replica_state.group.receive_snapshot().ok());
    let mut receiver = receiver.filter(|_| !replica_state.storage.is_full())?;
    connection.send(&Some(receiver.resume(&offer.applied)));
    *slot =
        Some(SnapshotTransfer { receiver, offer: offer.clone(), last_progress_at: Instant::now() });
    loop {
        if let Some(transfer) = slot.take_if(|transfer| transfer.receiver.is_complete()) {
            return Some(transfer.receiver);
        }
        drop(slot);
        let chunk: SnapshotChunk = connection.receive(PROGRESS_TIMEOUT).await?;
        slot = replica_state.staging.lock().await?;
        let mut transfer = slot.take_if(|transfer| Arc::ptr_eq(&transfer.offer, offer))?;
        transfer.last_progress_at = Instant::now();
        let stage_chunk = move || -> braid_storage::Result<_> {
            transfer.receiver.stage_chunk(chunk)?;
            *slot = Some(transfer);
            Ok(slot)
        };
        let result = replica_state.blocking.run(stage_chunk).await;
        slot = result
            .inspect_err(|error| {
                tracing::warn!("cannot stage a snapshot of {}: {error}", offer.group)
            })
            .ok()?;
        connection.send(&());
    }
}
