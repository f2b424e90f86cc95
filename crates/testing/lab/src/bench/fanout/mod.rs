//! `braid-lab bench-fanout`: one constant-rate producer and many concurrent readers.

mod deployment;
mod reader;

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use braid_harness::{Client, RedisBinary};
use clap::{Args, ValueEnum, value_parser};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::runtime::{Builder, Handle};
use tokio::task::JoinSet;
use tokio::time::{sleep, sleep_until};

use self::reader::Reader;
use super::report::compute_percentile;
use deployment::Deployment;

const STREAM_KEY: &str = "live";
const MAX_CONCURRENT_CONNECTS: usize = 200;
/// The number of entries sent before measurement, so that every reader reaches a steady state.
const WARM_UP_ENTRY_COUNT: u32 = 3;
const POST_WARM_UP_DELAY: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum ReadMethod {
    /// XREAD BLOCK on one Redis server without persistence
    Redis,
    /// XREAD BLOCK on Braid
    Xread,
    /// Server-sent events from Braid
    Events,
}

#[derive(Args)]
pub struct FanoutBenchmark {
    /// The reader counts to measure
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "1000,5000,15000")]
    #[arg(value_parser = value_parser!(u32).range(1..=25_000))]
    readers: Vec<u32>,

    /// Entries per second
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "10,100")]
    #[arg(value_parser = value_parser!(u32).range(1..=10_000))]
    rates: Vec<u32>,

    /// The read methods to compare
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "redis,xread,events")]
    ways: Vec<ReadMethod>,

    /// The measurement duration of each run, in seconds
    #[arg(long, value_name = "S", default_value_t = 8, value_parser = value_parser!(u32).range(1..=600))]
    seconds: u32,

    /// Kill the edge halfway through the run, so that all readers reconnect to another node at once
    #[arg(long)]
    kill: bool,

    /// The braid binary [default: braid, in this binary's directory]
    #[arg(long, value_name = "PROGRAM")]
    braid: Option<PathBuf>,

    /// The Redis 8.8 server binary [default: $REDIS_SERVER, or redis-server on the PATH]
    #[arg(long, value_name = "PROGRAM")]
    redis_server: Option<PathBuf>,

    /// Additional flags for the edge
    #[arg(last = true, value_name = "FLAG")]
    edge_flags: Vec<String>,
}

struct FanoutMetrics {
    cpu_us_per_delivery: f64,
    /// The p50, p99 and maximum latencies.
    latencies_ms: [f64; 3],
    kib_per_reader: f64,
    storage_cpu_percent: f64,
    traffic_kib_per_second: f64,
}

impl FanoutBenchmark {
    pub async fn run(&self) -> Result<()> {
        super::setup::warn_if_results_unreliable();
        super::setup::raise_open_file_limit()?;
        let background_runtime =
            Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let result = self.print_results(background_runtime.handle()).await;
        background_runtime.shutdown_background();
        result
    }

    async fn print_results(&self, background_runtime: &Handle) -> Result<()> {
        let mut stdout = io::stdout();
        writeln!(
            stdout,
            "readers  rate  way     CPU µs/delivery  Braid is  p50 ms  p99 ms  Braid is  max ms  \
             KiB/reader  storage CPU  edge KiB/s"
        )?;
        for (&reader_count, &rate) in
            self.readers.iter().flat_map(|count| self.rates.iter().map(move |r| (count, r)))
        {
            let mut redis_baseline: Option<(f64, f64)> = None;
            for &method in &self.ways {
                let mut deployment = self
                    .start_deployment(method, reader_count as usize, background_runtime)
                    .await?;
                let metrics = self
                    .measure_fanout(
                        &mut deployment,
                        method,
                        (reader_count, rate),
                        background_runtime,
                    )
                    .await;
                let metrics =
                    metrics.inspect_err(|_| eprint!("{}", deployment.sandbox().read_log_tails()));
                let metrics = metrics
                    .with_context(|| format!("{reader_count} readers with method {method:?}"))?;
                let (cpu, [p50, p99, max]) = (metrics.cpu_us_per_delivery, metrics.latencies_ms);
                let [cpu_ratio, p99_ratio] = match redis_baseline.filter(|_| !self.kill) {
                    Some(baseline) => {
                        [baseline.0 / cpu, baseline.1 / p99].map(|it| format!("{it:.2}x"))
                    }
                    None => Default::default(),
                };
                redis_baseline =
                    if method == ReadMethod::Redis { Some((cpu, p99)) } else { redis_baseline };
                let method = format!("{method:?}").to_lowercase();
                writeln!(
                    stdout,
                    "{reader_count:>7}{rate:>6}  {method:<8}{cpu:>15.2}{cpu_ratio:>10}{p50:>8.1}{p99:>8.1}\
                     {p99_ratio:>10}{max:>8.0}{:>12.1}{:>12.1}%{:>12.1}",
                    metrics.kib_per_reader,
                    metrics.storage_cpu_percent,
                    metrics.traffic_kib_per_second
                )?;
            }
        }
        Ok(())
    }

