//! CORS and `Host` checks: rejects cross-origin requests unless their origin is allowed.

use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_MAX_AGE, CACHE_CONTROL, HOST, ORIGIN, VARY, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::error::Error;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    Any,
    /// Matches nothing. Parsed from an empty item, such as an empty environment variable.
    Empty,
    /// In the form that browsers send: lowercase, with no path and no default port.
    Exact(String),
}

#[derive(Debug, thiserror::Error)]
#[error("expected SCHEME://HOST[:PORT] with no path, such as https://example.com, or *")]
pub struct ParseOriginError;

impl FromStr for Origin {
    type Err = ParseOriginError;

    fn from_str(text: &str) -> Result<Self, ParseOriginError> {
        let text = text.trim().to_ascii_lowercase();
        match &*text {
            "*" => return Ok(Self::Any),
            "" => return Ok(Self::Empty),
            _ => {}
        }
        let uri: Uri = text.parse().map_err(|_| ParseOriginError)?;
        let (scheme, host) = uri.scheme_str().zip(uri.host()).ok_or(ParseOriginError)?;
        if uri.path() != "/" || text.contains(['*', '@', '?', '#']) {
            return Err(ParseOriginError);
        }
        Ok(Self::Exact(match (scheme, uri.port_u16()) {
            (_, None) | ("http", Some(80)) | ("https", Some(443)) => format!("{scheme}://{host}"),
            (_, Some(port)) => format!("{scheme}://{host}:{port}"),
        }))
    }
}

pub struct CorsPolicy {
    /// The origins that may send cross-origin requests.
    pub origins: Vec<Origin>,
    /// Set if the node has no password.
    pub requires_loopback_host: bool,
}

pub async fn apply_cors_policy(
    State(policy): State<Arc<CorsPolicy>>,
    request: Request,
    next: Next,
) -> Response {
    let origin = request.headers().get(ORIGIN).cloned();
    if let Err(error) = check_origin_and_host(&policy, origin.as_ref(), request.headers().get(HOST))
    {
        return error.into_response();
    }
    let mut response = if origin.is_some() && request.method() == Method::OPTIONS {
        let preflight_headers = [
            (ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"),
            (ACCESS_CONTROL_ALLOW_HEADERS, "authorization, content-type, last-event-id"),
            (ACCESS_CONTROL_MAX_AGE, "600"),
        ];
        (StatusCode::NO_CONTENT, preflight_headers).into_response()
    } else {
        next.run(request).await
    };
    let headers = response.headers_mut();
    headers.extend(origin.map(|origin| (ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
    for (name, value) in
        [(VARY, "origin"), (CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff")]
    {
        headers.insert(name, HeaderValue::from_static(value));
    }
    response
}

fn check_origin_and_host(
    policy: &CorsPolicy,
    origin: Option<&HeaderValue>,
    host: Option<&HeaderValue>,
) -> Result<(), Error> {
    let is_allowed = |origin: &HeaderValue| {
        policy.origins.iter().any(|allowed_origin| match allowed_origin {
            Origin::Any => true,
            Origin::Empty => false,
            Origin::Exact(allowed_origin) => origin == allowed_origin,
        })
    };
    if !origin.is_none_or(is_allowed) {
        return Err(Error::forbidden("this origin is not allowed; see --allow-origin"));
    }
    // DNS rebinding: a site can resolve its name to 127.0.0.1, so its pages send no `Origin`.
    if policy.requires_loopback_host && !host.is_none_or(is_loopback) {
        let message =
            "without --password-file, the Host header must be localhost or a loopback address";
        return Err(Error::forbidden(message));
    }
    Ok(())
}

fn is_loopback(host: &HeaderValue) -> bool {
    Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
        let host = authority.host();
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
        host.eq_ignore_ascii_case("localhost")
            || address.is_ok_and(|it| it.to_canonical().is_loopback())
    })
}
