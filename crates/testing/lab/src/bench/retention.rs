//! `braid-lab bench-long`: checks that throughput, disk and memory stay stable under retention.
//!
//! Most entries go to hot streams that are trimmed continuously. The rest go to a retained stream,
//! so every segment contains live batches and only compaction can free it.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use braid_harness::usage::to_mib;
use clap::{Args, value_parser};
use tokio::time::sleep;

use super::chart::lines::{self, Panel, Series};
use super::consumers::{Consumer, ReadOptions};
use super::driver::{RunLimit, Target, Worker, run_workers};
use super::pages::verify_read_order;
use super::producer::{self, AppendOptions, MaxLen, Producer};
use super::setup::ServerOptions;
use super::systems::Servers;

const VALUE_BYTES: usize = 100;
const HOT_STREAM_COUNT: usize = 4;
const WRITERS_PER_STREAM: usize = 12;
/// The number of iterations between a writer's pipelines to the retained stream.
const ITERATIONS_PER_RETAINED_WRITE: usize = 50;
const CONSUMER_COUNT: usize = 6;
const READ_OPTIONS: ReadOptions =
    ReadOptions { has_concurrent_writes: true, ..ReadOptions::with_count(500) };
const DISK_CHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct RetentionBenchmark {
    /// The number of measurement periods per system
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = value_parser!(u8).range(1..))]
    periods: u8,

    /// The duration of each period, in seconds
    #[arg(long, value_name = "S", default_value = "60", value_parser = super::parse_seconds)]
    seconds: Duration,

    /// The MAXLEN ~ threshold of each of the four hot streams
    #[arg(long, value_name = "N", default_value_t = 1_000_000, value_parser = value_parser!(u64).range(1000..=1_000_000_000))]
    max_len: u64,

    /// Fail if the total disk usage of a system's nodes exceeds this limit
    #[arg(long, value_name = "MIB", default_value_t = 30_000)]
    max_disk_mib: u32,

    /// Write an SVG chart of the rates to this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,

    #[command(flatten)]
    setup: ServerOptions,
}

struct Writer {
    hot_producer: Producer,
    retained_producer: Producer,
    iteration: usize,
    retained_count: u64,
}

impl Worker for Writer {
    async fn run_iteration(&mut self) -> Result<u64> {
        self.iteration += 1;
        if !self.iteration.is_multiple_of(ITERATIONS_PER_RETAINED_WRITE) {
            return self.hot_producer.run_iteration().await;
        }
        self.retained_producer
            .run_iteration()
            .await
            .inspect(|entry_count| self.retained_count += entry_count)
    }
}

impl RetentionBenchmark {
    pub async fn run(&self) -> Result<()> {
        let launchers = self.setup.create_launchers()?;
        let mut panels = ["Written", "Read and acknowledged"].map(|title| Panel::new(title, ""));
        let heading = "system           period  entries/s  of first  consumed/s  disk MiB  RSS MiB";
        writeln!(io::stdout(), "{heading}")?;
        for launcher in launchers {
            let (name, servers) = (launcher.system.name(), launcher.start_servers().await?);
            let build_target = |key: &str| launcher.build_target(&servers, key, VALUE_BYTES);
            let hot_targets: [_; HOT_STREAM_COUNT] =
                std::array::from_fn(|index| build_target(&format!("hot-{index}")));
            let retained_target = build_target("lasting");
            let rates = tokio::select! {
                rates = self.run_periods(&name, &servers, &hot_targets, &retained_target) => rates,
                rates = self.enforce_disk_limit(&servers) => rates,
            };
            let keys: Vec<_> =
                hot_targets.iter().chain([&retained_target]).map(|it| it.key.clone()).collect();
            let rates = servers.finish_run(&keys, rates).await.with_context(|| name.clone())?;
            for (index, panel) in panels.iter_mut().enumerate() {
                let points = (1..=self.periods).zip(rates.iter().map(|it| it[index])).collect();
                panel.series.push(Series { name: name.clone(), points });
            }
        }
        let title = format!("Entries per second under retention, by period of {:?}", self.seconds);
        self.svg.as_ref().map_or(Ok(()), |path| lines::save_line_chart(path, &title, &panels))
    }

