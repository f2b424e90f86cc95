//! Executes one run of one workload: setup, warm-up, measurement and verification.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::consumers::{Consumer, ReadOptions};
use super::driver::{Measurement, RunLimit, Target, Worker, run_workers};
use super::home_shards::select_cross_shard_keys;
use super::interfaces;
use super::keyed::{self, DeliveryTracker, KeyDistribution, KeyedProducer};
use super::list_moves::{self, ListPair};
use super::pages::{EntrySource, PageReader, RespSource};
use super::producer::{self, AppendOptions, MaxLen};
use super::pubsub::PubSubPair;
use super::report::{Sample, compute_percentile};
use super::systems::Servers;
use super::template_worker::WorkloadTemplate;
use super::workloads::{Operation, Workload};

/// The warm-up's duration and byte limit are those of the run divided by this.
pub const WARM_UP_DIVISOR: u32 = 8;
/// The approximate size of an entry, excluding its value.
const ENTRY_OVERHEAD_BYTES: u64 = 16;
/// The length of a stream for read workloads, unless the run's byte limit is reached first.
pub const MAX_STREAM_ENTRIES: u64 = 200_000;
/// The maximum number of deliveries in a consumer group's warm-up.
const MAX_WARM_UP_DELIVERIES: u64 = 2000;

#[derive(Clone, Copy)]
pub struct WorkloadRun<'a> {
    pub workload: &'a Workload,
    pub servers: &'a Servers,
    pub target: &'a Target,
    pub warm_up_limit: RunLimit,
    pub limit: RunLimit,
}

impl<'a> WorkloadRun<'a> {
    /// Creates a run that stops after `duration`, or earlier once it has written `max_bytes`.
    pub fn new(
        workload: &'a Workload,
        servers: &'a Servers,
        target: &'a Target,
        duration: Duration,
        max_bytes: u64,
    ) -> Result<Self> {
        let (entry_bytes, warm_up_divisor) =
            (target.value_bytes as u64 + ENTRY_OVERHEAD_BYTES, u64::from(WARM_UP_DIVISOR));
        let iterations = max_bytes / entry_bytes / workload.operation.max_entries_per_iteration();
        ensure!(
            iterations >= warm_up_divisor || workload.value_bytes.is_some(),
            "--max-mib is too small for entries of {entry_bytes} bytes"
        );
        let iterations = iterations.max(warm_up_divisor);
        let warm_up_limit = RunLimit {
            duration: duration / WARM_UP_DIVISOR,
            iterations: iterations / warm_up_divisor,
        };
        let limit = RunLimit { duration, iterations: iterations - warm_up_limit.iterations };
        Ok(Self { workload, servers, target, warm_up_limit, limit })
    }

    pub async fn execute(&self) -> Result<Sample> {
        let Self { workload, target, .. } = *self;
        if let (Some(interface), Servers::Braid(cluster)) = (workload.interface, self.servers) {
            return interfaces::measure_interface(self, interface, cluster).await;
        }
        match workload.operation {
            Operation::Add { pipeline_depth, max_len, .. } => {
                self.measure_appends(&AppendOptions {
                    keys: &self.list_keys(),
                    pipeline_depth,
                    max_len,
                    untrimmed_key: None,
                })
                .await
            }
            Operation::Consume { count } => {
                let mut consumers = Consumer::create_group(
                    target,
                    workload.connection_count,
                    ReadOptions::with_count(count),
                )
                .await?;
                let fill_stream =
                    async |entry_count| producer::fill_stream(target, entry_count).await;
                let (sample, stream_len) =
                    self.measure_consumers(&mut consumers, fill_stream).await?;
                Consumer::verify_deliveries(&consumers, target, stream_len).await.map(|()| sample)
            }
            Operation::ConsumeKeyed { count, distribution, is_ordered } => {
                self.measure_keyed_consumers(count, distribution, is_ordered).await
            }
            Operation::Queue(options) => {
                let mut workers =
                    options.connect_workers(target, workload.connection_count).await?;
                let (sample, _) = self.warm_up_and_measure(&mut workers).await?;
                options.verify_items(target, &workers).await.map(|()| sample)
            }
            Operation::Move => {
                let candidate_keys = self.list_keys();
                let lists =
                    ListPair::create(target, &candidate_keys, workload.connection_count).await?;
                let (sample, _) =
                    self.warm_up_and_measure(&mut lists.connect_workers().await?).await?;
                lists.verify_items().await.map(|()| sample)
            }
            Operation::ReadPage { command, .. } => {
                self.measure_page_reads(async |index| {
                    RespSource::connect(target, index, command).await
                })
                .await
            }
            Operation::Template(template) => self.measure_template(template).await,
            Operation::Publish { pipeline_depth } => {
                let pairs = self.connect_workers(async |index| {
                    PubSubPair::connect(target, index, pipeline_depth).await
                });
                Ok(self.without_byte_limit().warm_up_and_measure(&mut pairs.await?).await?.0)
            }
        }
    }

