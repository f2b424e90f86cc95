//! Serves `XREAD BLOCK` from feeds.
//!
//! Invariant: every reply, even an empty one, comes from a refresh that began after the read
//! arrived. A read that the windows cannot serve falls back to the home shard.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use braid_protocol::command::{Read, ReadFrom, Source};
use braid_protocol::reply::{ReplyRows, StreamRead, StreamReadResult};
use braid_protocol::{EntryId, Reply};
use smallvec::SmallVec;

use super::{FeedRegistration, Feeds, RefreshPriority};
use crate::response::{Entries, FeedSlice, Response};

pub(crate) struct FeedRead<'a> {
    feeds: &'a Feeds,
    read: &'a mut Read,
    /// One registration per source stream.
    registrations: SmallVec<FeedRegistration, 1>,
    is_blocked: bool,
}

impl<'a> FeedRead<'a> {
    /// Returns `None` if `read` uses a consumer group, or one of its streams has no feed.
    pub fn from_open_feeds(feeds: &'a Feeds, read: &'a mut Read) -> Option<Self> {
        Self::new(feeds, read, |source| match source.from {
            ReadFrom::After(_) | ReadFrom::End => feeds.register_if_open(&source.key),
            ReadFrom::LastEntry | ReadFrom::Undelivered => None,
        })
    }

    /// Opens the feeds for a read without a consumer group that was empty at the home shard.
    pub fn open_feeds(feeds: &'a Arc<Feeds>, read: &'a mut Read) -> Option<Self> {
        let mut feed_read = Self::new(feeds, read, |source| match source.from {
            ReadFrom::After(after) => Some(feeds.open_feed(&source.key, after)),
            _ => None,
        })?;
        feed_read.mark_blocked();
        Some(feed_read)
    }

    fn new(
        feeds: &'a Feeds,
        read: &'a mut Read,
        register: impl Fn(&Source) -> Option<FeedRegistration>,
    ) -> Option<Self> {
        read.reader.is_none().then_some(())?;
        let registrations = read.sources.iter().map(register).collect::<Option<_>>()?;
        Some(Self { feeds, read, registrations, is_blocked: false })
    }

    /// Whether the read is known to have returned no entries.
    pub fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    /// Resolves to the entries, or to `None` if the read must be sent to the home shard.
    pub fn poll(&mut self, cx: &Context<'_>) -> Poll<Option<Response>> {
        let max_entries = self.read.count.map_or(usize::MAX, |count| count as usize);
        let (mut is_fresh, mut is_urgent) = (true, false);
        let (mut slices, mut entry_counts) = (Vec::<FeedSlice>::new(), SmallVec::<u64, 1>::new());
        for (registration, source) in self.registrations.iter().zip(&mut self.read.sources) {
            let feed_state = registration.lock_and_register_waker(cx);
            is_fresh &= registration.is_fresh(&feed_state);
            if source.from == ReadFrom::End
                && registration.is_fresh(&feed_state)
                && !feed_state.is_wrong_type
            {
                source.from = ReadFrom::After(feed_state.tail_info.last_generated);
            }
            match source.from {
                _ if feed_state.is_wrong_type => return Poll::Ready(None),
                ReadFrom::After(after) if after < feed_state.window.floor => {
                    return Poll::Ready(None);
                }
                ReadFrom::After(after) if is_fresh => {
                    let previous_slice_count = slices.len();
                    slices.extend(feed_state.window.iter_slices_after(after, max_entries));
                    entry_counts.push(
                        slices[previous_slice_count..].iter().map(FeedSlice::entry_count).sum(),
                    );
                    is_urgent |= slices.len() > previous_slice_count;
                }
                ReadFrom::After(after) => is_urgent |= feed_state.window.has_entries_after(after),
                _ => is_urgent = true,
            }
        }
        if !is_fresh {
            let priority =
                if is_urgent { RefreshPriority::Immediate } else { RefreshPriority::Deferred };
            self.registrations
                .iter()
                .for_each(|registration| registration.request_refresh(priority));
        } else if slices.is_empty() {
            self.mark_blocked();
        } else {
            return Poll::Ready(Some(Response {
                feed_slices: slices,
                ..self.build_response(entry_counts)
            }));
        }
        Poll::Pending
    }

    pub fn build_empty_response(&self) -> Response {
        self.build_response(std::iter::repeat(0))
    }

    fn build_response(&self, entry_counts: impl IntoIterator<Item = u64>) -> Response {
        let streams = self.read.sources.iter().zip(entry_counts).map(|(source, count)| {
            let after = if let ReadFrom::After(after) = source.from { after } else { EntryId::MIN };
            let result = match count {
                0 => StreamReadResult::Empty { after, retry_ms: None },
                _ => StreamReadResult::Rows(vec![ReplyRows::Entries(count)]),
            };
            StreamRead { name: source.key.name.clone(), result }
        });
        Response::new(Reply::Streams(streams.collect()), Entries::default())
    }

    fn mark_blocked(&mut self) {
        if !std::mem::replace(&mut self.is_blocked, true) {
            self.read.has_blocked = true;
            self.feeds.blocked_client_count.fetch_add(1, Relaxed);
            for registration in &self.registrations {
                registration.feed.state.lock().readers[registration.slot_index].is_blocked = true;
            }
        }
    }
}

impl Drop for FeedRead<'_> {
    fn drop(&mut self) {
        self.feeds.blocked_client_count.fetch_sub(self.is_blocked.into(), Relaxed);
    }
}
