//! `XREADGROUP` on one stream: delivers new entries, claims idle ones, or reads consumer history.

use braid_protocol::command::{IdRun, Reader};
use braid_protocol::reply::{ReplyRows, StreamReadResult};
use braid_protocol::{EntryId, Extent, LeaderContext};

use super::ConsumerGroup;
use super::pending::PendingRow;
use crate::context::Context;
use crate::keyspace::MAX_ROWS_PER_TICK;
use crate::keyspace::stream::{StreamHeader, sum_entry_counts};
use crate::rows::runs::{self, Run, Span};
use crate::rows::{RowCursor, Timestamp, TypedStore as _};
use crate::{Direction, StoreError};

pub(in crate::keyspace) struct Delivery<'a> {
    header: &'a StreamHeader,
    group: ConsumerGroup,
    reader: &'a Reader,
    /// The number of entries that can still be added to the reply.
    remaining_count: u64,
    rows: Vec<ReplyRows>,
    extents: &'a mut Vec<Extent>,
    /// The consumer has become the owner of an entry.
    is_active: bool,
}

impl<'a> Delivery<'a> {
    pub fn new(
        header: &'a StreamHeader,
        group: ConsumerGroup,
        reader: &'a Reader,
        remaining_count: u64,
        extents: &'a mut Vec<Extent>,
    ) -> Self {
        Self { header, group, reader, remaining_count, rows: Vec::new(), extents, is_active: false }
    }

    /// Runs the read. With `history_start`, redelivers the consumer's pending entries after it.
    pub fn execute_read(
        mut self,
        cx: &mut Context<'_>,
        history_start: Option<EntryId>,
    ) -> Result<StreamReadResult, StoreError> {
        if history_start.is_some() || self.reader.claim_idle_ms.is_some() {
            self.group.index_deliveries(cx, &self.reader.group)?;
        }
        let original_group = self.group.clone();
        self.group.touch_consumer(cx, &self.reader.consumer, false)?;
        let mut retry_ms: Option<u64> = None;
        match history_start {
            Some(after) => self.redeliver_history(cx, after)?,
            None => retry_ms = self.deliver_available(cx)?,
        }
        if self.is_active {
            self.group.touch_consumer(cx, &self.reader.consumer, true)?;
        }
        if self.group != original_group {
            self.group.save(cx, &self.reader.group)?;
        }
        Ok(match history_start {
            None if self.rows.is_empty() => {
                StreamReadResult::Empty { after: self.group.last_delivered, retry_ms }
            }
            _ => StreamReadResult::Rows(self.rows),
        })
    }

    /// Returns the delay in ms after which a retry may succeed without any further write.
    fn deliver_available(&mut self, cx: &mut Context<'_>) -> Result<Option<u64>, StoreError> {
        self.group.enforce_policy(cx, &self.reader.group)?;
        let mut retry_ms = match self.reader.claim_idle_ms {
            Some(min_idle_ms) => self.claim_idle_entries(cx, min_idle_ms)?,
            None => self.redeliver_released(cx)?.then_some(0),
        };
        if !self.group.is_ordered() {
            self.deliver_new_entries(cx)?;
        } else if self.deliver_in_order(cx)? {
            retry_ms = Some(0);
        }
        let poll_delay_ms =
            if self.rows.is_empty() { self.group.compute_poll_delay_ms(cx)? } else { None };
        Ok(retry_ms.into_iter().chain(poll_delay_ms).min())
    }

    /// Redelivers released entries if the group has a policy. Returns whether more remain.
    fn redeliver_released(&mut self, cx: &mut Context<'_>) -> Result<bool, StoreError> {
        if self.group.policy.is_none() || self.group.released_count == 0 {
            return Ok(false);
        }
        let released_runs = cx.store.load_range::<PendingRow>(
            &self.group.released_range(),
            MAX_ROWS_PER_TICK.min(self.remaining_count as usize),
        )?;
        let (mut extents, has_released): (Vec<Extent>, bool) =
            (Vec::new(), !released_runs.is_empty());
        for (_, run) in released_runs {
            if self.remaining_count == 0
                || self.group.dead_letter_if_exhausted(cx, &run, run.ids)?
            {
                continue;
            }
            for (ids, extent) in
                self.header.split_by_presence(cx, run.ids.with_max_count(self.remaining_count))?
            {
                match extent.is_none() || self.reader.no_ack {
                    true => drop(self.group.remove_pending(cx, &[ids])?),
                    false => self.assign_to_reader(cx, ids, run.next_delivery_count())?,
                }
                self.remaining_count -= extent.as_ref().map_or(0, |_| ids.count);
                extents.extend(extent);
            }
        }
        // Deleted entries do not reduce `remaining_count`, and more released ones may follow them.
        let has_more = has_released
            && self.remaining_count > 0
            && !cx.store.load_range::<PendingRow>(&self.group.released_range(), 1)?.is_empty();
        extents.sort_unstable_by_key(|extent| extent.first);
        self.append_to_reply(extents);
        Ok(has_more)
    }

