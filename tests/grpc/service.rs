//! Tests of settings, listings, health checks and authentication over gRPC.
use base64::prelude::*;
use braid_api::v1::*;
use braid_harness::wait_until;
use tonic::{Code, Request};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::{
    assert_rejected, await_with_timeout, build_append_request, create_channel, create_stub,
    receive_message, run_redis_command,
};
use crate::fixture::{self, assert_contains_all};

#[tokio::test]
async fn grpc_and_redis_clients_share_stream_and_group_settings() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let (mut api, redis) =
        (create_stub(&cluster.nodes[0]), &mut cluster.nodes[0].connect().await.unwrap());
    let (stream_name, group_name) = (|| "s".to_owned(), || "g".to_owned());
    let get_request = GetStreamSettingsRequest { stream: stream_name() };
    assert_rejected(
        api.get_stream_settings(get_request.clone()).await,
        Code::NotFound,
        "no such stream",
    );

    run_redis_command(redis, "BRAID.STREAM s MAX-AGE 60000 MAX-BYTES 5000").await;
    let (partitions, partition_by) = (Some(4), Some("v".to_owned()));
    let changes =
        StreamSettings { partitions, partition_by, max_bytes: Some(0), ..Default::default() };
    let build_update_request =
        |settings| UpdateStreamSettingsRequest { stream: stream_name(), settings: Some(settings) };
    let current_settings = api
        .update_stream_settings(build_update_request(changes.clone()))
        .await
        .unwrap()
        .into_inner();
    assert_eq!(
        current_settings,
        StreamSettings { max_age_ms: Some(60_000), keep_unread: Some(false), ..changes }
    );
    assert_eq!(api.get_stream_settings(get_request).await.unwrap().into_inner(), current_settings);
    let redis_settings = redis.run_command("BRAID.STREAM s").await.unwrap();
    assert_eq!(redis_settings.get_field("partitions").unwrap().as_integer().unwrap(), 4);
    let invalid_request =
        build_update_request(StreamSettings { partitions: Some(65_537), ..Default::default() });
    assert_rejected(
        api.update_stream_settings(invalid_request).await,
        Code::InvalidArgument,
        "at most 1024",
    );

    let get_request = GetGroupSettingsRequest { stream: stream_name(), group: group_name() };
    assert_rejected(api.get_group_settings(get_request.clone()).await, Code::NotFound, "NOGROUP");
    run_redis_command(redis, "XGROUP CREATE s g 0").await;
    run_redis_command(redis, "BRAID.GROUP s g ORDERED yes").await;
    let build_update_request = |dead_letter: &str| {
        let (max_deliveries, dead_letter) = (Some(3), Some(dead_letter.into()));
        let settings = Some(GroupSettings { max_deliveries, dead_letter, ..Default::default() });
        UpdateGroupSettingsRequest { stream: stream_name(), group: group_name(), settings }
    };
    let result = api.update_group_settings(build_update_request("")).await;
    assert_rejected(result, Code::FailedPrecondition, "requires DEAD-LETTER");
    let current_settings =
        api.update_group_settings(build_update_request("dead")).await.unwrap().into_inner();
    assert_eq!(
        (
            current_settings.ordered,
            current_settings.max_deliveries,
            current_settings.ack_timeout_ms
        ),
        (Some(true), Some(3), Some(0))
    );
    assert_eq!(api.get_group_settings(get_request).await.unwrap().into_inner(), current_settings);
    assert_contains_all(&run_redis_command(redis, "BRAID.GROUP s g").await, &["\"dead\""]);
}

