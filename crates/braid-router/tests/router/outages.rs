use std::time::Duration;

use braid_protocol::command::GroupOp;
use braid_protocol::{Command, ShardId};
use braid_router::{Error, Request};
use tokio::time::{Instant, sleep};

use crate::mock_cluster::MockCluster;
use crate::requests::*;

#[tokio::test(start_paused = true)]
async fn unavailable_write_is_never_applied() {
    let cluster = MockCluster::new(3, 0);
    let (mut client, key) = (cluster.start_router().create_client(), &cluster.find_key_in_shard(0));
    run_request(&mut client, build_append(key, ["before"])).await.unwrap();
    cluster.state.lock().unavailable_shards.insert(ShardId(0));
    let rejected_write = run_request(&mut client, build_append(key, ["rejected"])).await;
    assert_eq!(rejected_write.unwrap_err(), Error::Unavailable(ShardId(0)));

    cluster.state.lock().unavailable_shards.clear();
    run_request(&mut client, build_append(key, ["after"])).await.unwrap();
    assert_eq!(read_all_values(&mut client, key).await, ["before", "after"]);
}

#[tokio::test(start_paused = true)]
async fn write_with_lost_replies_returns_unknown_and_is_applied_once() {
    let cluster = MockCluster::new(3, 0);
    let (mut client, key) = (cluster.start_router().create_client(), &cluster.find_key_in_shard(0));
    run_request(&mut client, build_append(key, ["before"])).await.unwrap();
    cluster.state.lock().reply_dropping_shards.insert(ShardId(0));
    let unknown_write = run_request(&mut client, build_append(key, ["unknown"])).await;
    assert_eq!(unknown_write.unwrap_err(), Error::Unknown(ShardId(0)));

    cluster.state.lock().reply_dropping_shards.clear();
    run_request(&mut client, build_append(key, ["after"])).await.unwrap();
    assert_eq!(read_all_values(&mut client, key).await, ["before", "unknown", "after"]);
}

#[tokio::test(start_paused = true)]
async fn read_does_not_overtake_write_with_unknown_outcome() {
    let cluster = MockCluster::new(1, 0);
    let (mut client, key) = (cluster.start_router().create_client(), &cluster.find_key_in_shard(0));
    run_request(&mut client, build_append(key, ["before"])).await.unwrap();
    cluster.state.lock().uncommitted_proposals = Some(Vec::new());
    let unknown_write = run_request(&mut client, build_append(key, ["late"])).await;
    assert_eq!(unknown_write.unwrap_err(), Error::Unknown(ShardId(0)));
    let early_read = run_request(&mut client, build_full_range(key, false)).await;
    assert_eq!(early_read.unwrap_err(), Error::Unavailable(ShardId(0)));

    cluster.commit_pending_proposals();
    assert_eq!(read_all_values(&mut client, key).await, ["before", "late"]);
}

#[tokio::test(start_paused = true)]
async fn acknowledgement_is_rejected_after_failed_write() {
    let cluster = MockCluster::new(3, 0);
    let (mut client, input, output) = (
        cluster.start_router().create_client(),
        &cluster.find_key_in_shard(0),
        &cluster.find_key_in_shard(1),
    );
    client.run_pipeline(vec![build_create_group(input), build_append(input, ["task"])]).await;
    let delivery =
        run_request(&mut client, Request::Command(build_group_read(&[input], "c"))).await.unwrap();
    let ack = || {
        build_group_request(
            input,
            GroupOp::Ack([collect_entries(&delivery)[0].0].into_iter().collect()),
        )
    };

    cluster.state.lock().unavailable_shards.insert(ShardId(1));
    let results = client.run_pipeline(vec![build_append(output, ["result"]), ack()]).await;
    assert_eq!(results[1].as_ref().unwrap_err(), &Error::EarlierWriteFailed);
    assert_eq!(run_request(&mut client, ack()).await.unwrap_err(), Error::EarlierWriteFailed);
    assert_eq!(get_pending_count(&mut client, input).await, 1);

    client.clear_failed_write();
    run_request(&mut client, ack()).await.unwrap();
    assert_eq!(get_pending_count(&mut client, input).await, 0);
}

#[tokio::test(start_paused = true)]
async fn partially_applied_cross_shard_delete_returns_unknown() {
    let cluster = MockCluster::new(3, 0);
    let (mut client, key_a, key_b) = (
        cluster.start_router().create_client(),
        cluster.find_key_in_shard(0),
        cluster.find_key_in_shard(1),
    );
    client.run_pipeline(vec![build_append(&key_a, ["a"]), build_append(&key_b, ["b"])]).await;
    cluster.state.lock().unavailable_shards.insert(ShardId(1));
    let delete_result =
        run_request(&mut client, Request::Command(Command::Delete(vec![key_a, key_b]))).await;
    assert_eq!(delete_result.unwrap_err(), Error::Unknown(ShardId(1)));
}

