//! Tests of pub/sub across nodes and edges. The expected replies were recorded from Redis 8.8.

use braid_harness::{Client, wait_until};

use crate::fixture;

/// Sends `command` unless it is empty, and asserts that the raw replies equal `expected`, in which
/// each CRLF is written as a space.
async fn assert_raw_reply(client: &mut Client, command: &str, expected: &str) {
    if !command.is_empty() {
        client.queue_command(&command.split(' ').collect::<Vec<_>>());
        client.flush().await.unwrap();
    }
    let mut replies = String::new();
    while replies.len() < expected.len() {
        replies +=
            &str::from_utf8(&client.read_raw_reply().await.unwrap()).unwrap().replace("\r\n", " ");
    }
    assert_eq!(replies.trim_end(), expected, "{command}");
}

#[tokio::test]
async fn subscriptions_and_counts_are_cluster_wide_in_resp2_and_resp3() {
    let cluster = fixture::start_cluster(3, &[]).await;
    let (subscriber_edge, publisher_edge) =
        (fixture::start_edge(&cluster, 4, &[]).await, fixture::start_edge(&cluster, 5, &[]).await);
    let (resp2_client, resp3_client) = (
        &mut subscriber_edge.connect().await.unwrap(),
        &mut cluster.nodes[1].connect().await.unwrap(),
    );
    let publisher = &mut publisher_edge.connect().await.unwrap();
    assert_raw_reply(resp2_client, "UNSUBSCRIBE", "*3 $11 unsubscribe $-1 :0").await;
    assert_raw_reply(
        resp2_client,
        "SUBSCRIBE c c",
        "*3 $9 subscribe $1 c :1 *3 $9 subscribe $1 c :1",
    )
    .await;
    assert_raw_reply(resp2_client, "PSUBSCRIBE c*", "*3 $10 psubscribe $2 c* :2").await;
    assert_raw_reply(resp2_client, "PING", "*2 $4 pong $0").await;
    let context_error =
        "only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context";
    assert_raw_reply(resp2_client, "GET k", &format!("-ERR Can't execute 'get': {context_error}"))
        .await;
    resp3_client.run_command("HELLO 3").await.unwrap();
    assert_raw_reply(resp3_client, "SUBSCRIBE c", ">3 $9 subscribe $1 c :1").await;
    assert_raw_reply(resp3_client, "SSUBSCRIBE c", ">3 $10 ssubscribe $1 c :1").await;
    assert_raw_reply(resp3_client, "GET k", "_").await;

    assert_raw_reply(publisher, "PUBSUB NUMSUB c d", "*4 $1 c :2 $1 d :0").await;
    assert_raw_reply(publisher, "PUBSUB SHARDNUMSUB c", "*2 $1 c :1").await;
    assert_raw_reply(publisher, "PUBSUB CHANNELS", "*1 $1 c").await;
    assert_raw_reply(publisher, "PUBSUB SHARDCHANNELS d*", "*0").await;
    assert_raw_reply(publisher, "PUBSUB NUMPAT", ":1").await;
    assert_raw_reply(publisher, "PUBLISH d x", ":0").await;
    assert_raw_reply(publisher, "PUBLISH c x", ":3").await;
    assert_raw_reply(publisher, "SPUBLISH c y", ":1").await;
    assert_raw_reply(resp2_client, "", "*3 $7 message $1 c $1 x *4 $8 pmessage $2 c* $1 c $1 x")
        .await;
    assert_raw_reply(resp3_client, "", ">3 $7 message $1 c $1 x >3 $8 smessage $1 c $1 y").await;

    assert_raw_reply(resp2_client, "UNSUBSCRIBE", "*3 $11 unsubscribe $1 c :1").await;
    assert_raw_reply(publisher, "PUBSUB NUMSUB c", "*2 $1 c :1").await;
    assert_raw_reply(resp2_client, "RESET", "+RESET").await;
    assert_raw_reply(resp2_client, "GET k", "$-1").await;
    drop(subscriber_edge);
    assert_raw_reply(
        &mut cluster.nodes[1].connect().await.unwrap(),
        "CLIENT KILL TYPE pubsub",
        ":1",
    )
    .await;
    let has_no_subscribers =
        async || Ok((publisher.run_command("PUBLISH c z").await?.as_integer()? == 0).then_some(()));
    wait_until("the subscriptions to be removed", has_no_subscribers).await.unwrap();
}

#[tokio::test]
async fn messages_keep_order_and_resume_after_publisher_node_restarts() {
    let mut cluster = fixture::start_cluster(3, &[]).await;
    let subscriber = &mut cluster.nodes[0].connect().await.unwrap();
    assert_raw_reply(subscriber, "SUBSCRIBE c", "*3 $9 subscribe $1 c :1").await;
    for _ in 0..2 {
        let build_publish = |index| vec!["PUBLISH".to_owned(), "c".into(), format!("{index}")];
        let mut publisher = cluster.nodes[2].connect().await.unwrap();
        let receiver_counts = publisher
            .send_pipeline(&(100..600).map(build_publish).collect::<Vec<_>>())
            .await
            .unwrap();
        assert!(receiver_counts.iter().all(|count| count.as_integer().unwrap() == 1));
        for index in 100..600 {
            assert_raw_reply(subscriber, "", &format!("*3 $7 message $1 c $3 {index}")).await;
        }
        cluster.nodes[2].kill().unwrap();
        cluster.start_all().await.unwrap();
    }
}

#[tokio::test]
async fn stalled_subscriber_is_disconnected_and_others_receive_all_messages() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let connect = async || cluster.nodes[0].connect().await.unwrap();
    let (mut stalled_subscriber, mut active_subscriber, mut publisher) =
        (connect().await, connect().await, connect().await);
    for client in [&mut stalled_subscriber, &mut active_subscriber] {
        assert_raw_reply(client, "SUBSCRIBE c", "*3 $9 subscribe $1 c :1").await;
    }
    let payload = "x".repeat(1 << 20);
    for _ in 0..64 {
        publisher.send_command(&["PUBLISH", "c", &payload]).await.unwrap().into_result().unwrap();
        assert_eq!(
            active_subscriber.read_reply().await.unwrap().as_array().unwrap()[2]
                .as_bytes()
                .unwrap()
                .len(),
            1 << 20
        );
    }
    let mut received_count = 0;
    while stalled_subscriber.read_raw_reply().await.is_ok() {
        received_count += 1;
    }
    assert!(received_count < 32, "the stalled subscriber received {received_count} messages");
    assert!(cluster.nodes[0].read_log().contains("closing a subscriber that missed messages"));
    let oversized_reply =
        publisher.send_command(&["PUBLISH", "c", &payload.repeat(17)]).await.unwrap();
    assert!(format!("{oversized_reply:?}").contains("at most 16 MiB"));
}