#[tokio::test]
async fn listings_are_paginated_and_get_cluster_reports_shards() {
    let cluster = fixture::start_cluster(3, &[]).await;
    let (mut api, redis) =
        (create_stub(&cluster.nodes[1]), &mut cluster.nodes[0].connect().await.unwrap());
    for command in ["SET s:text x", "XADD other 1 v 1", "XADD s:0 2 v 1", "XADD s:0 3 v 2"] {
        run_redis_command(redis, command).await;
    }
    for n in 0..9 {
        run_redis_command(redis, &format!("XGROUP CREATE s:{n} a 0 MKSTREAM")).await;
    }
    run_redis_command(redis, "XGROUP CREATE s:0 b 0").await;
    run_redis_command(redis, "XREADGROUP GROUP b c COUNT 1 STREAMS s:0 >").await;

    let (mut streams, mut cursor) = (Vec::new(), Some(0));
    while let Some(page_cursor) = cursor {
        let request = ListStreamsRequest { pattern: "s:*".into(), count: 2, cursor: page_cursor };
        let page = api.list_streams(request).await.unwrap().into_inner();
        streams.extend(page.streams.into_iter().map(|stream| stream.name));
        cursor = Some(page.next).filter(|&next| next != 0);
    }
    streams.sort();
    assert_eq!(streams, Vec::from_iter((0..9).map(|n| format!("s:{n}"))));
    let stream_info =
        api.get_stream(GetStreamRequest { stream: "s:0".into() }).await.unwrap().into_inner();
    assert_eq!(
        (
            stream_info.length,
            stream_info.groups,
            &*stream_info.last_id,
            stream_info.partitions.len()
        ),
        (2, 2, "3-0", 3)
    );

    let build_list_request = |cursor| ListGroupsRequest { stream: "s:0".into(), count: 1, cursor };
    let first_page = api.list_groups(build_list_request(None)).await.unwrap().into_inner();
    let second_page =
        api.list_groups(build_list_request(first_page.next)).await.unwrap().into_inner();
    let [first_group, second_group] =
        [&first_page.groups[0], &second_page.groups[0]].map(|it| (&*it.name, it.pending, it.lag));
    assert_eq!([first_group, second_group], [("a", 0, 2), ("b", 1, 1)]);

    let status = api.get_cluster(GetClusterRequest {}).await.unwrap().into_inner();
    assert_eq!((status.node, status.nodes.len(), status.shards.len()), (2, 3, 3));
    assert!(status.nodes.iter().all(|node| node.state() == node::State::Active));
    assert!(status.shards.iter().all(|shard| shard.replicas.len() == 3));
}

#[tokio::test]
async fn status_reports_startup_and_authorization_errors() {
    let mut cluster = fixture::configure_cluster(3, &["--password-file", "password"]).await;
    std::fs::write(cluster.sandbox.path().join("password"), "sesame").unwrap();
    cluster.nodes[0].start().unwrap();
    let (mut api, mut health) =
        (create_stub(&cluster.nodes[0]), HealthClient::new(create_channel(&cluster.nodes[0])));
    let try_watch = async || Ok(health.watch(HealthCheckRequest::default()).await.ok());
    let mut health_updates = wait_until("the listener", try_watch).await.unwrap().into_inner();
    assert_eq!(receive_message(&mut health_updates).await.status(), ServingStatus::NotServing);

    fn build_request_with_header<T>(name: &'static str, value: &str, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.metadata_mut().insert(name, value.parse().unwrap());
        request
    }
    let build_append = |name, value: &str| {
        build_request_with_header(name, value, build_append_request("s", &["a"]))
    };
    assert_rejected(
        api.append(build_append_request("s", &["a"])).await,
        Code::Unauthenticated,
        "send the password",
    );
    let cross_origin_result = api.append(build_append("origin", "https://example.com")).await;
    assert_rejected(cross_origin_result, Code::PermissionDenied, "--allow-origin");
    let startup_result = api.append(build_append("authorization", "Bearer sesame")).await;
    assert_rejected(startup_result, Code::Unavailable, "starting");

    cluster.nodes[1..].iter_mut().for_each(|node| node.start().unwrap());
    assert_eq!(receive_message(&mut health_updates).await.status(), ServingStatus::Serving);
    cluster.nodes[1].wait_until_ready().await.unwrap();
    let unknown_service_result = health.check(HealthCheckRequest { service: "other".into() }).await;
    assert_rejected(unknown_service_result, Code::NotFound, "unknown service");

    let admin = &mut braid_harness::Client::connect(cluster.nodes[1].resp_address).await.unwrap();
    run_redis_command(admin, "AUTH sesame").await;
    run_redis_command(admin, "ACL SETUSER ada on >pw ~s +@read").await;
    let ada_credentials = format!("Basic {}", BASE64_STANDARD.encode("ada:pw"));
    let mut api = create_stub(&cluster.nodes[1]);
    assert_rejected(
        api.append(build_append("authorization", &ada_credentials)).await,
        Code::PermissionDenied,
        "ada",
    );
    let request = SubscribeRequest { stream: "s".into(), start: None };
    let call =
        api.subscribe(build_request_with_header("authorization", &ada_credentials, request)).await;
    let mut messages = call.unwrap().into_inner();
    receive_message(&mut messages).await;
    run_redis_command(admin, "ACL DELUSER ada").await;
    assert_rejected(
        await_with_timeout(messages.message()).await,
        Code::Unauthenticated,
        "user has been changed",
    );
}
