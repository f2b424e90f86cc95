//! Paginated listings of streams and their consumer groups.
//!
//! All requests go through a [`crate::Client`], so a listing shows only what its caller may read.
//! The home shards' work per page is bounded, regardless of the number and length of the streams.

mod lag_counter;

use braid_protocol::command::{GroupOp, Scan, StreamOp, ValueType};
use braid_protocol::{Command, EntryId, Key, Reply, compute_scan_position};
use bytes::Bytes;

use self::lag_counter::LagCounter;
pub(crate) use self::lag_counter::LagCounters;
use super::Router;
use super::cluster_admin::Partition;
use crate::error::Error;
use crate::request::Request;
use crate::response::{ReplyAccessors, take_last_result};

/// The maximum number of streams or groups in a page.
pub const MAX_PAGE_ITEMS: usize = 1000;
/// The maximum number of keys that a page of streams scans in each home shard.
const MAX_SCANNED_KEYS: u64 = 8192;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StreamSummary {
    pub name: Bytes,
    pub length: u64,
    /// The size of its entries in one replica.
    pub bytes: u64,
    pub entries_added: u64,
    /// The IDs of its first and last entries. `None` if the stream is empty.
    pub first_id: Option<EntryId>,
    pub last_id: Option<EntryId>,
    pub partitions: Vec<Partition>,
    pub group_count: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupSummary {
    pub name: Bytes,
    pub consumer_count: u64,
    pub pending_count: u64,
    pub last_delivered: EntryId,
    pub dead_letter: Option<Key>,
    /// The number of entries that have not yet been delivered to the group.
    pub lag: u64,
    /// If false, `lag` is a lower bound: the step limit was hit, and the next listing resumes.
    pub is_lag_exact: bool,
}

/// One page of items, and the cursor of the next page if there is one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing<T, Cursor> {
    pub items: Vec<T>,
    pub next_cursor: Option<Cursor>,
}

impl Router {
    /// Lists up to `count` streams whose names match the glob `pattern`, in `SCAN` order. `cursor`
    /// is 0 for the first page. If there are many other keys, a page may be short or empty and
    /// still have a next cursor.
    pub async fn list_streams(
        &self,
        db: u8,
        pattern: Option<Bytes>,
        cursor: u64,
        count: usize,
    ) -> Result<Listing<StreamSummary, u64>, Error> {
        let Listing { items: names, next_cursor } =
            self.scan_stream_names(db, pattern, cursor, count.clamp(1, MAX_PAGE_ITEMS)).await?;
        let keys: Vec<Key> = names.into_iter().map(|name| Key::new(db, name)).collect();
        let requests =
            keys.iter().map(|key| build_stream_request(key, StreamOp::Overview)).collect();
        let mut items: Vec<StreamSummary> = Vec::with_capacity(keys.len());
        for (key, result) in keys.iter().zip(self.create_client().run_pipeline(requests).await) {
            match result {
                // The stream was deleted or replaced after the scan.
                Err(Error::Rejected(_)) => {}
                result => items.push(self.build_stream_summary(key, result?.reply)?),
            }
        }
        Ok(Listing { items, next_cursor })
    }

    /// Fails with [`Error::Rejected`] if the stream does not exist.
    pub async fn get_stream_summary(&self, key: &Key) -> Result<StreamSummary, Error> {
        self.build_stream_summary(
            key,
            self.create_client()
                .run_request(build_stream_request(key, StreamOp::Overview))
                .await?
                .reply,
        )
    }

    /// Lists up to `count` of the stream's groups by name. Fails if the stream does not exist.
    pub async fn list_groups(
        &self,
        key: &Key,
        after: Option<Bytes>,
        count: usize,
    ) -> Result<Listing<GroupSummary, Bytes>, Error> {
        let op = StreamOp::GroupOverviews { after, count: count.clamp(1, MAX_PAGE_ITEMS) as u16 };
        self.build_group_summaries(key, build_stream_request(key, op)).await
    }

