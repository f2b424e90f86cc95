//! Sends a checkpoint, over a dedicated connection, to a replica that needs purged log entries.
//!
//! The target replies to the offer with the cursor to start from, or `None` if it has already
//! applied the snapshot. It acknowledges each chunk, and installs only after receiving all of them.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::Ordering;
use std::time::Duration;

use braid_storage::{Error, LastApplied, RaftGroup, RaftGroupId, SnapshotCursor, SnapshotReceiver};
use openraft::type_config::alias;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::ReplicaState;
use super::repair::PROGRESS_TIMEOUT;
use crate::encoding::decode_value;
use crate::identity::RaftId;
use crate::messages::raft_types::{TypeConfig, Vote};
use crate::transport::{ChannelKind, Connection, Peers};

const MAX_CHUNK_BYTES: usize = 1 << 20;
/// The window of unacknowledged chunks, which keeps the link busy while the target writes to disk.
const MAX_IN_FLIGHT_CHUNKS: usize = 8;
const MAX_THROTTLE_DELAY: Duration = Duration::from_secs(5);
const INSTALL_TIMEOUT: Duration = Duration::from_secs(600);

pub(crate) type Snapshot = alias::SnapshotOf<TypeConfig, SnapshotData>;

pub(crate) enum SnapshotData {
    Empty,
    Stored(braid_storage::Snapshot),
    Received(SnapshotReceiver),
}

impl SnapshotData {
    /// Stages the snapshot in `group`. Blocks, except for `Received`, which is already staged.
    pub(super) fn stage_in_group(self, group: &RaftGroup) -> Result<SnapshotReceiver, Error> {
        match self {
            Self::Received(receiver) => Ok(receiver),
            Self::Stored(mut stored_snapshot) => {
                let mut receiver = group.receive_snapshot()?;
                while let Some(chunk) = stored_snapshot.read_next_chunk(MAX_CHUNK_BYTES)? {
                    receiver.stage_chunk(chunk)?;
                }
                Ok(receiver)
            }
            Self::Empty => Err(Error::InvalidCall("an empty snapshot can't be installed")),
        }
    }
}

pub(super) fn to_raft_snapshot(stored_snapshot: braid_storage::Snapshot) -> io::Result<Snapshot> {
    Ok(Snapshot {
        meta: decode_value(&stored_snapshot.applied().meta)?,
        snapshot: SnapshotData::Stored(stored_snapshot),
    })
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SnapshotOffer {
    pub group: RaftGroupId,
    pub target: RaftId,
    pub vote: Vote,
    pub applied: LastApplied,
}

/// Returns the vote of `target` after the install, or `None` if the transfer must be retried.
pub(super) async fn send_snapshot(
    peers: &Peers,
    replica_state: &ReplicaState,
    target: RaftId,
    vote: Vote,
    snapshot: Snapshot,
) -> Option<Vote> {
    let SnapshotData::Stored(mut stored_snapshot) = snapshot.snapshot else { return None };
    // A transfer to a hung disk would only pin this node's segments and log.
    peers
        .inspect_node(target.node, |_, status| status.disk_latency)
        .filter(|latency| !latency.is_stalled)?;
    let group = replica_state.group.id();
    tracing::debug!("offering a snapshot of {group} to node {}", target.node);
    let (mut connection, _) = peers.dial_node(target.node, ChannelKind::Snapshot).await.ok()?;
    connection.send(&SnapshotOffer {
        group,
        target,
        vote,
        applied: stored_snapshot.applied().clone(),
    });
    let cursor: Option<SnapshotCursor> = connection.receive(PROGRESS_TIMEOUT).await?;
    if let Some(cursor) = cursor {
        let cancellation = replica_state.repairs.lock().start_repair(target, &stored_snapshot)?;
        stored_snapshot.seek(cursor);
        let transfer = send_chunks(&mut connection, replica_state, target, stored_snapshot);
        cancellation.run_until_cancelled(transfer).await??;
    }
    let vote = connection.receive(INSTALL_TIMEOUT).await?;
    tracing::info!("sent a snapshot of {group} to node {}", target.node);
    Some(vote)
}

async fn send_chunks(
    connection: &mut Connection,
    replica_state: &ReplicaState,
    target: RaftId,
    mut stored_snapshot: braid_storage::Snapshot,
) -> Option<()> {
    let mut in_flight_sizes = VecDeque::new();
    loop {
        let started_at = Instant::now();
        let read_chunk = move || {
            stored_snapshot.read_next_chunk(MAX_CHUNK_BYTES).map(|chunk| (chunk, stored_snapshot))
        };
        let chunk;
        (chunk, stored_snapshot) = replica_state.blocking.run(read_chunk).await.ok()?;
        // Throttle a replica move to a 50% duty cycle, unless the transfer is delaying a log purge.
        let is_throttled = replica_state.is_moving.load(Ordering::Relaxed)
            && !replica_state.repairs.lock().has_delayed_purge(target);
        let window = if is_throttled || chunk.is_none() { 1 } else { MAX_IN_FLIGHT_CHUNKS };
        while in_flight_sizes.len() >= window {
            connection.receive::<()>(PROGRESS_TIMEOUT).await?;
            replica_state.repairs.lock().record_sent_bytes(target, in_flight_sizes.pop_front()?);
        }
        let Some(chunk) = chunk else { return Some(()) };
        if is_throttled {
            sleep(started_at.elapsed().min(MAX_THROTTLE_DELAY)).await;
        }
        in_flight_sizes.push_back(chunk.size_bytes());
        connection.send(&chunk);
    }
}
