//! The local replica of one group. As leader it serves routers, and as follower it admits appends.

pub(crate) mod batch_reads;
pub(crate) mod reads;
pub(crate) mod snapshot;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use braid_protocol::{Batch, LeaderContext, LogIndex, ProposalOutcome};
use braid_state_machine::StateMachine;
use braid_storage::{RaftGroupId, Storage};
use bytes::Bytes;
use futures_util::FutureExt;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::ClientWriteError;
use openraft::raft::{ClientWriteResult, TransferLeaderRequest};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::task::unconstrained;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::blocking::BlockingExecutor;
use crate::catalog::ReplicaSet;
use crate::catalog::encoded::EncodedCatalog;
use crate::clock::{ClockReading, TermClock};
use crate::config::TICKS_PER_TIMEOUT;
use crate::error::FatalErrorCell;
use crate::identity::RaftId;
use crate::messages::append::AppendHeader;
use crate::messages::entry::EntryData;
use crate::messages::raft_types::{Callback, LeaderId, LogId, TypeConfig, Vote, Voters};
use crate::raft::{
    self, LogStore, Metrics, Raft, RaftClientFactory, ReplicaState, ReplicaStateMachine,
};
use crate::transport::Peers;
use crate::{CallError, Changes, FatalError, ReplicaDigest};

/// The limit on concurrent disk reads, each of which occupies a thread.
const MAX_CONCURRENT_DISK_READS: usize = 8;
const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(1);
/// The catalog is off the data path, so it tolerates fewer heartbeats and a slower failover.
const CATALOG_TICK_FACTOR: u32 = 4;
/// How much reserved disk space a full follower may use for batches, to reach later trim entries.
const MAX_APPEND_BYTES_WHILE_FULL: usize = 16 << 20;
/// Raft handles no messages while it syncs a vote, so on a hung disk retried appends accumulate.
const MAX_UNACKNOWLEDGED_BYTES: usize = 32 << 20;

pub(crate) struct Replica {
    pub group_id: RaftGroupId,
    pub raft: Raft,
    pub state: Arc<ReplicaState>,
    pub peers: Arc<Peers>,
    pub tick_interval: Duration,
    /// Set by each append from the current leader.
    pub has_leader_contact: AtomicBool,
    last_leader_contact_at: Mutex<Instant>,
    pub disk_read_permits: Arc<Semaphore>,
    /// Cancelled when the replica is stopped, for example because it has moved to another node.
    pub stop_token: CancellationToken,
    bytes_admitted_while_full: AtomicUsize,
    /// The total size of the appends admitted since Raft last replied to one.
    pub unacknowledged_bytes: AtomicUsize,
    fatal_error: FatalErrorCell,
}

/// The parts of a node that its replicas use.
pub(crate) struct ReplicaDependencies {
    pub storage: Storage,
    pub peers: Arc<Peers>,
    pub blocking: BlockingExecutor,
    pub committed_catalog: watch::Sender<Option<EncodedCatalog>>,
    pub fatal_error: FatalErrorCell,
}

