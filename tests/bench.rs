//! Smoke tests: every benchmark runs against Braid and passes its own reply checks.

use braid_lab::{FanoutBenchmark, ScaleBenchmark, StreamSizeBenchmark, ThroughputBenchmark};
use clap::Args;

use crate::fixture;

fn parse_bench_flags<T: Args>(flags: &str) -> T {
    fixture::parse_lab_command(["--systems", "braid"].into_iter().chain(flags.split(' ')))
}

#[tokio::test]
async fn every_bench_workload_succeeds() {
    let _permit = fixture::acquire_cluster_permit().await;
    parse_bench_flags::<ThroughputBenchmark>("--nodes 1 --runs 1 --seconds 0.1 --max-mib 1")
        .run()
        .await
        .unwrap();
}

#[tokio::test]
async fn size_benchmark_succeeds_on_small_and_large_streams() {
    let _permit = fixture::acquire_cluster_permit().await;
    parse_bench_flags::<StreamSizeBenchmark>("--small 200 --large 5000 --seconds 0.01")
        .run()
        .await
        .unwrap();
}

#[tokio::test]
async fn fanout_readers_resume_without_gap_after_edge_is_killed() {
    let _permit = fixture::acquire_cluster_permit().await;
    let flags = "--ways xread,events --readers 200 --rates 20 --seconds 2 --kill";
    fixture::parse_lab_command::<FanoutBenchmark>(flags.split(' ')).run().await.unwrap();
}

#[tokio::test]
async fn scaling_experiments_without_namespaces_succeed() {
    let _permit = fixture::acquire_cluster_permit().await;
    for flags in [
        "balance --nodes 2 --entries 5000",
        "footprint batched --entries 1000,2000",
        "footprint unbatched --entries 500",
        "footprint streams --entries 500",
        "trim --entries 5000 --seconds 0.1",
    ] {
        fixture::parse_lab_command::<ScaleBenchmark>(flags.split(' ')).run().await.unwrap();
    }
}
