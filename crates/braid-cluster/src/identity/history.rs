//! Persists this node's starts, its peers' progress and its replicas' incarnations.
//!
//! Invariants:
//! - A node reports only durable progress. So if a peer has observed more progress than the node
//!   has stored, the data directory was rolled back.
//! - A replica's incarnation is stored before the replica is created, and retired before it is
//!   deleted. So no Raft ID ever restarts from an empty log.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use braid_protocol::NodeId;
use braid_storage::{RaftGroupId, Storage};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::FatalError;
use crate::blocking::BlockingExecutor;
use crate::encoding::{decode_value, encode_value};

const MAX_STORED_STARTS: usize = 256;
/// Progress is also kept for a peer's earlier disks, because a backup of one may be restored.
const MAX_DISKS_PER_PEER: usize = 4;
/// How often peers' log positions are stored. A peer's new start is stored immediately.
const SAVE_INTERVAL: Duration = Duration::from_secs(2);

/// A position in the history of one data directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub disk_id: u64,
    pub start_number: u64,
    /// A random value that distinguishes the starts of two copies of the directory.
    pub start_nonce: u64,
    /// The position up to which the node's log was synced during that start.
    pub log_position: u64,
}

impl Progress {
    fn is_later_than(&self, other: &Self) -> bool {
        self.start_number > other.start_number
            || self.start_nonce == other.start_nonce && self.log_position > other.log_position
    }
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
struct HistoryRecord {
    /// Oldest first. The last is the current start, whose `log_position` is not stored.
    starts: VecDeque<Progress>,
    /// Each peer's progress, with one entry per disk and the most recent last.
    peers: BTreeMap<NodeId, Vec<Progress>>,
    /// `None` for a retired replica. A replica with no entry is the group's first on this disk.
    incarnations: BTreeMap<RaftGroupId, Option<u64>>,
}

pub(crate) struct History {
    storage: Storage,
    blocking: BlockingExecutor,
    current_start: Progress,
    record: Mutex<HistoryRecord>,
    /// The last persisted record. The lock is held for the duration of a save.
    saved_record: tokio::sync::Mutex<HistoryRecord>,
    peer_restarted: Notify,
}

impl History {
    /// Loads the history, and durably records a new start.
    pub async fn open(
        storage: Storage,
        blocking: BlockingExecutor,
        nonce: u64,
    ) -> Result<Self, FatalError> {
        let reader = storage.clone();
        let stored = blocking.run(move || reader.read_history()).await?;
        let stored = stored.map(|bytes| decode_value::<HistoryRecord>(&bytes)).transpose();
        let mut record = stored.map_err(|_| FatalError::UndecodableHistory)?.unwrap_or_default();
        if let Some(previous) = record.starts.back_mut() {
            previous.log_position = storage.recovered_position();
        }
        let current_start = Progress {
            disk_id: storage.identity().disk_id,
            start_number: record.starts.back().map_or(0, |previous| previous.start_number + 1),
            start_nonce: nonce,
            log_position: 0,
        };
        record.starts.push_back(current_start);
        record.starts.drain(..record.starts.len().saturating_sub(MAX_STORED_STARTS));
        let (record, saved_record, peer_restarted) =
            (Mutex::new(record), <_>::default(), Notify::new());
        let history =
            Self { storage, blocking, current_start, record, saved_record, peer_restarted };
        history.save().await.map(|()| history)
    }

    async fn save(&self) -> Result<(), FatalError> {
        let mut saved = self.saved_record.lock().await;
        let record = self.record.lock().clone();
        if record != *saved {
            let (storage, bytes) = (self.storage.clone(), encode_value(&record));
            self.blocking.run(move || storage.write_history(&bytes)).await?;
            *saved = record;
        }
        Ok(())
    }

    /// Returns when the storage fails or closes. The storage reports that error itself.
    pub async fn save_periodically(&self) {
        while self.save().await.is_ok() {
            let _ = timeout(SAVE_INTERVAL, self.peer_restarted.notified()).await;
        }
    }

    pub fn get_local_progress(&self) -> Progress {
        Progress { log_position: self.storage.synced_position(), ..self.current_start }
    }

    pub fn get_peer_progress(&self, peer: NodeId) -> Vec<Progress> {
        self.record.lock().peers.get(&peer).cloned().unwrap_or_default()
    }

    pub fn record_progress(&self, peer: NodeId, progress: Progress) {
        let mut record = self.record.lock();
        let disks = record.peers.entry(peer).or_default();
        let recorded = disks.extract_if(.., |recorded| recorded.disk_id == progress.disk_id).last();
        if recorded.is_none_or(|recorded| recorded.start_number < progress.start_number) {
            self.peer_restarted.notify_one();
        }
        disks.push(
            recorded.filter(|recorded| !progress.is_later_than(recorded)).unwrap_or(progress),
        );
        disks.drain(..disks.len().saturating_sub(MAX_DISKS_PER_PEER));
    }

    pub fn retain_peers(&self, is_member: impl Fn(NodeId) -> bool) {
        self.record.lock().peers.retain(|&peer, _| is_member(peer));
    }

    /// Returns whether this directory includes all progress that `peer` has `observed`. If not,
    /// quarantines the storage, because it may lack votes and entries that it has acknowledged.
    pub fn verify_progress(&self, peer: NodeId, observed: &[Progress]) -> bool {
        let Some(missing) = observed.iter().find(|observed| !self.has_progress(observed)) else {
            return true;
        };
        self.storage.mark_damaged(format!(
            "was rolled back to an older copy: it lacks writes that node {peer} observed during \
             start number {}",
            missing.start_number
        ));
        false
    }

    fn has_progress(&self, observed: &Progress) -> bool {
        let current = self.get_local_progress();
        let record = self.record.lock();
        let mut starts = [&current].into_iter().chain(&record.starts);
        match starts.find(|start| start.start_number == observed.start_number) {
            _ if observed.disk_id != current.disk_id => true,
            Some(start) => {
                start.start_nonce == observed.start_nonce && !observed.is_later_than(start)
            }
            None => observed.start_number < current.start_number,
        }
    }

    /// Returns the incarnation of the local replica of `group`, or `None` if it is retired.
    pub fn get_incarnation(&self, group: RaftGroupId) -> Option<u64> {
        let stored = self.record.lock().incarnations.get(&group).copied();
        stored.unwrap_or(Some(self.current_start.disk_id))
    }

    pub fn has_incarnation_record(&self, group: RaftGroupId) -> bool {
        self.record.lock().incarnations.contains_key(&group)
    }

    /// Durably stores `incarnation` for `group`. `None` retires the current incarnation.
    pub async fn set_incarnation(
        &self,
        group: RaftGroupId,
        incarnation: Option<u64>,
    ) -> Result<(), FatalError> {
        self.record.lock().incarnations.insert(group, incarnation);
        self.save().await
    }
}
