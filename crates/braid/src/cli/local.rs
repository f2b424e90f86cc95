//! `braid local`: runs a cluster of child processes, each an ordinary `braid serve`.

use std::io::{self, ErrorKind, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use braid_tls::{CaBundle, TlsFiles};
use clap::{Args, value_parser};
use futures_util::future::select_all;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep, timeout_at};

use super::ready;
use crate::escape::EscapedLine;
use crate::server::tls::TlsFlags;
use crate::server::{listen, settings};
use crate::signals;

/// One port each for RESP, HTTP and peers.
const PORTS_PER_NODE: u16 = 3;
/// Longer than a node needs to transfer leadership and drain its connections.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct Options {
    /// The number of nodes
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u16).range(1..=64))]
    nodes: u16,

    /// The directory under which each node has its own data directory
    #[arg(long, value_name = "DIR", default_value = "./braid-local")]
    data_dir: PathBuf,

    /// The first port. Each node uses three consecutive ports, for RESP, HTTP and peers
    #[arg(long, value_name = "PORT", default_value_t = 6379, value_parser = value_parser!(u16).range(1..))]
    base_port: u16,

    /// Spread every new stream over N partitions [default: one per node]
    #[arg(long, value_name = "N", value_parser = settings::build_partition_count_parser())]
    partitions: Option<u16>,

    #[command(flatten)]
    tls: TlsFlags,
}

impl Options {
    /// Returns the RESP, HTTP and peer addresses of node `id`.
    fn get_addresses(&self, id: u16) -> [SocketAddr; 3] {
        let first_port = self.base_port + (id - 1) * PORTS_PER_NODE;
        [0, 1, 2].map(|offset| (Ipv4Addr::LOCALHOST, first_port + offset).into())
    }

    fn build_serve_command(&self, id: u16) -> Result<Command> {
        let peers = (1..=self.nodes).map(|id| format!("{id}={}", self.get_addresses(id)[2]));
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("serve").arg("--data-dir");
        command.arg(std::path::absolute(self.data_dir.join(format!("node-{id}")))?);
        for (flag, address) in ["--resp", "--http", "--peer"].iter().zip(self.get_addresses(id)) {
            command.arg(flag).arg(address.to_string());
        }
        command.args(["--node-id", &id.to_string()]);
        command.args(["--peers", &peers.collect::<Vec<_>>().join(",")]);
        command.args(["--threads", &settings::get_default_thread_count(self.nodes).to_string()]);
        // At the default level, every node would log each election to the same terminal.
        if std::env::var_os("BRAID_LOG").is_none() {
            command.env("BRAID_LOG", "warn");
        }
        if let Some(partitions) = self.partitions {
            command.args(["--partitions", &partitions.to_string()]);
        }
        if let Some(TlsFiles { certificate, key, authority, .. }) = self.get_tls_files()? {
            for (part, file) in [("cert", certificate), ("key", key), ("ca", authority)] {
                command.arg(format!("--tls-{part}-file")).arg(std::path::absolute(file)?);
            }
        }
        Ok(command)
    }

    fn get_tls_files(&self) -> Result<Option<TlsFiles>> {
        self.tls.get_files(self.nodes > 1)
    }
}

