//! Sends and records one client's calls. Each is first recorded with an unknown outcome, in case
//! its node crashes.

use std::time::Duration;

use braid_checker::{Action, Call, Failure, Outcome, Tag};
use braid_protocol::command::GroupOp;
use braid_protocol::{Command, EntryId, NodeId, Reply};
use braid_router::{BlockTimeout, Client, Error, Request, Response, Router};
use tokio_util::sync::CancellationToken;

use crate::run_state::{NOT_ENDED, RunState, SharedState};
use crate::streams::{self, Stream};

pub fn build_unknown_outcome<T>() -> Outcome<T> {
    Err(Failure::Unknown("the connection closed before the reply".into()))
}

/// A request, and the history actions that it represents.
pub struct PlannedRequest {
    stream_index: usize,
    request: Request,
    actions: Vec<Action>,
}

impl PlannedRequest {
    pub fn from_command(stream: &Stream, command: Command, action: Option<Action>) -> Self {
        let actions = action.into_iter().collect();
        Self { stream_index: stream.index, request: Request::Command(command), actions }
    }

    pub fn build_xadd(
        stream: &Stream,
        tags: &[Tag],
        value_bytes: usize,
        is_idempotent: bool,
    ) -> Self {
        let actions =
            tags.iter().map(|&tag| Action::Add { tag, outcome: build_unknown_outcome() }).collect();
        let request = stream.build_xadd(tags, value_bytes, is_idempotent);
        Self { stream_index: stream.index, request, actions }
    }

    pub fn build_xack(stream: &Stream, ids: Vec<EntryId>, preceding_write: Tag) -> Self {
        let command = stream.build_group_command(GroupOp::Ack(ids.iter().copied().collect()));
        let action = Action::Ack {
            ids,
            preceding_writes: vec![preceding_write],
            outcome: build_unknown_outcome(),
        };
        Self::from_command(stream, command, Some(action))
    }
}

pub struct Connection {
    pub id: u32,
    pub node: NodeId,
    pub client: Client,
    pub state: SharedState,
    pub drain_signal: CancellationToken,
}

impl Connection {
    pub fn new(
        state: &SharedState,
        node: NodeId,
        router: &Router,
        drain_signal: CancellationToken,
    ) -> Self {
        state.lock().connection_count += 1;
        let id = state.lock().connection_count;
        Self { id, node, client: router.create_client(), state: state.clone(), drain_signal }
    }

    /// Records `actions` as in-flight calls. Returns their index range in `RunState::calls`.
    fn begin_calls(&self, stream_index: usize, actions: Vec<Action>) -> std::ops::Range<usize> {
        let mut state = self.state.lock();
        let (first_index, sent_at) = (state.calls.len(), state.next_timestamp());
        let (connection_id, node) = (self.id, self.node);
        let build_call = |action| Call {
            connection_id,
            node,
            stream_index,
            sent_at,
            completed_at: NOT_ENDED,
            action,
        };
        state.calls.extend(actions.into_iter().map(build_call));
        first_index..state.calls.len()
    }

    /// Sends one pipeline. Returns the IDs of the entries in the replies.
    pub async fn send_pipeline(&mut self, pipeline: Vec<PlannedRequest>) -> Vec<EntryId> {
        let started_calls = pipeline
            .into_iter()
            .map(|it| (self.begin_calls(it.stream_index, it.actions), it.request));
        let (call_ranges, requests): (Vec<_>, Vec<_>) = started_calls.unzip();
        let results = self.client.run_pipeline(requests).await;
        self.client.clear_failed_write();
        let state = &mut self.state.lock();
        call_ranges
            .into_iter()
            .zip(results)
            .flat_map(|(call_range, result)| complete_calls(state, self.node, call_range, &result))
            .collect()
    }

    /// Sends a blocking read. Returns the IDs of the entries in the reply.
    pub async fn send_blocking_read(
        &mut self,
        stream: &Stream,
        read: Command,
        action: Action,
    ) -> Vec<EntryId> {
        let call_range = self.begin_calls(stream.index, vec![action]);
        let timeout = BlockTimeout::For(Duration::from_secs(1));
        let result = self
            .client
            .run_blocking_read(read, timeout, || {}, self.drain_signal.cancelled())
            .await;
        self.client.clear_failed_write();
        complete_calls(&mut self.state.lock(), self.node, call_range, &result)
    }
}

fn complete_calls(
    state: &mut RunState,
    node: NodeId,
    call_range: std::ops::Range<usize>,
    result: &Result<Response, Error>,
) -> Vec<EntryId> {
    let now = state.next_timestamp();
    let result = result.as_ref().map_err(|error| state.classify_error(node, error));
    let entries = result.clone().map(streams::parse_entries);
    for (offset, call) in (0..).zip(&mut state.calls[call_range]) {
        call.completed_at = now;
        let reply = result.clone().map(|response| &response.reply);
        match &mut call.action {
            Action::Add { outcome, .. } => {
                *outcome = reply.map(|reply| match *reply {
                    Reply::Added { first, count } if offset < count => {
                        first.saturating_add(offset.into())
                    }
                    _ => panic!("unexpected XADD reply: {reply:?}"),
                });
                let latest_id = &mut state.latest_ids[call.stream_index];
                *latest_id = outcome.clone().unwrap_or_default().max(*latest_id);
            }
            Action::Length { outcome } | Action::Ack { outcome, .. } => {
                *outcome = reply.map(|reply| match *reply {
                    Reply::Integer(count @ 0..) => count as u64,
                    _ => panic!("expected a non-negative integer reply, got {reply:?}"),
                });
            }
            Action::Trim { outcome, .. } => *outcome = reply.map(drop),
            Action::Read { outcome, .. }
            | Action::Deliver { outcome, .. }
            | Action::Claim { outcome, .. } => outcome.clone_from(&entries),
        }
        if let Action::Add { tag, outcome: Ok(_) } = &call.action {
            state.unconfirmed_tags.remove(tag);
        }
    }
    entries.iter().flatten().map(|entry| entry.id).collect()
}
