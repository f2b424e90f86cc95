//! `/v1/streams/{key}/events`: a stream as server-sent events.

use std::io;
use std::pin::pin;
use std::sync::Arc;

use axum::Extension;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::header::ACCEPT;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use braid_router::{FeedSubscriber, Format, Page, Protocol, Start};
use braid_tls::MaybeTlsStream;
use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep, timeout};

use crate::auth::AuthContext;
use crate::error::Error;
use crate::json::{self, Id};
use crate::listener::{CLOSE_TIMEOUT, HEARTBEAT_INTERVAL, take_over_socket};
use crate::state::WebState;

const HEADERS: [(&str, &str); 3] = [
    ("content-type", "text/event-stream"),
    ("connection", "close"),
    // Disables nginx's response buffering, which would delay events.
    ("x-accel-buffering", "no"),
];
const RETRY_FIELD: &str = "retry: 1000\n";

const ENTRY_FORMAT: Format = Format {
    protocol: Protocol::Events,
    encode_entry: |out, _, id, fields| {
        out.extend_from_slice(b"id: ");
        braid_json::write_unquoted_id(out, id);
        out.extend_from_slice(b"\ndata: {");
        json::write_entry_members(out, id, fields);
        out.extend_from_slice(b"}\n\n");
    },
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EventsQuery {
    from: Option<Id>,
    last: Option<u64>,
    #[serde(rename = "token")]
    _token: Option<IgnoredAny>,
}

pub async fn stream_events(
    State(web): State<Arc<WebState>>,
    Extension(auth): Extension<AuthContext>,
    stream: Result<Path<String>, PathRejection>,
    query: Result<Query<EventsQuery>, QueryRejection>,
    headers: HeaderMap,
) -> Result<Response, Error> {
    let (key, Query(query)) = (auth.authorize_read(&stream?)?, query?);
    let mut start = json::resolve_start(query.from, query.last)?;
    if let Some(id) = headers.get("last-event-id").filter(|id| !id.is_empty()) {
        start = Start::After(Id::try_from(String::from_utf8_lossy(id.as_bytes()).into_owned())?.0);
    }
    match async { Ok::<_, Error>(web.get_router(&auth)?.subscribe(&key, start).await?) }.await {
        Ok(subscriber) => {
            let termination = auth.wait_for_termination();
            let takeover = take_over_socket(async move |mut socket| {
                tokio::select! {
                    biased;
                    _ = termination => {}
                    result = send_events(&mut socket, subscriber) => return result,
                }
                // Over TLS, closing without `close_notify` looks like a truncation attack.
                Box::pin(timeout(CLOSE_TIMEOUT, socket.shutdown())).await?
            });
            Ok((HEADERS, takeover, ()).into_response())
        }
        Err(error) => Ok(build_error_response(error, &headers)),
    }
}

/// `EventSource` reconnects after a stream ends, but never after an error status, so it gets an
/// empty event stream instead of a 503.
pub fn build_error_response(error: Error, request_headers: &HeaderMap) -> Response {
    let is_event_source = request_headers.get(ACCEPT).is_some_and(|it| it == "text/event-stream");
    match is_event_source && error.status == StatusCode::SERVICE_UNAVAILABLE {
        true => (HEADERS, format!(": {error}\n{RETRY_FIELD}\n")).into_response(),
        false => error.into_response(),
    }
}

async fn send_events(
    socket: &mut MaybeTlsStream,
    mut subscriber: FeedSubscriber,
) -> io::Result<()> {
    // Send the starting ID, so that a reader that reconnects before its first entry misses nothing.
    socket.write_all(format!("{RETRY_FIELD}id: {}\n\n", subscriber.position()).as_bytes()).await?;
    let (mut heartbeat, mut discard_buffer) = (pin!(sleep(HEARTBEAT_INTERVAL)), [0; 64]);
    loop {
        socket.flush().await?;
        tokio::select! {
            biased;
            Page { gap, entries } = subscriber.next_page(&ENTRY_FORMAT) => {
                if let Some(gap) = gap {
                    let event = format!("event: gap\ndata: {}\n\n", json::serialize_gap(gap));
                    socket.write_all(event.as_bytes()).await?;
                }
                socket.write_all(&entries).await?;
            }
            () = &mut heartbeat => {
                heartbeat.as_mut().reset(Instant::now() + HEARTBEAT_INTERVAL);
                socket.write_all(b": heartbeat\n\n").await?;
            }
            read = socket.read(&mut discard_buffer) => if read? == 0 { return Ok(()) },
        }
    }
}
