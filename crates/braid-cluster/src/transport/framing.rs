//! Packs messages into envelopes, and reassembles them.
//!
//! Small messages share an envelope, and large ones span several. So the envelope size is bounded,
//! and a connection that is transferring a large message still passes its liveness check.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(super) use super::proto::Kind;
use super::proto::{Frame, Rest};
use super::{Envelope, EnvelopeStream, MessageParts};
use crate::encoding::{decode_value, encode_value};

const MAX_ENVELOPE_BYTES: usize = 256 << 10;
/// The overhead accounted for each frame and each part, in addition to its contents.
const OVERHEAD_BYTES: usize = 32;
/// Above the first queue size, requests are rejected. Above the second, the connection is closed.
const MAX_REQUEST_BACKLOG_BYTES: usize = 128 << 20;
const MAX_REPLY_BACKLOG_BYTES: usize = 512 << 20;
const MAX_UNAUTHENTICATED_MESSAGE_BYTES: usize = 64 << 10;
const MAX_MESSAGE_BYTES: usize = 1 << 30;
/// Smaller parts are copied, because caching one would retain the whole receive buffer.
const MIN_ZERO_COPY_PART_BYTES: usize = 16 << 10;

pub(super) struct Message {
    pub kind: Kind,
    pub call_id: u64,
    pub parts: MessageParts,
}

fn compute_frame_bytes(parts: &[Bytes]) -> usize {
    parts.iter().map(|part| part.len() + OVERHEAD_BYTES).sum::<usize>() + OVERHEAD_BYTES
}

#[derive(Default)]
pub(super) struct Outbox(Mutex<FrameQueue>);

#[derive(Default)]
struct FrameQueue {
    frames: VecDeque<Frame>,
    queued_bytes: usize,
    is_closed: bool,
    writer_waker: Option<Waker>,
}

impl Outbox {
    /// Queues a message. Returns `false` if no part of it will be sent.
    pub fn push(&self, kind: Kind, call_id: u64, parts: MessageParts) -> bool {
        let mut queue = self.0.lock();
        if queue.is_closed
            || kind == Kind::Request && queue.queued_bytes > MAX_REQUEST_BACKLOG_BYTES
        {
            return false;
        }
        if queue.queued_bytes > MAX_REPLY_BACKLOG_BYTES {
            drop(queue);
            self.close();
            return false;
        }
        let mut push_frame = |parts: MessageParts, rest: Rest| {
            queue.queued_bytes += compute_frame_bytes(&parts);
            queue.frames.push_back(Frame {
                kind: kind.into(),
                call: call_id,
                parts,
                rest: rest.into(),
            });
        };
        if compute_frame_bytes(&parts) <= MAX_ENVELOPE_BYTES {
            push_frame(parts, Rest::Nothing);
        } else {
            split_into_frames(parts, push_frame);
        }
        let writer_waker = queue.writer_waker.take();
        drop(queue);
        writer_waker.into_iter().for_each(Waker::wake);
        true
    }

    /// Ends the stream. A small backlog is still sent, because it may contain the reason.
    pub fn close(&self) {
        let mut queue = self.0.lock();
        queue.is_closed = true;
        if queue.queued_bytes > MAX_ENVELOPE_BYTES {
            (queue.frames, queue.queued_bytes) = Default::default();
        }
        queue.writer_waker.take().into_iter().for_each(Waker::wake);
    }

