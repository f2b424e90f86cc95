//! Tests of flags, environment variables and configuration files, including their encodings.

use std::fs;

use braid_harness::{Client, Ports, Sandbox, get_http_status, wait_until};

use crate::fixture::{self, assert_contains_all, get_startup_error};
use crate::replies;

#[tokio::test]
async fn flag_overrides_environment_which_overrides_config_file() {
    let mut cluster = fixture::configure_cluster(1, &["--config", "braid.toml"]).await;
    fs::write(cluster.sandbox.path().join("braid.toml"), "partitions = 2").unwrap();
    for expected in [2, 3, 4] {
        match expected {
            3 => cluster.nodes[0].env.push(("BRAID_PARTITIONS".into(), "3".into())),
            4 => cluster.nodes[0].args.push("--partitions=4".into()),
            _ => {}
        }
        cluster.start_all().await.unwrap();
        let mut client = cluster.nodes[0].connect().await.unwrap();
        let key = format!("s{expected}");
        client.run_command(&format!("XADD {key} * n 1")).await.unwrap();
        assert_eq!(replies::fetch_partitions(&mut client, &key).await.unwrap().len(), expected);
        cluster.kill_all().unwrap();
    }
}

#[tokio::test]
async fn config_and_password_files_accept_bom_and_crlf() {
    let _permit = fixture::acquire_cluster_permit().await;
    let (sandbox, ports) = (Sandbox::new().unwrap(), Ports::reserve(3).unwrap());
    let [resp, http, peer] = [0, 1, 2].map(|index| ports.address(index));
    let config = format!(
        "\u{feff}# A node\r\n\r\nresp = '{resp}'\r\nhttp = '{http}'\r\nnode-id = 7\r\n\
         data_dir = 'kept here'\r\npassword-file = 'password'\r\nedge = false\r\n\
         [peers]\r\n7 = '{peer}'\r\n"
    );
    fs::write(sandbox.path().join("braid.toml"), config).unwrap();
    fs::write(sandbox.path().join("password"), "\u{feff}open sésame\r\n\r\n").unwrap();
    let mut command = sandbox.build_command(fixture::get_braid_path());
    command.arg("serve").env("BRAID_CONFIG", "braid.toml").env("BRAID_LOG", "trace,openraft=off");
    let mut node = sandbox.spawn("node", &mut command).unwrap();
    let readiness_wait = wait_until("/readyz, with no password", async || {
        node.check_running()?;
        Ok(get_http_status(http, "/readyz").await.ok().filter(|&status| status == 200))
    });
    readiness_wait.await.unwrap();

    let mut client = Client::connect(resp).await.unwrap();
    assert!(client.send_command(&["XLEN", "s"]).await.unwrap().is_error());
    assert!(client.send_command(&["AUTH", "open"]).await.unwrap().is_error());
    client.send_command(&["AUTH", "open sésame"]).await.unwrap().into_result().unwrap();
    client.run_command("XADD s * n 1").await.unwrap();
    assert!(sandbox.path().join("kept here").is_dir());
    assert!(std::net::TcpListener::bind(peer).is_err(), "--peer defaults to the entry in --peers");
    assert!(!node.read_log().contains("sésame"));
}

#[tokio::test]
async fn invalid_file_error_reports_cause_without_leaking_secret() {
    let mut cluster = fixture::configure_cluster(1, &[]).await;
    let path = cluster.sandbox.path().join("file");
    let node = &mut cluster.nodes[0];
    let utf16: Vec<u8> = "\u{feff}hunter2".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let cases: [(_, &[u8], _); 9] = [
        ("--config", b"password = 'hunter2'", "unknown key \"password\""),
        ("--config", b"threads = 1\npassword = hunter2", "line 2"),
        ("--config", b"partitions = 'many'", "key \"partitions\""),
        ("--config", b"config = 'file'", "unknown key"),
        ("--config", b"password-file = \"a\\n\\u001b[2Jb\"", r"a\n\u{1b}[2Jb"),
        ("--password-file", b"\r\n", "empty"),
        ("--password-file", b"hunter2\nhunter3\n", "several lines"),
        ("--password-file", &[b'x'; 70_000], "larger than"),
        ("--cluster-secret-file", &utf16, "UTF-8"),
    ];
    for (flag, contents, expected_error) in cases {
        fs::write(&path, contents).unwrap();
        node.args = vec![flag.into(), "file".into()];
        let error = get_startup_error(node).await;
        assert_contains_all(&error, &[expected_error]);
        assert!(!error.contains("hunter") && error.lines().count() == 1, "{error}");
        assert!(!node.data_dir.exists());
    }
}
