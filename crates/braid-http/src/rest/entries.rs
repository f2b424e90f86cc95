//! `/v1/streams/{key}/entries`: appends one entry, or returns a page of entries.

use std::sync::Arc;

use axum::extract::rejection::{JsonRejection, PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use braid_protocol::command::{AddOptions, Idempotency, NewId};
use braid_protocol::{BatchBuilder, Key};
use braid_router::Append;
use braid_router::operations::RangeQuery;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::bodies::{self, MemoryWait};
use crate::auth::AuthContext;
use crate::error::Error;
use crate::json::{self, Id, NewFields};
use crate::state::WebState;

const DEFAULT_COUNT: usize = 100;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewEntry {
    fields: NewFields,
    id: Option<Id>,
    idempotency: Option<IdempotencyParams>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct IdempotencyParams {
    producer: String,
    key: String,
}

pub async fn append_entry(
    State(web): State<Arc<WebState>>,
    Extension(auth): Extension<AuthContext>,
    Extension(MemoryWait(memory_wait)): Extension<MemoryWait>,
    stream: Result<Path<String>, PathRejection>,
    entry: Result<Json<NewEntry>, JsonRejection>,
) -> Result<Response, Error> {
    let (key, Json(NewEntry { fields, id, idempotency })) = (Key::new(0, stream?.0), entry?);
    let is_invalid = |params: &IdempotencyParams| {
        id.is_some() || params.producer.is_empty() || params.key.is_empty()
    };
    if idempotency.as_ref().is_some_and(is_invalid) {
        return Err(Error::bad_request(
            "idempotency requires a non-empty producer and key, and no id",
        ));
    }
    let options = AddOptions {
        id: id.map_or(NewId::Auto, |Id(id)| NewId::Exact(id)),
        idempotency: idempotency
            .map(|it| Box::new(Idempotency { producer: it.producer.into(), key: it.key.into() })),
        ..AddOptions::default()
    };
    let mut entries = BatchBuilder::default();
    entries.push(fields.0.iter().map(Vec::as_slice));
    let deadline = web.request_timeout.new_deadline() - memory_wait;
    let ids = web.get_router(&auth)?.append(Append { key, options, entries }, deadline).await?;
    Ok((StatusCode::CREATED, Json(json!({ "id": Id(ids.first) }))).into_response())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EntriesQuery {
    after: Option<Id>,
    before: Option<Id>,
    count: Option<usize>,
    order: Option<SortOrder>,
    #[serde(rename = "token")]
    _token: Option<IgnoredAny>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum SortOrder {
    Asc,
    Desc,
}

pub async fn list_entries(
    State(web): State<Arc<WebState>>,
    Extension(auth): Extension<AuthContext>,
    stream: Result<Path<String>, PathRejection>,
    query: Result<Query<EntriesQuery>, QueryRejection>,
) -> Result<Response, Error> {
    let (key, Query(query)) = (auth.authorize_read(&stream?)?, query?);
    let range = RangeQuery {
        after: query.after.map(|Id(id)| id),
        before: query.before.map(|Id(id)| id),
        count: query.count.unwrap_or(DEFAULT_COUNT),
        is_descending: query.order == Some(SortOrder::Desc),
    };
    let page = web.get_router(&auth)?.read_range(key, range).await?;
    let (mut text, mut entry_count, mut last_id) = (br#"{"entries":"#.to_vec(), 0, None);
    braid_json::write_array(&mut text, page.iter(), |out, (id, fields)| {
        out.push(b'{');
        json::write_entry_members(out, id, fields);
        out.push(b'}');
        (entry_count, last_id) = (entry_count + 1, Some(Id(id)));
    });
    // The exclusive bound for the next page, or null on the last page.
    let next = json!(last_id.filter(|_| page.has_more_than(entry_count)));
    text.extend_from_slice(format!(r#","next":{next}}}"#).as_bytes());
    bodies::build_json_response(&web, text)
}