impl Replica {
    pub async fn start(
        dependencies: ReplicaDependencies,
        group_id: RaftGroupId,
        raft_id: RaftId,
        replica_set: &ReplicaSet,
    ) -> Result<Self, FatalError> {
        let ReplicaDependencies { storage, peers, blocking, committed_catalog, fatal_error } =
            dependencies;
        let to_fatal_error = |cause: &dyn std::fmt::Display| {
            FatalError::from_replica_failure(&storage, group_id, cause)
        };
        let open_future = ReplicaStateMachine::open(
            storage.clone(),
            group_id,
            raft_id,
            blocking,
            committed_catalog,
        );
        let (state_machine, replica_state) =
            open_future.await.map_err(|error| to_fatal_error(&error))?;
        let mut log = LogStore::new(replica_state.clone());
        if replica_set.initial_members.contains(&replica_state.raft_id) {
            log.bootstrap_group(&replica_set.initial_members)
                .await
                .map_err(|error| to_fatal_error(&error))?;
        }

        let tick_interval = peers.tick_interval
            * if group_id == RaftGroupId::Catalog { CATALOG_TICK_FACTOR } else { 1 };
        let raft_config = raft::build_raft_config(tick_interval)
            .validate()
            .map_err(|error| to_fatal_error(&error))?;
        let network =
            RaftClientFactory { peers: peers.clone(), replica_state: replica_state.clone() };
        let raft =
            Raft::new(replica_state.raft_id, Arc::new(raft_config), network, log, state_machine)
                .await;
        let raft = raft.map_err(|error| to_fatal_error(&error))?;
        let disk_read_permits = Arc::new(Semaphore::new(MAX_CONCURRENT_DISK_READS));
        let (has_leader_contact, stop_token, bytes_admitted_while_full) = Default::default();
        let last_leader_contact_at = Mutex::new(Instant::now());
        Ok(Self {
            group_id,
            raft,
            state: replica_state,
            peers,
            tick_interval,
            has_leader_contact,
            last_leader_contact_at,
            disk_read_permits,
            stop_token,
            bytes_admitted_while_full,
            unacknowledged_bytes: AtomicUsize::default(),
            fatal_error,
        })
    }

    pub fn metrics(&self) -> Metrics {
        self.raft.metrics().borrow_watched().clone()
    }

    /// Returns this replica's latest vote. Immediately after startup it may be the default value.
    pub fn vote(&self) -> Vote {
        let saved_vote = self.state.role.lock().vote;
        saved_vote.unwrap_or_else(|| self.raft.metrics().borrow_watched().vote)
    }

    /// Returns whether this replica may campaign or vote: not if its leader is up and responsive.
    ///
    /// openraft would wait for the full leader lease, so this simulates a leader step-down. The
    /// lease only makes elections less frequent, and no read depends on it.
    pub async fn try_expire_leader_lease(&self) -> bool {
        let vote = self.vote();
        if !vote.committed || self.raft.is_leader() {
            return true;
        }
        let is_timed_out = self.last_leader_contact_at.lock().elapsed()
            >= self.tick_interval * (TICKS_PER_TIMEOUT - 1);
        let step_down_request = TransferLeaderRequest::new(vote, RaftId::default(), None);
        (is_timed_out || self.peers.is_unreachable(vote.leader_id.node_id.node))
            && self.raft.handle_transfer_leader(step_down_request).await.is_ok()
    }

    /// Whether this node can reach a majority of each of `voter_sets`.
    pub fn can_reach_majority(&self, voter_sets: &[Voters]) -> bool {
        raft::has_majority(voter_sets, |id| self.peers.is_running(self.group_id, id))
    }

    fn is_storage_behind(&self) -> bool {
        self.state.group.log().has_sync_backlog() || self.state.group.has_checkpoint_backlog()
    }

    pub fn create_term_clock(&self, now: ClockReading) -> Option<TermClock> {
        let last_context = StateMachine::load_last_leader_context(
            &self.state.applied_state.lock().as_ref()?.state,
        )
        .ok()?;
        Some(TermClock::from_last_context(last_context, now))
    }

    /// Returns the current leader context, or `None` if not leading or if the clock is skewed.
    pub fn create_leader_context(&self) -> Option<(LeaderId, LeaderContext)> {
        let now = self.peers.clock.now();
        let (leader, clock) = {
            let mut role = self.state.role.lock();
            let leader =
                role.leader_id.filter(|_| self.peers.find_excess_skew_ms(now).is_none())?;
            if role.term_clock.is_none() {
                role.term_clock = self.create_term_clock(now);
            }
            (leader, role.term_clock?)
        };
        let (elapsed_ms, is_disk_full) = (clock.elapsed_ms(now), self.state.is_full());
        Some((
            leader,
            LeaderContext {
                wall_ms: now.wall_ms,
                elapsed_ms,
                is_disk_full,
                rule_version: self.peers.cluster_version().rule_version(),
            },
        ))
    }

