//! The router's session with one shard: batches shard requests into proposals, and retries them.
//!
//! Invariant: a shard request is applied at most once, in submission order. A proposal that may
//! have reached the log keeps its sequence number until the shard returns its outcome.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use braid_cluster::{CallError, Shards};
use braid_protocol::{
    Action, Batch, Extra, Limits, LogIndex, Proposal, ProposalOutcome, RequestOutcome, SessionId,
    SessionRequest, ShardId, ShardRequest,
};
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesOrdered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, timeout_at};

use super::outcome::ShardRequestResult;
use crate::error::Error;
use crate::timeout::{RETRY_DELAY, SHARD_CALL_TIMEOUT, sleep_until_optional_deadline};

/// Requests that arrive while this many proposals are in flight wait, and share the next proposal.
const MAX_PROPOSALS_IN_FLIGHT: usize = 2;
/// A proposal stops adding shard requests once it has reached either of these limits.
const MAX_PROPOSAL_BYTES: usize = 1 << 20;
const MAX_PROPOSAL_STEPS: usize = 4096;
/// How often deadlines are checked while any request is queued or in flight.
const DEADLINE_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// The settings of a stream that a proposal creates.
#[derive(Clone, Copy)]
pub(crate) struct StreamDefaults {
    pub partitions: Option<u16>,
    pub limits: Limits,
}

pub(crate) struct Session {
    shard: ShardId,
    sender: mpsc::UnboundedSender<Submission>,
    has_overdue: watch::Receiver<bool>,
}

struct Submission {
    shard_request: ShardRequest,
    batches: Vec<Batch>,
    responder: Responder,
}

struct Responder {
    submitted_at: Instant,
    deadline: Instant,
    reply_sender: Option<oneshot::Sender<(ShardRequestResult, Option<ShardRequest>)>>,
}

impl Responder {
    fn send_result(&mut self, result: ShardRequestResult) {
        self.send_with_request(result, None);
    }

    fn send_with_request(&mut self, result: ShardRequestResult, request: Option<ShardRequest>) {
        if let Some(reply_sender) = self.reply_sender.take() {
            let _ = reply_sender.send((result, request));
        }
    }

    fn is_closed(&self) -> bool {
        self.reply_sender.as_ref().is_none_or(oneshot::Sender::is_closed)
    }
}

impl Session {
    pub fn start(shards: Arc<dyn Shards>, shard: ShardId, stream_defaults: StreamDefaults) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        let (overdue_sender, has_overdue) = watch::channel(false);
        let sequencer = Sequencer {
            shards,
            shard,
            stream_defaults,
            session: None,
            next_seq: 0,
            queue: VecDeque::new(),
            in_flight: VecDeque::new(),
            calls: FuturesOrdered::new(),
            retry_state: None,
            has_overdue: overdue_sender,
            last_progress_at: Instant::now(),
            commit_latencies: Default::default(),
        };
        tokio::spawn(sequencer.run(receiver));
        Self { shard, sender, has_overdue }
    }

    /// Waits until every request that timed out with an unknown outcome is resolved. Reads bypass
    /// the session, and could otherwise overtake such a request.
    pub async fn wait_for_overdue_requests(&self, deadline: Instant) -> Result<(), Error> {
        if !*self.has_overdue.borrow() {
            return Ok(());
        }
        let mut has_overdue = self.has_overdue.clone();
        // Boxed, so that the rare wait does not make every read's future larger.
        let wait_result = Box::pin(timeout_at(deadline, has_overdue.wait_for(|&it| !it))).await;
        wait_result.ok().and_then(Result::ok).map(drop).ok_or(Error::Unavailable(self.shard))
    }

    /// Enqueues `shard_request` immediately. Resolves when it is applied or `deadline` passes.
    pub fn submit(
        &self,
        shard_request: ShardRequest,
        batches: Vec<Batch>,
        deadline: Instant,
    ) -> impl Future<Output = ShardRequestResult> + use<> {
        self.submit_retryable(shard_request, batches, deadline).map(|(result, _)| result)
    }

    /// Like [`Self::submit`], but also returns `shard_request` if a lock conflict rejected it. So
    /// the caller needs no copy for a retry.
    pub fn submit_retryable(
        &self,
        shard_request: ShardRequest,
        batches: Vec<Batch>,
        deadline: Instant,
    ) -> impl Future<Output = (ShardRequestResult, Option<ShardRequest>)> + use<> {
        let (reply_sender, result) = oneshot::channel();
        let responder =
            Responder { submitted_at: Instant::now(), deadline, reply_sender: Some(reply_sender) };
        let _ = self.sender.send(Submission { shard_request, batches, responder });
        let shard = self.shard;
        result.map(move |result| result.unwrap_or((Err(Error::Unknown(shard)), None)))
    }
}

