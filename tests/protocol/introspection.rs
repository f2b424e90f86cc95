//! Tests of the introspection commands that client libraries, monitors and redis-cli use.

use std::time::{SystemTime, UNIX_EPOCH};

use super::{assert_replies, fetch_text_reply, wait_for_text};
use crate::fixture::{self, assert_contains_all};

#[tokio::test]
async fn unsupported_commands_fail_without_closing_connection() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let script = "
        HSET h f v => -ERR unknown command 'HSET', with args beginning with: 'h' 'f' 'v'...
        CLIENT TRACKING on => -ERR unknown subcommand 'TRACKING'. Try CLIENT HELP.
        XGROUP => -ERR wrong number of arguments for 'xgroup' command
        EVAL return 0 => -ERR Lua scripts and functions are not supported...
        CLUSTER SLOTS => -ERR This instance has cluster support disabled
        CONFIG SET appendonly no => -ERR CONFIG SET failed...
        CONFIG SET hz 10 => -ERR Unknown option or number of arguments for CONFIG SET - 'hz'
        BRAID.STREAM s PARTITIONS 0 => -ERR PARTITIONS must be between 1 and 1024, or AUTO
        BRAID.STREAM s PARTITIONS 2 COLOUR red => -ERR syntax error at 'COLOUR'...
        DBSIZE => 0";
    assert_replies(&mut cluster.nodes[0].connect().await.unwrap(), script).await;
}

#[tokio::test]
async fn stream_config_is_cluster_wide_and_set_atomically() {
    let cluster = fixture::start_cluster(3, &[]).await;
    let script = r#"
        CONFIG SET stream-node-max-entries 7 appendonly yes => +OK
        CONFIG SET stream-node-max-entries 9 stream-idmp-maxsize 0 => -ERR CONFIG SET failed...
        CONFIG GET save append*y => ["appendonly", "yes", "save", ""]"#;
    assert_replies(&mut cluster.nodes[0].connect().await.unwrap(), script).await;
    let script = r#"CONFIG GET stream-*-entries => ["stream-node-max-entries", "7"]"#;
    assert_replies(&mut cluster.nodes[2].connect().await.unwrap(), script).await;
}

#[tokio::test]
async fn info_counts_each_command_and_error_once() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    client.run_command("CONFIG RESETSTAT").await.unwrap();
    let mut commands = vec![vec!["XADD", "s", "*", "f", "v"]; 5];
    commands.extend([vec!["XADD", "s", "1-1", "f", "v"], vec!["XADD"], vec!["GET", "s"]]);
    commands.push(vec!["XREAD", "BLOCK", "1", "STREAMS", "s", "$"]);
    client.send_pipeline(&commands).await.unwrap();
    let expected_counters = [
        "cmdstat_xadd:calls=6,",
        "rejected_calls=1,failed_calls=1\r\n",
        "cmdstat_xread:calls=1,",
        "errorstat_ERR:count=2\r\n",
        "errorstat_WRONGTYPE:count=1\r\n",
        "total_error_replies:3\r\n",
    ];
    assert_contains_all(&fetch_text_reply(&mut client, "INFO all").await, &expected_counters);
    let expected_fields = [
        "redis_version:8.8.0\r\n",
        concat!("braid_version:", env!("CARGO_PKG_VERSION"), "\r\n"),
        "redis_mode:standalone\r\n",
        &format!("arch_bits:{}\r\n", usize::BITS),
        "role:master\r\n",
        "loading:0\r\n",
        "cluster_enabled:0\r\n",
    ];
    assert_contains_all(&fetch_text_reply(&mut client, "INFO").await, &expected_fields);
    // Poll, because the section is omitted whenever a shard replies slowly.
    wait_for_text(&mut client, "INFO keyspace", "db0:keys=1,expires=0,").await;
}

