use std::future::pending as never;
use std::time::Duration;

use braid_protocol::command::{
    IdSet, NewId, Precision, ReadFrom, References, SetId, StreamOp, Threshold, Trim,
};
use braid_protocol::{Command, EntryId, Key, ShardId};
use braid_router::{BlockTimeout, Client, FeedSubscriber, Gap, Request, Start};
use futures_util::future::join_all;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{sleep, timeout};

use crate::mock_cluster::MockCluster;
use crate::requests::*;

const SHORT_DELAY: Duration = Duration::from_millis(500);

fn build_id(ms: u64) -> EntryId {
    EntryId::new(ms, 0)
}

/// Builds an append of one entry whose ID and value are both `ms`.
fn build_append_at(key: &Key, ms: u64) -> Request {
    let Request::Append(mut append) = build_append(key, [ms.to_string()]) else { unreachable!() };
    append.options.id = NewId::Exact(build_id(ms));
    Request::Append(append)
}

fn build_trim(key: &Key, length: u64) -> Request {
    let (threshold, precision) = (Threshold::MaxLen(length), Precision::Exact);
    build_stream_request(
        key,
        StreamOp::Trim(Trim { threshold, precision, references: References::Keep }),
    )
}

async fn read_blocking(
    client: &mut Client,
    key: &Key,
    after: EntryId,
    block_timeout: BlockTimeout,
) -> Vec<(EntryId, String)> {
    let read = build_read(&[key], ReadFrom::After(after), None);
    collect_entries(&client.run_blocking_read(read, block_timeout, || {}, never()).await.unwrap())
}

async fn read_next_page(subscriber: &mut FeedSubscriber) -> (Option<Gap>, Vec<String>) {
    let page = timeout(10 * SHORT_DELAY, subscriber.next_page(&LINE_FORMAT)).await.unwrap();
    (page.gap, parse_lines(&page.entries).into_iter().map(|row| row.1).collect())
}

/// Counts the queries needed to deliver 20 entries to each of `reader_count` readers.
async fn count_queries_for_readers(reader_count: usize) -> usize {
    let cluster = MockCluster::new(2, 0);
    let (router, key) = (cluster.start_router(), &cluster.find_key_in_shard(0));
    let read_all = |mut client| async move {
        for ms in 1..=20 {
            let actual =
                read_blocking(&mut client, key, build_id(ms - 1), BlockTimeout::Forever).await;
            assert_eq!(actual, [(build_id(ms), ms.to_string())]);
        }
    };
    let write = async {
        sleep(SHORT_DELAY).await;
        assert_eq!(router.count_blocked_clients_and_keys(), (reader_count, 1));
        let initial_query_count = cluster.state.lock().query_count;
        for ms in 1..=20 {
            run_request(&mut router.create_client(), build_append_at(key, ms)).await.unwrap();
            sleep(SHORT_DELAY).await;
        }
        cluster.state.lock().query_count - initial_query_count
    };
    let (query_count, _) =
        tokio::join!(write, join_all((0..reader_count).map(|_| read_all(router.create_client()))));
    sleep(10 * SHORT_DELAY).await;
    assert_eq!(
        (router.count_blocked_clients_and_keys(), router.count_feeds_and_readers()),
        ((0, 0), (0, 0))
    );
    query_count
}

#[tokio::test(start_paused = true)]
async fn home_query_count_is_independent_of_reader_count() {
    let (few_readers_count, many_readers_count) =
        (count_queries_for_readers(3).await, count_queries_for_readers(600).await);
    assert!(
        few_readers_count <= 40 && many_readers_count <= 40,
        "{few_readers_count} and {many_readers_count} queries"
    );
}

/// Holds after any recent change to the stream, whether or not that change notified the feed.
#[tokio::test(start_paused = true)]
async fn feed_read_matches_home_shard_read() {
    for seed in 0..20 {
        let (cluster, mut rng) = (MockCluster::new(1, seed), StdRng::seed_from_u64(seed));
        let (router, key) = (cluster.start_router(), &cluster.find_key_in_shard(0));
        let _feed_subscriber = router.subscribe(key, Start::Last(0)).await.unwrap();
        let (mut reader, mut writer, mut feed_reply_count) =
            (router.create_client(), cluster.start_router().create_client(), 0);
        let mut last_ms: u64 = 0;
        for _ in 0..150 {
            for _ in 0..rng.random_range(0..3) {
                let recent_id = build_id(last_ms.saturating_sub(rng.random_range(0..4)));
                let change = match rng.random_range(0..20) {
                    0 => Request::Command(Command::Delete(vec![key.clone()])),
                    1 => build_trim(key, rng.random_range(0..3)),
                    2 => build_stream_request(key, StreamOp::Delete(IdSet::from_iter([recent_id]))),
                    3 => {
                        let set = SetId { last: recent_id, entries_added: None, max_deleted: None };
                        build_stream_request(key, StreamOp::SetId(Box::new(set)))
                    }
                    4 => build_append_at(key, recent_id.ms.max(1)),
                    _ => {
                        last_ms += 1;
                        build_append_at(key, last_ms)
                    }
                };
                let _ = run_request(&mut writer, change).await;
            }
            let after = ReadFrom::After(build_id(last_ms.saturating_sub(rng.random_range(0..4))));
            let read = build_read(&[key], after, None);
            let block_timeout = BlockTimeout::For(Duration::from_millis(20));
            let actual = reader
                .run_blocking_read(read.clone(), block_timeout, || {}, never())
                .await
                .unwrap();
            let expected = run_request(&mut reader, Request::Command(read)).await.unwrap();
            assert_eq!(collect_entries(&actual), collect_entries(&expected), "seed {seed}");
            feed_reply_count += usize::from(!actual.feed_slices.is_empty());
        }
        assert!(feed_reply_count > 20, "only {feed_reply_count} replies came from the feed");
    }
}

