//! Serves an HTTP/2 connection, as used by gRPC clients.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::IntoResponse;
use http_body_util::BodyExt;
use hyper::server::conn::http2::Builder;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{sleep, timeout};

use super::takeover::Takeover;
use super::{
    CLOSE_TIMEOUT, ConnectionRoutes, HEARTBEAT_INTERVAL, MAX_HEADER_BYTES, REQUEST_WAIT_TIMEOUT,
};
use crate::error::Error;

/// The first bytes of the HTTP/2 connection preface. No HTTP/1 request starts with them.
pub const PREFACE_PREFIX: [u8; 4] = *b"PRI ";

const MAX_CONCURRENT_CALLS: u32 = 256;
/// The flow-control window of one call. The connection's window is larger, so that a few stalled
/// calls do not block the others.
const CALL_WINDOW_BYTES: u32 = 256 << 10;
const CONNECTION_WINDOW_BYTES: u32 = 2 << 20;
const SEND_BUFFER_BYTES: usize = 64 << 10;
/// Long, because a ping is queued behind the output that a slow client has not read yet.
const PING_TIMEOUT: Duration = Duration::from_secs(60);
/// A connection with no call for this long is sent GOAWAY. Clients reconnect automatically.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn serve_connection(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    routes: ConnectionRoutes,
) {
    // Each call sets this flag when it starts, and holds a clone while it is open.
    let activity_flag = Arc::new(AtomicBool::new(false));
    let service = service_fn(|request| {
        activity_flag.store(true, Relaxed);
        let (response_future, call_guard) =
            (routes.dispatch_request(request), activity_flag.clone());
        async move {
            let mut response = response_future.await;
            if response.extensions().get::<Takeover>().is_some() {
                let message = "this route requires HTTP/1.1";
                response =
                    Error::new(StatusCode::HTTP_VERSION_NOT_SUPPORTED, message).into_response();
            }
            // Unlike `map_frame`, `map_err` preserves the body's size hint.
            Ok::<_, Infallible>(response.map(|body| {
                body.map_err(move |error| {
                    let _guard = &call_guard;
                    error
                })
            }))
        }
    });
    let mut connection = pin!(create_builder().serve_connection(TokioIo::new(socket), service));
    let idle_future = async {
        sleep(REQUEST_WAIT_TIMEOUT).await;
        while routes.is_admitted
            && (activity_flag.swap(false, Relaxed) || Arc::strong_count(&activity_flag) > 1)
        {
            sleep(IDLE_TIMEOUT).await;
        }
    };
    let close_timeout = tokio::select! {
        _ = &mut connection => return,
        () = idle_future => REQUEST_WAIT_TIMEOUT,
        () = routes.state.shutdown.cancelled() => CLOSE_TIMEOUT,
    };
    connection.as_mut().graceful_shutdown();
    // Calls that are open, or that raced with the GOAWAY frame, run to completion. The last
    // response then has a full `close_timeout` to be sent.
    let has_open_call = || Arc::strong_count(&activity_flag) > 1;
    loop {
        let had_open_call = has_open_call();
        let is_closed = timeout(close_timeout, &mut connection).await.is_ok();
        if is_closed || !(had_open_call || has_open_call()) {
            return;
        }
    }
}

fn create_builder() -> Builder<TokioExecutor> {
    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        .max_concurrent_streams(MAX_CONCURRENT_CALLS)
        .max_header_list_size(MAX_HEADER_BYTES)
        .initial_stream_window_size(CALL_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_send_buf_size(SEND_BUFFER_BYTES)
        .keep_alive_interval(HEARTBEAT_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT);
    builder
}
