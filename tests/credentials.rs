//! Tests of creating and enforcing passwords and cluster secrets.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use braid_harness::{Node, Sandbox};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::fixture::{self, assert_contains_all, get_startup_error, run_braid_command};

async fn fetch_status_code(node: &Node, path: &str, authorization: &str) -> String {
    let mut socket = TcpStream::connect(node.http_address).await.unwrap();
    let request = format!("GET {path} HTTP/1.0\r\nAuthorization: {authorization}\r\n\r\n");
    socket.write_all(request.as_bytes()).await.unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).await.unwrap();
    response.split(' ').nth(1).unwrap().to_owned()
}

#[test]
fn secret_files_are_private_never_overwritten_and_printed_only_with_show() {
    let sandbox = Sandbox::new().unwrap();
    assert_contains_all(
        &run_braid_command(&sandbox, "secret --show a").unwrap_err(),
        &["No such file"],
    );
    assert_eq!(run_braid_command(&sandbox, "secret a b").unwrap(), "");
    let secrets = run_braid_command(&sandbox, "secret --show a b").unwrap();
    let (first_secret, second_secret) = secrets.trim().split_once('\n').unwrap();
    assert!(first_secret != second_secret && first_secret.len() == 32);
    let mode = sandbox.path().join("a").metadata().unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);

    run_braid_command(&sandbox, "secret a b").unwrap();
    assert_eq!(run_braid_command(&sandbox, "secret --show a b").unwrap(), secrets);
    assert_eq!(fs::read_dir(sandbox.path()).unwrap().count(), 2);
    assert_contains_all(
        &run_braid_command(&sandbox, "secret no/c").unwrap_err(),
        &["cannot create no/c"],
    );
}

#[tokio::test]
async fn http_requires_password_except_for_readyz() {
    let mut cluster = fixture::configure_cluster(1, &["--password-file", "password"]).await;
    fs::write(cluster.sandbox.path().join("password"), "hunter2\n").unwrap();
    cluster.start_all().await.unwrap();
    let node = &cluster.nodes[0];
    for invalid_header in ["", "Bearer", "Bearer hunter", "Bearer hunter2hunter2", "Digest hunter2"]
    {
        assert_eq!(
            fetch_status_code(node, "/nothing", invalid_header).await,
            "401",
            "{invalid_header}"
        );
        assert_eq!(
            fetch_status_code(node, "/readyz", invalid_header).await,
            "200",
            "{invalid_header}"
        );
    }
    assert_eq!(fetch_status_code(node, "/nothing", "bearer hunter2").await, "404");
}

#[tokio::test]
async fn cluster_secret_ignores_bom_and_newline_and_rejects_mismatch() {
    let mut cluster = fixture::configure_cluster(3, &[]).await;
    for (index, contents) in ["s3cret", "s3cret\n", "\u{feff}s3cret\r\n"].iter().enumerate() {
        let name = format!("secret-{index}");
        fs::write(cluster.sandbox.path().join(&name), contents).unwrap();
        cluster.nodes[index].args = vec!["--cluster-secret-file".into(), name];
    }
    cluster.start_all().await.unwrap();

    fs::write(cluster.sandbox.path().join("other"), "s3cret too").unwrap();
    let mut edge = Node::new(fixture::get_braid_path(), 4, &cluster.sandbox).unwrap();
    edge.peers = cluster.nodes[0].peers.clone();
    for flags in ["--edge", "--edge --cluster-secret-file other"] {
        edge.args = flags.split(' ').map(String::from).collect();
        assert_contains_all(&get_startup_error(&mut edge).await, &["cluster secret"]);
    }
    cluster.nodes[2].connect().await.unwrap().run_command("XADD s * n 1").await.unwrap();
    assert!(!cluster.sandbox.read_log_tails().contains("s3cret"));
}