    async fn start_deployment(
        &self,
        method: ReadMethod,
        reader_count: usize,
        background_runtime: &Handle,
    ) -> Result<Deployment> {
        match method {
            ReadMethod::Redis => {
                Deployment::start_redis(
                    &RedisBinary::find(self.redis_server.clone())?,
                    reader_count,
                )
                .await
            }
            _ => {
                Deployment::start_braid(
                    &braid_harness::find_braid_binary(self.braid.clone())?,
                    &self.edge_flags,
                    background_runtime,
                )
                .await
            }
        }
    }

    async fn measure_fanout(
        &self,
        deployment: &mut Deployment,
        method: ReadMethod,
        (reader_count, rate): (u32, u32),
        background_runtime: &Handle,
    ) -> Result<FanoutMetrics> {
        let ([address, fallback], producer_address) =
            (deployment.reader_addresses(method), deployment.producer_address());
        let (epoch, initial_usage) = (Instant::now(), deployment.read_usage()?);
        let connect_futures =
            stream::iter(0..reader_count).map(|_| Reader::connect(method, address, 0));
        let readers =
            connect_futures.buffer_unordered(MAX_CONCURRENT_CONNECTS).try_collect().await?;
        let warm_up_task = background_runtime.spawn(produce_entries(
            producer_address,
            1..=WARM_UP_ENTRY_COUNT,
            3,
            epoch,
        ));
        let mut readers = run_readers(readers, WARM_UP_ENTRY_COUNT, epoch, None).await?;
        warm_up_task.await??;
        readers.iter_mut().for_each(|reader| reader.latencies_us.clear());
        sleep(POST_WARM_UP_DELAY).await;

        let (usage_before, start_time) = (deployment.read_usage()?, Instant::now());
        let last_sequence = WARM_UP_ENTRY_COUNT + rate * self.seconds;
        let producer_task = background_runtime.spawn(produce_entries(
            producer_address,
            WARM_UP_ENTRY_COUNT + 1..=last_sequence,
            rate,
            epoch,
        ));
        let kill_future = async {
            sleep(Duration::from_secs(self.seconds.into()) / 2).await;
            if self.kill { deployment.kill_edge() } else { Ok(()) }
        };
        let read_future =
            run_readers(readers, last_sequence, epoch, self.kill.then_some((method, fallback)));
        let (readers, (), ()) =
            tokio::try_join!(read_future, kill_future, async { producer_task.await? })?;
        let (usage_after, seconds) = (deployment.read_usage()?, start_time.elapsed().as_secs_f64());

        let mut latencies_us: Vec<u32> =
            readers.iter().flat_map(|it| &it.latencies_us).copied().collect();
        latencies_us.sort_unstable();
        let storage_cpu = (usage_after.storage_cpu - usage_before.storage_cpu).as_secs_f64();
        let frontend_cpu = usage_after.frontend_cpu.checked_sub(usage_before.frontend_cpu);
        let cpu = storage_cpu + frontend_cpu.map_or(f64::NAN, |it| it.as_secs_f64());
        let delta_kib = |from: u64, to: u64| to.saturating_sub(from) as f64 / 1024.0;
        Ok(FanoutMetrics {
            cpu_us_per_delivery: cpu * 1e6 / latencies_us.len() as f64,
            latencies_ms: [50, 99, 100]
                .map(|percent| f64::from(compute_percentile(&latencies_us, percent)) / 1e3),
            kib_per_reader: delta_kib(
                initial_usage.frontend_resident_bytes,
                usage_before.frontend_resident_bytes,
            ) / f64::from(reader_count),
            storage_cpu_percent: 100.0 * storage_cpu / seconds,
            traffic_kib_per_second: delta_kib(
                usage_before.traffic_bytes,
                usage_after.traffic_bytes,
            ) / seconds,
        })
    }
}

/// Appends entries at `rate` per second. Each carries its scheduled send time, so producer lag is
/// included in the measured latency.
async fn produce_entries(
    address: SocketAddr,
    sequences: std::ops::RangeInclusive<u32>,
    rate: u32,
    epoch: Instant,
) -> Result<()> {
    let mut client = Client::connect(address).await?;
    let (start, entry_count) = (Instant::now(), sequences.clone().count());
    for (ordinal, sequence) in (1..).zip(sequences) {
        let scheduled_time = start + Duration::from_secs(ordinal) / rate;
        sleep_until(scheduled_time.into()).await;
        client.queue_command(&[
            "XADD",
            STREAM_KEY,
            &format!("{sequence}-0"),
            "v",
            &reader::encode_value(sequence, scheduled_time - epoch),
        ]);
        client.flush().await?;
    }
    for _ in 0..entry_count {
        client.read_reply().await?.into_result()?;
    }
    Ok(())
}

async fn run_readers(
    readers: Vec<Reader>,
    last_sequence: u32,
    epoch: Instant,
    fallback: Option<(ReadMethod, SocketAddr)>,
) -> Result<Vec<Reader>> {
    let mut reader_tasks: JoinSet<_> =
        readers.into_iter().map(|it| it.read_entries(last_sequence, epoch, fallback)).collect();
    let mut finished_readers = Vec::with_capacity(reader_tasks.len());
    while let Some(reader) = reader_tasks.join_next().await {
        finished_readers.push(reader??);
    }
    Ok(finished_readers)
}