#[tokio::test(start_paused = true)]
async fn writes_skip_unavailable_partition_and_reads_wait_for_it() {
    let cluster = MockCluster::new(3, 0);
    let (mut client, key) = (cluster.start_router().create_client(), &cluster.find_key_in_shard(0));
    run_request(&mut client, build_partition_settings(key, 3, false)).await.unwrap();
    for value in 0..12 {
        match value {
            3 => cluster.state.lock().unavailable_shards.insert(ShardId(1)),
            6 => cluster.state.lock().reply_dropping_shards.insert(ShardId(2)),
            _ => false,
        };
        run_request(&mut client, build_append(key, [value.to_string()])).await.unwrap();
    }
    let partial_read = run_request(&mut client, build_full_range(key, false)).await;
    assert_eq!(partial_read.unwrap_err(), Error::Unavailable(ShardId(1)));

    let end_outage = async {
        sleep(Duration::from_secs(2)).await;
        cluster.state.lock().unavailable_shards.clear();
    };
    let (all_values, ()) = tokio::join!(read_all_values(&mut client, key), end_outage);
    assert_eq!(all_values, (0..12).map(|value| value.to_string()).collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn unavailable_partition_does_not_block_other_streams_in_home_shard() {
    let cluster = MockCluster::new(3, 0);
    let (router, keyed_stream) = (cluster.start_router(), cluster.find_key_in_shard(0));
    let other_stream = braid_protocol::Key { db: 1, ..keyed_stream.clone() };
    run_request(&mut router.create_client(), build_partition_settings(&keyed_stream, 3, true))
        .await
        .unwrap();
    cluster.state.lock().unavailable_shards.insert(ShardId(1));
    let mut blocked_writes = Vec::new();
    for _ in 0..4 {
        let (mut client, request) =
            (router.create_client(), build_append(&keyed_stream, (0..30).map(|n| n.to_string())));
        blocked_writes.push(tokio::spawn(async move { run_request(&mut client, request).await }));
        sleep(Duration::from_millis(10)).await;
    }
    let started_at = Instant::now();
    run_request(&mut router.create_client(), build_append(&other_stream, ["x"])).await.unwrap();
    assert!(started_at.elapsed() < Duration::from_millis(200));
    for write in blocked_writes {
        assert_eq!(write.await.unwrap().unwrap_err(), Error::Unavailable(ShardId(1)));
    }
}

#[tokio::test(start_paused = true)]
async fn write_succeeds_after_idle_session_expires() {
    let cluster = MockCluster::new(1, 0);
    let (mut client, key) = (cluster.start_router().create_client(), &cluster.find_key_in_shard(0));
    run_request(&mut client, build_append(key, ["a"])).await.unwrap();
    let initial_row_count = cluster.count_store_rows();
    sleep(Duration::from_secs(700)).await;
    assert!(cluster.count_store_rows() < initial_row_count, "the idle session did not expire");
    run_request(&mut client, build_append(key, ["b"])).await.unwrap();
    assert_eq!(read_all_values(&mut client, key).await, ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn in_doubt_write_is_not_retried_in_new_session() {
    let cluster = MockCluster::new(1, 0);
    let (mut client, key) = (cluster.start_router().create_client(), &cluster.find_key_in_shard(0));
    run_request(&mut client, build_append(key, ["a"])).await.unwrap();
    cluster.state.lock().reply_dropping_shards.insert(ShardId(0));
    let expire_session = async {
        sleep(Duration::from_millis(100)).await;
        cluster.state.lock().clock_offset = Duration::from_secs(700);
        sleep(Duration::from_secs(1)).await;
        cluster.state.lock().reply_dropping_shards.clear();
    };
    let (in_doubt_write, ()) =
        tokio::join!(run_request(&mut client, build_append(key, ["b"])), expire_session);
    assert_eq!(in_doubt_write.unwrap_err(), Error::Unknown(ShardId(0)));
    run_request(&mut client, build_append(key, ["c"])).await.unwrap();
    assert_eq!(read_all_values(&mut client, key).await, ["a", "b", "c"]);
}

#[tokio::test(start_paused = true)]
async fn full_disk_rejects_appends_and_allows_deletes() {
    let cluster = MockCluster::new(1, 0);
    let (router, key) = (cluster.start_router(), &cluster.find_key_in_shard(0));
    run_request(&mut router.create_client(), build_append(key, ["a"])).await.unwrap();
    cluster.state.lock().disk_full_shards.insert(ShardId(0));
    let rejected_write = run_request(&mut router.create_client(), build_append(key, ["b"])).await;
    assert_eq!(rejected_write.unwrap_err(), Error::DiskFull(ShardId(0)));
    assert_eq!(read_all_values(&mut router.create_client(), key).await, ["a"]);
    run_request(&mut router.create_client(), Request::Command(Command::Delete(vec![key.clone()])))
        .await
        .unwrap();
    assert!(read_all_values(&mut router.create_client(), key).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn concurrent_readiness_checks_share_one_query_per_shard() {
    let cluster = MockCluster::new(3, 0);
    let router = cluster.start_router();
    let results = futures_util::future::join_all((0..1000).map(|_| router.check_readiness())).await;
    assert!(results.iter().all(Result::is_ok));
    let query_count = cluster.state.lock().query_count;
    assert_eq!((cluster.count_log_entries(), query_count), (0, 3));

    cluster.state.lock().unavailable_shards.insert(ShardId(2));
    sleep(Duration::from_millis(100)).await;
    assert_eq!(router.check_readiness().await, Err(braid_router::ReadinessError::ShardUnavailable));
}
