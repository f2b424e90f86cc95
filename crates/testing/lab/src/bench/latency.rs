//! `braid-lab bench-latency`: end-to-end latency to a reader on another node, at a constant rate.
//!
//! Latency is measured from each entry's scheduled send time, which avoids coordinated omission.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use braid_harness::Client;
use braid_harness::wire::{self, Token};
use clap::{Args, value_parser};
use futures_util::future::try_join_all;
use tokio::sync::Mutex;
use tokio::time::sleep_until;

use super::driver::Target;
use super::ids::{OrderChecker, parse_id};
use super::producer::{self, AppendOptions, read_append_replies};
use super::report::compute_percentile;
use super::run::{WARM_UP_DIVISOR, WorkloadRun};
use super::setup::{Launcher, ServerOptions};
use super::workloads::PEAK_WRITE_WORKLOAD;

const VALUE_BYTES: usize = 100;
const MAX_PIPELINE_DEPTH: u64 = 1000;
const MAX_ENTRIES: u64 = 100_000_000;
const MAX_PEAK_RUN_BYTES: u64 = 1 << 30;
const READ_COUNT: &str = "10000";

#[derive(Args)]
pub struct LatencyBenchmark {
    /// Entries per second, to one stream
    #[arg(long, value_name = "N", default_value_t = 200_000, value_parser = value_parser!(u32).range(1..=10_000_000))]
    rate: u32,

    /// Before each run, measure the system's xadd-50x64 rate, and write at this percentage of it
    #[arg(long, value_name = "PERCENT", conflicts_with = "rate", value_parser = value_parser!(u8).range(1..=100))]
    percent_of_peak: Option<u8>,

    /// The number of writer connections. Entries that are due are sent on an idle connection
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = value_parser!(u16).range(1..=1000))]
    connections: u16,

    /// The number of runs per system. Each run connects the reader to the next node
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u16).range(1..=100))]
    runs: u16,

    /// The measurement duration of each run, in seconds
    #[arg(long, value_name = "S", default_value = "5", value_parser = super::parse_seconds)]
    seconds: Duration,

    #[command(flatten)]
    setup: ServerOptions,
}

/// The send time of each entry. Each value starts with its entry's zero-based sequence number.
struct Schedule {
    start: Instant,
    rate: u32,
    entry_count: u64,
    /// The sequence number of the first entry that no writer has claimed.
    next_sequence: Mutex<u64>,
}

impl LatencyBenchmark {
    pub async fn run(&self) -> Result<()> {
        let (launchers, mut stdout) = (self.setup.create_launchers()?, io::stdout());
        writeln!(stdout, "system             run  entries/s    p50 ms    p99 ms    max ms")?;
        for run_number in 1..=self.runs {
            for launcher in &launchers {
                let name = launcher.system.name();
                let sample = self.measure_latency(launcher, run_number.into()).await;
                let (rate, [p50, p99, max]) = sample.with_context(|| name.clone())?;
                writeln!(
                    stdout,
                    "{name:<17}{run_number:>5}{rate:>11.0}{p50:>10.2}{p99:>10.2}{max:>10.2}"
                )?;
            }
        }
        Ok(())
    }

    /// Returns `--rate`, or `--percent-of-peak` of a rate that it measures on separate servers.
    async fn select_rate(&self, launcher: &Launcher<'_>) -> Result<u32> {
        let Some(percent) = self.percent_of_peak else { return Ok(self.rate) };
        let servers = launcher.start_servers().await?;
        let target = launcher.build_target(&servers, "peak", VALUE_BYTES);
        let run = WorkloadRun::new(
            &PEAK_WRITE_WORKLOAD,
            &servers,
            &target,
            self.seconds,
            MAX_PEAK_RUN_BYTES,
        )?;
        let peak_rate =
            servers.finish_run(&run.list_keys(), run.execute().await).await?.entries_per_second;
        let rate = (peak_rate * f64::from(percent) / 100.0).ceil() as u32;
        eprintln!(
            "{}: the peak is {peak_rate:.0} entries/s; writing {rate} entries/s",
            launcher.system.name()
        );
        Ok(rate)
    }

