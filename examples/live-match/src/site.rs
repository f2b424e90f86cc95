//! The site's backend. It serves the page and issues its token. Entries do not pass through it.

use std::sync::Arc;

use anyhow::Result;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::STREAM;
use crate::api::ApiClient;

const TOKEN_TTL_SECONDS: u64 = 3600;

pub async fn serve_site(listener: TcpListener, api: Arc<ApiClient>) -> Result<()> {
    let routes = Router::new()
        .route("/", serve_static_file("text/html", include_str!("../page/index.html")))
        .route("/match.css", serve_static_file("text/css", include_str!("../page/match.css")))
        .route("/match.js", serve_static_file("text/javascript", include_str!("../page/match.js")))
        .route("/feed.js", serve_static_file("text/javascript", include_str!("../page/feed.js")))
        .route("/session", post(create_session))
        .with_state(api);
    Ok(axum::serve(listener, routes).await?)
}

fn serve_static_file(
    content_type: &'static str,
    contents: &'static str,
) -> MethodRouter<Arc<ApiClient>> {
    get(async move || ([(CONTENT_TYPE, format!("{content_type}; charset=utf-8"))], contents))
}

/// Issues a read-only token. A production site would authorize the visitor here.
async fn create_session(
    State(api): State<Arc<ApiClient>>,
) -> Result<Json<Value>, (StatusCode, String)> {
    let token_request = json!({ "streams": [STREAM], "ttl_seconds": TOKEN_TTL_SECONDS });
    let result = api.post_json("/v1/tokens", &token_request).await;
    let response = result.map_err(|error| (StatusCode::BAD_GATEWAY, error.to_string()))?;
    let nodes = Vec::from_iter(api.nodes.iter().map(|node| format!("http://{node}")));
    Ok(Json(json!({ "stream": STREAM, "nodes": nodes, "token": response["token"] })))
}
