//! Tests of `Append`, `AppendStream` and idempotent producers.
use braid_api::v1::append_request::Idempotency;
use braid_api::v1::*;
use tonic::Code;

use super::{
    assert_rejected, await_with_timeout, build_append_request, create_stub, read_stored_rows,
    receive_message, run_redis_command,
};
use crate::fixture;

fn build_sequenced_request(producer: &str, number: u64, values: &[&str]) -> AppendRequest {
    let idempotency = Idempotency::Sequence(Sequence { producer: producer.into(), number });
    AppendRequest { idempotency: Some(idempotency), ..build_append_request("s", values) }
}

#[tokio::test]
async fn retried_batch_returns_original_ids_on_any_node() {
    let cluster = fixture::start_cluster(3, &["--partitions", "3"]).await;
    let [mut first_api, mut second_api] = [0, 1].map(|index| create_stub(&cluster.nodes[index]));
    let redis = &mut cluster.nodes[2].connect().await.unwrap();

    let key = Idempotency::Key(IdempotencyKey { producer: "p".into(), key: "k".into() });
    let keyed_request =
        AppendRequest { idempotency: Some(key), ..build_append_request("s", &["a", "b"]) };
    let mut ids = first_api.append(keyed_request.clone()).await.unwrap().into_inner().ids;
    assert_eq!(second_api.append(keyed_request).await.unwrap().into_inner().ids, ids);
    assert_eq!(run_redis_command(redis, "XADD s IDMP p k * v a").await, format!("{:?}", ids[0]));

    let open_response =
        first_api.open_producer(OpenProducerRequest { stream: "s".into() }).await.unwrap();
    let OpenProducerResponse { producer, memory_seconds: 100 } = open_response.into_inner() else {
        panic!()
    };
    let first_request = build_sequenced_request(&producer, 1, &["c", "d"]);
    ids.extend(first_api.append(first_request.clone()).await.unwrap().into_inner().ids);
    assert_eq!(second_api.append(first_request.clone()).await.unwrap().into_inner().ids, ids[2..]);
    let out_of_sequence_result =
        second_api.append(build_sequenced_request(&producer, 3, &["early"])).await;
    assert_rejected(out_of_sequence_result, Code::Aborted, "has no idempotency key");
    run_redis_command(redis, "XCFGSET s IDMP-MAXSIZE 5").await;
    assert_rejected(
        second_api.append(first_request).await,
        Code::Aborted,
        "has no idempotency key",
    );

    let expected: Vec<_> = ids.into_iter().zip(["a", "b", "c", "d"].map(String::from)).collect();
    assert_eq!(read_stored_rows(redis, "s").await, expected);
    first_api
        .append(AppendRequest { max_length: Some(1), ..build_append_request("s", &["e", "f"]) })
        .await
        .unwrap();
    assert_eq!(run_redis_command(redis, "XLEN s").await, "1");
}

#[tokio::test]
async fn append_stream_preserves_order_and_stops_at_first_error() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let (mut api, redis) =
        (create_stub(&cluster.nodes[0]), &mut cluster.nodes[0].connect().await.unwrap());
    run_redis_command(redis, "SET text x").await;
    let values: Vec<String> = (0..6000).map(|n| n.to_string()).collect();
    let mut batches: Vec<_> =
        values.chunks(3).map(|values| build_append_request("s", values)).collect();
    batches.extend([
        build_append_request("text", &["refused"]),
        build_append_request("s", &["behind"]),
    ]);

    let call = api.append_stream(futures_util::stream::iter(batches)).await;
    let (mut responses, mut ids) = (call.unwrap().into_inner(), Vec::new());
    while ids.len() < values.len() {
        ids.extend(receive_message(&mut responses).await.ids);
    }
    assert_rejected(
        await_with_timeout(responses.message()).await,
        Code::FailedPrecondition,
        "WRONGTYPE",
    );
    assert_eq!(read_stored_rows(redis, "s").await, ids.into_iter().zip(values).collect::<Vec<_>>());
}

#[tokio::test]
async fn rejected_batch_reports_cause_and_appends_nothing() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let (mut api, redis) =
        (create_stub(&cluster.nodes[0]), &mut cluster.nodes[0].connect().await.unwrap());
    run_redis_command(redis, "XGROUP CREATE s g 0 MKSTREAM").await;
    run_redis_command(redis, "BRAID.STREAM s KEEP-UNREAD yes MAX-BYTES 100").await;
    let mut without_fields = build_append_request("s", &["a", "b"]);
    without_fields.entries[1].fields.clear();
    let mut too_many_fields = build_append_request("s", &["a"]);
    too_many_fields.entries[0].fields = vec![Field::default(); 200_000];
    for (request, code, expected_error) in [
        (build_append_request("", &["a"]), Code::InvalidArgument, "stream is missing"),
        (build_append_request("s", &[""; 0]), Code::InvalidArgument, "1 to 10000 entries"),
        (build_append_request("s", &vec![""; 10_001]), Code::InvalidArgument, "1 to 10000 entries"),
        (too_many_fields, Code::OutOfRange, "entries, fields and IDs"),
        (without_fields, Code::InvalidArgument, "entries[1] has no fields"),
        (build_sequenced_request("p", 0, &["a"]), Code::InvalidArgument, "must be at least 1"),
        (build_append_request("s", &[vec![0; 2 << 20]]), Code::OutOfRange, "too large"),
        (build_append_request("s", &["0123456789"; 20]), Code::ResourceExhausted, "MAX-BYTES"),
    ] {
        assert_rejected(api.append(request).await, code, expected_error);
    }
    assert_eq!(run_redis_command(redis, "XLEN s").await, "0");
}
