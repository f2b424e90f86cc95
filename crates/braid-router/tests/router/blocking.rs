use std::future::pending as never;
use std::time::Duration;

use braid_protocol::command::ReadFrom;
use braid_protocol::{Command, EntryId, ShardId};
use braid_router::{BlockTimeout, Error, Request, Response, Router};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::mock_cluster::MockCluster;
use crate::requests::*;

const SHORT_DELAY: Duration = Duration::from_millis(100);

async fn spawn_blocked_read(router: &Router, read: Command) -> JoinHandle<Result<Response, Error>> {
    let mut client = router.create_client();
    let reader = tokio::spawn(async move {
        client.run_blocking_read(read, BlockTimeout::Forever, || {}, never()).await
    });
    sleep(SHORT_DELAY).await;
    reader
}

/// Yields until the other tasks are idle, without advancing virtual time.
async fn yield_to_other_tasks() {
    for _ in 0..20 {
        tokio::task::yield_now().await;
    }
}

#[tokio::test(start_paused = true)]
async fn blocking_reader_receives_every_entry_regardless_of_write_timing() {
    let cluster = MockCluster::new(2, 0);
    let (router, key) = (cluster.start_router(), &cluster.find_key_in_shard(0));
    let (mut reader, mut writer) = (router.create_client(), cluster.start_router().create_client());
    let write = async {
        for value in 0..300_u64 {
            run_request(&mut writer, build_append(key, [value.to_string()])).await.unwrap();
            sleep(Duration::from_millis(value % 9)).await;
        }
    };
    let read_all = async {
        let mut received: Vec<(EntryId, String)> = Vec::new();
        while received.len() < 300 {
            let after = ReadFrom::After(received.last().map_or(EntryId::MIN, |row| row.0));
            let response = reader
                .run_blocking_read(
                    build_read(&[key], after, None),
                    BlockTimeout::For(SHORT_DELAY),
                    || {},
                    never(),
                )
                .await;
            let entries = collect_entries(&response.unwrap());
            assert!(!entries.is_empty(), "a wake-up was lost after {} entries", received.len());
            received.extend(entries);
        }
        received
    };
    let ((), received) = tokio::join!(write, read_all);
    assert!(received.iter().map(|row| row.1.parse::<u64>().unwrap()).eq(0..300));
    assert_eq!(router.count_blocked_clients_and_keys(), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn blocked_consumers_are_served_in_fifo_order_without_spurious_wakeups() {
    let cluster = MockCluster::new(2, 0);
    let (router, key) = (cluster.start_router(), &cluster.find_key_in_shard(0));
    run_request(&mut router.create_client(), build_create_group(key)).await.unwrap();
    let mut consumers = Vec::new();
    for name in 0..50 {
        consumers
            .push(spawn_blocked_read(&router, build_group_read(&[key], &name.to_string())).await);
    }
    let initial_query_count = cluster.state.lock().query_count;
    run_request(&mut router.create_client(), build_append(key, ["a", "b", "c"])).await.unwrap();
    for (consumer, value) in consumers.drain(..3).zip(["a", "b", "c"]) {
        assert_eq!(collect_values(&consumer.await.unwrap().unwrap()), [value]);
    }
    sleep(SHORT_DELAY).await;
    assert_eq!(router.count_blocked_clients_and_keys(), (47, 1));
    assert!(cluster.state.lock().query_count - initial_query_count <= 2);
}

#[tokio::test(start_paused = true)]
async fn blocked_reader_keeps_position_during_outage() {
    let cluster = MockCluster::new(2, 0);
    let (router, key_a, key_b) =
        (cluster.start_router(), &cluster.find_key_in_shard(0), &cluster.find_key_in_shard(1));
    run_request(&mut router.create_client(), build_append(key_a, ["old"])).await.unwrap();
    let reader =
        spawn_blocked_read(&router, build_read(&[key_a, key_b], ReadFrom::End, None)).await;
    cluster.state.lock().unavailable_shards.insert(ShardId(1));
    sleep(Duration::from_secs(60)).await;
    assert!(!reader.is_finished());
    cluster.state.lock().unavailable_shards.clear();
    run_request(&mut router.create_client(), build_append(key_b, ["new"])).await.unwrap();
    assert_eq!(collect_values(&reader.await.unwrap().unwrap()), ["new"]);
}

#[tokio::test(start_paused = true)]
async fn interrupted_consumer_receives_no_delivery() {
    let cluster = MockCluster::new(1, 0);
    let (router, key) = (cluster.start_router(), &cluster.find_key_in_shard(0));
    let mut client = router.create_client();
    run_request(&mut client, build_create_group(key)).await.unwrap();
    let interrupted_read = client
        .run_blocking_read(
            build_group_read(&[key], "gone"),
            BlockTimeout::Forever,
            || {},
            sleep(SHORT_DELAY),
        )
        .await;
    assert!(interrupted_read.unwrap().reply.is_empty_result());
    run_request(&mut client, build_append(key, ["a"])).await.unwrap();
    sleep(SHORT_DELAY).await;
    assert_eq!(
        (get_pending_count(&mut client, key).await, router.count_blocked_clients_and_keys()),
        (0, (0, 0))
    );
}

#[tokio::test(start_paused = true)]
async fn reads_and_empty_polls_append_no_log_entries() {
    let cluster = MockCluster::new(2, 0);
    let (mut client, key) = (cluster.start_router().create_client(), &cluster.find_key_in_shard(0));
    let poll = || Request::Command(build_group_read(&[key], "c"));
    client.run_pipeline(vec![build_create_group(key), build_append(key, ["a"]), poll()]).await;
    let initial_log_entry_count = cluster.count_log_entries();
    for _ in 0..100 {
        assert!(run_request(&mut client, poll()).await.unwrap().reply.is_empty_result());
        assert_eq!(read_all_values(&mut client, key).await, ["a"]);
        sleep(SHORT_DELAY).await;
    }
    assert_eq!(cluster.count_log_entries(), initial_log_entry_count);
}

#[tokio::test(start_paused = true)]
async fn write_after_empty_poll_in_same_log_entry_wakes_reader() {
    let cluster = MockCluster::new(1, 0);
    let (router, key) = (cluster.start_router(), &cluster.find_key_in_shard(0));
    run_request(&mut router.create_client(), build_create_group(key)).await.unwrap();
    let initial_log_entry_count = cluster.count_log_entries();
    // While these are in flight, the poll and the write are queued for the same proposal.
    for name in ["a", "b"] {
        let (mut client, filler_request) =
            (router.create_client(), Request::Command(build_group_read(&[key], name)));
        tokio::spawn(async move { run_request(&mut client, filler_request).await });
        yield_to_other_tasks().await;
    }
    // A new consumer's poll goes through the log, even if its result is empty.
    let (mut client, poll) = (router.create_client(), build_group_read(&[key], "new"));
    let reader = tokio::spawn(async move {
        client.run_blocking_read(poll, BlockTimeout::Forever, || {}, never()).await
    });
    yield_to_other_tasks().await;
    run_request(&mut router.create_client(), build_append(key, ["a"])).await.unwrap();

    let reader_result = timeout(Duration::from_secs(60), reader)
        .await
        .expect("the blocked reader was not woken within 60 s");
    assert_eq!(collect_values(&reader_result.unwrap().unwrap()), ["a"]);
    // Two filler proposals, the shared proposal, and the delivery.
    assert_eq!(cluster.count_log_entries() - initial_log_entry_count, 4);
}
