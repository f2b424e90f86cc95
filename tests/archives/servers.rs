//! Tests against a real Redis and a real S3 server, which `cargo xtask archives` installs.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::Stdio;

use braid_harness::{Ports, Process, Redis, RedisBinary, RedisMode, Sandbox, wait_until};
use tokio::net::TcpStream;

use super::ArchiveHarness;
use super::samples::{self, KeyspaceDump, run_script};
use crate::fixture::{self, assert_contains_all};

const CREDENTIALS: [(&str, &str); 2] =
    [("AWS_ACCESS_KEY_ID", "tester"), ("AWS_SECRET_ACCESS_KEY", "hunter2")];

#[tokio::test]
#[ignore = "needs Redis 8.8: run `cargo xtask archives`"]
async fn import_from_redis_needs_only_read_permission() {
    let mut harness = ArchiveHarness::start(3).await;
    let redis = Redis::start(&RedisBinary::find(None).unwrap(), RedisMode::Memory).await.unwrap();
    let mut source = redis.connect().await.unwrap();
    samples::create_streams(&mut source).await;
    let expected_dump = KeyspaceDump::capture(&mut source, false).await;
    let setup_script =
        "ACL SETUSER reader on >hunter2 allkeys +@all -@write\nHSET hash a b\nSET text a";
    run_script(&mut source, setup_script).await;
    fs::write(harness.resolve_path("password"), "hunter2\n").unwrap();
    let build_import_args = |suffix: &str| {
        format!(
            "import --from redis://reader@{}{suffix} --from-password-file password",
            redis.address()
        )
    };

    assert_eq!(harness.run_braid(&build_import_args("/7")).unwrap(), "Imported 1 key.\n");
    assert_contains_all(
        &harness.run_braid(&build_import_args("")).unwrap_err(),
        &["1 key existed", "database 7"],
    );
    let output = harness.run_braid(&build_import_args(" --replace")).unwrap();
    assert_eq!(output, "Imported 6 keys.\nSkipped 2 keys of a type other than stream.\n");
    KeyspaceDump::capture(&mut harness.client, false).await.assert_equal(&expected_dump);

    let stderr = harness
        .run_braid(&format!("import --from redis://reader:hunter3@{}", redis.address()))
        .unwrap_err();
    assert!(stderr.contains("WRONGPASS") && !stderr.contains("hunter3"), "{stderr}");
}

#[tokio::test]
#[ignore = "needs Redis 8.8: run `cargo xtask archives`"]
async fn import_snapshots_redis_stream_under_concurrent_writes() {
    let mut harness = ArchiveHarness::start(1).await;
    let redis = Redis::start(&RedisBinary::find(None).unwrap(), RedisMode::Memory).await.unwrap();
    super::live_source::assert_import_is_consistent_snapshot(&mut harness, redis.address()).await;
}

/// A SeaweedFS server with a bucket named `backups`.
struct S3Server {
    _process: Process,
    ports: Ports,
}

impl S3Server {
    async fn start(sandbox: &Sandbox) -> Self {
        let weed_path =
            PathBuf::from(std::env::var_os("WEED").expect("WEED must be the path of weed"));
        let (ports, mut command) = (Ports::reserve(8).unwrap(), sandbox.build_command(&weed_path));
        command.envs(CREDENTIALS).args(
            "server -s3 -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false \
             -master.volumeSizeLimitMB=64 -volume.max=32 -volume.minFreeSpace=100MiB \
             -s3.port.iceberg=0 -filer.localSocket=filer.sock -s3.localSocket=s3.sock"
                .split(' '),
        );
        let get_port = |index| ports.address(index).port();
        for (service, index) in [("s3", 0), ("master", 2), ("volume", 4), ("filer", 6)] {
            command.arg(format!("-{service}.port={}", get_port(index)));
            command.arg(format!("-{service}.port.grpc={}", get_port(index + 1)));
        }
        let mut process = sandbox.spawn("weed", &mut command).unwrap();
        let listener_wait = wait_until("S3 to listen", async || {
            process.check_running()?;
            Ok(TcpStream::connect(ports.address(0)).await.ok())
        });
        listener_wait.await.unwrap();

        let mut shell = sandbox.build_command(&weed_path);
        shell.args(["shell", &format!("-master={}.{}", ports.address(2), get_port(3))]);
        let mut shell = shell.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
        shell.stdin.take().unwrap().write_all(b"s3.bucket.create -name backups\n").unwrap();
        let exit_status = wait_until("bucket creation", async || Ok(shell.try_wait()?)).await;
        assert!(exit_status.unwrap().success() && shell.wait().is_ok());
        Self { _process: process, ports }
    }

    /// Runs `braid` with S3 credentials. Returns whether it succeeded, and its stdout and stderr.
    fn run_braid(&self, harness: &ArchiveHarness, args: &str) -> (bool, String) {
        let mut command = harness.cluster.sandbox.build_command(fixture::get_braid_path());
        command.env_clear().envs(CREDENTIALS).env("AWS_ALLOW_HTTP", "true");
        command.env("AWS_ENDPOINT", format!("http://{}", self.ports.address(0)));
        let output = command.args(harness.append_resp_flag(args).split(' ')).output().unwrap();
        (
            output.status.success(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    }
}

#[tokio::test]
#[ignore = "needs SeaweedFS: run `cargo xtask archives`"]
async fn s3_archive_restores_every_key_and_survives_failed_export() {
    let mut harness = ArchiveHarness::start(1).await;
    let s3 = S3Server::start(&harness.cluster.sandbox).await;
    samples::create_streams(&mut harness.client).await;
    // Without compression, this value requires a multipart upload.
    harness.client.send_command(&["SET", "huge", &"x".repeat(20 << 20)]).await.unwrap();
    let expected_dump = harness.dump_keys().await;

    for (url, flags) in
        [("s3://backups/day/1.jsonl", "--all"), ("s3://backups/2.gz", "--all --compress")]
    {
        assert_eq!(
            s3.run_braid(&harness, &format!("export {url} {flags}")),
            (true, "Exported 7 keys.\n".into())
        );
        let (is_success, output) = s3.run_braid(&harness, &format!("export {url} huge nothing"));
        assert!(!is_success && output.contains("no such key"), "{output}");
        harness.run_commands("FLUSHALL").await;
        assert_eq!(
            s3.run_braid(&harness, &format!("import {url}")),
            (true, "Imported 7 keys.\n".into())
        );
        harness.dump_keys().await.assert_equal(&expected_dump);
    }
    let (is_success, output) = s3.run_braid(&harness, "import s3://backups/missing");
    assert!(!is_success && output.contains("not found"), "{output}");
}