/// A proposal that has a sequence number and no result yet.
struct InFlightProposal {
    seq: u64,
    proposal: Arc<Proposal>,
    /// One responder per shard request.
    responders: Vec<Responder>,
    sent_at: Instant,
    /// An attempt ended without a reply, so the proposal may have been applied, or may still be.
    is_in_doubt: bool,
    /// At least one of its requests has already failed with [`Error::Unknown`].
    is_overdue: bool,
}

/// Set after a failed call. No new proposal is sent until the other calls have ended and the
/// in-flight proposals have been resent or requeued.
struct RetryState {
    retry_at: Instant,
    is_session_expired: bool,
}

/// Yields the proposal's sequence number (`None` when opening the session) and the call's result.
type ProposalCall = BoxFuture<'static, (Option<u64>, Result<ProposalOutcome, CallError>)>;

struct Sequencer {
    shards: Arc<dyn Shards>,
    shard: ShardId,
    stream_defaults: StreamDefaults,
    session: Option<SessionId>,
    next_seq: u64,
    queue: VecDeque<Submission>,
    in_flight: VecDeque<InFlightProposal>,
    calls: FuturesOrdered<ProposalCall>,
    retry_state: Option<RetryState>,
    /// Whether any in-flight proposal is overdue.
    has_overdue: watch::Sender<bool>,
    last_progress_at: Instant,
    /// How long the last successful calls took, newest first. A failover or another single stall
    /// delays only the proposals in flight, so it can't raise the minimum.
    commit_latencies: [Duration; MAX_PROPOSALS_IN_FLIGHT + 1],
}

