//! Starts test clusters, and limits how many run concurrently, since each has several processes.

use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::process::Output;
use std::sync::LazyLock;

use braid_harness::{Cluster, Node, Sandbox};
use clap::{Args, Command};
use tokio::sync::{Semaphore, SemaphorePermit};

static CLUSTER_PERMITS: LazyLock<Semaphore> = LazyLock::new(|| {
    Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from).min(4))
});

pub fn get_braid_path() -> &'static Path {
    Path::new(env!("CARGO_BIN_EXE_braid"))
}

/// Parses `args` as a `braid-lab` subcommand that runs the `braid` binary under test.
pub fn parse_lab_command<'a, T: Args>(args: impl IntoIterator<Item = &'a str>) -> T {
    let args = ["lab", "--braid", get_braid_path().to_str().unwrap()].into_iter().chain(args);
    T::from_arg_matches(&T::augment_args(Command::new("lab")).get_matches_from(args)).unwrap()
}

/// Acquires a permit to run a cluster. A test must hold at most one, or it could deadlock.
pub async fn acquire_cluster_permit() -> SemaphorePermit<'static> {
    CLUSTER_PERMITS.acquire().await.unwrap()
}

pub struct TestCluster {
    cluster: Cluster,
    _permit: SemaphorePermit<'static>,
}

/// Starts a cluster, passing `args` to every node, and waits until it is ready.
pub async fn start_cluster(node_count: u16, args: &[&str]) -> TestCluster {
    let mut cluster = configure_cluster(node_count, args).await;
    cluster.start_all().await.unwrap();
    cluster
}

/// Configures a cluster without starting any node.
pub async fn configure_cluster(node_count: u16, args: &[&str]) -> TestCluster {
    let _permit = acquire_cluster_permit().await;
    let mut cluster = Cluster::new(get_braid_path(), node_count, args).unwrap();
    cluster.nodes.iter_mut().for_each(extend_request_timeout);
    TestCluster { cluster, _permit }
}

/// Like [`start_cluster`], but with the default request timeout, for failover and timeout tests.
pub async fn start_with_default_timeout(node_count: u16, args: &[&str]) -> TestCluster {
    let mut cluster = configure_cluster(node_count, args).await;
    cluster.nodes.iter_mut().for_each(|node| node.env.clear());
    cluster.start_all().await.unwrap();
    cluster
}

/// Debug builds on a busy machine can exceed the default request timeout on a large request.
fn extend_request_timeout(node: &mut Node) {
    node.env.push(("BRAID_REQUEST_TIMEOUT_MS".into(), "10000".into()));
}

/// Starts an edge of `cluster` and waits until it is ready. `id` only names its log file.
pub async fn start_edge(cluster: &Cluster, id: u16, args: &[&str]) -> Node {
    let mut edge = Node::new(get_braid_path(), id, &cluster.sandbox).unwrap();
    edge.peers = cluster.nodes[0].peers.clone();
    edge.args = args.iter().chain(&["--edge"]).map(|&arg| arg.into()).collect();
    extend_request_timeout(&mut edge);
    edge.start().unwrap();
    edge.wait_until_ready().await.unwrap();
    edge
}

impl Deref for TestCluster {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl DerefMut for TestCluster {
    fn deref_mut(&mut self) -> &mut Cluster {
        &mut self.cluster
    }
}

/// Starts `node`, asserts that startup fails, and returns what it logged.
pub async fn get_startup_error(node: &mut Node) -> String {
    let log_offset = node.read_log().len();
    node.start().unwrap();
    let status = node.wait_for_exit().await.unwrap();
    std::assert_matches!(status.code(), Some(1 | 2), "the node exited with {status}");
    node.read_log().split_off(log_offset)
}

/// Runs `braid` with `args` to completion. Returns its output, or its stderr if it failed.
pub fn run_braid_command(sandbox: &Sandbox, args: &str) -> Result<String, String> {
    convert_output(sandbox.build_command(get_braid_path()).args(args.split(' ')).output().unwrap())
}

pub fn convert_output(output: Output) -> Result<String, String> {
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    if output.status.success() { Ok(stdout + &stderr) } else { Err(stderr) }
}

#[track_caller]
pub fn assert_contains_all(text: &str, substrings: &[&str]) {
    for substring in substrings {
        assert!(text.contains(substring), "{substring:?} is missing from {text:?}");
    }
}
