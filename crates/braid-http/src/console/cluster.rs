//! The console API for nodes and shards.

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use serde_json::{Value, json};

use crate::auth::AuthContext;
use crate::error::Error;
use crate::state::WebState;

pub async fn get_status(
    State(web): State<Arc<WebState>>,
    Extension(auth): Extension<AuthContext>,
) -> Result<Json<Value>, Error> {
    let status = web.get_router(&auth)?.get_status().await?;
    let nodes = status.nodes.iter().map(|node| {
        json!({
            "id": node.id,
            "address": node.peer_address,
            "reachable": node.is_reachable,
            "zone": node.zone,
            "state": node.state.as_str(),
        })
    });
    let shards = status.shards.iter().map(|shard| {
        let replicas = shard.replicas.iter().map(|(node, lag)| json!({ "node": node, "lag": lag }));
        json!({
            "id": shard.id,
            "leader": shard.leader,
            "term": shard.term,
            "replicas": Vec::from_iter(replicas),
        })
    });
    Ok(Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "thisNode": status.this_node,
        "nodes": Vec::from_iter(nodes),
        "shards": Vec::from_iter(shards),
        "rebalancing": status.rebalancing.as_ref().map(|it| &it.activity),
    })))
}