    /// Returns every key that the run may write.
    pub fn list_keys(&self) -> Vec<String> {
        let (uses_base_key, key_count) = match self.workload.operation {
            Operation::Add { key_count: count @ 2.., .. } => (false, count),
            Operation::Move => (false, list_moves::CANDIDATE_KEY_COUNT),
            Operation::Template(template) => {
                (true, self.workload.connection_count * template.repeat_count as usize)
            }
            _ => (true, 0),
        };
        let numbered_keys = (0..key_count).map(|index| self.target.format_key(index));
        numbered_keys.chain(uses_base_key.then(|| self.target.key.clone())).collect()
    }

    /// The maximum number of entries that one iteration processes.
    pub fn entries_per_iteration(&self) -> u64 {
        self.workload.operation.max_entries_per_iteration()
    }

    /// Calls `connect` once per connection of the workload, and collects the results.
    pub async fn connect_workers<T>(
        &self,
        connect: impl AsyncFn(usize) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut workers = Vec::new();
        for index in 0..self.workload.connection_count {
            workers.push(connect(index).await?);
        }
        Ok(workers)
    }

    /// Returns a copy that is limited only by duration, for workloads that store no data.
    pub fn without_byte_limit(&self) -> Self {
        let [warm_up_limit, limit] =
            [self.warm_up_limit, self.limit].map(|limit| RunLimit::from_duration(limit.duration));
        Self { warm_up_limit, limit, ..*self }
    }

    /// Creates the streams and fills them to `max_len` first, so that the sample measures the
    /// steady state.
    async fn measure_appends(&self, options: &AppendOptions<'_>) -> Result<Sample> {
        let mut producers =
            options.connect_producers(self.target, self.workload.connection_count).await?;
        let iterations = (options.keys.len() as u64 * options.max_len.map_or(1, MaxLen::threshold))
            .div_ceil(options.pipeline_depth)
            .min(self.warm_up_limit.iterations);
        let initial_count =
            run_workers(&mut producers, RunLimit::from_iterations(iterations)).await?.entry_count;
        let (sample, added_count) = self.warm_up_and_measure(&mut producers).await?;
        producer::verify_entry_count(self.target, options, initial_count + added_count)
            .await
            .map(|()| sample)
    }

    async fn measure_template(&self, template: &WorkloadTemplate) -> Result<Sample> {
        let (target, candidate_keys) = (self.target, self.list_keys());
        let mut cross_shard_keys = [""; 2];
        if template.uses_cross_shard_keys {
            cross_shard_keys =
                select_cross_shard_keys(&mut target.connect(0).await?, &candidate_keys).await?;
        }
        let mut workers = self
            .connect_workers(async |index| {
                template.connect_worker(target, index, cross_shard_keys).await
            })
            .await?;
        let run = if template.has_writes { *self } else { self.without_byte_limit() };
        let (sample, total_entries) = run.warm_up_and_measure(&mut workers).await?;
        template.verify_final_state(&mut workers, total_entries).await.map(|()| sample)
    }

