//! Counts a group's lag when its home shard cannot compute it in one step. The shard serves other
//! requests between the steps.
//!
//! Counts are cached. As long as no counted entry is removed, the next count scans only the entries
//! that were read by the group or appended since.

use braid_protocol::command::StreamOp;
use braid_protocol::reply::Removals;
use braid_protocol::{EntryId, Key, KeyDigest};
use bytes::Bytes;
use quick_cache::sync::Cache;

use super::build_stream_request;
use crate::client::Client;
use crate::error::Error;
use crate::response::ReplyAccessors;

const MAX_CACHED_GROUPS: usize = 4096;
/// The maximum number of counting steps for one page of groups.
const MAX_COUNT_STEPS: u32 = 64;

/// Cached counts, keyed by the digests of the stream and group names, which may be long.
pub(crate) struct LagCounters(Cache<(KeyDigest, KeyDigest), CachedCount>);

impl Default for LagCounters {
    fn default() -> Self {
        Self(Cache::new(MAX_CACHED_GROUPS))
    }
}

/// The range `low..end` held `entry_count` entries when it was counted.
#[derive(Clone, Copy)]
struct CachedCount {
    low: EntryId,
    end: EntryId,
    entry_count: u64,
    removals: Removals,
}

/// Counts the lags for one page of a stream's groups.
pub(super) struct LagCounter<'a> {
    client: Client,
    key: &'a Key,
    cache: &'a LagCounters,
    removals: Removals,
    remaining_steps: u32,
}

impl<'a> LagCounter<'a> {
    pub fn new(client: Client, key: &'a Key, cache: &'a LagCounters, removals: Removals) -> Self {
        Self { client, key, cache, removals, remaining_steps: MAX_COUNT_STEPS }
    }

    /// Returns the number of entries in `low..=high`, and whether that count is exact.
    pub async fn count_lag(
        &mut self,
        group: &Bytes,
        low: EntryId,
        high: EntryId,
    ) -> Result<(u64, bool), Error> {
        let cache_key = (self.key.digest(), Key::new(0, group.clone()).digest());
        let (removals, end) = (self.removals, high.checked_next().unwrap_or(high));
        let is_valid = |cached: &CachedCount| {
            (cached.low..cached.end).contains(&low)
                && cached.end <= end
                && removals.is_intact_since(&cached.removals, cached.low)
        };
        let empty_count = CachedCount { low, end: low, entry_count: 0, removals };
        let cached = self.cache.0.get(&cache_key).filter(is_valid).unwrap_or(empty_count);
        let (read_count, new_low) = self.count_range(cached.low, low).await?;
        let (added_count, new_end) = self.count_range(cached.end, end).await?;
        let entry_count = (cached.entry_count + added_count).saturating_sub(read_count);
        self.cache
            .0
            .insert(cache_key, CachedCount { low: new_low, end: new_end, entry_count, removals });
        // An exclusive `end` cannot cover `EntryId::MAX`, so count that ID separately. A group that
        // had read it would have no lag, so this group has not.
        let max_id_count =
            if high == EntryId::MAX { self.run_count_step(high, high).await?.0 } else { 0 };
        Ok(if new_low == low { (entry_count + max_id_count, new_end == end) } else { (0, false) })
    }

    /// Counts `cursor..end` until the steps run out. Returns the count and the ID that it reached.
    async fn count_range(
        &mut self,
        mut cursor: EntryId,
        end: EntryId,
    ) -> Result<(u64, EntryId), Error> {
        let mut total_count: u64 = 0;
        while let Some(high) =
            end.checked_previous().filter(|&high| cursor <= high && self.remaining_steps > 0)
        {
            self.remaining_steps -= 1;
            let (entry_count, next_cursor) = self.run_count_step(cursor, high).await?;
            (total_count, cursor) = (total_count + entry_count, next_cursor.unwrap_or(end));
        }
        Ok((total_count, cursor))
    }

    async fn run_count_step(
        &mut self,
        low: EntryId,
        high: EntryId,
    ) -> Result<(u64, Option<EntryId>), Error> {
        let request = build_stream_request(self.key, StreamOp::Count { low, high });
        self.client.run_request(request).await?.reply.try_into_counted()
    }
}
