//! Tests of the HTTP front end.

mod access;
mod entries;
mod events;
pub mod metrics;
pub mod websocket;

use braid_harness::{HttpConnection, Node};
use serde_json::Value;

pub const JSON_CONTENT_TYPE: &str = "Content-Type: application/json";

pub async fn send_json_request(
    node: &Node,
    request: &str,
    headers: &[&str],
    body: &str,
) -> (u16, Value) {
    let response =
        HttpConnection::send_request(node.http_address, request, headers, body).await.unwrap();
    (response.status, serde_json::from_str(&response.read_body().await.unwrap()).unwrap())
}

/// Opens the server-sent events of `stream`. Returns the response and the ID that it starts after.
pub async fn open_event_stream(
    node: &Node,
    stream: &str,
    query: &str,
    headers: &[&str],
) -> (HttpConnection, String) {
    let request = format!("GET /v1/streams/{stream}/events{query}");
    let mut events =
        HttpConnection::send_request(node.http_address, &request, headers, "").await.unwrap();
    assert_eq!(
        (events.status, events.get_header("content-type")),
        (200, Some("text/event-stream"))
    );
    let start_id = events.read_event().await.unwrap().id;
    (events, start_id)
}

#[track_caller]
pub fn assert_http_error((status, body): (u16, Value), expected_status: u16, expected_error: &str) {
    assert!(
        status == expected_status && body["error"].as_str().unwrap().contains(expected_error),
        "{status} {body}"
    );
}
