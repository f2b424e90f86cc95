//! Validates the snapshot that a leader offers, and installs it.

use std::sync::Arc;

use braid_storage::{LastApplied, RaftGroupId};

use super::Replica;
use crate::encoding::decode_value;
use crate::messages::raft_types::SnapshotMeta;
use crate::raft::{PROGRESS_TIMEOUT, Snapshot, SnapshotData, SnapshotOffer, receive_chunks};
use crate::transport::Connection;

pub(crate) async fn receive_snapshot(
    mut connection: Connection,
    get_replica: impl FnOnce(RaftGroupId) -> Option<Arc<Replica>>,
) -> Option<()> {
    let offer: Arc<SnapshotOffer> = connection.receive(PROGRESS_TIMEOUT).await?;
    let replica = get_replica(offer.group)
        .filter(|replica| replica.state.raft_id == offer.target && offer.vote >= replica.vote())?;
    let meta: SnapshotMeta = decode_value(&offer.applied.meta).ok()?;
    replica.verify_leader_log(offer.vote, meta.last_log_id).then_some(())?;
    let snapshot = match has_applied_snapshot(&replica, &offer.applied) {
        // The reply to an earlier transfer was lost. openraft acknowledges without installing.
        true => {
            connection.send(&None::<()>);
            SnapshotData::Empty
        }
        false => {
            SnapshotData::Received(receive_chunks(&mut connection, &replica.state, &offer).await?)
        }
    };
    let snapshot = Snapshot { meta, snapshot };
    let response = replica.raft.install_full_snapshot(offer.vote, snapshot).await.ok()?;
    connection.send(&response.vote);
    Some(())
}

fn has_applied_snapshot(replica: &Replica, snapshot: &LastApplied) -> bool {
    // An applied index of zero may also mean that nothing has been applied.
    replica.state.applied_index.borrow().0 >= snapshot.index.max(1)
}
