//! Two-phase commit with locks, for atomic requests whose keys have several home shards.
//!
//! Home shards are locked in ascending order, which prevents deadlock. Requests are queued per home
//! shard, and sent when one of their results is needed, or at commit. Nothing is applied until the
//! first home shard commits, and a transaction that loses its locks restarts.

mod lease;
mod list_moves;
mod plan;
mod transfer;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use braid_protocol::{
    Command, CommandError, Key, LockSet, Output, RequestOutcome, ShardId, TransactionId,
    TransactionStep, WatchedKey,
};
use braid_state_machine::LOCK_LEASE_TTL;
use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use self::lease::renew_lease;
pub(crate) use self::lease::{delete_commit_record, finish_transaction};
pub(crate) use self::list_moves::MoveQueues;
pub(crate) use self::plan::{run_command_in_transaction, run_transaction};
use crate::error::Error;
use crate::pipeline::PipelineExecutor;
use crate::request::Request;
use crate::response::take_last_result;
use crate::shard_client::{RequestPreamble, ShardClients, extract_results};
use crate::timeout::RETRY_DELAY;

/// Why a transaction did not commit. With [`Error::Unknown`], it may have committed.
pub(crate) enum TransactionError {
    WatchedKeyChanged,
    /// The transaction's lease expired.
    LocksLost,
    Failed(Error),
}

impl<E: Into<Error>> From<E> for TransactionError {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

pub(crate) struct Transaction<'a> {
    executor: &'a PipelineExecutor,
    participants: BTreeMap<ShardId, Participant>,
    /// Set once the first home shard is locked: the transaction ID, and the lease renewal task.
    lease: Option<(TransactionId, AbortOnDropHandle<()>)>,
    /// A step has completed since the lease was last renewed.
    has_progressed: Arc<AtomicBool>,
    deadline: Instant,
}

#[derive(Default)]
struct Participant {
    keys: LockSet,
    watched_keys: Vec<WatchedKey>,
    is_locked: bool,
    queued_requests: Vec<Request>,
    /// The results of the requests sent so far. Each becomes `None` when it is taken.
    results: Vec<Option<Result<Output, CommandError>>>,
}

/// Identifies a queued request's result by home shard and index.
#[derive(Clone, Copy)]
pub(crate) struct ResultHandle(ShardId, usize);

impl<'a> Transaction<'a> {
    /// If `keys` is `None`, the transaction locks every home shard entirely.
    pub fn new(
        executor: &'a PipelineExecutor,
        keys: Option<Vec<&Key>>,
        watched_keys: &[WatchedKey],
        deadline: Instant,
    ) -> Self {
        let topology = executor.shard_clients().topology();
        let mut participants: BTreeMap<ShardId, Participant> = BTreeMap::new();
        match keys {
            None => participants.extend(
                topology.home_shards().iter().map(|&shard| (shard, Participant::default())),
            ),
            Some(mut keys) => {
                keys.extend(watched_keys.iter().map(|watched_key| &watched_key.key));
                keys.sort_unstable();
                keys.dedup();
                for key in keys {
                    participants
                        .entry(topology.home_shard(key))
                        .or_default()
                        .keys
                        .get_or_insert_default()
                        .push(key.clone());
                }
            }
        }
        for watched_key in watched_keys {
            participants
                .entry(topology.home_shard(&watched_key.key))
                .or_default()
                .watched_keys
                .push(watched_key.clone());
        }
        Self { executor, participants, lease: None, has_progressed: Arc::default(), deadline }
    }

    /// Queues `request`, whose keys must all have the same home shard.
    pub fn queue_request(&mut self, request: Request) -> ResultHandle {
        let shard = request
            .keys()
            .first()
            .map(|key| self.executor.shard_clients().topology().home_shard(key));
        self.queue_request_at(shard.unwrap_or_default(), request)
    }

    fn queue_request_at(&mut self, shard: ShardId, request: Request) -> ResultHandle {
        let participant = self.participants.entry(shard).or_default();
        participant.queued_requests.push(request);
        ResultHandle(shard, participant.results.len() + participant.queued_requests.len() - 1)
    }

