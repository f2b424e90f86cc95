//! `/v1/socket`: multiplexes several streams over one WebSocket, as JSON messages.

use std::io;
use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::http::header::{SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use braid_router::{Format, Page, Protocol, Router};
use braid_tls::MaybeTlsStream;
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, SinkExt, StreamExt};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, MissedTickBehavior, interval_at};
use tokio_stream::StreamMap;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{self, Message};

use crate::auth::AuthContext;
use crate::error::Error;
use crate::json::{self, Id};
use crate::listener::{CLOSE_TIMEOUT, HEARTBEAT_INTERVAL, take_over_socket};
use crate::state::WebState;

const MAX_STREAMS: usize = 64;
const MAX_REQUEST_BYTES: usize = 8 << 10;
/// Small, because readers send little data and each holds this buffer while it is connected.
const READ_BUFFER_BYTES: usize = 256;

/// Encodes complete frames. A server's frames are not masked, so all readers can share them.
const ENTRY_FORMAT: Format = Format {
    protocol: Protocol::WebSocket,
    encode_entry: |out, key, id, fields| {
        write_text_frame(out, |out| {
            out.extend_from_slice(br#"{"type":"entry","stream":"#);
            // The name is valid UTF-8, because it came from a JSON string.
            braid_json::write_bytes(out, &key.name);
            out.push(b',');
            json::write_entry_members(out, id, fields);
            out.push(b'}');
        });
    },
};

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", deny_unknown_fields)]
enum ClientMessage {
    Subscribe { stream: String, from: Option<Id>, last: Option<u64> },
    Unsubscribe { stream: String },
}

/// An item of a subscription's stream. Subscribing runs inside that stream, so it blocks no other.
enum Update {
    Started(Result<Id, Error>),
    Page(Page),
}

struct Session {
    socket: WebSocketStream<MaybeTlsStream>,
    router: Router,
    auth: AuthContext,
    streams: StreamMap<Arc<str>, BoxStream<'static, Update>>,
    /// The rest of the page that is being written. `socket` must not write until this is empty.
    unsent_frames: Bytes,
}

pub async fn upgrade_connection(
    State(web): State<Arc<WebState>>,
    Extension(auth): Extension<AuthContext>,
    headers: HeaderMap,
) -> Result<Response, Error> {
    let has_header = |name, value: &str| {
        headers.get(name).is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(value.as_bytes()))
    };
    let key = headers.get(SEC_WEBSOCKET_KEY);
    let key =
        key.filter(|_| has_header(UPGRADE, "websocket") && has_header(SEC_WEBSOCKET_VERSION, "13"));
    let key =
        key.ok_or(Error::bad_request("this route requires a WebSocket version 13 upgrade"))?;
    let router = web.get_router(&auth)?;
    let takeover = take_over_socket(async move |socket| {
        let config = WebSocketConfig::default()
            .read_buffer_size(READ_BUFFER_BYTES)
            .max_frame_size(Some(MAX_REQUEST_BYTES))
            .max_message_size(Some(MAX_REQUEST_BYTES));
        let socket = WebSocketStream::from_raw_socket(socket, Role::Server, Some(config)).boxed();
        let (socket, streams) = (socket.await, StreamMap::new());
        let session = Session { socket, router, auth, streams, unsent_frames: Bytes::new() };
        Box::new(session).run().await.map_err(io::Error::other)
    });
    let upgrade = [("connection", "upgrade"), ("upgrade", "websocket")];
    let accept = [(SEC_WEBSOCKET_ACCEPT, derive_accept_key(key.as_bytes()))];
    Ok((StatusCode::SWITCHING_PROTOCOLS, upgrade, accept, takeover, ()).into_response())
}

impl Session {
    async fn run(mut self: Box<Self>) -> tungstenite::Result<()> {
        let (code, reason) = tokio::select! {
            biased;
            reason = self.auth.wait_for_termination() => {
                let code = if reason.is_temporary() { CloseCode::Away } else { CloseCode::Policy };
                (code, reason.message())
            }
            result = self.process_messages() => match result {
                Err(tungstenite::Error::Capacity(_)) => {
                    (CloseCode::Size, "message exceeds the limit of 8 KiB")
                }
                result => return result,
            },
        };
        let close_future = async {
            self.write_unsent_frames().await?;
            self.socket.close(Some(CloseFrame { code, reason: reason.into() })).await
        };
        tokio::time::timeout(CLOSE_TIMEOUT, close_future).boxed().await.unwrap_or(Ok(()))
    }

