use braid_protocol::command::{AddOptions, StreamOp, StreamSetting};
use braid_protocol::{ErrorCode, Key, Reply};
use braid_router::{Client, Error, Request};

use crate::mock_cluster::MockCluster;
use crate::requests::*;

async fn append_sequenced(
    client: &mut Client,
    key: &Key,
    sequence_number: u64,
    values: &[&str],
) -> Result<Reply, ErrorCode> {
    let Request::Append(mut append) = build_append(key, values) else { unreachable!() };
    append.options = AddOptions::from_previous_sequence("p".into(), sequence_number - 1);
    match run_request(client, Request::Append(append)).await {
        Ok(response) => Ok(response.reply),
        Err(Error::Rejected(command_error)) => Err(command_error.code),
        Err(error) => panic!("{error}"),
    }
}

#[tokio::test(start_paused = true)]
async fn sequenced_append_is_applied_once_despite_late_retries() {
    let cluster = MockCluster::new(3, 0);
    let (client, key) =
        (&mut cluster.start_router().create_client(), &cluster.find_key_in_shard(0));
    assert_eq!(append_sequenced(client, key, 1, &["unopened"]).await, Err(ErrorCode::Forgotten));
    let open_response =
        run_request(client, build_stream_request(key, StreamOp::OpenProducer("p".into())))
            .await
            .unwrap();
    assert_eq!(open_response.reply, Reply::Integer(100));

    let first_reply = append_sequenced(client, key, 1, &["a", "b"]).await;
    std::assert_matches!(first_reply, Ok(Reply::Added { count: 2, .. }));
    assert_eq!(append_sequenced(client, key, 1, &["a", "b"]).await, first_reply);
    assert_eq!(append_sequenced(client, key, 3, &["early"]).await, Err(ErrorCode::Forgotten));

    for sequence_number in 2..=101 {
        append_sequenced(client, key, sequence_number, &["c"]).await.unwrap();
    }
    assert_eq!(append_sequenced(client, key, 1, &["a", "b"]).await, Err(ErrorCode::Forgotten));
    let reset_idempotency = StreamOp::SetIdempotency { duration_s: Some(5), max_size: None };
    run_request(client, build_stream_request(key, reset_idempotency)).await.unwrap();
    assert_eq!(append_sequenced(client, key, 101, &["c"]).await, Err(ErrorCode::Forgotten));
    assert_eq!(read_all_values(client, key).await.len(), 102);
}

#[tokio::test(start_paused = true)]
async fn sequenced_append_exceeding_limit_is_rejected_atomically() {
    let cluster = MockCluster::new(3, 0);
    let (client, key) =
        (&mut cluster.start_router().create_client(), &cluster.find_key_in_shard(0));
    let limits = vec![StreamSetting::MaxBytes(Some(100)), StreamSetting::KeepUnread(true)];
    run_request(client, build_create_group(key)).await.unwrap();
    run_request(client, build_stream_request(key, StreamOp::Settings(limits))).await.unwrap();
    run_request(client, build_stream_request(key, StreamOp::OpenProducer("p".into())))
        .await
        .unwrap();

    assert_eq!(append_sequenced(client, key, 1, &["0123456789"; 20]).await, Err(ErrorCode::Full));
    append_sequenced(client, key, 1, &["small"]).await.unwrap();
    assert_eq!(read_all_values(client, key).await, ["small"]);
}
