//! Tests of origin checks and read-only tokens.
use std::fs;

use braid_harness::HttpConnection;
use serde_json::json;

use super::websocket::WebSocketClient;
use super::{JSON_CONTENT_TYPE, assert_http_error, open_event_stream, send_json_request};
use crate::fixture::{self, assert_contains_all, get_startup_error};

const ENTRY_BODY: &str = r#"{"fields":{"f":"v"}}"#;
const TOKEN_SECRET: &str = "0123456789abcdef0123456789abcdef";
/// Signed by PyJWT with [`TOKEN_SECRET`], for the stream `s`. Expires in the year 2100.
const PYJWT_TOKEN: &str = "eyJhbGciOiJIUzI1NiIsInR5cCI6IkpXVCJ9.eyJzdHJlYW1zIjpbInMiXSwiZXhwIjo0MTAyNDQ0ODAwfQ.k0s90CB7OCOvCrB2Chaa8Y8ZAHrwvw_-e3JLB0cx8NU";

#[tokio::test]
async fn cross_origin_requests_are_rejected_without_allowed_origins() {
    let cluster = fixture::start_cluster(1, &["--allow-origin", ""]).await;
    let node = &cluster.nodes[0];
    let requests = ["GET /v1/streams/s/events", "GET /v1/streams/s/entries", "GET /v1/socket"];
    for request in requests.iter().chain(&["POST /v1/streams/s/entries", "OPTIONS /v1/tokens"]) {
        for origin in ["Origin: http://site.example", "Origin: null", "Origin: http://localhost:1"]
        {
            assert_http_error(
                send_json_request(node, request, &[origin, JSON_CONTENT_TYPE], ENTRY_BODY).await,
                403,
                "--allow-origin",
            );
        }
        for host in ["Host: site.example", "Host: localhost.site.example:6380", "Host: 0.0.0.0"] {
            assert_http_error(
                send_json_request(node, request, &[host, JSON_CONTENT_TYPE], ENTRY_BODY).await,
                403,
                "localhost",
            );
        }
    }
    for host in ["Host: localhost:6380", "Host: [::1]:6380"] {
        assert_eq!(send_json_request(node, requests[1], &[host], "").await.1["entries"], json!([]));
    }
}

#[tokio::test]
async fn token_grants_read_access_from_allowed_origin_until_expiry() {
    let flags =
        "--password-file pw --token-secret-file key --allow-origin HTTPS://App.example:443/";
    let mut cluster = fixture::configure_cluster(1, &flags.split(' ').collect::<Vec<_>>()).await;
    fs::write(cluster.sandbox.path().join("pw"), "hunter2").unwrap();
    fs::write(cluster.sandbox.path().join("key"), "short").unwrap();
    assert_contains_all(
        &get_startup_error(&mut cluster.nodes[0]).await,
        &["--token-secret-file", "32"],
    );
    fs::write(cluster.sandbox.path().join("key"), TOKEN_SECRET).unwrap();
    cluster.start_all().await.unwrap();
    let (node, origin) = (&cluster.nodes[0], "Origin: https://app.example");

    let preflight = HttpConnection::send_request(
        node.http_address,
        "OPTIONS /v1/streams/s/events",
        &[origin],
        "",
    )
    .await
    .unwrap();
    assert_eq!(preflight.status, 204);
    let bearer = format!("Authorization: Bearer {PYJWT_TOKEN}");
    let (events, _) = open_event_stream(node, "s", "", &[origin, &bearer]).await;
    assert_eq!(events.get_header("access-control-allow-origin"), Some("https://app.example"));
    let send_with_token = async |request| {
        send_json_request(node, request, &[&bearer, JSON_CONTENT_TYPE], ENTRY_BODY).await
    };
    assert_eq!(send_with_token("GET /v1/streams/s/entries").await.0, 200);
    assert_http_error(
        send_with_token("GET /v1/streams/t/entries").await,
        403,
        "outside the token scope",
    );
    assert_http_error(
        send_with_token("GET /v1/streams/t/events").await,
        403,
        "outside the token scope",
    );
    assert_http_error(send_with_token("POST /v1/streams/s/entries").await, 403, "only read");
    assert_http_error(send_with_token("POST /v1/tokens").await, 403, "only read");
    let (signing_input, _) = PYJWT_TOKEN.rsplit_once('.').unwrap();
    for forged_token in
        [format!("{signing_input}."), PYJWT_TOKEN.replacen(".e", ".f", 1), "hunter2".into()]
    {
        let request = format!("GET /v1/streams/s/entries?token={forged_token}");
        assert_http_error(send_json_request(node, &request, &[], "").await, 401, "signed");
    }
    let mut socket = WebSocketClient::open(node, &format!("?token={PYJWT_TOKEN}")).await;
    assert_eq!(
        socket.send_request(json!({"type": "subscribe", "stream": "t"})).await["status"],
        403
    );

    let token_request = r#"{"streams":["t"],"ttl_seconds":8}"#;
    let (_, response) = send_json_request(
        node,
        "POST /v1/tokens",
        &["Authorization: Bearer hunter2", JSON_CONTENT_TYPE],
        token_request,
    )
    .await;
    let query = format!("?token={}", response["token"].as_str().unwrap());
    let ((events, _), mut socket) = tokio::join!(
        open_event_stream(node, "t", &query, &[]),
        WebSocketClient::open(node, &query)
    );
    assert_eq!(socket.receive_message().await, "the token has expired");
    assert_eq!(events.read_body().await.unwrap(), "");
    assert_http_error(
        send_json_request(node, &format!("GET /v1/streams/t/events{query}"), &[], "").await,
        401,
        "expired",
    );
}

#[tokio::test]
async fn startup_fails_on_malformed_or_unauthenticated_wildcard_origin() {
    let mut cluster = fixture::configure_cluster(1, &[]).await;
    for (origin, expected_error) in
        [("*", "--password-file"), ("app.example", "SCHEME://"), ("https://a/b", "no path")]
    {
        cluster.nodes[0].args = vec!["--allow-origin".into(), origin.into()];
        assert_contains_all(&get_startup_error(&mut cluster.nodes[0]).await, &[expected_error]);
    }
}
