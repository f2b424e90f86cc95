//! Tests that a node limits its memory and serves a normal client while others overload it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use braid_harness::{Client, HttpConnection, Node, wait_until};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use super::{
    assert_replies, connect_and_send, encode_commands, read_until_closed, wait_for_clients_line,
};
use crate::fixture::{self, assert_contains_all};

const MAX_RESIDENT_BYTES: u64 = 512 << 20;
/// The maximum that one overloading client sends.
const MAX_SENT_BYTES: usize = 60 << 20;

/// What an overloading client sends: `prefix` once, then `payload` repeatedly. It never reads.
struct OverloadPattern {
    name: &'static str,
    prefix: Vec<u8>,
    payload: Vec<u8>,
}

fn build_overload_patterns() -> Vec<Arc<OverloadPattern>> {
    let (xadd_command, echo_command) = (
        format!("XADD junk MAXLEN ~ 1000 * f {}", "x".repeat(1000)),
        format!("ECHO {}", "x".repeat(9000)),
    );
    let build_set_header =
        |bytes: usize| format!("*3\r\n$3\r\nSET\r\n$1\r\nk\r\n${bytes}\r\n").into_bytes();
    let patterns = [
        ("writes", vec![], encode_commands(&[&xadd_command])),
        ("small commands", vec![], b"XLEN big\r\n".into()),
        ("echoes", vec![], encode_commands(&[&echo_command])),
        ("large ranges", vec![], encode_commands(&["XRANGE big - +"])),
        ("large values", vec![], encode_commands(&["GET value"])),
        (
            "open transactions",
            encode_commands(&["MULTI"]),
            encode_commands(&[&xadd_command, "XLEN big"]),
        ),
        ("unfinished frames", build_set_header(MAX_SENT_BYTES + (1 << 20)), b"x".into()),
        ("oversized frames", build_set_header(400 << 20), b"x".into()),
    ];
    let build_pattern = |(name, prefix, unit): (_, _, Vec<u8>)| {
        Arc::new(OverloadPattern { name, prefix, payload: unit.repeat((64 << 10) / unit.len()) })
    };
    patterns.map(build_pattern).into()
}

/// Sends `pattern` to `address`. Returns the socket, so that it stays open.
async fn send_overload(
    pattern: Arc<OverloadPattern>,
    address: SocketAddr,
) -> std::io::Result<TcpStream> {
    let mut socket = TcpStream::connect(address).await?;
    socket.write_all(&pattern.prefix).await?;
    for _ in 0..MAX_SENT_BYTES / pattern.payload.len() {
        socket.write_all(&pattern.payload).await?;
        tokio::task::yield_now().await;
    }
    Ok(socket)
}

async fn populate_keys(client: &mut Client, mib: usize) {
    let value = "x".repeat(1 << 20);
    client.send_command(&["SET", "value", &value]).await.unwrap().into_result().unwrap();
    let xadd_commands = vec![vec!["XADD", "big", "*", "f", &value[..1024]]; 1024];
    for _ in 0..mib {
        assert!(
            !client
                .send_pipeline(&xadd_commands)
                .await
                .unwrap()
                .iter()
                .any(|reply| reply.is_error())
        );
    }
}

