//! Builds the consumer group replies of `XPENDING`, `XINFO` and the listings.

use braid_protocol::command::{IdRun, PendingRange};
use braid_protocol::reply::{
    ConsumerDetail, ConsumerInfo, GroupDetail, GroupInfo, GroupOverview, PendingRun, PendingSummary,
};
use braid_protocol::{EntryId, Reply};
use bytes::Bytes;

use super::ConsumerGroup;
use super::pending::PendingRow;
use crate::context::Context;
use crate::keyspace::stream::StreamHeader;
use crate::rows::runs::{self, Span};
use crate::rows::{RowCursor, RowKey};
use crate::{Direction, StoreError};

impl ConsumerGroup {
    pub fn build_info(&self, header: &StreamHeader, name: Bytes) -> GroupInfo {
        let held_count = self.order_progress().held_count;
        GroupInfo {
            name,
            consumers: self.consumer_count,
            pending: self.pending_count,
            last_delivered: self.last_delivered_id(),
            entries_read: self.entries_read.map(|read_count| read_count.wrapping_sub(held_count)),
            lag: self.compute_lag(header).map(|lag| lag.saturating_add_unsigned(held_count)),
        }
    }

    /// `count_entries_above` returns the number of entries above an ID, or `None` if over its row limit.
    pub fn build_overview(
        &self,
        header: &StreamHeader,
        name: Bytes,
        count_above: impl FnOnce(EntryId) -> Result<Option<u64>, StoreError>,
    ) -> Result<GroupOverview, StoreError> {
        // Redis's counters are a fallback: `ENTRIESREAD` and `XSETID` can set them arbitrarily.
        let lag_from_counters = || {
            self.compute_lag(header)?
                .try_into()
                .ok()
                .filter(|lag| (1..=header.length).contains(lag))
        };
        let unread_count = count_above(self.last_delivered)?.or_else(lag_from_counters);
        Ok(GroupOverview {
            name,
            consumers: self.consumer_count,
            pending: self.pending_count,
            last_delivered: self.last_delivered_id(),
            dead_letter: self.rules().and_then(|rules| rules.dead_letter.clone()),
            lag: self.order_progress().held_count + unread_count.unwrap_or(0),
            uncounted_from: self.last_delivered.checked_next().filter(|_| unread_count.is_none()),
        })
    }

    /// Builds the `XINFO STREAM FULL` data, with the first `limit` entries of each pending list.
    pub fn build_detail(
        &self,
        cx: &Context<'_>,
        header: &StreamHeader,
        name: Bytes,
        limit: u64,
    ) -> Result<GroupDetail, StoreError> {
        let load_runs = |table: RowKey| load_runs_with_unix_times(cx, &table, Span::ALL, limit);
        let consumers = self.load_consumers(cx)?.into_iter().map(|(name, consumer)| {
            Ok(ConsumerDetail {
                seen_unix_ms: consumer.seen_at.unix_ms,
                active_unix_ms: consumer.active_at.map_or(-1, |active_at| active_at.unix_ms),
                pending_count: consumer.pending_count,
                pending: load_runs(self.owner_index_prefix(&name))?,
                name,
            })
        });
        Ok(GroupDetail {
            info: self.build_info(header, name),
            released_count: self.released_count,
            pending: load_runs(self.id_index_prefix())?,
            consumers: consumers.collect::<Result<_, StoreError>>()?,
        })
    }

    /// Returns up to `count` pending entries from `low`, in the format of [`Self::build_detail`].
    pub(super) fn list_deliveries(
        &self,
        cx: &Context<'_>,
        low: EntryId,
        count: u64,
    ) -> Result<Reply, StoreError> {
        load_runs_with_unix_times(cx, &self.id_index_prefix(), Span { low, ..Span::ALL }, count)
            .map(Reply::Pending)
    }

    pub(super) fn list_consumers(&self, cx: &Context<'_>) -> Result<Reply, StoreError> {
        let consumers = self.load_consumers(cx)?.into_iter().map(|(name, consumer)| ConsumerInfo {
            name,
            pending: consumer.pending_count,
            idle_ms: consumer.seen_at.idle_ms(cx.leader_context),
            inactive_ms: consumer
                .active_at
                .map_or(-1, |active_at| active_at.age_ms(cx.leader_context).max(0)),
        });
        Ok(Reply::Consumers(consumers.collect()))
    }

    pub(super) fn summarize_pending(&self, cx: &Context<'_>) -> Result<Reply, StoreError> {
        let find_bound = |direction: Direction| {
            let run = runs::find_first_run::<PendingRow>(
                cx.store,
                &self.id_index_prefix(),
                Span::ALL,
                direction,
            )?;
            Ok::<_, StoreError>(run.map(|run| run.ids.first))
        };
        let bounds = find_bound(Direction::Forward)?.zip(find_bound(Direction::Backward)?);
        let counts = self
            .load_consumers(cx)?
            .into_iter()
            .map(|(name, consumer)| (name, consumer.pending_count));
        let consumers = counts.filter(|&(_, pending_count)| pending_count > 0).collect();
        Ok(Reply::PendingSummary(Box::new(PendingSummary {
            count: self.pending_count,
            bounds,
            consumers,
        })))
    }

    pub(super) fn list_pending_range(
        &self,
        cx: &Context<'_>,
        range: &PendingRange,
    ) -> Result<Reply, StoreError> {
        let table = range
            .consumer
            .as_ref()
            .map_or_else(|| self.id_index_prefix(), |name| self.owner_index_prefix(name));
        let mut pending: RowCursor<PendingRow> =
            RowCursor::new(runs::build_key_range(&table, range.low));
        let (span, mut remaining_count) = (Span { low: range.low, high: range.high }, range.count);
        let mut rows: Vec<PendingRun> = Vec::new();
        while remaining_count > 0
            && let Some(run) = pending.next_value(cx.store)?
            && let Some(ids) = span.intersect_run(run.ids)
        {
            if run.compute_claim_delay_ms(range.min_idle_ms, cx.leader_context) == 0 {
                let ids = ids.with_max_count(remaining_count);
                let idle_ms = run
                    .owner
                    .as_ref()
                    .map_or(-1, |_| run.delivered_at.age_ms(cx.leader_context).max(0));
                remaining_count -= ids.count;
                rows.push(to_reply_run(ids, idle_ms, run));
            }
        }
        Ok(Reply::Pending(rows))
    }
}

fn load_runs_with_unix_times(
    cx: &Context<'_>,
    table: &RowKey,
    span: Span,
    limit: u64,
) -> Result<Vec<PendingRun>, StoreError> {
    let runs = runs::select_runs::<PendingRow>(cx.store, table, span, Direction::Forward, limit)?;
    Ok(runs.into_iter().map(|run| to_reply_run(run.ids, run.delivered_at.unix_ms, run)).collect())
}

fn to_reply_run(ids: IdRun, time_ms: i64, run: PendingRow) -> PendingRun {
    PendingRun {
        ids,
        consumer: run.owner.unwrap_or_default(),
        time_ms,
        delivery_count: run.delivery_count,
    }
}
