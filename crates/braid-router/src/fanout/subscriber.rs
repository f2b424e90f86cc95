//! A subscriber to which a stream's entries are pushed as they are appended.
//!
//! It has a position and no queue. While the feed's window covers that position, it receives the
//! shared encoded bytes. Otherwise it reads from the log at its own rate.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use braid_protocol::command::{Tail, TailSelection};
use braid_protocol::{EntryId, Key};
use bytes::Bytes;
use smallvec::SmallVec;
use tokio::time::sleep;

use super::catch_up::{CatchUp, EncodedPage};
use super::tail::read_tail;
use super::{FeedRegistration, Feeds, RefreshPriority};
use crate::error::Error;
use crate::response::{FeedSlice, Format};
use crate::timeout::RETRY_DELAY;

/// The size limit of a page. A larger entry is alone in its page.
pub(super) const MAX_PAGE_BYTES: usize = 32 << 10;
pub(super) const MAX_PAGE_ENTRIES: usize = 1024;

/// The start position of a subscriber.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    After(EntryId),
    /// Starts with this many of the newest entries. With 0, only future entries are delivered.
    Last(u64),
}

/// The entries in `(after, through]` were trimmed before the subscriber received them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gap {
    pub after: EntryId,
    pub through: EntryId,
}

/// A gap, or entries, or a gap and the entries that follow it.
#[derive(Debug, Default)]
pub struct Page {
    pub gap: Option<Gap>,
    pub entries: Bytes,
}

pub struct FeedSubscriber {
    feeds: Arc<Feeds>,
    registration: FeedRegistration,
    catch_up: CatchUp,
    position: EntryId,
    /// Trims up to this ID need not be reported as a gap.
    reported_trim_id: EntryId,
}

type FeedSlices = SmallVec<FeedSlice, 2>;

impl FeedSubscriber {
    pub(crate) async fn start(feeds: &Arc<Feeds>, key: &Key, start: Start) -> Result<Self, Error> {
        let count = if let Start::Last(count) = start { count } else { 0 };
        let tail = Tail {
            after: EntryId::MIN,
            selection: TailSelection::PositionOnly,
            count,
            max_bytes: u64::MAX,
        };
        let (info, _) = read_tail(&feeds.executor, key, tail).await.0?;
        let (position, reported_trim_id) = match start {
            Start::After(after) => (after, after),
            Start::Last(0) => (info.last_generated, info.trimmed_through),
            Start::Last(_) => (info.start, info.trimmed_through),
        };
        let registration = feeds.open_feed(key, position);
        registration.request_refresh(RefreshPriority::Immediate);
        let (feeds, catch_up) = (feeds.clone(), CatchUp::default());
        Ok(Self { feeds, registration, catch_up, position, reported_trim_id })
    }

    /// The ID to resume after. It is at least the ID of the last entry returned.
    pub fn position(&self) -> EntryId {
        self.position
    }

    /// Waits for the next page, and retries during outages. Every call must pass the same
    /// `format`. Cancel-safe.
    pub async fn next_page(&mut self, format: &Format) -> Page {
        if let Some(EncodedPage { entries, last_id }) = self.catch_up.take_page() {
            self.position = last_id;
            return Page { gap: None, entries };
        }
        loop {
            if let Some((slices, trimmed_through)) = poll_fn(|cx| self.poll_window(cx)).await {
                self.catch_up = CatchUp::default();
                let gap = self.take_gap(trimmed_through);
                if gap.is_some() || !slices.is_empty() {
                    return Page { gap, entries: self.encode_page(slices, format) };
                }
            } else if let Some(page) = Box::pin(self.read_page_from_log(format)).await {
                return page;
            }
        }
    }

    /// Like [`Self::detect_gap`], but also records the trim as reported.
    fn take_gap(&mut self, through: EntryId) -> Option<Gap> {
        let gap = self.detect_gap(through);
        self.reported_trim_id = self.reported_trim_id.max(through);
        gap
    }

    fn detect_gap(&self, through: EntryId) -> Option<Gap> {
        (through > self.position.max(self.reported_trim_id))
            .then_some(Gap { after: self.position, through })
    }

    /// Returns the next entries and last trimmed ID, or `None` if the window is past `position`.
    fn poll_window(&self, cx: &Context<'_>) -> Poll<Option<(FeedSlices, EntryId)>> {
        let feed_state = self.registration.lock_and_register_waker(cx);
        let trimmed_through = feed_state.tail_info.trimmed_through;
        if !self.registration.is_fresh(&feed_state) {
            Poll::Pending
        } else if self.position < feed_state.window.floor {
            Poll::Ready(None)
        } else if feed_state.window.has_entries_after(self.position)
            || self.detect_gap(trimmed_through).is_some()
        {
            let slices =
                feed_state.window.iter_slices_after(self.position, MAX_PAGE_ENTRIES).collect();
            Poll::Ready(Some((slices, trimmed_through)))
        } else {
            Poll::Pending
        }
    }

    /// Reads the next page from the log. Returns `None` if the read should be retried.
    async fn read_page_from_log(&mut self, format: &Format) -> Option<Page> {
        let feed = self.registration.feed.clone();
        let read_result = self.catch_up.read_pages(&self.feeds, &feed, self.position, format).await;
        let (info, first_page) = match read_result {
            Ok(result) => result,
            Err(Error::Rejected(_)) => Default::default(),
            Err(_) => {
                sleep(RETRY_DELAY).await;
                return None;
            }
        };
        let gap = self.take_gap(info.trimmed_through);
        if let Some(EncodedPage { entries, last_id }) = first_page {
            self.position = last_id;
            return Some(Page { gap, entries });
        }
        if gap.is_none() {
            // The skipped entries were removed. If the window still appears ahead, it is stale.
            self.position = self.position.max(info.last_generated);
            self.registration.registered_at_refresh = feed.state.lock().last_started_refresh;
            self.registration.request_refresh(RefreshPriority::Immediate);
        }
        gap.map(|gap| Page { gap: Some(gap), entries: Bytes::new() })
    }

    /// Encodes one page from `slices`, and advances `position` past it.
    fn encode_page(&mut self, mut slices: FeedSlices, format: &Format) -> Bytes {
        let (mut bytes, mut slice_count) = (0, 0);
        for slice in &mut slices {
            let is_truncated = slice.truncate(format, MAX_PAGE_BYTES - bytes);
            (bytes, slice_count) = (bytes + slice.get_encoded_bytes(format).len(), slice_count + 1);
            self.position = slice.last_id();
            if is_truncated || bytes >= MAX_PAGE_BYTES {
                break;
            }
        }
        if let [only_slice] = &slices[..slice_count]
            && let Some(shared_bytes) = only_slice.get_shared_bytes(format)
        {
            return shared_bytes;
        }
        let mut page = Vec::with_capacity(bytes);
        slices[..slice_count]
            .iter()
            .for_each(|it| page.extend_from_slice(it.get_encoded_bytes(format)));
        page.into()
    }
}
