//! Runs three nodes, a commentary producer, an advert producer and the page's web server.

mod api;
mod producers;
mod site;

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use braid_harness::{Cluster, Node};
use clap::{Parser, value_parser};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

use crate::api::ApiClient;

const STREAM: &str = "match";
/// The delay before a killed node is restarted.
const RESTART_DELAY: Duration = Duration::from_secs(10);

/// Live commentary on a match, from two producers to a browser
#[derive(Parser)]
struct Options {
    /// The path of the `braid` binary
    #[arg(long, value_name = "PROGRAM")]
    braid: PathBuf,
    /// The web server's port on 127.0.0.1 [default: a free port]
    #[arg(long)]
    port: Option<u16>,
    /// The interval between two lines of commentary, in milliseconds
    #[arg(long, value_name = "MS", default_value_t = 2500, value_parser = value_parser!(u64).range(1..=10_000))]
    pace_ms: u64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    let mut interrupt = signal(SignalKind::interrupt())?;
    // Dropping the cluster kills its nodes and removes their data.
    tokio::select! {
        _ = interrupt.recv() => Ok(()),
        result = run_example(options) => result,
    }
}

async fn run_example(options: Options) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, options.port.unwrap_or(0))).await?;
    let port = listener.local_addr()?.port();
    let origins = format!("http://127.0.0.1:{port},http://localhost:{port}");
    let (mut cluster, password) = start_cluster(&options.braid, &origins).await?;
    let nodes = cluster.nodes.iter().map(|node| node.http_address).collect();
    let api = Arc::new(ApiClient::new(nodes, &password));

    cluster.nodes.iter_mut().try_for_each(print_node_info)?;
    println!("\nOpen http://127.0.0.1:{port}/");
    println!("Then kill -9 the node that the page reads from. Ctrl-C stops all processes.\n");

    let line_interval = Duration::from_millis(options.pace_ms);
    tokio::try_join!(
        site::serve_site(listener, api.clone()),
        producers::produce_commentary(&api, line_interval),
        producers::produce_adverts(&api, line_interval),
        restart_exited_nodes(&mut cluster),
    )?;
    Ok(())
}

/// Generates the secrets and starts three nodes. Returns the cluster and its password.
async fn start_cluster(braid: &Path, origins: &str) -> Result<(Cluster, String)> {
    // These paths are relative to the sandbox directory, in which the nodes run.
    let (password_file, token_secret_file, cluster_secret_file) =
        ("password", "token-secret", "cluster-secret");
    let flags = [
        ["--password-file", password_file],
        ["--token-secret-file", token_secret_file],
        ["--cluster-secret-file", cluster_secret_file],
        ["--allow-origin", origins],
    ];
    let mut cluster = Cluster::new(braid, 3, flags.as_flattened())?;
    let mut secret_command = cluster.sandbox.build_command(braid);
    secret_command.args(["secret", password_file, token_secret_file, cluster_secret_file]);
    let mut secret_process = cluster.sandbox.spawn("secret", &mut secret_command)?;
    ensure!(
        secret_process.wait_for_exit().await?.success(),
        "cannot create the secrets: {}",
        secret_process.read_log()
    );
    cluster.start_all().await?;
    let password = std::fs::read_to_string(cluster.sandbox.path().join(password_file))?;
    Ok((cluster, password.trim().to_owned()))
}

fn print_node_info(node: &mut Node) -> Result<()> {
    let pid = node.process_mut()?.pid();
    println!("Node {} is process {pid}, at http://{}", node.id, node.http_address);
    Ok(())
}

/// Restarts each node that exits, so that the user can kill another one.
async fn restart_exited_nodes(cluster: &mut Cluster) -> Result<()> {
    loop {
        for node in &mut cluster.nodes {
            if node.process_mut()?.check_running().is_err() {
                let status = node.wait_for_exit().await?;
                println!("Node {} exited ({status}). Restarting in {RESTART_DELAY:?}.", node.id);
                sleep(RESTART_DELAY).await;
                node.start()?;
                print_node_info(node)?;
            }
        }
        sleep(Duration::from_millis(200)).await;
    }
}
