//! Tests of `braid export` and `braid import`.

mod checksums;
mod damage;
mod live_source;
mod samples;
mod servers;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use braid_harness::{Client, Process, Value, wait_until};
use rustix::process::Signal;

use self::samples::{KeyspaceDump, run_script};
use crate::fixture::{self, TestCluster, assert_contains_all, run_braid_command};

/// A cluster and a client, with helpers that run `braid export` and `braid import` against it.
struct ArchiveHarness {
    cluster: TestCluster,
    client: Client,
}

impl ArchiveHarness {
    async fn start(node_count: u16) -> Self {
        let cluster = fixture::start_cluster(node_count, &[]).await;
        Self { client: cluster.nodes[0].connect().await.unwrap(), cluster }
    }

    fn append_resp_flag(&self, args: &str) -> String {
        format!("{args} --resp {}", self.cluster.nodes[0].resp_address)
    }

    fn run_braid(&self, args: &str) -> Result<String, String> {
        run_braid_command(&self.cluster.sandbox, &self.append_resp_flag(args))
    }

    fn spawn_braid(&self, args: &str) -> Process {
        let mut command = self.cluster.sandbox.build_command(fixture::get_braid_path());
        self.cluster
            .sandbox
            .spawn("job", command.args(self.append_resp_flag(args).split(' ')))
            .unwrap()
    }

    fn resolve_path(&self, name: &str) -> PathBuf {
        self.cluster.sandbox.path().join(name)
    }

    fn import_archive(&self, archive: impl AsRef<[u8]>) -> Result<String, String> {
        fs::write(self.resolve_path("edited"), archive).unwrap();
        self.run_braid("import edited")
    }

    async fn run_commands(&mut self, commands: &str) -> Value {
        run_script(&mut self.client, commands).await
    }

    async fn run_and_format(&mut self, commands: &str) -> String {
        format!("{:?}", self.run_commands(commands).await)
    }

    async fn dump_keys(&mut self) -> KeyspaceDump {
        KeyspaceDump::capture(&mut self.client, true).await
    }

    async fn wait_for_temporary_key(&mut self) {
        let key_wait = wait_until("a temporary key", async || {
            Ok(self
                .run_commands("KEYS __braid-archive:*:part:*")
                .await
                .as_array()?
                .first()
                .map(drop))
        });
        key_wait.await.unwrap();
    }
}

