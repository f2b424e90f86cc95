//! Assembles the routes and their middleware, and serves them on the listener.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{DefaultBodyLimit, Query, Request, State};
use axum::http::StatusCode;
use axum::http::header::AUTHORIZATION;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::get;
use braid_memory::MemoryBudget;
use braid_router::{LoginThrottle, RequestTimeout};
use braid_tls::Tls;
use futures_util::future::BoxFuture;
use serde::Deserialize;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

use crate::auth::{self, Authenticator, CorsPolicy, Origin, TokenKey};
use crate::error::Error;
use crate::listener::{self, ConnectionState, ListenerOptions, MountedService, READINESS_PATH};
use crate::phase::Phase;
use crate::state::WebState;
use crate::{console, metrics, rest, sse, websocket};

#[derive(Default)]
pub struct Options {
    /// If set, every route except readiness and the console's assets requires authentication.
    pub password: Option<String>,
    /// The token signing key. If `None`, tokens are disabled.
    pub token_key: Option<TokenKey>,
    /// The origins that may send cross-origin requests to this node.
    pub origins: Vec<Origin>,
    pub tls: Option<Tls>,
    pub request_timeout: RequestTimeout,
    /// Shared with the node's other listeners.
    pub login_throttle: LoginThrottle,
    /// The node's budget, which has the pools for JSON bodies and gRPC messages.
    pub memory: MemoryBudget,
}

/// Serves until `shutdown`. Each connection then completes its in-progress requests and closes, and
/// the future resolves. Each connection holds one of `connection_permits`. `build_service` is
/// `braid_grpc::build_service`.
pub fn serve_http(
    listener: TcpListener,
    phase: watch::Receiver<Phase>,
    options: Options,
    connection_permits: Arc<Semaphore>,
    shutdown: CancellationToken,
    build_service: fn(&Arc<WebState>) -> MountedService,
) -> BoxFuture<'static, ()> {
    let Options { password, token_key, origins, tls, request_timeout, login_throttle, memory } =
        options;
    let cors_policy = CorsPolicy { origins, requires_loopback_host: password.is_none() };
    let authenticator =
        Authenticator { phase: phase.clone(), password, token_key: token_key.clone() };
    let web = Arc::new(WebState {
        phase,
        memory,
        shutdown: shutdown.clone(),
        request_timeout,
        token_key,
    });
    let mounted_service = Arc::new(build_service(&web));
    let routes = build_routes(web, authenticator, cors_policy, &mounted_service);
    let options =
        ListenerOptions { tls, login_throttle, connection_permits, shutdown, mounted_service };
    Box::pin(listener::accept_connections(listener, routes, options))
}

/// Each layer applies only to the routes above it.
fn build_routes(
    web: Arc<WebState>,
    authenticator: Authenticator,
    cors_policy: CorsPolicy,
    mounted_service: &MountedService,
) -> axum::Router {
    rest::build_routes(&web)
        .route("/v1/streams/{key}/events", get(sse::stream_events))
        .route("/v1/socket", get(websocket::upgrade_connection))
        .route("/metrics", get(metrics::scrape_metrics))
        .merge(console::build_api_routes())
        .merge(mounted_service.authenticated_routes.clone().with_state::<Arc<WebState>>(()))
        .fallback(async || Error::new(StatusCode::NOT_FOUND, "no such route"))
        .layer(DefaultBodyLimit::max(rest::MAX_BODY_BYTES))
        .layer(from_fn_with_state(Arc::new(authenticator), authenticate_request))
        .route(READINESS_PATH, get(report_readiness))
        .merge(mounted_service.public_routes.clone().with_state::<Arc<WebState>>(()))
        .layer(from_fn_with_state(Arc::new(cors_policy), auth::apply_cors_policy))
        .merge(console::build_asset_routes())
        .with_state(web)
}

#[derive(Deserialize)]
struct TokenParameter {
    token: Option<String>,
}

/// Middleware that attaches an [`auth::AuthContext`] to the request, or rejects the request.
async fn authenticate_request(
    State(authenticator): State<Arc<Authenticator>>,
    Extension(connection): Extension<Arc<ConnectionState>>,
    mut request: Request,
    next: Next,
) -> Result<Response, Error> {
    let Query(TokenParameter { token }) = Query::try_from_uri(request.uri())?;
    let header = request.headers().get(AUTHORIZATION).map_or(&[][..], |value| value.as_bytes());
    let auth = match authenticator
        .authenticate(&connection.login_source, header, token.as_deref())
        .await
    {
        Ok(auth) => auth.with_shutdown(connection.shutdown.clone()),
        Err(error) => return Ok(sse::build_error_response(error, request.headers())),
    };
    request.extensions_mut().insert(auth);
    Ok(next.run(request).await)
}

/// Handles `/readyz`. It needs no credentials, because it reveals nothing about the data.
async fn report_readiness(State(web): State<Arc<WebState>>) -> (StatusCode, String) {
    match web.check_readiness().await {
        Ok(()) => (StatusCode::OK, "ready\n".into()),
        Err(error) => (error.status, error.message + "\n"),
    }
}
