//! Accepts connections, enforces the connection limit, and serves HTTP/1 or HTTP/2 on each.

mod http1;
mod http2;
mod takeover;

use std::io::{self, Cursor};
use std::sync::Arc;
use std::time::Duration;

use axum::http::{HeaderMap, Request};
use axum::response::{IntoResponse, Response};
use axum::serve::Listener;
use braid_router::{LoginSource, LoginThrottle};
use braid_tls::{MaybeTlsStream, Port, Tls};
use futures_util::future::BoxFuture;
use hyper::body::Incoming;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::takeover::LiveReaderFuture;
pub use self::takeover::take_over_socket;
use crate::error::Error;

/// This route is served even to a connection above the node's limit.
pub const READINESS_PATH: &str = "/readyz";
/// The heartbeat interval of live readers. It prevents proxy timeouts and detects dead peers.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(15);
/// How long a closing connection waits for its client at each step.
pub const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// How many connections above the node's limit are accepted, to get an error or `/readyz`. The rest
/// wait in the listen backlog, so that they cannot use the file descriptors that storage needs.
const MAX_OVERFLOW_CONNECTIONS: usize = 128;
/// A connection that sends no request within this timeout is closed, which releases its permit.
const REQUEST_WAIT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_HEADER_BYTES: u32 = 64 << 10;

/// A service with its own error format, which shares the listener and its authentication.
pub struct MountedService {
    /// Requests for these routes carry an `AuthContext` extension.
    pub authenticated_routes: axum::Router,
    pub public_routes: axum::Router,
    /// The service's equivalent of `/readyz`.
    pub readiness_path: &'static str,
    /// Whether a request with these headers expects the service's error format.
    pub matches_request: fn(&HeaderMap) -> bool,
    /// Converts an error response to that format, and returns any other response unchanged.
    pub convert_rejection: fn(Response) -> BoxFuture<'static, Response>,
}

pub struct ListenerOptions {
    pub tls: Option<Tls>,
    pub login_throttle: LoginThrottle,
    pub connection_permits: Arc<Semaphore>,
    pub shutdown: CancellationToken,
    pub mounted_service: Arc<MountedService>,
}

/// Per-connection state, attached to every request as an `Arc` extension.
pub struct ConnectionState {
    pub login_source: LoginSource,
    /// A child of the node's token, so that live readers do not contend for one lock.
    pub shutdown: CancellationToken,
}

/// The routes that one connection may use.
struct ConnectionRoutes {
    router: axum::Router,
    mounted_service: Arc<MountedService>,
    /// Whether the connection is within the node's connection limit.
    is_admitted: bool,
    state: Arc<ConnectionState>,
}

impl ConnectionRoutes {
    fn dispatch_request(
        &self,
        mut request: Request<Incoming>,
    ) -> impl Future<Output = Response> + use<> {
        request.extensions_mut().insert(self.state.clone());
        let service = &self.mounted_service;
        let is_allowed = self.is_admitted
            || [READINESS_PATH, service.readiness_path].contains(&request.uri().path());
        let convert_rejection =
            (service.matches_request)(request.headers()).then_some(service.convert_rejection);
        let response_future =
            is_allowed.then(|| TowerToHyperService::new(self.router.clone()).call(request));
        async move {
            let response = match response_future {
                Some(response_future) => response_future.await.into_response(),
                None => Error::unavailable("max number of clients reached").into_response(),
            };
            match convert_rejection {
                Some(convert_rejection) => convert_rejection(response).await,
                None => response,
            }
        }
    }
}

