//! `/v1/tokens`: issues a read-only token for specific streams.

use std::sync::Arc;

use axum::extract::State;
use axum::extract::rejection::JsonRejection;
use axum::http::StatusCode;
use axum::{Extension, Json};
use braid_router::Permission;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::auth::{AuthContext, TOKENS_DISABLED_MESSAGE};
use crate::error::Error;
use crate::state::WebState;

const MAX_TTL_S: u64 = 30 * 24 * 3600;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TokenParams {
    streams: Vec<String>,
    ttl_seconds: u64,
}

pub async fn issue_token(
    State(web): State<Arc<WebState>>,
    Extension(auth): Extension<AuthContext>,
    params: Result<Json<TokenParams>, JsonRejection>,
) -> Result<(StatusCode, Json<Value>), Error> {
    auth.caller.require_permission(Permission::Admin)?;
    let key =
        web.token_key.as_ref().ok_or(Error::new(StatusCode::CONFLICT, TOKENS_DISABLED_MESSAGE))?;
    let Json(TokenParams { streams, ttl_seconds }) = params?;
    if streams.is_empty() || !(1..=MAX_TTL_S).contains(&ttl_seconds) {
        let message =
            format!("streams must not be empty, and ttl_seconds must be 1 to {MAX_TTL_S}");
        return Err(Error::bad_request(message));
    }
    streams.iter().try_for_each(|stream| auth.authorize_read(stream).map(drop))?;
    let (token, expires) = key.issue_token(&streams, ttl_seconds, auth.caller.user_id())?;
    Ok((StatusCode::CREATED, Json(json!({ "token": token, "expires": expires }))))
}