    async fn process_messages(&mut self) -> tungstenite::Result<()> {
        let mut heartbeat = interval_at(Instant::now() + HEARTBEAT_INTERVAL, HEARTBEAT_INTERVAL);
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                message = self.socket.next() => match message.transpose()? {
                    Some(message @ (Message::Text(_) | Message::Binary(_))) => {
                        if let Some(response) = self.handle_request(&message.into_data()) {
                            self.queue_message(response).await?;
                        }
                    }
                    // No data frame may follow the reply to a close frame.
                    Some(Message::Close(_)) => self.streams.clear(),
                    Some(_) => {}
                    None => return Ok(()),
                },
                _ = heartbeat.tick() => self.queue_message(json!({ "type": "heartbeat" })).await?,
                Some((stream, update)) = self.streams.next() => {
                    self.forward_update(&stream, update).await?;
                }
            }
            self.socket.flush().await?;
        }
    }

    /// Handles a client message. Returns the response if it is available immediately.
    fn handle_request(&mut self, request: &[u8]) -> Option<Value> {
        match serde_json::from_slice(request) {
            Ok(ClientMessage::Subscribe { stream, from, last }) => self
                .subscribe(&stream, from, last)
                .err()
                .map(|error| build_error_message(Some(&stream), &error)),
            Ok(ClientMessage::Unsubscribe { stream }) => {
                self.streams.remove(&*stream);
                Some(json!({ "type": "unsubscribed", "stream": stream }))
            }
            Err(error) => Some(build_error_message(None, &Error::bad_request(error.to_string()))),
        }
    }

    fn subscribe(&mut self, name: &str, from: Option<Id>, last: Option<u64>) -> Result<(), Error> {
        let (key, start) = (self.auth.authorize_read(name)?, json::resolve_start(from, last)?);
        if self.streams.len() == MAX_STREAMS && !self.streams.contains_key(name) {
            return Err(Error::bad_request(format!(
                "a socket may subscribe to at most {MAX_STREAMS} streams"
            )));
        }
        let router = self.router.clone();
        let updates = async move { router.subscribe(&key, start).await }.boxed().map(|result| {
            let (start_result, subscriber) = match result {
                Ok(subscriber) => (Ok(Id(subscriber.position())), Some(subscriber)),
                Err(error) => (Err(error.into()), None),
            };
            let pages = stream::unfold(subscriber, async |mut subscriber| {
                Some((
                    Update::Page(subscriber.as_mut()?.next_page(&ENTRY_FORMAT).await),
                    subscriber,
                ))
            });
            stream::iter([Update::Started(start_result)]).chain(pages)
        });
        self.streams.insert(name.into(), updates.flatten_stream().boxed());
        Ok(())
    }

    async fn forward_update(&mut self, stream: &str, update: Update) -> tungstenite::Result<()> {
        let Page { gap, entries } = match update {
            Update::Page(page) => page,
            Update::Started(Err(error)) => {
                return self.queue_message(build_error_message(Some(stream), &error)).await;
            }
            Update::Started(Ok(id)) => {
                return self
                    .queue_message(json!({ "type": "subscribed", "stream": stream, "id": id }))
                    .await;
            }
        };
        if let Some(mut message) = gap.map(json::serialize_gap) {
            (message["type"], message["stream"]) = ("gap".into(), stream.into());
            self.queue_message(message).await?;
        }
        self.socket.flush().await?;
        self.unsent_frames = entries;
        Ok(self.write_unsent_frames().await?)
    }

    /// Writes directly to the underlying stream. Cancel-safe.
    async fn write_unsent_frames(&mut self) -> io::Result<()> {
        self.socket.get_mut().write_all_buf(&mut self.unsent_frames).await?;
        // An empty handle would keep the page's buffer allocated.
        self.unsent_frames = Bytes::new();
        Ok(())
    }

    async fn queue_message(&mut self, message: Value) -> tungstenite::Result<()> {
        self.socket.feed(Message::text(message.to_string())).await
    }
}

fn build_error_message(stream: Option<&str>, error: &Error) -> Value {
    let status = error.status.as_u16();
    json!({ "type": "error", "stream": stream, "status": status, "error": error.message })
}

/// Appends an unmasked text frame (RFC 6455, section 5.2), whose payload `write_payload` appends.
fn write_text_frame(out: &mut Vec<u8>, write_payload: impl FnOnce(&mut Vec<u8>)) {
    const FINAL_TEXT_FRAME: u8 = 0x81;
    const U16_LENGTH_MARKER: u8 = 126;
    const U64_LENGTH_MARKER: u8 = 127;
    // Assumes a 16-bit length, and moves the payload if it needs another header size.
    out.extend_from_slice(&[FINAL_TEXT_FRAME, U16_LENGTH_MARKER, 0, 0]);
    let payload_offset = out.len();
    write_payload(out);
    let (marker_offset, length_range) = (payload_offset - 3, payload_offset - 2..payload_offset);
    let length = out.len() - payload_offset;
    if length < U16_LENGTH_MARKER.into() {
        out[marker_offset] = length as u8;
        out.drain(length_range);
    } else if let Ok(length) = u16::try_from(length) {
        out[length_range].copy_from_slice(&length.to_be_bytes());
    } else {
        out[marker_offset] = U64_LENGTH_MARKER;
        out.splice(length_range, (length as u64).to_be_bytes());
    }
}

#[cfg(test)]
mod tests {
    use tungstenite::protocol::frame::Frame;
    use tungstenite::protocol::frame::coding::{Data, OpCode};

    use super::*;

    #[test]
    fn text_frames_match_tungstenite_for_each_header_size() {
        let (mut actual, mut expected) = (Vec::new(), Vec::new());
        for length in (0..300).chain(65_530..65_540) {
            let payload: Vec<u8> = (b'a'..=b'z').cycle().take(length).collect();
            write_text_frame(&mut actual, |out| out.extend_from_slice(&payload));
            Frame::message(payload, OpCode::Data(Data::Text), true).format(&mut expected).unwrap();
            assert!(actual == expected, "the frames differ at payload length {length}");
        }
    }
}