#[tokio::test(start_paused = true)]
async fn late_and_slow_subscribers_receive_every_entry_once() {
    let cluster = MockCluster::new(3, 0);
    let (router, key) = (cluster.start_router(), &cluster.find_key_in_shard(0));
    let (mut writer, padding) = (cluster.start_router().create_client(), "x".repeat(10_000));
    run_request(&mut writer, build_partition_settings(key, 3, false)).await.unwrap();
    cluster.state.lock().fault_rate = 0.05;
    let run_subscriber = async |delay_ms: u64, read_interval_ms: u64| {
        sleep(Duration::from_millis(delay_ms)).await;
        let mut subscriber = router.subscribe(key, Start::After(EntryId::MIN)).await.unwrap();
        let mut received: Vec<usize> = Vec::new();
        while received.len() < 1200 {
            let (gap, values) = read_next_page(&mut subscriber).await;
            assert!(gap.is_none() && values.len() <= 4);
            received
                .extend(values.iter().map(|it| it.trim_end_matches('x').parse::<usize>().unwrap()));
            sleep(Duration::from_millis(read_interval_ms)).await;
        }
        assert!(received.into_iter().eq(0..1200));
    };
    let write = async {
        for batch_index in 0..120 {
            let values =
                (0..10).map(|entry_index| format!("{}{padding}", batch_index * 10 + entry_index));
            run_request(&mut writer, build_append(key, values)).await.unwrap();
        }
    };
    tokio::join!(
        write,
        run_subscriber(0, 0),
        run_subscriber(0, 200),
        run_subscriber(300, 0),
        run_subscriber(60_000, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn subscriber_starts_at_requested_position_and_reports_gap_once() {
    let cluster = MockCluster::new(1, 0);
    let (router, key) = (cluster.start_router(), &cluster.find_key_in_shard(0));
    let mut writer = router.create_client();
    writer
        .run_pipeline(
            (1..=6).map(|ms| build_append_at(key, ms)).chain([build_trim(key, 3)]).collect(),
        )
        .await;
    let read_first_page =
        async |start| read_next_page(&mut router.subscribe(key, start).await.unwrap()).await;
    let all_values = || vec!["4".to_owned(), "5".into(), "6".into()];
    assert_eq!(read_first_page(Start::Last(2)).await, (None, all_values()[1..].into()));
    assert_eq!(read_first_page(Start::Last(9)).await, (None, all_values()));
    assert_eq!(read_first_page(Start::After(build_id(3))).await, (None, all_values()));
    assert_eq!(
        read_first_page(Start::After(build_id(1))).await,
        (Some(Gap { after: build_id(1), through: build_id(3) }), all_values())
    );

    let mut live_subscriber = router.subscribe(key, Start::Last(0)).await.unwrap();
    writer
        .run_pipeline(vec![build_append_at(key, 7), build_append_at(key, 8), build_trim(key, 0)])
        .await;
    assert_eq!(
        read_next_page(&mut live_subscriber).await,
        (Some(Gap { after: build_id(6), through: build_id(8) }), vec![])
    );
    assert!(timeout(SHORT_DELAY, live_subscriber.next_page(&LINE_FORMAT)).await.is_err());
    run_request(&mut writer, build_append_at(key, 9)).await.unwrap();
    assert_eq!(read_next_page(&mut live_subscriber).await, (None, vec!["9".into()]));
}

#[tokio::test(start_paused = true)]
async fn subscriber_waits_for_stream_creation_and_outage_recovery() {
    let cluster = MockCluster::new(1, 0);
    let (router, key) = (cluster.start_router(), &cluster.find_key_in_shard(0));
    let mut subscriber = router.subscribe(key, Start::Last(0)).await.unwrap();
    run_request(&mut router.create_client(), build_append(key, ["a"])).await.unwrap();
    assert_eq!(read_next_page(&mut subscriber).await.1, ["a"]);
    cluster.state.lock().unavailable_shards.insert(ShardId(0));
    assert!(timeout(Duration::from_secs(60), subscriber.next_page(&LINE_FORMAT)).await.is_err());
    cluster.state.lock().unavailable_shards.clear();
    run_request(&mut router.create_client(), build_append(key, ["b"])).await.unwrap();
    assert_eq!(read_next_page(&mut subscriber).await.1, ["b"]);
}
