//! Tests which waits the default request timeout bounds, and which requests it must not fail.

use std::collections::VecDeque;
use std::future::pending;
use std::time::Duration;

use braid_protocol::command::{End, Move, ReadFrom};
use braid_protocol::{Command, Key, ShardId};
use braid_router::{BlockTimeout, Error, Request, RequestTimeout};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use crate::lists::build_push;
use crate::mock_cluster::{MockCluster, MockState};
use crate::requests::*;

/// redis-py and go-redis retry after 5 s. This leaves 500 ms for network latency.
const MAX_REPLY_TIME: Duration = Duration::from_millis(4500);

fn build_move(from: &Key, to: &Key) -> Request {
    let (from, to) = (from.clone(), to.clone());
    let command =
        Move { from, to, from_end: End::Front, to_end: End::Back, count: None, has_blocked: false };
    Request::Command(Command::Move(Box::new(command)))
}

#[test]
fn default_timeout_is_valid_for_every_election_timeout() {
    for (election_ms, expected_ms) in [(100, 4000), (500, 4000), (3000, 12_000), (60_000, 240_000)]
    {
        let timeout = RequestTimeout::new(None, Duration::from_millis(election_ms)).unwrap();
        assert_eq!(timeout.duration(), Duration::from_millis(expected_ms));
    }
}

#[tokio::test(start_paused = true)]
async fn all_request_types_time_out_before_clients_retry() {
    let faults: [fn(&mut MockState); 3] = [
        |state| _ = state.unavailable_shards.insert(ShardId(1)),
        |state| {
            (state.should_hang_queries, state.reply_dropping_shards) = (true, [ShardId(1)].into())
        },
        |state| (state.should_hang_queries, state.uncommitted_proposals) = (true, Some(Vec::new())),
    ];
    for inject_fault in faults {
        let cluster = MockCluster::new(2, 0);
        let (router, list_key, stream_key) =
            (cluster.start_router(), cluster.find_key_in_shard(0), cluster.find_key_in_shard(1));
        let destination = Key { db: 1, ..stream_key.clone() };
        router
            .create_client()
            .run_pipeline(vec![build_push(&list_key, 0..9), build_create_group(&stream_key)])
            .await;
        inject_fault(&mut cluster.state.lock());
        let requests = [
            build_append(&stream_key, ["v"]),
            build_full_range(&stream_key, false),
            Request::Command(build_group_read(&[&stream_key], "c")),
            build_move(&list_key, &destination),
            build_move(&list_key, &destination),
        ];
        let started_at = Instant::now();
        let single_requests =
            join_all(requests.map(async |it| run_request(&mut router.create_client(), it).await));
        let (mut writer, mut reader) = (router.create_client(), router.create_client());
        let transaction = writer.run_transaction(
            vec![],
            vec![build_push(&list_key, 0..1), build_append(&stream_key, ["v"])],
        );
        let block_timeout = BlockTimeout::For(Duration::from_secs(2));
        let blocked_read = reader.run_blocking_read(
            build_group_read(&[&stream_key], "c"),
            block_timeout,
            || {},
            pending(),
        );
        let (single_requests, transaction, blocked_read) =
            tokio::join!(single_requests, transaction, blocked_read);
        assert!(started_at.elapsed() < MAX_REPLY_TIME, "{:?}", started_at.elapsed());
        assert!(
            single_requests.iter().all(|it| it.as_ref().is_err_and(Error::is_outage)),
            "{single_requests:?}"
        );
        assert!(transaction.is_err() && blocked_read.is_err());
    }
}

#[tokio::test(start_paused = true)]
async fn home_and_partition_waits_share_one_deadline() {
    let cluster = MockCluster::new(2, 0);
    let (mut client, key) = (cluster.start_router().create_client(), &cluster.find_key_in_shard(0));
    client
        .run_pipeline(vec![
            build_partition_settings(key, 2, true),
            build_append(key, (0..30).map(|n| n.to_string())),
        ])
        .await;
    cluster.state.lock().unavailable_shards = [ShardId(0), ShardId(1)].into();
    let restore_home = async {
        sleep(Duration::from_secs(3)).await;
        cluster.state.lock().unavailable_shards.remove(&ShardId(0));
    };
    let read = timeout(MAX_REPLY_TIME, run_request(&mut client, build_full_range(key, false)));
    let (read, _) = tokio::join!(read, restore_home);
    assert_eq!(read.unwrap().unwrap_err(), Error::Unavailable(ShardId(1)));
}

#[tokio::test(start_paused = true)]
async fn failed_router_locks_and_tickets_expire_within_request_timeout() {
    let cluster = MockCluster::new(2, 0);
    let (routers, list_key, stream_key) = (
        [cluster.start_router(), cluster.start_router()],
        cluster.find_key_in_shard(0),
        cluster.find_key_in_shard(1),
    );
    let run_transaction = async |router_index: usize| {
        let requests = vec![build_push(&list_key, 0..1), build_append(&stream_key, ["v"])];
        routers[router_index].create_client().run_transaction(vec![], requests).await
    };
    // When their router stops, one transaction holds the lock and another is queued for it.
    cluster.state.lock().should_reject_order_records = true;
    let orphans = join_all([0, 0].map(&run_transaction));
    timeout(Duration::from_millis(50), orphans).await.unwrap_err();
    cluster.state.lock().should_reject_order_records = false;
    timeout(Duration::from_secs(3), run_transaction(1)).await.unwrap().unwrap();
    assert_eq!(read_all_values(&mut routers[1].create_client(), &stream_key).await, ["v"]);
}

