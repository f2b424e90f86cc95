//! Tests every HTTP route and gRPC call with missing, invalid, insufficient and sufficient
//! credentials.

use std::collections::BTreeSet;

use braid_api::v1::braid_client::BraidClient;
use braid_api::v1::*;
use braid_harness::{HttpConnection, Node};
use futures_util::{SinkExt, StreamExt, stream};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tonic::transport::Channel;
use tonic::{Code, Request, Status};

use super::commands::{
    ANY_READER, KEY_READ_WRITERS, KEY_WRITERS, READER_OR_ADMIN, USERS, add_users,
};
use super::{PASSWORD, encode_basic_auth, split_words, start_authenticated_cluster};

/// The caller named `token` has a token for the stream `k`.
const KEY_READERS_OR_TOKEN: &str = "reader worker token";
const ENTRY_BODY: &str = r#"{"fields":{"f":"v"}}"#;
const TOKEN_REQUEST_BODY: &str = r#"{"streams":["k"],"ttl_seconds":600}"#;

const ROUTES: &[(&str, &str, &str)] = &[
    ("GET /v1/streams/k/events", "", KEY_READERS_OR_TOKEN),
    ("GET /v1/streams/k/entries", "", KEY_READERS_OR_TOKEN),
    ("POST /v1/streams/k/entries", ENTRY_BODY, KEY_WRITERS),
    // Requires both the admin and the read permission, which only the default user has.
    ("POST /v1/tokens", TOKEN_REQUEST_BODY, ""),
    ("GET /metrics", "", READER_OR_ADMIN),
    ("GET /console/api/cluster", "", READER_OR_ADMIN),
    ("GET /console/api/streams", "", ANY_READER),
    ("GET /console/api/stream?key=k", "", KEY_READERS_OR_TOKEN),
    ("GET /console/api/tail?key=k", "", KEY_READERS_OR_TOKEN),
    ("GET /console/api/groups?key=k", "", KEY_READERS_OR_TOKEN),
    ("GET /console/api/group?key=k&group=g", "", KEY_READERS_OR_TOKEN),
];

const GRPC_METHODS: &[(&str, &str)] = &[
    ("Append", KEY_WRITERS),
    ("AppendStream", KEY_WRITERS),
    ("OpenProducer", KEY_WRITERS),
    ("Range", KEY_READERS_OR_TOKEN),
    ("Subscribe", KEY_READERS_OR_TOKEN),
    ("ReadPartition", KEY_READERS_OR_TOKEN),
    ("CreateGroup", KEY_WRITERS),
    ("Consume", KEY_READ_WRITERS),
    ("Ack", KEY_READ_WRITERS),
    ("GetStreamSettings", KEY_READERS_OR_TOKEN),
    ("UpdateStreamSettings", KEY_READ_WRITERS),
    ("GetGroupSettings", KEY_READERS_OR_TOKEN),
    ("UpdateGroupSettings", KEY_READ_WRITERS),
    ("GetStream", KEY_READERS_OR_TOKEN),
    ("ListStreams", ANY_READER),
    ("ListGroups", KEY_READERS_OR_TOKEN),
    ("GetCluster", READER_OR_ADMIN),
];

#[derive(Debug, PartialEq)]
enum AccessResult {
    Unauthenticated,
    Denied,
    Allowed,
}

/// Creates the users, and returns each caller's name and `authorization` header value. A caller
/// with an empty name has invalid credentials.
async fn create_callers(node: &Node) -> Vec<(&'static str, String)> {
    add_users(node).await.run_command("XGROUP CREATE k g 0 MKSTREAM").await.unwrap();
    let default_credentials = format!("Bearer {PASSWORD}");
    let response = HttpConnection::send_request(
        node.http_address,
        "POST /v1/tokens",
        &[&format_auth_header(&default_credentials), JSON_CONTENT_TYPE],
        TOKEN_REQUEST_BODY,
    )
    .await;
    let response_body = response.unwrap().read_body().await.unwrap();
    let response_json: serde_json::Value = serde_json::from_str(&response_body).unwrap();
    let token = format!("Bearer {}", response_json["token"].as_str().unwrap());
    let forged_token = token.replacen(".e", ".f", 1);
    let invalid_credentials =
        ["", "Bearer wrong", "Bearer pw", "Basic !", &forged_token].map(str::to_owned);
    let invalid_credentials = invalid_credentials
        .into_iter()
        .chain([encode_basic_auth("worker", "wrong"), encode_basic_auth("nobody", "pw")]);
    let users = USERS.map(|(name, _)| (name, encode_basic_auth(name, "pw")));
    invalid_credentials
        .map(|it| ("", it))
        .chain(users)
        .chain([("token", token), ("default", default_credentials)])
        .collect()
}

