//! `/metrics`, in Prometheus's text format.
//!
//! Counters that the node updates are in the global recorder. Cluster and stream metrics are
//! collected per scrape into a temporary recorder, so deleted objects leave no stale series.

mod cluster;
mod help;
mod process;
mod streams;

use std::sync::Arc;

use axum::Extension;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use metrics_exporter_prometheus::PrometheusBuilder;
use serde::Deserialize;

pub use self::process::install_metrics_recorder;
use self::streams::StreamListing;
use crate::auth::AuthContext;
use crate::error::Error;
use crate::state::WebState;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MetricsQuery {
    /// A glob pattern for stream names. An empty pattern omits stream metrics.
    streams: Option<String>,
}

pub async fn scrape_metrics(
    State(web): State<Arc<WebState>>,
    Extension(auth): Extension<AuthContext>,
    query: Result<Query<MetricsQuery>, QueryRejection>,
) -> Result<impl IntoResponse, Error> {
    let router = web.get_router(&auth)?;
    let status = router.get_status().await?;
    let listing = match query?.0.streams {
        Some(pattern) if pattern.is_empty() => None,
        pattern => Some(StreamListing::collect(&router, pattern.map(Into::into)).await),
    };
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || {
        help::describe_metrics();
        cluster::record_cluster_metrics(&status);
        listing.iter().for_each(StreamListing::record_metrics);
    });
    let text = recorder.handle().render() + &process::render_metrics();
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}
