//! Tests of the text and JSON log formats.

use braid_harness::wait_until;
use serde_json::Value;

use crate::fixture::{self, assert_contains_all};

const LOG_INJECTION: &str = "x\nERROR forged\r\u{1b}[2J\u{7f}\u{9b}2J\u{2028}\u{202e}";

/// Returns the log of a node that logged [`LOG_INJECTION`] in a stream name and in a fatal error.
async fn capture_log(format: &str) -> String {
    let mut cluster = fixture::start_cluster(1, &["--log-format", format]).await;
    let node = &mut cluster.nodes[0];
    let mut client = node.connect().await.unwrap();
    for command in [
        "XGROUP CREATE @ @ 0 MKSTREAM",
        "BRAID.GROUP @ @ MAX-DELIVERIES 1 DEAD-LETTER dead",
        "RPUSH dead in-the-way",
        "XADD @ 1-1 a b",
        "XREADGROUP GROUP @ c STREAMS @ >",
        "XNACK @ @ FATAL IDS 1 1-1",
    ] {
        let words = command.split(' ').map(|word| word.replace('@', LOG_INJECTION));
        client.send_command(&Vec::from_iter(words)).await.unwrap();
    }
    let has_warned = async || Ok(node.read_log().contains("dead-letter").then_some(()));
    wait_until("the warning", has_warned).await.unwrap();
    node.terminate().await.unwrap();
    node.args.push(format!("--password-file={LOG_INJECTION}"));
    fixture::get_startup_error(node).await;

    let log = node.read_log();
    assert_eq!(log.lines().filter(|line| line.contains("forged")).count(), 2, "{log}");
    assert!(!log.contains("\nERROR forged"), "{log}");
    assert!(!log.contains(|c: char| c.is_control() && c != '\n'), "{log:?}");
    assert!(!log.contains(['\u{2028}', '\u{202e}']), "{log:?}");
    log
}

#[tokio::test]
async fn text_log_escapes_control_characters() {
    assert_contains_all(&capture_log("text").await, &[r"stream=x\nERROR forged\r\x1b[2J"]);
}

#[tokio::test]
async fn json_log_has_one_object_per_line_and_ends_with_fatal_error() {
    let log = capture_log("json").await;
    let events: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(events.iter().all(|event| event["timestamp"].is_string()));
    assert!(events.iter().any(|event| event["level"] == "WARN"));
    let last_event = events.last().unwrap();
    assert_eq!(last_event["level"], "ERROR");
    assert_contains_all(last_event["message"].as_str().unwrap(), &[LOG_INJECTION]);
}