impl Sequencer {
    async fn run(mut self, mut receiver: mpsc::UnboundedReceiver<Submission>) {
        let mut deadline_timer = tokio::time::interval(DEADLINE_CHECK_INTERVAL);
        deadline_timer.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let has_pending_requests = !(self.queue.is_empty() && self.in_flight.is_empty());
            let retry_at = self.retry_state.as_ref().map(|retry_state| retry_state.retry_at);
            tokio::select! {
                biased;
                Some((seq, result)) = self.calls.next() => self.handle_result(seq, result),
                _ = deadline_timer.tick(), if has_pending_requests => self.check_deadlines(),
                () = sleep_until_optional_deadline(retry_at), if self.calls.is_empty() => self.retry_proposals(),
                submission = receiver.recv() => match submission {
                    Some(submission) => self.queue.push_back(submission),
                    None => return,
                },
            }
            while let Ok(submission) = receiver.try_recv() {
                self.queue.push_back(submission);
            }
            if *self.has_overdue.borrow()
                && !self.in_flight.iter().any(|in_flight| in_flight.is_overdue)
            {
                self.has_overdue.send_replace(false);
            }
            self.send_proposals();
        }
    }

    fn send_proposals(&mut self) {
        while self.retry_state.is_none()
            && !self.queue.is_empty()
            && self.in_flight.len() < MAX_PROPOSALS_IN_FLIGHT
        {
            let Some(session) = self.session else {
                if self.calls.is_empty() {
                    self.start_call(None, Arc::new(Action::OpenSession.into()));
                }
                return;
            };
            self.shed_late_requests();
            if self.queue.is_empty() {
                return;
            }
            let in_flight = self.build_proposal(session);
            self.start_call(Some(in_flight.seq), in_flight.proposal.clone());
            self.in_flight.push_back(in_flight);
        }
    }

    /// Load shedding. Under overload, the front of the queue is always near its deadline. Proposing
    /// those requests would give each an unknown outcome, so they fail unapplied instead. A request
    /// that was queued only briefly is always proposed, which keeps `commit_latencies` current.
    fn shed_late_requests(&mut self) {
        let commit_latency = self.commit_latencies.iter().copied().min().unwrap_or_default();
        let (now, commit_margin) = (Instant::now(), 2 * commit_latency);
        let is_late = |Submission { responder, .. }: &mut Submission| {
            responder.deadline <= now + commit_margin.min(now - responder.submitted_at)
        };
        while let Some(mut submission) = self.queue.pop_front_if(is_late) {
            submission.responder.send_result(Err(Error::Unavailable(self.shard)));
        }
    }

    fn build_proposal(&mut self, session: SessionId) -> InFlightProposal {
        let (mut shard_requests, mut batches, mut responders) =
            (Vec::new(), Vec::new(), Vec::new());
        let (mut bytes, mut step_count) = (0, 0);
        while bytes < MAX_PROPOSAL_BYTES
            && step_count < MAX_PROPOSAL_STEPS
            && let Some(submission) = self.queue.pop_front()
        {
            bytes += submission.batches.iter().map(|batch| batch.as_bytes().len()).sum::<usize>();
            bytes += submission.shard_request.size_bytes();
            step_count += submission.shard_request.steps.len();
            shard_requests.push(submission.shard_request);
            batches.extend(submission.batches);
            responders.push(submission.responder);
        }
        let seq = self.next_seq;
        self.next_seq += 1;
        let received_below =
            self.in_flight.front().map_or(seq, |oldest_proposal| oldest_proposal.seq);
        let (default_partitions, default_limits) =
            (self.stream_defaults.partitions, Extra(self.stream_defaults.limits));
        let action = Action::SessionRequest(SessionRequest {
            session,
            seq,
            received_below,
            default_partitions,
            requests: shard_requests,
            default_limits,
        });
        let proposal = Arc::new(Proposal { action, batches });
        InFlightProposal {
            seq,
            proposal,
            responders,
            sent_at: Instant::now(),
            is_in_doubt: false,
            is_overdue: false,
        }
    }

    fn start_call(&mut self, seq: Option<u64>, proposal: Arc<Proposal>) {
        if self.calls.is_empty() {
            self.last_progress_at = Instant::now();
        }
        let call = self.shards.propose(self.shard, proposal);
        self.calls.push_back(call.map(move |result| (seq, result)).boxed());
    }

    fn handle_result(&mut self, seq: Option<u64>, result: Result<ProposalOutcome, CallError>) {
        self.last_progress_at = Instant::now();
        let proposal_index = self.in_flight.iter().position(|in_flight| Some(in_flight.seq) == seq);
        match (result, proposal_index) {
            (Ok(ProposalOutcome::Opened(session)), None) => {
                (self.session, self.next_seq) = (Some(session), 0);
            }
            (Ok(ProposalOutcome::Executed(index, outcomes)), Some(proposal_index)) => {
                self.commit_latencies.rotate_right(1);
                self.commit_latencies[0] =
                    self.last_progress_at - self.in_flight[proposal_index].sent_at;
                if let Some(in_flight) = self.in_flight.remove(proposal_index) {
                    in_flight.send_outcomes(index, outcomes);
                }
            }
            (Ok(ProposalOutcome::SessionExpired), _) => {
                self.schedule_retry().is_session_expired = true
            }
            (Ok(ProposalOutcome::OutOfSequence) | Err(CallError::NoLeader), _) | (_, None) => {
                self.schedule_retry();
            }
            (_, Some(proposal_index)) => {
                self.in_flight[proposal_index].is_in_doubt = true;
                self.schedule_retry();
            }
        }
    }

    fn schedule_retry(&mut self) -> &mut RetryState {
        let retry_at = Instant::now() + RETRY_DELAY;
        self.retry_state.get_or_insert(RetryState { retry_at, is_session_expired: false })
    }

    /// Runs once all calls have ended, so each proposal is either in doubt or certainly unapplied.
    fn retry_proposals(&mut self) {
        // The newest unapplied proposals release their sequence numbers. Their requests return to
        // the queue, where they can time out with "nothing was applied".
        while let Some(in_flight) = self.in_flight.pop_back_if(|in_flight| !in_flight.is_in_doubt) {
            if in_flight.seq + 1 != self.next_seq {
                self.in_flight.push_back(in_flight);
                break;
            }
            self.next_seq = in_flight.seq;
            in_flight
                .into_submissions()
                .into_iter()
                .rev()
                .for_each(|submission| self.queue.push_front(submission));
        }
        if self.retry_state.take().is_some_and(|retry_state| retry_state.is_session_expired) {
            self.session = None;
            let responders = self.in_flight.drain(..).flat_map(|in_flight| in_flight.responders);
            responders
                .for_each(|mut responder| responder.send_result(Err(Error::Unknown(self.shard))));
        }
        for proposal_index in 0..self.in_flight.len() {
            let in_flight = &mut self.in_flight[proposal_index];
            in_flight.clear_if_abandoned();
            in_flight.sent_at = Instant::now();
            let (seq, proposal) = (in_flight.seq, in_flight.proposal.clone());
            self.start_call(Some(seq), proposal);
        }
        self.expire_queued_requests();
    }

    fn check_deadlines(&mut self) {
        let now = Instant::now();
        self.expire_queued_requests();
        // Skip proposals that are about to be requeued: their requests get a more precise error.
        let is_retry_imminent = self.retry_state.is_some() && self.calls.is_empty();
        let in_flight_proposals = self
            .in_flight
            .iter_mut()
            .filter(|in_flight| in_flight.is_in_doubt || !is_retry_imminent);
        for in_flight in in_flight_proposals {
            for responder in in_flight
                .responders
                .iter_mut()
                .filter(|it| it.deadline + DEADLINE_CHECK_INTERVAL <= now)
            {
                // Set before replying, since the client may read as soon as it has the reply.
                if !std::mem::replace(&mut in_flight.is_overdue, true) {
                    self.has_overdue.send_replace(true);
                }
                responder.send_result(Err(Error::Unknown(self.shard)));
            }
        }
        if !self.calls.is_empty() && now - self.last_progress_at > SHARD_CALL_TIMEOUT {
            self.calls = FuturesOrdered::new();
            self.in_flight.iter_mut().for_each(|in_flight| in_flight.is_in_doubt = true);
            self.schedule_retry();
        }
    }

    fn expire_queued_requests(&mut self) {
        let now = Instant::now();
        self.queue.retain_mut(|Submission { responder, .. }| {
            if responder.deadline <= now {
                responder.send_result(Err(Error::Unavailable(self.shard)));
            }
            !responder.is_closed()
        });
    }
}