struct NodeProcess {
    id: u16,
    child: Child,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run_command(options: &Options) -> Result<()> {
    let shutdown_signal = signals::listen_for_shutdown()?;
    let last_port = options.base_port.checked_add(options.nodes * PORTS_PER_NODE - 1);
    ensure!(last_port.is_some(), "--base-port leaves too few ports for {} nodes", options.nodes);
    // Check that the ports are free, or another cluster on them could pass the readiness check.
    for address in (1..=options.nodes).flat_map(|id| options.get_addresses(id)) {
        listen::bind_listener("--base-port", address)?;
    }
    let mut nodes = Vec::new();
    let result = tokio::select! {
        // Ctrl-C also reaches the children, so poll it first and do not report their exits.
        biased;
        () = shutdown_signal => Ok(()),
        result = supervise_nodes(options, &mut nodes) => result,
    };
    stop_nodes(&mut nodes).await;
    result
}

async fn supervise_nodes(options: &Options, nodes: &mut Vec<NodeProcess>) -> Result<()> {
    let authority = options.get_tls_files()?.map(|it| CaBundle::read(&it.authority)).transpose()?;
    for id in 1..=options.nodes {
        let child =
            options.build_serve_command(id)?.stdin(Stdio::null()).kill_on_drop(true).spawn();
        nodes.push(NodeProcess { id, child: child.context("cannot start a node")? });
    }
    tokio::select! {
        readiness = wait_until_ready(options, authority.as_ref()) => {
            readiness?;
            print_cluster_info(options, nodes)?;
        }
        exit = wait_for_exit(nodes) => {
            let (id, status) = exit?;
            bail!("node {id} could not start ({status})");
        }
    }
    while !nodes.is_empty() {
        let (id, status) = wait_for_exit(nodes).await?;
        let restart_command = EscapedLine(format_shell_command(&options.build_serve_command(id)?));
        let notice = format!(
            "\nNode {id} has stopped ({status}). To start it again:\n  {restart_command}\n"
        );
        // A single write, so that the other nodes' logs cannot interleave with its lines.
        io::stdout().write_all(notice.as_bytes())?;
    }
    bail!("all child nodes have stopped")
}

async fn wait_until_ready(options: &Options, authority: Option<&CaBundle>) -> Result<()> {
    for address in (1..=options.nodes).map(|id| options.get_addresses(id)[1]) {
        while let Err(error) =
            ready::check_readiness(address, &address.to_string(), authority).await
        {
            // A certificate error is permanent, so do not retry.
            if error
                .downcast_ref()
                .is_some_and(|it: &io::Error| it.kind() == ErrorKind::InvalidData)
            {
                return Err(error)
                    .with_context(|| format!("TLS verification failed for {address}"));
            }
            sleep(Duration::from_millis(50)).await;
        }
    }
    Ok(())
}

fn print_cluster_info(options: &Options, nodes: &[NodeProcess]) -> Result<()> {
    let (s, tls_flags) = match options.get_tls_files()? {
        Some(files) => ("s", format!(" --tls --cacert {}", EscapedLine(files.authority.display()))),
        None => ("", String::new()),
    };
    let mut out = io::stdout().lock();
    writeln!(
        out,
        "\nBraid is ready, with its data in {}\n",
        EscapedLine(options.data_dir.display())
    )?;
    for NodeProcess { id, child } in nodes {
        let ([resp, http, _], pid) = (options.get_addresses(*id), child.id().unwrap_or_default());
        writeln!(out, "  node {id}   pid {pid:<7}   redis{s}://{resp}   http{s}://{http}")?;
    }
    writeln!(out, "\nThe console is at http{s}://{}/", options.get_addresses(1)[1])?;
    writeln!(out, "Any node serves every key. Try:")?;
    writeln!(out, "  redis-cli{tls_flags} -p {} XADD events '*' hello world", options.base_port)?;
    Ok(writeln!(out, "Ctrl-C stops the cluster.")?)
}

/// Waits for any node to exit, and removes it from `nodes`, which must not be empty.
async fn wait_for_exit(nodes: &mut Vec<NodeProcess>) -> io::Result<(u16, ExitStatus)> {
    let (status, index, _) =
        select_all(nodes.iter_mut().map(|node| Box::pin(node.child.wait()))).await;
    Ok((nodes.remove(index).id, status?))
}

async fn stop_nodes(nodes: &mut [NodeProcess]) {
    let pids = nodes.iter().filter_map(|node| Pid::from_raw(node.child.id()?.cast_signed()));
    for pid in pids {
        // If the signal fails, the node is killed below.
        let _ = kill_process(pid, Signal::TERM);
    }
    let deadline = Instant::now() + SHUTDOWN_TIMEOUT;
    for NodeProcess { child, .. } in nodes {
        if timeout_at(deadline, child.wait()).await.is_err() {
            let _ = child.kill().await;
        }
    }
}

/// Formats `command` as a shell command line, with quoting.
fn format_shell_command(command: &Command) -> String {
    let command = command.as_std();
    let words = std::iter::once(command.get_program()).chain(command.get_args()).map(|word| {
        let word = word.to_string_lossy();
        let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:=,".contains(c));
        if is_plain { word.into_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
    });
    words.collect::<Vec<_>>().join(" ")
}
