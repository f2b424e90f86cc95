//! The web console: static assets, which are public, and the JSON API, which requires credentials.
//!
//! The routes under `/console/api` are internal to the console, and change together with it.

mod cluster;
mod groups;
mod streams;

use std::sync::Arc;

use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::routing::get;
use braid_protocol::{DATABASE_COUNT, Key};
use serde::Deserialize;

use crate::names;
use crate::state::WebState;

/// Requires Trusted Types and allows no policy, so the browser never parses a string as HTML.
const CSP_HEADER_VALUE: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";
const CSS_TYPE: &str = "text/css; charset=utf-8";
const JAVASCRIPT_TYPE: &str = "text/javascript; charset=utf-8";

macro_rules! asset {
    ($name:literal, $kind:expr) => {
        (concat!("/console/", $name), $kind, include_str!(concat!("assets/", $name)))
    };
}

/// The path, content type and contents of each asset.
const ASSETS: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("assets/index.html")),
    asset!("page.css", CSS_TYPE),
    asset!("lists.css", CSS_TYPE),
    asset!("figures.css", CSS_TYPE),
    asset!("icon.svg", "image/svg+xml"),
    asset!("api.js", JAVASCRIPT_TYPE),
    asset!("chart.js", JAVASCRIPT_TYPE),
    asset!("cluster.js", JAVASCRIPT_TYPE),
    asset!("dom.js", JAVASCRIPT_TYPE),
    asset!("format.js", JAVASCRIPT_TYPE),
    asset!("group.js", JAVASCRIPT_TYPE),
    asset!("main.js", JAVASCRIPT_TYPE),
    asset!("overview.js", JAVASCRIPT_TYPE),
    asset!("ring.js", JAVASCRIPT_TYPE),
    asset!("stream.js", JAVASCRIPT_TYPE),
    asset!("tail.js", JAVASCRIPT_TYPE),
];

/// Assets contain no data, so they skip the origin check. The console needs no other exemption: a
/// browser sends `Origin` when it loads a module, but not in a same-origin GET.
pub fn build_asset_routes() -> axum::Router<Arc<WebState>> {
    ASSETS.iter().fold(axum::Router::new(), |routes, &(path, content_type, text)| {
        let headers = [
            (CONTENT_TYPE, content_type),
            (CONTENT_SECURITY_POLICY, CSP_HEADER_VALUE),
            (CACHE_CONTROL, "no-cache"),
            (REFERRER_POLICY, "no-referrer"),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        ];
        routes.route(path, get((headers, text)))
    })
}

pub fn build_api_routes() -> axum::Router<Arc<WebState>> {
    axum::Router::new()
        .route("/console/api/cluster", get(cluster::get_status))
        .route("/console/api/streams", get(streams::list_streams))
        .route("/console/api/stream", get(streams::get_stream))
        .route("/console/api/tail", get(streams::get_tail))
        .route("/console/api/groups", get(groups::list_groups))
        .route("/console/api/group", get(groups::get_group))
}

/// The query parameters that identify a stream.
#[derive(Deserialize)]
struct StreamQuery {
    #[serde(default)]
    db: DatabaseIndex,
    key: String,
}

impl StreamQuery {
    fn to_key(&self) -> Key {
        Key::new(self.db.0, names::decode_name(&self.key))
    }
}

#[derive(Default, Deserialize)]
#[serde(try_from = "u8")]
struct DatabaseIndex(u8);

impl TryFrom<u8> for DatabaseIndex {
    type Error = String;

    fn try_from(db: u8) -> Result<Self, String> {
        (db < DATABASE_COUNT)
            .then_some(Self(db))
            .ok_or(format!("db must be below {DATABASE_COUNT}"))
    }
}
