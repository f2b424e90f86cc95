//! The JSON routes under `/v1`, which append and read entries and issue tokens.

mod bodies;
mod entries;
mod tokens;

use std::sync::Arc;

use axum::middleware::from_fn_with_state;
use axum::routing::post;

pub use self::bodies::{BODY_READ_TIMEOUT, MAX_BODY_BYTES, OUT_OF_MEMORY_MESSAGE};
use crate::state::WebState;

pub fn build_routes(web: &Arc<WebState>) -> axum::Router<Arc<WebState>> {
    let create_body_layer = || from_fn_with_state(web.clone(), bodies::buffer_request_body);
    axum::Router::new()
        .route(
            "/v1/streams/{key}/entries",
            post(entries::append_entry).route_layer(create_body_layer()).get(entries::list_entries),
        )
        .route("/v1/tokens", post(tokens::issue_token).route_layer(create_body_layer()))
}