const JSON_CONTENT_TYPE: &str = "Content-Type: application/json";

fn format_auth_header(authorization: &str) -> String {
    if authorization.is_empty() { "X: y".into() } else { format!("Authorization: {authorization}") }
}

fn get_expected_access(caller: &str, allowed_users: &str) -> AccessResult {
    match caller {
        "" => AccessResult::Unauthenticated,
        _ if caller == "default" || split_words(allowed_users).contains(&caller) => {
            AccessResult::Allowed
        }
        _ => AccessResult::Denied,
    }
}

fn classify_status(status: u64) -> AccessResult {
    match status {
        401 => AccessResult::Unauthenticated,
        403 => AccessResult::Denied,
        200 | 201 => AccessResult::Allowed,
        _ => panic!("status {status}"),
    }
}

async fn try_websocket_subscribe(node: &Node, authorization: &str) -> AccessResult {
    let mut request =
        format!("ws://{}/v1/socket", node.http_address).into_client_request().unwrap();
    request.headers_mut().insert("authorization", authorization.parse().unwrap());
    let socket = tokio::net::TcpStream::connect(node.http_address).await.unwrap();
    let mut socket = match tokio_tungstenite::client_async(request, socket).await {
        Ok((socket, _)) => socket,
        Err(tokio_tungstenite::tungstenite::Error::Http(response)) => {
            return classify_status(response.status().as_u16().into());
        }
        Err(error) => panic!("{error}"),
    };
    socket.send(r#"{"type":"subscribe","stream":"k"}"#.into()).await.unwrap();
    let reply_bytes = socket.next().await.unwrap().unwrap().into_data();
    let reply: serde_json::Value = serde_json::from_slice(&reply_bytes).unwrap();
    classify_status(if reply["type"] == "subscribed" {
        200
    } else {
        reply["status"].as_u64().unwrap()
    })
}

#[tokio::test]
async fn every_http_route_enforces_exactly_its_required_permissions() {
    let cluster = start_authenticated_cluster(1).await;
    let node = &cluster.nodes[0];
    for (caller, authorization) in create_callers(node).await {
        let headers = [&*format_auth_header(&authorization), JSON_CONTENT_TYPE];
        let fetch_status = async |request, body| {
            HttpConnection::send_request(node.http_address, request, &headers, body)
                .await
                .unwrap()
                .status
                .into()
        };
        for &(request, body, allowed_users) in ROUTES {
            let access = classify_status(fetch_status(request, body).await);
            assert_eq!(
                access,
                get_expected_access(caller, allowed_users),
                "{request} as {caller}, {authorization}"
            );
        }
        assert_eq!(
            try_websocket_subscribe(node, &authorization).await,
            get_expected_access(caller, KEY_READERS_OR_TOKEN),
            "{caller}"
        );
        for public_route in ["GET /readyz", "GET /", "GET /console/main.js"] {
            assert_eq!(fetch_status(public_route, "").await, 200, "{public_route}");
        }
    }
}

async fn call_grpc_method(
    channel: Channel,
    method: &str,
    authorization: &str,
) -> Result<(), Status> {
    let mut api = BraidClient::with_interceptor(channel, |mut request: Request<()>| {
        request.metadata_mut().insert("authorization", authorization.parse().unwrap());
        Ok(request)
    });
    macro_rules! on_k {
        ($message:ident $(, $field:ident: $value:expr)*) => {{
            let mut message = $message::default();
            message.stream = "k".into();
            $(message.$field = $value.into();)*
            message
        }};
    }
    let entry = NewEntry { fields: vec![Field::new("f", "v")] };
    let append_request = on_k!(AppendRequest, entries: vec![entry]);
    let join_request =
        ConsumeRequest { join: Some(on_k!(Join, group: "g", consumer: "c")), ..<_>::default() };
    let stream_settings = StreamSettings { max_bytes: Some(0), ..<_>::default() };
    let group_settings = GroupSettings { ack_timeout_ms: Some(0), ..<_>::default() };
    let new_group_name = format!("g{}", rand::random::<u64>());
    match method {
        "Append" => _ = api.append(append_request).await?,
        "AppendStream" => {
            _ = api.append_stream(stream::iter([append_request])).await?.get_mut().message().await?
        }
        "OpenProducer" => _ = api.open_producer(on_k!(OpenProducerRequest)).await?,
        "Range" => _ = api.range(on_k!(RangeRequest)).await?,
        "Subscribe" => {
            _ = api.subscribe(on_k!(SubscribeRequest)).await?.get_mut().message().await?
        }
        "ReadPartition" => {
            _ = api.read_partition(on_k!(ReadPartitionRequest)).await?.get_mut().message().await?
        }
        "CreateGroup" => {
            _ = api.create_group(on_k!(CreateGroupRequest, group: new_group_name)).await?
        }
        "Consume" => {
            _ = api.consume(stream::iter([join_request])).await?.get_mut().message().await?
        }
        "Ack" => _ = api.ack(on_k!(AckRequest, group: "g", ids: vec!["1-1".to_owned()])).await?,
        "GetStreamSettings" => _ = api.get_stream_settings(on_k!(GetStreamSettingsRequest)).await?,
        "UpdateStreamSettings" => {
            _ = api
                .update_stream_settings(
                    on_k!(UpdateStreamSettingsRequest, settings: stream_settings),
                )
                .await?
        }
        "GetGroupSettings" => {
            _ = api.get_group_settings(on_k!(GetGroupSettingsRequest, group: "g")).await?
        }
        "UpdateGroupSettings" => {
            _ = api
                .update_group_settings(
                    on_k!(UpdateGroupSettingsRequest, group: "g", settings: group_settings),
                )
                .await?
        }
        "GetStream" => _ = api.get_stream(on_k!(GetStreamRequest)).await?,
        "ListStreams" => _ = api.list_streams(ListStreamsRequest::default()).await?,
        "ListGroups" => _ = api.list_groups(on_k!(ListGroupsRequest)).await?,
        "GetCluster" => _ = api.get_cluster(GetClusterRequest {}).await?,
        _ => panic!("unknown gRPC method {method}"),
    }
    Ok(())
}

#[tokio::test]
async fn every_grpc_method_enforces_exactly_its_required_permissions() {
    let proto_lines = include_str!("../../proto/braid/v1/braid.proto").lines();
    let declared_methods =
        proto_lines.filter_map(|line| line.trim().strip_prefix("rpc ")?.split('(').next());
    assert_eq!(
        declared_methods.collect::<BTreeSet<_>>(),
        GRPC_METHODS.iter().map(|(name, _)| *name).collect()
    );

    let cluster = start_authenticated_cluster(1).await;
    let node = &cluster.nodes[0];
    let channel =
        Channel::from_shared(format!("http://{}", node.http_address)).unwrap().connect_lazy();
    for (caller, authorization) in create_callers(node).await {
        for &(method, allowed_users) in GRPC_METHODS {
            let access = match call_grpc_method(channel.clone(), method, &authorization).await {
                Ok(()) => AccessResult::Allowed,
                Err(status) if status.code() == Code::Unauthenticated => {
                    AccessResult::Unauthenticated
                }
                Err(status) if status.code() == Code::PermissionDenied => AccessResult::Denied,
                Err(status) => panic!("{method} as {caller}: {status}"),
            };
            assert_eq!(
                access,
                get_expected_access(caller, allowed_users),
                "{method} as {caller}, {authorization}"
            );
        }
    }
}