#[tokio::test]
async fn import_restores_every_exported_key() {
    let mut harness = ArchiveHarness::start(3).await;
    samples::create_streams(&mut harness.client).await;
    samples::create_non_stream_keys(&mut harness.client).await;
    harness
        .run_commands(
            "BRAID.STREAM orders PARTITIONS 3 MAX-AGE 86400000 MAX-BYTES 1000000 KEEP-UNREAD yes
         BRAID.GROUP orders billing ACK-TIMEOUT 86400000 MAX-DELIVERIES 90 DEAD-LETTER dead
         BRAID.STREAM large PARTITION-BY n MAX-BYTES 900000000
         BRAID.GROUP large readers CONSUMER-EXPIRY 86400000",
        )
        .await;
    // One entry's delivery time is in 1970, so the new `ACK-TIMEOUT` releases it shortly.
    let release_wait = wait_until("ACK-TIMEOUT to release the entry", async || {
        let info = harness.run_and_format("XINFO STREAM orders FULL").await;
        Ok(info.contains(r#""nacked-count", 3"#).then_some(()))
    });
    release_wait.await.unwrap();
    let expected_dump = harness.dump_keys().await;

    assert_eq!(harness.run_braid("export plain --all").unwrap(), "Exported 13 keys.\n");
    harness.run_braid("export packed --all --compress").unwrap();
    harness.dump_keys().await.assert_equal(&expected_dump);
    let [plain_bytes, compressed_bytes] =
        ["plain", "packed"].map(|name| harness.resolve_path(name).metadata().unwrap().len());
    assert!(compressed_bytes < plain_bytes / 4, "{compressed_bytes} of {plain_bytes} bytes");

    for archive in ["plain", "packed"] {
        harness.run_commands("FLUSHALL").await;
        assert_eq!(harness.run_braid(&format!("import {archive}")).unwrap(), "Imported 13 keys.\n");
        harness.dump_keys().await.assert_equal(&expected_dump);
    }
}

#[tokio::test]
async fn export_and_import_include_only_selected_keys() {
    let mut harness = ArchiveHarness::start(1).await;
    harness
        .run_commands(
            "SELECT 2\nXADD a2 1-1 n 1\nSELECT 0\nXADD a 1-1 n 1\nXADD b 1-1 n 1\nSET c 1",
        )
        .await;
    assert_contains_all(
        &harness.run_braid("export x").unwrap(),
        &["Exported 3 keys", "Skipped 1 key"],
    );
    for (selection_args, expected_count) in
        [("--match a*", "2 keys"), ("--db 2", "1 key"), ("b c c", "2 keys")]
    {
        assert_eq!(
            harness.run_braid(&format!("export y {selection_args}")).unwrap(),
            format!("Exported {expected_count}.\n")
        );
    }
    harness.run_commands("FLUSHALL").await;
    assert_eq!(harness.run_braid("import x --match a* --db 0").unwrap(), "Imported 1 key.\n");
    assert_eq!(harness.run_and_format("KEYS *").await, r#"["a"]"#);
}

#[tokio::test]
async fn imported_ordered_group_delivers_deferred_entries_in_order() {
    let mut harness = ArchiveHarness::start(1).await;
    harness
        .run_commands(
            "BRAID.STREAM s PARTITION-BY who
         XGROUP CREATE s g 0
         BRAID.GROUP s g ORDERED yes
         XADD s 1-1 who ada
         XADD s 1-2 who ada
         XADD s 1-3 who ada
         XADD s 1-4 who bo
         XREADGROUP GROUP g one STREAMS s >
         XACK s g 1-4",
        )
        .await;
    let read_command = "XREADGROUP GROUP g two STREAMS s >";
    for setup_command in ["XCLAIM s g one 0 1-1", "XNACK s g FAIL IDS 1 1-1"] {
        harness.run_commands(setup_command).await;
        let expected_dump = harness.dump_keys().await;
        harness.run_braid("export x").unwrap();
        harness.run_braid("import x --replace").unwrap();
        harness.dump_keys().await.assert_equal(&expected_dump);
    }
    assert_eq!(harness.run_and_format(read_command).await, r#"[["s", [["1-1", ["who", "ada"]]]]]"#);
    for (acked_id, next_id) in [("1-1", "1-2"), ("1-2", "1-3")] {
        assert_eq!(harness.run_and_format(read_command).await, "null-array");
        let reply = harness.run_and_format(&format!("XACK s g {acked_id}\n{read_command}")).await;
        assert_eq!(reply, format!(r#"[["s", [["{next_id}", ["who", "ada"]]]]]"#));
    }
    assert_eq!(
        harness.run_and_format(&format!("XACK s g 1-3\n{read_command}")).await,
        "null-array"
    );
}

#[tokio::test]
async fn overdue_entry_is_appended_to_imported_dead_letter_stream() {
    let mut harness = ArchiveHarness::start(1).await;
    let mut archive = damage::VERSION_1_EXAMPLE.lines().next().unwrap().to_owned() + "\n";
    let overdue_group = r#"{"type":"group","name":"g","last_delivered_id":"1-1","policy":{"ack_timeout_ms":1,"max_deliveries":1,"dead_letter":"dead"}}
        {"type":"pending","id":"1-1","deliveries":1,"owner":{"consumer":"c","delivered_at":5}}"#;
    for (name, groups, entry_count) in [("jobs", overdue_group, 1), ("dead", "", 20_000)] {
        archive += &format!(
            r#"{{"type":"key","db":0,"name":"{name}","kind":"stream"}}
            {{"type":"stream","last_id":"1-{entry_count}","entries_added":{entry_count},"max_deleted_id":"0-0"}}
            {groups}
            "#
        );
        archive.extend(
            (1..=entry_count)
                .map(|n| format!(r#"{{"type":"entry","id":"1-{n}","fields":["n","1"]}}"#) + "\n"),
        );
        archive += &format!(
            "{{\"type\":\"close\",\"lines\":{}}}\n",
            1 + groups.lines().count() + entry_count
        );
    }
    fs::write(harness.resolve_path("x"), archive + damage::EXAMPLE_ARCHIVE.lines().last().unwrap())
        .unwrap();
    assert_eq!(harness.run_braid("import x").unwrap(), "Imported 2 keys.\n");
    let dead_letter_wait = wait_until("the dead letter", async || {
        Ok((harness.run_and_format("XLEN dead").await == "20001").then_some(()))
    });
    dead_letter_wait.await.unwrap();
    assert_contains_all(
        &harness.run_and_format("XREVRANGE dead + - COUNT 1").await,
        &[r#""braid-stream", "jobs""#],
    );
}

#[tokio::test]
async fn export_snapshots_key_under_concurrent_writes() {
    let mut harness = ArchiveHarness::start(1).await;
    let padding = "x".repeat(2000);
    let build_xadd = |n| format!("XADD s MAXLEN 2000 1-{n} n {padding}\n");
    harness
        .run_commands(&((1..=2000).map(build_xadd).collect::<String>() + "XGROUP CREATE s g 0"))
        .await;
    harness.run_commands("XREADGROUP GROUP g c STREAMS s >").await;

    let (mut export, mut last_sequence) = (harness.spawn_braid("export x"), 2000);
    while export.check_running().is_ok() {
        last_sequence += 1;
        assert!(last_sequence < 50_000, "the export did not finish");
        let read_and_ack =
            format!("XREADGROUP GROUP g c STREAMS s >\nXACK s g 1-{}", last_sequence - 2000);
        harness
            .run_commands(&format!("MULTI\n{}{read_and_ack}\nEXEC", build_xadd(last_sequence)))
            .await;
    }
    harness.run_braid("import x --replace").unwrap();

    let extract_ids = |rows: Value| {
        Vec::from_iter(
            rows.as_array().unwrap().iter().map(|row| row.as_array().unwrap()[0].clone()),
        )
    };
    let entry_ids = extract_ids(harness.run_commands("XRANGE s - +").await);
    assert_eq!(entry_ids.len(), 2000);
    assert!(entry_ids == extract_ids(harness.run_commands("XPENDING s g - + 9000").await));
    let added_count = harness
        .run_commands("XINFO STREAM s")
        .await
        .get_field("entries-added")
        .unwrap()
        .as_integer()
        .unwrap();
    assert_eq!(entry_ids[1999].as_text().unwrap(), format!("1-{added_count}"));
    assert!(added_count < last_sequence, "no entry was added after the export's snapshot");
}

#[tokio::test]
async fn import_overwrites_existing_keys_only_with_replace() {
    let mut harness = ArchiveHarness::start(1).await;
    let items: String = (0..5000).map(|n| format!(" {n}")).collect();
    harness
        .run_commands(&format!("SET free archived\nSET \x1b[2J archived\nRPUSH large{items}"))
        .await;
    harness.run_braid("export x --all").unwrap();
    harness.run_commands("FLUSHALL\nSET \x1b[2J theirs\nSET large theirs").await;

    for _ in 0..2 {
        let stderr = harness.run_braid("import x").unwrap_err();
        assert_contains_all(&stderr, &["2 keys existed", r#""large""#, r"\u{1b}[2J", "--replace"]);
    }
    let output = harness.run_braid("import x --skip-existing").unwrap();
    assert_contains_all(&output, &["1 key that an earlier run imported", "2 keys that existed"]);
    let read_state = "MULTI\nGET free\nGET \x1b[2J\nTYPE large\nDBSIZE\nEXEC";
    assert_eq!(harness.run_and_format(read_state).await, r#"["archived", "theirs", +string, 3]"#);

    assert_eq!(harness.run_braid("import x --replace").unwrap(), "Imported 3 keys.\n");
    assert_eq!(harness.run_and_format(read_state).await, r#"["archived", "archived", +list, 3]"#);
}

#[tokio::test]
async fn interrupted_transfer_leaves_no_partial_key_or_archive() {
    let mut harness = ArchiveHarness::start(1).await;
    let items: String = (0..40_000).map(|n| format!(" {n}")).collect();
    harness.run_commands(&format!("RPUSH list{items}")).await;
    harness.run_braid("export x --all").unwrap();
    let (expected_dump, archive) =
        (harness.dump_keys().await, fs::read(harness.resolve_path("x")).unwrap());

    let mut export = harness.spawn_braid("export x --all");
    harness.wait_for_temporary_key().await;
    export.send_signal(Signal::INT).unwrap();
    assert_eq!(export.wait_for_exit().await.unwrap().code(), Some(1));
    assert_contains_all(&export.read_log(), &["interrupted"]);
    assert_contains_all(
        &harness.run_braid("export x list nothing").unwrap_err(),
        &["nothing", "no such key"],
    );
    assert!(fs::read(harness.resolve_path("x")).unwrap() == archive);
    harness.dump_keys().await.assert_equal(&expected_dump);

    harness.run_commands("FLUSHALL").await;
    for signal in [Signal::TERM, Signal::KILL] {
        assert_eq!(harness.run_and_format("DBSIZE").await, "0");
        let mut import = harness.spawn_braid("import x");
        harness.wait_for_temporary_key().await;
        import.send_signal(signal).unwrap();
        assert!(!import.wait_for_exit().await.unwrap().success());
        assert_eq!(harness.run_and_format("EXISTS list").await, "0");
    }
    harness.run_braid("import x").unwrap();
    harness.dump_keys().await.assert_equal(&expected_dump);
}

#[tokio::test]
async fn export_and_import_authenticate_with_password_file() {
    let mut cluster = fixture::configure_cluster(1, &["--password-file", "password"]).await;
    fs::write(cluster.sandbox.path().join("password"), "hunter2\n").unwrap();
    fs::write(cluster.sandbox.path().join("wrong"), "hunter3\n").unwrap();
    cluster.start_all().await.unwrap();
    let harness = ArchiveHarness { client: cluster.nodes[0].connect().await.unwrap(), cluster };
    assert_contains_all(&harness.run_braid("export x").unwrap_err(), &["NOAUTH"]);
    assert_contains_all(
        &harness.run_braid("export x --password-file wrong").unwrap_err(),
        &["WRONGPASS"],
    );
    assert!(!harness.resolve_path("x").exists());
    harness.run_braid("export x --password-file password").unwrap();
    assert_eq!(
        harness.run_braid("import x --password-file password").unwrap(),
        "Imported 0 keys.\n"
    );
}

#[tokio::test]
async fn archives_and_data_files_have_mode_0600_regardless_of_umask() {
    let mut harness = ArchiveHarness::start(1).await;
    let items: String = (0..40_000).map(|n| format!(" {n}")).collect();
    harness.run_commands(&format!("RPUSH list{items}")).await;
    fs::create_dir(harness.resolve_path("out")).unwrap();
    fs::write(harness.resolve_path("out/replaced"), "").unwrap();
    let mut command = harness.cluster.sandbox.build_command("sh".as_ref());
    command.args(["-c", r#"umask 0 && exec "$0" "$@""#]).arg(fixture::get_braid_path());
    let mut killed_command = harness.cluster.sandbox.build_command("sh".as_ref());
    killed_command
        .args(command.get_args())
        .args(harness.append_resp_flag("export out/killed --all").split(' '));
    assert!(
        command
            .args(harness.append_resp_flag("export out/replaced --all").split(' '))
            .status()
            .unwrap()
            .success()
    );

    let mut export = harness.cluster.sandbox.spawn("job", &mut killed_command).unwrap();
    harness.wait_for_temporary_key().await;
    export.send_signal(Signal::KILL).unwrap();
    for directory in [harness.resolve_path("out"), harness.cluster.nodes[0].data_dir.clone()] {
        let files = Vec::from_iter(fs::read_dir(directory).unwrap().map(Result::unwrap));
        assert!(files.len() >= 2, "{files:?}");
        for (file, metadata) in files.iter().filter_map(|it| Some((it, it.metadata().ok()?))) {
            assert_eq!(metadata.permissions().mode() & 0o777, 0o600, "{file:?}");
        }
    }
}
