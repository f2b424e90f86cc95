//! The load on other keys during a large command: pipelined writers and latency probes, on every
//! home shard.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use braid_harness::Client;
use futures_util::future::try_join_all;
use tokio::time::sleep;

use crate::bench::driver::{RunLimit, Target, run_workers};
use crate::bench::producer::{self, AppendOptions, MaxLen, Producer};

const WRITER_COUNT: usize = 8;
/// Bounds the writers' disk usage.
const WRITER_MAX_LEN: MaxLen = MaxLen::Approximate(100_000);
/// The pause after each probe. A stall is underestimated by at most this duration.
const PROBE_INTERVAL: Duration = Duration::from_millis(5);
/// The number of equal periods into which a measurement is divided.
const PERIOD_COUNT: u32 = 10;

pub struct BackgroundLoad {
    stream_keys: Vec<String>,
    writers: Vec<Producer>,
    added_count: u64,
    probes: Vec<(String, Client)>,
}

pub struct LoadSample {
    pub entries_per_second: f64,
    /// The write rate of the slowest period.
    pub min_entries_per_second: f64,
    pub max_probe_latency: Duration,
}

fn build_append_options(stream_keys: &[String]) -> AppendOptions<'_> {
    AppendOptions { max_len: Some(WRITER_MAX_LEN), ..AppendOptions::from_keys(stream_keys) }
}

impl BackgroundLoad {
    /// `shard_tags` has one hash tag per home shard. Every shard and every node gets a probe.
    pub async fn connect(target: &Target, shard_tags: &[String]) -> Result<Self> {
        let stream_keys: Vec<_> = shard_tags.iter().map(|tag| format!("{tag}steady")).collect();
        let writers =
            build_append_options(&stream_keys).connect_producers(target, WRITER_COUNT).await?;
        let (probe_count, mut probes) = (shard_tags.len().max(target.addresses.len()), Vec::new());
        for (index, tag) in shard_tags.iter().cycle().take(probe_count).enumerate() {
            probes.push((format!("{tag}probe"), target.connect(index).await?));
        }
        Ok(Self { stream_keys, writers, added_count: 0, probes })
    }

    /// Writes for `duration` while `operation` runs. The probes continue until both have ended.
    pub async fn measure_during<T>(
        &mut self,
        duration: Duration,
        operation: impl Future<Output = Result<T>>,
    ) -> Result<(LoadSample, T)> {
        let (writers, is_finished) = (&mut self.writers, Cell::new(false));
        let write_future = async {
            let (limit, mut periods) =
                (RunLimit::from_duration(duration / PERIOD_COUNT), Vec::new());
            for _ in 0..PERIOD_COUNT {
                periods.push(run_workers(writers, limit).await?);
            }
            anyhow::Ok(periods)
        };
        let foreground_future = async {
            let result = tokio::try_join!(write_future, operation);
            is_finished.set(true);
            result
        };
        let probe_futures =
            self.probes.iter_mut().map(|(key, client)| run_probe(client, key, &is_finished));
        let (latencies, (periods, output)) =
            tokio::try_join!(try_join_all(probe_futures), foreground_future)?;
        let entry_count: u64 = periods.iter().map(|period| period.entry_count).sum();
        let elapsed: Duration = periods.iter().map(|period| period.elapsed).sum();
        self.added_count += entry_count;
        let sample = LoadSample {
            entries_per_second: entry_count as f64 / elapsed.as_secs_f64(),
            min_entries_per_second: periods
                .iter()
                .map(|period| period.entries_per_second())
                .fold(f64::NAN, f64::min),
            max_probe_latency: latencies.into_iter().max().unwrap_or_default(),
        };
        Ok((sample, output))
    }

    /// Verifies that the streams received every acknowledged entry.
    pub async fn verify_entry_count(&self, target: &Target) -> Result<()> {
        producer::verify_entry_count(
            target,
            &build_append_options(&self.stream_keys),
            self.added_count,
        )
        .await
    }
}

/// Writes `key` repeatedly until `is_finished` is set. Returns the highest latency.
async fn run_probe(client: &mut Client, key: &str, is_finished: &Cell<bool>) -> Result<Duration> {
    let (command, mut max_latency) = (format!("SET {key} v"), Duration::ZERO);
    while !is_finished.get() {
        let start = Instant::now();
        let reply = client.run_command(&command).await?;
        max_latency = max_latency.max(start.elapsed());
        ensure!(reply.as_text()? == "OK", "{command} returned {reply:?}");
        sleep(PROBE_INTERVAL).await;
    }
    Ok(max_latency)
}
