//! Tests of the interface that a supervisor uses: `/readyz`, signals and exit codes.

use braid_harness::{Node, get_http_status, wait_until};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::fixture::{self, assert_contains_all, run_braid_command};
use crate::grpc;

async fn fetch_readyz_status(node: &Node) -> u16 {
    let status_wait =
        wait_until("HTTP", async || Ok(get_http_status(node.http_address, "/readyz").await.ok()));
    status_wait.await.unwrap()
}

#[tokio::test]
async fn node_waiting_for_peers_is_not_ready_and_exits_on_sigterm() {
    let mut cluster = fixture::configure_cluster(3, &[]).await;
    cluster.nodes[0].start().unwrap();
    assert_eq!(fetch_readyz_status(&cluster.nodes[0]).await, 503);
    let ready_args = format!("ready --http {}", cluster.nodes[0].http_address);
    assert_contains_all(
        &run_braid_command(&cluster.sandbox, &ready_args).unwrap_err(),
        &["not ready: starting"],
    );
    assert!(cluster.nodes[0].terminate().await.unwrap().success());
    assert_contains_all(
        &run_braid_command(&cluster.sandbox, &ready_args).unwrap_err(),
        &["refused"],
    );

    cluster.start_all().await.unwrap();
    let readiness_wait = wait_until("braid ready", async || {
        Ok(run_braid_command(&cluster.sandbox, &ready_args).ok())
    });
    readiness_wait.await.unwrap();
    for node in &cluster.nodes {
        assert_eq!(get_http_status(node.http_address, "/nothing").await.unwrap(), 404);
        node.connect().await.unwrap().run_command("XADD s * n 1").await.unwrap();
    }
}

#[tokio::test]
async fn sigterm_closes_idle_and_blocked_connections_and_keeps_data() {
    // Cover both runtime flavors. In the other tests, the core count selects one.
    for thread_count in ["1", "3"] {
        let mut cluster = fixture::start_cluster(1, &["--threads", thread_count]).await;
        let node = &mut cluster.nodes[0];
        let (mut idle_client, mut blocked_client) =
            (node.connect().await.unwrap(), node.connect().await.unwrap());
        idle_client.run_command("XADD s 1-1 n 1").await.unwrap();
        blocked_client.queue_command(&["XREAD", "BLOCK", "0", "STREAMS", "s", "$"]);
        blocked_client.flush().await.unwrap();
        let block_wait = wait_until("the reader to block", async || {
            Ok(idle_client.run_command("INFO clients").await?.as_text()?.find("blocked_clients:1"))
        });
        block_wait.await.unwrap();

        assert!(node.terminate().await.unwrap().success());
        assert!(idle_client.read_reply().await.is_err());
        let log = node.read_log();
        assert_contains_all(
            &log,
            &[&node.resp_address.to_string(), &node.http_address.to_string()],
        );
        assert!(!log.contains("WARN") && !log.contains("ERROR"), "{log}");

        cluster.start_all().await.unwrap();
        let mut client = cluster.nodes[0].connect().await.unwrap();
        assert_eq!(client.run_command("XLEN s").await.unwrap().as_integer().unwrap(), 1);
    }
}

#[tokio::test]
async fn readiness_and_health_probes_commit_nothing() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let node = &cluster.nodes[0];
    let mut client = node.connect().await.unwrap();
    let mut health = HealthClient::new(grpc::create_channel(node));
    // The digests include each shard's applied index.
    let digests_before = grpc::run_redis_command(&mut client, "BRAID.DIGEST").await;
    for _ in 0..50 {
        assert_eq!(fetch_readyz_status(node).await, 200);
        health.check(HealthCheckRequest::default()).await.unwrap();
    }
    assert_eq!(grpc::run_redis_command(&mut client, "BRAID.DIGEST").await, digests_before);
}

#[tokio::test]
async fn idle_http_connections_are_closed() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let mut idle_client =
        braid_harness::Client::connect(cluster.nodes[0].http_address).await.unwrap();
    assert_contains_all(
        &format!("{:#}", idle_client.read_reply().await.unwrap_err()),
        &["closed the connection"],
    );
}
