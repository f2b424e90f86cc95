//! Tests of users and permissions across a cluster and its restarts.

mod commands;
mod revocation;
mod routes;
mod throttle;

use std::fs;
use std::path::Path;

use braid_harness::{Client, HttpConnection, Node, Value, wait_until};

use crate::fixture::{self, TestCluster, assert_contains_all};

const PASSWORD: &str = "open-sesame";

async fn start_authenticated_cluster(node_count: u16) -> TestCluster {
    let flags = ["--password-file=password", "--token-secret-file=token-secret"];
    let mut cluster = fixture::configure_cluster(node_count, &flags).await;
    fs::write(cluster.sandbox.path().join("password"), PASSWORD).unwrap();
    fs::write(cluster.sandbox.path().join("token-secret"), "s".repeat(32)).unwrap();
    cluster.start_all().await.unwrap();
    cluster
}

async fn try_log_in(node: &Node, credentials: &str) -> anyhow::Result<Client> {
    let mut client = Client::connect(node.resp_address).await?;
    client.run_command(&format!("AUTH {credentials}")).await?;
    Ok(client)
}

async fn log_in(node: &Node, credentials: &str) -> Client {
    try_log_in(node, credentials).await.unwrap()
}

fn encode_basic_auth(user: &str, password: &str) -> String {
    use base64::prelude::*;
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

fn split_words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

async fn get_command_error(client: &mut Client, line: &str) -> String {
    format!("{:#}", client.run_command(line).await.expect_err(line))
}

fn extract_sorted_strings(list: &Value) -> Vec<&str> {
    let mut strings: Vec<_> =
        list.as_array().unwrap().iter().map(|it| it.as_text().unwrap()).collect();
    strings.sort_unstable();
    strings
}

fn has_bytes_on_disk(directory: &Path, needle: &[u8]) -> bool {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).any(|path| {
        if path.is_dir() {
            has_bytes_on_disk(&path, needle)
        } else {
            memchr::memmem::find(&fs::read(path).unwrap(), needle).is_some()
        }
    })
}

#[tokio::test]
async fn new_user_is_visible_on_all_nodes_and_survives_cluster_restart() {
    let mut cluster = start_authenticated_cluster(3).await;
    let edge = fixture::start_edge(&cluster, 9, &["--password-file=password"]).await;
    let mut admin = log_in(&edge, PASSWORD).await;
    admin.run_command("CONFIG SET slowlog-log-slower-than 0").await.unwrap();
    admin
        .run_command("ACL SETUSER ada on >first-secret ~a* %R~b* &c +@read +@write")
        .await
        .unwrap();
    let slowlog = format!("{:?}", admin.run_command("SLOWLOG GET -1").await.unwrap());
    assert!(slowlog.contains("redacted") && !slowlog.contains("first-secret"), "{slowlog}");
    for node in cluster.nodes.iter().chain([&edge]) {
        log_in(node, "ada first-secret").await.run_command("XADD a * n 1").await.unwrap();
    }
    let acl_list = admin.run_command("ACL LIST").await.unwrap();
    assert_contains_all(
        extract_sorted_strings(&acl_list)[0],
        &["user ada on #argon2id:", " ~a* %R~b* &c -@all +@read +@write"],
    );
    assert_eq!(extract_sorted_strings(&acl_list)[1], "user default on ~* &* +@all");

    cluster.kill_all().unwrap();
    assert!(
        has_bytes_on_disk(cluster.sandbox.path(), b"ada")
            && !has_bytes_on_disk(cluster.sandbox.path(), b"first-secret")
    );
    cluster.start_all().await.unwrap();
    assert!(try_log_in(&cluster.nodes[1], "ada wrong").await.is_err());
    let mut ada = log_in(&cluster.nodes[1], "ada first-secret").await;
    assert_eq!(ada.run_command("ACL WHOAMI").await.unwrap().as_text().unwrap(), "ada");
    assert_eq!(ada.run_command("XLEN a").await.unwrap().as_integer().unwrap(), 4);
    assert_contains_all(
        &get_command_error(&mut ada, "XADD b * n 1").await,
        &["NOPERM", "ada may not write the key"],
    );
}

#[tokio::test]
async fn concurrent_setuser_from_all_nodes_loses_no_update() {
    let cluster = start_authenticated_cluster(3).await;
    let grants = cluster.nodes.iter().enumerate().map(async |(number, node)| {
        log_in(node, PASSWORD)
            .await
            .run_command(&format!("ACL SETUSER ada ~{number}"))
            .await
            .unwrap()
    });
    futures_util::future::join_all(grants).await;
    let user =
        log_in(&cluster.nodes[0], PASSWORD).await.run_command("ACL GETUSER ada").await.unwrap();
    assert_eq!(user.get_field("keys").unwrap().as_text().unwrap(), "~0 ~1 ~2");
}

