//! Tests that benchmarks fail on incorrect replies, and produce results on a real cluster.
//!
//! The cluster runs the `braid` binary in the lab's directory, built by `cargo test --workspace`.

use std::process::{Output, Stdio};

use braid_harness::wire::Scanner;
use braid_harness::{Ports, Value};
use bytes::BytesMut;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Command;

type MockHandler = fn(&str) -> &'static str;

async fn serve_mock_connection(mut socket: TcpStream, handler: MockHandler) -> anyhow::Result<()> {
    let mut input = BytesMut::new();
    while socket.read_buf(&mut input).await? > 0 {
        let mut output = String::new();
        while let (len, true) = Scanner::default().scan(&input, |_| ())? {
            output +=
                handler(Value::parse(&input.split_to(len).freeze())?.as_array()?[0].as_text()?);
        }
        socket.write_all(output.as_bytes()).await?;
    }
    Ok(())
}

async fn run_lab(command_line: &str) -> anyhow::Result<Output> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_braid-lab"));
    Ok(command.args(command_line.split_whitespace()).stdin(Stdio::null()).output().await?)
}

/// Runs a benchmark on three nodes, and returns the columns of each row below the header.
async fn run_benchmark(command_line: &str) -> anyhow::Result<Vec<Vec<String>>> {
    read_result_rows(&format!("{command_line} --systems braid")).await
}

async fn read_result_rows(command_line: &str) -> anyhow::Result<Vec<Vec<String>>> {
    let output = run_lab(command_line).await?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let split_columns = |row: &str| row.split_whitespace().map(String::from).collect();
    Ok(String::from_utf8(output.stdout)?.lines().skip(1).map(split_columns).collect())
}

/// Runs `workload` against a mock server that uses `handler`. Asserts failure and returns stderr.
async fn get_benchmark_error(workload: &str, handler: MockHandler) -> anyhow::Result<String> {
    let ports = Ports::reserve(1)?;
    let listener = TcpListener::bind(ports.address(0)).await?;
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(serve_mock_connection(socket, handler));
        }
    });
    let flags = "--seconds 0.2 --max-mib 1 --value-bytes 8";
    let output =
        run_lab(&format!("bench {workload} {flags} --address {}", ports.address(0))).await?;
    assert!(!output.status.success());
    Ok(String::from_utf8(output.stderr)?)
}

#[tokio::test]
async fn benchmark_fails_on_error_replies_lost_entries_short_reads_and_duplicates() {
    const ID_REPLY: &str = "$3\r\n1-1\r\n";
    const DELIVERY_REPLY: &str =
        "*1\r\n*2\r\n$1\r\ns\r\n*1\r\n*2\r\n$3\r\n1-1\r\n*2\r\n$1\r\nf\r\n$1\r\nv\r\n";
    const ITEM_REPLY: &str = "$8\r\nthe same\r\n";
    let cases: [(_, MockHandler, _); 16] = [
        ("xadd-1x1", |_| "-ERR no\r\n", "ERR no"),
        (
            "xadd-1x1",
            |name| if name == "XADD" { ID_REPLY } else { ":0\r\n" },
            "the server reports 0",
        ),
        ("group-1", |name| if name == "XADD" { ID_REPLY } else { "*-1\r\n" }, "returned 0 entries"),
        (
            "group-1",
            |name| match name {
                "XADD" => ID_REPLY,
                "XREADGROUP" => DELIVERY_REPLY,
                _ => ":1\r\n",
            },
            "overlap",
        ),
        (
            "xread-8x100",
            |name| if name == "XADD" { ID_REPLY } else { DELIVERY_REPLY },
            "returned 1 entries",
        ),
        (
            "xadd-explicit",
            |_| ID_REPLY,
            "unexpected reply to XADD OWN ID f VALUE: 1 values, first 1-1",
        ),
        (
            "xadd-idmp",
            |name| if name == "XADD" { ID_REPLY } else { ":7\r\n" },
            "unexpected reply to XLEN KEY",
        ),
        (
            "get-50x64",
            |name| if name == "SET" { "+OK\r\n" } else { ITEM_REPLY },
            "unexpected reply to GET SLOT",
        ),
        (
            "xadd-exact-maxlen",
            |name| match name {
                "XADD" => ID_REPLY,
                "XINFO" => "*2\r\n$13\r\nentries-added\r\n:5000\r\n",
                _ => ":1001\r\n",
            },
            "has 1001 of 5000 entries under MAXLEN = 1000",
        ),
        (
            "multi-cross-shard",
            |name| match name {
                "BRAID.PARTITIONS" => "-ERR unknown command\r\n",
                "XADD" => "+QUEUED\r\n",
                "EXEC" => "*1\r\n$3\r\n1-1\r\n",
                _ => "+OK\r\n",
            },
            "unexpected reply to EXEC",
        ),
        ("publish-8x64", |_| ":0\r\n", "0 of 64 messages had exactly one subscriber"),
        ("lpush-50x64", |_| ":1\r\n", "the server reports 1"),
        ("zadd-50x64", |_| ":0\r\n", "64 pushes added 0 items"),
        ("zset-queue", |name| if name == "ZADD" { ":1\r\n" } else { "*0\r\n" }, "returned 0 items"),
        (
            "list-queue",
            |name| match name {
                "LPUSH" => ":1\r\n",
                "RPOP" => ITEM_REPLY,
                _ => ":0\r\n",
            },
            "differ from the pushed items",
        ),
        (
            "lmove-50x1",
            |name| match name {
                "BRAID.PARTITIONS" => "-ERR unknown command\r\n",
                "LRANGE" => "*0\r\n",
                _ => ITEM_REPLY,
            },
            "lost or duplicated",
        ),
    ];
    for (workload, handler, expected_error) in cases {
        let stderr = get_benchmark_error(workload, handler).await.unwrap();
        assert!(stderr.contains(expected_error), "{expected_error:?} is missing from {stderr:?}");
    }
}

