//! Stream and consumer group metrics, with limits on their number and on the collection time.

use std::time::Duration;

use braid_protocol::Key;
use braid_router::operations::OperationError;
use braid_router::{Error, GroupSummary, Router, StreamSummary};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use metrics::{counter, gauge};
use tokio::time::timeout;

use crate::names;

const MAX_STREAMS: usize = 1000;
const MAX_GROUPS: usize = 1000;
/// Limits the pages of the stream listing. Each page scans a bounded number of keys.
const MAX_PAGES: usize = 16;
const MAX_LABEL_BYTES: usize = 200;
/// Well below Prometheus's 10 s scrape timeout, so that an outage does not hide the other metrics.
const LISTING_TIMEOUT: Duration = Duration::from_secs(3);
/// The number of streams whose groups are listed concurrently, and so share a read barrier.
const MAX_CONCURRENT_LISTINGS: usize = 32;

#[derive(Default)]
pub struct StreamListing {
    streams: Vec<(Key, StreamSummary)>,
    groups: Vec<(Key, GroupSummary)>,
    has_hit_limit: bool,
    has_failed: bool,
}

impl StreamListing {
    /// Lists the streams that match `pattern`, and their groups. Keeps partial results on failure.
    pub async fn collect(router: &Router, pattern: Option<Bytes>) -> Self {
        let mut listing = Self::default();
        let listing_future = timeout(LISTING_TIMEOUT, async {
            listing.list_streams(router, pattern).await?;
            listing.list_groups(router).await
        });
        listing.has_failed = !matches!(listing_future.await, Ok(Ok(())));
        listing
    }

    async fn list_streams(
        &mut self,
        router: &Router,
        pattern: Option<Bytes>,
    ) -> Result<(), OperationError> {
        let databases = router.list_databases().await?;
        let mut extra_page_count = 0;
        for (db, _) in (0..).zip(databases).filter(|(_, database)| database.keys > 0) {
            let mut next = Some(0);
            while let Some(cursor) = next {
                let remaining_count = MAX_STREAMS - self.streams.len();
                let page =
                    router.list_streams(db, pattern.clone(), cursor, remaining_count + 1).await?;
                extra_page_count += usize::from(page.next_cursor.is_some());
                self.has_hit_limit =
                    page.items.len() > remaining_count || extra_page_count >= MAX_PAGES;
                let streams = page.items.into_iter().take(remaining_count);
                self.streams.extend(streams.map(|it| (Key::new(db, it.name.clone()), it)));
                if self.has_hit_limit {
                    return Ok(());
                }
                next = page.next_cursor;
            }
        }
        Ok(())
    }

    async fn list_groups(&mut self, router: &Router) -> Result<(), OperationError> {
        let (mut remaining_count, mut group_limits) = (MAX_GROUPS, Vec::<(Key, usize)>::new());
        for (key, stream) in &self.streams {
            let group_limit = remaining_count.min(stream.group_count as usize);
            self.has_hit_limit |= group_limit < stream.group_count as usize;
            remaining_count -= group_limit;
            group_limits.extend((group_limit > 0).then(|| (key.clone(), group_limit)));
        }
        let pages = stream::iter(group_limits).map(|(key, group_limit)| async move {
            (router.list_groups(&key, None, group_limit).await, key)
        });
        let mut pages = pages.buffer_unordered(MAX_CONCURRENT_LISTINGS);
        while let Some((page, key)) = pages.next().await {
            match page {
                // The stream was deleted after it was listed.
                Err(Error::Rejected(_)) => {}
                page => self.groups.extend(page?.items.into_iter().map(|it| (key.clone(), it))),
            }
        }
        Ok(())
    }

    pub fn record_metrics(&self) {
        gauge!("braid_inventory_limit_hit").set(u8::from(self.has_hit_limit));
        gauge!("braid_inventory_failed").set(u8::from(self.has_failed));
        for (key, stream) in &self.streams {
            let labels = build_stream_labels(key);
            gauge!("braid_stream_entries", &labels).set(stream.length as f64);
            gauge!("braid_stream_bytes", &labels).set(stream.bytes as f64);
            counter!("braid_stream_added_entries_total", &labels).absolute(stream.entries_added);
        }
        for (key, group) in &self.groups {
            let mut labels = build_stream_labels(key);
            labels.push(("group", format_label(&group.name)));
            gauge!("braid_group_lag_entries", &labels).set(group.lag as f64);
            gauge!("braid_group_pending_entries", &labels).set(group.pending_count as f64);
            gauge!("braid_group_consumers", &labels).set(group.consumer_count as f64);
        }
        let inexact_lag_count = self.groups.iter().filter(|(_, group)| !group.is_lag_exact).count();
        gauge!("braid_inventory_unfinished_lags").set(inexact_lag_count as f64);
    }
}

fn build_stream_labels(key: &Key) -> Vec<(&'static str, String)> {
    vec![("db", key.db.to_string()), ("stream", format_label(&key.name))]
}

/// Truncates a `name` longer than `MAX_LABEL_BYTES`, and appends a digest to keep the label unique.
fn format_label(name: &Bytes) -> String {
    if name.len() <= MAX_LABEL_BYTES {
        return names::encode_name(name);
    }
    let digest = Key::new(0, name.clone()).digest().0;
    format!("{}%~{digest:016x}", names::encode_name(&name[..MAX_LABEL_BYTES]))
}
