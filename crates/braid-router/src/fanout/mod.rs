//! Fan-out to live readers. A feed is a node's one subscription to a stream, which they share.
//!
//! A feed keeps a window of the newest entries, and refreshes it with one linearizable read for all
//! readers. Invariant: as of the last refresh, the window held exactly the entries above its floor.

mod catch_up;
mod feed_read;
mod partition;
mod refresh;
mod subscriber;
mod tail;
mod window;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Waker};

use braid_protocol::reply::TailInfo;
use braid_protocol::{EntryId, Key};
use dashmap::DashMap;
use parking_lot::{Mutex, MutexGuard};
use slab::Slab;
use tokio::sync::{Notify, Semaphore};

pub(crate) use self::feed_read::FeedRead;
pub use self::partition::PartitionReader;
use self::refresh::run_refresh_loop;
pub use self::subscriber::{FeedSubscriber, Gap, Page, Start};
use self::window::{Window, WindowMemory};
use crate::blocking::Waiters;
use crate::pipeline::PipelineExecutor;

/// The maximum number of a feed's subscribers that may read from the log concurrently.
const MAX_CONCURRENT_CATCH_UPS: usize = 32;

pub(crate) struct Feeds {
    executor: Arc<PipelineExecutor>,
    waiters: Waiters,
    by_key: DashMap<Key, Arc<Feed>>,
    window_memory: Arc<WindowMemory>,
    /// One permit per byte of the pages that subscribers may read ahead.
    read_ahead_memory: Arc<Semaphore>,
    /// The number of clients whose `XREAD` is blocked on feeds.
    blocked_client_count: AtomicUsize,
}

struct Feed {
    key: Key,
    state: Mutex<FeedState>,
    /// Notifies the feed's task that [`FeedState::refresh_priority`] has risen.
    refresh_requested: Notify,
    catch_up_permits: Semaphore,
}

struct FeedState {
    window: Window,
    /// The home shard's reply to the last refresh.
    tail_info: TailInfo,
    /// The key held another type at the last refresh.
    is_wrong_type: bool,
    /// Refreshes are numbered from 1. These are the last one started and the last that succeeded.
    last_started_refresh: u64,
    last_finished_refresh: u64,
    refresh_priority: RefreshPriority,
    readers: Slab<ReaderSlot>,
}

/// How urgently readers need the next refresh to start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum RefreshPriority {
    None,
    /// The refresh only confirms that there are no new entries, so no reply waits for it.
    Deferred,
    Immediate,
}

#[derive(Default)]
struct ReaderSlot {
    waker: Option<Waker>,
    /// Wake the reader after any refresh, even one that finds no change.
    is_awaiting_refresh: bool,
    is_blocked: bool,
}

/// One reader's registration with a feed. Dropping it unregisters the reader.
struct FeedRegistration {
    feed: Arc<Feed>,
    slot_index: usize,
    /// The number of the last refresh that may have started before the reader registered.
    registered_at_refresh: u64,
}

impl Feeds {
    /// `capacity_bytes` limits the total size of the feeds' windows and the pages read ahead.
    pub fn new(executor: Arc<PipelineExecutor>, waiters: Waiters, capacity_bytes: usize) -> Self {
        let read_ahead_bytes = capacity_bytes / 4;
        Self {
            executor,
            waiters,
            by_key: DashMap::new(),
            window_memory: Arc::new(WindowMemory::new(capacity_bytes - read_ahead_bytes)),
            read_ahead_memory: Arc::new(Semaphore::new(read_ahead_bytes)),
            blocked_client_count: AtomicUsize::new(0),
        }
    }

    /// Returns the number of feeds and their total number of readers.
    pub fn count_feeds_and_readers(&self) -> (usize, usize) {
        let reader_count = self.by_key.iter().map(|feed| feed.state.lock().readers.len()).sum();
        (self.by_key.len(), reader_count)
    }

    pub fn blocked_client_count(&self) -> usize {
        self.blocked_client_count.load(Relaxed)
    }

    /// The keys on which an `XREAD` is blocked.
    pub fn list_blocked_keys(&self) -> Vec<Key> {
        let has_blocked_reader =
            |feed: &Feed| feed.state.lock().readers.iter().any(|(_, it)| it.is_blocked);
        self.by_key
            .iter()
            .filter(|feed| has_blocked_reader(feed))
            .map(|feed| feed.key.clone())
            .collect()
    }

    fn register_if_open(&self, key: &Key) -> Option<FeedRegistration> {
        // Registers under the map's lock, so that the feed cannot be removed concurrently.
        self.by_key.get(key).map(|feed| FeedRegistration::new(&feed))
    }

    /// Registers with the feed for `key`. A new feed starts with the entries above `after`.
    fn open_feed(self: &Arc<Self>, key: &Key, after: EntryId) -> FeedRegistration {
        let feed = self.by_key.entry(key.clone()).or_insert_with(|| {
            let feed_state = Mutex::new(FeedState {
                window: Window::new(self.window_memory.clone()),
                tail_info: TailInfo::default(),
                is_wrong_type: false,
                last_started_refresh: 0,
                last_finished_refresh: 0,
                refresh_priority: RefreshPriority::Immediate,
                readers: Slab::new(),
            });
            let (refresh_requested, catch_up_permits) =
                (Notify::new(), Semaphore::new(MAX_CONCURRENT_CATCH_UPS));
            let feed = Arc::new(Feed {
                key: key.clone(),
                state: feed_state,
                refresh_requested,
                catch_up_permits,
            });
            tokio::spawn(run_refresh_loop(self.clone(), feed.clone(), after));
            feed
        });
        FeedRegistration::new(&feed)
    }
}

impl FeedRegistration {
    fn new(feed: &Arc<Feed>) -> Self {
        let mut feed_state = feed.state.lock();
        Self {
            feed: feed.clone(),
            slot_index: feed_state.readers.insert(ReaderSlot::default()),
            registered_at_refresh: feed_state.last_started_refresh,
        }
    }

    /// Locks the feed's state, and registers the waker of `cx` for changes to it.
    fn lock_and_register_waker(&self, cx: &Context<'_>) -> MutexGuard<'_, FeedState> {
        let mut feed_state = self.feed.state.lock();
        let awaits_refresh = !self.is_fresh(&feed_state);
        let slot = &mut feed_state.readers[self.slot_index];
        slot.is_awaiting_refresh = awaits_refresh;
        slot.waker.get_or_insert_with(|| cx.waker().clone()).clone_from(cx.waker());
        feed_state
    }

    /// Whether `feed_state` comes from a read barrier that began after the reader registered.
    fn is_fresh(&self, feed_state: &FeedState) -> bool {
        feed_state.last_finished_refresh > self.registered_at_refresh
    }

    /// Requests the refresh that makes the feed fresh for this reader, unless it has started.
    fn request_refresh(&self, priority: RefreshPriority) {
        let mut feed_state = self.feed.state.lock();
        if feed_state.last_started_refresh == self.registered_at_refresh
            && feed_state.refresh_priority < priority
        {
            feed_state.refresh_priority = priority;
            self.feed.refresh_requested.notify_one();
        }
    }
}

impl Drop for FeedRegistration {
    fn drop(&mut self) {
        self.feed.state.lock().readers.remove(self.slot_index);
    }
}
