//! Measures disk reclamation: interleaves two streams in every segment, then trims one to empty.

use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use braid_harness::Cluster;
use braid_harness::usage::to_mib;
use clap::{Args, value_parser};
use tokio::time::sleep;

use super::{VALUE_BYTES, build_resp_target};
use crate::bench::driver::{RunLimit, run_workers};
use crate::bench::pages::verify_read_order;
use crate::bench::producer::{self, AppendOptions};

/// With three nodes, each node stores a replica of every batch.
const NODE_COUNT: u16 = 3;
const CONNECTION_COUNT: usize = 12;
const DISK_POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct TrimExperiment {
    /// The total number of entries to write to the two streams
    #[arg(long, value_name = "N", default_value_t = 5_000_000, value_parser = value_parser!(u64).range(1..=1_000_000_000))]
    entries: u64,

    /// The percentage of entries that are written to the retained stream
    #[arg(long, value_name = "PERCENT", default_value_t = 25, value_parser = value_parser!(u64).range(..100))]
    kept: u64,

    /// How long to poll disk usage after the trim, in seconds
    #[arg(long, value_name = "S", default_value = "60", value_parser = crate::bench::parse_seconds)]
    seconds: Duration,
}

impl TrimExperiment {
    pub async fn run(&self, binary: &Path) -> Result<()> {
        let cluster = Cluster::start(binary, NODE_COUNT, &[]).await?;
        let [retained_target, trimmed_target] =
            ["long-lived", "short-lived"].map(|it| build_resp_target(cluster.addresses(), it));
        let mut retained_producers = AppendOptions::from_key(&retained_target.key)
            .connect_producers(&retained_target, CONNECTION_COUNT)
            .await?;
        let mut trimmed_producers = AppendOptions::from_key(&trimmed_target.key)
            .connect_producers(&trimmed_target, CONNECTION_COUNT)
            .await?;
        let (mut retained_count, mut trimmed_count) = (0, 0);
        while retained_count + trimmed_count < self.entries {
            retained_count +=
                run_workers(&mut retained_producers, RunLimit::from_iterations(self.kept))
                    .await?
                    .entry_count;
            trimmed_count +=
                run_workers(&mut trimmed_producers, RunLimit::from_iterations(100 - self.kept))
                    .await?
                    .entry_count;
        }

        let (initial_usage, start_time) = (cluster.read_disk_bytes()?, Instant::now());
        let trim_command = format!("XTRIM {} MAXLEN 0", trimmed_target.key);
        let removed_count =
            trimmed_target.connect(0).await?.run_command(&trim_command).await?.as_integer()?;
        ensure!(
            u64::try_from(removed_count) == Ok(trimmed_count),
            "XTRIM removed {removed_count} of {trimmed_count} entries"
        );
        let [retained_bytes, trimmed_bytes] =
            [retained_count, trimmed_count].map(|it| it * VALUE_BYTES as u64);
        let mut reclaim_times = vec![None; initial_usage.len()];
        while start_time.elapsed() < self.seconds {
            sleep(DISK_POLL_INTERVAL).await;
            for ((reclaim_time, current_bytes), initial_bytes) in
                reclaim_times.iter_mut().zip(cluster.read_disk_bytes()?).zip(&initial_usage)
            {
                let is_reclaimed = current_bytes + trimmed_bytes / 10 * 9 <= *initial_bytes;
                *reclaim_time = is_reclaimed.then(|| reclaim_time.unwrap_or(start_time.elapsed()));
            }
        }

        let (mut stdout, retained_mib, trimmed_mib) =
            (io::stdout(), to_mib(retained_bytes), to_mib(trimmed_bytes));
        writeln!(
            stdout,
            "{retained_mib:.0} MiB of values retained, and {trimmed_mib:.0} MiB trimmed"
        )?;
        writeln!(stdout, "node  MiB before  MiB after    90% freed in")?;
        for (index, after_mib) in cluster.read_disk_bytes()?.into_iter().map(to_mib).enumerate() {
            let (id, before_mib) = (cluster.nodes[index].id, to_mib(initial_usage[index]));
            let reclaim_time = reclaim_times[index]
                .map_or("not yet".into(), |reclaim_time| format!("{reclaim_time:.0?}"));
            writeln!(stdout, "{id:>4}{before_mib:>12.0}{after_mib:>11.0}{reclaim_time:>16}")?;
        }

        producer::verify_entry_count(
            &retained_target,
            &AppendOptions::from_key(&retained_target.key),
            retained_count,
        )
        .await?;
        verify_read_order(&retained_target, retained_count).await
    }
}
