//! Tests of SIGTERM with HTTP, gRPC and WebSocket clients: every stored append is acknowledged.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::net::SocketAddr;

use braid_api::v1::braid_client::BraidClient;
use braid_harness::{HttpConnection, Node, wait_until};
use futures_util::future::join_all;
use futures_util::stream;
use serde_json::Value;
use tonic::transport::Channel;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::grpc::{build_append_request, create_channel, create_stub, read_stored_rows};
use crate::web::websocket::WebSocketClient;
use crate::{fixture, web};

/// Bounds each client's loop, in case the node never stops.
const MAX_APPENDS: usize = 20_000;

/// The entry IDs that were acknowledged to clients.
type AcknowledgedIds = RefCell<BTreeSet<String>>;

async fn append_over_http(address: SocketAddr, acknowledged_ids: &AcknowledgedIds) -> Option<()> {
    for _ in 0..MAX_APPENDS {
        let (request, body) = ("POST /v1/streams/s/entries", r#"{"fields":{"v":"http"}}"#);
        let response =
            HttpConnection::send_request(address, request, &[web::JSON_CONTENT_TYPE], body)
                .await
                .ok()?;
        let reply: Value = serde_json::from_str(&response.read_body().await.ok()?).ok()?;
        acknowledged_ids.borrow_mut().insert(reply["id"].as_str()?.into());
    }
    None
}

async fn append_over_grpc(
    mut api: BraidClient<Channel>,
    acknowledged_ids: &AcknowledgedIds,
) -> Option<()> {
    for _ in 0..MAX_APPENDS {
        let ids = api.append(build_append_request("s", &["unary"])).await.ok()?.into_inner().ids;
        acknowledged_ids.borrow_mut().extend(ids);
    }
    None
}

async fn append_over_stream(
    mut api: BraidClient<Channel>,
    acknowledged_ids: &AcknowledgedIds,
) -> Option<()> {
    // Large enough that flow control keeps input unread until the node stops.
    let requests = stream::iter(std::iter::repeat_n(
        build_append_request("s", &["v".repeat(8192)]),
        MAX_APPENDS,
    ));
    let mut responses = api.append_stream(requests).await.ok()?.into_inner();
    loop {
        let ids = responses.message().await.ok()??.ids;
        acknowledged_ids.borrow_mut().extend(ids);
    }
}

async fn terminate_under_load(node: &mut Node, acknowledged_ids: &AcknowledgedIds) {
    let (address, unary_api, streaming_api) =
        (node.http_address, create_stub(node), create_stub(node));
    let target_count = acknowledged_ids.borrow().len() + 500;
    let termination = async {
        let is_loaded =
            async || Ok((acknowledged_ids.borrow().len() >= target_count).then_some(()));
        wait_until("the first appends", is_loaded).await.unwrap();
        assert!(node.terminate().await.unwrap().success());
    };
    tokio::join!(
        join_all((0..32).map(|_| append_over_http(address, acknowledged_ids))),
        join_all((0..8).map(|_| append_over_grpc(unary_api.clone(), acknowledged_ids))),
        append_over_stream(streaming_api, acknowledged_ids),
        termination,
    );
}

#[tokio::test]
async fn sigterm_acknowledges_every_stored_append_on_edges_and_nodes() {
    let mut cluster = fixture::start_cluster(3, &[]).await;
    let mut edge = fixture::start_edge(&cluster, 9, &[]).await;
    let mut reader = cluster.nodes[0].connect().await.unwrap();
    let acknowledged_ids = AcknowledgedIds::default();
    for node in [&mut edge, &mut cluster.nodes[1]] {
        terminate_under_load(node, &acknowledged_ids).await;
        let stored_ids =
            read_stored_rows(&mut reader, "s").await.into_iter().map(|(id, _)| id).collect();
        let mismatch_count = acknowledged_ids.borrow().symmetric_difference(&stored_ids).count();
        assert_eq!(mismatch_count, 0, "entries were stored but not acknowledged, or the reverse");
    }
}

#[tokio::test]
async fn sigterm_closes_live_readers_and_health_watches_cleanly() {
    let mut cluster = fixture::start_cluster(1, &[]).await;
    let node = &mut cluster.nodes[0];
    let (events, _) = web::open_event_stream(node, "s", "", &[]).await;
    let mut socket = WebSocketClient::open(node, "").await;
    let watch = HealthClient::new(create_channel(node)).watch(HealthCheckRequest::default()).await;
    let mut health = watch.unwrap().into_inner();
    assert_eq!(health.message().await.unwrap().unwrap().status(), ServingStatus::Serving);

    assert!(node.terminate().await.unwrap().success());
    assert_eq!(socket.receive_message().await, "draining");
    assert_eq!(events.read_body().await.unwrap(), "");
    assert_eq!(health.message().await.unwrap().unwrap().status(), ServingStatus::NotServing);
    assert!(!node.read_log().contains("WARN"), "{}", node.read_log());
}