    /// Measures a consumer group, and also returns the stream length. The warm-up rate determines
    /// how many entries to add. Iterations are capped so that the stream is never exhausted.
    pub async fn measure_consumers(
        &self,
        consumers: &mut [impl Worker],
        mut fill_stream: impl AsyncFnMut(u64) -> Result<u64>,
    ) -> Result<(Sample, u64)> {
        // A consumer that receives pushed entries prefetches one additional delivery.
        let required_entries = |iterations: u64| {
            (iterations + self.workload.connection_count as u64) * self.entries_per_iteration()
        };
        let iterations = self.warm_up_limit.iterations.min(MAX_WARM_UP_DELIVERIES);
        let mut stream_len = fill_stream(required_entries(iterations)).await?;
        let warm_up_measurement =
            run_workers(consumers, RunLimit { iterations, ..self.warm_up_limit }).await?;
        let expected_iterations = warm_up_measurement.iteration_count() as f64
            * self.limit.duration.div_duration_f64(warm_up_measurement.elapsed);
        let iterations = self.limit.iterations.min((1.5 * expected_iterations) as u64 + 1);
        stream_len += fill_stream(
            required_entries(warm_up_measurement.iteration_count() + iterations)
                .saturating_sub(stream_len),
        )
        .await?;
        Ok((
            self.measure_workers(consumers, RunLimit { iterations, ..self.limit }).await?,
            stream_len,
        ))
    }

    async fn measure_keyed_consumers(
        &self,
        count: u64,
        distribution: KeyDistribution,
        is_ordered: bool,
    ) -> Result<Sample> {
        let mut keyed_producer = KeyedProducer::new(self.target, distribution).await?;
        let tracker = is_ordered.then(|| RefCell::new(DeliveryTracker::new()));
        let options = ReadOptions {
            field_count: keyed::FIELD_COUNT,
            tracker: tracker.as_ref(),
            ..ReadOptions::with_count(count)
        };
        let mut consumers =
            Consumer::create_group(self.target, self.workload.connection_count, options).await?;
        let fill_stream =
            async |entry_count| keyed_producer.fill_stream(self.target, entry_count).await;
        let (sample, stream_len) = self.measure_consumers(&mut consumers, fill_stream).await?;
        match &tracker {
            Some(tracker) => {
                tracker.replace(DeliveryTracker::new()).verify_deliveries(self.target).await?
            }
            None => Consumer::verify_deliveries(&consumers, self.target, stream_len).await?,
        }
        Ok(sample)
    }

    /// Populates a stream, and measures repeated passes over it with one source per connection.
    pub async fn measure_page_reads<S: EntrySource>(
        &self,
        connect_source: impl AsyncFn(usize) -> Result<S>,
    ) -> Result<Sample> {
        let (page_size, page_count) = (
            self.entries_per_iteration(),
            self.limit.iterations.min(MAX_STREAM_ENTRIES / self.entries_per_iteration()),
        );
        producer::fill_stream(self.target, page_count * page_size).await?;
        let build_reader =
            async |index| Ok(PageReader::new(connect_source(index).await?, page_size, page_count));
        Ok(self
            .without_byte_limit()
            .warm_up_and_measure(&mut self.connect_workers(build_reader).await?)
            .await?
            .0)
    }

    /// Runs the warm-up and the measurement. Also returns the total entry count of both.
    pub async fn warm_up_and_measure(&self, workers: &mut [impl Worker]) -> Result<(Sample, u64)> {
        let warm_up_measurement = run_workers(workers, self.warm_up_limit).await?;
        let sample = self.measure_workers(workers, self.limit).await?;
        let processed_count = warm_up_measurement.entry_count + sample.entries;
        Ok((sample, processed_count))
    }

    async fn measure_workers(
        &self,
        workers: &mut [impl Worker],
        limit: RunLimit,
    ) -> Result<Sample> {
        let before = self.servers.read_cpu_time()?;
        let measurement = run_workers(workers, limit).await?;
        let cpu = self.servers.read_cpu_time()?.zip(before).map(|(after, before)| after - before);
        let entries_per_second = measurement.entries_per_second();
        let Measurement { elapsed, entry_count, mut latencies } = measurement;
        ensure!(entry_count > 0, "no entries were processed; increase --seconds");
        latencies.sort_unstable();
        let [p50_ms, p99_ms] =
            [50, 99].map(|percent| compute_percentile(&latencies, percent).as_secs_f64() * 1e3);
        Ok(Sample {
            entries: entry_count,
            seconds: elapsed.as_secs_f64(),
            entries_per_second,
            p50_ms,
            p99_ms,
            server_cpu_us_per_entry: cpu.map(|cpu| cpu.as_secs_f64() * 1e6 / entry_count as f64),
        })
    }
}
