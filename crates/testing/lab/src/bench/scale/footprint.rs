//! Measures one node's disk usage, memory and restart time at increasing entry counts. The node is
//! killed immediately after the last write of each step is acknowledged.

use std::cell::Cell;
use std::io::{self, Write};
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use braid_harness::usage::{measure_disk_bytes, to_mib};
use braid_harness::{Client, Cluster, Node, wait_until, wire};
use clap::{Args, ValueEnum, value_parser};

use super::{VALUE_BYTES, build_resp_target};
use crate::bench::driver::{RunLimit, Target, Worker, run_workers};
use crate::bench::producer;

/// The number of streams per pipeline, each of which receives one entry.
const STREAMS_PER_PIPELINE: u64 = 100;

#[derive(Args)]
pub struct FootprintExperiment {
    /// The write pattern
    shape: WritePattern,

    /// The entry counts at which to measure [default: depends on SHAPE]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = value_parser!(u64).range(1..=10_000_000_000))]
    entries: Vec<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum WritePattern {
    /// One stream, in large batches: 20 and 100 million entries
    Batched,
    /// 100 streams, with one batch per entry: 1 and 5 million entries
    Unbatched,
    /// One stream per entry: 200,000 and 1 million entries
    Streams,
}

impl WritePattern {
    fn default_entry_counts(self) -> &'static [u64] {
        match self {
            Self::Batched => &[20_000_000, 100_000_000],
            Self::Unbatched => &[1_000_000, 5_000_000],
            Self::Streams => &[200_000, 1_000_000],
        }
    }

    /// The number of streams over which `entry_count` entries are distributed round-robin.
    fn stream_count(self, entry_count: u64) -> u64 {
        match self {
            Self::Batched => 1,
            Self::Unbatched => STREAMS_PER_PIPELINE,
            Self::Streams => entry_count,
        }
    }

    /// Appends until `stored_count` reaches at least `target_count`. Returns the new count.
    async fn append_entries(
        self,
        target: &Target,
        stored_count: u64,
        target_count: u64,
    ) -> Result<u64> {
        let missing_count = target_count.saturating_sub(stored_count);
        if self == Self::Batched {
            return Ok(stored_count + producer::fill_stream(target, missing_count).await?);
        }
        let (next_index, iterations) =
            (Cell::new(stored_count), missing_count.div_ceil(STREAMS_PER_PIPELINE));
        let stream_count = self.stream_count(stored_count + iterations * STREAMS_PER_PIPELINE);
        // The router merges appends across connections only if each sent a single run of XADDs.
        let mut workers = Vec::new();
        for index in 0..16 {
            workers.push(MultiStreamProducer {
                client: target.connect(index).await?,
                next_index: &next_index,
                stream_count,
            });
        }
        Ok(stored_count
            + run_workers(&mut workers, RunLimit::from_iterations(iterations)).await?.entry_count)
    }
}

fn format_stream_key(stream_index: u64) -> String {
    format!("stream:{stream_index}")
}

struct MultiStreamProducer<'a> {
    client: Client,
    next_index: &'a Cell<u64>,
    stream_count: u64,
}

impl Worker for MultiStreamProducer<'_> {
    async fn run_iteration(&mut self) -> Result<u64> {
        let (first_index, mut pipeline) =
            (self.next_index.replace(self.next_index.get() + STREAMS_PER_PIPELINE), Vec::new());
        for entry_index in first_index..first_index + STREAMS_PER_PIPELINE {
            let key = format_stream_key(entry_index % self.stream_count);
            let value: &[u8] = &[b'v'; VALUE_BYTES];
            wire::encode_command(&mut pipeline, &[b"XADD", key.as_bytes(), b"*", b"f", value]);
        }
        self.client.send_encoded_commands(&pipeline).await?;
        producer::read_append_replies(
            &mut self.client,
            STREAMS_PER_PIPELINE as usize,
            STREAMS_PER_PIPELINE,
        )
        .await
    }
}

impl FootprintExperiment {
    pub async fn run(&self, binary: &Path) -> Result<()> {
        let mut cluster = Cluster::start(binary, 1, &[]).await?;
        let (target, mut stdout) =
            (build_resp_target(cluster.addresses(), &format_stream_key(0)), io::stdout());
        let (node, mut stored_count) = (&mut cluster.nodes[0], 0);
        writeln!(stdout, "    entries  disk MiB  peak MiB  restart s  peak MiB of the restart")?;
        for &target_count in
            if self.entries.is_empty() { self.shape.default_entry_counts() } else { &self.entries }
        {
            stored_count = self.shape.append_entries(&target, stored_count, target_count).await?;
            let peak_mib = to_mib(node.process_mut()?.read_peak_resident_bytes()?);
            node.kill()?;
            let disk_mib = to_mib(measure_disk_bytes(&node.data_dir)?);
            let start_time = Instant::now();
            node.start()?;
            self.verify_recovery(node, stored_count).await.with_context(|| node.read_log())?;
            let restart_seconds = start_time.elapsed().as_secs_f64();
            let restart_peak_mib = to_mib(node.process_mut()?.read_peak_resident_bytes()?);
            writeln!(
                stdout,
                "{stored_count:>11}{disk_mib:>10.0}{peak_mib:>10.0}{restart_seconds:>11.2}{restart_peak_mib:>25.0}"
            )?;
        }
        Ok(())
    }

    /// Waits until `node` accepts a write, and verifies its oldest and newest entries.
    async fn verify_recovery(&self, node: &mut Node, stored_count: u64) -> Result<()> {
        let connect_future = wait_until("the node to listen", async || {
            node.process_mut()?.check_running()?;
            Ok(node.connect().await.ok())
        });
        let (mut client, stream_count) =
            (connect_future.await?, self.shape.stream_count(stored_count));
        client.run_command("SET restarted yes").await?;
        for key in [0, stream_count - 1].map(format_stream_key) {
            // `XINFO STREAM` reads the first and the last entry.
            let info = client.run_command(&format!("XINFO STREAM {key}")).await?;
            let (length, expected_length) =
                (info.get_field("length")?.as_integer()?, stored_count / stream_count);
            ensure!(
                u64::try_from(length) == Ok(expected_length),
                "{key} has {length} entries, expected {expected_length}"
            );
            let extent_count = info.get_field("radix-tree-keys")?.as_integer()?;
            let has_expected_layout = self.shape == WritePattern::Batched || extent_count == length;
            ensure!(
                has_expected_layout,
                "{key} has {extent_count} extents, expected {length} (one per entry)"
            );
        }
        Ok(())
    }
}
