//! Sample keys in every state that an archive must preserve, and a dump of their visible state.

use std::collections::BTreeMap;

use braid_harness::{Client, Value};

/// Pipelines `commands`, one per line, and returns the last reply. `~` expands to non-UTF-8 bytes,
/// and a lone `_` to an empty argument.
pub async fn run_script(client: &mut Client, commands: &str) -> Value {
    let word = |word: &str| match word {
        "_" => Vec::new(),
        _ => Vec::from_iter(word.split('~').map(str::as_bytes)).join(&b"\xff\0\r\n"[..]),
    };
    let commands =
        Vec::from_iter(commands.lines().map(|line| line.split_whitespace().map(word).collect()));
    let replies = client.send_pipeline(&commands).await.unwrap();
    replies.into_iter().map(|reply| reply.into_result().unwrap()).last().unwrap()
}

/// Creates six streams, using only standard Redis commands.
pub async fn create_streams(client: &mut Client) {
    let small_streams_script = r#"XADD orders 1-1 trimmed later
        XADD orders 1-2 item thé item "twice"
        XADD orders 2-0 deleted later
        XADD orders 3-0 ~ ~value~ _ _
        XADD orders 4-0 n 4
        XADD orders 5-0 n 5
        XADD orders 6-0 n 6
        XGROUP CREATE orders billing 0
        XGROUP CREATE orders ~late $ ENTRIESREAD 7
        XGROUP CREATE orders unsure 3-0
        XREADGROUP GROUP billing one COUNT 4 STREAMS orders >
        XREADGROUP GROUP billing ~two COUNT 2 STREAMS orders >
        XGROUP CREATECONSUMER orders billing idle
        XCLAIM orders billing _ 0 1-2 TIME 1000 RETRYCOUNT 7
        XNACK orders billing FAIL IDS 2 2-0 4-0
        XDEL orders 2-0
        XTRIM orders MINID 1-2
        XSETID orders 9-9 ENTRIESADDED 50
        XCFGSET orders IDMP-DURATION 500 IDMP-MAXSIZE 20
        PEXPIREAT orders 4102444800123
        XGROUP CREATE }empty{ g $ MKSTREAM
        XADD drained 1-1 n 1
        XGROUP CREATE drained g 0
        XREADGROUP GROUP g c STREAMS drained >
        XTRIM drained MAXLEN 0
        XADD once IDMP producer name * n 1
        XADD once IDMP producer name * n 1
        XCFGSET once IDMP-MAXSIZE 5
        SELECT 7
        XADD ~key 18446744073709551615-18446744073709551615 n last
        SELECT 0"#;
    run_script(client, small_streams_script).await;
    let padding = "x".repeat(2000);
    let large_stream_script: String =
        (1..=1500).map(|n| format!("XADD large {n}-0 n ~{n} filler {padding}\n")).collect();
    let group_script = "XGROUP CREATE large readers 0
        XREADGROUP GROUP readers one COUNT 700 STREAMS large >
        XREADGROUP GROUP readers two COUNT 700 STREAMS large >
        XNACK large readers FATAL IDS 1 900-0
        XACK large readers 5-0
        XDEL large 1200-0 1500-0";
    run_script(client, &(large_stream_script + group_script)).await;
}

/// Creates seven non-stream keys. `long-list` and `long-set` span more than one page.
pub async fn create_non_stream_keys(client: &mut Client) {
    let items: String = (0..10_100).map(|n| format!(" {n}")).collect();
    let members: String = (0..10_100).map(|n| format!(" {}.1 m{n}", n % 7)).collect();
    let commands = format!(
        "SET _ _
         SET text ~ PXAT 4102444800123
         RPUSH list a ~ a _
         ZADD scores -inf low inf high 0.1 ~ 1e300 huge
         RPUSH long-list{items}
         PEXPIREAT long-list 4102444800123
         ZADD long-set{members}
         SELECT 15
         SET text other
         SELECT 0"
    );
    run_script(client, &commands).await;
}

/// The replies to every read command on every key, indexed by command.
pub struct KeyspaceDump(BTreeMap<String, String>);

impl KeyspaceDump {
    pub async fn capture(client: &mut Client, with_settings: bool) -> Self {
        let mut dump = Self(BTreeMap::new());
        for db in (0..16).rev() {
            client.run_command(&format!("SELECT {db}")).await.unwrap();
            for key in client.run_command("KEYS *").await.unwrap().as_array().unwrap() {
                let mut record_reply = async |command: &str, arguments: &[&[u8]]| {
                    let words =
                        command.split(' ').map(str::as_bytes).chain([key.as_bytes().unwrap()]);
                    let reply =
                        client.send_command(&[&Vec::from_iter(words), arguments].concat()).await;
                    let reply = reply.unwrap().into_result().unwrap();
                    dump.0.insert(
                        format!("{db} {command} {key:?} {arguments:?}"),
                        format!("{:?}", strip_index_fields(&reply)),
                    );
                    reply
                };
                record_reply("PEXPIRETIME", &[]).await;
                match record_reply("TYPE", &[]).await.as_text().unwrap() {
                    "string" => _ = record_reply("GET", &[]).await,
                    "list" => _ = record_reply("LRANGE", &[b"0", b"-1"]).await,
                    "zset" => _ = record_reply("ZRANGE", &[b"0", b"-1", b"WITHSCORES"]).await,
                    _ => {
                        record_reply("XRANGE", &[b"-", b"+"]).await;
                        record_reply("XINFO STREAM", &[]).await;
                        record_reply("XINFO STREAM", &[b"FULL", b"COUNT", b"0"]).await;
                        let groups = record_reply("XINFO GROUPS", &[]).await;
                        if with_settings {
                            record_reply("BRAID.STREAM", &[]).await;
                            for group in groups.as_array().unwrap() {
                                record_reply(
                                    "BRAID.GROUP",
                                    &[group.get_field("name").unwrap().as_bytes().unwrap()],
                                )
                                .await;
                            }
                        }
                    }
                }
            }
        }
        dump
    }

    #[track_caller]
    pub fn assert_equal(&self, expected: &Self) {
        assert_eq!(Vec::from_iter(self.0.keys()), Vec::from_iter(expected.0.keys()));
        for ((command, actual_reply), expected_reply) in self.0.iter().zip(expected.0.values()) {
            let common_length = actual_reply
                .bytes()
                .zip(expected_reply.bytes())
                .take_while(|(a, b)| a == b)
                .count();
            let [actual_excerpt, expected_excerpt] = [actual_reply, expected_reply]
                .map(|text| &text[common_length.saturating_sub(100)..]);
            assert!(
                actual_reply == expected_reply,
                "{command} returned\n{actual_excerpt:.300}\ninstead of\n{expected_excerpt:.300}"
            );
        }
    }
}

/// Removes the two `radix-tree-*` fields, which depend on the server's index implementation.
fn strip_index_fields(reply: &Value) -> Value {
    let Value::Array(items) = reply else { return reply.clone() };
    let is_kept =
        |pair: &&[Value]| !pair[0].as_bytes().is_ok_and(|name| name.starts_with(b"radix-tree-"));
    Value::Array(items.chunks(2).filter(is_kept).flatten().cloned().collect())
}
