//! Applies a group's committed entries, and holds the state that the replica's tasks share.
//!
//! An index is published as applied only after its rows and batches are readable.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use braid_protocol::{Action, ClusterVersion, LogIndex, ProposalOutcome};
use braid_state_machine::{ChangeNotifications, StateMachine, Store};
use braid_storage::{Checkpoint, LastApplied, RaftGroup, RaftGroupId, RangeDigest, State, Storage};
use bytes::Bytes;
use futures_util::stream::AbortHandle;
use futures_util::{Stream, StreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias;
use openraft::{EntryPayload, LogIdOptionExt, RaftSnapshotBuilder};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, watch};

use super::committed::LastCommitted;
use super::notifications::NotificationRing;
use super::repair::Repairs;
use super::snapshot::{Snapshot, SnapshotData, to_raft_snapshot};
use super::snapshot_receiver::SnapshotStaging;
use crate::blocking::BlockingExecutor;
use crate::catalog::encoded::EncodedCatalog;
use crate::clock::TermClock;
use crate::encoding::{decode_value, encode_value};
use crate::identity::RaftId;
use crate::messages::entry::{EntryData, encode_entry};
use crate::messages::raft_types::{Entry, LeaderId, LogId, SnapshotMeta, TypeConfig, Vote, Voters};
use crate::trace;

const CATALOG_ROW_KEY: &[u8] = b"catalog";

pub(crate) struct ReplicaState {
    pub raft_id: RaftId,
    pub storage: Storage,
    pub group: RaftGroup,
    pub blocking: BlockingExecutor,
    /// `None` while a snapshot is being installed.
    pub applied_state: Mutex<Option<AppliedState>>,
    pub applied_index: watch::Sender<LogIndex>,
    pub committed_index: AtomicU64,
    pub last_committed: LastCommitted,
    /// The result of the last [`Action::Digest`], with its index.
    pub last_digest: Mutex<Option<(LogIndex, RangeDigest)>>,
    pub notifications: watch::Sender<NotificationRing>,
    pub role: Mutex<RoleState>,
    pub role_changed: Notify,
    /// So many followers have full disks that the remaining voters are not a majority.
    pub is_quorum_disk_full: AtomicBool,
    /// A replica of this group is being moved, so snapshot transfers are throttled.
    pub is_moving: AtomicBool,
    /// Has one permit, which is held for the follower whose appends are paced.
    pub pacing_semaphore: Semaphore,
    /// The abort handle of the current append stream to each follower.
    pub append_streams: Mutex<BTreeMap<RaftId, AbortHandle>>,
    pub repairs: Mutex<Repairs>,
    pub staging: SnapshotStaging,
}

pub(crate) struct AppliedState {
    /// May lack changes that `state_machine` has cached. See [`Self::flush_state`].
    pub state: State,
    /// `None` for the catalog's group.
    pub state_machine: Option<StateMachine>,
    pub applied_index: LogIndex,
    /// The voters as of `applied_index`. A joint membership has two sets.
    pub voter_sets: Vec<Voters>,
}

