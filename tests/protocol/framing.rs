//! Tests of RESP framing with complete, fragmented, malformed and oversized input.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    assert_replies, connect_and_send, encode_commands, read_until_closed, wait_for_clients_line,
};
use crate::fixture;

#[tokio::test]
async fn pipeline_replies_are_independent_of_split_offset() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let mut pipeline = encode_commands(&["DEL s", "XADD s 1-1 a\r\nb "]);
    pipeline.extend(b"\r\nxrange s - +\nECHO \"a b\\x21\"\r\n*0\r\nQUIT\r\n");
    let expected = ":1\r\n$3\r\n1-1\r\n*1\r\n*2\r\n$3\r\n1-1\r\n*2\r\n$4\r\na\r\nb\r\n$0\r\n\r\n\
                    $4\r\na b!\r\n+OK\r\n";
    assert_replies(&mut cluster.nodes[0].connect().await.unwrap(), "SET s x => +OK").await;
    for split_offset in 0..pipeline.len() {
        // The reply to `PING` proves that the node has read the first fragment separately.
        let first_fragment = [b"PING\r\n", &pipeline[..split_offset]].concat();
        let mut socket = connect_and_send(cluster.nodes[0].resp_address, &first_fragment).await;
        socket.read_exact(&mut [0; b"+PONG\r\n".len()]).await.unwrap();
        socket.write_all(&pipeline[split_offset..]).await.unwrap();
        assert_eq!(read_until_closed(socket).await, expected, "split at {split_offset}");
    }
}

#[tokio::test]
async fn malformed_frame_returns_error_and_closes_only_its_connection() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let mut other_client = cluster.nodes[0].connect().await.unwrap();
    let long_line = "a".repeat(70_000);
    let frames = [
        ("*x\r\n", "invalid multibulk length"),
        ("*1\r\n:1\r\n", "expected '$', got ':'"),
        ("*1\r\n$-1\r\n", "invalid bulk length"),
        ("*1\r\n$2\r\nPING\r\n", "bulk string has no CRLF at its declared length"),
        ("ECHO \"a\r\n", "unbalanced quotes in request"),
        (&long_line, "too big inline request"),
        ("*1048577\r\n", "a request may have at most 1048576 arguments"),
        ("*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$67108864\r\n", "a request may be at most 64 MiB"),
    ];
    for (index, (frame, expected_error)) in frames.into_iter().enumerate() {
        let input = format!("INCR n\r\n{frame}INCR n\r\n");
        let replies = read_until_closed(
            connect_and_send(cluster.nodes[0].resp_address, input.as_bytes()).await,
        )
        .await;
        assert_eq!(replies, format!(":{}\r\n-ERR Protocol error: {expected_error}\r\n", index + 1));
    }
    assert_replies(&mut other_client, &format!("GET n => \"{}\"", frames.len())).await;
    wait_for_clients_line(&mut other_client, "connected_clients:1").await;
}

#[tokio::test]
async fn http_request_on_resp_port_executes_no_commands() {
    let cluster = fixture::start_cluster(1, &[]).await;
    for request_head in ["POST / HTTP/1.1", "PUT / HTTP/1.1\r\nHost: localhost"] {
        let request = format!("{request_head}\r\n\r\nSET forged 1\r\n");
        assert_eq!(
            read_until_closed(
                connect_and_send(cluster.nodes[0].resp_address, request.as_bytes()).await
            )
            .await,
            ""
        );
    }
    assert_replies(&mut cluster.nodes[0].connect().await.unwrap(), "DBSIZE => 0").await;
}

#[tokio::test]
async fn half_closed_client_receives_replies_only_to_complete_commands() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let input = encode_commands(&["XADD s 1-1 f v", "XADD s 2-2 f v"]);
    let mut socket =
        connect_and_send(cluster.nodes[0].resp_address, &input[..input.len() - 1]).await;
    socket.shutdown().await.unwrap();
    assert_eq!(read_until_closed(socket).await, "$3\r\n1-1\r\n");
    assert_replies(&mut cluster.nodes[0].connect().await.unwrap(), "XLEN s => 1").await;
}

#[tokio::test]
async fn large_binary_entry_round_trips_through_another_node() {
    let cluster = fixture::start_cluster(3, &["--partitions", "3"]).await;
    let value = (0..=250).collect::<Vec<u8>>().repeat(40_000);
    let mut writer = cluster.nodes[0].connect().await.unwrap();
    writer
        .send_command(&[&b"XADD"[..], b"s", b"*", b"\xff", &value])
        .await
        .unwrap()
        .into_result()
        .unwrap();
    let range_reply =
        cluster.nodes[1].connect().await.unwrap().run_command("XRANGE s - +").await.unwrap();
    let fields = range_reply.as_array().unwrap()[0].as_array().unwrap()[1].as_array().unwrap();
    assert_eq!(fields[0].as_bytes().unwrap(), b"\xff");
    assert!(fields[1].as_bytes().unwrap() == value, "the value changed");
}
