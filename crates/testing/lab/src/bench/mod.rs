//! `braid-lab bench`: runs the same workloads on Braid and on Redis.
//!
//! Each run starts new servers, and runs never overlap. An incorrect or error reply fails the run.

mod chart;
mod consumers;
mod driver;
mod fanout;
mod history;
mod home_shards;
mod idle;
mod ids;
mod interfaces;
mod kafka;
mod keyed;
mod large;
mod latency;
mod list_moves;
mod pages;
mod producer;
mod pubsub;
mod queues;
mod report;
mod retention;
mod run;
mod scale;
mod setup;
mod sizes;
mod systems;
mod template_worker;
mod templates;
mod workloads;

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, value_parser};

pub use self::fanout::FanoutBenchmark;
pub use self::history::HistoryBenchmark;
pub use self::idle::IdleBenchmark;
pub use self::kafka::KafkaBenchmark;
pub use self::large::LargeCommandBenchmark;
pub use self::latency::LatencyBenchmark;
use self::report::Sample;
use self::run::WorkloadRun;
pub use self::scale::ScaleBenchmark;
use self::setup::{Launcher, ServerOptions};
pub use self::sizes::StreamSizeBenchmark;
use self::systems::System;
pub use retention::RetentionBenchmark;
use workloads::{WORKLOADS, Workload};

#[derive(Args)]
pub struct ThroughputBenchmark {
    /// The workloads to run [default: all]
    #[arg(value_name = "LOAD", value_parser = workloads::build_workload_parser())]
    loads: Vec<&'static Workload>,

    /// The number of runs of each workload on each system
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u16).range(1..=100))]
    runs: u16,

    /// The measurement duration of each run, in seconds
    #[arg(long, value_name = "S", default_value = "2", value_parser = parse_seconds)]
    seconds: Duration,

    /// Stop a run early after it has written this many MiB per replica
    #[arg(long, value_name = "MIB", default_value_t = 1024)]
    max_mib: u32,

    /// The size of each entry's value, for workloads without a fixed value size
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u32).range(..=16 << 20))]
    value_bytes: u32,

    /// Print JSON that includes every run, instead of the table
    #[arg(long)]
    json: bool,

    /// Write an SVG chart of the throughput ratios to this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,

    #[command(flatten)]
    setup: ServerOptions,
}

fn parse_seconds(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().filter(|seconds| (0.01..=3600.0).contains(seconds));
    Ok(Duration::from_secs_f64(seconds.context("expected a number from 0.01 to 3600")?))
}

/// Returns the system, workload variant and launcher for each result row of `workload`.
fn list_cases<'a>(
    workload: &Workload,
    launchers: &'a [Launcher<'a>],
) -> Vec<(System, Workload, &'a Launcher<'a>)> {
    if workload.interface.is_some() && launchers.iter().any(|it| it.system == System::Running) {
        eprintln!("warning: {} is skipped: --address supports only RESP", workload.name);
        return Vec::new();
    }
    let Some(baseline) = workload.get_unordered_baseline() else {
        return launchers.iter().map(|launcher| (launcher.system, *workload, launcher)).collect();
    };
    let braid_launcher =
        launchers.iter().find(|it| matches!(it.system, System::Braid | System::Running));
    let Some(braid_launcher) = braid_launcher else {
        eprintln!("warning: {} is skipped: it runs only on Braid", workload.name);
        return Vec::new();
    };
    vec![
        (braid_launcher.system, *workload, braid_launcher),
        (System::BraidPlain, baseline, braid_launcher),
    ]
}

impl ThroughputBenchmark {
    pub async fn run(&self) -> Result<()> {
        let launchers = self.setup.create_launchers()?;
        let workloads =
            if self.loads.is_empty() { WORKLOADS.iter().collect() } else { self.loads.clone() };
        let (mut stdout, mut rows) = (io::stdout(), Vec::new());
        if !self.json {
            writeln!(stdout, "{}", report::format_header())?;
        }
        for workload in workloads {
            let cases = list_cases(workload, &launchers);
            let mut results: Vec<_> = cases.iter().map(|it| (it.0, Vec::new())).collect();
            for run_index in 0..self.runs {
                for ((system, samples), (_, workload, launcher)) in results.iter_mut().zip(&cases) {
                    let sample = self.measure_workload(workload, launcher, run_index).await;
                    samples.push(
                        sample
                            .with_context(|| format!("{} on {}", workload.name, system.name()))?,
                    );
                }
            }
            for row in report::build_rows(workload.name, results) {
                if !self.json {
                    writeln!(stdout, "{row}")?;
                }
                rows.push(row);
            }
        }
        if self.json {
            let options = serde_json::json!({ "value_bytes": self.value_bytes });
            writeln!(stdout, "{:#}", self.setup.build_report(options, &rows)?)?;
        }
        self.svg.as_ref().map_or(Ok(()), |path| report::plot_ratios(path, &rows))
    }

    async fn measure_workload(
        &self,
        workload: &Workload,
        launcher: &Launcher<'_>,
        run_index: u16,
    ) -> Result<Sample> {
        let servers = launcher.start_servers().await?;
        let value_bytes = workload.value_bytes.unwrap_or(self.value_bytes as usize);
        let mut target = launcher.build_target(&servers, "bench", value_bytes);
        // Rotate the addresses, so that a single-connection workload uses a new node in each run.
        let rotation = usize::from(run_index) % target.addresses.len();
        target.addresses.rotate_left(rotation);
        let max_bytes = u64::from(self.max_mib) << 20;
        let run = WorkloadRun::new(workload, &servers, &target, self.seconds, max_bytes)?;
        servers.finish_run(&run.list_keys(), run.execute().await).await
    }
}