#[tokio::test(start_paused = true)]
async fn blocking_read_started_during_outage_waits_for_recovery() {
    let cluster = MockCluster::new(1, 0);
    let (router, key) = (cluster.start_router(), &cluster.find_key_in_shard(0));
    run_request(&mut router.create_client(), build_append(key, ["v"])).await.unwrap();
    cluster.state.lock().unavailable_shards.insert(ShardId(0));
    let end_outage = async {
        sleep(Duration::from_secs(60)).await;
        cluster.state.lock().unavailable_shards.clear();
    };
    let (mut client, command) =
        (router.create_client(), build_read(&[key], ReadFrom::LastEntry, None));
    let blocked_read = client.run_blocking_read(command, BlockTimeout::Forever, || {}, pending());
    assert_eq!(collect_values(&tokio::join!(blocked_read, end_outage).0.unwrap()), ["v"]);
}

#[tokio::test(start_paused = true)]
async fn pipeline_of_sequential_commits_replies_incrementally() {
    let cluster = MockCluster::new(2, 0);
    let (mut client, from, to) = (
        cluster.start_router().create_client(),
        cluster.find_key_in_shard(0),
        cluster.find_key_in_shard(1),
    );
    run_request(&mut client, build_push(&from, 0..100)).await.unwrap();
    cluster.state.lock().commit_latency = Duration::from_millis(50);
    let mut requests: VecDeque<Request> = (0..100).map(|_| build_move(&from, &to)).collect();
    let (started_at, mut reply_count) = (Instant::now(), 0);
    while !requests.is_empty() {
        let slice = timeout(Duration::from_secs(1), client.run_slice(&mut requests)).await.unwrap();
        assert!(slice.iter().all(Result::is_ok), "{slice:?}");
        reply_count += slice.len();
    }
    assert!(reply_count == 100 && started_at.elapsed() > 2 * MAX_REPLY_TIME);
}

#[tokio::test(start_paused = true)]
async fn stall_shorter_than_timeout_rejects_no_queued_write() {
    let cluster = MockCluster::new(1, 0);
    let (router, key) = (cluster.start_router(), &cluster.find_key_in_shard(0));
    run_request(&mut router.create_client(), build_append(key, ["first"])).await.unwrap();
    cluster.state.lock().commit_latency = Duration::from_millis(2600);
    // Each write fills a proposal, so all but two are queued during the stall.
    let value = "v".repeat(1 << 20);
    let writes = (0..4).map(async |index| {
        sleep(index * Duration::from_millis(10)).await;
        run_request(&mut router.create_client(), build_append(key, [&value])).await
    });
    let end_stall = async {
        sleep(Duration::from_secs(1)).await;
        cluster.state.lock().commit_latency = Duration::ZERO;
    };
    let (results, ()) = tokio::join!(join_all(writes), end_stall);
    let errors: Vec<Error> = results.into_iter().filter_map(Result::err).collect();
    assert!(errors.is_empty(), "{errors:?}");
}

#[tokio::test(start_paused = true)]
async fn overloaded_shard_sheds_excess_writes_and_commits_the_rest() {
    let cluster = MockCluster::new(1, 0);
    let (router, key) = (cluster.start_router(), &cluster.find_key_in_shard(0));
    run_request(&mut router.create_client(), build_append(key, ["first"])).await.unwrap();
    cluster.state.lock().commit_latency = Duration::from_millis(600);
    // Each write fills a proposal, and writes arrive three times as fast as the shard commits them.
    let value = "v".repeat(1 << 20);
    let writes = (0..40).map(async |index| {
        sleep(index * Duration::from_millis(100)).await;
        timeout(
            MAX_REPLY_TIME,
            run_request(&mut router.create_client(), build_append(key, [&value])),
        )
        .await
        .unwrap()
    });
    let errors: Vec<Error> = join_all(writes).await.into_iter().filter_map(Result::err).collect();
    assert!(errors.iter().all(|error| *error == Error::Unavailable(ShardId(0))), "{errors:?}");
    assert!((1..=20).contains(&errors.len()), "{} errors", errors.len());
    assert_eq!(read_all_values(&mut router.create_client(), key).await.len(), 41 - errors.len());
}

#[tokio::test(start_paused = true)]
async fn transaction_holds_no_lock_while_a_participant_has_no_leader() {
    let cluster = MockCluster::new(2, 0);
    let (router, from, to) =
        (cluster.start_router(), cluster.find_key_in_shard(0), cluster.find_key_in_shard(1));
    run_request(&mut router.create_client(), build_push(&from, 0..1)).await.unwrap();
    cluster.state.lock().unavailable_shards.insert(ShardId(1));
    let blocked_move =
        async { run_request(&mut router.create_client(), build_move(&from, &to)).await };
    let write = async {
        sleep(Duration::from_millis(100)).await;
        timeout(
            Duration::from_millis(100),
            run_request(&mut router.create_client(), build_push(&from, 1..2)),
        )
        .await
    };
    let (move_result, write_result) = tokio::join!(blocked_move, write);
    assert_eq!(move_result.unwrap_err(), Error::Unavailable(ShardId(1)));
    write_result.expect("the write waited for a lock").unwrap();
}