    /// Returns the achieved rate, and the p50, p99 and maximum latencies in milliseconds.
    async fn measure_latency(
        &self,
        launcher: &Launcher<'_>,
        run_number: usize,
    ) -> Result<(f64, [f64; 3])> {
        let rate = self.select_rate(launcher).await?;
        let measured_count = (self.seconds.as_secs_f64() * f64::from(rate)).ceil() as u64;
        ensure!(
            measured_count <= MAX_ENTRIES,
            "the rate times --seconds is {measured_count}, which exceeds the limit of {MAX_ENTRIES}"
        );
        let servers = launcher.start_servers().await?;
        let mut target = launcher.build_target(&servers, "latency", VALUE_BYTES);
        let readable_addresses = servers.readable_addresses();
        let reader_address = readable_addresses[run_number % readable_addresses.len()];
        if target.addresses.len() > 1 {
            target.addresses.retain(|&address| address != reader_address);
        }
        let measurement = async {
            let (reader, mut writers) = (Client::connect(reader_address).await?, Vec::new());
            for index in 0..self.connections {
                writers.push(target.connect(index.into()).await?);
            }
            let warm_up_count = measured_count / u64::from(WARM_UP_DIVISOR);
            let (start, entry_count, next_sequence) =
                (Instant::now(), warm_up_count + measured_count, Mutex::new(0));
            let schedule = Schedule { start, rate, entry_count, next_sequence };
            let write_future =
                try_join_all(writers.into_iter().map(|it| schedule.write_entries(&target, it)));
            let (_, mut latencies_us) =
                tokio::try_join!(write_future, schedule.read_entries(&target.key, reader))?;
            let rate = entry_count as f64 / start.elapsed().as_secs_f64();
            producer::verify_entry_count(
                &target,
                &AppendOptions::from_key(&target.key),
                entry_count,
            )
            .await?;
            let latencies_us = &mut latencies_us[warm_up_count as usize..];
            latencies_us.sort_unstable();
            Ok((
                rate,
                [50, 99, 100]
                    .map(|percent| f64::from(compute_percentile(latencies_us, percent)) / 1e3),
            ))
        };
        servers.finish_run(std::slice::from_ref(&target.key), measurement.await).await
    }
}

impl Schedule {
    fn get_send_time(&self, sequence: u64) -> Instant {
        self.start + Duration::from_nanos(sequence * 1_000_000_000 / u64::from(self.rate))
    }

    /// Waits for the next send time and claims the entries that are due. Returns an empty range
    /// after the last entry.
    async fn claim_due_entries(&self) -> std::ops::Range<u64> {
        let mut next_sequence = self.next_sequence.lock().await;
        let first_sequence = *next_sequence;
        if first_sequence < self.entry_count {
            sleep_until(self.get_send_time(first_sequence).into()).await;
            let due_count = (self.start.elapsed().as_secs_f64() * f64::from(self.rate)) as u64 + 1;
            *next_sequence = due_count.clamp(
                first_sequence + 1,
                self.entry_count.min(first_sequence + MAX_PIPELINE_DEPTH),
            );
        }
        first_sequence..*next_sequence
    }

    async fn write_entries(&self, target: &Target, mut client: Client) -> Result<()> {
        let (mut value, mut pipeline) = (target.generate_value(0).into_bytes(), Vec::new());
        loop {
            let sequences = self.claim_due_entries().await;
            if sequences.is_empty() {
                return Ok(());
            }
            let write_count = sequences.end - sequences.start;
            pipeline.clear();
            for sequence in sequences {
                value[..size_of::<u64>()].copy_from_slice(&sequence.to_le_bytes());
                wire::encode_command(
                    &mut pipeline,
                    &[b"XADD", target.key.as_bytes(), b"*", b"f", &value],
                );
            }
            let reply_count = write_count as usize + target.append_wait(&mut pipeline);
            client.send_encoded_commands(&pipeline).await?;
            read_append_replies(&mut client, reply_count, write_count).await?;
        }
    }

    /// Returns each entry's latency in µs, indexed by sequence number. Fails unless every entry is
    /// received exactly once, in ID order.
    async fn read_entries(&self, key: &str, mut client: Client) -> Result<Vec<u32>> {
        const NOT_RECEIVED: u32 = u32::MAX;
        let (mut latencies_us, mut order_checker) =
            (vec![NOT_RECEIVED; self.entry_count as usize], OrderChecker::default());
        let mut received_entries = Vec::new();
        while order_checker.count < self.entry_count {
            let after_id = order_checker.format_last_id();
            client.queue_command(&[
                "XREAD", "COUNT", READ_COUNT, "BLOCK", "0", "STREAMS", key, &after_id,
            ]);
            client.flush().await?;
            // The reply has the stream key, then three strings per entry: ID, field and value.
            let (mut string_count, mut id) = (0, None);
            let visit = |token: Token| {
                let Token::Blob(_, text) = token else { return };
                match string_count % 3 {
                    1 => id = parse_id(text),
                    0 if string_count > 0 => {
                        received_entries.push(id.zip(text.first_chunk().copied()))
                    }
                    _ => {}
                }
                string_count += 1;
            };
            client.scan_replies(1, visit).await?;
            let now = Instant::now();
            ensure!(!received_entries.is_empty(), "XREAD BLOCK 0 returned no entries");
            for entry in received_entries.drain(..) {
                let (id, sequence) =
                    entry.context("read returned an entry with an invalid ID or value")?;
                let sequence = u64::from_le_bytes(sequence);
                order_checker.record_range((id, id), 1)?;
                let latency_us = latencies_us
                    .get_mut(sequence as usize)
                    .filter(|latency_us| **latency_us == NOT_RECEIVED);
                *latency_us.with_context(|| {
                    format!("entry {sequence} is a duplicate or was never sent")
                })? = (now - self.get_send_time(sequence)).as_micros().try_into()?;
            }
        }
        Ok(latencies_us)
    }
}
