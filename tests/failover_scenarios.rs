//! Tests of `braid-lab failover`: the quick scenarios pass, and an exceeded limit is reported.

use std::fs;
use std::path::Path;

use anyhow::Result;
use braid_lab::Failover;

use crate::fixture::{self, assert_contains_all};

async fn run_scenario(scenario: &str, report_directory: &Path) -> Result<()> {
    let _permit = fixture::acquire_cluster_permit().await;
    let report_path = report_directory.to_str().unwrap();
    fixture::parse_lab_command::<Failover>([scenario, "--seed", "1", "--reports", report_path])
        .run()
        .await
}

#[tokio::test]
async fn quick_failover_scenarios_pass() {
    let report_directory = tempfile::tempdir().unwrap();
    run_scenario("quick", report_directory.path()).await.unwrap();
    for name in ["flipped-bits.html", "truncated-log.html"] {
        let report = fs::read_to_string(report_directory.path().join(name)).unwrap();
        assert_contains_all(&report, &["<dt>Repairs</dt><dd>1</dd>"]);
    }
}

#[tokio::test]
async fn full_disk_rejects_writes_serves_reads_and_recovers_after_trim() {
    let report_directory = tempfile::tempdir().unwrap();
    run_scenario("full-disk", report_directory.path()).await.unwrap();
}

#[tokio::test]
async fn exceeded_limit_fails_run_and_report_escapes_html() {
    let directory = tempfile::tempdir().unwrap();
    let scenario_path = directory.path().join("<b>&.toml");
    let scenario = r#"
        about = '<script>alert("é")</script>'
        nodes = 1
        calm-seconds = 0.1
        limits.worst-recovery-ms = 100
        step = [{ fault = "pause", seconds = 0.2 }]
    "#;
    fs::write(&scenario_path, scenario).unwrap();
    let error = run_scenario(scenario_path.to_str().unwrap(), directory.path()).await.unwrap_err();
    assert_contains_all(&error.to_string(), &["these scenarios failed", "<b>&.toml"]);

    let report = fs::read_to_string(scenario_path.with_extension("html")).unwrap();
    let escaped_description = "&lt;script&gt;alert(&quot;é&quot;)&lt;/script&gt;";
    let escaped_title = "<title>&lt;b&gt;&amp;: Failed</title>";
    assert_contains_all(
        &report,
        &[escaped_title, escaped_description, "✗<td>Worst recovery", "and the limit is 100 ms"],
    );
    assert_eq!(report.matches('✗').count(), 1);
    assert!(!report.contains("<script") && !report.contains("<b>&"));
}
