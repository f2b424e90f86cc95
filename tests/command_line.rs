//! Tests of `braid add`, `tail`, `streams` and `groups`.

use std::process::Stdio;

use braid_harness::Cluster;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

use crate::fixture::{self, assert_contains_all};
use crate::grpc::{await_with_timeout, read_stored_rows, run_redis_command};
use crate::tls::Certificates;

fn spawn_braid(cluster: &Cluster, args: &[&str]) -> Child {
    let addresses: Vec<String> =
        cluster.nodes.iter().map(|node| node.http_address.to_string()).collect();
    let mut command = Command::from(cluster.sandbox.build_command(fixture::get_braid_path()));
    command.args(args).env("BRAID_HTTP", addresses.join(",")).kill_on_drop(true);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Writes `input` to `child` and waits for it to exit. Returns the exit code, stdout and stderr.
async fn wait_for_output(mut child: Child, input: &[u8]) -> (i32, String, String) {
    let mut stdin = child.stdin.take().unwrap();
    let write_input = async move { stdin.write_all(input).await };
    // A command that fails does not read all of its input.
    let (_, output) =
        await_with_timeout(async { tokio::join!(write_input, child.wait_with_output()) }).await;
    let output = output.unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (output.status.code().unwrap(), stdout, stderr)
}

async fn run_braid(cluster: &Cluster, args: &str, input: &[u8]) -> (i32, String, String) {
    wait_for_output(spawn_braid(cluster, &Vec::from_iter(args.split(' '))), input).await
}

async fn run_and_expect_success(cluster: &Cluster, args: &str, input: &[u8]) -> String {
    let (code, stdout, stderr) = run_braid(cluster, args, input).await;
    assert_eq!((code, &*stderr), (0, ""), "{args}");
    stdout
}

fn extract_json_field(json_lines: &str, name: &str) -> Value {
    json_lines
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()[name].take())
        .collect()
}

#[tokio::test]
async fn add_accepts_arguments_json_lines_and_tail_output() {
    let cluster = fixture::start_cluster(1, &[]).await;
    let first_id = run_and_expect_success(&cluster, "add s v=a=b n=", b"").await;
    run_and_expect_success(&cluster, "add s v -1 w x=y --quiet", b"").await;
    let lines = "\u{feff}{\"v\":\"é\",\"n\":1.50,\"v\":[true]}\r\n\r\n  \n\
                 {\"id\":\"1-1\",\"fields\":[[\"v\",\"\"],[\"raw\",{\"base64\":\"/wA=\"}]]}";
    let ids = extract_json_field(
        &run_and_expect_success(&cluster, "add s --json", lines.as_bytes()).await,
        "id",
    );

    let tail_output = run_and_expect_success(&cluster, "tail s --json", b"").await;
    let fields = json!([
        [["v", "a=b"], ["n", ""]],
        [["v", "-1"], ["w", "x=y"]],
        [["v", "é"], ["n", "1.50"], ["v", "[true]"]],
        [["v", ""], ["raw", { "base64": "/wA=" }]],
    ]);
    assert_eq!(extract_json_field(&tail_output, "fields"), fields);
    run_and_expect_success(&cluster, "add copy", tail_output.as_bytes()).await;
    assert_eq!(
        extract_json_field(
            &run_and_expect_success(&cluster, "tail copy --json", b"").await,
            "fields"
        ),
        fields
    );

    let expected_last_line =
        format!("{}  v=\"\" raw=\"\\xff\\u{{0}}\"\n", ids[1].as_str().unwrap());
    assert_eq!(run_and_expect_success(&cluster, "tail s -n 1", b"").await, expected_last_line);
    let later_entries =
        run_and_expect_success(&cluster, &format!("tail s --after {}", first_id.trim()), b"").await;
    assert_eq!(later_entries.lines().count(), 3);

    let bulk_input: String = (0..2500).map(|n| format!("{{\"v\":{n}}}\n")).collect();
    let ids = run_and_expect_success(&cluster, "add many", bulk_input.as_bytes()).await;
    let expected = Vec::from_iter(ids.lines().zip(0..).map(|(id, n)| (id.into(), n.to_string())));
    assert_eq!(
        read_stored_rows(&mut cluster.nodes[0].connect().await.unwrap(), "many").await,
        expected
    );
    assert_eq!(
        run_and_expect_success(&cluster, "tail many --after 0", b"").await.lines().count(),
        2500
    );
}

