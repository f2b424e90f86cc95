//! Reads pages from the log for a subscriber that is behind its feed's window.
//!
//! Each read costs a read barrier, so a subscriber reads several pages ahead. Invariant: it holds
//! those pages only with a reservation, and only for [`READ_AHEAD_TTL`], even if it has stalled.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use braid_protocol::command::{Tail, TailSelection};
use braid_protocol::reply::TailInfo;
use braid_protocol::{EntryId, Key};
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::subscriber::{MAX_PAGE_BYTES, MAX_PAGE_ENTRIES};
use super::tail::read_tail;
use super::{Feed, Feeds};
use crate::error::Error;
use crate::response::{Entries, Format};

/// The page count of a read grows by this factor while the subscriber consumes every page in time.
const GROWTH_FACTOR: usize = 4;
const MAX_READ_PAGES: usize = 32;
/// Also limits how long after its removal an entry can still be returned.
const READ_AHEAD_TTL: Duration = Duration::from_secs(1);

pub(super) struct EncodedPage {
    pub entries: Bytes,
    pub last_id: EntryId,
}

#[derive(Default)]
pub(super) struct CatchUp {
    /// The page limit of the previous read, or 0 if the next read must be for one page.
    previous_page_count: usize,
    /// The pages that were read ahead, and the task that owns them until they expire.
    read_ahead: Option<(Weak<ReadAhead>, AbortOnDropHandle<()>)>,
}

struct ReadAhead {
    pages: Mutex<VecDeque<EncodedPage>>,
    _reservation: OwnedSemaphorePermit,
}

impl CatchUp {
    /// Takes the next page that was read ahead, unless it has expired.
    pub fn take_page(&mut self) -> Option<EncodedPage> {
        let Some(read_ahead) = self.read_ahead.as_ref()?.0.upgrade() else {
            *self = Self::default();
            return None;
        };
        let mut pages = read_ahead.pages.lock();
        let page = pages.pop_front();
        if pages.is_empty() {
            self.read_ahead = None;
        }
        page
    }

    /// Reads the entries above `after`, and returns their first page. Cancel-safe.
    pub async fn read_pages(
        &mut self,
        feeds: &Feeds,
        feed: &Arc<Feed>,
        after: EntryId,
        format: &Format,
    ) -> Result<(TailInfo, Option<EncodedPage>), Error> {
        let page_count = (self.previous_page_count * GROWTH_FACTOR).clamp(1, MAX_READ_PAGES);
        let (executor, memory, shared_feed) =
            (feeds.executor.clone(), feeds.read_ahead_memory.clone(), feed.clone());
        let format = *format;
        // Spawned, so that a caller that stops polling does not hold a catch-up permit.
        let read_task = AbortOnDropHandle::new(tokio::spawn(async move {
            let _permit = shared_feed.catch_up_permits.acquire().await;
            let extra_bytes = ((page_count - 1) * MAX_PAGE_BYTES) as u32;
            let reservation = memory.try_acquire_many_owned(extra_bytes).ok();
            let page_count = if reservation.is_some() { page_count } else { 1 };
            let tail = build_tail_query(after, page_count);
            let (info, entries) = read_tail(&executor, &shared_feed.key, tail).await.0?;
            let mut pages = encode_pages(&entries, &shared_feed.key, &format, page_count);
            let first_page = pages.pop_front();
            let read_ahead = reservation.filter(|_| !pages.is_empty()).map(|_reservation| {
                let owner = Arc::new(ReadAhead { pages: Mutex::new(pages), _reservation });
                let read_ahead = Arc::downgrade(&owner);
                let expiry_task = tokio::spawn(async move {
                    sleep(READ_AHEAD_TTL).await;
                    drop(owner);
                });
                (read_ahead, AbortOnDropHandle::new(expiry_task))
            });
            Ok::<_, Error>((info, first_page, Self { previous_page_count: page_count, read_ahead }))
        }));
        let (info, first_page, next_state) =
            read_task.await.map_err(|_| Error::from_unexpected_reply())??;
        *self = next_state;
        Ok((info, first_page))
    }
}

