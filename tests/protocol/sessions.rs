//! Tests of per-connection state: admission, authentication, protocol, database and transaction.

use braid_harness::wait_until;

use super::{
    assert_replies, connect_and_send, encode_commands, read_until_closed, wait_for_clients_line,
};
use crate::fixture;
use crate::replies::fetch_partitions;

#[tokio::test]
async fn connections_over_limit_are_rejected_until_one_closes() {
    let cluster = fixture::start_cluster(1, &["--max-connections", "2"]).await;
    let node = &cluster.nodes[0];
    let try_connect = async || {
        let mut client = node.connect().await?;
        Ok(client.run_command("PING").await.is_ok().then_some(client))
    };
    let mut first_client = wait_until("a first connection", try_connect).await.unwrap();
    let second_client = wait_until("a second connection", try_connect).await.unwrap();
    assert_eq!(
        read_until_closed(connect_and_send(node.resp_address, b"").await).await,
        "-ERR max number of clients reached\r\n"
    );
    drop(second_client);
    wait_for_clients_line(&mut first_client, "connected_clients:1").await;
    wait_until("a free connection slot", try_connect).await.unwrap();
}

#[tokio::test]
async fn commands_require_auth_and_logs_redact_password() {
    let mut cluster = fixture::configure_cluster(1, &[]).await;
    let password_path = cluster.sandbox.path().join("password");
    std::fs::write(&password_path, "open-sesame\n").unwrap();
    cluster.nodes[0].args.extend(["--password-file".into(), password_path.display().to_string()]);
    cluster.start_all().await.unwrap();
    let node = &cluster.nodes[0];
    let mut client = node.connect().await.unwrap();
    let script = r#"
        XADD s * f v => -NOAUTH Authentication required.
        MULTI => -NOAUTH...
        INFO => -NOAUTH...
        HELLO 3 => -NOAUTH HELLO must be called with the client already authenticated...
        AUTH open => -WRONGPASS invalid username-password pair or user is disabled.
        AUTH open-sesameopen-sesame => -WRONGPASS...
        AUTH root open-sesame => -WRONGPASS...
        HELLO 3 AUTH default wrong => -WRONGPASS...
        PING => -NOAUTH...
        AUTH open-sesame => +OK
        CONFIG SET slowlog-log-slower-than 0 => +OK
        AUTH default open-sesame => +OK
        RESET => +RESET
        DBSIZE => -NOAUTH...
        HELLO 3 AUTH default open-sesame => {"server": "redis"...
        DBSIZE => 0"#;
    assert_replies(&mut client, script).await;
    let logs =
        format!("{:?} {}", client.run_command("SLOWLOG GET -1").await.unwrap(), node.read_log());
    assert!(logs.contains("(redacted)") && !logs.contains("sesame"), "{logs}");

    for (header, length_kind) in [("*11\r\n", "multibulk"), ("*1\r\n$16385\r\n", "bulk")] {
        let expected = format!("-ERR Protocol error: unauthenticated {length_kind} length\r\n");
        assert_eq!(
            read_until_closed(connect_and_send(node.resp_address, header.as_bytes()).await).await,
            expected
        );
    }
    let large_command = format!("SET k {}", "v".repeat(1 << 20));
    let pipeline = encode_commands(&["AUTH open-sesame", &large_command, "QUIT"]);
    assert_eq!(
        read_until_closed(connect_and_send(node.resp_address, &pipeline).await).await,
        "+OK\r\n".repeat(3)
    );
}

#[tokio::test]
async fn hello_and_select_apply_from_pipeline_position_until_reset() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    let read_command = "XREAD STREAMS s 0";
    let commands = [
        read_command,
        "SELECT 15",
        "XADD s 1-1 f v",
        read_command,
        "HELLO 3",
        read_command,
        "SELECT 0",
        read_command,
    ];
    let commands = commands.map(|command| command.split(' ').collect::<Vec<_>>());
    let replies = client.send_pipeline(&commands).await.unwrap();
    let read_replies = [0, 3, 5, 7].map(|index| format!("{:?}", replies[index]));
    let entries = r#"[["1-1", ["f", "v"]]]"#;
    let (resp2_reply, resp3_reply) =
        (format!(r#"[["s", {entries}]]"#), format!(r#"{{"s": {entries}}}"#));
    assert_eq!(read_replies, ["null-array", &resp2_reply, &resp3_reply, "null"]);
    let script = r#"
        HELLO 4 => -NOPROTO unsupported protocol version
        SELECT 16 => -ERR DB index is out of range
        SELECT 15 => +OK
        HELLO 3 SETNAME worker => {"server": "redis", "version": "8.8.0", "proto": 3...
        CLIENT GETNAME => "worker"
        XLEN s => 1
        RESET => +RESET
        CLIENT GETNAME => null-bulk
        XLEN s => 0"#;
    assert_replies(&mut client, script).await;
}

#[tokio::test]
async fn transaction_executes_atomically() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    let script = r#"
        MULTI => +OK
        XADD s 1-1 f v => +QUEUED
        XADD s 1-1 f v => +QUEUED
        XREAD BLOCK 0 STREAMS s $ => +QUEUED
        PING => +QUEUED
        MULTI => -ERR MULTI calls can not be nested
        EXEC => ["1-1", -ERR The ID specified in XADD is equal or smaller than the target stream top item, null-array, +PONG]
        MULTI => +OK
        DEL s => +QUEUED
        XLEN => -ERR wrong number of arguments for 'xlen' command
        EXEC => -EXECABORT Transaction discarded because of previous errors.
        MULTI => +OK
        DEL s => +QUEUED
        DISCARD => +OK
        EXEC => -ERR EXEC without MULTI
        WATCH s => +OK
        MULTI => +OK
        XLEN s => +QUEUED
        EXEC => [1]
        WATCH s => +OK
        MULTI => +OK
        DEL s => +QUEUED"#;
    assert_replies(&mut client, script).await;
    cluster.nodes[0].connect().await.unwrap().run_command("XADD s * f v").await.unwrap();
    assert_replies(&mut client, "EXEC => null-array\nXLEN s => 2").await;
}

#[tokio::test]
async fn cross_shard_transaction_needs_no_hash_tag() {
    let cluster = fixture::start_cluster(3, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    let mut homes = Vec::new();
    for key in 'a'..='l' {
        client.run_command(&format!("BRAID.STREAM {key} PARTITIONS 3")).await.unwrap();
        homes.push((fetch_partitions(&mut client, &key.to_string()).await.unwrap()[0].shard, key));
    }
    let (_, other_key) = homes.iter().find(|(home, _)| *home != homes[0].0).unwrap();
    let script = format!(
        r#"
        WATCH {other_key} => +OK
        MULTI => +OK
        XADD a 1-1 f v => +QUEUED
        XADD {other_key} 2-2 f v => +QUEUED
        RENAME a {other_key} => +QUEUED
        XADD {other_key} 1-2 g w => +QUEUED
        DBSIZE => +QUEUED
        EXEC => ["1-1", "2-2", +OK, "1-2", 11]
        XLEN a => 0
        XRANGE {other_key} - + => [["1-1", ["f", "v"]], ["1-2", ["g", "w"]]]"#
    );
    assert_replies(&mut client, &script).await;
}

#[tokio::test]
async fn transaction_over_size_limit_executes_nothing() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    let (value, key) = ("v".repeat(33 << 20), "k".repeat(9 << 20));
    client.run_command("MULTI").await.unwrap();
    client.send_command(&["SET", "a", &value]).await.unwrap().into_result().unwrap();
    let error = format!("{:?}", client.send_command(&["SET", "b", &value]).await.unwrap());
    assert_eq!(error, "-ERR a transaction may contain at most 1048576 commands and 64 MiB");
    assert_replies(&mut client, "EXEC => -EXECABORT...").await;
    let error = format!("{:?}", client.send_command(&["WATCH", &key]).await.unwrap());
    assert_eq!(error, "-ERR a connection may watch at most 8 MiB of keys");
    assert_replies(
        &mut client,
        "MULTI => +OK\nSET a 1 => +QUEUED\nEXEC => null-array\nDBSIZE => 0",
    )
    .await;
}
