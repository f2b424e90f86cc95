//! Writes the data for a large command, in a layout that cannot be stored as runs of items.

use anyhow::{Result, ensure};
use braid_harness::Client;

use crate::bench::driver::{RunLimit, Target, Worker, run_workers};
use crate::bench::ids::IdCollector;
use crate::bench::template_worker::ExpectedReply::Equals;
use crate::bench::template_worker::{Step, WorkloadTemplate};
use crate::bench::templates::WRITE_DEFAULTS;

/// Every item count must be a multiple of this value.
pub const ITEMS_PER_PIPELINE: u64 = 1000;

#[derive(Clone, Copy)]
pub enum Dataset {
    /// Entries with the IDs `1-0`, `2-0` and so on, of which no two are consecutive.
    Stream,
    /// A `Stream` of twice the length. Every second entry is pending for consumer `c` of group `g`.
    PendingList,
    List,
    SortedSet,
    /// Strings with the keys `1`, `2` and so on.
    Keys,
}

impl Dataset {
    pub fn description(self) -> &'static str {
        match self {
            Self::Stream => "a stream",
            Self::PendingList => "a consumer's pending entries",
            Self::List => "a list",
            Self::SortedSet => "a sorted set",
            Self::Keys => "one string key per item",
        }
    }

    /// Writes `item_count` items on one connection, with one command per item.
    pub async fn write_items(self, target: &Target, item_count: u64) -> Result<()> {
        let phases: &[&[Step]] = match self {
            Self::Stream | Self::PendingList => &[&[Step("XADD KEY ID f VALUE", Equals("ID"))]],
            Self::List => &[&[Step("RPUSH KEY VALUE", Equals("N"))]],
            Self::SortedSet => &[&[Step("ZADD KEY N N", Equals("1"))]],
            Self::Keys => &[&[Step("SET N VALUE", Equals("OK"))]],
        };
        let template =
            WorkloadTemplate { phases, repeat_count: ITEMS_PER_PIPELINE, ..WRITE_DEFAULTS };
        let mut writer = [template.connect_worker(target, 0, [""; 2]).await?];
        let limit = RunLimit::from_iterations(item_count / ITEMS_PER_PIPELINE);
        run_workers(&mut writer, limit).await?;
        if matches!(self, Self::PendingList) {
            run_workers(&mut writer, limit).await?;
            let (key, mut client) = (&target.key, target.connect(0).await?);
            client.run_command(&format!("XGROUP CREATE {key} g 0")).await?;
            run_workers(&mut [AlternatingConsumer { key, client }], limit).await?;
        }
        Ok(())
    }
}

/// Reads a [`Dataset::Stream`], and acknowledges every second entry.
struct AlternatingConsumer<'a> {
    key: &'a str,
    client: Client,
}

impl Worker for AlternatingConsumer<'_> {
    async fn run_iteration(&mut self) -> Result<u64> {
        let (key, read_count, mut ids) = (self.key, 2 * ITEMS_PER_PIPELINE, IdCollector::new(1));
        let line = format!("XREADGROUP GROUP g c COUNT {read_count} STREAMS {key} >");
        self.client.queue_command(&line.split(' ').collect::<Vec<_>>());
        self.client.flush().await?;
        ids.reset(1);
        self.client.scan_replies(1, |token| ids.visit_token(token)).await?;
        let ((first_ms, _), (last_ms, _)) = ids.get_range(read_count)?;
        let ack_ids: Vec<_> = (first_ms..=last_ms).step_by(2).map(|ms| format!("{ms}-0")).collect();
        let reply = self.client.run_command(&format!("XACK {key} g {}", ack_ids.join(" "))).await?;
        ensure!(
            reply.as_integer()? == ITEMS_PER_PIPELINE.cast_signed(),
            "XACK returned {reply:?}, expected {ITEMS_PER_PIPELINE}"
        );
        Ok(ITEMS_PER_PIPELINE)
    }
}
