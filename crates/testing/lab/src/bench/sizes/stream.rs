//! A fixed-length stream whose entries are all pending, with a local copy of its entry IDs.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use braid_harness::{Client, Value, wire};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::probes::{Effect, ExpectedReply, Probe, Step};
use crate::bench::driver::Target;
use crate::bench::ids::{EntryId, parse_id};
use crate::bench::producer;

const CONSUMER_COUNT: u64 = 8;
/// The approximate number of entries that one `XREADGROUP` pipeline makes pending.
const ENTRIES_PER_PIPELINE: u64 = 5000;
/// The minimum number of entries on each side of a selected entry. Exceeds the probes' `COUNT`.
const MIN_NEIGHBOUR_COUNT: usize = 11;

pub struct PendingStream<'a> {
    target: &'a Target,
    client: Client,
    len: u64,
    /// The entry IDs in order. A deleted entry is `None`, which never occurs at either end.
    ids: VecDeque<Option<EntryId>>,
    rng: StdRng,
    iteration: u64,
}

impl<'a> PendingStream<'a> {
    pub async fn create(target: &'a Target, len: u64, delivery_size: u64) -> Result<Self> {
        producer::fill_stream(target, len).await?;
        let (mut client, key) = (target.connect(0).await?, &target.key);
        client.run_command(&format!("XTRIM {key} MAXLEN {len}")).await?;
        client.run_command(&format!("XGROUP CREATE {key} g 0")).await?;
        let mut ids = Vec::new();
        let mut read_indexes = (0..len.div_ceil(delivery_size)).peekable();
        while read_indexes.peek().is_some() {
            let build_read = |index: u64| {
                let consumer = index % CONSUMER_COUNT;
                let line =
                    format!("XREADGROUP GROUP g c{consumer} COUNT {delivery_size} STREAMS {key} >");
                line.split(' ').map(String::from).collect()
            };
            let pipeline =
                read_indexes.by_ref().take(ENTRIES_PER_PIPELINE.div_ceil(delivery_size) as usize);
            for reply in client.send_pipeline(&pipeline.map(build_read).collect::<Vec<_>>()).await?
            {
                collect_ids(&reply.into_result()?, &mut ids);
            }
        }
        ensure!(
            ids.len() as u64 == len,
            "the group received {} entries, expected {len}",
            ids.len()
        );
        let (ids, rng) = (ids.into_iter().map(Some).collect(), StdRng::seed_from_u64(1));
        Ok(Self { target, client, len, ids, rng, iteration: 0 })
    }

    /// Runs one iteration of `probe`, and returns the latency of its timed command.
    pub async fn measure_probe(&mut self, probe: &Probe) -> Result<Duration> {
        self.iteration += 1;
        let entry_index =
            if probe.effect == Effect::ReplaceOldest { 0 } else { self.select_random_index() };
        for step in probe.setup {
            self.run_step(step, entry_index, true).await?;
        }
        let latency =
            self.run_step(&probe.timed_step, entry_index, probe.effect != Effect::Read).await?;
        for step in probe.cleanup {
            self.run_step(step, entry_index, true).await?;
        }
        if matches!(probe.effect, Effect::ReplaceRandom | Effect::ReplaceOldest) {
            self.ids[entry_index] = None;
            while self.ids.pop_front_if(|id| id.is_none()).is_some() {}
        }
        Ok(latency)
    }

    fn select_random_index(&mut self) -> usize {
        loop {
            let entry_index = self.rng.random_range(0..self.ids.len());
            if self.ids[entry_index].is_some()
                && self.ids.range(..entry_index).flatten().nth(MIN_NEIGHBOUR_COUNT).is_some()
                && self.ids.range(entry_index..).flatten().nth(MIN_NEIGHBOUR_COUNT).is_some()
            {
                return entry_index;
            }
        }
    }

    async fn run_step(
        &mut self,
        Step(line, expected): &Step,
        entry_index: usize,
        is_write: bool,
    ) -> Result<Duration> {
        let args: Vec<_> =
            line.split(' ').map(|word| self.expand_placeholder(word, entry_index)).collect();
        let mut request = Vec::new();
        wire::encode_command(&mut request, &args);
        let wait_reply_count = if is_write { self.target.append_wait(&mut request) } else { 0 };

        let start = Instant::now();
        self.client.send_encoded_commands(&request).await?;
        let reply = self.client.read_raw_reply().await?;
        self.client.scan_replies(wait_reply_count, |_| ()).await?;
        let latency = start.elapsed();

        let (reply, mut ids) = (Value::parse(&reply)?, Vec::new());
        collect_ids(&reply, &mut ids);
        let is_expected = match expected {
            ExpectedReply::IdCount(count) => ids.len() == *count && !reply.is_error(),
            ExpectedReply::AtLeastOneId => !ids.is_empty(),
            ExpectedReply::Equals(expected_text) => {
                format!("{reply:?}") == self.expand_placeholder(expected_text, entry_index)
            }
        };
        ensure!(
            is_expected,
            "unexpected reply to {}: {:.300}",
            args.join(" "),
            format!("{reply:?}")
        );
        if args[0] == "XADD" {
            self.ids.push_back(ids.pop());
        }
        Ok(latency)
    }

    fn expand_placeholder(&self, word: &str, entry_index: usize) -> String {
        let format_id = |entry_index: usize| {
            self.ids[entry_index].map(|(ms, sequence)| format!("{ms}-{sequence}"))
        };
        match word {
            "KEY" => self.target.key.clone(),
            "ID" => format_id(entry_index).unwrap_or_default(),
            "LAST" => format_id(self.ids.len() - 1).unwrap_or_default(),
            "LEN" => self.len.to_string(),
            "ITERATION" => self.iteration.to_string(),
            _ => word.to_owned(),
        }
    }

    /// Verifies that the stream and its pending list both still have `len` entries.
    pub async fn verify_length(&mut self) -> Result<()> {
        let Self { target: Target { key, .. }, len, .. } = *self;
        let entry_count = self.client.run_command(&format!("XLEN {key}")).await?.as_integer()?;
        let summary = self.client.run_command(&format!("XPENDING {key} g")).await?;
        let pending_count =
            summary.as_array()?.first().context("XPENDING returned no count")?.as_integer()?;
        ensure!(
            [entry_count, pending_count] == [len.cast_signed(); 2],
            "{key} has {entry_count} entries and {pending_count} pending, expected {len} of each"
        );
        Ok(())
    }
}

fn collect_ids(reply: &Value, ids: &mut Vec<EntryId>) {
    match reply {
        Value::Bulk(bytes) => ids.extend(parse_id(bytes)),
        Value::Array(items) => items.iter().for_each(|item| collect_ids(item, ids)),
        _ => {}
    }
}