#[tokio::test]
async fn connections_survive_grants_and_close_on_revocation() {
    let cluster = start_authenticated_cluster(3).await;
    let (mut admin, node) = (log_in(&cluster.nodes[0], PASSWORD).await, &cluster.nodes[1]);
    for revocation in
        ["SETUSER ada resetkeys", "SETUSER ada <old", "SETUSER ada off", "DELUSER ada"]
    {
        admin.run_command("ACL SETUSER ada reset on >old ~s &c +@read").await.unwrap();
        let [mut idle_client, mut blocked_client, mut subscriber] =
            futures_util::future::join_all([0; 3].map(|_| log_in(node, "ada old")))
                .await
                .try_into()
                .ok()
                .unwrap();
        subscriber.run_command("SUBSCRIBE c").await.unwrap();
        blocked_client.queue_command(&split_words("XREAD BLOCK 0 STREAMS s $"));
        blocked_client.flush().await.unwrap();
        let header = format!("Authorization: {}", encode_basic_auth("ada", "old"));
        let mut events = HttpConnection::send_request(
            node.http_address,
            "GET /v1/streams/s/events",
            &[&header],
            "",
        )
        .await
        .unwrap();
        events.read_event().await.unwrap();

        admin.run_command("ACL SETUSER ada >new ~t").await.unwrap();
        let grant_wait = wait_until("the new pattern", async || {
            Ok(idle_client.run_command("XLEN t").await.ok())
        });
        grant_wait.await.unwrap();
        log_in(node, "ada new").await;

        admin.run_command(&format!("ACL {revocation}")).await.unwrap();
        for mut client in [idle_client, blocked_client, subscriber] {
            assert_contains_all(
                &client.read_reply().await.expect_err(revocation).to_string(),
                &["closed"],
            );
        }
        assert_eq!(events.read_body().await.unwrap(), "");
        assert_eq!(try_log_in(node, "ada old").await.is_ok(), revocation.ends_with("resetkeys"));
    }
}

#[tokio::test]
async fn denied_write_fails_dependent_commands_and_listings_hide_denied_keys() {
    let cluster = start_authenticated_cluster(1).await;
    let mut admin = log_in(&cluster.nodes[0], PASSWORD).await;
    // The password is "pw".
    let hash = "30c952fab122c3f9759f02a6d95c3758b246b4fee239957b2d4fee46e26170c4";
    let setuser_command = format!("ACL SETUSER ada on #{hash} ~in* &news* +@all -@admin");
    for line in [&*setuser_command, "XADD in 1 n 1", "XGROUP CREATE in g 0", "SET other 1"] {
        admin.run_command(line).await.unwrap();
    }
    let mut ada = log_in(&cluster.nodes[0], "ada pw").await;
    ada.run_command("XREADGROUP GROUP g c STREAMS in >").await.unwrap();
    let replies =
        ada.send_pipeline(&["XADD out * n 1", "XACK in g 1"].map(split_words)).await.unwrap();
    assert_contains_all(&format!("{replies:?}"), &["NOPERM", "a write sent before it"]);
    let transaction = ["MULTI", "XACK in g 1", "XADD out * n 1", "EXEC"].map(split_words);
    assert_contains_all(
        &format!("{:?}", ada.send_pipeline(&transaction).await.unwrap()[3]),
        &["NOPERM"],
    );
    assert_eq!(ada.run_command("XACK in g 1").await.unwrap().as_integer().unwrap(), 1);
    for line in
        ["BRAID.GROUP in g DEAD-LETTER out", "RENAME in out", "COPY other in2", "PSUBSCRIBE n*"]
    {
        assert_contains_all(&get_command_error(&mut ada, line).await, &["NOPERM"]);
    }

    assert_eq!(extract_sorted_strings(&ada.run_command("KEYS *").await.unwrap()), ["in"]);
    assert_eq!(
        extract_sorted_strings(&ada.run_command("SCAN 0").await.unwrap().as_array().unwrap()[1]),
        ["in"]
    );
    let transaction_replies =
        ada.send_pipeline(&["MULTI", "KEYS *", "EXEC"].map(split_words)).await.unwrap();
    assert_eq!(extract_sorted_strings(&transaction_replies[2].as_array().unwrap()[0]), ["in"]);
    admin.send_pipeline(&["SUBSCRIBE news.1", "SUBSCRIBE secret"].map(split_words)).await.unwrap();
    assert_eq!(
        extract_sorted_strings(&ada.run_command("PUBSUB CHANNELS").await.unwrap()),
        ["news.1"]
    );
}

#[tokio::test]
async fn unsupported_acl_rule_is_rejected_without_side_effects() {
    let cluster = start_authenticated_cluster(1).await;
    let mut admin = log_in(&cluster.nodes[0], PASSWORD).await;
    let oversized_rules = format!("ada ~{}", "x".repeat(17 << 10));
    for (rules, expected_error) in [
        ("ada on +@all -flushall", "modifier 3: only @read"),
        ("ada on +@all -@dangerous", "not individual commands"),
        ("ada (~a +@read)", "selectors"),
        ("ada hunter2", "modifier 1: Syntax error"),
        ("ada #abc", "64 hexadecimal"),
        ("ada <never", "no such password"),
        ("ada >1 >2 >3 >4 >5 >6 >7 >8 >9", "at most 8 passwords"),
        ("ada ~a\x1bb", "control characters"),
        (&oversized_rules, "16 KiB"),
        ("a:b on", "colons"),
        ("default off", "--password-file"),
    ] {
        let error = get_command_error(&mut admin, &format!("ACL SETUSER {rules}")).await;
        assert_contains_all(&error, &[expected_error]);
    }
    assert_eq!(extract_sorted_strings(&admin.run_command("ACL USERS").await.unwrap()), ["default"]);
}
