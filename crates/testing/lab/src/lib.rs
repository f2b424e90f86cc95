//! A test harness, benchmarks and experiments that run real Braid processes.

mod bench;
mod differential;
mod failover;
mod interop;
mod shard_status;
mod svg;

pub use bench::{
    FanoutBenchmark, HistoryBenchmark, IdleBenchmark, KafkaBenchmark, LargeCommandBenchmark,
    LatencyBenchmark, RetentionBenchmark, ScaleBenchmark, StreamSizeBenchmark, ThroughputBenchmark,
};
pub use differential::{DifferentialTest, replay_file};
pub use failover::Failover;
pub use interop::InteropTest;
