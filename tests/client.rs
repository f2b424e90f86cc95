//! Tests of `braid-client`, including failover when its node fails.

use std::net::SocketAddr;
use std::time::Duration;

use braid_client::{
    Client, Code, Entry, Error, Event, Field, GroupSettings, Options, Start, StreamSettings,
    Subscription,
};
use braid_harness::wait_until;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::fixture;
use crate::grpc::{await_with_timeout, extract_rows, read_stored_rows, run_redis_command};

/// The number of entries consumed between two injected faults.
const ENTRIES_PER_FAULT: usize = 3000;
const ENTRY_COUNT: usize = 4 * ENTRIES_PER_FAULT;

fn build_fields(value: impl ToString) -> [Field; 1] {
    [Field::new("v", value.to_string())]
}

async fn collect_entries(mut subscription: Subscription) -> Vec<Entry> {
    let mut entries = Vec::new();
    while entries.len() < ENTRY_COUNT {
        let Event::Entry(entry) = subscription.next().await.unwrap() else {
            panic!("unexpected gap")
        };
        entries.push(entry);
    }
    entries
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn producer_subscribers_and_consumer_survive_node_crash_and_pause() {
    let mut cluster = fixture::start_cluster(3, &[]).await;
    let options = Options { keep_alive_timeout: Duration::from_secs(1), ..Options::default() };
    // Each task has its own client, so each must detect the failures independently.
    let addresses: Vec<SocketAddr> = cluster.nodes.iter().map(|node| node.http_address).collect();
    let connect = async || Client::connect(&addresses, options.clone()).await.unwrap();
    connect().await.ensure_group("s", "g", None).await.unwrap();
    let redis = &mut cluster.nodes[2].connect().await.unwrap();
    run_redis_command(redis, "BRAID.STREAM s PARTITIONS 1").await;

    let stream_reader =
        tokio::spawn(collect_entries(connect().await.subscribe("s", Start::Now).await.unwrap()));
    let partition_reader =
        tokio::spawn(collect_entries(connect().await.read_partition("s", 0, None).await.unwrap()));
    let mut consumer = connect().await.consume("s", "g", "c", 50).await.unwrap();
    let (count_sender, mut count_receiver) = watch::channel(0);
    let consumer_task = tokio::spawn(async move {
        let mut entries = Vec::new();
        while entries.len() < ENTRY_COUNT {
            entries.push(consumer.next().await.unwrap());
            consumer.ack(&entries[entries.len() - 1]).await.unwrap();
            count_sender.send_replace(entries.len());
        }
        consumer.flush().await.unwrap();
        entries
    });
    let (producer, mut producer_count_receiver) =
        (connect().await.producer("s"), count_receiver.clone());
    let producer_task = tokio::spawn(async move {
        let mut receipts = Vec::new();
        for n in 0..ENTRY_COUNT {
            // Stay at most 200 entries ahead, so that batches are in flight during every fault.
            producer_count_receiver.wait_for(|&acked_count| n < acked_count + 200).await.unwrap();
            receipts.push(producer.send(build_fields(n)).await.unwrap());
        }
        futures_util::future::try_join_all(receipts).await.unwrap()
    });

    let mut wait_for_acks = async |count| {
        drop(await_with_timeout(count_receiver.wait_for(|&it| it >= count)).await.unwrap())
    };
    wait_for_acks(ENTRIES_PER_FAULT).await;
    cluster.nodes[0].kill().unwrap();
    cluster.nodes[0].start().unwrap();
    wait_for_acks(2 * ENTRIES_PER_FAULT).await;
    cluster.nodes[1].pause().unwrap();
    wait_for_acks(3 * ENTRIES_PER_FAULT).await;
    cluster.nodes[1].resume().unwrap();

    let ids = await_with_timeout(producer_task).await.unwrap();
    let expected: Vec<_> = ids.into_iter().zip((0..).map(|n: usize| n.to_string())).collect();
    assert!(extract_rows(&await_with_timeout(stream_reader).await.unwrap()) == expected);
    assert!(extract_rows(&await_with_timeout(partition_reader).await.unwrap()) == expected);
    let mut consumed_rows = extract_rows(&await_with_timeout(consumer_task).await.unwrap());
    consumed_rows.sort_by_key(|(_, value)| value.parse::<usize>().unwrap());
    assert!(consumed_rows == expected);
    cluster.nodes[1].wait_until_ready().await.unwrap();
    assert!(read_stored_rows(redis, "s").await == expected);
    assert_eq!(run_redis_command(redis, "XPENDING s g - + 9").await, "[]");
}

#[tokio::test]
async fn subscription_fails_over_from_responsive_node_without_cluster() {
    let mut cluster = fixture::start_cluster(1, &[]).await;
    let edge = fixture::start_edge(&cluster, 2, &[]).await;
    // Simulates the side of a network partition that can still serve the stream.
    let fallback_cluster =
        braid_harness::Cluster::start(fixture::get_braid_path(), 1, &[]).await.unwrap();
    run_redis_command(&mut fallback_cluster.nodes[0].connect().await.unwrap(), "XADD s 1-0 v news")
        .await;

    let client = Client::connect(
        [edge.http_address, fallback_cluster.nodes[0].http_address],
        Options::default(),
    )
    .await;
    let mut subscription = client.unwrap().subscribe("s", Start::Now).await.unwrap();
    cluster.nodes[0].kill().unwrap();
    let event = await_with_timeout(subscription.next()).await.unwrap();
    assert_eq!(
        event,
        Event::Entry(Entry { id: "1-0".into(), fields: build_fields("news").into() })
    );
    assert_eq!(subscription.position(), "1-0");
}

#[tokio::test]
async fn ordered_group_redelivers_nacked_entry_before_next_with_same_key() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let client =
        Client::connect([cluster.nodes[0].http_address], Options::default()).await.unwrap();
    let stream_update = StreamSettings { partition_by: Some("key".into()), ..Default::default() };
    let settings = client.update_stream("s", stream_update).await.unwrap();
    assert_eq!(client.stream_settings("s").await.unwrap(), settings);
    client.ensure_group("s", "g", Some("0")).await.unwrap();
    let group_update = GroupSettings { ordered: Some(true), ..Default::default() };
    let policy = client.update_group("s", "g", group_update).await.unwrap();
    client.ensure_group("s", "g", None).await.unwrap();
    assert_eq!(client.group_settings("s", "g").await.unwrap(), policy);
    assert_eq!(client.cluster().await.unwrap().nodes.len(), 1);

    let producer = client.producer("s");
    for value in ["paid", "sent"] {
        producer.send([Field::new("key", "ada"), Field::new("v", value)]).await.unwrap();
    }
    let mut consumer = client.consume("s", "g", "c", 10).await.unwrap();
    let nacked_entry = await_with_timeout(consumer.next()).await.unwrap();
    consumer.nack(&nacked_entry);
    for value in ["paid", "sent"] {
        let entry = await_with_timeout(consumer.next()).await.unwrap();
        assert_eq!(entry.get("v").unwrap(), value.as_bytes());
        consumer.ack(&entry).await.unwrap();
    }
    consumer.flush().await.unwrap();
    let group = &client.groups("s").await.unwrap()[0];
    assert_eq!((group.pending, group.lag), (0, 0));
}

