//! Measures how evenly nodes share the load of one hot key with default settings.

use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use braid_harness::Cluster;
use braid_harness::usage::{measure_disk_bytes, to_mib};
use clap::{Args, value_parser};

use super::build_resp_target;
use crate::bench::consumers::{Consumer, ReadOptions};
use crate::bench::driver::{RunLimit, Worker, run_workers};
use crate::bench::producer::{self, AppendOptions};

const PRODUCERS_PER_NODE: usize = 16;
const CONSUMERS_PER_NODE: usize = 4;
const READ_OPTIONS: ReadOptions = ReadOptions::with_count(500);

#[derive(Args)]
pub struct BalanceExperiment {
    /// The number of nodes to start
    #[arg(long, value_name = "N", default_value_t = 6, value_parser = value_parser!(u16).range(1..=64))]
    nodes: u16,

    /// The number of entries to write and then read with a consumer group
    #[arg(long, value_name = "N", default_value_t = 5_000_000, value_parser = value_parser!(u64).range(1000..=1_000_000_000))]
    entries: u64,
}

impl BalanceExperiment {
    pub async fn run(&self, binary: &Path) -> Result<()> {
        let mut cluster = Cluster::start(binary, self.nodes, &[]).await?;
        let (target, node_count) =
            (build_resp_target(cluster.addresses(), "hot"), usize::from(self.nodes));
        let options = AppendOptions::from_key(&target.key);
        let mut producers =
            options.connect_producers(&target, PRODUCERS_PER_NODE * node_count).await?;
        let iterations = self.entries.div_ceil(options.pipeline_depth);
        print_row(
            "CPU s, writes",
            &measure_cpu_seconds(&mut cluster, &mut producers, iterations).await?,
        )?;
        let added_count = iterations * options.pipeline_depth;
        producer::verify_entry_count(&target, &options, added_count).await?;
        let disk_mib =
            cluster.nodes.iter().map(|node| measure_disk_bytes(&node.data_dir).map(to_mib));
        print_row("disk MiB", &disk_mib.collect::<Result<Vec<_>>>()?)?;

        let mut consumers =
            Consumer::create_group(&target, CONSUMERS_PER_NODE * node_count, READ_OPTIONS).await?;
        let read_cpu_seconds =
            measure_cpu_seconds(&mut cluster, &mut consumers, added_count / READ_OPTIONS.count)
                .await?;
        Consumer::verify_deliveries(&consumers, &target, added_count).await?;
        print_row("CPU s, group reads", &read_cpu_seconds)
    }
}

/// Runs `iterations` iterations and returns the CPU seconds that each node used.
async fn measure_cpu_seconds(
    cluster: &mut Cluster,
    workers: &mut [impl Worker],
    iterations: u64,
) -> Result<Vec<f64>> {
    let mut read_cpu_times = || -> Result<Vec<_>> {
        cluster.nodes.iter_mut().map(|node| node.process_mut()?.read_cpu_time()).collect()
    };
    let before = read_cpu_times()?;
    run_workers(workers, RunLimit::from_iterations(iterations)).await?;
    Ok(read_cpu_times()?
        .into_iter()
        .zip(before)
        .map(|(current, previous)| (current - previous).as_secs_f64())
        .collect())
}

fn print_row(label: &str, node_values: &[f64]) -> Result<()> {
    let mean = node_values.iter().sum::<f64>() / node_values.len() as f64;
    let max_to_mean = node_values.iter().copied().fold(0.0, f64::max) / mean;
    let columns: String = node_values.iter().map(|value| format!("{value:>9.2}")).collect();
    Ok(writeln!(io::stdout(), "{label:<19}{columns}   the maximum is {max_to_mean:.2}x the mean")?)
}
