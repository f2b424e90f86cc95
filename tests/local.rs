//! Tests of `braid local`, using the addresses and commands that it prints.

use std::net::TcpListener;
use std::path::Path;

use braid_harness::{Client, Ports, Process, Sandbox, get_http_status, wait_until};
use rustix::process::{Pid, Signal, kill_process};

use crate::fixture::{self, assert_contains_all};

fn spawn_local_cluster(sandbox: &Sandbox, ports: &Ports) -> Process {
    let mut command = sandbox.build_command(fixture::get_braid_path());
    command.args(["local", "--nodes", "3", "--data-dir", "it's here", "--base-port"]);
    sandbox.spawn("local", command.arg(ports.address(0).port().to_string())).unwrap()
}

/// Waits for `marker` in the output of `process`, and returns the rest of that line.
async fn wait_for_text_after(process: &mut Process, marker: &str) -> String {
    let line_wait = wait_until(marker, async || {
        process.check_running()?;
        let log = process.read_log();
        let line = log.split_once(marker).and_then(|(_, rest)| rest.split_once('\n'));
        Ok(line.map(|(line, _)| line.trim().to_owned()))
    });
    line_wait.await.unwrap()
}

#[tokio::test]
async fn local_cluster_survives_node_crash_and_stops_on_sigint() {
    let _permit = fixture::acquire_cluster_permit().await;
    let (sandbox, ports) = (Sandbox::new().unwrap(), Ports::reserve(9).unwrap());
    let mut process = spawn_local_cluster(&sandbox, &ports);
    let second_node_line = wait_for_text_after(&mut process, "node 2   pid").await;
    assert_contains_all(&second_node_line, &[&format!("redis://{}", ports.address(3))]);
    let console_url = wait_for_text_after(&mut process, "The console is at").await;
    assert_eq!(console_url, format!("http://{}/", ports.address(1)));
    let mut client = Client::connect(ports.address(0)).await.unwrap();
    client.run_command("XADD s * n 1").await.unwrap();

    let pid = Pid::from_raw(second_node_line.split(' ').next().unwrap().parse().unwrap()).unwrap();
    kill_process(pid, Signal::KILL).unwrap();
    let restart_command = wait_for_text_after(&mut process, "To start it again:\n").await;
    client.run_command("XADD s * n 2").await.unwrap();

    let mut shell = sandbox.build_command(Path::new("sh"));
    let restarted_node =
        sandbox.spawn("again", shell.args(["-c", &format!("exec {restart_command}")])).unwrap();
    let readiness_wait = wait_until("node 2 to be ready again", async || {
        Ok(get_http_status(ports.address(4), "/readyz").await.ok().filter(|&status| status == 200))
    });
    readiness_wait.await.unwrap();
    let mut client = Client::connect(ports.address(3)).await.unwrap();
    assert_eq!(client.run_command("XLEN s").await.unwrap().as_integer().unwrap(), 2);

    process.send_signal(Signal::INT).unwrap();
    assert!(process.wait_for_exit().await.unwrap().success());
    drop(restarted_node);
    for index in 0..9 {
        assert!(Client::connect(ports.address(index)).await.is_err(), "port {index} is still open");
    }
}

#[tokio::test]
async fn local_cluster_startup_fails_on_port_in_use() {
    let (sandbox, ports) = (Sandbox::new().unwrap(), Ports::reserve(9).unwrap());
    let _listener = TcpListener::bind(ports.address(7)).unwrap();
    let mut process = spawn_local_cluster(&sandbox, &ports);
    assert_eq!(process.wait_for_exit().await.unwrap().code(), Some(1));
    assert_contains_all(&process.read_log(), &[&ports.address(7).to_string(), "--base-port"]);
    assert!(!sandbox.path().join("it's here").exists());
}