#[tokio::test]
async fn errors_report_line_number_and_matching_exit_code() {
    let mut cluster = fixture::configure_cluster(1, &["--password-file", "password"]).await;
    std::fs::write(cluster.sandbox.path().join("password"), "sesame").unwrap();
    cluster.start_all().await.unwrap();
    let run_with_password = async |args: &str, input: &[u8]| {
        run_braid(&cluster, &format!("{args} --password-file password"), input).await
    };
    let oversized_line = format!("{{\"v\":\"{}\"}}", "x".repeat(17 << 20));
    let invalid_lines: [(&[u8], &str); 9] = [
        (b"{\"v\":", "each object must be on one line"),
        (b"[1]", "expected one JSON object"),
        (b"{}", "needs a field"),
        (b"{\"v\":\"\xe9\"}", "not UTF-8"),
        (b"{\"fields\":[[\"v\",1]]}", "must be a string"),
        (b"{\"fields\":[[\"v\",{\"base64\":\"!\"}]]}", "invalid base64"),
        (b"{\"fields\":{\"v\":\"1\"},\"extra\":1}", "not \"extra\""),
        (oversized_line.as_bytes(), "longer than 16 MiB"),
        (&[&oversized_line.as_bytes()[..3 << 20], b"\"}"].concat(), "exceeds the limit"),
    ];
    let input =
        [&b"{\"v\":1}"[..], &invalid_lines.map(|it| it.0).join(&b'\n'), b"{\"v\":2}"].join(&b'\n');
    let (code, ids, stderr) = run_with_password("add s", &input).await;
    assert_eq!((code, ids.lines().count()), (1, 1));
    assert_contains_all(&stderr, &["line 2", invalid_lines[0].1]);
    let (code, ids, stderr) = run_with_password("add s --keep-going", &input).await;
    assert_eq!((code, ids.lines().count()), (1, 2));
    for ((number, (_, expected_error)), warning) in (2..).zip(invalid_lines).zip(stderr.lines()) {
        assert_contains_all(warning, &[&format!("line {number}:"), expected_error]);
    }

    for (args, expected_code, expected_error) in [
        ("add s v=1 w", 2, "NAME=VALUE"),
        ("tail s --after soon", 2, "MILLISECONDS-SEQUENCE"),
        ("tail missing", 5, "no such stream"),
        ("groups missing", 5, "no such stream"),
        ("streams --user nobody", 6, "password"),
        ("streams --http nowhere", 1, "HOST:PORT"),
    ] {
        let (code, _, stderr) = run_with_password(args, b"").await;
        assert!(
            code == expected_code && stderr.contains(expected_error),
            "{args}: {code} {stderr}"
        );
    }
    cluster.nodes[0].kill().unwrap();
    let (code, _, stderr) = self::run_braid(&cluster, "add s v 1", b"").await;
    assert!(code == 3 && stderr.contains("refused"), "{code} {stderr}");
}

