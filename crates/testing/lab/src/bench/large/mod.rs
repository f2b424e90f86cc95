//! `braid-lab bench-large`: measures how one command on millions of items affects other keys.
//!
//! Each case runs on a new cluster. A case that fails is reported, and the remaining cases still run.

mod cases;
mod dataset;
mod load;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use braid_harness::usage::to_mib;
use braid_harness::{Client, Cluster, Process};
use clap::{Args, value_parser};

use self::cases::{CASES, Case, Step};
use self::dataset::ITEMS_PER_PIPELINE;
use self::load::BackgroundLoad;
use super::driver::Target;
use super::home_shards::list_home_shard_tags;
use super::setup::{ClusterOptions, warn_if_results_unreliable};
use crate::shard_status::fetch_shards;

/// A trimmed key has `--items` divided by this many additional items, so that the trim ends far
/// from both ends of the key.
const KEPT_ITEMS_DIVISOR: u64 = 10;

#[derive(Args)]
pub struct LargeCommandBenchmark {
    /// The cases to run [default: all]
    #[arg(value_name = "CASE", value_parser = cases::build_case_parser())]
    cases: Vec<&'static Case>,

    /// The number of items that the command removes or copies, rounded up to a multiple of 1,000
    #[arg(long, value_name = "N", default_value_t = 10_000_000, value_parser = value_parser!(u64).range(1..=1_000_000_000))]
    items: u64,

    /// How long the writers run before the command, and again after it is sent, in seconds
    #[arg(long, value_name = "S", default_value = "60", value_parser = super::parse_seconds)]
    seconds: Duration,

    /// The size of each value. Sorted set members are decimal numbers
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u16).range(1..=1000))]
    value_bytes: u16,

    #[command(flatten)]
    cluster: ClusterOptions,
}

/// The values of the placeholders in a [`Step`].
struct StepVariables<'a> {
    shard_tags: &'a [String],
    item_count: u64,
    kept_count: u64,
}

impl LargeCommandBenchmark {
    pub async fn run(&self) -> Result<()> {
        let (binary, mut stdout) = (self.cluster.find_binary()?, io::stdout());
        warn_if_results_unreliable();
        let cases = if self.cases.is_empty() { CASES.iter().collect() } else { self.cases.clone() };
        writeln!(
            stdout,
            "case              command ms  probe ms before  probe ms  elections  MiB before  peak MiB  entries/s before  after  lowest"
        )?;
        let mut failed_names = Vec::new();
        for case in cases {
            let mut cluster = self.cluster.start_cluster(&binary).await?;
            match self.measure_case(case, &mut cluster).await {
                Ok(columns) => writeln!(stdout, "{:<18}{columns}", case.name)?,
                Err(error) => {
                    eprintln!(
                        "{}{} failed: {error:#}",
                        cluster.sandbox.read_log_tails(),
                        case.name
                    );
                    failed_names.push(case.name);
                }
            }
        }
        ensure!(failed_names.is_empty(), "these cases failed: {}", failed_names.join(", "));
        Ok(())
    }