/// Covers multi-node workloads only: the end-to-end tests run every workload on one node.
#[tokio::test]
async fn multi_node_workloads_run_and_ratios_are_plotted() {
    let workloads = [
        "publish-8x64",
        "multi-cross-shard",
        "grpc-consume",
        "braid-import",
        "ordered-random",
        "ordered-random",
    ];
    let chart = tempfile::NamedTempFile::new().unwrap();
    let flags = format!("--runs 1 --seconds 0.1 --max-mib 1 --svg {}", chart.path().display());
    let rows = run_benchmark(&format!("bench {} {flags}", workloads[..5].join(" "))).await.unwrap();
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row[0])), workloads);
    let (svg, ratio) = (std::fs::read_to_string(chart).unwrap(), &rows[5][3]);
    assert!(svg.contains(">ordered-random<") && svg.contains(&format!(">{ratio}<")), "{svg}");
}

#[tokio::test]
async fn latency_benchmark_does_not_exceed_configured_rate() {
    let rows = run_benchmark("bench-latency --rate 2000 --seconds 0.5 --runs 1").await.unwrap();
    let [rate, p50, p99, max] = [2, 3, 4, 5].map(|column| rows[0][column].parse::<f64>().unwrap());
    assert!(rate <= 2002.0 && 0.0 < p50 && p50 <= p99 && p99 <= max, "{rows:?}");
}

#[tokio::test]
async fn latency_benchmark_derives_rate_from_measured_peak() {
    let flags = "--percent-of-peak 10 --seconds 0.2 --runs 1 --nodes 1 --systems braid";
    let output = run_lab(&format!("bench-latency {flags}")).await.unwrap();
    assert!(output.status.success(), "{output:?}");
    let stderr = String::from_utf8(output.stderr).unwrap();
    let line = stderr.lines().find(|line| line.contains("the peak is")).unwrap();
    let rates: Vec<f64> = line.split(' ').flat_map(str::parse).collect();
    assert!((rates[0] / 10.0 - rates[1]).abs() < 2.0, "{line}");
}

#[tokio::test]
async fn large_command_benchmark_reports_every_case() {
    let rows = read_result_rows("bench-large --items 2000 --seconds 0.1 --nodes 1").await.unwrap();
    assert_eq!(rows.len(), 11);
    for row in &rows {
        let [command_ms, probe_ms, peak_mib] =
            [1, 3, 6].map(|column| row[column].parse::<f64>().unwrap());
        assert!(command_ms > 0.0 && probe_ms > 0.0 && peak_mib > 1.0, "{row:?}");
    }
}

#[tokio::test]
async fn large_command_benchmark_runs_selected_case_on_three_nodes() {
    let rows =
        read_result_rows("bench-large copy-cross-shard --items 1000 --seconds 0.1").await.unwrap();
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row[0])), ["copy-cross-shard"]);
}

#[tokio::test]
async fn history_benchmark_reports_replay_rates_and_disk_usage() {
    let flags = "--streams 200 --entries 100 --kept-entries 200 --seconds 0.05 --idle-seconds 0.01";
    let rows = read_result_rows(&format!("bench-history replay {flags}")).await.unwrap();
    let phases = ["immediate", "immediate", "compacted", "compacted"];
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row[0])), phases);
    assert!(rows.iter().all(|row| row[3].parse::<f64>().unwrap() > 0.0), "{rows:?}");

    let rows = read_result_rows(&format!("bench-history disk {flags}")).await.unwrap();
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row[0])), ["1", "2", "3"]);
}

/// Covers Braid's side only, because Kafka needs `cargo xtask kafka` and a minute of CPU time.
#[tokio::test]
async fn kafka_benchmark_reports_both_phases_and_rejects_missing_jars() {
    let flags = "--entries 5000 --commit-entries 500 --warm-up-runs 1 --runs 1";
    let rows = run_benchmark(&format!("bench-kafka {flags}")).await.unwrap();
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row[0])), ["produce", "consume"]);
    assert!(rows.iter().all(|row| row[2].parse::<f64>().unwrap() > 0.0), "{rows:?}");

    let empty_directory = tempfile::tempdir().unwrap();
    let output = run_lab(&format!("bench-kafka --kafka {}", empty_directory.path().display()))
        .await
        .unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("has no Kafka jars"), "{output:?}");
}

#[tokio::test]
async fn retention_benchmark_reports_each_period_and_enforces_disk_limit() {
    let chart = tempfile::NamedTempFile::new().unwrap();
    let command_line = "bench-long --periods 2 --seconds 0.4 --max-len 1000";
    let rows =
        run_benchmark(&format!("{command_line} --svg {}", chart.path().display())).await.unwrap();
    assert_eq!([&rows[0][1], &rows[0][3], &rows[1][1]], ["1", "100%", "2"]);
    assert_eq!(std::fs::read_to_string(chart).unwrap().matches("<circle").count(), 4);

    let limited_output =
        run_lab(&format!("{command_line} --systems braid --nodes 1 --max-disk-mib 0"))
            .await
            .unwrap();
    assert!(
        String::from_utf8_lossy(&limited_output.stderr).contains("exceeds --max-disk-mib"),
        "{limited_output:?}"
    );
}

#[tokio::test]
async fn idle_benchmark_reports_one_row_per_node() {
    let rows = run_benchmark("bench-idle --seconds 0.1").await.unwrap();
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row[1])), ["1", "2", "3"]);
    assert!(rows.iter().all(|row| row[3].parse::<f64>().unwrap() > 1.0), "{rows:?}");
}
