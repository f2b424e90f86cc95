//! Tests of `Range`, `Subscribe` and `ReadPartition`.
use braid_api::v1::braid_client::BraidClient;
use braid_api::v1::subscribe_request::Start;
use braid_api::v1::*;
use braid_harness::wait_until;
use futures_util::future::join_all;
use tonic::transport::Endpoint;
use tonic::{Code, Response, Streaming};

use super::{
    assert_rejected, build_append_request, create_stub, extract_rows, read_stored_rows,
    receive_message, run_redis_command,
};
use crate::fixture;

/// Collects rows from `messages` until the position equals `last_id`.
async fn read_until_position(
    messages: &mut Streaming<SubscribeResponse>,
    last_id: &str,
) -> Vec<(String, String)> {
    let mut all_rows = Vec::new();
    loop {
        let SubscribeResponse { entries, gap: None, position } = receive_message(messages).await
        else {
            panic!()
        };
        all_rows.extend(extract_rows(&entries));
        if position == last_id {
            return all_rows;
        }
    }
}

#[tokio::test]
async fn range_pages_are_limited_by_count_and_size_and_cover_stream() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let (mut api, redis) =
        (create_stub(&cluster.nodes[0]), &mut cluster.nodes[0].connect().await.unwrap());
    for n in 0..12 {
        let value = n.to_string().repeat(if n < 5 { 400_000 } else { 1 });
        redis.send_command(&["XADD", "s", "*", "v", &value]).await.unwrap();
    }
    let mut expected = read_stored_rows(redis, "s").await;
    for (descending, expected_lengths) in [(false, &[2, 2, 4, 4][..]), (true, &[4, 4, 2, 2])] {
        let mut request =
            RangeRequest { stream: "s".into(), count: 4, descending, ..Default::default() };
        let mut pages = Vec::new();
        loop {
            let page = api.range(request.clone()).await.unwrap().into_inner();
            pages.push(extract_rows(&page.entries));
            if page.next.is_empty() {
                break;
            }
            *(if descending { &mut request.before } else { &mut request.after }) = page.next;
        }
        assert_eq!(pages.iter().map(Vec::len).collect::<Vec<_>>(), expected_lengths);
        assert!(pages.concat() == expected);
        expected.reverse();
    }
    let range_request = RangeRequest { stream: "missing".into(), ..Default::default() };
    assert_eq!(
        api.range(range_request.clone()).await.unwrap().into_inner(),
        RangeResponse::default()
    );
    let result = api.range(RangeRequest { after: "soon".into(), ..range_request.clone() }).await;
    assert_rejected(result, Code::InvalidArgument, "after: ID must be");
    let result = api.range(RangeRequest { count: 1001, ..range_request }).await;
    assert_rejected(result, Code::InvalidArgument, "count must be at most 1000");
}

#[tokio::test]
async fn range_pages_shrink_under_memory_pressure_and_appends_continue() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let (mut api, large_request) =
        (create_stub(&cluster.nodes[0]), build_append_request("s", &vec![[b'x'; 10_000]; 100]));
    let build_range_request = || RangeRequest { stream: "s".into(), ..Default::default() };
    api.append(large_request.clone()).await.unwrap();

    // With a flow-control window of zero, the node can send only the response headers.
    let endpoint =
        Endpoint::from_shared(format!("http://{}", cluster.nodes[0].http_address)).unwrap();
    let stalled_api = BraidClient::new(endpoint.initial_stream_window_size(0).connect_lazy());
    let mut stalled_calls = tokio::task::JoinSet::new();
    let fetch_page_length = async || {
        anyhow::Ok(api.clone().range(build_range_request()).await?.get_ref().entries.len())
    };
    let add_stalled_calls = async || {
        for mut stalled_api in vec![stalled_api.clone(); 4] {
            stalled_calls.spawn(async move { stalled_api.range(build_range_request()).await });
        }
        anyhow::ensure!(stalled_calls.len() < 256, "pages did not shrink with 256 stalled calls");
        Ok((fetch_page_length().await? <= 3).then_some(()))
    };
    wait_until("small pages", add_stalled_calls).await.unwrap();
    // Send more than the request memory pool holds, first sequentially and then concurrently.
    for _ in 0..36 {
        api.clone().append(large_request.clone()).await.unwrap();
    }
    let mut batch_count = 37;
    for result in
        join_all((0..40).map(async |_| api.clone().append(large_request.clone()).await)).await
    {
        match result {
            Ok(_) => batch_count += 1,
            error_result => assert_rejected(error_result, Code::Unavailable, "insufficient memory"),
        }
    }
    let redis = &mut cluster.nodes[0].connect().await.unwrap();
    assert!(
        batch_count > 37 && run_redis_command(redis, "XLEN s").await == format!("{batch_count}00")
    );

    drop(stalled_calls);
    wait_until("full-size pages", async || Ok((fetch_page_length().await? == 100).then_some(())))
        .await
        .unwrap();
}