#[tokio::test]
async fn slowlog_records_completed_command() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    client.run_command("CONFIG SET slowlog-log-slower-than 0 slowlog-max-len 2").await.unwrap();
    client.run_command("CLIENT SETNAME slow").await.unwrap();
    client.run_command(&format!("XADD s 1-1 f {}", "v".repeat(130))).await.unwrap();
    let latest_entry = format!("{:?}", client.run_command("SLOWLOG GET 1").await.unwrap());
    assert_contains_all(
        &latest_entry,
        &[r#"["XADD", "s", "1-1", "f", "v"#, "v... (2 more bytes)", "slow"],
    );
    assert_replies(&mut client, "SLOWLOG LEN => 2").await;
}

#[tokio::test]
async fn client_and_command_subcommands_return_metadata() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    let script = r#"
        CLIENT SETINFO LIB-NAME py => +OK
        CLIENT SETNAME worker => +OK
        SELECT 3 => +OK
        XGROUP HELP => [+XGROUP <subcommand> [argument ...], one of:, +CREATE key group...
        XINFO HELP => [+XINFO...
        CLIENT HELP => [+CLIENT...
        COMMAND INFO xlen => [["xlen", 2, [+readonly], 1, 1, 1, [+@read, +@stream]...
        COMMAND GETKEYS XREADGROUP GROUP streams c STREAMS a b > > => ["a", "b"]
        COMMAND DOCS xlen => ["xlen", ["summary", "Counts a stream's entries.", "group", "stream", "arguments", [["name", "key", "type", "key"..."#;
    assert_replies(&mut client, script).await;
    assert!(client.send_command(&["CLIENT", "SETNAME", "x\nid=9"]).await.unwrap().is_error());
    let fields = ["name=worker ", "db=3 ", "lib-name=py ", "cmd=client|info ", "resp=2 "];
    assert_contains_all(&fetch_text_reply(&mut client, "CLIENT INFO").await, &fields);

    let command_count =
        client.run_command("COMMAND COUNT").await.unwrap().as_integer().unwrap() as usize;
    assert_eq!(
        client.run_command("COMMAND").await.unwrap().as_array().unwrap().len(),
        command_count
    );
    assert_eq!(
        client.run_command("COMMAND DOCS").await.unwrap().as_array().unwrap().len(),
        2 * command_count
    );
}

#[tokio::test]
async fn time_matches_system_clock_and_wait_returns_immediately() {
    let get_unix_seconds = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    for (node_count, replica_count) in [(1, 0), (3, 1)] {
        let cluster = fixture::start_cluster(node_count, &[]).await;
        let mut client = cluster.nodes[0].connect().await.unwrap();
        let script = format!(
            "SET k v => +OK
             WAIT {replica_count} 0 => {replica_count}
             WAITAOF 1 {replica_count} 0 => [1, {replica_count}]"
        );
        assert_replies(&mut client, &script).await;
        let (start_seconds, time_reply) =
            (get_unix_seconds(), client.run_command("TIME").await.unwrap());
        let seconds = time_reply.as_array().unwrap()[0].as_text().unwrap().parse().unwrap();
        assert!((start_seconds..=get_unix_seconds()).contains(&seconds), "{time_reply:?}");
    }
}

#[tokio::test]
async fn reported_stream_sizes_track_appends_and_trims() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    let xadd_command = vec!["XADD", "s", "*", "f", "v"];
    let steps = [
        vec![xadd_command.clone()],
        vec![xadd_command; 1000],
        vec![vec!["XTRIM", "s", "MAXLEN", "1"]],
    ];
    let mut sizes = Vec::new();
    for commands in steps {
        client.send_pipeline(&commands).await.unwrap();
        let info = client.run_command("XINFO STREAM s").await.unwrap();
        let [key_count, node_count] = ["radix-tree-keys", "radix-tree-nodes"]
            .map(|name| info.get_field(name).unwrap().as_integer().unwrap());
        sizes.push([
            key_count,
            node_count,
            client.run_command("MEMORY USAGE s").await.unwrap().as_integer().unwrap(),
        ]);
    }
    for ((small_size, large_size), trimmed_size) in sizes[0].into_iter().zip(sizes[1]).zip(sizes[2])
    {
        assert!(
            0 < small_size && small_size < large_size && trimmed_size < large_size,
            "{sizes:?}"
        );
    }
}