/// Selects the entries above `after` that are likely to fit in `page_count` pages once encoded.
fn build_tail_query(after: EntryId, page_count: usize) -> Tail {
    let max_bytes = (page_count * MAX_PAGE_BYTES / 2).max(MAX_PAGE_BYTES) as u64;
    let count = (page_count * MAX_PAGE_ENTRIES / 4).max(MAX_PAGE_ENTRIES) as u64;
    Tail { after, selection: TailSelection::Oldest, count, max_bytes }
}

/// Encodes a prefix of `entries`. The pages after the first use at most `page_count - 1` times
/// [`MAX_PAGE_BYTES`] in total. An entry above that size is alone in its page.
fn encode_pages(
    entries: &Entries,
    key: &Key,
    format: &Format,
    page_count: usize,
) -> VecDeque<EncodedPage> {
    let mut pages: Vec<(Vec<u8>, EntryId)> = Vec::new();
    let (mut entry, mut free_bytes) = (Vec::new(), (page_count - 1) * MAX_PAGE_BYTES);
    for (id, fields) in entries.iter() {
        entry.clear();
        (format.encode_entry)(&mut entry, key, id, fields);
        if let Some((page, last_id)) = pages.last_mut()
            && page.len() + entry.len() <= MAX_PAGE_BYTES
        {
            page.extend_from_slice(&entry);
            *last_id = id;
            continue;
        }
        let capacity = entry.len().max(MAX_PAGE_BYTES);
        if !pages.is_empty() {
            let Some(remaining_bytes) = free_bytes.checked_sub(capacity) else { break };
            free_bytes = remaining_bytes;
        }
        let mut page = Vec::with_capacity(capacity);
        page.extend_from_slice(&entry);
        pages.push((page, id));
    }
    pages.into_iter().map(|(page, last_id)| EncodedPage { entries: page.into(), last_id }).collect()
}

#[cfg(test)]
mod tests {
    use braid_protocol::{
        BatchBuilder, BatchName, BatchSlice, EntryPlacement, Extent, LogIndex, ShardId,
    };

    use super::*;
    use crate::response::Protocol;

    /// Returns the size and last sequence number of each page. Entry `n` has ID `0-n`.
    fn list_pages(entry_sizes_kib: &[usize], page_count: usize) -> Vec<(usize, u64)> {
        let mut builder = BatchBuilder::default();
        for size_kib in entry_sizes_kib {
            builder.push([&[][..], &vec![b'x'; size_kib << 10]].into_iter());
        }
        let batch = BatchName { shard: ShardId(0), index: LogIndex(1), ordinal: 0 };
        let count = entry_sizes_kib.len() as u32;
        let slice = BatchSlice { partition: 0, batch, start: 0, count, size_bytes: 0 };
        let extent = Extent { first: EntryId::MIN, placement: EntryPlacement::from_slice(slice) };
        let entries = Entries::from_extents(&[extent], vec![(builder.finish(), 0)], false);
        let format = Format {
            protocol: Protocol::Events,
            encode_entry: |out, _, _, fields| out.extend(fields.flatten()),
        };
        let pages = encode_pages(&entries, &Key::new(0, "s"), &format, page_count);
        pages.iter().map(|page| (page.entries.len() >> 10, page.last_id.seq)).collect()
    }

    #[test]
    fn pages_after_first_fit_in_reservation() {
        assert_eq!(list_pages(&[], 4), []);
        assert_eq!(list_pages(&[16, 16, 1], 1), [(32, 1)]);
        assert_eq!(list_pages(&[100, 1], 1), [(100, 0)]);
        assert_eq!(list_pages(&[20, 20, 10, 20, 20], 3), [(20, 0), (30, 2), (20, 3)]);
        assert_eq!(list_pages(&[1, 64, 1, 40, 1], 4), [(1, 0), (64, 1), (1, 2)]);
    }
}