#[tokio::test]
async fn subscribe_honors_start_position_and_reports_trim_gap() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let (api, redis) =
        (create_stub(&cluster.nodes[0]), &mut cluster.nodes[0].connect().await.unwrap());
    let subscribe = async |start| {
        let request = SubscribeRequest { stream: "s".into(), start };
        let mut messages = api.clone().subscribe(request).await.unwrap().into_inner();
        (receive_message(&mut messages).await.position, messages)
    };
    let (position, mut initial_subscription) = subscribe(None).await;
    assert_eq!(position, "0-0");
    for n in 1..=5 {
        run_redis_command(redis, &format!("XADD s {n}-0 v {n}")).await;
    }
    let all_rows = read_stored_rows(redis, "s").await;
    assert_eq!(read_until_position(&mut initial_subscription, "5-0").await, all_rows);
    assert_eq!(subscribe(None).await.0, "5-0");
    assert_eq!(
        read_until_position(&mut subscribe(Some(Start::Last(2))).await.1, "5-0").await,
        all_rows[3..]
    );
    let start_after = |id: &str| Some(Start::After(id.into()));
    assert_eq!(
        read_until_position(&mut subscribe(start_after("1")).await.1, "5-0").await,
        all_rows[1..]
    );

    run_redis_command(redis, "XTRIM s MAXLEN 0").await;
    let response = receive_message(&mut subscribe(start_after("2-0")).await.1).await;
    let gap = Some(Gap { after: "2-0".into(), through: "5-0".into() });
    assert_eq!(response, SubscribeResponse { entries: Vec::new(), gap, position: "5-0".into() });
}

#[tokio::test]
async fn stalled_subscriber_has_bounded_buffering_and_receives_gap() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let request = SubscribeRequest { stream: "s".into(), start: None };
    let mut stalled_subscription =
        create_stub(&cluster.nodes[0]).subscribe(request).await.unwrap().into_inner();
    let mut api = create_stub(&cluster.nodes[0]);
    for _ in 0..24 {
        api.append(build_append_request("s", &vec![[b'x'; 1024]; 1024])).await.unwrap();
    }
    run_redis_command(&mut cluster.nodes[0].connect().await.unwrap(), "XTRIM s MAXLEN 0").await;
    let mut received_count = 0;
    while let SubscribeResponse { entries, gap: None, .. } =
        receive_message(&mut stalled_subscription).await
    {
        received_count += entries.len();
        assert!(received_count < 12 * 1024, "{received_count} entries exceed the buffers");
    }
}

#[tokio::test]
async fn read_partition_splits_stream_by_key_and_resumes_on_another_node() {
    let cluster = fixture::start_cluster(3, &[]).await;
    let redis = &mut cluster.nodes[0].connect().await.unwrap();
    run_redis_command(redis, "BRAID.STREAM s PARTITIONS 3 PARTITION-BY v").await;
    let read_partition = async |node_index: usize, partition, after: &str| {
        let request = ReadPartitionRequest { stream: "s".into(), partition, after: after.into() };
        create_stub(&cluster.nodes[node_index])
            .read_partition(request)
            .await
            .map(Response::into_inner)
    };
    let keys: Vec<String> = (0..90).map(|n| (n % 30).to_string()).collect();
    let ids = create_stub(&cluster.nodes[1])
        .append(build_append_request("s", &keys))
        .await
        .unwrap()
        .into_inner()
        .ids;

    let (mut rows_by_partition, mut resumed_subscriptions) = (Vec::new(), Vec::new());
    for partition in 0..3 {
        rows_by_partition.push(
            read_until_position(&mut read_partition(0, partition, "0").await.unwrap(), &ids[89])
                .await,
        );
        resumed_subscriptions.push(read_partition(2, partition, &ids[89]).await.unwrap());
    }
    for key in &keys[..30] {
        run_redis_command(redis, &format!("XADD s * v {key}")).await;
    }
    let all_rows = read_stored_rows(redis, "s").await;
    for (partition_rows, messages) in rows_by_partition.iter_mut().zip(&mut resumed_subscriptions) {
        partition_rows.extend(read_until_position(messages, &all_rows[119].0).await);
        let has_key = |row: &&(String, String)| partition_rows.iter().any(|other| other.1 == row.1);
        assert!(
            !partition_rows.is_empty() && all_rows.iter().filter(has_key).eq(partition_rows.iter())
        );
    }
    assert_eq!(rows_by_partition.concat().len(), all_rows.len());
    assert_rejected(read_partition(0, 3, "").await, Code::OutOfRange, "must be below 3");

    run_redis_command(redis, "XTRIM s MAXLEN 0").await;
    let mut lagging_subscription = read_partition(1, 0, &ids[0]).await.unwrap();
    receive_message(&mut lagging_subscription).await;
    assert_eq!(
        receive_message(&mut lagging_subscription).await.gap.unwrap().through,
        all_rows[119].0
    );
}