    fn poll_envelope(&self, cx: &Context<'_>) -> Poll<Option<Envelope>> {
        let mut queue = self.0.lock();
        let (mut frames, mut envelope_bytes) = (Vec::new(), 0);
        while envelope_bytes < MAX_ENVELOPE_BYTES
            && let Some(frame) = queue.frames.pop_front()
        {
            envelope_bytes += compute_frame_bytes(&frame.parts);
            frames.push(frame);
        }
        queue.queued_bytes -= envelope_bytes;
        if frames.is_empty() && !queue.is_closed {
            queue.writer_waker = Some(cx.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready((!frames.is_empty()).then_some(Envelope { frames }))
    }
}

fn split_into_frames(parts: MessageParts, mut push_frame: impl FnMut(MessageParts, Rest)) {
    let (mut frame_parts, mut frame_bytes) = (Vec::new(), 0);
    for mut part in parts {
        if frame_bytes + part.len() > MAX_ENVELOPE_BYTES && !frame_parts.is_empty() {
            push_frame(std::mem::take(&mut frame_parts), Rest::MoreParts);
            frame_bytes = 0;
        }
        while part.len() > MAX_ENVELOPE_BYTES {
            push_frame(vec![part.split_to(MAX_ENVELOPE_BYTES)], Rest::MoreOfLastPart);
        }
        frame_bytes += part.len() + OVERHEAD_BYTES;
        frame_parts.push(part);
    }
    push_frame(frame_parts, Rest::Nothing);
}

/// The sending half of a connection. Dropping it ends the stream.
pub(super) struct Sender(pub Arc<Outbox>);

impl Sender {
    pub fn new() -> (Self, EnvelopeStream) {
        let outbox = Arc::new(Outbox::default());
        let writer = Self(outbox.clone());
        let envelopes = futures_util::stream::poll_fn(move |cx| {
            let writer = &writer;
            writer.0.poll_envelope(cx)
        });
        (Self(outbox), envelopes.boxed())
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.0.close();
    }
}

pub(super) struct Inbox {
    envelopes: EnvelopeStream,
    frames: std::vec::IntoIter<Frame>,
    /// The received prefix of a message that spans frames, and of a part that spans frames.
    parts: MessageParts,
    partial_part: Vec<u8>,
    message_bytes: usize,
    max_message_bytes: usize,
    /// Set whenever an envelope is received.
    pub has_received: Arc<AtomicBool>,
}

impl Inbox {
    /// Returns `None` if the connection ends or a message exceeds `max_message_bytes`. Cancel-safe.
    pub async fn next(&mut self) -> Option<Message> {
        loop {
            let Some(frame) = self.frames.next() else {
                self.frames = self.envelopes.next().await?.frames.into_iter();
                self.has_received.store(true, Ordering::Relaxed);
                continue;
            };
            self.message_bytes += compute_frame_bytes(&frame.parts);
            if self.message_bytes > self.max_message_bytes {
                return None;
            }
            let (kind, call_id, rest) = (frame.kind(), frame.call, frame.rest());
            self.append_parts(frame.parts, rest);
            if rest == Rest::Nothing {
                self.message_bytes = 0;
                return Some(Message { kind, call_id, parts: std::mem::take(&mut self.parts) });
            }
        }
    }

    fn append_parts(&mut self, parts: MessageParts, rest: Rest) {
        let part_count = parts.len();
        self.parts.reserve(part_count);
        for (part_number, part) in (1..).zip(parts) {
            let is_incomplete = part_number == part_count && rest == Rest::MoreOfLastPart;
            if is_incomplete || !self.partial_part.is_empty() {
                self.partial_part.extend_from_slice(&part);
                if !is_incomplete {
                    self.parts
                        .push(std::mem::take(&mut self.partial_part).into_boxed_slice().into());
                }
            } else if part.len() < MIN_ZERO_COPY_PART_BYTES && !self.parts.is_empty() {
                self.parts.push(Bytes::copy_from_slice(&part));
            } else {
                self.parts.push(part);
            }
        }
    }
}

/// Both halves of a connection, for a sequential request-response exchange.
pub(crate) struct Connection {
    pub(super) sender: Sender,
    pub(super) inbox: Inbox,
}

impl Connection {
    pub(super) fn new(sender: Sender, envelopes: EnvelopeStream) -> Self {
        let inbox = Inbox {
            envelopes,
            frames: Vec::new().into_iter(),
            parts: Vec::new(),
            partial_part: Vec::new(),
            message_bytes: 0,
            max_message_bytes: MAX_UNAUTHENTICATED_MESSAGE_BYTES,
            has_received: Arc::default(),
        };
        Self { sender, inbox }
    }

    pub(super) fn mark_authenticated(&mut self) {
        self.inbox.max_message_bytes = MAX_MESSAGE_BYTES;
    }

    pub fn send(&self, message: &impl Serialize) {
        self.sender.0.push(Kind::Notice, 0, vec![encode_value(message)]);
    }

    pub async fn receive<T: DeserializeOwned>(&mut self, timeout: Duration) -> Option<T> {
        decode_value(&self.receive_bytes(timeout).await?).ok()
    }

    /// Returns the next message's header without decoding it.
    pub(super) async fn receive_bytes(&mut self, timeout: Duration) -> Option<Bytes> {
        tokio::time::timeout(timeout, self.inbox.next()).await.ok()??.parts.into_iter().next()
    }
}
