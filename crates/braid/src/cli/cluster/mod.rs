//! `braid cluster`: shows a cluster, drains and removes its nodes, and recovers its shards.
//!
//! The cluster persists and executes each request, so an interrupted command can be run again.

mod recover;
mod status;

use std::io::Write;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use braid_archive::ServerConnection;
use clap::{Args, Subcommand};
use tokio_util::sync::CancellationToken;

use super::resp_flags::RespFlags;
use crate::escape::EscapedLine;
use status::ClusterStatus;

const STATUS_POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Args)]
pub struct Options {
    #[command(subcommand)]
    action: Action,

    #[command(flatten)]
    resp_flags: RespFlags,
}

#[derive(Subcommand)]
enum Action {
    /// Show the nodes, the shards and the rebalancing progress
    Status,
    /// Move a node's replicas to the other nodes. It remains a member and serves clients
    Drain(DecommissionOptions),
    /// Drain a node, or rebuild a failed node's replicas, and then remove it permanently
    Remove(DecommissionOptions),
    /// Cancel a drain or an unfinished removal
    Keep { node: u32 },
    /// Rebuild the shards that have permanently lost their majority. First shows what may be lost
    Recover {
        /// Accept the data loss, and execute the plan that was shown with this token
        #[arg(long, value_name = "TOKEN")]
        confirm: Option<String>,
    },
}

#[derive(Args)]
struct DecommissionOptions {
    /// The node's ID
    node: u32,

    /// Start the change and exit without waiting for it to complete
    #[arg(long)]
    no_wait: bool,
}

pub fn run_command(options: &Options) -> Result<()> {
    let mut server = options.resp_flags.build_endpoint(CancellationToken::new())?.connect()?;
    let out = &mut std::io::stdout();
    match &options.action {
        Action::Status => Ok(write!(out, "{}", fetch_status(&mut server)?)?),
        Action::Keep { node } => {
            send_node_action(&mut server, *node, "KEEP")?;
            Ok(writeln!(out, "node {node} remains a member and will be assigned replicas")?)
        }
        Action::Recover { confirm: None } => recover::show_plan(&mut server, out),
        Action::Recover { confirm: Some(token) } => recover::execute_plan(&mut server, token, out),
        Action::Drain(decommission) => decommission_node(&mut server, decommission, false, out),
        Action::Remove(decommission) => decommission_node(&mut server, decommission, true, out),
    }
}

fn decommission_node(
    server: &mut ServerConnection,
    decommission: &DecommissionOptions,
    is_removal: bool,
    out: &mut impl Write,
) -> Result<()> {
    let DecommissionOptions { node, no_wait } = *decommission;
    let (action, pending_state, final_state) = if is_removal {
        ("REMOVE", "removing", "removed")
    } else {
        ("DRAIN", "draining", "drained")
    };
    ensure!(
        !is_removal || no_wait || fetch_status(server)?.responder_id != node,
        "node {node} cannot report its own removal: set --resp to another node's address"
    );
    send_node_action(server, node, action)?;
    if no_wait {
        return Ok(writeln!(
            out,
            "node {node} is being {final_state}: see `braid cluster status` for progress"
        )?);
    }
    let mut last_progress = String::new();
    loop {
        let status = fetch_status(server)
            .context("cannot poll the status; the change continues, so rerun to monitor it")?;
        match status.find_node_state(node) {
            None => return Ok(writeln!(out, "node {node} is removed")?),
            Some(state) if state == final_state => {
                return Ok(writeln!(out, "node {node} is {final_state}")?);
            }
            Some(state) if state != pending_state => bail!(
                "the change was cancelled: node {node} is {}",
                EscapedLine(format_args!("{state}"))
            ),
            Some(_) => {}
        }
        let progress = status.format_progress();
        if progress != last_progress {
            writeln!(out, "{progress}")?;
            last_progress = progress;
        }
        sleep(STATUS_POLL_INTERVAL);
    }
}

fn send_node_action(server: &mut ServerConnection, node: u32, action: &str) -> Result<()> {
    Ok(server.run_command(redis::cmd("BRAID.NODE").arg(node).arg(action))?)
}

fn fetch_status(server: &mut ServerConnection) -> Result<ClusterStatus> {
    ClusterStatus::from_reply(server.run_command(&redis::cmd("BRAID.CLUSTER"))?)
}
