//! The console API for streams and their newest entries.

use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::{Extension, Json};
use braid_protocol::command::{Tail, TailSelection};
use braid_protocol::{EntryId, Fields};
use braid_router::StreamSummary;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{DatabaseIndex, StreamQuery};
use crate::auth::AuthContext;
use crate::error::Error;
use crate::json::Id;
use crate::names;
use crate::state::WebState;

const STREAMS_PER_PAGE: usize = 100;
/// A tail returns only the newest entries, so its cost is independent of the stream's write rate.
const MAX_TAIL_ENTRIES: u64 = 50;
const MAX_TAIL_BYTES: u64 = 256 << 10;
const MAX_FIELDS: usize = 32;
const MAX_STRING_BYTES: usize = 2048;

#[derive(Deserialize)]
pub struct PageQuery {
    #[serde(default)]
    db: DatabaseIndex,
    #[serde(default)]
    cursor: u64,
    pattern: Option<String>,
}

pub async fn list_streams(
    State(web): State<Arc<WebState>>,
    Extension(auth): Extension<AuthContext>,
    page_query: Result<Query<PageQuery>, QueryRejection>,
) -> Result<Json<Value>, Error> {
    let (router, Query(PageQuery { db, cursor, pattern })) = (web.get_router(&auth)?, page_query?);
    let page = router.list_streams(db.0, pattern.map(Into::into), cursor, STREAMS_PER_PAGE).await?;
    let streams = Vec::from_iter(page.items.iter().map(serialize_summary));
    Ok(Json(json!({ "streams": streams, "next": page.next_cursor })))
}

pub async fn get_stream(
    State(web): State<Arc<WebState>>,
    Extension(auth): Extension<AuthContext>,
    stream_query: Result<Query<StreamQuery>, QueryRejection>,
) -> Result<Json<Value>, Error> {
    let stream = web.get_router(&auth)?.get_stream_summary(&stream_query?.to_key()).await?;
    let partitions = stream.partitions.iter().map(|partition| {
        json!({
            "partition": partition.partition,
            "shard": partition.shard,
            "leader": partition.leader,
            "entries": partition.usage.entries,
            "bytes": partition.usage.bytes,
        })
    });
    Ok(Json(
        json!({ "stream": serialize_summary(&stream), "partitions": Vec::from_iter(partitions) }),
    ))
}

fn serialize_summary(stream: &StreamSummary) -> Value {
    json!({
        "name": names::encode_name(&stream.name),
        "length": stream.length,
        "bytes": stream.bytes,
        "added": stream.entries_added,
        "firstId": stream.first_id.map(Id),
        "lastId": stream.last_id.map(Id),
        "partitions": stream.partitions.len(),
        "groups": stream.group_count,
    })
}

#[derive(Deserialize)]
pub struct TailQuery {
    after: Option<Id>,
}

pub async fn get_tail(
    State(web): State<Arc<WebState>>,
    Extension(auth): Extension<AuthContext>,
    stream_query: Result<Query<StreamQuery>, QueryRejection>,
    tail_query: Result<Query<TailQuery>, QueryRejection>,
) -> Result<Json<Value>, Error> {
    let (router, after) =
        (web.get_router(&auth)?, tail_query?.after.map_or(EntryId::MIN, |it| it.0));
    let tail = Tail {
        after,
        selection: TailSelection::Newest,
        count: MAX_TAIL_ENTRIES,
        max_bytes: MAX_TAIL_BYTES,
    };
    let (info, entries) = router.read_stream_tail(stream_query?.to_key(), tail).await?;
    Ok(Json(json!({
        "entries": Vec::from_iter(entries.iter().map(|(id, fields)| serialize_entry(id, fields))),
        "hasSkipped": info.start > after,
        "lineage": info.lineage.map(|(object, rewinds)| format!("{object}.{rewinds}")),
    })))
}

fn serialize_entry(id: EntryId, fields: Fields<'_>) -> Value {
    let strings = fields.clone().take(2 * MAX_FIELDS).map(|bytes| {
        let ellipsis = if bytes.len() > MAX_STRING_BYTES { "…" } else { "" };
        names::encode_name(&bytes[..bytes.len().min(MAX_STRING_BYTES)]) + ellipsis
    });
    let hidden_field_count = (fields.count() / 2).saturating_sub(MAX_FIELDS);
    json!({ "id": Id(id), "strings": Vec::from_iter(strings), "hiddenFields": hidden_field_count })
}
