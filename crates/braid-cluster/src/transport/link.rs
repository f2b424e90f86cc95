//! Bidirectional RPC over one authenticated connection.
//!
//! Requests are dispatched in the order in which they were sent. Every call completes, either with
//! its reply or when the link closes.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use braid_protocol::ClusterVersion;
use bytes::Bytes;
use futures_util::FutureExt;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::framing::{Kind, Outbox};
use super::{MessageParts, NodeIdentity, decode_header};
use crate::encoding::encode_value;

pub(crate) struct Link {
    pub peer: NodeIdentity,
    /// The highest cluster version that both sides support. The link closes if the cluster version
    /// rises above it.
    pub version: ClusterVersion,
    pub(super) outbox: Arc<Outbox>,
    close_token: CancellationToken,
    calls: Mutex<PendingCalls>,
}

#[derive(Default)]
struct PendingCalls {
    last_call_id: u64,
    reply_senders: BTreeMap<u64, oneshot::Sender<MessageParts>>,
}

fn build_parts(header: &impl Serialize, payload: impl IntoIterator<Item = Bytes>) -> MessageParts {
    std::iter::once(encode_value(header)).chain(payload).collect()
}

impl Link {
    pub(super) fn new(
        peer: NodeIdentity,
        version: ClusterVersion,
        outbox: Arc<Outbox>,
    ) -> Arc<Self> {
        Arc::new(Self {
            peer,
            version,
            outbox,
            close_token: CancellationToken::new(),
            calls: Mutex::default(),
        })
    }

    /// Queues `request` before returning. `None` means that the peer will never receive it.
    pub fn start_call(
        self: &Arc<Self>,
        request: &impl Serialize,
        payload: impl IntoIterator<Item = Bytes>,
    ) -> Option<PendingReply> {
        let (sender, reply) = oneshot::channel();
        let call_id = {
            let mut calls = self.calls.lock();
            calls.last_call_id += 1;
            let call_id = calls.last_call_id;
            calls.reply_senders.insert(call_id, sender);
            call_id
        };
        let pending = PendingReply { link: Some(self.clone()), call_id, reply };
        self.outbox.push(Kind::Request, call_id, build_parts(request, payload)).then_some(pending)
    }

    /// Makes a call whose request and reply have only a header, and decodes the reply.
    pub async fn call_peer<T: DeserializeOwned>(
        self: Arc<Self>,
        request: impl Serialize,
    ) -> Option<T> {
        decode_header(&self.start_call(&request, [])?.await?)
    }

    pub async fn wait_until_closed(&self) {
        self.close_token.cancelled().await;
    }

    pub(super) fn complete_call(&self, call_id: u64, reply: MessageParts) {
        let reply_sender = self.calls.lock().reply_senders.remove(&call_id);
        reply_sender.map(|sender| sender.send(reply));
    }

    pub(super) fn close(&self) {
        // Close the outbox first, so that no call can start waiting after the others are failed.
        self.outbox.close();
        self.calls.lock().reply_senders.clear();
        self.close_token.cancel();
    }
}

/// Resolves to a call's reply, or to `None` if no reply will arrive.
pub(crate) struct PendingReply {
    link: Option<Arc<Link>>,
    call_id: u64,
    reply: oneshot::Receiver<MessageParts>,
}

impl Future for PendingReply {
    type Output = Option<MessageParts>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<MessageParts>> {
        let reply = ready!(self.reply.poll_unpin(cx));
        self.link = None;
        Poll::Ready(reply.ok().filter(|parts| !parts.is_empty()))
    }
}

impl Drop for PendingReply {
    fn drop(&mut self) {
        if let Some(link) = &self.link {
            link.calls.lock().reply_senders.remove(&self.call_id);
        }
    }
}

/// Sends the reply to one call. If it is dropped unused, the caller receives an empty reply.
pub(crate) struct ReplySender {
    outbox: Arc<Outbox>,
    call_id: u64,
    parts: MessageParts,
}

impl ReplySender {
    pub(super) fn new(link: &Link, call_id: u64) -> Self {
        Self { outbox: link.outbox.clone(), call_id, parts: Vec::new() }
    }

    pub fn send(self, header: &impl Serialize) {
        self.send_with_payload(header, []);
    }

    pub fn send_with_payload(
        mut self,
        header: &impl Serialize,
        payload: impl IntoIterator<Item = Bytes>,
    ) {
        self.parts = build_parts(header, payload);
    }
}

impl Drop for ReplySender {
    fn drop(&mut self) {
        self.outbox.push(Kind::Reply, self.call_id, std::mem::take(&mut self.parts));
    }
}