    /// Fails with [`Error::Rejected`] if the group does not exist.
    pub async fn get_group_summary(&self, key: &Key, group: Bytes) -> Result<GroupSummary, Error> {
        let command = Command::Group { key: key.clone(), group, op: GroupOp::Overview };
        take_last_result(self.build_group_summaries(key, Request::Command(command)).await?.items)
    }

    async fn build_group_summaries(
        &self,
        key: &Key,
        overview_request: Request,
    ) -> Result<Listing<GroupSummary, Bytes>, Error> {
        let mut client = self.create_client();
        let page = client.run_request(overview_request).await?.reply.try_into_group_overviews()?;
        let mut lag_counter =
            LagCounter::new(client, key, &self.shared.lag_counters, page.removals);
        let mut items: Vec<GroupSummary> = Vec::with_capacity(page.groups.len());
        for group in page.groups {
            let (counted_lag, is_lag_exact) = match group.uncounted_from {
                Some(low) => lag_counter.count_lag(&group.name, low, page.last_generated).await?,
                None => (0, true),
            };
            items.push(GroupSummary {
                name: group.name,
                consumer_count: group.consumers,
                pending_count: group.pending,
                last_delivered: group.last_delivered,
                dead_letter: group.dead_letter,
                lag: group.lag + counted_lag,
                is_lag_exact,
            });
        }
        let next_cursor =
            items.last().filter(|_| page.has_more).map(|last_group| last_group.name.clone());
        Ok(Listing { items, next_cursor })
    }

    async fn scan_stream_names(
        &self,
        db: u8,
        pattern: Option<Bytes>,
        mut cursor: u64,
        count: usize,
    ) -> Result<Listing<Bytes, u64>, Error> {
        let (mut client, mut items) = (self.create_client(), Vec::<Bytes>::new());
        let (mut scan_count, mut remaining_key_count) = (count as u64, MAX_SCANNED_KEYS);
        loop {
            let type_name = Some(Bytes::from_static(ValueType::Stream.as_str().as_bytes()));
            let scan = Scan { db, cursor, pattern: pattern.clone(), count: scan_count, type_name };
            let scan = Request::Command(Command::Scan(Box::new(scan)));
            let (reply_cursor, names) = client.run_request(scan).await?.reply.try_into_scanned()?;
            items.extend(names);
            (cursor, remaining_key_count) = (reply_cursor, remaining_key_count - scan_count);
            scan_count = (scan_count * 4).min(remaining_key_count);
            if cursor == 0 || items.len() >= count || remaining_key_count == 0 {
                break;
            }
        }
        items.sort_by_cached_key(|name| compute_scan_position(name));
        // A cursor cannot point between two names that have the same scan position.
        let last_position =
            items.get(count - 1).map_or(u64::MAX, |name| compute_scan_position(name));
        let excess_names = items
            .split_off(items.partition_point(|name| compute_scan_position(name) <= last_position));
        let next = excess_names.first().map_or(cursor, |name| compute_scan_position(name));
        Ok(Listing { items, next_cursor: (next != 0).then_some(next) })
    }

    fn build_stream_summary(&self, key: &Key, reply: Reply) -> Result<StreamSummary, Error> {
        let stream = reply.try_into_overview()?;
        let (first_id, last_id) = stream.bounds.unzip();
        Ok(StreamSummary {
            name: key.name.clone(),
            length: stream.length,
            bytes: stream.usage.iter().map(|usage| usage.bytes).sum(),
            entries_added: stream.entries_added,
            first_id,
            last_id,
            partitions: self.list_partitions(key, &stream.layout, &stream.usage),
            group_count: stream.groups,
        })
    }
}

fn build_stream_request(key: &Key, op: StreamOp) -> Request {
    Request::Command(Command::Stream { key: key.clone(), op })
}
