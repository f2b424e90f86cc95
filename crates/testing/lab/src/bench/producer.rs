//! Producers that send pre-encoded XADD pipelines.

use std::cell::Cell;
use std::ops::RangeInclusive;
use std::rc::Rc;

use anyhow::{Result, ensure};
use braid_harness::Client;
use braid_harness::wire::{self, Token};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

use super::driver::{RunLimit, Target, Worker, run_workers};

/// Small enough to fit in the CPU cache. A pool exceeds this size only to cover every key.
const TARGET_POOL_BYTES: usize = 1 << 20;
const XLEN_PIPELINE_DEPTH: usize = 1000;
/// The default of `stream-node-max-entries`. `MAXLEN ~` removes only whole blocks of this size.
const MAX_BLOCK_ENTRIES: u64 = 100;

pub struct Producer {
    client: Client,
    pool: Rc<PipelinePool>,
}

struct PipelinePool {
    pipelines: Vec<Vec<u8>>,
    entries_per_pipeline: u64,
    replies_per_pipeline: usize,
    /// The index of the next pipeline to send, shared by all producers.
    next_index: Cell<usize>,
}

/// The `MAXLEN` option of an XADD.
#[derive(Clone, Copy, Debug)]
pub enum MaxLen {
    Approximate(u64),
    Exact(u64),
}

impl MaxLen {
    pub fn threshold(self) -> u64 {
        let (Self::Approximate(threshold) | Self::Exact(threshold)) = self;
        threshold
    }

    fn format_args(self) -> [String; 3] {
        let operator = if matches!(self, Self::Exact(_)) { "=" } else { "~" };
        ["MAXLEN".to_owned(), operator.to_owned(), self.threshold().to_string()]
    }

    /// Returns the valid lengths of a stream that has received `added_count` entries.
    fn get_allowed_lengths(self, added_count: u64) -> RangeInclusive<u64> {
        let max_excess = match self {
            Self::Approximate(threshold) => (threshold / 10).max(MAX_BLOCK_ENTRIES - 1),
            Self::Exact(_) => 0,
        };
        self.threshold().min(added_count)..=(self.threshold() + max_excess).min(added_count)
    }
}

/// The keys, pipeline depth and `MAXLEN` threshold of a producer's XADD commands.
pub struct AppendOptions<'a> {
    pub keys: &'a [String],
    pub pipeline_depth: u64,
    pub max_len: Option<MaxLen>,
    /// A key whose commands omit `max_len`.
    pub untrimmed_key: Option<&'a str>,
}

impl<'a> AppendOptions<'a> {
    /// Creates options for pipelines of 64 commands to `key`.
    pub fn from_key(key: &'a String) -> Self {
        Self::from_keys(std::slice::from_ref(key))
    }

    /// Creates options for pipelines of 64 commands to `keys`, in random order.
    pub fn from_keys(keys: &'a [String]) -> Self {
        Self { keys, pipeline_depth: 64, max_len: None, untrimmed_key: None }
    }

    pub async fn connect_producers(
        &self,
        target: &Target,
        connection_count: usize,
    ) -> Result<Vec<Producer>> {
        let pool = Rc::new(self.encode_pipelines(target));
        let mut producers = Vec::new();
        for index in 0..connection_count {
            producers.push(Producer { client: target.connect(index).await?, pool: pool.clone() });
        }
        Ok(producers)
    }

