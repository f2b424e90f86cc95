//! Waits until a cluster has finished its background compaction and space reclamation.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use braid_harness::Cluster;
use clap::Args;
use tokio::time::sleep;

use crate::bench::parse_seconds;
use crate::shard_status::fetch_shards;

const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct IdleWait {
    /// Background work counts as finished after this many seconds without progress. The value must
    /// exceed the 20 s after which compaction and garbage collection start
    #[arg(long, value_name = "S", default_value = "25", value_parser = parse_seconds)]
    idle_seconds: Duration,

    /// Fail if a wait for background work exceeds this many seconds
    #[arg(long, value_name = "S", default_value = "900", value_parser = parse_seconds)]
    timeout_seconds: Duration,
}

impl IdleWait {
    /// Waits until no shard's applied index advances.
    pub async fn wait_for_logs(&self, cluster: &Cluster) -> Result<()> {
        let fetch_applied_indexes = async || {
            let shards = fetch_shards(cluster.nodes[0].resp_address)
                .await
                .context("BRAID.CLUSTER failed")?;
            Ok(shards.iter().map(|shard| shard.applied_index).collect())
        };
        self.wait_until_idle("the logs to stop advancing", fetch_applied_indexes, u64::gt)
            .await
            .map(drop)
    }

    /// Waits until no node's disk usage falls. Returns each node's usage in bytes.
    pub async fn wait_for_disk_usage(&self, cluster: &Cluster) -> Result<Vec<u64>> {
        self.wait_until_idle(
            "disk usage to stop falling",
            async || cluster.read_disk_bytes(),
            u64::lt,
        )
        .await
    }

    /// Polls `read_values` until `is_progress(current, previous)` has been false for every value for
    /// `--idle-seconds`. Returns the last values.
    async fn wait_until_idle(
        &self,
        description: &str,
        read_values: impl AsyncFn() -> Result<Vec<u64>>,
        is_progress: fn(&u64, &u64) -> bool,
    ) -> Result<Vec<u64>> {
        let (start, mut values) = (Instant::now(), read_values().await?);
        let mut last_progress = start;
        loop {
            sleep(self.idle_seconds.min(MAX_POLL_INTERVAL)).await;
            let previous_values = std::mem::replace(&mut values, read_values().await?);
            if values
                .iter()
                .zip(&previous_values)
                .any(|(current, previous)| is_progress(current, previous))
            {
                last_progress = Instant::now();
            } else if last_progress.elapsed() >= self.idle_seconds {
                eprintln!("it took {:.0?} for {description}", last_progress - start);
                return Ok(values);
            }
            ensure!(
                start.elapsed() < self.timeout_seconds,
                "timed out after {:?} waiting for {description}; increase --timeout-seconds",
                self.timeout_seconds
            );
        }
    }
}