    /// Queues the proposal for the log before returning. `on_complete` is dropped without being
    /// called only if the outcome is unknown.
    pub fn propose(
        &self,
        action: Bytes,
        batches: Vec<Batch>,
        on_complete: impl FnOnce(Result<ProposalOutcome, CallError>) + Send + 'static,
    ) {
        let Some((leader, leader_context)) =
            self.create_leader_context().filter(|_| !self.is_storage_behind())
        else {
            return on_complete(Err(CallError::NoLeader));
        };
        let mut data = EntryData::new(leader_context, action, batches);
        if leader_context.is_disk_full && self.group_id != RaftGroupId::Catalog {
            data.drop_added_data();
        }
        let responder = Callback(Box::new(|result: ClientWriteResult<TypeConfig>| {
            on_complete(result.map(|response| response.data).map_err(|error| match error {
                ClientWriteError::ForwardToLeader(_) => CallError::NoLeader,
                _ => CallError::NoResponse,
            }));
        }));
        // Ready immediately, unless Raft's queue is full or closed, in which case it is dropped.
        let write = self.raft.write(data).with_leader(leader).responder(responder);
        unconstrained(write.into_future()).now_or_never();
    }

    pub async fn wait_for_changes(&self, after: LogIndex) -> Result<Changes, CallError> {
        self.state.role.lock().leader_id.ok_or(CallError::NoLeader)?;
        let mut ring = self.state.notifications.subscribe();
        let _ = tokio::time::timeout(
            LONG_POLL_TIMEOUT,
            ring.wait_for(|it| it.has_changes_after(after)),
        )
        .await;
        Ok(ring.borrow().get_changes_after(after))
    }

    /// A read error stops the node, through the storage's `on_fatal` hook.
    pub async fn compute_digest(&self) -> Option<ReplicaDigest> {
        let RaftGroupId::Shard(shard) = self.group_id else { return None };
        let _permit = self.disk_read_permits.acquire().await.ok()?;
        let (applied, compute_hash) = self
            .state
            .applied_state
            .lock()
            .as_mut()
            .and_then(|it| Some((it.applied_index, it.flush_state().ok()?.prepare_digest())))?;
        Some(ReplicaDigest {
            shard,
            applied,
            digest: self.state.blocking.run(compute_hash).await.ok()?,
        })
    }

    /// Returns `false`, and stops the node, if `log_ids` conflict with a locally committed entry.
    pub fn verify_leader_log(&self, vote: Vote, log_ids: impl IntoIterator<Item = LogId>) -> bool {
        self.state
            .check_leader_log(vote, log_ids)
            .map_err(|error| self.fatal_error.set_error(error))
            .is_ok()
    }

    /// Returns whether this follower has the capacity for the append. If not, the leader retries.
    pub fn try_admit_append(&self, header: &AppendHeader, parts: &[Bytes]) -> bool {
        if self.state.role.lock().vote.is_none_or(|local_vote| header.vote >= local_vote) {
            self.has_leader_contact.store(true, Ordering::Relaxed);
            *self.last_leader_contact_at.lock() = Instant::now();
        }
        let append_bytes: usize = parts.iter().map(Bytes::len).sum();
        let add_unacknowledged =
            |sum: usize| (sum <= MAX_UNACKNOWLEDGED_BYTES).then_some(sum + append_bytes);
        let enqueue = || {
            self.unacknowledged_bytes.try_update(
                Ordering::Relaxed,
                Ordering::Relaxed,
                add_unacknowledged,
            )
        };
        if header.has_entries() && (self.is_storage_behind() || enqueue().is_err()) {
            return false;
        }
        if !self.state.storage.is_full() {
            self.bytes_admitted_while_full.store(0, Ordering::Relaxed);
            return true;
        }
        let add_admitted = |admitted_bytes: usize| {
            Some(admitted_bytes + append_bytes).filter(|&sum| sum <= MAX_APPEND_BYTES_WHILE_FULL)
        };
        self.group_id == RaftGroupId::Catalog
            || !header.has_added_data(parts)
            || header.is_shard_full
                && self
                    .bytes_admitted_while_full
                    .try_update(Ordering::Relaxed, Ordering::Relaxed, add_admitted)
                    .is_ok()
    }
}