    pub fn take_result(
        &mut self,
        ResultHandle(shard, result_index): ResultHandle,
    ) -> Result<Output, CommandError> {
        let result = self
            .participants
            .get_mut(&shard)
            .and_then(|participant| participant.results.get_mut(result_index)?.take());
        result.unwrap_or_else(|| Err(CommandError::unexpected_reply()))
    }

    /// Prepares `requests`, and returns the results that they will have if the transaction commits.
    pub async fn prepare_requests(
        &mut self,
        requests: impl IntoIterator<Item = Request>,
    ) -> Result<Vec<Result<Output, CommandError>>, TransactionError> {
        let handles: Vec<ResultHandle> =
            requests.into_iter().map(|request| self.queue_request(request)).collect();
        self.lock_and_prepare(|shard| handles.iter().any(|handle| handle.0 == shard)).await?;
        Ok(handles.into_iter().map(|handle| self.take_result(handle)).collect())
    }

    pub async fn prepare_command(
        &mut self,
        command: Command,
    ) -> Result<Result<Output, CommandError>, TransactionError> {
        Ok(take_last_result(self.prepare_requests([Request::Command(command)]).await?)?)
    }

    /// Locks the remaining home shards, and sends the queues of those that pass `should_send`.
    async fn lock_and_prepare(
        &mut self,
        should_send: impl Fn(ShardId) -> bool,
    ) -> Result<TransactionId, TransactionError> {
        let (executor, deadline) = (self.executor, self.deadline);
        let shard_clients = executor.shard_clients();
        let shards: Vec<ShardId> = self.participants.keys().copied().collect();
        for (&shard, participant) in
            self.participants.iter_mut().filter(|(_, participant)| !participant.is_locked)
        {
            // Locks that are held while a shard is unreachable only delay other routers.
            match self.lease {
                None => wait_for_leaders(shard_clients, &shards, deadline).await?,
                Some(_) if shard_clients.shards().leader(shard).is_none() => {
                    return Err(TransactionError::LocksLost);
                }
                Some(_) => {}
            }
            let keys = participant.keys.take();
            let step = match &self.lease {
                None => TransactionStep::Begin { keys, participants: shards[1..].to_vec() },
                Some((id, _)) => TransactionStep::Join { id: *id, keys },
            };
            // Set before sending, because an unconfirmed lock may still have been acquired.
            participant.is_locked = true;
            let preamble = RequestPreamble {
                watched_keys: std::mem::take(&mut participant.watched_keys),
                ..step.into()
            };
            if let Some(id) = participant
                .send_queued_requests(executor, shard, preamble, deadline)
                .await
                .map_err(map_unknown_to_unavailable)?
            {
                self.has_progressed.store(self.lease.is_some(), Relaxed);
                let spawn_renewal = || {
                    tokio::spawn(renew_lease(
                        shard_clients.clone(),
                        id,
                        self.has_progressed.clone(),
                    ))
                };
                self.lease.get_or_insert_with(|| (id, AbortOnDropHandle::new(spawn_renewal())));
            }
        }
        let id = self.lease.as_ref().ok_or_else(Error::from_unexpected_reply)?.0;
        let pending_participants = self.participants.iter_mut().filter(|(shard, participant)| {
            should_send(**shard) && !participant.queued_requests.is_empty()
        });
        let prepare_calls = pending_participants.map(|(&shard, participant)| {
            participant.send_queued_requests(
                executor,
                shard,
                TransactionStep::Prepare(id).into(),
                deadline,
            )
        });
        try_join_all(prepare_calls).await.map_err(map_unknown_to_unavailable)?;
        self.has_progressed.store(true, Relaxed);
        Ok(id)
    }

