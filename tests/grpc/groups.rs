//! Tests of consumer groups over gRPC.
use braid_api::v1::*;
use braid_harness::Node;
use tokio::sync::mpsc;
use tonic::{Code, Status, Streaming};

use super::{assert_rejected, await_with_timeout, create_stub, receive_message, run_redis_command};
use crate::fixture;

#[derive(Debug)]
struct ConsumeCall {
    requests: mpsc::UnboundedSender<ConsumeRequest>,
    responses: Streaming<ConsumeResponse>,
}

fn to_strings(ids: &[&str]) -> Vec<String> {
    ids.iter().map(|&id| id.into()).collect()
}

impl ConsumeCall {
    async fn join_group(
        node: &Node,
        max_in_flight: u32,
        held_ids: &[&str],
    ) -> Result<Self, Status> {
        let [stream, group, consumer] = ["s", "g", "c"].map(String::from);
        let join =
            Some(Join { stream, group, consumer, max_in_flight, holding: to_strings(held_ids) });
        let (requests, mut request_receiver) = mpsc::unbounded_channel();
        requests.send(ConsumeRequest { join, ..Default::default() }).unwrap();
        let request_stream =
            futures_util::stream::poll_fn(move |cx| request_receiver.poll_recv(cx));
        let mut responses = create_stub(node).consume(request_stream).await?.into_inner();
        assert_eq!(receive_message(&mut responses).await, ConsumeResponse::default());
        Ok(Self { requests, responses })
    }

    async fn expect_entries(&mut self, ids: &[&str]) -> Vec<Entry> {
        let mut entries = Vec::new();
        while entries.len() < ids.len() {
            entries.extend(receive_message(&mut self.responses).await.entries);
        }
        assert_eq!(entries.iter().map(|entry| &entry.id).collect::<Vec<_>>(), ids);
        entries
    }

    async fn ack_entries(&mut self, ids: &[&str]) {
        self.requests.send(ConsumeRequest { ack: to_strings(ids), ..Default::default() }).unwrap();
        let expected_response = ConsumeResponse { acked: to_strings(ids), ..Default::default() };
        assert_eq!(receive_message(&mut self.responses).await, expected_response);
    }
}

#[tokio::test]
async fn consume_respects_max_in_flight_and_shares_group_with_redis_clients() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let node = &cluster.nodes[0];
    let (mut api, redis) = (create_stub(node), &mut node.connect().await.unwrap());
    assert_rejected(ConsumeCall::join_group(node, 2, &[]).await, Code::NotFound, "NOGROUP");
    let create_request =
        CreateGroupRequest { stream: "s".into(), group: "g".into(), after: "0".into() };
    api.create_group(create_request.clone()).await.unwrap();
    assert_rejected(api.create_group(create_request).await, Code::AlreadyExists, "BUSYGROUP");

    let mut call = ConsumeCall::join_group(node, 2, &[]).await.unwrap();
    for n in 1..=5 {
        run_redis_command(redis, &format!("XADD s {n}-0 v {n}")).await;
    }
    call.expect_entries(&["1-0", "2-0"]).await;
    assert!(
        run_redis_command(redis, "XREADGROUP GROUP g other COUNT 1 STREAMS s >")
            .await
            .contains("3-0")
    );
    call.ack_entries(&["1-0"]).await;
    call.expect_entries(&["4-0"]).await;

    let ack_request =
        AckRequest { stream: "s".into(), group: "g".into(), ids: to_strings(&["2", "3", "9"]) };
    assert_eq!(api.ack(ack_request).await.unwrap().into_inner().count, 2);
    assert_eq!(receive_message(&mut call.responses).await.lost, ["2-0"]);
    call.expect_entries(&["5-0"]).await;

    call.ack_entries(&["4-0", "5-0"]).await;
    drop(call.requests);
    assert_eq!(await_with_timeout(call.responses.message()).await.unwrap(), None);
    assert_eq!(run_redis_command(redis, "XPENDING s g - + 9").await, "[]");
}

#[tokio::test]
async fn consume_redelivers_pending_entries_not_listed_in_holding() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let (node, redis) = (&cluster.nodes[0], &mut cluster.nodes[0].connect().await.unwrap());
    run_redis_command(redis, "XGROUP CREATE s g 0 MKSTREAM").await;
    for n in 1..=3 {
        run_redis_command(redis, &format!("XADD s {n}-0 v {n}")).await;
    }
    run_redis_command(redis, "XREADGROUP GROUP g c STREAMS s >").await;
    run_redis_command(redis, "XDEL s 3-0").await;

    let mut call = ConsumeCall::join_group(node, 10, &["1-0"]).await.unwrap();
    let entries = call.expect_entries(&["2-0", "3-0"]).await;
    assert_eq!([entries[0].fields.len(), entries[1].fields.len()], [1, 0]);

    // Simulates a late delivery by a node that the consumer has disconnected from.
    for command in ["MULTI", "XADD s 4-0 v 4", "XREADGROUP GROUP g c STREAMS s >", "EXEC"] {
        run_redis_command(redis, command).await;
    }
    call.expect_entries(&["4-0"]).await;
}

#[tokio::test]
async fn consume_splits_large_entries_and_dead_letters_after_max_deliveries() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let (node, redis) = (&cluster.nodes[0], &mut cluster.nodes[0].connect().await.unwrap());
    run_redis_command(redis, "XGROUP CREATE s g 0 MKSTREAM").await;
    run_redis_command(redis, "BRAID.GROUP s g MAX-DELIVERIES 2 DEAD-LETTER dead").await;
    let ids = ["1-0", "2-0", "3-0", "4-0", "5-0", "6-0", "7-0", "8-0"];
    for id in ids {
        redis.send_command(&["XADD", "s", id, "v", &"x".repeat(700_000)]).await.unwrap();
    }
    // Together the entries exceed a gRPC client's default message size limit.
    let mut call = ConsumeCall::join_group(node, 10, &[]).await.unwrap();
    call.expect_entries(&ids).await;

    let nack_request = ConsumeRequest { nack: to_strings(&["8-0"]), ..Default::default() };
    call.requests.send(nack_request.clone()).unwrap();
    call.expect_entries(&["8-0"]).await;
    call.requests.send(nack_request).unwrap();
    let has_dead_letter =
        async || Ok((run_redis_command(redis, "XLEN dead").await == "1").then_some(()));
    braid_harness::wait_until("the dead letter", has_dead_letter).await.unwrap();
}
