//! Measures single-key throughput on rate-limited links. The limits also apply to client traffic.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use braid_harness::network::{Bridge, Network};
use braid_harness::{Cluster, Redis, RedisBinary, RedisMode};
use clap::{Args, ValueEnum, value_parser};

use super::{VALUE_BYTES, build_resp_target};
use crate::bench::chart::lines::{self, Panel, Series};
use crate::bench::consumers::{Consumer, ReadOptions};
use crate::bench::driver::{RunLimit, Target, Worker, run_workers};
use crate::bench::producer::{self, AppendOptions};
use crate::bench::systems::Servers;

const PRODUCERS_PER_HOST: usize = 16;
const CONSUMERS_PER_HOST: usize = 6;
const READ_OPTIONS: ReadOptions = ReadOptions::with_count(500);
const WORKLOAD_NAMES: [&str; 2] = ["Writes", "Group reads"];
const REDIS_HOST_COUNT: u8 = 3;
/// The warm-up's duration is `--seconds` divided by this.
const WARM_UP_DIVISOR: u32 = 4;

#[derive(Args)]
pub struct BandwidthExperiment {
    /// The Braid cluster sizes to measure
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "3,6,9", value_parser = value_parser!(u8).range(1..=64))]
    nodes: Vec<u8>,

    /// The systems to compare
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    #[arg(default_value = "braid,all-partitions,one-partition,redis")]
    systems: Vec<System>,

    /// The bandwidth of each link per direction. Keep it low enough that the CPU is not saturated
    #[arg(long, value_name = "MBIT/S", default_value_t = 20, value_parser = value_parser!(u32).range(1..=10_000))]
    mbit: u32,

    /// The measurement duration of each workload, in seconds
    #[arg(long, value_name = "S", default_value = "6", value_parser = crate::bench::parse_seconds)]
    seconds: Duration,

    /// Write an SVG chart of the rates to this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,

    /// The Redis 8.8 server binary [default: $REDIS_SERVER, or redis-server on the PATH]
    #[arg(long, value_name = "PROGRAM")]
    redis_server: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum System {
    /// Default settings
    Braid,
    /// Braid with --partitions set to the node count, so that every batch is load-balanced
    AllPartitions,
    /// Braid with --partitions 1
    OnePartition,
    /// A primary and two replicas with appendfsync always, and WAIT 1 0 after each pipeline
    Redis,
}

impl System {
    fn name(self) -> &'static str {
        match self {
            Self::Braid => "Braid, defaults",
            Self::AllPartitions => "Braid, all partitions",
            Self::OnePartition => "Braid, one partition",
            Self::Redis => "Redis, two replicas",
        }
    }
}

struct LinkMetrics {
    entries_per_second: f64,
    /// The utilization of the most loaded link, as a fraction of its rate limit.
    max_link_utilization: f64,
    server_cores: f64,
}

/// Running servers and their rate-limited network.
struct Deployment {
    servers: Servers,
    network: Network,
    password: Option<String>,
}

impl BandwidthExperiment {
    pub async fn run(&self, binary: &Path) -> Result<()> {
        let uses_redis = self.systems.contains(&System::Redis);
        let redis = uses_redis.then(|| RedisBinary::find(self.redis_server.clone())).transpose()?;
        let (bridge, mut stdout) = (Bridge::enter_namespace()?, io::stdout());
        let mut panels = WORKLOAD_NAMES.map(|title| Panel::new(title, " nodes"));
        writeln!(
            stdout,
            "system                nodes  load         entries/s  growth  link  cores"
        )?;
        for &system in &self.systems {
            let (name, redis) = (system.name(), redis.as_ref().filter(|_| system == System::Redis));
            let mut series =
                WORKLOAD_NAMES.map(|_| Series { name: name.into(), points: Vec::new() });
            for &node_count in if redis.is_some() { &[REDIS_HOST_COUNT] } else { &self.nodes[..] } {
                let network = bridge.create_network(node_count).await?;
                let deployment = match redis {
                    Some(redis) => Deployment::start_redis(network, redis).await?,
                    None => Deployment::start_braid(network, binary, system).await?,
                };
                let results = deployment
                    .servers
                    .finish_run(&[], self.measure_workloads(&deployment).await)
                    .await;
                let results = results.with_context(|| format!("{name} on {node_count} nodes"))?;
                for ((workload, metrics), series) in
                    WORKLOAD_NAMES.iter().zip(results).zip(&mut series)
                {
                    let LinkMetrics {
                        entries_per_second: rate,
                        max_link_utilization,
                        server_cores,
                    } = metrics;
                    series.points.push((node_count, rate));
                    let (growth, link_percent) =
                        (rate / series.points[0].1, 100.0 * max_link_utilization);
                    write!(
                        stdout,
                        "{name:<22}{node_count:>5}  {workload:<12}{rate:>10.0}{growth:>7.2}x"
                    )?;
                    writeln!(stdout, "{link_percent:>5.0}%{server_cores:>7.2}")?;
                }
            }
            panels.iter_mut().zip(series).for_each(|(panel, series)| panel.series.push(series));
        }
        let Some(path) = &self.svg else { return Ok(()) };
        let title = format!("Entries per second on one key, with links of {} Mbit/s", self.mbit);
        lines::save_line_chart(path, &title, &panels)
    }

