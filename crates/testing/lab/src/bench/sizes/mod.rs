//! `braid-lab bench-sizes`: measures whether a command's latency grows with stream length.
//!
//! Each system gets a small and a large stream, populated once, with every entry pending. Each
//! command alternates between the two streams, so that noise affects both equally.

mod probes;
mod stream;

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::{Args, value_parser};
use serde::Serialize;

use self::probes::{PROBES, Probe};
use self::stream::PendingStream;
use super::driver::Target;
use super::report::compute_median;
use super::setup::ServerOptions;
use super::systems::System;

const VALUE_BYTES: usize = 100;
/// The minimum iteration count per command, even if it exceeds `--seconds`.
const MIN_ITERATIONS: usize = 5;
/// Caps the iterations per command, so that every system's streams are equally fragmented.
const MAX_ITERATIONS: usize = 1000;

#[derive(Args)]
pub struct StreamSizeBenchmark {
    /// The rows to run [default: all]
    #[arg(value_name = "ROW", value_parser = probes::build_probe_parser())]
    probes: Vec<&'static Probe>,

    /// The entry count of the small stream
    #[arg(long, value_name = "N", default_value_t = 500, value_parser = value_parser!(u32).range(100..))]
    small: u32,

    /// The entry count of the large stream
    #[arg(long, value_name = "N", default_value_t = 5_000_000, value_parser = value_parser!(u32).range(100..))]
    large: u32,

    /// The COUNT of the reads that make entries pending. Small values fragment the pending list
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u16).range(1..))]
    delivery: u16,

    /// The time limit per row and system, in seconds
    #[arg(long, value_name = "S", default_value = "1", value_parser = super::parse_seconds)]
    seconds: Duration,

    /// Print JSON instead of the table
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    setup: ServerOptions,
}

/// The median latencies of one command, measured on one connection.
#[derive(Serialize)]
struct ResultRow {
    row: &'static str,
    system: System,
    small_us: f64,
    large_us: f64,
    growth: f64,
    rounds: usize,
}

impl StreamSizeBenchmark {
    pub async fn run(&self) -> Result<()> {
        let mut rows = Vec::new();
        for launcher in self.setup.create_launchers()? {
            let name = launcher.system.name();
            eprintln!("populating and measuring {name}");
            let servers = launcher.start_servers().await?;
            // The hash tag gives both streams one home shard, and so the same path to the leader.
            let targets = ["{sizes}small", "{sizes}large"]
                .map(|key| launcher.build_target(&servers, key, VALUE_BYTES));
            let result = self.measure_probes(launcher.system, &targets).await;
            rows.extend(servers.finish_run(&targets.map(|it| it.key), result).await.context(name)?);
        }
        rows.sort_by_key(|row| PROBES.iter().position(|probe| probe.name == row.row));
        let mut stdout = io::stdout();
        if self.json {
            let Self { small, large, delivery, .. } = self;
            let options = serde_json::json!({"small": small, "large": large, "delivery": delivery});
            return Ok(writeln!(stdout, "{:#}", self.setup.build_report(options, rows)?)?);
        }
        let [small, large] = [self.small, self.large].map(|size| format!("µs at {size}"));
        writeln!(stdout, "{:<24}{:<17}{small:>16}{large:>16}{:>10}", "row", "system", "growth")?;
        for ResultRow { row, system, small_us, large_us, growth, .. } in rows {
            let system = system.name();
            writeln!(
                stdout,
                "{row:<24}{system:<17}{small_us:>16.0}{large_us:>16.0}{growth:>9.2}x"
            )?;
        }
        Ok(())
    }

    async fn measure_probes(
        &self,
        system: System,
        [small, large]: &[Target; 2],
    ) -> Result<Vec<ResultRow>> {
        let mut small =
            PendingStream::create(small, self.small.into(), self.delivery.into()).await?;
        let mut large =
            PendingStream::create(large, self.large.into(), self.delivery.into()).await?;
        let is_selected = |probe: &&Probe| {
            self.probes.is_empty() || self.probes.iter().any(|selected| selected.name == probe.name)
        };
        let mut rows = Vec::new();
        for probe in PROBES.iter().filter(is_selected) {
            let (start, mut latency_pairs) = (Instant::now(), Vec::new());
            while latency_pairs.len() < MIN_ITERATIONS
                || latency_pairs.len() < MAX_ITERATIONS && start.elapsed() < self.seconds
            {
                latency_pairs
                    .push([small.measure_probe(probe).await?, large.measure_probe(probe).await?]);
            }
            small.verify_length().await.and(large.verify_length().await).context(probe.name)?;
            let [small_us, large_us] = [0, 1].map(|stream_index| {
                compute_median(
                    latency_pairs
                        .iter()
                        .map(|latency_pair| latency_pair[stream_index].as_secs_f64() * 1e6),
                )
                .unwrap_or(f64::NAN)
            });
            let (growth, iteration_count) = (large_us / small_us, latency_pairs.len());
            rows.push(ResultRow {
                row: probe.name,
                system,
                small_us,
                large_us,
                growth,
                rounds: iteration_count,
            });
        }
        Ok(rows)
    }
}
