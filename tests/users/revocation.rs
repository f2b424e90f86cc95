//! Tests that revoking a user ends access through its tokens, and on nodes that are partitioned.

use std::time::Duration;

use braid_harness::{Node, wait_until};
use tokio::time::{Instant, sleep, timeout};

use super::{PASSWORD, encode_basic_auth, log_in, start_authenticated_cluster, try_log_in};
use crate::fixture::{self, assert_contains_all};
use crate::web::websocket::WebSocketClient;
use crate::web::{JSON_CONTENT_TYPE, assert_http_error, open_event_stream, send_json_request};

const CREATE_USER: &str = "ACL SETUSER ada on >pw ~s +@read +@admin";
/// Longer than the documented catalog lease of 8 s.
const LEASE_EXPIRY_DELAY: Duration = Duration::from_secs(9);

/// Returns the query string that carries a new token for the stream `s`.
async fn issue_token(node: &Node, user: &str, password: &str) -> String {
    let authorization = format!("Authorization: {}", encode_basic_auth(user, password));
    let body = r#"{"streams":["s"],"ttl_seconds":3600}"#;
    let (_, response) =
        send_json_request(node, "POST /v1/tokens", &[&authorization, JSON_CONTENT_TYPE], body)
            .await;
    format!("?token={}", response["token"].as_str().unwrap())
}

async fn read_page(node: &Node, token_query: &str) -> (u16, serde_json::Value) {
    send_json_request(node, &format!("GET /v1/streams/s/entries{token_query}"), &[], "").await
}

#[tokio::test]
async fn token_is_revoked_when_issuer_is_deleted_or_loses_permission() {
    let cluster = start_authenticated_cluster(3).await;
    let (mut admin, node) = (log_in(&cluster.nodes[0], PASSWORD).await, &cluster.nodes[1]);
    let default_token = issue_token(node, "default", PASSWORD).await;
    for (change, expected_status) in [
        ("SETUSER ada -@admin", 401),
        ("SETUSER ada -@read", 403),
        ("SETUSER ada resetkeys", 403),
        ("SETUSER ada off", 401),
        ("DELUSER ada", 401),
    ] {
        admin.run_command(CREATE_USER).await.unwrap();
        let token = issue_token(&cluster.nodes[0], "ada", "pw").await;
        let (events, _) = open_event_stream(node, "s", &token, &[]).await;
        let mut socket = WebSocketClient::open(node, &token).await;

        admin.run_command(&format!("ACL {change}")).await.unwrap();
        assert_http_error(read_page(node, &token).await, expected_status, "token issuer");
        assert_eq!(events.read_body().await.unwrap(), "");
        assert_eq!(socket.receive_message().await, "the user has been changed");
        if change.starts_with("DELUSER") {
            admin.run_command(CREATE_USER).await.unwrap();
            assert_http_error(read_page(node, &token).await, 401, "token issuer");
        }
    }
    let token = issue_token(node, "ada", "pw").await;
    admin.run_command("ACL SETUSER ada >rotated <pw").await.unwrap();
    for token in [token, default_token] {
        assert_eq!(read_page(node, &token).await.0, 200);
    }
}

#[tokio::test]
async fn nodes_and_edges_reject_users_only_when_partitioned_from_catalog() {
    let mut cluster = start_authenticated_cluster(3).await;
    let edge = fixture::start_edge(&cluster, 9, &["--password-file=password"]).await;
    log_in(&edge, PASSWORD).await.run_command(CREATE_USER).await.unwrap();
    let log = cluster.nodes[0].read_log();
    let (before_last_election, _) = log.rsplit_once(" leads the catalog").unwrap();
    let leader_id: usize = before_last_election.rsplit_once(' ').unwrap().1.parse().unwrap();
    let [leader, follower, survivor] = [2, 0, 1].map(|offset| (leader_id + offset) % 3);
    let token = issue_token(&cluster.nodes[survivor], "ada", "pw").await;
    let mut socket = WebSocketClient::open(&cluster.nodes[survivor], &token).await;
    let mut clients =
        [log_in(&cluster.nodes[survivor], "ada pw").await, log_in(&edge, "ada pw").await];

    cluster.nodes[leader].pause().unwrap();
    let paused_at = Instant::now();
    while paused_at.elapsed() < LEASE_EXPIRY_DELAY {
        sleep(Duration::from_millis(250)).await;
        for client in &mut clients {
            client.run_command("XLEN s").await.unwrap();
        }
    }

    cluster.nodes[follower].pause().unwrap();
    for mut client in clients {
        let read_result = timeout(2 * LEASE_EXPIRY_DELAY, client.read_reply())
            .await
            .expect("the connection stayed open");
        assert_contains_all(&read_result.unwrap_err().to_string(), &["closed"]);
    }
    assert_eq!(socket.receive_message().await, "this node cannot reach the catalog");
    let node = &cluster.nodes[survivor];
    let (node_login, edge_login, page) = tokio::join!(
        try_log_in(node, "ada pw"),
        try_log_in(&edge, "ada pw"),
        read_page(node, &token)
    );
    for error in [node_login, edge_login].map(|login| login.err().unwrap()) {
        assert_contains_all(&format!("{error:#}"), &["TRYAGAIN", "cannot reach the catalog"]);
    }
    assert_http_error(page, 503, "cannot reach the catalog");
    log_in(&edge, PASSWORD).await;

    cluster.nodes[follower].resume().unwrap();
    wait_until("a login", async || Ok(try_log_in(&edge, "ada pw").await.ok())).await.unwrap();
}
