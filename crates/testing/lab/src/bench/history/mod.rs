//! `braid-lab bench-history`: measures the replay rate and the disk usage of a stream whose entries
//! were written among those of many other streams.

mod idle_wait;
mod interleaving;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use braid_harness::Cluster;
use braid_harness::usage::to_mib;
use clap::{Args, ValueEnum, value_parser};

use self::idle_wait::IdleWait;
use self::interleaving::Interleaving;
use super::driver::{RunLimit, Target, run_workers};
use super::pages::{PageReader, ReadCommand, RespSource, verify_read_order};
use super::producer::{self, MaxLen};
use super::setup::{ClusterOptions, warn_if_results_unreliable};

const VALUE_BYTES: usize = 100;
const PAGE_SIZE: u64 = 1000;
/// The replayed stream gets one entry per pipeline on average.
const WRITES_PER_REPLAYED_ENTRY: usize = 64;
const WRITES_PER_KEPT_ENTRY: usize = 20;
const TRIMMED_STREAM_COUNT: usize = 1000;

#[derive(Args)]
pub struct HistoryBenchmark {
    /// The experiments to run [default: both]
    #[arg(value_name = "EXPERIMENT")]
    experiments: Vec<Experiment>,

    /// The number of other streams in the replay experiment
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = value_parser!(u32).range(100..=10_000_000))]
    streams: u32,

    /// The approximate length of the replayed streams
    #[arg(long, value_name = "N", default_value_t = 50_000, value_parser = value_parser!(u32).range(100..=10_000_000))]
    entries: u32,

    /// The duration of each stream's repeated replay, in seconds
    #[arg(long, value_name = "S", default_value = "2", value_parser = super::parse_seconds)]
    seconds: Duration,

    /// The approximate length of the kept stream in the disk experiment
    #[arg(long, value_name = "N", default_value_t = 1_000_000, value_parser = value_parser!(u32).range(100..=10_000_000))]
    kept_entries: u32,

    #[command(flatten)]
    idle_wait: IdleWait,

    #[command(flatten)]
    cluster: ClusterOptions,
}

#[derive(Clone, Copy, ValueEnum)]
enum Experiment {
    /// The XRANGE rate of a stream written among others, relative to one written alone
    Replay,
    /// Each node's disk usage with one kept stream among trimmed ones, relative to its size
    Disk,
}

impl HistoryBenchmark {
    pub async fn run(&self) -> Result<()> {
        let binary = self.cluster.find_binary()?;
        warn_if_results_unreliable();
        let experiments = if self.experiments.is_empty() {
            Experiment::value_variants()
        } else {
            &self.experiments[..]
        };
        for experiment in experiments {
            let cluster = self.cluster.start_cluster(&binary).await?;
            let result = match experiment {
                Experiment::Replay => self.measure_replay(&cluster).await,
                Experiment::Disk => self.measure_disk_usage(&cluster).await,
            };
            result.inspect_err(|_| eprint!("{}", cluster.sandbox.read_log_tails()))?;
        }
        Ok(())
    }

    async fn measure_replay(&self, cluster: &Cluster) -> Result<()> {
        // The hash tag gives both streams one home shard, and so the same path to the leader.
        let targets = ["{history}alone", "{history}interleaved"]
            .map(|key| Target::new(cluster.addresses(), key, VALUE_BYTES));
        let interleaving =
            Interleaving::new(self.streams as usize, WRITES_PER_REPLAYED_ENTRY, None);
        let alone_len = producer::fill_stream(&targets[0], self.entries.into()).await?;
        let entry_count =
            interleaving.write_streams(&targets[1], self.entries.into()).await?.min(alone_len);
        writeln!(
            io::stdout(),
            "phase      pass      alone entries/s  interleaved entries/s   ratio"
        )?;
        self.print_replay_rates("immediate", &targets, entry_count).await?;
        self.idle_wait.wait_for_logs(cluster).await?;
        self.print_replay_rates("compacted", &targets, entry_count).await
    }

    /// Reads the first `entry_count` entries of each stream once, and then repeatedly.
    async fn print_replay_rates(
        &self,
        phase: &str,
        targets: &[Target; 2],
        entry_count: u64,
    ) -> Result<()> {
        let page_size = PAGE_SIZE.min(entry_count);
        let page_count = entry_count / page_size;
        for (pass, limit) in [
            ("first", RunLimit::from_iterations(page_count)),
            ("repeated", RunLimit::from_duration(self.seconds)),
        ] {
            let mut rates = [0.0; 2];
            for (rate, target) in rates.iter_mut().zip(targets) {
                let source = RespSource::connect(target, 0, ReadCommand::Range).await?;
                let mut reader = [PageReader::new(source, page_size, page_count)];
                *rate = run_workers(&mut reader, limit).await?.entries_per_second();
            }
            let [alone_rate, interleaved_rate] = rates;
            let ratio = interleaved_rate / alone_rate;
            writeln!(
                io::stdout(),
                "{phase:<11}{pass:<10}{alone_rate:>15.0}{interleaved_rate:>23.0}{ratio:>7.2}x"
            )?;
        }
        Ok(())
    }

    async fn measure_disk_usage(&self, cluster: &Cluster) -> Result<()> {
        let target = Target::new(cluster.addresses(), "kept", VALUE_BYTES);
        let interleaving = Interleaving::new(
            TRIMMED_STREAM_COUNT,
            WRITES_PER_KEPT_ENTRY,
            Some(MaxLen::Approximate(100)),
        );
        let kept_count = interleaving.write_streams(&target, self.kept_entries.into()).await?;
        let initial_bytes = cluster.read_disk_bytes()?;
        let trims: Vec<_> =
            interleaving.other_keys.iter().map(|key| vec!["XTRIM", key, "MAXLEN", "0"]).collect();
        for reply in target.connect(0).await?.send_pipeline(&trims).await? {
            ensure!(reply.as_integer()? > 0, "XTRIM MAXLEN 0 removed no entries");
        }
        self.idle_wait.wait_for_logs(cluster).await?;
        let final_bytes = self.idle_wait.wait_for_disk_usage(cluster).await?;
        verify_read_order(&target, kept_count).await?;

        let (mut stdout, kept_mib) = (io::stdout(), to_mib(kept_count * VALUE_BYTES as u64));
        writeln!(stdout, "node  kept MiB  disk MiB after writes  final disk MiB   ratio")?;
        for (index, node) in cluster.nodes.iter().enumerate() {
            let [initial_mib, final_mib] = [initial_bytes[index], final_bytes[index]].map(to_mib);
            let (id, ratio) = (node.id, final_mib / kept_mib);
            writeln!(
                stdout,
                "{id:>4}{kept_mib:>10.1}{initial_mib:>23.1}{final_mib:>16.1} {ratio:>6.2}x"
            )?;
        }
        Ok(())
    }
}