    /// Delivers from an `ORDERED` group. Returns whether the search stopped at its scan limit.
    fn deliver_in_order(&mut self, cx: &mut Context<'_>) -> Result<bool, StoreError> {
        let selection = self.group.select_ordered_entries(
            cx,
            self.header,
            &self.reader.consumer,
            self.remaining_count,
        )?;
        if self.reader.no_ack {
            let ids: Vec<IdRun> = selection.extents.iter().map(Extent::id_run).collect();
            self.group.remove_pending(cx, &ids)?;
        }
        self.append_to_reply(selection.extents);
        Ok(selection.is_truncated)
    }

    /// Adds entries that were not claimed to the reply.
    fn append_to_reply(&mut self, extents: Vec<Extent>) {
        let count @ 1.. = sum_entry_counts(&extents) else { return };
        self.is_active |= !self.reader.no_ack;
        self.rows.push(match self.reader.claim_idle_ms {
            Some(_) => ReplyRows::Claimed { count, idle_ms: 0, delivery_count: 0 },
            None => ReplyRows::Entries(count),
        });
        self.extents.extend(extents);
    }

    fn deliver_new_entries(&mut self, cx: &mut Context<'_>) -> Result<(), StoreError> {
        let unread_span = Span::from_exclusive_low(self.group.last_delivered);
        let extents = self.header.select_extents(
            cx,
            unread_span,
            Direction::Forward,
            self.remaining_count,
        )?;
        let (Some(first), Some(last)) = (extents.first(), extents.last()) else { return Ok(()) };
        let count = sum_entry_counts(&extents);
        self.group.advance_cursor(self.header, first.first, last.last_id(), count);
        if !self.reader.no_ack {
            for contiguous in extents
                .chunk_by(|previous, next| previous.last_id().checked_next() == Some(next.first))
            {
                self.assign_to_reader(
                    cx,
                    IdRun { first: contiguous[0].first, count: sum_entry_counts(contiguous) },
                    1,
                )?;
            }
        }
        self.append_to_reply(extents);
        Ok(())
    }

    /// Claims entries, longest idle first. Returns the delay in ms until the next is claimable.
    fn claim_idle_entries(
        &mut self,
        cx: &mut Context<'_>,
        min_idle_ms: u64,
    ) -> Result<Option<u64>, StoreError> {
        let mut runs_by_age: RowCursor<PendingRow> =
            RowCursor::new(self.group.released_range().start..self.group.dead_letter_range().start);
        let (mut claimed, mut wait_ms): (Vec<PendingRow>, u64) = (Vec::new(), 0);
        while self.remaining_count > 0
            && let Some(run) = runs_by_age.next_value(cx.store)?
        {
            wait_ms = min_idle_ms.saturating_sub(compute_idle_ms(&run, cx.leader_context));
            if wait_ms > 0 {
                break;
            }
            if self.group.dead_letter_if_exhausted(cx, &run, run.ids)? {
                continue;
            }
            // Deleted entries stay pending, and do not reduce `remaining_count`.
            for extent in self.header.select_extents(
                cx,
                run.ids.into(),
                Direction::Forward,
                self.remaining_count,
            )? {
                let ids = extent.id_run();
                self.remaining_count -= ids.count;
                claimed.push(run.restrict_to_ids(ids));
                self.extents.push(extent);
            }
        }
        for run in claimed {
            self.rows.push(ReplyRows::Claimed {
                count: run.ids.count,
                idle_ms: compute_idle_ms(&run, cx.leader_context),
                delivery_count: run.delivery_count,
            });
            self.assign_to_reader(cx, run.ids, run.next_delivery_count())?;
            self.is_active = true;
        }
        Ok(Some(wait_ms).filter(|&ms| ms > 0))
    }

    fn redeliver_history(
        &mut self,
        cx: &mut Context<'_>,
        after: EntryId,
    ) -> Result<(), StoreError> {
        let (owner_prefix, span) =
            (self.group.owner_index_prefix(&self.reader.consumer), Span::from_exclusive_low(after));
        let mut pending: RowCursor<PendingRow> =
            RowCursor::new(runs::build_key_range(&owner_prefix, span.low));
        while self.remaining_count > 0
            && let Some(run) = pending.next_value(cx.store)?
            && let Some(ids) = span.intersect_run(run.ids)
        {
            if self.group.dead_letter_if_exhausted(cx, &run, ids)? {
                continue;
            }
            let ids = ids.with_max_count(self.remaining_count);
            self.remaining_count -= ids.count;
            for (ids, extent) in self.header.split_by_presence(cx, ids)? {
                if extent.is_some() {
                    self.assign_to_reader(cx, ids, run.next_delivery_count())?;
                }
                self.rows.push(
                    extent
                        .as_ref()
                        .map_or(ReplyRows::Deleted(ids), |_| ReplyRows::Entries(ids.count)),
                );
                self.extents.extend(extent);
            }
        }
        Ok(())
    }

    fn assign_to_reader(
        &mut self,
        cx: &mut Context<'_>,
        ids: IdRun,
        delivery_count: u64,
    ) -> Result<(), StoreError> {
        self.group.assign_pending(
            cx,
            ids,
            (Some(&self.reader.consumer), Timestamp::from_leader_context(cx.leader_context)),
            delivery_count,
        )
    }
}

/// Returns the idle time for `CLAIM`. A released entry counts as idle since the Unix epoch.
fn compute_idle_ms(run: &PendingRow, now: LeaderContext) -> u64 {
    run.owner.as_ref().map_or(now.wall_ms, |_| run.delivered_at.idle_ms(now))
}
