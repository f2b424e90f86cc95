//! The differential tester, which checks that Braid's replies match those of Redis 8.8.
//!
//! A seed generates a script. Recording the script on Redis produces a transcript, which is then
//! replayed on Braid. `cargo test` replays transcripts of the same format with fixed commands.

mod coverage;
mod generator;
mod races;
mod record;
mod replay;
mod reply;
mod session;
mod shrink;
mod transcript;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use braid_harness::{Cluster, Redis, RedisBinary, RedisMode, find_braid_binary};
use tokio::task::JoinSet;

use self::coverage::Coverage;
use self::generator::Scope;
use self::record::record_both_protocols;
use self::replay::replay_transcript;
use self::session::{DEFAULT_BLOCK_ENTRIES, Server};
use self::shrink::{Failure, ServerPair};
use self::transcript::{Protocol, Transcript};

/// The seed count per batch. The first seed runs exclusively, and the rest run concurrently.
const SEEDS_PER_BATCH: u64 = 25;
/// The `stream-node-max-entries` values that batches cycle through. Small blocks make `~` trim
/// even a script's short streams.
const BLOCK_ENTRY_LIMITS: [u32; 5] = [3, 2, 5, 1, DEFAULT_BLOCK_ENTRIES];
/// The reply timeout on a loaded machine. Must be below the two-minute tolerance for clock values.
const REPLY_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug, clap::Args)]
pub struct DifferentialTest {
    /// The minimum number of commands to compare, across all partition counts and both protocols
    #[arg(long, default_value_t = 200_000)]
    commands: u64,
    /// The first seed, rounded down to a multiple of 25
    #[arg(long, default_value_t = 0)]
    seed: u32,
    /// Start a three-node cluster with each of these partition counts
    #[arg(long, value_delimiter = ',', default_value = "1,3,8")]
    partitions: Vec<u16>,
    /// Stop after this many distinct commands have a mismatch
    #[arg(long, default_value_t = 1)]
    mismatches: usize,
    /// Compare Redis with a second Redis server, to validate the tester itself
    #[arg(long)]
    against_redis: bool,
    /// Record Redis's replies into these transcripts, without comparing
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with = "replay")]
    record: Vec<PathBuf>,
    /// Replay these transcripts on Braid. Redis is not required
    #[arg(long, value_name = "FILE", num_args = 1..)]
    replay: Vec<PathBuf>,
    /// The braid binary [default: braid, in this binary's directory]
    #[arg(long, value_name = "PROGRAM")]
    braid: Option<PathBuf>,
    /// The Redis 8.8 server binary [default: $REDIS_SERVER, or redis-server on the PATH]
    #[arg(long, value_name = "PROGRAM")]
    redis_server: Option<PathBuf>,
}

impl DifferentialTest {
    pub async fn run(&self) -> Result<()> {
        match (&self.record[..], &self.replay[..]) {
            ([], []) => compare_generated_scripts(self).await,
            ([], files) => replay_files(self, files).await,
            (files, _) => record_files(self, files).await,
        }
    }

    async fn start_redis(&self) -> Result<Redis> {
        Redis::start(&RedisBinary::find(self.redis_server.clone())?, RedisMode::Memory).await
    }

    async fn start_braid(&self, partition_count: u16) -> Result<Cluster> {
        let binary = find_braid_binary(self.braid.clone())?;
        Cluster::start(&binary, 3, &["--partitions", &partition_count.to_string()]).await
    }
}

fn read_transcript(file: &Path) -> Result<Transcript> {
    let text = std::fs::read_to_string(file).map_err(anyhow::Error::from);
    text.and_then(|text| text.parse()).with_context(|| format!("cannot read {}", file.display()))
}

/// Replays the transcript in `file` in each protocol, flushing `cluster` before each replay.
pub async fn replay_file(cluster: &Cluster, file: &Path) -> Result<()> {
    let (server, transcript) = (Server::from_cluster(cluster), read_transcript(file)?);
    for protocol in Protocol::ALL {
        let format_location = || format!("{} in {protocol}", file.display());
        server.reset(DEFAULT_BLOCK_ENTRIES).await?;
        let mismatch = replay_transcript(&server, protocol, &transcript, REPLY_TIMEOUT)
            .await
            .with_context(format_location)?;
        if let Some(mismatch) = mismatch {
            bail!("{}, line {}\n{mismatch}", format_location(), mismatch.line_index + 1);
        }
    }
    Ok(())
}

async fn replay_files(args: &DifferentialTest, files: &[PathBuf]) -> Result<()> {
    let mut failure_count = 0;
    for &partition_count in &args.partitions {
        let cluster = args.start_braid(partition_count).await?;
        for file in files {
            if let Err(error) = replay_file(&cluster, file).await {
                println!("{partition_count} partitions: {error:#}\n");
                failure_count += 1;
            }
        }
    }
    ensure!(failure_count == 0, "{failure_count} replays failed");
    Ok(())
}

async fn record_files(args: &DifferentialTest, files: &[PathBuf]) -> Result<()> {
    let redis = args.start_redis().await?;
    let server = Server::from_redis(&redis).await?;
    for file in files {
        let transcript = record_both_protocols(&server, &read_transcript(file)?).await;
        let transcript = transcript.with_context(|| format!("cannot record {}", file.display()))?;
        std::fs::write(file, transcript.to_string())?;
    }
    Ok(())
}

