//! A connection's handle on the router, which preserves the order of its commands.
//!
//! Invariant: a command that acknowledges or removes runs only after the writes that were sent
//! before it, or in the same shard request, and does not run if one of them failed.

mod admission;
mod blocking_read;
mod caller;
mod cross_shard;
mod multi;
mod pending_pipeline;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use braid_protocol::{Command, CommandAccess};
use tokio::time::Instant;

pub use self::caller::Caller;
use self::cross_shard::needs_standalone_run;
use self::pending_pipeline::{PendingPipeline, WriteKind};
use crate::blocking::Waiters;
use crate::error::Error;
use crate::fanout::Feeds;
use crate::pipeline::{PipelineExecutor, PipelineResult, dry_run_delivery, get_request_homes};
use crate::read::ReadLimit;
use crate::request::Request;
use crate::response::{Response, take_last_result};
use crate::shard_client::{ObservedIndexes, ShardClients};
use crate::transaction::MoveQueues;

/// How long [`Client::run_slice`] keeps starting new requests.
const SLICE_DURATION: Duration = Duration::from_millis(100);

/// The components that run the requests of all clients.
pub(crate) struct ClientContext {
    pub executor: Arc<PipelineExecutor>,
    pub waiters: Waiters,
    pub feeds: Arc<Feeds>,
    pub move_queues: Arc<MoveQueues>,
}

/// Runs one call at a time, which preserves the order of the connection's commands.
pub struct Client {
    context: Arc<ClientContext>,
    caller: Caller,
    read_limit: ReadLimit,
    has_failed_write: bool,
    /// A write has failed since [`Self::take_new_failure`] was last called.
    has_new_failure: bool,
    /// The log index that each home shard had applied at its last reply.
    observed_indexes: ObservedIndexes,
    /// The deadline of the call in progress.
    deadline: Instant,
    /// Overrides the default deadline of the next call.
    next_deadline: Option<Instant>,
}

impl Client {
    pub(crate) fn new(context: Arc<ClientContext>) -> Self {
        let (read_limit, observed_indexes) = (ReadLimit::Unlimited, ObservedIndexes::new());
        let caller = Caller::default();
        Self {
            context,
            caller,
            read_limit,
            has_failed_write: false,
            has_new_failure: false,
            observed_indexes,
            deadline: Instant::now(),
            next_deadline: None,
        }
    }

    fn shard_clients(&self) -> &ShardClients {
        self.context.executor.shard_clients()
    }

    /// Sets the next call's deadline, for a request that has already used part of its timeout.
    pub fn set_next_deadline(&mut self, deadline: Instant) {
        self.next_deadline = Some(deadline);
    }

    fn start_deadline(&mut self) -> Instant {
        self.deadline =
            self.next_deadline.take().unwrap_or_else(|| self.shard_clients().new_deadline());
        self.deadline
    }

    /// Authorizes all later requests as `caller`.
    pub fn set_caller(&mut self, caller: Caller) {
        self.caller = caller;
    }

    /// Makes large reads return only their first chunk. [`crate::Router::fetch_next_chunk`] fetches
    /// the remaining chunks.
    pub fn with_chunked_reads(self) -> Self {
        Self { read_limit: ReadLimit::FirstChunk, ..self }
    }

    /// Runs all requests that the connection has sent so far. Returns one result per request.
    pub async fn run_pipeline(&mut self, pipeline: Vec<Request>) -> Vec<Result<Response, Error>> {
        let (mut requests, mut results) = (VecDeque::from(pipeline), Vec::new());
        while !requests.is_empty() {
            append_results(&mut results, self.run_slice(&mut requests).await);
        }
        results
    }