#[derive(Clone, Copy, PartialEq)]
enum ProxyMode {
    Forward,
    DropReplies,
    Disconnect,
}

/// Starts a TCP proxy for one connection to `node`. Returns its address and a sender for its mode.
async fn spawn_proxy(node: SocketAddr) -> (SocketAddr, watch::Sender<ProxyMode>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, (mode_sender, mut mode_receiver)) =
        (listener.local_addr().unwrap(), watch::channel(ProxyMode::Forward));
    tokio::spawn(async move {
        let (mut from_client, mut to_client) = listener.accept().await?.0.into_split();
        let (mut from_node, mut to_node) = TcpStream::connect(node).await?.into_split();
        let (current_mode, mut buffer) = (mode_receiver.clone(), [0; 4096]);
        let forward_replies = async {
            while let length @ 1.. = from_node.read(&mut buffer).await? {
                if *current_mode.borrow() == ProxyMode::Forward {
                    to_client.write_all(&buffer[..length]).await?;
                }
            }
            std::io::Result::Ok(())
        };
        tokio::select! {
            _ = mode_receiver.wait_for(|&it| it == ProxyMode::Disconnect) => Ok(()),
            result = tokio::io::copy(&mut from_client, &mut to_node) => result.map(drop),
            result = forward_replies => result,
        }
    });
    (address, mode_sender)
}