impl AppliedState {
    /// Returns the complete state, for a checkpoint or a digest.
    pub fn flush_state(&mut self) -> io::Result<&mut State> {
        if let Some(state_machine) = &mut self.state_machine {
            state_machine.flush(&mut self.state).map_err(io::Error::other)?;
        }
        Ok(&mut self.state)
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct RoleState {
    /// The last vote saved since startup.
    pub vote: Option<Vote>,
    /// Set while this replica leads, once it has applied every entry committed in earlier terms.
    pub leader_id: Option<LeaderId>,
    /// Initialized when the term's first leader context is created.
    pub term_clock: Option<TermClock>,
}

impl ReplicaState {
    pub(super) fn trace_label(&self) -> trace::ReplicaLabel {
        trace::ReplicaLabel { group: self.group.id(), raft_id: self.raft_id }
    }

    pub(super) fn record_vote(&self, vote: Vote) {
        let mut role = self.role.lock();
        if role.vote != Some(vote) {
            *role = RoleState { vote: Some(vote), ..RoleState::default() };
            self.role_changed.notify_one();
        }
    }

    /// Marks this replica as leader when it applies its own blank entry, the first of its term.
    fn record_blank_entry(&self, leader_id: LeaderId) {
        let mut role = self.role.lock();
        if leader_id.node_id == self.raft_id
            && role.vote.is_some_and(|vote| vote.leader_id == leader_id)
        {
            role.leader_id = Some(leader_id);
            self.role_changed.notify_one();
        }
    }

    /// Whether new proposals must be stripped of their batches for lack of disk space.
    pub fn is_full(&self) -> bool {
        self.storage.is_full()
            || self.is_quorum_disk_full.load(std::sync::atomic::Ordering::Relaxed)
    }

    pub(super) fn with_applied_state<T>(
        &self,
        operation: impl FnOnce(&mut AppliedState) -> io::Result<T>,
    ) -> io::Result<T> {
        operation(self.applied_state.lock().as_mut().ok_or_else(create_install_error)?)
    }
}

fn create_install_error() -> io::Error {
    io::Error::other("the state is unavailable because a snapshot failed to install")
}

pub(crate) struct ReplicaStateMachine {
    replica_state: Arc<ReplicaState>,
    meta: SnapshotMeta,
    /// Publishes each catalog version that the catalog's group applies. It stays encoded, because
    /// its cluster version may be one that this node does not support.
    catalog_sender: watch::Sender<Option<EncodedCatalog>>,
}

impl ReplicaStateMachine {
    pub async fn open(
        storage: Storage,
        group_id: RaftGroupId,
        raft_id: RaftId,
        blocking: BlockingExecutor,
        catalog_sender: watch::Sender<Option<EncodedCatalog>>,
    ) -> io::Result<(Self, Arc<ReplicaState>)> {
        let task_storage = storage.clone();
        let (group, state) = blocking.run(move || task_storage.open_group(group_id)).await?;
        let replica_state = Arc::new(ReplicaState {
            raft_id,
            storage,
            group,
            blocking,
            applied_state: Mutex::new(None),
            applied_index: watch::Sender::default(),
            committed_index: AtomicU64::default(),
            last_committed: LastCommitted::default(),
            last_digest: Mutex::default(),
            notifications: watch::Sender::default(),
            role: Mutex::default(),
            role_changed: Notify::new(),
            is_quorum_disk_full: AtomicBool::default(),
            pacing_semaphore: Semaphore::new(1),
            is_moving: AtomicBool::default(),
            append_streams: Mutex::default(),
            repairs: Mutex::default(),
            staging: SnapshotStaging::default(),
        });
        let mut state_machine = Self {
            replica_state: replica_state.clone(),
            meta: SnapshotMeta::default(),
            catalog_sender,
        };
        trace::record_open(replica_state.trace_label(), replica_state.group.log().vote().is_some());
        state_machine.load_state(state)?;
        Ok((state_machine, replica_state))
    }

    fn load_state(&mut self, state: State) -> io::Result<()> {
        self.meta =
            state.applied().map(|it| decode_value(&it.meta)).transpose()?.unwrap_or_default();
        trace::record_restore(self.replica_state.trace_label(), self.meta.last_log_id.next_index());
        self.replica_state.last_committed.advance(self.meta.last_log_id);
        let applied_index = LogIndex(self.meta.last_log_id.map_or(0, |id| id.index));
        let state_machine = match self.replica_state.group.id() {
            RaftGroupId::Shard(shard) => Some(StateMachine::new(shard)),
            RaftGroupId::Catalog => {
                self.catalog_sender.send_replace(load_catalog(&state)?);
                None
            }
        };
        let voter_sets = self.meta.last_membership.get_joint_config().clone();
        *self.replica_state.applied_state.lock() =
            Some(AppliedState { state, state_machine, applied_index, voter_sets });
        self.replica_state.applied_index.send_replace(applied_index);
        self.replica_state.notifications.send_if_modified(|ring| {
            ring.record_entry(applied_index, ChangeNotifications::AllKeys)
        });
        Ok(())
    }

    pub(super) fn apply_entry(&mut self, entry: Entry) -> io::Result<ProposalOutcome> {
        let LogId { index, leader_id } = entry.log_id;
        trace::record_apply(self.replica_state.trace_label(), index, leader_id.term, || {
            encode_entry(entry.clone())
        });
        let Entry { log_id, payload } = entry;
        let index = LogIndex(log_id.index);
        self.meta.last_log_id = Some(log_id);
        if let EntryPayload::Membership(membership) = &payload {
            let kind = if membership.get_joint_config().len() > 1 { "joint" } else { "uniform" };
            tracing::debug!("{} has a {kind} membership", self.replica_state.group.id());
            self.meta.last_membership =
                openraft::StoredMembership::new(Some(log_id), membership.clone());
        }
        let (outcome, notifications) = self.replica_state.with_applied_state(|applied_state| {
            let result = match &payload {
                EntryPayload::Normal(data) => self.apply_data(applied_state, index, data)?,
                _ => (ProposalOutcome::Done, ChangeNotifications::default()),
            };
            if let EntryPayload::Membership(membership) = &payload {
                applied_state.voter_sets.clone_from(membership.get_joint_config());
            }
            applied_state.state.set_applied(index.0, encode_value(&self.meta));
            applied_state.applied_index = index;
            Ok(result)
        })?;
        // Skip the notification if there are no receivers. A new one reads the current value first.
        let ReplicaState { applied_index, notifications: ring, .. } = &*self.replica_state;
        applied_index.send_if_modified(|old| {
            std::mem::replace(old, index) != index && !applied_index.is_closed()
        });
        ring.send_if_modified(|old| old.record_entry(index, notifications) && !ring.is_closed());
        if matches!(payload, EntryPayload::Blank) {
            self.replica_state.record_blank_entry(log_id.leader_id);
        }
        Ok(outcome)
    }

    fn apply_data(
        &self,
        applied_state: &mut AppliedState,
        index: LogIndex,
        data: &EntryData,
    ) -> io::Result<(ProposalOutcome, ChangeNotifications)> {
        let AppliedState { state, state_machine, .. } = applied_state;
        let Some(state_machine) = state_machine else {
            // A leader with a stale catalog proposes a version that already exists. Ignore it.
            let catalog = EncodedCatalog::try_from(data.action.clone())?;
            if catalog.header.version > load_catalog(state)?.map_or(0, |old| old.header.version) {
                store_catalog(state, catalog.clone())?;
                self.catalog_sender.send_replace(Some(catalog));
            }
            return Ok((ProposalOutcome::Done, ChangeNotifications::default()));
        };
        let action: Action = decode_value(&data.action).map_err(|cause| {
io::Error::other(format!(
"log entry {} cannot be decoded ({cause}), and may need a cluster version above {}, \
                 the maximum of this build: upgrade Braid on this node",
index.0, ClusterVersion::MAX))
})?;
        let applied = state_machine
            .apply(state, index, data.leader_context, &action)
            .map_err(io::Error::other)?;
        if let Action::Digest(start) = &action {
            state_machine.flush(state).map_err(io::Error::other)?;
            *self.replica_state.last_digest.lock() =
                Some((index, state.compute_range_digest(&decode_value(start)?)?));
        }
        if applied.keep_batches && !data.batches.is_empty() {
            state.retain_batches(index.0, &data.batches)?;
        }
        if !applied.freed.is_empty() {
            state.free_batches(&applied.freed);
        }
        Ok((applied.outcome, applied.notifications))
    }
}

pub(super) fn store_catalog(state: &mut State, catalog: EncodedCatalog) -> io::Result<()> {
    state.put(CATALOG_ROW_KEY, Bytes::from(catalog)).map_err(io::Error::other)
}

fn load_catalog(state: &State) -> io::Result<Option<EncodedCatalog>> {
    let row = state.get(CATALOG_ROW_KEY).map_err(io::Error::other)?;
    row.map(|row| Bytes::from(row.into_owned()).try_into()).transpose()
}

impl RaftStateMachine<TypeConfig> for ReplicaStateMachine {
    type SnapshotData = SnapshotData;
    type SnapshotBuilder = Checkpointer;

    async fn applied_state(
        &mut self,
    ) -> io::Result<(Option<LogId>, alias::StoredMembershipOf<TypeConfig>)> {
        Ok((self.meta.last_log_id, self.meta.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<TypeConfig>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.next().await.transpose()? {
            let outcome = self.apply_entry(entry)?;
            if let Some(responder) = responder {
                responder.send(outcome);
            }
            // Yield, so that a long run of entries does not starve heartbeats on this thread.
            tokio::task::consume_budget().await;
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Checkpointer {
        let freeze_state = |it: &mut AppliedState| it.flush_state().map(State::freeze);
        let checkpoint = Some(self.replica_state.with_applied_state(freeze_state));
        Checkpointer { checkpoint, blocking: self.replica_state.blocking.clone() }
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMeta,
        data: SnapshotData,
    ) -> io::Result<()> {
        let mut state =
            self.replica_state.applied_state.lock().take().ok_or_else(create_install_error)?.state;
        let applied = LastApplied {
            index: meta.last_log_id.map_or(0, |id| id.index),
            meta: encode_value(meta),
        };
        let group = self.replica_state.group.clone();
        let install =
            move || state.install_snapshot(data.stage_in_group(&group)?, applied).map(|()| state);
        let state = self.replica_state.blocking.run(install).await?;
        self.load_state(state)
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        let retained_snapshot = self.replica_state.repairs.lock().find_retained_snapshot();
        retained_snapshot
            .or(self.replica_state.group.create_snapshot()?)
            .map(to_raft_snapshot)
            .transpose()
    }
}

/// Writes a checkpoint concurrently with applying entries. The checkpoint is Raft's snapshot.
pub(crate) struct Checkpointer {
    /// `None` once it has been written.
    checkpoint: Option<io::Result<Checkpoint>>,
    blocking: BlockingExecutor,
}

impl RaftSnapshotBuilder<TypeConfig> for Checkpointer {
    type SnapshotData = SnapshotData;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let checkpoint = self.checkpoint.take().ok_or_else(create_install_error)??;
        let stored_snapshot = self.blocking.run(move || checkpoint.write()).await?;
        let empty_snapshot =
            Snapshot { meta: SnapshotMeta::default(), snapshot: SnapshotData::Empty };
        stored_snapshot.map_or(Ok(empty_snapshot), to_raft_snapshot)
    }
}