#[tokio::test]
async fn listings_print_tables_and_escape_control_characters() {
    const CONTROL_TEXT: &str = "a\x1b[2J\r\n\t\x7f\u{9b}\u{202e}\u{2028}b";
    let cluster = fixture::start_cluster(1, &[]).await;
    let redis = &mut cluster.nodes[0].connect().await.unwrap();
    run_redis_command(redis, "XADD orders 5-1 item tea").await;
    run_redis_command(redis, "XGROUP CREATE orders packers 0").await;
    assert_eq!(
        run_and_expect_success(&cluster, "streams", b"").await
            + &run_and_expect_success(&cluster, "groups", b"").await,
        "STREAM  ENTRIES  SIZE  PARTITIONS  GROUPS  LAST ID\n\
         orders  1        10 B  1           1       5-1\n\
         STREAM  GROUP    CONSUMERS  PENDING  LAG  LAST DELIVERED\n\
         orders  packers  0          0        1    0-0\n"
    );

    redis.send_command(&["XADD", CONTROL_TEXT, "*", CONTROL_TEXT, CONTROL_TEXT]).await.unwrap();
    redis.send_command(&["XGROUP", "CREATE", CONTROL_TEXT, CONTROL_TEXT, "0"]).await.unwrap();
    let missing_stream = format!("{CONTROL_TEXT}?");
    for (args, line_count, json_field) in [
        (&["streams", "a*"][..], 2, None),
        (&["groups", CONTROL_TEXT], 2, None),
        (&["tail", CONTROL_TEXT], 1, None),
        (&["tail", &missing_stream], 1, None),
        (&["streams", "a*", "--json"], 1, Some(("stream", json!([CONTROL_TEXT])))),
        (&["groups", CONTROL_TEXT, "--json"], 1, Some(("group", json!([CONTROL_TEXT])))),
        (
            &["tail", CONTROL_TEXT, "--json"],
            1,
            Some(("fields", json!([[[CONTROL_TEXT, CONTROL_TEXT]]]))),
        ),
    ] {
        let (_, stdout, stderr) = wait_for_output(spawn_braid(&cluster, args), b"").await;
        let combined_output = stdout + &stderr;
        let is_printable_ascii =
            combined_output.chars().all(|c| c == '\n' || (' '..='~').contains(&c));
        assert!(
            is_printable_ascii
                && combined_output.lines().count() == line_count
                && combined_output.contains("[2J"),
            "{args:?}: {combined_output:?}"
        );
        assert!(
            json_field.is_none_or(
                |(name, expected)| extract_json_field(&combined_output, name) == expected
            ),
            "{combined_output}"
        );
    }
    for shell in ["bash", "zsh", "fish"] {
        let script = run_and_expect_success(&cluster, &format!("completions {shell}"), b"").await;
        assert_contains_all(&script, &["tail", "keep-going"]);
    }
}

#[tokio::test]
async fn tls_connection_requires_certificate_signed_by_configured_ca() {
    let mut cluster = fixture::configure_cluster(1, &[]).await;
    let certificates = Certificates::new(&cluster.sandbox);
    cluster.nodes[0].args.extend(certificates.build_flags());
    cluster.nodes[0].start().unwrap();
    certificates.wait_until_ready(&cluster.nodes[0], &cluster.sandbox).await;
    let ca_flag = format!("--tls-ca-file {}", certificates.ca_path.display());
    let id = run_and_expect_success(&cluster, &format!("add s v 1 {ca_flag}"), b"").await;
    assert_eq!(
        run_and_expect_success(&cluster, &format!("tail s {ca_flag}"), b"").await,
        id.replace('\n', "  v=1\n")
    );

    let other_sandbox = braid_harness::Sandbox::new().unwrap();
    let wrong_ca_args =
        format!("tail s --tls-ca-file {}", Certificates::new(&other_sandbox).ca_path.display());
    for (args, expected_error) in
        [("tail s", "if the cluster uses TLS"), (&wrong_ca_args, "invalid peer certificate")]
    {
        let (code, _, stderr) = run_braid(&cluster, args, b"").await;
        assert!(code == 3 && stderr.contains(expected_error), "{code} {stderr}");
    }
}

#[tokio::test]
async fn tail_survives_node_crash_and_broken_pipe_loses_no_entries() {
    let mut cluster = fixture::start_cluster(3, &[]).await;
    let mut tail = spawn_braid(&cluster, &["tail", "-f", "s"]);
    let mut tail_lines = BufReader::new(tail.stdout.take().unwrap()).lines();
    for n in 0..3 {
        if n == 1 {
            cluster.nodes[0].kill().unwrap();
        }
        let id = run_and_expect_success(&cluster, &format!("add s v {n}"), b"").await;
        assert_eq!(
            await_with_timeout(tail_lines.next_line()).await.unwrap().unwrap(),
            format!("{}  v={n}", id.trim())
        );
    }
    drop(tail_lines);
    assert_eq!(wait_for_output(tail, b"").await, (0, String::new(), String::new()));

    for args in [&["add", "s"][..], &["tail", "s"], &["streams"], &["completions", "bash"]] {
        let mut child = spawn_braid(&cluster, args);
        drop(child.stdout.take());
        let result = wait_for_output(child, "{\"v\":1}\n".repeat(20_000).as_bytes()).await;
        assert_eq!(result, (0, String::new(), String::new()), "{args:?}");
    }
    assert_eq!(
        run_redis_command(&mut cluster.nodes[1].connect().await.unwrap(), "XLEN s").await,
        "20003"
    );
}
