//! Workloads for `braid` CLI subcommands. Each iteration is one process, and nodes are selected
//! round-robin.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use braid_harness::{Cluster, DEFAULT_TIMEOUT, Node};
use serde_json::json;
use tokio::process::Command;
use tokio::time::timeout;

use crate::bench::driver::{RunLimit, Target, Worker};
use crate::bench::ids::OrderChecker;
use crate::bench::pages::verify_read_order;
use crate::bench::producer::{self, AppendOptions};
use crate::bench::report::Sample;
use crate::bench::run::{MAX_STREAM_ENTRIES, WorkloadRun};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CliCommand {
    Add,
    Tail,
    Export,
    Import,
}

struct CliWorker<'a> {
    subcommand: CliCommand,
    target: &'a Target,
    nodes: &'a [&'a Node],
    invocation_count: usize,
    /// The input file for `braid add`, or the archive for `braid export` and `braid import`.
    file: PathBuf,
    /// The number of entries processed per invocation.
    entry_count: u64,
}

pub async fn measure_cli(
    run: &WorkloadRun<'_>,
    subcommand: CliCommand,
    cluster: &Cluster,
    nodes: &[&Node],
) -> Result<Sample> {
    let (target, file) = (run.target, cluster.sandbox.path().join("entries.jsonl"));
    let mut entry_count =
        MAX_STREAM_ENTRIES.min(run.warm_up_limit.iterations * run.entries_per_iteration());
    if subcommand == CliCommand::Add {
        let format_line = |index| json!({ "f": target.generate_value(index) }).to_string() + "\n";
        fs::write(&file, (0..entry_count).map(format_line).collect::<String>())?;
    } else {
        entry_count = producer::fill_stream(target, entry_count).await?;
    }
    let mut workers =
        [CliWorker { subcommand, target, nodes, invocation_count: 0, file, entry_count }];
    if subcommand == CliCommand::Import {
        workers[0].run_subcommand(CliCommand::Export).await?;
    }
    let [warm_up_limit, limit] = [run.warm_up_limit, run.limit].map(|it| RunLimit {
        iterations: (it.iterations * run.entries_per_iteration()).div_ceil(entry_count),
        ..it
    });
    let (sample, processed_count) =
        WorkloadRun { warm_up_limit, limit, ..*run }.warm_up_and_measure(&mut workers).await?;
    match subcommand {
        CliCommand::Add => {
            producer::verify_entry_count(
                target,
                &AppendOptions::from_key(&target.key),
                processed_count,
            )
            .await?
        }
        CliCommand::Import => verify_read_order(target, entry_count).await?,
        CliCommand::Tail | CliCommand::Export => {}
    }
    Ok(sample)
}

impl CliWorker<'_> {
    /// Runs `subcommand` and returns its standard output.
    async fn run_subcommand(&mut self, subcommand: CliCommand) -> Result<Vec<u8>> {
        let (node, key) = (self.nodes[self.invocation_count % self.nodes.len()], &*self.target.key);
        self.invocation_count += 1;
        let (http_flag, resp_flag) =
            (&*format!("--http={}", node.http_address), &*format!("--resp={}", node.resp_address));
        let mut command = Command::from(node.build_command());
        command.stdin(Stdio::null()).kill_on_drop(true);
        match subcommand {
            CliCommand::Add => {
                command.args(["add", http_flag, "--json", key]).stdin(File::open(&self.file)?)
            }
            CliCommand::Tail => command.args(["tail", http_flag, "--json", "--after=0", key]),
            CliCommand::Export => command.args(["export", resp_flag]).arg(&self.file).arg(key),
            CliCommand::Import => command.args(["import", resp_flag]).arg(&self.file),
        };
        let output = timeout(DEFAULT_TIMEOUT, command.output())
            .await
            .context("timed out waiting for braid to exit")??;
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "braid exited with {}: {stderr}", output.status);
        Ok(output.stdout)
    }
}

impl Worker for CliWorker<'_> {
    async fn run_iteration(&mut self) -> Result<u64> {
        let Self { subcommand, target, entry_count, .. } = *self;
        let mut order_checker = OrderChecker::default();
        match subcommand {
            CliCommand::Add | CliCommand::Tail => {
                order_checker.record_json_ids(&self.run_subcommand(subcommand).await?)?
            }
            CliCommand::Export => {
                self.run_subcommand(subcommand).await?;
                let archive = fs::read_to_string(&self.file)?;
                for line in archive.lines().filter(|line| line.starts_with(r#"{"type":"entry""#)) {
                    order_checker.record_json_ids(line.as_bytes())?;
                }
            }
            CliCommand::Import => {
                target.connect(0).await?.run_command(&format!("DEL {}", target.key)).await?;
                self.run_subcommand(subcommand).await?;
                producer::verify_entry_count(
                    target,
                    &AppendOptions::from_key(&target.key),
                    entry_count,
                )
                .await?;
                return Ok(entry_count);
            }
        }
        ensure!(
            order_checker.count == entry_count,
            "braid output {} entries, expected {entry_count}",
            order_checker.count
        );
        Ok(entry_count)
    }
}
