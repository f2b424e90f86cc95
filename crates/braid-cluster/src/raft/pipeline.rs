//! Sends appends to a follower without waiting for replies, and yields the replies in order up to
//! the first rejection.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt};
use openraft::raft::{AppendEntriesRequest, AppendResult};

use super::ReplicaState;
use super::network::{RpcResult, create_unreachable_error};
use super::pacing::{AppendPacing, Timer};
use crate::identity::RaftId;
use crate::messages::append::{AppendHeader, AppendReply};
use crate::messages::raft_types::TypeConfig;
use crate::messages::{PeerRequest, ReplicaCall};
use crate::transport::{Link, PendingReply, decode_header};

/// The limits on in-flight appends to one follower of one group.
const MAX_IN_FLIGHT_BYTES: usize = 8 << 20;
const MAX_IN_FLIGHT_APPENDS: usize = 256;
/// How long a commit notice waits to be piggybacked on an append. Sending each one separately would
/// double the messages per proposal.
const COMMIT_NOTICE_DELAY: Duration = Duration::from_millis(2);

pub(super) struct AppendPipeline<'a, S> {
    link: Arc<Link>,
    target: RaftId,
    replica_state: &'a ReplicaState,
    /// `None` once no more requests will be sent.
    requests: Option<S>,
    in_flight: VecDeque<InFlightAppend>,
    in_flight_bytes: usize,
    is_first: bool,
    /// A delayed append with no entries. Any later append supersedes it, so it may be dropped.
    commit_notice: Option<AppendEntriesRequest<TypeConfig>>,
    notice_timer: Timer,
    pacing: AppendPacing<'a>,
}

struct InFlightAppend {
    /// `None` if the append could not be sent.
    reply: Option<PendingReply>,
    size_bytes: usize,
    first_index: Option<u64>,
}

impl<'a, S: Stream<Item = AppendEntriesRequest<TypeConfig>> + Unpin> AppendPipeline<'a, S> {
    pub fn new(
        link: Arc<Link>,
        target: RaftId,
        replica_state: &'a ReplicaState,
        requests: S,
    ) -> Self {
        let (in_flight, in_flight_bytes, commit_notice, notice_timer) = Default::default();
        let (requests, pacing) =
            (Some(requests), AppendPacing::new(&replica_state.pacing_semaphore));
        Self {
            link,
            target,
            replica_state,
            requests,
            in_flight,
            in_flight_bytes,
            is_first: true,
            commit_notice,
            notice_timer,
            pacing,
        }
    }

    fn send_append(&mut self, request: AppendEntriesRequest<TypeConfig>) {
        let first_index = request.entries.first().map(|entry| entry.log_id.index);
        let (header, parts) = AppendHeader::new(request, self.replica_state.is_full());
        let size_bytes = parts.iter().map(Bytes::len).sum();
        let request = PeerRequest::Replica(
            self.replica_state.group.id(),
            self.target,
            ReplicaCall::Append(header),
        );
        let reply = self.link.start_call(&request, parts);
        self.requests.take_if(|_| reply.is_none());
        self.in_flight.push_back(InFlightAppend { reply, size_bytes, first_index });
        self.in_flight_bytes += size_bytes;
        (self.is_first, self.commit_notice) = (false, None);
        if first_index.is_some() {
            self.pacing.record_send();
        }
    }

    fn fill_window(&mut self, cx: &mut Context<'_>) {
        let can_send = self.pacing.poll_ready(cx).is_ready();
        while can_send
            && self.in_flight_bytes < MAX_IN_FLIGHT_BYTES
            && self.in_flight.len() < MAX_IN_FLIGHT_APPENDS
            && let Some(requests) = &mut self.requests
            && let Poll::Ready(next) = requests.poll_next_unpin(cx)
        {
            match next {
                Some(request) if self.is_first || !request.entries.is_empty() => {
                    self.send_append(request)
                }
                Some(notice) => {
                    if self.commit_notice.replace(notice).is_none() {
                        self.notice_timer.reset(COMMIT_NOTICE_DELAY);
                    }
                }
                None => self.requests = None,
            }
        }
        let (notice_timer, is_last) = (&mut self.notice_timer, self.requests.is_none());
        if let Some(notice) =
            self.commit_notice.take_if(|_| is_last || notice_timer.poll(cx).is_ready())
        {
            self.send_append(notice);
        }
    }
}

impl<S: Stream<Item = AppendEntriesRequest<TypeConfig>> + Unpin> Stream for AppendPipeline<'_, S> {
    type Item = RpcResult<AppendResult<TypeConfig>>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.fill_window(cx);
        let Some(oldest) = self.in_flight.front_mut() else {
            return if self.requests.is_some() { Poll::Pending } else { Poll::Ready(None) };
        };
        let parts = match &mut oldest.reply {
            Some(reply) => ready!(reply.poll_unpin(cx)),
            None => None,
        };
        let (size_bytes, first_index) = (oldest.size_bytes, oldest.first_index);
        self.in_flight.pop_front();
        self.in_flight_bytes -= size_bytes;
        if let Some(index) = first_index {
            let was_needed = index > self.replica_state.committed_index.load(Ordering::Relaxed);
            self.pacing.record_reply(was_needed);
        }
        let reply = parts.and_then(|parts| decode_header::<AppendReply>(&parts));
        if !matches!(reply, Some(AppendReply::Matched(_))) {
            (self.requests, self.commit_notice) = (None, None);
            self.in_flight.clear();
        }
        Poll::Ready(Some(
            reply.map(AppendResult::from).ok_or_else(|| create_unreachable_error().into()),
        ))
    }
}
