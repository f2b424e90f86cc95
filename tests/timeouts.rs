//! Tests of the request timeout: replies arrive before default clients retry, and retries are safe.

use std::time::Duration;

use braid_harness::{Client, Value};
use tokio::time::timeout;

use crate::fixture::{self, assert_contains_all};
use crate::replies;

/// After this long without a reply, redis-py and go-redis resend a command by default.
const CLIENT_READ_TIMEOUT: Duration = Duration::from_secs(5);

async fn run_pipeline(client: &mut Client, commands: &[&str]) -> Vec<String> {
    let commands: Vec<Vec<&str>> = commands.iter().map(|it| it.split(' ').collect()).collect();
    client
        .send_pipeline(&commands)
        .await
        .unwrap()
        .iter()
        .map(|reply| format!("{reply:?}"))
        .collect()
}

#[tokio::test]
async fn pipeline_fails_before_client_read_timeout_during_outage() {
    let mut cluster = fixture::start_with_default_timeout(3, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    client.run_command("XADD s * n before").await.unwrap();
    cluster.nodes[1..].iter_mut().for_each(|node| node.pause().unwrap());

    // `CLIENT ID` and `EXEC` each end a group of commands that run together.
    let commands = [
        "XADD s * n during",
        "CLIENT ID",
        "XADD s * n queued",
        "MULTI",
        "XADD s * n queued",
        "EXEC",
        "PUBLISH channel queued",
        "BLPOP list 0",
    ];
    let replies = timeout(CLIENT_READ_TIMEOUT, run_pipeline(&mut client, &commands)).await;
    cluster.nodes[1..].iter_mut().for_each(|node| node.resume().unwrap());
    let replies = replies.expect("a client would have resent the pipeline");
    let is_unknown = replies[0].starts_with("-UNKNOWN ");
    assert!(is_unknown || replies[0].starts_with("-CLUSTERDOWN "), "{replies:?}");
    for index in [2, 5] {
        assert_contains_all(
            &replies[index],
            &["-TRYAGAIN ", "queued behind", "nothing was applied"],
        );
    }
    for reply in &replies[6..] {
        assert_contains_all(reply, &["-ERR not run"]);
    }

    cluster.nodes[0].wait_until_ready().await.unwrap();
    client.run_command("XADD s * n after").await.unwrap();
    let entries = replies::read_stream(&mut client, "s").await.unwrap();
    let values: Vec<_> = entries.iter().map(|entry| &entry.fields[1]).collect();
    let has_unknown_write = is_unknown && values == ["before", "during", "after"];
    assert!(values == ["before", "after"] || has_unknown_write, "{values:?}, {replies:?}");
}

/// go-redis resends a whole pipeline whose first reply is `CLUSTERDOWN` or `TRYAGAIN`.
#[tokio::test]
async fn partially_applied_pipeline_does_not_start_with_retryable_error() {
    let mut cluster = fixture::start_cluster(4, &["--request-timeout-ms=2500"]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    // Without nodes 3 and 4, a shard is down if it has a replica on both.
    let mut keys = [None, None];
    for key in (0..64).map(|number| format!("key-{number}")) {
        client.run_command(&format!("BRAID.STREAM {key} PARTITIONS 1")).await.unwrap();
        let replicas =
            replies::fetch_partitions(&mut client, &key).await.unwrap().remove(0).replicas;
        keys[usize::from(replicas.contains(&3) && replicas.contains(&4))] = Some(key);
        if keys.iter().all(Option::is_some) {
            break;
        }
    }
    let [healthy_write, unavailable_write] = keys.map(|key| format!("XADD {} * n 1", key.unwrap()));
    cluster.nodes[2..].iter_mut().for_each(|node| node.kill().unwrap());
    // Once this has failed, the node knows that the shard has no leader.
    client.run_command(&unavailable_write).await.unwrap_err();

    let replies = run_pipeline(&mut client, &[&unavailable_write, &healthy_write]).await;
    assert_contains_all(&replies[0], &["-ERR shard", "nothing was applied"]);
    assert!(!replies[1].starts_with('-'), "{replies:?}");
    for reply in run_pipeline(&mut client, &[&unavailable_write, &unavailable_write]).await {
        assert_contains_all(&reply, &["-CLUSTERDOWN "]);
    }
}

#[tokio::test]
async fn pipeline_of_sequential_commits_returns_all_replies_in_order() {
    let cluster = fixture::start_with_default_timeout(3, &[]).await;
    let mut client = cluster.nodes[0].connect().await.unwrap();
    let items: Vec<String> = (0..150).map(|number| number.to_string()).collect();
    client.run_command(&format!("RPUSH source {}", items.join(" "))).await.unwrap();
    // Most destinations are in another shard, so each of those moves is a separate transaction.
    let moves = items.iter().map(|item| vec!["LMOVE", "source", item, "LEFT", "RIGHT"]);
    let replies = client.send_pipeline(&moves.collect::<Vec<_>>()).await.unwrap();
    assert_eq!(replies.iter().map(Value::as_text).map(Result::unwrap).collect::<Vec<_>>(), items);
}
