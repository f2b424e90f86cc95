//! A group's Raft log, stored in the node's shared log.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::io;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use braid_storage::Log;
use bytes::Bytes;
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{EntryPayload, LogIdOptionExt, LogState, Membership, RaftLogReader};
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use super::ReplicaState;
use crate::encoding::{decode_value, encode_value};
use crate::identity::RaftId;
use crate::messages::entry::{decode_entry, encode_entry};
use crate::messages::raft_types::{Entry, LeaderId, LogId, TypeConfig, Vote};
use crate::trace;

/// The size limit of one append to a follower, unless a single entry is larger.
const MAX_APPEND_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(crate) struct LogStore {
    log: Log,
    replica_state: Arc<ReplicaState>,
}

impl LogStore {
    pub fn new(replica_state: Arc<ReplicaState>) -> Self {
        Self { log: replica_state.group.log(), replica_state }
    }

    /// Writes a new group's first entry. It is identical on all `initial_members`, so unlike
    /// `Raft::initialize` this starts no election and is safe at any time.
    pub async fn bootstrap_group(&mut self, initial_members: &BTreeSet<RaftId>) -> io::Result<()> {
        if self.get_log_state().await?.last_log_id.is_some() || self.log.vote().is_some() {
            return Ok(());
        }
        let membership = Membership::new_with_defaults(vec![initial_members.clone()], []);
        let log_id = LogId::new(LeaderId { term: 0, node_id: RaftId::default() }, 0);
        let entry = encode_entry(Entry { log_id, payload: EntryPayload::Membership(membership) });
        write_and_sync(|on_synced| self.log.append([entry], on_synced)).await
    }

    async fn read_entries(&self, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<Entry>> {
        let stored_entries = match self.log.read_cached(range.clone(), max_bytes) {
            Some(cached_entries) => cached_entries,
            None => {
                let log = self.log.clone();
                self.replica_state.blocking.run(move || log.read(range, max_bytes)).await?
            }
        };
        stored_entries.into_iter().map(|entry| decode_entry(entry.data, entry.batches)).collect()
    }
}

type OnSynced = Box<dyn FnOnce(braid_storage::Result<()>) + Send>;

async fn write_and_sync(write: impl FnOnce(OnSynced)) -> io::Result<()> {
    let (sender, result) = oneshot::channel();
    write(Box::new(|result| drop(sender.send(result))));
    Ok(result.await.map_err(io::Error::other)??)
}

fn decode_optional<T: DeserializeOwned>(bytes: Option<Bytes>) -> io::Result<Option<T>> {
    bytes.map(|bytes| decode_value(&bytes)).transpose()
}

impl RaftLogReader<TypeConfig> for LogStore {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        let start = match range.start_bound() {
            Bound::Included(&first) => first,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => u64::MAX,
        };
        self.read_entries(start..end, usize::MAX).await
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read_entries(start..end, MAX_APPEND_BYTES).await
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        decode_optional(self.log.vote())
    }
}

impl RaftLogStorage<TypeConfig> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<TypeConfig>> {
        let last_purged_log_id = decode_optional(self.log.last_purged())?;
        let last_entry = match self.log.last_index() {
            Some(index) => self.read_entries(index..index + 1, usize::MAX).await?.pop(),
            None => None,
        };
        let last_log_id = last_entry.map(|entry| entry.log_id).or(last_purged_log_id);
        Ok(LogState { last_purged_log_id, last_log_id })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.replica_state.record_vote(*vote);
        write_and_sync(|on_synced| self.log.save_vote(encode_value(vote), on_synced)).await?;
        trace::record_vote(self.replica_state.trace_label(), vote);
        Ok(())
    }

    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        self.replica_state.committed_index.store(committed.index().unwrap_or(0), Ordering::SeqCst);
        trace::record_commit(self.replica_state.trace_label(), committed.next_index());
        self.replica_state.last_committed.advance(committed);
        self.log.save_committed(encode_value(&committed));
        Ok(())
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogId>> {
        let committed = decode_optional(self.log.committed())?.flatten();
        self.replica_state.last_committed.advance(committed);
        Ok(committed)
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<TypeConfig>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
        I::IntoIter: Send,
    {
        let on_synced = |result: braid_storage::Result<()>| {
            flushed.io_completed(result.map_err(io::Error::from));
        };
        self.log.append(entries.into_iter().map(encode_entry), on_synced);
        Ok(())
    }

    async fn truncate_after(&mut self, last_log_id: Option<LogId>) -> io::Result<()> {
        trace::record_truncate(self.replica_state.trace_label(), last_log_id.next_index());
        Ok(self.log.truncate(last_log_id.next_index())?)
    }

    async fn purge(&mut self, log_id: LogId) -> io::Result<()> {
        Ok(self.log.purge(log_id.index, encode_value(&log_id))?)
    }
}
