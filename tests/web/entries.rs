//! Tests of appending and paging entries over HTTP.
use serde_json::json;

use super::{JSON_CONTENT_TYPE, assert_http_error, send_json_request};
use crate::fixture;

#[tokio::test]
async fn entries_round_trip_and_paginate_in_both_directions() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let node = &cluster.nodes[0];
    let post_entry = async |body| {
        send_json_request(node, "POST /v1/streams/s/entries", &[JSON_CONTENT_TYPE], body).await
    };
    let get_page = async |query| {
        send_json_request(node, &format!("GET /v1/streams/s/entries?{query}"), &[], "").await
    };
    assert_eq!(get_page("").await, (200, json!({"entries": [], "next": null})));
    assert_eq!(
        post_entry(r#"{"id":"1-0","fields":{"z":"1","a":"2","z":"3"}}"#).await,
        (201, json!({"id": "1-0"}))
    );
    post_entry(r#"{"id":"2-0","fields":[["b",{"base64":"/w=="}]]}"#).await;
    let idempotent_body = r#"{"fields":{"c":""},"idempotency":{"producer":"p","key":"k"}}"#;
    let third_response = post_entry(idempotent_body).await;
    assert_eq!(post_entry(idempotent_body).await, third_response);

    assert_http_error(post_entry(r#"{"fields":[]}"#).await, 422, "at least one field");
    assert_http_error(post_entry(r#"{"fields":{"a":1}}"#).await, 422, "must be a string");
    assert_http_error(
        post_entry(r#"{"fields":{"a":{"base64":"!"}}}"#).await,
        422,
        "invalid base64",
    );
    assert_http_error(
        post_entry(r#"{"fields":{"a":"b"},"id":"1"}"#).await,
        409,
        "equal or smaller",
    );
    assert_http_error(post_entry("{").await, 400, "EOF");
    assert_http_error(
        send_json_request(node, "POST /v1/streams/s/entries", &[], idempotent_body).await,
        415,
        "application/json",
    );
    assert_http_error(get_page("count=1001").await, 400, "between 1 and 1000");

    let first_entry = json!({"id": "1-0", "fields": [["z", "1"], ["a", "2"], ["z", "3"]]});
    let second_entry = json!({"id": "2-0", "fields": [["b", {"base64": "/w=="}]]});
    let last_entry = json!({"id": third_response.1["id"], "fields": [["c", ""]]});
    assert_eq!(
        get_page("count=2").await.1,
        json!({"entries": [first_entry, second_entry], "next": "2-0"})
    );
    assert_eq!(
        get_page("count=1&after=2-0").await.1,
        json!({"entries": [last_entry], "next": null})
    );
    assert_eq!(
        get_page("count=2&order=desc").await.1,
        json!({"entries": [last_entry, second_entry], "next": "2-0"})
    );
    assert_eq!(
        get_page("order=desc&before=2-0").await.1,
        json!({"entries": [first_entry], "next": null})
    );
    assert_eq!(get_page("before=0-0").await.1["entries"], json!([]));
}
