//! Tests of consumer group policies and stream limits.

use braid_harness::{Client, wait_until};

use crate::fixture;
use crate::protocol::{assert_replies, wait_for_clients_line};

async fn wait_for_reply(client: &mut Client, command: &str, expected: &str) {
    let has_expected_reply = async || {
        Ok((format!("{:?}", client.run_command(command).await?) == expected).then_some(()))
    };
    wait_until(command, has_expected_reply).await.unwrap();
}

#[tokio::test]
async fn invalid_group_policy_is_rejected_without_side_effects() {
    let cluster = fixture::start_cluster(3, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    let script = r#"
        BRAID.GROUP s g => -NOGROUP No such key 's' or consumer group 'g'
        XGROUP CREATE s g 0 MKSTREAM => +OK
        BRAID.GROUP s g ACK-TIMEOUT 5 ORDERED yes => -ERR ORDERED requires a partition key...
        BRAID.GROUP s g MAX-DELIVERIES 3 => -ERR MAX-DELIVERIES requires DEAD-LETTER...
        BRAID.GROUP s g DEAD-LETTER s => -ERR DEAD-LETTER must name another key...
        BRAID.GROUP s g ACK-TIMEOUT -1 => -ERR ACK-TIMEOUT must be a positive integer, or 0 to disable it
        BRAID.GROUP s g ORDERED maybe => -ERR ORDERED must be yes or no
        BRAID.GROUP s g ORDERED => -ERR syntax error at 'ORDERED'..."#;
    assert_replies(&mut client, script).await;
    for key in ['a', 'b', 'c', 'd'] {
        let expected_error = "-WRONGTYPE DEAD-LETTER key must be a stream, but its type is list";
        assert_replies(
            &mut client,
            &format!("RPUSH {key} x => 1\nBRAID.GROUP s g DEAD-LETTER {key} => {expected_error}"),
        )
        .await;
    }
    let script = r#"
        BRAID.GROUP s g => ["ordered", "no", "ack-timeout", null-bulk, "max-deliveries", null-bulk, "dead-letter", null-bulk, "consumer-expiry", null-bulk]
        BRAID.STREAM s PARTITION-BY k => +OK
        BRAID.GROUP s g ORDERED yes MAX-DELIVERIES 3 DEAD-LETTER dead => +OK
        BRAID.STREAM s PARTITION-BY other => -ERR PARTITION-BY can't change while...
        XCLAIM s g c 0 1-1 FORCE => -ERR FORCE is not allowed...
        BRAID.GROUP s g => ["ordered", "yes", "ack-timeout", null-bulk, "max-deliveries", 3, "dead-letter", "dead", "consumer-expiry", null-bulk]"#;
    assert_replies(&mut client, script).await;
}

#[tokio::test]
async fn idle_consumer_expires_and_blocked_consumer_receives_its_entry() {
    let cluster = fixture::start_cluster(3, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    let script = r#"
        XGROUP CREATE s g 0 MKSTREAM => +OK
        XADD s 1-1 f v => "1-1"
        XREADGROUP GROUP g gone STREAMS s > => [["s", [["1-1"..."#;
    assert_replies(&mut client, script).await;
    let mut blocked_client = cluster.nodes[1].connect().await.unwrap();
    blocked_client.queue_command(&[
        "XREADGROUP",
        "GROUP",
        "g",
        "alive",
        "BLOCK",
        "0",
        "STREAMS",
        "s",
        ">",
    ]);
    blocked_client.flush().await.unwrap();
    wait_for_clients_line(&mut cluster.nodes[1].connect().await.unwrap(), "blocked_clients:1")
        .await;
    assert_replies(&mut client, "BRAID.GROUP s g CONSUMER-EXPIRY 3000 => +OK").await;
    assert_eq!(
        format!("{:?}", blocked_client.read_reply().await.unwrap()),
        r#"[["s", [["1-1", ["f", "v"]]]]]"#
    );
    assert_replies(&mut client, r#"XPENDING s g - + 9 => [["1-1", "alive"..."#).await;
    wait_for_reply(&mut client, "XINFO CONSUMERS s g", "[]").await;
}

#[tokio::test]
async fn policy_survives_rename_and_dead_letters_wait_for_valid_target() {
    let cluster = fixture::start_cluster(3, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    let script = r#"
        XGROUP CREATE a g 0 MKSTREAM => +OK
        BRAID.GROUP a g MAX-DELIVERIES 1 DEAD-LETTER dead => +OK
        SET dead taken => +OK
        XADD a 1-1 f v => "1-1"
        XREADGROUP GROUP g c STREAMS a > => [["a", [["1-1"...
        XAUTOCLAIM a g other 0 0 => ["0-0", [], []]
        RENAME a b => +OK
        RENAME b c => +OK
        XPENDING c g => [1, "1-1"...
        DEL dead => 1"#;
    assert_replies(&mut client, script).await;
    wait_for_reply(&mut client, "XLEN dead", "1").await;
    assert_replies(&mut client, "XPENDING c g => [0...\nXLEN c => 1").await;
}

#[tokio::test]
async fn full_stream_rejects_excess_entries_and_subsequent_ack() {
    let cluster = fixture::start_cluster(3, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    // Cover input streams with the same home shard as `out`, and with a different one.
    for input in ["{out}in", "a", "b", "c"] {
        let script = format!(
            r#"
            BRAID.STREAM out KEEP-UNREAD yes MAX-BYTES 12 => +OK
            XGROUP CREATE out g 0 => +OK
            XGROUP CREATE {input} g 0 MKSTREAM => +OK
            XADD {input} 1-1 f v => "1-1"
            XREADGROUP GROUP g c STREAMS {input} > => [[..."#
        );
        assert_replies(&mut client, &script).await;
        let mut pipeline = vec![vec!["XADD", "out", "*", "f", "v"]; 3];
        pipeline.push(vec!["XACK", input, "g", "1-1"]);
        let replies = client.send_pipeline(&pipeline).await.unwrap();
        let error_flags: Vec<bool> = replies.iter().map(|reply| reply.is_error()).collect();
        assert_eq!(error_flags, [false, false, true, true], "{replies:?}");
        let script = format!(
            r#"
            MULTI => +OK
            XACK {input} g 1-1 => +QUEUED
            XADD out * f v => +QUEUED
            EXEC => -FULL the stream is at MAX-BYTES...
            XACK {input} g 1-1 => 1
            XLEN out => 2
            DEL out => 1"#
        );
        assert_replies(&mut client, &script).await;
    }
}

#[tokio::test]
async fn stream_cannot_be_renamed_or_copied_to_its_dead_letter_key() {
    let cluster = fixture::start_cluster(3, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    assert_replies(&mut client, "XGROUP CREATE s a 0 MKSTREAM => +OK\nXGROUP CREATE s g 0 => +OK")
        .await;
    let error = "-ERR DEAD-LETTER must name another key than the stream itself, and the \
                 destination is the DEAD-LETTER key of group 'g'";
    // The first name has the same home shard as `s`, and the others cover all three shards.
    for name in ["{s}dead", "a", "b", "c", "d"] {
        let script = format!(
            "BRAID.GROUP s g DEAD-LETTER {name} => +OK
             RENAME s {name} => {error}
             RENAMENX s {name} => {error}
             COPY s {name} => {error}
             XADD {name} 1-1 f v => \"1-1\"
             RENAMENX s {name} => 0
             COPY s {name} REPLACE => {error}
             MULTI => +OK
             RENAME s {name} => +QUEUED
             XLEN {name} => +QUEUED
             EXEC => [{error}, 1]
             COPY s {name} DB 1 => 1
             RENAME s other => +OK
             RENAME other s => +OK"
        );
        assert_replies(&mut client, &script).await;
    }
}
