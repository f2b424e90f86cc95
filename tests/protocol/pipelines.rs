//! Tests of pipelining, including blocking reads within a pipeline.

use tokio::io::AsyncWriteExt;

use super::{
    assert_replies, connect_and_send, encode_commands, fetch_text_reply, read_until_closed,
    wait_for_clients_line, wait_for_text,
};
use crate::fixture::{self, assert_contains_all};
use crate::replies::EntryId;

#[tokio::test]
async fn pipeline_larger_than_socket_buffers_does_not_deadlock() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let (repeat_count, padding) = (3000, "x".repeat(16_000));
    let command_pair = encode_commands(&["XADD s 1-* f v", &format!("ECHO {padding}")]);
    let pipeline = [command_pair.repeat(repeat_count), encode_commands(&["QUIT"])].concat();
    let replies =
        read_until_closed(connect_and_send(cluster.nodes[0].resp_address, &pipeline).await).await;
    let expected = (0..repeat_count).map(|index| {
        let id = format!("1-{index}");
        format!("${}\r\n{id}\r\n$16000\r\n{padding}\r\n", id.len())
    });
    assert!(replies == expected.collect::<String>() + "+OK\r\n", "the replies differ");
}

#[tokio::test]
async fn consecutive_xadds_keep_order_relative_to_other_commands() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    let mut commands = Vec::new();
    for run_length in 1..=150 {
        commands.extend(vec![vec!["XADD", "s", "*", "f", "v"]; run_length]);
        commands.extend([vec!["XADD", "s", "*", "f", "v", "odd"], vec!["XLEN", "s"]]);
    }
    let mut replies = client.send_pipeline(&commands).await.unwrap().into_iter();
    let mut ids = Vec::new();
    for run_length in 1..=150 {
        ids.extend(
            replies.by_ref().take(run_length).map(|reply| EntryId::from_reply(&reply).unwrap()),
        );
        assert!(replies.next().unwrap().is_error());
        assert_eq!(replies.next().unwrap().as_integer().unwrap(), ids.len() as i64);
    }
    assert!(ids.is_sorted_by(|a, b| a < b));
}

#[tokio::test]
async fn blocked_read_delays_only_subsequent_commands() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let mut reader = cluster.nodes[0].connect().await.unwrap();
    let mut writer = cluster.nodes[0].connect().await.unwrap();
    for ms in 1..=20 {
        reader.queue_bytes(b"PING\r\nXREAD BLOCK 0 STREAMS s $\r\nXLEN s\r\n");
        reader.flush().await.unwrap();
        // Once `PONG` arrives, `$` has been resolved, so the read cannot miss the entry.
        assert_eq!(reader.read_reply().await.unwrap().as_text().unwrap(), "PONG");
        writer.run_command(&format!("XADD s {ms}-0 f v")).await.unwrap();
        let read_reply = format!("{:?}", reader.read_reply().await.unwrap());
        assert_eq!(read_reply, format!(r#"[["s", [["{ms}-0", ["f", "v"]]]]]"#));
        assert_eq!(reader.read_reply().await.unwrap().as_integer().unwrap(), ms);
    }
}

#[tokio::test]
async fn disconnected_blocked_consumer_receives_no_delivery() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    client.run_command("XGROUP CREATE s g $ MKSTREAM").await.unwrap();
    let read_command = b"XREADGROUP GROUP g gone BLOCK 0 STREAMS s >\r\n";
    let mut consumer = connect_and_send(cluster.nodes[0].resp_address, read_command).await;
    wait_for_clients_line(&mut client, "blocked_clients:1").await;
    let expected_counters = ["total_blocking_keys:1", "total_blocking_keys_on_nokey:1"];
    assert_contains_all(&fetch_text_reply(&mut client, "INFO clients").await, &expected_counters);
    consumer.write_all(b"PING\r\n").await.unwrap();
    drop(consumer);
    wait_for_clients_line(&mut client, "blocked_clients:0").await;
    let script = r#"XADD s 1-1 f v => "1-1"
        XREADGROUP GROUP g here STREAMS s > => [["s", [["1-1", ["f", "v"]]]]]"#;
    assert_replies(&mut client, script).await;
}

#[tokio::test]
async fn client_unblock_and_client_kill_end_blocked_read() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let mut admin = cluster.nodes[0].connect().await.unwrap();
    let mut reader = cluster.nodes[0].connect().await.unwrap();
    let id = reader.run_command("CLIENT ID").await.unwrap().as_integer().unwrap();
    assert_replies(&mut admin, &format!("CLIENT UNBLOCK {id} => 0")).await;
    for (command, expected) in [
        (format!("UNBLOCK {id}"), Some("null-array")),
        (format!("UNBLOCK {id} ERROR"), Some("-UNBLOCKED client unblocked via CLIENT UNBLOCK")),
        (format!("KILL ID {id}"), None),
    ] {
        reader.send_encoded_commands(b"XREAD BLOCK 0 STREAMS s $\r\n").await.unwrap();
        wait_for_text(&mut admin, &format!("CLIENT LIST ID {id}"), "flags=b").await;
        assert_replies(&mut admin, &format!("CLIENT {command} => 1")).await;
        let reply = reader.read_reply().await.ok().map(|reply| format!("{reply:?}"));
        assert_eq!(reply.as_deref(), expected);
    }
    wait_for_clients_line(&mut admin, "blocked_clients:0").await;
}

#[tokio::test]
async fn xack_pipelined_after_failed_write_is_not_executed() {
    let mut cluster = fixture::start_cluster(3, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    for command in ["XADD in 1-1 f v", "XGROUP CREATE in g 0", "XREADGROUP GROUP g c STREAMS in >"]
    {
        client.run_command(command).await.unwrap();
    }
    cluster.nodes[1..].iter_mut().for_each(|node| node.kill().unwrap());
    // `CLIENT ID` ends a pipeline, so the connection must carry the failure into the next one.
    client
        .send_encoded_commands(&encode_commands(&["XADD out * f v", "CLIENT ID", "XACK in g 1-1"]))
        .await
        .unwrap();
    let write_error = format!("{:?}", client.read_reply().await.unwrap());
    assert!(
        write_error.starts_with("-CLUSTERDOWN ") || write_error.starts_with("-UNKNOWN "),
        "{write_error}"
    );
    client.read_reply().await.unwrap().as_integer().unwrap();
    let expected_error = "-ERR not run, because a write sent before it on this connection failed";
    assert_eq!(format!("{:?}", client.read_reply().await.unwrap()), expected_error);
    assert_contains_all(&fetch_text_reply(&mut client, "INFO").await, &["connected_clients:1"]);

    cluster.nodes[1..].iter_mut().for_each(|node| node.start().unwrap());
    cluster.nodes[0].wait_until_ready().await.unwrap();
    assert_replies(&mut client, "XACK in g 1-1 => 1").await;
}