    /// Returns the result row of `case`, without its name.
    async fn measure_case(&self, case: &Case, cluster: &mut Cluster) -> Result<String> {
        let mut client = cluster.nodes[0].connect().await?;
        let shard_tags = list_home_shard_tags(&mut client).await?;
        let item_count = self.items.next_multiple_of(ITEMS_PER_PIPELINE);
        let kept_count = if case.is_trim() {
            (item_count / KEPT_ITEMS_DIVISOR).next_multiple_of(ITEMS_PER_PIPELINE)
        } else {
            0
        };
        let variables = StepVariables { shard_tags: &shard_tags, item_count, kept_count };
        let target = Target::new(
            cluster.addresses(),
            &variables.expand_placeholder("KEY"),
            self.value_bytes.into(),
        );
        case.dataset
            .write_items(&target, item_count + kept_count)
            .await
            .context("writing the items")?;

        // The first half is a warm-up, during which reclaiming the writers' own trims begins.
        let mut load = BackgroundLoad::connect(&target, &shard_tags).await?;
        load.measure_during(self.seconds / 2, async { Ok(()) }).await.context("the warm-up")?;
        let (before, ()) = load
            .measure_during(self.seconds / 2, async { Ok(()) })
            .await
            .context("the baseline")?;
        let initial_term_sum = fetch_term_sum(cluster).await?;
        let initial_mib = read_max_mib(cluster, |process| {
            process.reset_peak_resident_bytes()?;
            process.read_resident_bytes()
        })?;

        let command_future = variables.run_step(&mut client, &case.timed_step);
        let (after, command_duration) = load.measure_during(self.seconds, command_future).await?;
        let peak_mib = read_max_mib(cluster, Process::read_peak_resident_bytes)?;
        let election_count = fetch_term_sum(cluster).await?.saturating_sub(initial_term_sum);
        variables.run_step(&mut client, &case.verification).await?;
        if !case.deletes_other_keys() {
            load.verify_entry_count(&target).await?;
        }

        let [command_ms, initial_probe_ms, probe_ms] =
            [command_duration, before.max_probe_latency, after.max_probe_latency]
                .map(|duration| duration.as_secs_f64() * 1e3);
        let initial_rate = before.entries_per_second;
        let [mean_percent, min_percent] = [after.entries_per_second, after.min_entries_per_second]
            .map(|rate| 100.0 * rate / initial_rate);
        Ok(format!(
            "{command_ms:>10.2}{initial_probe_ms:>17.1}{probe_ms:>10.1}{election_count:>11}{initial_mib:>12.0}{peak_mib:>10.0}{initial_rate:>18.0}{mean_percent:>6.0}%{min_percent:>7.0}%"
        ))
    }
}

impl StepVariables<'_> {
    fn expand_placeholder(&self, word: &str) -> String {
        let [local_tag, remote_tag] =
            [0, self.shard_tags.len() - 1].map(|index| &self.shard_tags[index]);
        match word {
            "KEY" => format!("{local_tag}large"),
            "LOCAL_KEY" => format!("{local_tag}copy"),
            "REMOTE_KEY" => format!("{remote_tag}copy"),
            "ITEMS" => self.item_count.to_string(),
            "LAST_INDEX" => (self.item_count - 1).to_string(),
            "KEPT" => self.kept_count.to_string(),
            _ => word.to_owned(),
        }
    }

    /// Runs a step and validates its reply. Returns its latency.
    async fn run_step(&self, client: &mut Client, Step(line, expected): &Step) -> Result<Duration> {
        let args: Vec<_> = line.split(' ').map(|word| self.expand_placeholder(word)).collect();
        let (command, expected, start) =
            (args.join(" "), self.expand_placeholder(expected), Instant::now());
        let reply = client.run_command(&command).await?;
        let latency = start.elapsed();
        ensure!(
            format!("{reply:?}") == expected,
            "{command} returned {reply:?}, expected {expected}"
        );
        Ok(latency)
    }
}

/// Returns the sum over all shards of the highest Raft term that any node reports.
async fn fetch_term_sum(cluster: &Cluster) -> Result<u64> {
    let mut terms = BTreeMap::new();
    for address in cluster.addresses() {
        for shard in fetch_shards(address)
            .await
            .with_context(|| format!("BRAID.CLUSTER failed on {address}"))?
        {
            let term = terms.entry(shard.id).or_insert(0);
            *term = shard.term.max(*term);
        }
    }
    Ok(terms.values().sum())
}

/// Returns the highest result of `read_bytes` for any node, in MiB.
fn read_max_mib(cluster: &mut Cluster, read_bytes: fn(&Process) -> Result<u64>) -> Result<f64> {
    let mut max_bytes = 0;
    for node in &mut cluster.nodes {
        max_bytes = max_bytes.max(read_bytes(node.process_mut()?)?);
    }
    Ok(to_mib(max_bytes))
}
