//! Limits the total memory used by JSON request and response bodies.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Bytes, HttpBody};
use axum::extract::{FromRequest, Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use braid_memory::{PoolId, Reservation};
use futures_util::FutureExt;
use tokio::time::{Instant, timeout, timeout_at};

use crate::error::Error;
use crate::state::WebState;

pub const MAX_BODY_BYTES: usize = 2 << 20;
pub const BODY_READ_TIMEOUT: Duration = Duration::from_secs(30);
pub const OUT_OF_MEMORY_MESSAGE: &str =
    "this node has insufficient memory for the body; nothing was applied";

/// How long a request waited for memory, which counts against its timeout.
#[derive(Clone, Copy)]
pub struct MemoryWait(pub Duration);

/// Middleware that reserves memory for the request body, and reads it before the handler runs.
pub async fn buffer_request_body(
    State(web): State<Arc<WebState>>,
    request: Request,
    next: Next,
) -> Result<Response, Error> {
    let (mut parts, body) = request.into_parts();
    let max_body_bytes = body.size_hint().upper().unwrap_or(MAX_BODY_BYTES as u64);
    if max_body_bytes > MAX_BODY_BYTES as u64 {
        let message = format!("request body exceeds the limit of {} MiB", MAX_BODY_BYTES >> 20);
        return Err(Error::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    // Reserve twice the size, because the body is in memory both as JSON and as an entry.
    let (arrived_at, request_timeout) = (Instant::now(), web.request_timeout);
    let queue_deadline = request_timeout.queue_deadline(request_timeout.new_deadline());
    let pool = web.memory.pool(PoolId::JsonBodies);
    let reservation = timeout_at(queue_deadline, pool.reserve(2 * max_body_bytes)).await;
    parts.extensions.insert(MemoryWait(arrived_at.elapsed()));
    let _reservation = reservation.map_err(|_| Error::unavailable(OUT_OF_MEMORY_MESSAGE))?;
    let read_future = Bytes::from_request(Request::from_parts(parts.clone(), body), &());
    let build_timeout_error = |_| {
        Error::new(
            StatusCode::REQUEST_TIMEOUT,
            format!("body read timed out after {BODY_READ_TIMEOUT:?}"),
        )
    };
    let body = timeout(BODY_READ_TIMEOUT, read_future).await.map_err(build_timeout_error)??;
    Ok(next.run(Request::from_parts(parts, body.into())).await)
}

/// Builds a JSON response that holds its memory reservation until it has been sent.
pub fn build_json_response(web: &WebState, text: Vec<u8>) -> Result<Response, Error> {
    struct ReservedBody {
        text: Vec<u8>,
        _reservation: Option<Reservation>,
    }

    impl AsRef<[u8]> for ReservedBody {
        fn as_ref(&self) -> &[u8] {
            &self.text
        }
    }

    // Fail instead of waiting, because `text` would stay allocated without a reservation.
    let _reservation = web
        .memory
        .pool(PoolId::JsonBodies)
        .reserve(text.len() as u64)
        .now_or_never()
        .ok_or(Error::unavailable(OUT_OF_MEMORY_MESSAGE))?;
    Ok((
        [(CONTENT_TYPE, "application/json")],
        Bytes::from_owner(ReservedBody { text, _reservation }),
    )
        .into_response())
}