    /// Commits if `prepare_result` is `Ok`, and releases the locks in either case. After a commit,
    /// every [`ResultHandle`] has its result.
    pub async fn commit_or_abort<T>(
        &mut self,
        prepare_result: Result<T, TransactionError>,
    ) -> Result<T, TransactionError> {
        let commit_result = match prepare_result {
            Ok(value) => self.commit().await.map(|()| value),
            failure => failure,
        };
        let Some((id, _)) = self.lease.take() else { return commit_result };
        let (shard_clients, should_commit) = (self.executor.shard_clients(), commit_result.is_ok());
        let locked_participants = self.participants.iter().filter(|(shard, participant)| {
            participant.is_locked && !(should_commit && **shard == id.coordinator)
        });
        let locked_shards: Vec<ShardId> = locked_participants.map(|(&shard, _)| shard).collect();
        match commit_result {
            // Only the first home shard knows the outcome. The other shards' leaders will query it.
            Err(TransactionError::Failed(Error::Unknown(_))) => {}
            Ok(_) if locked_shards.is_empty() => {}
            Ok(_) => {
                let deadline = shard_clients.request_timeout().completion_deadline(self.deadline);
                finish_transaction(shard_clients, id, &locked_shards, true, deadline)
                    .await
                    .map_err(Error::Unknown)?;
                delete_commit_record(shard_clients, id);
            }
            // Locks that this abort does not release in time are released when the lease expires.
            Err(_) => {
                let (shard_clients, deadline) =
                    (shard_clients.clone(), shard_clients.new_deadline());
                let abort = async move {
                    finish_transaction(&shard_clients, id, &locked_shards, false, deadline).await
                };
                let wait_deadline = self.deadline.min(Instant::now() + LOCK_LEASE_TTL);
                let _ = timeout_at(wait_deadline, tokio::spawn(abort)).await;
            }
        }
        commit_result
    }

    async fn commit(&mut self) -> Result<(), TransactionError> {
        let first_home =
            *self.participants.keys().next().ok_or_else(Error::from_unexpected_reply)?;
        let id = self.lock_and_prepare(|shard| shard != first_home).await?;
        let (participant, preamble) =
            (self.participants.entry(first_home).or_default(), TransactionStep::Commit(id).into());
        participant
            .send_queued_requests(self.executor, first_home, preamble, self.deadline)
            .await
            .map(drop)
    }
}

impl Participant {
    /// Sends the queued requests. Returns the transaction ID if this call locked the shard.
    async fn send_queued_requests(
        &mut self,
        executor: &PipelineExecutor,
        shard: ShardId,
        preamble: RequestPreamble,
        deadline: Instant,
    ) -> Result<Option<TransactionId>, TransactionError> {
        let outcome = executor
            .run_shard_request(shard, preamble, std::mem::take(&mut self.queued_requests), deadline)
            .await?
            .1;
        let id = if let RequestOutcome::Begun(id, _) = outcome { Some(id) } else { None };
        self.results.extend(extract_transaction_results(shard, outcome)?.into_iter().map(Some));
        Ok(id)
    }
}

fn extract_transaction_results(
    shard: ShardId,
    outcome: RequestOutcome,
) -> Result<Vec<Result<Output, CommandError>>, TransactionError> {
    match outcome {
        RequestOutcome::WatchedKeyModified => Err(TransactionError::WatchedKeyChanged),
        RequestOutcome::Aborted => Err(TransactionError::LocksLost),
        outcome => Ok(extract_results(shard, outcome)?),
    }
}

/// Before the commit decision, a step has no effect, so an unknown outcome is safe to retry.
fn map_unknown_to_unavailable(error: TransactionError) -> TransactionError {
    match error {
        TransactionError::Failed(Error::Unknown(shard)) => Error::Unavailable(shard).into(),
        other => other,
    }
}

/// Waits until this router knows a leader for each of `shards`.
async fn wait_for_leaders(
    shard_clients: &ShardClients,
    shards: &[ShardId],
    deadline: Instant,
) -> Result<(), Error> {
    while let Some(&shard) =
        shards.iter().find(|&&shard| shard_clients.shards().leader(shard).is_none())
    {
        if Instant::now() >= shard_clients.request_timeout().queue_deadline(deadline) {
            return Err(Error::Unavailable(shard));
        }
        sleep(RETRY_DELAY).await;
    }
    Ok(())
}