/// The state of a run of generated scripts.
struct FuzzState {
    next_seed: u64,
    coverage: Coverage,
    /// The names of the commands that had a mismatch.
    mismatched_commands: BTreeSet<String>,
    /// The size of `mismatched_commands` at which the run stops.
    max_mismatches: usize,
}

async fn compare_generated_scripts(args: &DifferentialTest) -> Result<()> {
    let (start, redis) = (Instant::now(), args.start_redis().await?);
    let mut state = FuzzState {
        next_seed: u64::from(args.seed) / SEEDS_PER_BATCH * SEEDS_PER_BATCH,
        coverage: Coverage::from_docs(&mut redis.connect().await?).await?,
        mismatched_commands: BTreeSet::new(),
        max_mismatches: args.mismatches,
    };
    let reference = Server::from_redis(&redis).await?;
    if args.against_redis {
        let second_redis = args.start_redis().await?;
        state
            .compare_servers(
                "Redis",
                &reference,
                &Server::from_redis(&second_redis).await?,
                args.commands,
            )
            .await?;
    } else {
        let commands_per_cluster = args.commands.div_ceil(args.partitions.len() as u64);
        for &partition_count in &args.partitions {
            let cluster = args.start_braid(partition_count).await?;
            let title = format!("Braid with --partitions {partition_count}");
            let result = state
                .compare_servers(
                    &title,
                    &reference,
                    &Server::from_cluster(&cluster),
                    commands_per_cluster,
                )
                .await;
            result.inspect_err(|_| eprintln!("{}", cluster.sandbox.read_log_tails()))?;
        }
    }
    println!("\n{}\n", state.coverage);
    ensure!(
        state.mismatched_commands.is_empty(),
        "commands with mismatches: {:?}",
        state.mismatched_commands
    );
    let uncovered = state.coverage.list_uncovered();
    ensure!(
        uncovered.is_empty(),
        "commands or options not covered; increase --commands: {uncovered:?}"
    );
    println!("No mismatch in {} commands, in {:.0?}", state.coverage.sent_count(), start.elapsed());
    Ok(())
}

impl FuzzState {
    /// Compares approximately `command_count` commands, half in each protocol.
    async fn compare_servers(
        &mut self,
        title: &str,
        redis: &Server,
        candidate: &Server,
        command_count: u64,
    ) -> Result<()> {
        for protocol in Protocol::ALL {
            let pair = ServerPair { redis: redis.clone(), candidate: candidate.clone(), protocol };
            let (start, first_seed, initial_count) =
                (Instant::now(), self.next_seed, self.coverage.sent_count());
            while self.coverage.sent_count() - initial_count < command_count.div_ceil(2).max(1) {
                self.run_seed_batch(&pair).await?;
            }
            let (last_seed, sent_count) =
                (self.next_seed - 1, self.coverage.sent_count() - initial_count);
            let elapsed = start.elapsed();
            println!(
                "{title}, {protocol}: seeds {first_seed} to {last_seed}, {sent_count} commands in {elapsed:.0?}"
            );
        }
        Ok(())
    }

    async fn run_seed_batch(&mut self, pair: &ServerPair) -> Result<()> {
        let first_seed = self.next_seed;
        self.next_seed += SEEDS_PER_BATCH;
        let block_entries =
            BLOCK_ENTRY_LIMITS[(first_seed / SEEDS_PER_BATCH) as usize % BLOCK_ENTRY_LIMITS.len()];
        let mut failures = Vec::new();
        for (scope, seeds) in [
            (Scope::WholeServer, first_seed..first_seed + 1),
            (Scope::OwnKeys, first_seed + 1..self.next_seed),
        ] {
            pair.reset(block_entries).await?;
            let mut tasks = JoinSet::new();
            for seed in seeds {
                let (pair, script) = (pair.clone(), generator::generate_script(seed, scope));
                tasks.spawn(
                    async move { (seed, pair.compare_script(&script, REPLY_TIMEOUT).await) },
                );
            }
            for (seed, result) in tasks.join_all().await {
                match result.with_context(|| format!("seed {seed}"))? {
                    (transcript, None) => self.coverage.count_transcript(&transcript),
                    (transcript, Some(mismatch)) => {
                        failures.push((seed, Failure { transcript, mismatch }));
                    }
                }
            }
        }
        failures.sort_by_key(|(_, failure)| failure.mismatch.line_index);
        for (seed, failure) in failures {
            if self.mismatched_commands.insert(failure.mismatch.command.get_name()) {
                let failure = pair.shrink_failure(failure, block_entries).await?;
                let transcript =
                    record_both_protocols(&pair.redis, &Transcript(failure.to_script())).await?;
                println!("# Seed {seed}, {}\n{transcript}{}\n", pair.protocol, failure.mismatch);
                ensure!(
                    self.mismatched_commands.len() < self.max_mismatches,
                    "commands with mismatches: {:?}",
                    self.mismatched_commands
                );
            }
        }
        Ok(())
    }
}
