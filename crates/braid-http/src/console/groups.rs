//! The console API for consumer groups, their consumers and their pending entries.

use std::cmp::Reverse;
use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::{Extension, Json};
use braid_router::GroupSummary;
use serde::Deserialize;
use serde_json::{Value, json};

use super::StreamQuery;
use crate::auth::AuthContext;
use crate::error::Error;
use crate::json::Id;
use crate::names;
use crate::state::WebState;

const GROUPS_PER_PAGE: usize = 50;
/// The maximum number of consumers, and of pending entries, in a response.
const MAX_ROWS: usize = 50;

#[derive(Deserialize)]
pub struct PageQuery {
    after: Option<String>,
}

pub async fn list_groups(
    State(web): State<Arc<WebState>>,
    Extension(auth): Extension<AuthContext>,
    stream_query: Result<Query<StreamQuery>, QueryRejection>,
    page_query: Result<Query<PageQuery>, QueryRejection>,
) -> Result<Json<Value>, Error> {
    let (router, after) =
        (web.get_router(&auth)?, page_query?.after.as_deref().map(names::decode_name));
    let page = router.list_groups(&stream_query?.to_key(), after, GROUPS_PER_PAGE).await?;
    let next = page.next_cursor.as_deref().map(names::encode_name);
    Ok(Json(
        json!({ "groups": Vec::from_iter(page.items.iter().map(serialize_summary)), "next": next }),
    ))
}

fn serialize_summary(group: &GroupSummary) -> Value {
    let dead_letter = (group.dead_letter.as_ref())
        .map(|key| json!({ "db": key.db, "key": names::encode_name(&key.name) }));
    json!({
        "name": names::encode_name(&group.name),
        "consumers": group.consumer_count,
        "pending": group.pending_count,
        "lastDelivered": Id(group.last_delivered),
        "lag": group.lag,
        "isLagExact": group.is_lag_exact,
        "deadLetter": dead_letter,
    })
}

#[derive(Deserialize)]
pub struct GroupQuery {
    group: String,
}

pub async fn get_group(
    State(web): State<Arc<WebState>>,
    Extension(auth): Extension<AuthContext>,
    stream_query: Result<Query<StreamQuery>, QueryRejection>,
    group_query: Result<Query<GroupQuery>, QueryRejection>,
) -> Result<Json<Value>, Error> {
    let (router, key, group) =
        (web.get_router(&auth)?, stream_query?.to_key(), names::decode_name(&group_query?.group));
    let overview = router.get_group_summary(&key, group.clone()).await?;
    let (mut consumers, pending) = tokio::try_join!(
        router.list_consumers(key.clone(), group.clone()),
        router.list_pending(key, group, None, MAX_ROWS)
    )?;
    consumers.sort_by_key(|consumer| Reverse(consumer.pending));
    let consumers = consumers.iter().take(MAX_ROWS).map(|consumer| {
        let name = names::encode_name(&consumer.name);
        json!({ "name": name, "pending": consumer.pending, "idleMs": consumer.idle_ms })
    });
    let pending = pending.iter().flat_map(|run| {
        run.ids.iter_ids().map(|id| {
            json!({
                "id": Id(id),
                "consumer": names::encode_name(&run.consumer),
                "idleMs": run.time_ms,
                "deliveries": run.delivery_count,
            })
        })
    });
    Ok(Json(json!({
        "group": serialize_summary(&overview),
        "consumers": Vec::from_iter(consumers),
        "pending": Vec::from_iter(pending),
    })))
}
