//! Paging workloads: each connection repeatedly reads a whole stream, one page at a time.

use anyhow::{Context, Result, ensure};
use braid_harness::{Client, DEFAULT_TIMEOUT};
use tokio::time::timeout;

use super::driver::{Target, Worker};
use super::ids::{IdCollector, OrderChecker};

const VERIFICATION_PAGE_SIZE: u64 = 1000;

/// An interface from which stream entries can be read.
pub trait EntrySource {
    /// Reads up to `requested_count` entries and records them in `order_checker`. Resumes after
    /// the last recorded ID, or starts a new pass if there is none.
    async fn read_entries(
        &mut self,
        order_checker: &mut OrderChecker,
        requested_count: u64,
    ) -> Result<()>;

    fn is_descending(&self) -> bool {
        false
    }
}

pub struct PageReader<S> {
    source: S,
    page_size: u64,
    page_count: u64,
    order_checker: OrderChecker,
}

impl<S: EntrySource> PageReader<S> {
    pub fn new(source: S, page_size: u64, page_count: u64) -> Self {
        let order_checker =
            OrderChecker { is_descending: source.is_descending(), ..OrderChecker::default() };
        Self { source, page_size, page_count, order_checker }
    }

    async fn read_page(&mut self) -> Result<u64> {
        if self.order_checker.count == self.page_size * self.page_count {
            (self.order_checker.last_id, self.order_checker.count) = (None, 0);
        }
        let target_count = self.order_checker.count + self.page_size;
        while self.order_checker.count < target_count {
            let previous_count = self.order_checker.count;
            self.source
                .read_entries(&mut self.order_checker, target_count - previous_count)
                .await?;
            let received_count = self.order_checker.count - previous_count;
            ensure!(
                (1..=target_count - previous_count).contains(&received_count),
                "unexpected page of {received_count} entries at offset {previous_count}"
            );
        }
        Ok(self.page_size)
    }
}

impl<S: EntrySource> Worker for PageReader<S> {
    async fn run_iteration(&mut self) -> Result<u64> {
        timeout(DEFAULT_TIMEOUT, self.read_page()).await.context("timed out waiting for a page")?
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReadCommand {
    Range,
    ReverseRange,
    Read,
}

/// Reads pages over RESP. A page with fewer entries than requested is an error.
pub struct RespSource<'a> {
    key: &'a str,
    command: ReadCommand,
    client: Client,
    ids: IdCollector,
}

impl<'a> RespSource<'a> {
    pub async fn connect(target: &'a Target, index: usize, command: ReadCommand) -> Result<Self> {
        Ok(Self {
            key: &target.key,
            command,
            client: target.connect(index).await?,
            ids: IdCollector::new(1),
        })
    }
}

impl EntrySource for RespSource<'_> {
    async fn read_entries(
        &mut self,
        order_checker: &mut OrderChecker,
        requested_count: u64,
    ) -> Result<()> {
        let (key, count, after_id) =
            (self.key, &*requested_count.to_string(), order_checker.format_last_id());
        let is_first_reverse_page = self.is_descending() && order_checker.last_id.is_none();
        let bound = &*if is_first_reverse_page { "+".to_owned() } else { format!("({after_id}") };
        self.client.queue_command(&match self.command {
            ReadCommand::Range => ["XRANGE", key, bound, "+", "COUNT", count],
            ReadCommand::ReverseRange => ["XREVRANGE", key, bound, "-", "COUNT", count],
            ReadCommand::Read => ["XREAD", "COUNT", count, "STREAMS", key, &after_id],
        });
        self.client.flush().await?;
        self.ids.reset(u8::from(self.command == ReadCommand::Read));
        self.client.scan_replies(1, |token| self.ids.visit_token(token)).await?;
        order_checker.record_range(self.ids.get_range(requested_count)?, requested_count)
    }

    fn is_descending(&self) -> bool {
        self.command == ReadCommand::ReverseRange
    }
}

/// Verifies that the stream has at least `entry_count` entries, and that their IDs ascend.
pub async fn verify_read_order(target: &Target, entry_count: u64) -> Result<()> {
    let mut source = RespSource::connect(target, 0, ReadCommand::Range).await?;
    verify_entries(&mut source, entry_count).await
}

async fn verify_entries(source: &mut impl EntrySource, entry_count: u64) -> Result<()> {
    let mut order_checker = OrderChecker::default();
    while order_checker.count < entry_count {
        let page_size = VERIFICATION_PAGE_SIZE.min(entry_count - order_checker.count);
        timeout(DEFAULT_TIMEOUT, source.read_entries(&mut order_checker, page_size))
            .await
            .context("timed out waiting for a page")??;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Yields one entry for each timestamp.
    struct FakeSource<I>(I);

    impl<I: Iterator<Item = u64>> EntrySource for FakeSource<I> {
        async fn read_entries(
            &mut self,
            order_checker: &mut OrderChecker,
            requested_count: u64,
        ) -> Result<()> {
            for _ in 0..requested_count {
                let ms = self.0.next().context("the page is short")?;
                order_checker.record_id(format!("{ms}-0").as_bytes())?;
            }
            Ok(())
        }
    }

    #[tokio::test]
    async fn verification_covers_last_partial_page() {
        verify_entries(&mut FakeSource(0..1001), 1001).await.unwrap();
        verify_entries(&mut FakeSource(0..1000), 1001).await.unwrap_err();
        verify_entries(&mut FakeSource((0..1000).chain([999])), 1001).await.unwrap_err();
    }
}