    fn encode_pipelines(&self, target: &Target) -> PipelinePool {
        let (mut rng, mut keys) = (StdRng::seed_from_u64(1), Vec::from_iter(self.keys));
        let trim_args = self.max_len.map(MaxLen::format_args);
        let (pipelines, next_index) = Default::default();
        let mut pool = PipelinePool {
            pipelines,
            entries_per_pipeline: self.pipeline_depth,
            replies_per_pipeline: 0,
            next_index,
        };
        let (mut pool_bytes, mut entry_count) = (0, 0);
        while pool_bytes < TARGET_POOL_BYTES || entry_count < keys.len() {
            let mut pipeline = Vec::new();
            for _ in 0..self.pipeline_depth {
                if entry_count % keys.len() == 0 {
                    keys.shuffle(&mut rng);
                }
                let (key, value) =
                    (keys[entry_count % keys.len()], target.generate_value(entry_count as u64));
                entry_count += 1;
                let mut args = vec!["XADD".as_bytes(), key.as_bytes()];
                if self.untrimmed_key != Some(key.as_str()) {
                    args.extend(trim_args.iter().flatten().map(String::as_bytes));
                }
                args.extend([b"*", b"f", value.as_bytes()]);
                wire::encode_command(&mut pipeline, &args);
            }
            pool.replies_per_pipeline =
                self.pipeline_depth as usize + target.append_wait(&mut pipeline);
            pool_bytes += pipeline.len();
            pool.pipelines.push(pipeline);
        }
        pool
    }
}

impl Worker for Producer {
    async fn run_iteration(&mut self) -> Result<u64> {
        let PipelinePool { pipelines, entries_per_pipeline, replies_per_pipeline, next_index } =
            &*self.pool;
        let pipeline_index = next_index.replace((next_index.get() + 1) % pipelines.len());
        self.client.send_encoded_commands(&pipelines[pipeline_index]).await?;
        read_append_replies(&mut self.client, *replies_per_pipeline, *entries_per_pipeline).await
    }
}

/// Reads `reply_count` replies, and verifies that they contain `expected_count` entry IDs.
pub async fn read_append_replies(
    client: &mut Client,
    reply_count: usize,
    expected_count: u64,
) -> Result<u64> {
    let mut id_count = 0;
    client
        .scan_replies(reply_count, |token| id_count += u64::from(matches!(token, Token::Blob(..))))
        .await?;
    ensure!(id_count == expected_count, "{expected_count} XADDs returned {id_count} IDs");
    Ok(id_count)
}

/// Appends at least `min_entries` entries to `target.key` with 50 connections and a pipeline depth
/// of 64. Returns the number appended.
pub async fn fill_stream(target: &Target, min_entries: u64) -> Result<u64> {
    let options = AppendOptions::from_key(&target.key);
    let limit = RunLimit::from_iterations(min_entries.div_ceil(options.pipeline_depth));
    Ok(run_workers(&mut options.connect_producers(target, 50).await?, limit).await?.entry_count)
}

/// Verifies that the streams received `added_count` entries in total and respect `max_len`.
pub async fn verify_entry_count(
    target: &Target,
    options: &AppendOptions<'_>,
    added_count: u64,
) -> Result<()> {
    let mut client = target.connect(0).await?;
    let (mut lengths, mut actual_count) = (Vec::new(), 0);
    for keys in options.keys.chunks(XLEN_PIPELINE_DEPTH) {
        let commands: Vec<_> = keys.iter().map(|key| vec!["XLEN", key]).collect();
        for reply in client.send_pipeline(&commands).await? {
            lengths.push(u64::try_from(reply.as_integer()?)?);
        }
    }
    for (key, len) in options.keys.iter().zip(lengths) {
        let Some(max_len) = options.max_len.filter(|_| len > 0) else {
            actual_count += len;
            continue;
        };
        let info = client.run_command(&format!("XINFO STREAM {key}")).await?;
        let entries_added = u64::try_from(info.get_field("entries-added")?.as_integer()?)?;
        ensure!(
            max_len.get_allowed_lengths(entries_added).contains(&len),
            "{key} has {len} of {entries_added} entries under {}",
            max_len.format_args().join(" ")
        );
        actual_count += entries_added;
    }
    ensure!(
        actual_count == added_count,
        "{added_count} entries were acknowledged, but the server reports {actual_count}"
    );
    Ok(())
}
