//! `braid-lab bench-kafka`: compares `braid-client` on Braid with Kafka's Java client on Kafka.
//!
//! Each system's servers and clients stay up for all runs, so that the JVMs keep their compiled
//! code. A run fills a new stream or topic, and then consumes it. The Java client is in
//! `tests/kafka`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use braid_harness::{Cluster, Kafka, KafkaInstallation, KafkaMode};
use clap::{Args, ValueEnum, value_parser};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tokio::time::timeout;

use super::driver::{RunLimit, Target, generate_value, run_workers};
use super::interfaces::grpc::{Appender, GroupConsumer};
use super::producer::{self, AppendOptions};
use super::report::{compute_median, compute_spread_percent};
use super::setup::{ClusterOptions, warn_if_results_unreliable};

/// A Braid producer sends this many entries before it awaits them. Equals its queue's capacity.
const APPEND_BATCH_SIZE: u64 = 8192;
const CLIENT_JVM_FLAGS: [&str; 3] = ["-Xms1G", "-Xmx1G", "-XX:+UseParallelGC"];
const KAFKA_RUN_TIMEOUT: Duration = Duration::from_secs(600);
const PHASE_NAMES: [&str; 2] = ["produce", "consume"];

/// One run's entries per second, for each of [`PHASE_NAMES`].
type PhaseRates = [f64; 2];

#[derive(Args)]
pub struct KafkaBenchmark {
    /// The systems to compare
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        default_value = "braid,kafka,kafka-flush"
    )]
    systems: Vec<System>,

    /// The number of entries that each run produces and then consumes
    #[arg(long, value_name = "N", default_value_t = 2_000_000, value_parser = value_parser!(u64).range(1..=1_000_000_000))]
    entries: u64,

    /// The number of runs per system before the measured ones, for JIT compilation
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u16).range(..=100))]
    warm_up_runs: u16,

    /// The number of measured runs per system
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u16).range(1..=100))]
    runs: u16,

    /// The number of producers, of consumers, and of Kafka partitions
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u16).range(1..=16))]
    clients: u16,

    /// The size of each entry's value
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u16).range(1..))]
    value_bytes: u16,

    /// A consumer waits for a durable acknowledgement or offset commit after this many entries
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = value_parser!(u64).range(1..=10_000))]
    commit_entries: u64,

    /// The batch.size of Kafka's producers
    #[arg(long, value_name = "N", default_value_t = 256 << 10, value_parser = value_parser!(u32).range(1..=1_000_000))]
    kafka_batch_bytes: u32,

    /// The linger.ms of Kafka's producers
    #[arg(long, value_name = "MS", default_value_t = 5)]
    kafka_linger_ms: u16,

    /// The output directory of `cargo xtask kafka` [default: ../interop/kafka, from this binary's directory]
    #[arg(long, value_name = "DIRECTORY")]
    kafka: Option<PathBuf>,

    #[command(flatten)]
    cluster: ClusterOptions,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum System {
    /// A Braid cluster, with braid-client
    Braid,
    /// Three Kafka brokers with three replicas and acks=all, which do not wait for the disk
    Kafka,
    /// The same with flush.messages=1, which flushes every batch
    KafkaFlush,
}

impl System {
    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
}

impl KafkaBenchmark {
    pub async fn run(&self) -> Result<()> {
        let min_entries = (2 * u64::from(self.clients)) * self.commit_entries;
        ensure!(
            self.entries >= min_entries,
            "--entries must be at least {min_entries}, twice --clients times --commit-entries"
        );
        if self.systems.iter().any(|&system| system != System::Braid) {
            // Report missing jars before any run starts.
            KafkaInstallation::find(self.kafka.clone())?;
        }
        warn_if_results_unreliable();
        let mut results = Vec::new();
        for &system in &self.systems {
            let rates = match system {
                System::Braid => self.measure_braid().await,
                System::Kafka => self.measure_kafka(system, KafkaMode::PageCache).await,
                System::KafkaFlush => self.measure_kafka(system, KafkaMode::FlushPerBatch).await,
            };
            results.push((
                system,
                rates.with_context(|| system.name())?.split_off(self.warm_up_runs.into()),
            ));
        }
        print_results(&results)
    }

    fn run_count(&self) -> u16 {
        self.warm_up_runs + self.runs
    }

    /// Prints a run's rates to stderr, which shows whether the warm-up was long enough.
    fn print_progress(
        &self,
        system: System,
        run_index: u16,
        [produce_rate, consume_rate]: PhaseRates,
    ) {
        let kind = if run_index < self.warm_up_runs { "warm-up" } else { "measured" };
        let (name, run_number) = (system.name(), run_index + 1);
        eprintln!(
            "{name}, run {run_number} ({kind}): produced {produce_rate:.0}/s, consumed {consume_rate:.0}/s"
        );
    }

    async fn measure_braid(&self) -> Result<Vec<PhaseRates>> {
        let (cluster, mut runs) =
            (self.cluster.start_cluster(&self.cluster.find_binary()?).await?, Vec::new());
        for run_index in 0..self.run_count() {
            let target = Target::new(
                cluster.addresses(),
                &format!("bench-{run_index}"),
                self.value_bytes.into(),
            );
            let result = self.measure_braid_run(&cluster, &target).await;
            let rates = result.inspect_err(|_| eprint!("{}", cluster.sandbox.read_log_tails()))?;
            self.print_progress(System::Braid, run_index, rates);
            runs.push(rates);
        }
        Ok(runs)
    }

