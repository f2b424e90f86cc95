//! A feed's task: schedules reads from the home shard, and publishes their results.
//!
//! The interval between refreshes grows with the reader count, as does the time to serve the
//! readers. So more readers add no load to the home shard, and get more entries per socket write.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use braid_protocol::command::{Tail, TailSelection};
use braid_protocol::reply::TailInfo;
use braid_protocol::{EntryId, Key};
use tokio::time::{Instant, sleep, sleep_until};

use super::tail::read_tail;
use super::window::MAX_WINDOW_BYTES;
use super::{Feed, FeedState, Feeds, RefreshPriority};
use crate::blocking::Waiter;
use crate::error::Error;
use crate::pipeline::PipelineExecutor;
use crate::response::Chunk;
use crate::shard_client::ObservedIndexes;
use crate::timeout::RETRY_DELAY;

/// The entry limit of one refresh. Readers that miss older entries read them from the log.
const MAX_REFRESH_ENTRIES: u64 = 16 << 10;
/// How long a feed outlives its last reader, which may be about to read again.
const FEED_IDLE_TIMEOUT: Duration = Duration::from_secs(2);

impl RefreshPriority {
    /// The minimum time between the last refresh and one with this priority.
    fn compute_refresh_interval(self, reader_count: usize) -> Duration {
        let micros = match self {
            // Timers have millisecond resolution, so fewer than 1000 readers get no delay.
            Self::Immediate => (reader_count as u64 / 1000 * 1000).min(50_000),
            Self::Deferred => (5_000 + 50 * reader_count as u64).min(250_000),
            Self::None => return FEED_IDLE_TIMEOUT,
        };
        Duration::from_micros(micros)
    }
}

pub(super) async fn run_refresh_loop(feeds: Arc<Feeds>, feed: Arc<Feed>, after: EntryId) {
    let mut refresher = Refresher {
        executor: &feeds.executor,
        observed_indexes: ObservedIndexes::new(),
        cursor: after,
        last_info: None,
        epoch: 0,
    };
    let (mut waiter, mut last_refresh_at, mut is_stale) = (None::<Waiter>, Instant::now(), false);
    loop {
        let (priority, reader_count) = {
            let feed_state = feed.state.lock();
            let has_readers = feed_state.refresh_priority > RefreshPriority::None
                || !feed_state.readers.is_empty();
            (
                if is_stale && has_readers {
                    RefreshPriority::Immediate
                } else {
                    feed_state.refresh_priority
                },
                feed_state.readers.len(),
            )
        };
        let next_refresh_at = last_refresh_at + priority.compute_refresh_interval(reader_count);
        if Instant::now() < next_refresh_at {
            tokio::select! {
                biased;
                () = feed.refresh_requested.notified() => {}
                () = wait_for_notification(waiter.as_ref()), if !is_stale => is_stale = true,
                () = sleep_until(next_refresh_at) => {}
            }
            continue;
        }
        last_refresh_at = Instant::now();
        let is_unused = |_: &Key, feed: &Arc<Feed>| feed.state.lock().readers.is_empty();
        if priority > RefreshPriority::None {
            is_stale = refresher.refresh(&feed).await.is_err();
            let observed_indexes = &refresher.observed_indexes;
            match &waiter {
                _ if is_stale => sleep(RETRY_DELAY).await,
                Some(waiter) => waiter.record_empty_result(observed_indexes),
                None => waiter = Some(feeds.waiters.register_feed(&feed.key, observed_indexes)),
            }
        } else if feeds.by_key.remove_if(&feed.key, is_unused).is_some() {
            return;
        }
    }
}

async fn wait_for_notification(waiter: Option<&Waiter>) {
    match waiter {
        Some(waiter) => waiter.wait_until_ready().await,
        None => std::future::pending().await,
    }
}

struct Refresher<'a> {
    executor: &'a PipelineExecutor,
    /// The log index at which the last read ran.
    observed_indexes: ObservedIndexes,
    /// The window is complete up to this ID.
    cursor: EntryId,
    /// The stream's metadata at the last refresh, which identifies the stream in the window.
    last_info: Option<TailInfo>,
    /// The home shard's log epoch at the last refresh. A later epoch may lack the window's entries.
    epoch: u64,
}

impl Refresher<'_> {
    async fn refresh(&mut self, feed: &Feed) -> Result<(), Error> {
        let refresh_number = {
            let mut feed_state = feed.state.lock();
            (feed_state.last_started_refresh, feed_state.refresh_priority) =
                (feed_state.last_started_refresh + 1, RefreshPriority::None);
            feed_state.last_started_refresh
        };
        let (info, chunk, is_wrong_type) = loop {
            let (count, max_bytes) = (MAX_REFRESH_ENTRIES, MAX_WINDOW_BYTES as u64);
            let tail =
                Tail { after: self.cursor, selection: TailSelection::Newest, count, max_bytes };
            let (result, observed_indexes) = read_tail(self.executor, &feed.key, tail).await;
            self.observed_indexes = observed_indexes;
            let (info, chunk, is_wrong_type) = match result {
                Ok((info, entries)) => (info, Chunk::new(&feed.key, entries), false),
                Err(Error::Rejected(_)) => (TailInfo::default(), None, true),
                Err(error) => return Err(error),
            };
            // If the key holds a different stream or its IDs were rewound, `cursor` is invalid.
            let epoch =
                self.observed_indexes.first().map_or(self.epoch, |(_, index)| index.epoch());
            let is_log_rebuilt = std::mem::replace(&mut self.epoch, epoch) != epoch;
            let is_lineage_changed = self
                .last_info
                .take_if(|previous_info| is_log_rebuilt || previous_info.lineage != info.lineage)
                .is_some();
            if !is_lineage_changed || std::mem::take(&mut self.cursor) == EntryId::MIN {
                break (info, chunk, is_wrong_type);
            }
        };
        let mut feed_state = feed.state.lock();
        let has_changes = self.last_info.is_none() || info.last_generated != self.cursor;
        let has_changes = has_changes || is_wrong_type != feed_state.is_wrong_type;
        if self.last_info.is_none() || info.start > self.cursor {
            feed_state.window.reset(info.start.min(info.last_generated));
        } else {
            feed_state.window.raise_floor(info.removed_through.min(self.cursor));
        }
        chunk.into_iter().for_each(|chunk| feed_state.window.push(chunk));
        (self.cursor, self.last_info) = (info.last_generated, Some(info));
        (feed_state.tail_info, feed_state.is_wrong_type, feed_state.last_finished_refresh) =
            (info, is_wrong_type, refresh_number);
        let wakers = take_wakers(&mut feed_state, has_changes);
        drop(feed_state);
        wakers.into_iter().for_each(Waker::wake);
        Ok(())
    }
}

fn take_wakers(feed_state: &mut FeedState, has_changes: bool) -> Vec<Waker> {
    let ready_slots =
        feed_state.readers.iter_mut().filter(|(_, slot)| has_changes || slot.is_awaiting_refresh);
    ready_slots.filter_map(|(_, slot)| slot.waker.take()).collect()
}