    /// Prints one row per period, and returns each period's write rate and consume rate.
    async fn run_periods(
        &self,
        name: &str,
        servers: &Servers,
        hot_targets: &[Target],
        retained_target: &Target,
    ) -> Result<Vec<[f64; 2]>> {
        let keys: Vec<_> = hot_targets.iter().map(|target| target.key.clone()).collect();
        let hot_options = AppendOptions {
            max_len: Some(MaxLen::Approximate(self.max_len)),
            ..AppendOptions::from_keys(&keys)
        };
        let mut writers = connect_writers(&hot_options, retained_target).await?;
        let mut consumers =
            Consumer::create_group(&hot_targets[0], CONSUMER_COUNT, READ_OPTIONS).await?;
        let (mut rates, mut added_count) = (Vec::new(), 0);
        for period in 1..=self.periods {
            let limit = RunLimit::from_duration(self.seconds);
            let (write_measurement, read_measurement) = tokio::try_join!(
                run_workers(&mut writers, limit),
                run_workers(&mut consumers, limit)
            )?;
            let [write_rate, consume_rate] = [&write_measurement, &read_measurement]
                .map(|measurement| measurement.entries_per_second());
            added_count += write_measurement.entry_count;
            rates.push([write_rate, consume_rate]);
            let (percent_of_first, node_usages) =
                (100.0 * write_rate / rates[0][0], servers.read_usage()?);
            let disk_mib =
                node_usages.iter().map(|node| to_mib(node.disk_bytes)).fold(f64::NAN, f64::max);
            let memory_mib =
                node_usages.iter().map(|node| to_mib(node.resident_bytes)).fold(f64::NAN, f64::max);
            writeln!(
                io::stdout(),
                "{name:<17}{period:>6}{write_rate:>11.0}{percent_of_first:>9.0}%{consume_rate:>12.0}{disk_mib:>10.0}{memory_mib:>9.0}"
            )?;
        }
        let retained_count = writers.iter().map(|writer| writer.retained_count).sum();
        producer::verify_entry_count(retained_target, &hot_options, added_count - retained_count)
            .await?;
        producer::verify_entry_count(
            retained_target,
            &AppendOptions::from_key(&retained_target.key),
            retained_count,
        )
        .await?;
        verify_read_order(retained_target, retained_count).await?;
        Consumer::verify_no_duplicates(&consumers, &hot_targets[0]).await.map(|()| rates)
    }

    /// Polls disk usage and fails when it exceeds `--max-disk-mib`. Never returns `Ok`.
    async fn enforce_disk_limit<T>(&self, servers: &Servers) -> Result<T> {
        loop {
            let used_mib = to_mib(servers.read_usage()?.iter().map(|node| node.disk_bytes).sum());
            ensure!(
                used_mib <= self.max_disk_mib.into(),
                "disk usage of {used_mib:.0} MiB exceeds --max-disk-mib"
            );
            sleep(DISK_CHECK_INTERVAL).await;
        }
    }
}

/// Assigns each writer one stream of `hot_options`, so that each pipeline forms a single batch.
async fn connect_writers(
    hot_options: &AppendOptions<'_>,
    retained_target: &Target,
) -> Result<Vec<Writer>> {
    let mut writers = Vec::new();
    for keys in hot_options.keys.chunks(1) {
        let hot_producers = AppendOptions { keys, ..*hot_options }
            .connect_producers(retained_target, WRITERS_PER_STREAM)
            .await?;
        let retained_producers = AppendOptions::from_key(&retained_target.key)
            .connect_producers(retained_target, WRITERS_PER_STREAM)
            .await?;
        for (hot_producer, retained_producer) in hot_producers.into_iter().zip(retained_producers) {
            writers.push(Writer {
                hot_producer,
                retained_producer,
                iteration: writers.len(),
                retained_count: 0,
            });
        }
    }
    Ok(writers)
}