    /// Returns the metrics of each workload in [`WORKLOAD_NAMES`].
    async fn measure_workloads(&self, deployment: &Deployment) -> Result<[LinkMetrics; 2]> {
        let (read_target, write_target) =
            (deployment.build_target("backlog"), deployment.build_target("written"));
        let host_count = deployment.network.hosts.len();
        // Before limiting the links, write more entries than the consumers can receive in the run.
        let seconds = (self.seconds + self.seconds / WARM_UP_DIVISOR).as_secs_f64();
        let entries_per_link = (self.bytes_per_second() * seconds) as u64 / VALUE_BYTES as u64;
        let in_flight_entries = 2 * CONSUMERS_PER_HOST as u64 * READ_OPTIONS.count;
        let fill_options = AppendOptions {
            pipeline_depth: READ_OPTIONS.count,
            ..AppendOptions::from_key(&read_target.key)
        };
        let fill_limit = RunLimit::from_iterations(
            (entries_per_link + in_flight_entries) * host_count as u64
                / fill_options.pipeline_depth,
        );
        let stream_len = run_workers(
            &mut fill_options.connect_producers(&read_target, host_count).await?,
            fill_limit,
        )
        .await?
        .entry_count;
        deployment.network.limit_bandwidth(self.mbit)?;

        let options = AppendOptions::from_key(&write_target.key);
        let mut producers =
            options.connect_producers(&write_target, PRODUCERS_PER_HOST * host_count).await?;
        let (write_metrics, added_count) = self.measure_workers(deployment, &mut producers).await?;
        producer::verify_entry_count(&write_target, &options, added_count).await?;

        let mut consumers =
            Consumer::create_group(&read_target, CONSUMERS_PER_HOST * host_count, READ_OPTIONS)
                .await?;
        let (read_metrics, _) = self.measure_workers(deployment, &mut consumers).await?;
        Consumer::verify_deliveries(&consumers, &read_target, stream_len).await?;
        Ok([write_metrics, read_metrics])
    }

    /// Returns the metrics and the number of entries processed, including the warm-up.
    async fn measure_workers(
        &self,
        deployment: &Deployment,
        workers: &mut [impl Worker],
    ) -> Result<(LinkMetrics, u64)> {
        let warm_up_measurement =
            run_workers(workers, RunLimit::from_duration(self.seconds / WARM_UP_DIVISOR)).await?;
        let read_cpu_time = || deployment.servers.read_cpu_time().map(Option::unwrap_or_default);
        let (traffic_before, cpu_before) =
            (deployment.network.read_traffic_bytes()?, read_cpu_time()?);
        let measurement = run_workers(workers, RunLimit::from_duration(self.seconds)).await?;
        let transferred_bytes = deployment
            .network
            .read_traffic_bytes()?
            .into_iter()
            .zip(traffic_before)
            .map(|(current, previous)| current - previous);
        let capacity_bytes = self.bytes_per_second() * measurement.elapsed.as_secs_f64();
        let metrics = LinkMetrics {
            entries_per_second: measurement.entries_per_second(),
            max_link_utilization: transferred_bytes.max().unwrap_or(0) as f64 / capacity_bytes,
            server_cores: (read_cpu_time()? - cpu_before).div_duration_f64(measurement.elapsed),
        };
        Ok((metrics, warm_up_measurement.entry_count + measurement.entry_count))
    }

    fn bytes_per_second(&self) -> f64 {
        f64::from(self.mbit) * 1e6 / 8.0
    }
}

impl Deployment {
    async fn start_braid(network: Network, binary: &Path, system: System) -> Result<Self> {
        let mut flags = vec!["--password-file=secret", "--cluster-secret-file=secret"];
        let partition_count = if system == System::OnePartition { 1 } else { network.hosts.len() };
        let partitions_flag = format!("--partitions={partition_count}");
        flags.extend((system != System::Braid).then_some(&*partitions_flag));
        let mut cluster = Cluster::new(binary, network.hosts.len() as u16, &flags)?;
        let password = format!("{:032x}", rand::random::<u128>());
        fs::write(cluster.sandbox.path().join("secret"), &password)?;
        for (node, &host) in cluster.nodes.iter_mut().zip(&network.hosts) {
            node.host = host;
            for address in [&mut node.resp_address, &mut node.http_address, &mut node.peer_address]
            {
                address.set_ip(host.ip);
            }
            node.peers
                .values_mut()
                .zip(&network.hosts)
                .for_each(|(peer_address, peer_host)| peer_address.set_ip(peer_host.ip));
        }
        cluster.start_all().await?;
        Ok(Self { servers: Servers::Braid(cluster), network, password: Some(password) })
    }

    async fn start_redis(network: Network, server: &RedisBinary) -> Result<Self> {
        let host_count = network.hosts[..].try_into()?;
        let redis = Redis::start_on_hosts(host_count, server, RedisMode::Replicated).await?;
        Ok(Self { servers: Servers::Redis(redis), network, password: None })
    }

    fn build_target(&self, key: &str) -> Target {
        let (uses_wait, password) =
            (matches!(self.servers, Servers::Redis(_)), self.password.clone());
        Target { uses_wait, password, ..build_resp_target(self.servers.addresses(), key) }
    }
}