#[tokio::test]
async fn batch_with_lost_reply_is_resolved_or_reported_without_duplicates() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let (node, redis) = (&cluster.nodes[0], &mut cluster.nodes[0].connect().await.unwrap());
    for (stream, clears_idempotency_keys) in [("remembers", false), ("forgets", true)] {
        let (address, proxy_mode) = spawn_proxy(node.http_address).await;
        let options =
            Options { keep_alive_timeout: braid_harness::DEFAULT_TIMEOUT, ..Options::default() };
        let producer =
            Client::connect([address, node.http_address], options).await.unwrap().producer(stream);
        producer.send(build_fields("first")).await.unwrap().await.unwrap();

        proxy_mode.send_replace(ProxyMode::DropReplies);
        let in_doubt_receipt = producer.send(build_fields("in doubt")).await.unwrap();
        let is_added =
            async || Ok((read_stored_rows(redis, stream).await.len() == 2).then_some(()));
        wait_until("the entry", is_added).await.unwrap();
        let queued_receipt = producer.send(build_fields("behind")).await.unwrap();
        if clears_idempotency_keys {
            run_redis_command(redis, &format!("XCFGSET {stream} IDMP-MAXSIZE 5")).await;
        }
        proxy_mode.send_replace(ProxyMode::Disconnect);

        let (in_doubt_result, queued_result) =
            (await_with_timeout(in_doubt_receipt).await, await_with_timeout(queued_receipt).await);
        let ids: Vec<String> =
            read_stored_rows(redis, stream).await.into_iter().map(|row| row.0).collect();
        if clears_idempotency_keys {
            std::assert_matches!(in_doubt_result, Err(Error::Unknown(_)), "{in_doubt_result:?}");
            assert_eq!((queued_result, ids.len()), (Err(Error::Stopped), 2));
            assert_eq!(producer.flush().await, in_doubt_result.map(drop));
        } else {
            assert_eq!([in_doubt_result.unwrap(), queued_result.unwrap()], ids[1..]);
        }
    }
}

#[tokio::test]
async fn producer_survives_idempotency_reset_and_reports_unapplied_writes() {
    let mut cluster = fixture::start_cluster(1, &[]).await;
    let redis = &mut cluster.nodes[0].connect().await.unwrap();
    let options = Options { retry_timeout: Duration::ZERO, ..Options::default() };
    let client = Client::connect([cluster.nodes[0].http_address], options).await.unwrap();
    let producer = client.producer("s");
    for reset_command in ["XCFGSET s IDMP-MAXSIZE 1", "DEL s"] {
        producer.send(build_fields("before")).await.unwrap().await.unwrap();
        run_redis_command(redis, reset_command).await;
    }
    for invalid_fields in [vec![], vec![Field::new("v", vec![0; 2 << 20])]] {
        assert!(matches!(producer.send(invalid_fields).await, Err(Error::Invalid(_))));
    }
    let largest_receipt = producer.send(build_fields("x".repeat((2 << 20) - 150))).await.unwrap();
    assert_eq!(largest_receipt.await.unwrap(), read_stored_rows(redis, "s").await[0].0);

    let lookup_result = client.stream("missing").await;
    std::assert_matches!(
        lookup_result,
        Err(Error::Refused { code: Code::NotFound, .. }),
        "{lookup_result:?}"
    );
    cluster.nodes[0].kill().unwrap();
    std::assert_matches!(client.stream("s").await, Err(Error::Unavailable(_)));
    let send_result = producer.send(build_fields("unsent")).await.unwrap().await;
    std::assert_matches!(send_result, Err(Error::Unavailable(_)), "{send_result:?}");
}