impl InFlightProposal {
    fn send_outcomes(self, index: LogIndex, outcomes: Vec<RequestOutcome>) {
        let Action::SessionRequest(SessionRequest { requests, .. }) = &self.proposal.action else {
            return;
        };
        for ((mut responder, outcome), request) in
            self.responders.into_iter().zip(outcomes).zip(requests)
        {
            let request = matches!(outcome, RequestOutcome::Locked(..)).then(|| request.clone());
            responder.send_with_request(Ok((index, outcome)), request);
        }
    }

    fn into_submissions(self) -> Vec<Submission> {
        let Proposal { action, batches } = Arc::unwrap_or_clone(self.proposal);
        let Action::SessionRequest(session_request) = action else { return Vec::new() };
        let mut batches = batches.into_iter();
        (session_request.requests.into_iter().zip(self.responders))
            .map(|(shard_request, responder)| {
                let batches = batches.by_ref().take(shard_request.batch_count as usize).collect();
                Submission { shard_request, batches, responder }
            })
            .collect()
    }

    /// Drops the requests if all their callers have stopped waiting, so that they are not applied
    /// long afterwards. The empty proposal is still sent, to consume its sequence number.
    fn clear_if_abandoned(&mut self) {
        if let Action::SessionRequest(session_request) = &self.proposal.action
            && !session_request.requests.is_empty()
            && self.responders.iter().all(Responder::is_closed)
        {
            self.proposal = Arc::new(
                Action::SessionRequest(SessionRequest { requests: Vec::new(), ..*session_request })
                    .into(),
            );
            self.responders.clear();
        }
    }
}