/// Overloads `node` with `patterns` for `duration`, while one normal client writes and reads.
/// Prints that client's worst latency, and asserts that peak memory is below the limit.
async fn run_overload(
    node: &mut Node,
    patterns: &[Arc<OverloadPattern>],
    client_count: usize,
    duration: Duration,
) {
    let mut overload_tasks: JoinSet<_> = patterns
        .iter()
        .cycle()
        .take(client_count)
        .map(|it| send_overload(it.clone(), node.resp_address))
        .collect();
    let (mut client, started_at) = (node.connect().await.unwrap(), Instant::now());
    let (mut iteration_count, mut max_latency) = (0, Duration::ZERO);
    while started_at.elapsed() < duration || iteration_count < 10 {
        let sent_at = Instant::now();
        let id = client.run_command("XADD mine * f v").await.unwrap().as_text().unwrap().to_owned();
        assert_replies(
            &mut client,
            &format!(r#"XREVRANGE mine + - COUNT 1 => [["{id}", ["f", "v"]]]"#),
        )
        .await;
        (iteration_count, max_latency) = (iteration_count + 1, max_latency.max(sent_at.elapsed()));
    }
    overload_tasks.shutdown().await;
    wait_for_clients_line(&mut client, "connected_clients:1").await;
    let peak_bytes = node.process_mut().unwrap().read_peak_resident_bytes().unwrap();
    let name = if let [pattern] = patterns { pattern.name } else { "all at once" };
    println!(
        "{name}: {iteration_count} iterations, max latency {max_latency:.1?}; peak RSS {} MiB",
        peak_bytes >> 20
    );
    assert!(peak_bytes < MAX_RESIDENT_BYTES);
}

#[tokio::test]
async fn non_reading_clients_neither_exhaust_memory_nor_starve_others() {
    let mut cluster = fixture::start_cluster(1, &[]).await;
    populate_keys(&mut cluster.nodes[0].connect().await.unwrap(), 16).await;
    run_overload(&mut cluster.nodes[0], &build_overload_patterns(), 240, Duration::from_secs(4))
        .await;
}

#[tokio::test]
#[ignore = "takes minutes, and needs the cgroup that docs/reference/limits.md describes"]
async fn thousand_non_reading_clients_fit_cgroup_memory_limit() {
    let mut cluster = fixture::start_cluster(1, &[]).await;
    let (node, cgroup) = (&mut cluster.nodes[0], std::env::var("CAPPED_CGROUP").unwrap());
    std::fs::write(cgroup + "/cgroup.procs", node.process_mut().unwrap().pid().to_string())
        .unwrap();
    populate_keys(&mut node.connect().await.unwrap(), 200).await;
    let patterns = build_overload_patterns();
    for selected_patterns in patterns.chunks(1).chain([&patterns[..]]) {
        run_overload(node, selected_patterns, 1000, Duration::from_secs(10)).await;
    }
}

#[tokio::test]
async fn memory_limit_evicts_idle_transaction_and_rejects_oversized_request() {
    let cluster = fixture::start_cluster(1, &["--client-memory-mib", "8"]).await;
    let node = &cluster.nodes[0];
    let build_set = |mib: usize| format!("SET k {}", "x".repeat(mib << 20));
    let mut client = node.connect().await.unwrap();
    let idle_socket = connect_and_send(
        node.resp_address,
        &encode_commands(&["MULTI", &build_set(2), &build_set(2)]),
    )
    .await;
    let is_queued = async || {
        Ok(super::fetch_text_reply(&mut client, "CLIENT LIST")
            .await
            .contains("multi=2")
            .then_some(()))
    };
    wait_until("the transaction", is_queued).await.unwrap();
    assert_replies(&mut client, &format!("{} => +OK", build_set(4))).await;
    let memory_error = "-ERR this node has insufficient memory for the request or transaction";
    assert_contains_all(&read_until_closed(idle_socket).await, &["+QUEUED", memory_error]);
    assert_contains_all(
        &read_until_closed(
            connect_and_send(node.resp_address, &encode_commands(&[&build_set(9)])).await,
        )
        .await,
        &[memory_error],
    );
}

#[tokio::test]
async fn oversized_key_and_http_request_are_rejected() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let (node, longest_key) = (&cluster.nodes[0], "k".repeat(64 << 10));
    let script = format!(
        "XADD {longest_key} 1-1 f v => \"1-1\"
        XADD {longest_key}k 1-1 f v => -ERR a key may be at most 64 KiB
        SET {longest_key}k v => -ERR a key may be at most 64 KiB
        RENAME {longest_key} {longest_key}k => -ERR a key may be at most 64 KiB
        DEL {longest_key} {longest_key}k => 1"
    );
    assert_replies(&mut node.connect().await.unwrap(), &script).await;
    // The push and the pop are merged into one command.
    let (mut client, oversized_key) = (node.connect().await.unwrap(), format!("{longest_key}k"));
    let commands = [vec!["RPUSH", &oversized_key, "a", "b"], vec!["LPOP", &oversized_key]];
    commands.iter().for_each(|command| client.queue_command(command));
    client.flush().await.unwrap();
    assert!(client.read_reply().await.unwrap().is_error());
    let head = "POST /v1/streams/s/entries HTTP/1.1\r\nhost: localhost\r\n";
    let oversized_request = format!("{head}content-length: 999999999\r\n\r\n");
    assert_contains_all(
        &read_until_closed(connect_and_send(node.http_address, oversized_request.as_bytes()).await)
            .await,
        &["413", "limit of 2 MiB"],
    );
    let long_header = format!("cookie: {longest_key}");
    assert_eq!(
        HttpConnection::send_request(node.http_address, "GET /readyz", &[&long_header], "")
            .await
            .unwrap()
            .status,
        431
    );
}

#[tokio::test]
async fn page_of_large_entries_is_truncated_and_returns_cursor() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let (node, value) = (&cluster.nodes[0], "x".repeat(3 << 20));
    let mut client = node.connect().await.unwrap();
    for ms in 1..=4 {
        assert_replies(&mut client, &format!("XADD s {ms}-0 f {value} => \"{ms}-0\"")).await;
    }
    for (query, expected_suffix) in [("", r#""next":"3-0"}"#), ("?after=3-0", r#""next":null}"#)] {
        let page = HttpConnection::send_request(
            node.http_address,
            &format!("GET /v1/streams/s/entries{query}"),
            &[],
            "",
        )
        .await;
        assert!(page.unwrap().read_body().await.unwrap().ends_with(expected_suffix), "{query}");
    }
}

#[tokio::test]
async fn multi_chunk_group_read_returns_all_entries() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    populate_keys(&mut client, 20).await;
    assert_replies(&mut client, "XGROUP CREATE big g 0 => +OK").await;
    let xread_reply = client.run_command("XREAD STREAMS big 0").await.unwrap();
    assert_eq!(
        xread_reply.as_array().unwrap()[0].as_array().unwrap()[1].as_array().unwrap().len(),
        20 << 10
    );
    assert!(client.run_command("XREADGROUP GROUP g c STREAMS big >").await.unwrap() == xread_reply);
}

#[tokio::test]
async fn memory_budget_sets_the_client_pool() {
    // The default client pool of 160 MiB holds two such transactions, and one of 80 MiB does not.
    let set_command = format!("SET k {}", "x".repeat(40 << 20));
    let cluster = fixture::start_cluster(1, &["--memory-mib", "200"]).await;
    let commands = encode_commands(&["MULTI", &set_command]);
    let mut clients = Vec::new();
    for _ in 0..2 {
        let mut client = cluster.nodes[0].connect().await.unwrap();
        client.send_encoded_commands(&commands).await.unwrap();
        client.read_reply().await.unwrap().into_result().unwrap();
        assert_eq!(client.read_reply().await.unwrap().as_text().unwrap(), "QUEUED");
        clients.push(client);
    }
    let eviction = clients[0].read_reply().await.unwrap().into_result().unwrap_err();
    assert_contains_all(&eviction.to_string(), &["insufficient memory"]);
}