    /// Runs requests from the front of `requests` under one deadline, and returns their results.
    /// If they need many commits in sequence it returns early, so that the caller can send the
    /// replies so far. The request timeout then bounds the time between replies.
    pub async fn run_slice(
        &mut self,
        requests: &mut VecDeque<Request>,
    ) -> Vec<Result<Response, Error>> {
        let topology = self.shard_clients().topology();
        let slice_end = self.start_deadline() - self.shard_clients().request_timeout().duration()
            + SLICE_DURATION;
        let is_slice_over = |results: &[_], pending: &PendingPipeline| {
            !results.is_empty() && pending.writes.is_empty() && Instant::now() >= slice_end
        };
        let mut results: Vec<Result<Response, Error>> = Vec::new();
        let mut pending = PendingPipeline::default();
        while let Some(request) = requests.pop_front() {
            if let Request::Command(Command::Multi { count }) = request {
                let block_length = requests.len().min(count as usize);
                let block = &requests.make_contiguous()[..block_length];
                let home = self.find_pipelined_block_home(&topology, block, &pending);
                if home.is_none() {
                    self.flush_pipeline(&mut pending, &mut results).await;
                }
                if is_slice_over(&results, &pending) {
                    requests.push_front(request);
                    break;
                }
                let block = requests.drain(..block_length);
                match home {
                    Some(home) => pending.push_block(&topology, home, request, block),
                    None => {
                        results.extend(Box::pin(self.run_standalone_block(block.collect())).await)
                    }
                }
                continue;
            }
            let admission = self.admit_request(&request);
            let is_restricted = admission.is_err() || self.needs_key_filter(&request);
            let (access, homes) = (request.access(), get_request_homes(&topology, &request));
            let needs_dry_run = access == CommandAccess::Poll && homes.len() > 1;
            let is_standalone =
                matches!(&request, Request::Command(it) if needs_standalone_run(it, homes.len()));
            if is_restricted
                || needs_dry_run
                || is_standalone
                || (access.is_removal() && pending.has_write_outside(&homes))
            {
                self.flush_pipeline(&mut pending, &mut results).await;
            }
            if is_slice_over(&results, &pending) {
                requests.push_front(request);
                break;
            }
            if is_restricted {
                results.push(Box::pin(self.run_restricted_request(request, admission)).await);
                continue;
            }
            let admission = match &request {
                _ if access.is_removal() && self.has_failed_write => Err(Error::EarlierWriteFailed),
                Request::Command(read) if needs_dry_run => {
                    dry_run_delivery(self.shard_clients(), read, self.deadline).await
                }
                _ => Ok(()),
            };
            let write_kind = WriteKind::from_access(&request, access);
            let request = match (admission, request) {
                (Err(error), _) => {
                    pending.writes.push(write_kind);
                    pending.pipeline.push_error(error);
                    // The dry run may have used up the deadline, so the slice must be able to end.
                    if needs_dry_run {
                        self.flush_pipeline(&mut pending, &mut results).await;
                    }
                    continue;
                }
                (Ok(()), Request::Command(command)) if is_standalone => {
                    let result = Box::pin(self.run_cross_shard_command(&command)).await;
                    self.record_failure(write_kind.has_failed(&result));
                    results.push(result);
                    continue;
                }
                (Ok(()), request) => request,
            };
            let sets_layout = request.can_change_layout();
            pending.push_request(&topology, &homes, request, access);
            if sets_layout {
                self.flush_pipeline(&mut pending, &mut results).await;
            }
        }
        self.flush_pipeline(&mut pending, &mut results).await;
        results
    }

    /// Returns the error in `admission`, or runs a key listing and filters it for the caller.
    async fn run_restricted_request(
        &mut self,
        request: Request,
        admission: Result<(), Error>,
    ) -> Result<Response, Error> {
        self.record_failure(admission.is_err() && request.access() != CommandAccess::Read);
        admission?;
        let mut unrestricted_client = Self::new(self.context.clone());
        unrestricted_client.set_next_deadline(self.deadline);
        let mut response = unrestricted_client.run_request(request).await?;
        self.caller.0.filter_readable_keys(&mut response.reply);
        Ok(response)
    }

    async fn flush_pipeline(
        &mut self,
        pending: &mut PendingPipeline,
        results: &mut Vec<Result<Response, Error>>,
    ) {
        let PendingPipeline { pipeline, writes, blocks, .. } = std::mem::take(pending);
        if writes.is_empty() {
            return;
        }
        let mut pipeline_result =
            pipeline.run_with_retry(&self.context.executor, self.read_limit, self.deadline).await;
        self.record_result(&pipeline_result, &writes);
        for block in blocks {
            multi::propagate_block_outage(
                &mut pipeline_result.results[block.clone()],
                &writes[block],
            );
        }
        append_results(results, pipeline_result.results);
    }

    fn record_result(&mut self, pipeline_result: &PipelineResult, writes: &[WriteKind]) {
        self.observed_indexes.clone_from(&pipeline_result.observed_indexes);
        self.record_failure(
            pipeline_result
                .results
                .iter()
                .zip(writes)
                .any(|(result, write_kind)| write_kind.has_failed(result)),
        );
    }

    fn record_failure(&mut self, has_failed: bool) {
        self.has_failed_write |= has_failed;
        self.has_new_failure |= has_failed;
    }

    /// Runs one request. The future is boxed, so that a waiting reader uses little memory.
    pub async fn run_request(&mut self, request: Request) -> Result<Response, Error> {
        take_last_result(Box::pin(self.run_pipeline(vec![request])).await)?
    }

    /// Fails requests with these `accesses` as a unit, without running them. Returns `cause`, or
    /// [`Error::EarlierWriteFailed`] if an earlier failed write takes precedence.
    pub fn reject_requests(
        &mut self,
        accesses: impl IntoIterator<Item = CommandAccess>,
        cause: Error,
    ) -> Error {
        let (mut has_removal, mut has_write) = (false, false);
        for access in accesses {
            has_removal |= access.is_removal();
            has_write |= access != CommandAccess::Read;
        }
        if self.has_failed_write && has_removal {
            return Error::EarlierWriteFailed;
        }
        self.record_failure(has_write);
        cause
    }

    /// Whether a write has failed. Commands that acknowledge or remove are then rejected until
    /// [`Self::clear_failed_write`] is called.
    pub fn has_failed_write(&self) -> bool {
        self.has_failed_write
    }

    /// Whether a write has failed since the last call.
    pub fn take_new_failure(&mut self) -> bool {
        std::mem::take(&mut self.has_new_failure)
    }

    /// Declares that all later commands were sent after the client could have received the error.
    pub fn clear_failed_write(&mut self) {
        self.has_failed_write = false;
    }
}

/// Avoids a copy in the usual case, where `results` is empty.
fn append_results<T>(results: &mut Vec<T>, mut later_results: Vec<T>) {
    match results.is_empty() {
        true => *results = later_results,
        false => results.append(&mut later_results),
    }
}
