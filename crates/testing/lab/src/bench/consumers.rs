//! Consumer group workers. A reply with fewer than `COUNT` entries is an error, unless the group
//! is `ORDERED` or the stream is written concurrently.

use std::cell::RefCell;

use anyhow::{Context, Result, ensure};
use braid_harness::Client;
use braid_harness::wire::{self, Token};

use super::driver::{Target, Worker};
use super::ids::{EntryId, IdCollector};
use super::keyed::{DeliveryTracker, KeyedEntryCollector};

pub const GROUP_NAME: &str = "workers";
/// The `BLOCK` timeout, used when no new entries exist or other consumers hold every key.
const BLOCK_TIMEOUT_MS: u32 = 20;

/// The `XREADGROUP` options shared by a group's consumers.
#[derive(Clone, Copy)]
pub struct ReadOptions<'a> {
    pub count: u64,
    /// The number of fields per entry.
    pub field_count: u8,
    /// If set, the group is `ORDERED`, and its deliveries are validated by this tracker.
    pub tracker: Option<&'a RefCell<DeliveryTracker>>,
    /// Whether the stream is written concurrently instead of being populated in advance.
    pub has_concurrent_writes: bool,
}

impl ReadOptions<'_> {
    pub const fn with_count(count: u64) -> Self {
        Self { count, field_count: 1, tracker: None, has_concurrent_writes: false }
    }
}

pub struct Consumer<'a> {
    target: &'a Target,
    client: Client,
    options: ReadOptions<'a>,
    read_command: Vec<u8>,
    ack_command: Vec<u8>,
    ids: IdCollector,
    /// The first and last ID of each delivery. Not recorded for an `ORDERED` group.
    delivered_ranges: Vec<(EntryId, EntryId)>,
}

impl<'a> Consumer<'a> {
    /// Creates the consumer group and connects `consumer_count` consumers.
    pub async fn create_group(
        target: &'a Target,
        consumer_count: usize,
        options: ReadOptions<'a>,
    ) -> Result<Vec<Self>> {
        let (key, mut client) = (&target.key, target.connect(0).await?);
        client.run_command(&format!("XGROUP CREATE {key} {GROUP_NAME} 0 MKSTREAM")).await?;
        let mut option_args = format!("COUNT {}", options.count);
        if options.tracker.is_some() {
            client.run_command(&format!("BRAID.GROUP {key} {GROUP_NAME} ORDERED yes")).await?;
        }
        if options.tracker.is_some() || options.has_concurrent_writes {
            option_args += &format!(" BLOCK {BLOCK_TIMEOUT_MS}");
        }
        let mut consumers = Vec::new();
        for index in 0..consumer_count {
            let line =
                format!("XREADGROUP GROUP {GROUP_NAME} c{index} {option_args} STREAMS {key} >");
            let mut read_command = Vec::new();
            wire::encode_command(&mut read_command, &line.split(' ').collect::<Vec<_>>());
            target.append_wait(&mut read_command);
            let (client, ids) =
                (target.connect(index).await?, IdCollector::new(options.field_count));
            consumers.push(Self {
                target,
                client,
                options,
                read_command,
                ack_command: vec![],
                ids,
                delivered_ranges: vec![],
            });
        }
        Ok(consumers)
    }

    /// Verifies that an unordered group delivered no entry twice, and that no entry is pending.
    pub async fn verify_no_duplicates(consumers: &[Self], target: &Target) -> Result<()> {
        let mut ranges: Vec<_> =
            consumers.iter().flat_map(|consumer| &consumer.delivered_ranges).collect();
        ranges.sort_unstable();
        let overlap = ranges.windows(2).find(|pair| pair[0].1 >= pair[1].0);
        ensure!(overlap.is_none(), "two deliveries overlap: {overlap:?}");
        let [pending_count] = get_group_counters(target, ["pending"]).await?;
        ensure!(pending_count == 0, "{pending_count} entries are still pending");
        Ok(())
    }

    /// Like `verify_no_duplicates`, and verifies that no entry of an untrimmed stream was skipped.
    pub async fn verify_deliveries(
        consumers: &[Self],
        target: &Target,
        stream_len: u64,
    ) -> Result<()> {
        Self::verify_no_duplicates(consumers, target).await?;
        let read_count: u64 = consumers
            .iter()
            .map(|consumer| consumer.options.count * consumer.delivered_ranges.len() as u64)
            .sum();
        let actual = get_group_counters(target, ["entries-read", "lag"]).await?;
        let expected = [read_count, stream_len - read_count];
        ensure!(
            actual == expected,
            "the group's entries-read and lag are {actual:?}, expected {expected:?}"
        );
        Ok(())
    }
}

/// Returns the given integer `fields` from a single `XINFO GROUPS` reply.
pub async fn get_group_counters<const N: usize>(
    target: &Target,
    fields: [&str; N],
) -> Result<[u64; N]> {
    let groups =
        target.connect(0).await?.run_command(&format!("XINFO GROUPS {}", target.key)).await?;
    let (info, mut counts) =
        (groups.as_array()?.first().context("XINFO GROUPS returned no group")?, [0; N]);
    for (count, field) in counts.iter_mut().zip(fields) {
        *count = info.get_field(field)?.as_integer()?.try_into()?;
    }
    Ok(counts)
}

impl Worker for Consumer<'_> {
    async fn run_iteration(&mut self) -> Result<u64> {
        let reply_count = 1 + usize::from(self.target.uses_wait);
        self.client.send_encoded_commands(&self.read_command).await?;
        self.ids.reset(1);
        if let Some(tracker) = self.options.tracker {
            let mut collector = KeyedEntryCollector::new(1);
            let visit = |token: Token| {
                self.ids.visit_token(token);
                collector.visit_token(token);
            };
            self.client.scan_replies(reply_count, visit).await?;
            let entries = collector.into_entries()?;
            tracker.borrow_mut().record_deliveries(&entries)?;
            // Yield, so that other consumers process their replies while these keys are pending.
            tokio::task::yield_now().await;
            tracker.borrow_mut().release_keys(&entries);
        } else {
            self.client.scan_replies(reply_count, |token| self.ids.visit_token(token)).await?;
            let expected_count = if self.options.has_concurrent_writes {
                self.ids.count
            } else {
                self.options.count
            };
            if expected_count > 0 {
                self.delivered_ranges.push(self.ids.get_range(expected_count)?);
            }
        }
        let count = self.ids.count;
        if count == 0 {
            return Ok(0);
        }

        wire::encode_header(&mut self.ack_command, b'*', 3 + count as usize);
        for arg in ["XACK", &self.target.key, GROUP_NAME] {
            wire::encode_bulk_string(&mut self.ack_command, arg.as_bytes());
        }
        self.ack_command.extend_from_slice(&self.ids.encoded);
        let mut is_acknowledged = false;
        let check_reply = |token: Token| {
            is_acknowledged =
                token == Token::Line(b':', itoa::Buffer::new().format(count).as_bytes());
        };
        self.target.send_writes(&mut self.client, &mut self.ack_command, 1, check_reply).await?;
        ensure!(is_acknowledged, "XACK did not return the expected count {count}");
        Ok(count)
    }
}
