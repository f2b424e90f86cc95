//! Tests of server-sent events.
use braid_harness::{HttpConnection, wait_until};

use super::{assert_http_error, open_event_stream, send_json_request};
use crate::fixture;

async fn read_event_ids(events: &mut HttpConnection, count: usize) -> Vec<String> {
    let mut ids = Vec::new();
    for _ in 0..count {
        ids.push(events.read_event().await.unwrap().id);
    }
    ids
}

#[tokio::test]
async fn event_preserves_field_order_duplicate_names_newlines_and_binary_values() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let node = &cluster.nodes[0];
    let (mut events, start_id) = open_event_stream(node, "%E6%AF%94%2F%E8%B5%9B", "", &[]).await;
    assert_eq!(start_id, "0-0");
    let words =
        ["XADD", "比/赛", "5-1", "z", "进球", "a", "\r\n\nid: 9-9\n", "z"].map(str::as_bytes);
    node.connect().await.unwrap().send_command(&[&words[..], &[b"\xff\0"]].concat()).await.unwrap();
    let event = events.read_event().await.unwrap();
    let fields = r#"[["z","进球"],["a","\r\n\nid: 9-9\n"],["z",{"base64":"/wA="}]]"#;
    assert_eq!((&*event.id, event.data), ("5-1", format!(r#"{{"id":"5-1","fields":{fields}}}"#)));
    assert_eq!(events.read_event().await.unwrap().comment, "heartbeat");
}

#[tokio::test]
async fn event_stream_honors_start_position_on_any_node_and_reports_gap() {
    let mut cluster = fixture::start_cluster(3, &["--partitions", "3"]).await;
    let edge = &fixture::start_edge(&cluster, 4, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    for ms in 1..=5 {
        client.run_command(&format!("XADD s {ms} f v")).await.unwrap();
    }
    let (mut live_events, start_id) = open_event_stream(edge, "s", "", &[]).await;
    assert_eq!(start_id, "5-0");
    assert_eq!(
        read_event_ids(&mut open_event_stream(edge, "s", "?last=2", &[]).await.0, 2).await,
        ["4-0", "5-0"]
    );
    assert_eq!(
        read_event_ids(&mut open_event_stream(edge, "s", "?from=3", &[]).await.0, 2).await,
        ["4-0", "5-0"]
    );

    client.run_command("XTRIM s MAXLEN 2").await.unwrap();
    let (mut resumed_events, _) =
        open_event_stream(&cluster.nodes[1], "s", "?last=1", &["Last-Event-ID: 1-0"]).await;
    let gap = resumed_events.read_event().await.unwrap();
    assert_eq!((&*gap.kind, &*gap.data), ("gap", r#"{"after":"1-0","through":"3-0"}"#));
    assert_eq!(read_event_ids(&mut resumed_events, 2).await, ["4-0", "5-0"]);

    for index in 0..3 {
        cluster.nodes[index].kill().unwrap();
        let id = edge.connect().await.unwrap().run_command("XADD s * f v").await.unwrap();
        assert_eq!(live_events.read_event().await.unwrap().id, id.as_text().unwrap());
        cluster.start_all().await.unwrap();
    }
}

#[tokio::test]
async fn stalled_reader_does_not_block_others_and_catches_up() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let node = &cluster.nodes[0];
    let (mut stalled_reader, mut active_reader) = (
        open_event_stream(node, "s", "", &[]).await.0,
        open_event_stream(node, "s", "", &[]).await.0,
    );
    let (mut client, mut written_ids) = (node.connect().await.unwrap(), Vec::new());
    for _ in 0..100 {
        let id = client.send_command(&["XADD", "s", "*", "f", &"x".repeat(200_000)]).await.unwrap();
        written_ids.push(id.as_text().unwrap().to_owned());
    }
    for events in [&mut active_reader, &mut stalled_reader] {
        let mut received_ids = Vec::new();
        while received_ids.len() < written_ids.len() {
            received_ids
                .extend(Some(events.read_event().await.unwrap().id).filter(|id| !id.is_empty()));
        }
        assert_eq!(received_ids, written_ids);
    }
}

#[tokio::test]
async fn invalid_requests_and_excess_connections_return_descriptive_errors() {
    let cluster = fixture::start_cluster(1, &["--max-connections", "8"]).await;
    let node = &cluster.nodes[0];
    node.connect().await.unwrap().run_command("SET text v").await.unwrap();
    let get_route = async |path: &str| {
        send_json_request(node, &format!("GET /v1/streams/{path}"), &[], "").await
    };
    assert_http_error(get_route("s/events?from=x").await, 400, "MILLISECONDS-SEQUENCE");
    assert_http_error(get_route("s/events?from=1&last=1").await, 400, "mutually exclusive");
    assert_http_error(get_route("s/events?last=10001").await, 400, "at most 10000");
    assert_http_error(get_route("s/events?form=1").await, 400, "unknown field `form`");
    assert_http_error(get_route("%ff/events").await, 400, "UTF-8");
    assert_http_error(get_route("text/events").await, 409, "WRONGTYPE");

    let mut readers = Vec::new();
    let add_reader = async || {
        let events =
            HttpConnection::send_request(node.http_address, "GET /v1/streams/s/events", &[], "")
                .await?;
        readers.extend((events.status == 200).then_some(events));
        Ok((readers.len() == 8).then_some(()))
    };
    wait_until("the connection limit to be reached", add_reader).await.unwrap();
    assert_http_error(get_route("s/events").await, 503, "max number of clients");
    assert!(
        format!("{:?}", node.connect().await.unwrap().read_reply().await).contains("max number")
    );
    assert_eq!(
        HttpConnection::send_request(node.http_address, "GET /readyz", &[], "")
            .await
            .unwrap()
            .status,
        200
    );
    drop(readers);
    wait_until("a free connection slot", async || {
        Ok((get_route("s/entries").await.0 == 200).then_some(()))
    })
    .await
    .unwrap();
}

#[tokio::test]
async fn http2_serves_entries_and_rejects_event_streams() {
    use tonic::client::GrpcService;

    let cluster = fixture::start_cluster(1, &[]).await;
    let address = format!("http://{}", cluster.nodes[0].http_address);
    let mut channel = tonic::transport::Endpoint::new(address).unwrap().connect_lazy();
    for (route, expected_status) in [("entries", 200), ("events", 505)] {
        std::future::poll_fn(|cx| channel.poll_ready(cx)).await.unwrap();
        let request = tonic::codegen::http::Request::get(format!("/v1/streams/s/{route}"));
        let response = channel.call(request.body(tonic::body::Body::empty()).unwrap()).await;
        assert_eq!(response.unwrap().status(), expected_status);
    }
}
