//! The `braid-lab` command-line interface.

use anyhow::Result;
use braid_lab::{
    DifferentialTest, Failover, FanoutBenchmark, HistoryBenchmark, IdleBenchmark, InteropTest,
    KafkaBenchmark, LargeCommandBenchmark, LatencyBenchmark, RetentionBenchmark, ScaleBenchmark,
    StreamSizeBenchmark, ThroughputBenchmark,
};
use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the same workloads on Braid and on Redis 8.8, and compare the results
    Bench(ThroughputBenchmark),
    /// Deliver one stream to many concurrent readers, on Braid and on Redis 8.8
    BenchFanout(FanoutBenchmark),
    /// Measure the replay rate and disk usage of a stream that was written among many others
    BenchHistory(HistoryBenchmark),
    /// Measure the idle CPU and memory usage of Braid and of Redis 8.8
    BenchIdle(IdleBenchmark),
    /// Produce and consume with braid-client on Braid, and with Kafka's Java client on Kafka 4
    BenchKafka(KafkaBenchmark),
    /// Run one command on ten million items, and measure its effect on other keys
    BenchLarge(LargeCommandBenchmark),
    /// Write at a constant rate, and measure each entry's latency to a reader on another node
    BenchLatency(LatencyBenchmark),
    /// Write at maximum throughput for ten minutes, with retention and an active consumer group
    BenchLong(RetentionBenchmark),
    /// Measure stream command latency on a small and a large stream, on Braid and on Redis 8.8
    BenchSizes(StreamSizeBenchmark),
    /// Run random commands on Redis 8.8 and on Braid, and compare the replies
    Diff(DifferentialTest),
    /// Inject faults into a cluster under load, check the client history, and write a report
    Failover(Failover),
    /// Run a client library's producer, worker and reader while a node is killed
    Interop(InteropTest),
    /// Measure how Braid scales with node count and data size
    Scale(ScaleBenchmark),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match Cli::parse().command {
        Command::Bench(bench) => bench.run().await,
        Command::BenchFanout(fanout) => fanout.run().await,
        Command::BenchHistory(history) => history.run().await,
        Command::BenchIdle(idle) => idle.run().await,
        Command::BenchKafka(kafka) => kafka.run().await,
        Command::BenchLarge(large) => large.run().await,
        Command::BenchLatency(latency) => latency.run().await,
        Command::BenchLong(long) => long.run().await,
        Command::BenchSizes(sizes) => sizes.run().await,
        Command::Diff(diff) => diff.run().await,
        Command::Failover(failover) => failover.run().await,
        Command::Interop(interop) => interop.run().await,
        Command::Scale(scale) => scale.run().await,
    }
}
