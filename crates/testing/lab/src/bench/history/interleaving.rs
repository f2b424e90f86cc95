//! Writes one stream's entries at random positions among the entries of other streams.

use anyhow::{Result, ensure};

use crate::bench::driver::{RunLimit, Target, run_workers};
use crate::bench::producer::{self, AppendOptions, MaxLen};

/// Few connections, so that a node seldom merges enough entries of one stream for its own batch.
const CONNECTION_COUNT: usize = 8;

pub struct Interleaving {
    pub other_keys: Vec<String>,
    /// The approximate number of writes to all streams per entry of the measured stream.
    writes_per_entry: usize,
    /// Applies only to the other streams.
    max_len: Option<MaxLen>,
}

impl Interleaving {
    pub fn new(
        other_stream_count: usize,
        writes_per_entry: usize,
        max_len: Option<MaxLen>,
    ) -> Self {
        let other_keys = (0..other_stream_count).map(|index| format!("other:{index}")).collect();
        Self { other_keys, writes_per_entry, max_len }
    }

    /// Appends about `entry_count` entries to `target.key`, or more if that is needed to write to
    /// every other stream. Returns the length of `target.key`.
    pub async fn write_streams(&self, target: &Target, entry_count: u64) -> Result<u64> {
        // A key's share of the writes equals its share of `keys`.
        let repeat_count = self.other_keys.len().div_ceil(self.writes_per_entry - 1);
        let mut keys = self.other_keys.clone();
        keys.extend(std::iter::repeat_n(target.key.clone(), repeat_count));
        let options = AppendOptions {
            max_len: self.max_len,
            untrimmed_key: Some(&target.key),
            ..AppendOptions::from_keys(&keys)
        };
        let write_count = entry_count.div_ceil(repeat_count as u64) * keys.len() as u64;
        let limit = RunLimit::from_iterations(write_count.div_ceil(options.pipeline_depth));
        let mut producers = options.connect_producers(target, CONNECTION_COUNT).await?;
        let added_count = run_workers(&mut producers, limit).await?.entry_count;

        let reply = target.connect(0).await?.run_command(&format!("XLEN {}", target.key)).await?;
        let len = u64::try_from(reply.as_integer()?)?;
        ensure!(
            (1..added_count).contains(&len),
            "{} has {len} of {added_count} entries",
            target.key
        );
        let other_options = AppendOptions { keys: &self.other_keys, ..options };
        producer::verify_entry_count(target, &other_options, added_count - len).await.map(|()| len)
    }
}