/// Accepts connections until the node shuts down. Returns after every connection has closed.
pub async fn accept_connections(
    mut listener: TcpListener,
    routes: axum::Router,
    options: ListenerOptions,
) {
    let ListenerOptions { tls, login_throttle, connection_permits, shutdown, mounted_service } =
        options;
    let (overflow_permits, connections) =
        (Arc::new(Semaphore::new(MAX_OVERFLOW_CONNECTIONS)), TaskTracker::new());
    let accept_loop = async {
        while let Ok(overflow_permit) = overflow_permits.clone().acquire_owned().await {
            let (socket, address) = Listener::accept(&mut listener).await;
            let permit = connection_permits.clone().try_acquire_owned();
            let state = Arc::new(ConnectionState {
                login_source: LoginSource::new(&login_throttle, address.ip()),
                shutdown: shutdown.child_token(),
            });
            let routes = ConnectionRoutes {
                router: routes.clone(),
                mounted_service: mounted_service.clone(),
                is_admitted: permit.is_ok(),
                state,
            };
            let serve_future = Box::pin(serve_connection(socket, tls.clone(), routes));
            let permit = permit.unwrap_or(overflow_permit);
            connections.spawn(async move {
                if let Some(live_reader) = serve_future.await
                    && let Err(error) = live_reader.await
                {
                    tracing::debug!(%error, "live reader connection failed");
                }
                drop(permit);
            });
        }
    };
    shutdown.run_until_cancelled(accept_loop).await;
    drop(listener);
    connections.close();
    connections.wait().await;
}

/// Completes the TLS handshake, if any, and reads the bytes that distinguish HTTP/2 from HTTP/1.
async fn open_stream(
    socket: TcpStream,
    tls: Option<Tls>,
) -> Option<(MaybeTlsStream, [u8; http2::PREFACE_PREFIX.len()])> {
    socket.set_nodelay(true).ok()?;
    set_send_timeout(&socket, true).ok()?;
    let mut socket = match tls {
        Some(tls) => {
            let handshake_result = tls.accept(Port::Http, socket).await;
            handshake_result
                .inspect_err(
                    |error| tracing::debug!(%error, "TLS handshake with an HTTP client failed"),
                )
                .ok()?
        }
        None => MaybeTlsStream::Plain(socket),
    };
    let mut prefix = [0; http2::PREFACE_PREFIX.len()];
    timeout(REQUEST_WAIT_TIMEOUT, socket.read_exact(&mut prefix)).await.ok()?.ok()?;
    Some((socket, prefix))
}

/// Drains the input first: closing with unread input resets the connection and can lose responses.
async fn close_gracefully(mut socket: MaybeTlsStream) {
    let shutdown_future = async {
        let _ = socket.shutdown().await;
        tokio::io::copy(&mut socket, &mut tokio::io::sink()).await
    };
    let _ = timeout(CLOSE_TIMEOUT, shutdown_future).await;
}

/// Serves requests until the connection closes, or until a handler takes over the socket.
async fn serve_connection(
    socket: TcpStream,
    tls: Option<Tls>,
    routes: ConnectionRoutes,
) -> Option<LiveReaderFuture> {
    let shutdown = routes.state.shutdown.clone();
    let (mut socket, prefix) = shutdown.run_until_cancelled(open_stream(socket, tls)).await??;
    let prepend_prefix = |socket| {
        let (input, output) = tokio::io::split(socket);
        tokio::io::join(Cursor::new(prefix).chain(input), output)
    };
    let takeover = if prefix == http2::PREFACE_PREFIX {
        Box::pin(http2::serve_connection(prepend_prefix(&mut socket), routes)).await;
        None
    } else {
        http1::serve_connection(prepend_prefix(&mut socket), routes).await
    };
    let Some((head, handler)) = takeover else {
        if shutdown.is_cancelled() {
            Box::pin(close_gracefully(socket)).await;
        }
        return None;
    };
    // A stalled live reader uses little memory and may catch up later, so it has no send timeout.
    set_send_timeout(socket.as_tcp_stream(), false).ok()?;
    socket.write_all(&head).await.ok()?;
    socket.flush().await.ok()?;
    Some(handler(socket))
}

/// Sets `TCP_USER_TIMEOUT`, which closes the connection if its client reads nothing for 60 s.
#[cfg(target_os = "linux")]
fn set_send_timeout(socket: &TcpStream, is_enabled: bool) -> io::Result<()> {
    socket2::SockRef::from(socket)
        .set_tcp_user_timeout(is_enabled.then_some(Duration::from_mins(1)))
}

#[cfg(not(target_os = "linux"))]
fn set_send_timeout(_: &TcpStream, _: bool) -> io::Result<()> {
    Ok(())
}
