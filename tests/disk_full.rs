//! Tests of which commands a node rejects while it exceeds `--max-disk-mib`.

use std::fs;

use braid_harness::{Client, Cluster, Node, wait_until};

use crate::fixture::{self, assert_contains_all, run_braid_command};
use crate::protocol::assert_replies;

/// Keys that together cover all home shards of a three-node cluster.
const KEYS_ON_ALL_SHARDS: [&str; 4] = ["a", "b", "c", "d"];
const MARKER_VALUE: &str = "a value that must not reach a full disk";

/// Stores 20 MiB on every node, and restarts the nodes from `first_index` on with a 16 MiB quota.
async fn exceed_quota(cluster: &mut Cluster, first_index: usize) -> Client {
    let mut client = cluster.nodes[0].connect().await.unwrap();
    for _ in 0..20 {
        let reply = client.send_command(&["XADD", "bulk", "*", "f", &"x".repeat(1 << 20)]).await;
        reply.unwrap().into_result().unwrap();
    }
    crate::disk::start_and_catch_up(cluster).await;
    cluster.kill_all().unwrap();
    for node in &mut cluster.nodes[first_index..] {
        node.args.push("--max-disk-mib=16".into());
    }
    cluster.start_all().await.unwrap();
    for node in &cluster.nodes[first_index..] {
        let is_full = async || Ok(node.read_log().contains("is full").then_some(()));
        wait_until("the node to be full", is_full).await.unwrap();
    }
    cluster.nodes[0].connect().await.unwrap()
}

fn has_marker_on_disk(node: &Node) -> bool {
    let files = fs::read_dir(&node.data_dir).unwrap().map(|file| fs::read(file.unwrap().path()));
    files.flatten().any(|bytes| memchr::memmem::find(&bytes, MARKER_VALUE.as_bytes()).is_some())
}

/// Sends the semicolon-separated `commands`, and asserts that the last gets a disk-full error.
async fn assert_disk_full_error(client: &mut Client, commands: &str) {
    let mut last_reply = String::new();
    for command in commands.split("; ") {
        let reply = client.send_command(&Vec::from_iter(command.split(' '))).await;
        last_reply = format!("{:?}", reply.unwrap());
    }
    assert!(last_reply.contains("out of disk space"), "{commands} returned {last_reply}");
}

#[tokio::test]
async fn full_cluster_rejects_only_commands_that_add_data() {
    let mut cluster = fixture::start_cluster(3, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    let setup = r#"
        XADD s 1-1 f v => "1-1"
        XADD s 1-2 f v => "1-2"
        XGROUP CREATE s g 0 => +OK
        SET text 1 => +OK
        RPUSH list 1 2 3 4 5 => 5
        ZADD sorted 1 x 2 y 3 z => 3"#;
    assert_replies(&mut client, setup).await;
    let resp = cluster.nodes[0].resp_address;
    run_braid_command(&cluster.sandbox, &format!("export archive text --resp {resp}")).unwrap();
    let mut client = exceed_quota(&mut cluster, 0).await;

    let rejected_commands =
        "SET new 1\nSETNX new 1\nSETEX new 9 1\nGETSET text 2\nINCR new\nXADD s * f v
        XGROUP CREATE new g 0 MKSTREAM\nXGROUP CREATE s new 0\nXGROUP CREATECONSUMER s g c
        BRAID.STREAM new PARTITIONS 2\nBRAID.SETSEEN s g c 1 1\nXIDMPRECORD s p n 1-1
        XCLAIM s g c 0 1-1 FORCE\nXNACK s g FAIL IDS 1 1-1 FORCE
        LPUSH list 0\nLSET list 0 0\nLINSERT list BEFORE 1 0\nZADD sorted 1 new
        MULTI; DEL text; SET {text}new 1; EXEC
        MULTI; DEL a b c d text; SET new 1; EXEC";
    for commands in rejected_commands.lines() {
        assert_disk_full_error(&mut client, commands.trim()).await;
    }
    for key in KEYS_ON_ALL_SHARDS {
        for command in ["COPY text {}", "COPY s {}", "COPY list {}", "ZRANGESTORE {} sorted 0 -1"] {
            assert_disk_full_error(&mut client, &command.replace("{}", key)).await;
        }
        assert!(client.send_command(&["SET", key, MARKER_VALUE]).await.unwrap().is_error());
    }
    assert!(!cluster.nodes.iter().any(has_marker_on_disk));
    // `c` has a different home shard from `text` and `list`.
    for command in ["RENAME text c", "LMOVE list c LEFT LEFT"] {
        assert_disk_full_error(&mut client, command).await;
    }
    let import_result =
        run_braid_command(&cluster.sandbox, &format!("import archive --replace --resp {resp}"));
    assert_contains_all(&import_result.unwrap_err(), &["out of disk space"]);

    let accepted_script = r#"
        DBSIZE => 5
        XGROUP CREATE s g 0 MKSTREAM => -BUSYGROUP...
        XREADGROUP GROUP g c STREAMS s > => [["s", [["1-1"...
        XNACK s g FAIL IDS 1 1-1 => 1
        XCLAIM s g other 0 1-1 JUSTID => ["1-1"]
        XACK s g 1-1 1-2 => 2
        BRAID.GROUP s g ACK-TIMEOUT 1000 => +OK
        BRAID.STREAM s MAX-BYTES 1 => +OK
        XTRIM s MAXLEN 0 => 1
        XGROUP DESTROY s g => 1
        LPOP list => "1"
        BLPOP list 1 => ["list", "2"]
        LMOVE list {list}working LEFT LEFT => "3"
        LREM {list}working 1 3 => 1
        LTRIM list 0 0 => +OK
        ZPOPMIN sorted => ["x", "1"]
        ZREM sorted y => 1
        EXPIRE sorted 1000 => 1
        RENAME text {text}renamed => +OK
        GETDEL {text}renamed => "1"
        MULTI => +OK
        DEL a b c d s list sorted => +QUEUED
        EXEC => [3]"#;
    assert_replies(&mut client, accepted_script).await;
}

#[tokio::test]
async fn full_follower_does_not_store_values_committed_by_majority() {
    let mut cluster = fixture::start_cluster(3, &[]).await;
    let mut client = exceed_quota(&mut cluster, 2).await;
    // Ignore errors: a shard that the full node leads, if any, rejects the value.
    for key in KEYS_ON_ALL_SHARDS.into_iter().cycle().take(40) {
        client.send_command(&["SET", key, MARKER_VALUE]).await.unwrap();
    }
    assert_eq!(Vec::from_iter(cluster.nodes.iter().map(has_marker_on_disk)), [true, true, false]);
}