    async fn measure_braid_run(&self, cluster: &Cluster, target: &Target) -> Result<PhaseRates> {
        let addresses =
            cluster.nodes.iter().map(|node| node.http_address).cycle().take(self.clients.into());
        let mut producers = Vec::new();
        for address in addresses.clone() {
            producers.push(Appender::connect(address, target, APPEND_BATCH_SIZE).await?);
        }
        let limit = RunLimit::from_iterations(self.entries.div_ceil(APPEND_BATCH_SIZE));
        let produced = run_workers(&mut producers, limit).await?;
        producer::verify_entry_count(
            target,
            &AppendOptions::from_key(&target.key),
            produced.entry_count,
        )
        .await?;

        let mut consumers = Vec::new();
        for (index, address) in addresses.enumerate() {
            consumers.push(
                GroupConsumer::join_group(address, &target.key, index, self.commit_entries).await?,
            );
        }
        // Each consumer prefetches one more delivery than it processes.
        let iterations = produced.entry_count / self.commit_entries - u64::from(self.clients);
        let consumed = run_workers(&mut consumers, RunLimit::from_iterations(iterations)).await?;
        GroupConsumer::verify_deliveries(&consumers, target).await?;
        Ok([produced.entries_per_second(), consumed.entries_per_second()])
    }

    async fn measure_kafka(&self, system: System, mode: KafkaMode) -> Result<Vec<PhaseRates>> {
        let kafka = Kafka::start(&KafkaInstallation::find(self.kafka.clone())?, mode).await?;
        let result = self.run_java_client(system, &kafka).await;
        result.inspect_err(|_| eprint!("{}", kafka.sandbox.read_log_tails()))
    }

    /// The client validates each run before it prints the run's rates. Its errors go to stderr.
    async fn run_java_client(&self, system: System, kafka: &Kafka) -> Result<Vec<PhaseRates>> {
        let brokers: Vec<_> = kafka.addresses().iter().map(ToString::to_string).collect();
        let mut command = Command::from(kafka.build_java_command());
        command.args(CLIENT_JVM_FLAGS).args([
            format!("-Dbrokers={}", brokers.join(",")),
            format!("-Druns={}", self.run_count()),
            format!("-Dclients={}", self.clients),
            format!("-Dentries={}", self.entries),
            format!("-Dvalue={}", generate_value(0, self.value_bytes.into())),
            format!("-DcommitEntries={}", self.commit_entries),
            format!("-DbatchBytes={}", self.kafka_batch_bytes),
            format!("-DlingerMs={}", self.kafka_linger_ms),
        ]);
        command.arg("braid.KafkaBenchmark").stdin(Stdio::null()).stdout(Stdio::piped());
        let mut client = command.kill_on_drop(true).spawn().context("cannot run java")?;
        let stdout = client.stdout.take().context("the Java client has no stdout pipe")?;
        let (mut lines, mut runs) = (BufReader::new(stdout).lines(), Vec::new());
        for run_index in 0..self.run_count() {
            let line = timeout(KAFKA_RUN_TIMEOUT, lines.next_line())
                .await
                .with_context(|| format!("a run exceeded {KAFKA_RUN_TIMEOUT:?}"))??
                .context("the Java client exited before its last run")?;
            let rates = parse_rates(&line).with_context(|| {
                format!("expected two rates from the Java client, got {line:?}")
            })?;
            self.print_progress(system, run_index, rates);
            runs.push(rates);
        }
        Ok(runs)
    }
}

fn parse_rates(line: &str) -> Option<PhaseRates> {
    let (produce_rate, consume_rate) = line.split_once(' ')?;
    Some([produce_rate.parse().ok()?, consume_rate.parse().ok()?])
}

fn print_results(results: &[(System, Vec<PhaseRates>)]) -> Result<()> {
    let mut stdout = io::stdout();
    writeln!(stdout, "load     system        entries/s  Braid is  spread")?;
    let braid_runs =
        results.iter().find(|(system, _)| *system == System::Braid).map(|(_, runs)| runs);
    for (phase_index, phase) in PHASE_NAMES.iter().enumerate() {
        let list_rates =
            |runs: &[PhaseRates]| Vec::from_iter(runs.iter().map(|rates| rates[phase_index]));
        let braid_rate = braid_runs.and_then(|runs| compute_median(list_rates(runs).into_iter()));
        for (system, runs) in results {
            let rates = list_rates(runs);
            let rate = compute_median(rates.iter().copied()).unwrap_or(f64::NAN);
            let ratio = braid_rate
                .filter(|_| *system != System::Braid)
                .map(|braid_rate| format!("{:.2}x", braid_rate / rate));
            let (name, ratio, spread) =
                (system.name(), ratio.unwrap_or_default(), compute_spread_percent(&rates, rate));
            writeln!(stdout, "{phase:<9}{name:<12}{rate:>11.0}{ratio:>10}{spread:>7.0}%")?;
        }
    }
    Ok(())
}
