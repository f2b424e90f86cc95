//! Tests of `/metrics`, and of access control on the console's routes.

use std::collections::BTreeMap;

use base64::prelude::*;
use braid_harness::{HttpConnection, Node, wait_until};

use super::{assert_http_error, send_json_request};
use crate::fixture;

/// Returns the value of each series, keyed by its name and labels.
pub async fn scrape_metrics(node: &Node, query: &str) -> BTreeMap<String, f64> {
    let response =
        HttpConnection::send_request(node.http_address, &format!("GET /metrics{query}"), &[], "")
            .await
            .unwrap();
    assert_eq!(response.status, 200);
    let body = response.read_body().await.unwrap();
    let lines = body.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let samples = lines.map(|line| line.rsplit_once(' ').unwrap());
    samples.map(|(series, value)| (series.to_owned(), value.parse().unwrap())).collect()
}

fn count_series(series: &BTreeMap<String, f64>, prefix: &str) -> usize {
    series.keys().filter(|series| series.starts_with(prefix)).count()
}

#[tokio::test]
async fn per_stream_series_track_streams_up_to_limit() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let node = &cluster.nodes[0];
    let mut client = node.connect().await.unwrap();
    let long_prefix = "x".repeat(5000);
    let script = format!(
        "XADD {long_prefix}a * a b; XADD {long_prefix}b * a b; SELECT 2; XADD s 1 a b; XADD s 2 a b; \
         XADD s 3 a b; XDEL s 2; XGROUP CREATE s g 0; CONFIG RESETSTAT"
    );
    for command in script.split("; ") {
        client.run_command(command).await.unwrap();
    }
    let series = scrape_metrics(node, "").await;
    for (name, value) in [
        (r#"braid_group_lag_entries{db="2",stream="s",group="g"}"#, 2.0),
        (r#"braid_stream_added_entries_total{db="2",stream="s"}"#, 3.0),
        (r#"braid_resp_commands_total{command="xadd"}"#, 5.0),
        ("braid_appended_entries_total", 5.0),
        ("braid_inventory_limit_hit", 0.0),
        ("braid_inventory_failed", 0.0),
    ] {
        assert_eq!(series.get(name), Some(&value), "{name} in {series:?}");
    }
    assert_eq!(count_series(&series, "braid_stream_entries"), 3);
    assert!(series.keys().all(|series| series.len() < 300));

    client.run_command("FLUSHALL").await.unwrap();
    assert_eq!(count_series(&scrape_metrics(node, "").await, "braid_stream"), 0);

    let build_create_command = |index| format!("XGROUP CREATE s{} g{index} 0 MKSTREAM", index / 2);
    let split_words = |line: String| line.split(' ').map(str::to_owned).collect();
    client
        .send_pipeline(&Vec::from_iter((0..2200).map(build_create_command).map(split_words)))
        .await
        .unwrap();
    for (query, stream_count, group_count, limit_hit) in [
        ("", 1000, 1000, Some(&1.0)),
        ("?streams=s??", 90, 180, Some(&0.0)),
        ("?streams=s???", 900, 1000, Some(&1.0)),
        ("?streams=", 0, 0, None),
    ] {
        let series = scrape_metrics(node, query).await;
        let counts =
            ["braid_stream_entries", "braid_group_lag"].map(|name| count_series(&series, name));
        assert_eq!(
            (counts, series.get("braid_inventory_limit_hit")),
            ([stream_count, group_count], limit_hit)
        );
    }
}

#[tokio::test]
async fn metrics_report_unreachable_node_and_failed_listing_without_quorum() {
    let mut cluster = fixture::start_cluster(2, &[]).await;
    cluster.nodes[1].kill().unwrap();
    let is_reported_down = async || {
        let series = scrape_metrics(&cluster.nodes[0], "?streams=").await;
        Ok((series[r#"braid_node_reachable{node="2"}"#] == 0.0).then_some(()))
    };
    wait_until("node 2 to be unreachable", is_reported_down).await.unwrap();
    assert_eq!(scrape_metrics(&cluster.nodes[0], "").await["braid_inventory_failed"], 1.0);
}

#[tokio::test]
async fn cross_origin_requests_get_console_assets_but_no_data() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let (node, cross_origin) = (&cluster.nodes[0], "Origin: http://example.com");
    let asset_response = HttpConnection::send_request(
        node.http_address,
        "GET /console/main.js",
        &[cross_origin],
        "",
    )
    .await
    .unwrap();
    assert_eq!(
        (asset_response.status, asset_response.get_header("access-control-allow-origin")),
        (200, None)
    );
    for request in ["GET /metrics", "GET /console/api/streams"] {
        assert_http_error(
            send_json_request(node, request, &[cross_origin], "").await,
            403,
            "origin",
        );
        assert_http_error(
            send_json_request(node, request, &["Host: example.com"], "").await,
            403,
            "localhost",
        );
    }
    assert_http_error(
        send_json_request(node, "GET /console/api/tail?key=s&db=16", &[], "").await,
        400,
        "below 16",
    );
}

#[tokio::test]
async fn metrics_include_cluster_series_and_only_readable_streams() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let node = &cluster.nodes[0];
    let mut client = node.connect().await.unwrap();
    client.run_command("XGROUP CREATE orders packers 0 MKSTREAM").await.unwrap();
    client.run_command("XGROUP CREATE wages clerks 0 MKSTREAM").await.unwrap();
    let names = ["orders", "packers", "wages", "clerks"];
    for (user, rules, expected_names) in [
        ("a", "+@read %R~*", &names[..]),
        ("b", "+@read %R~orders %W~wages", &names[..2]),
        ("c", "+@read", &[]),
        ("d", "+@admin ~*", &[]),
    ] {
        client.run_command(&format!("ACL SETUSER {user} on >secret {rules}")).await.unwrap();
        let header =
            format!("Authorization: Basic {}", BASE64_STANDARD.encode(format!("{user}:secret")));
        let response =
            HttpConnection::send_request(node.http_address, "GET /metrics", &[&header], "")
                .await
                .unwrap();
        let body = response.read_body().await.unwrap();
        assert!(body.contains("braid_shard_leader{"), "{rules}: {body}");
        let actual_names: Vec<_> = names.into_iter().filter(|name| body.contains(name)).collect();
        assert_eq!(actual_names, expected_names, "{rules}");
    }
}
