//! The time-based consumer group policies: `ACK-TIMEOUT` and `CONSUMER-EXPIRY`.
//!
//! Both release pending entries, like `XNACK`, and a read with `>` delivers released entries first.
//! Each read enforces the policy before it selects entries. Ticks enforce it for idle groups.

use std::ops::Range;

use braid_protocol::command::IdRun;

use super::ConsumerGroup;
use super::pending::PendingRow;
use super::policy::Rules;
use crate::StoreError;
use crate::context::Context;
use crate::keyspace::stream::Stream;
use crate::keyspace::{MAX_ROWS_PER_TICK, timers};
use crate::rows::{RowCursor, RowKey, Timestamp, TypedStore};

pub(in crate::keyspace) fn run_group_timers(
    cx: &mut Context<'_>,
    stream: &Stream<'_>,
) -> Result<(), StoreError> {
    for (name, mut group) in ConsumerGroup::load_all(cx, stream)? {
        if let Some(policy) = &mut *group.policy {
            (policy.timer_due_ms, policy.is_route_registered) = (None, false);
            group.enforce_policy(cx, &name)?;
            group.save(cx, &name)?;
        }
    }
    Ok(())
}

impl ConsumerGroup {
    pub(super) fn enforce_policy(
        &mut self,
        cx: &mut Context<'_>,
        name: &[u8],
    ) -> Result<(), StoreError> {
        let Some(policy) = self.policy.as_deref() else { return Ok(()) };
        let Rules { ack_timeout_ms, consumer_expiry_ms, .. } = policy.rules;
        let (now_ms, expiry_check_due_ms) = (
            Timestamp::from_leader_context(cx.leader_context).elapsed_ms,
            policy.expiry_check_due_ms,
        );
        if let Some(timeout_ms) = ack_timeout_ms {
            let cutoff_ms = now_ms.saturating_sub_unsigned(timeout_ms);
            if policy
                .order_progress
                .unindexed
                .is_some_and(|unindexed| unindexed.oldest_time.elapsed_ms <= cutoff_ms)
            {
                self.index_deliveries(cx, name)?;
            }
            let overdue_range: Range<RowKey> =
                self.owned_range().start..self.age_index_prefix().with_signed_number(cutoff_ms + 1);
            for (_, run) in cx.store.load_range::<PendingRow>(&overdue_range, MAX_ROWS_PER_TICK)? {
                self.release_pending(cx, run.ids, run.delivery_count)?;
            }
        }
        match consumer_expiry_ms {
            Some(expiry_ms) if self.consumer_count > 0 && expiry_check_due_ms <= now_ms => {
                self.expire_consumers(cx, name, expiry_ms)
            }
            _ => Ok(()),
        }
    }

    fn expire_consumers(
        &mut self,
        cx: &mut Context<'_>,
        name: &[u8],
        expiry_ms: u64,
    ) -> Result<(), StoreError> {
        // A consumer's latest polls may be unlogged, so extend the expiry by the logging interval.
        let limit_ms = expiry_ms.saturating_add(self.poll_log_interval_ms());
        let now_ms = Timestamp::from_leader_context(cx.leader_context).elapsed_ms;
        let mut expiry_check_due_ms = now_ms.saturating_add_unsigned(limit_ms);
        for (consumer, state) in self.load_consumers(cx)? {
            let due_ms = state.seen_at.elapsed_ms.saturating_add_unsigned(limit_ms);
            if due_ms > now_ms {
                expiry_check_due_ms = expiry_check_due_ms.min(due_ms);
                continue;
            }
            self.index_deliveries(cx, name)?;
            let mut owned_runs: RowCursor<PendingRow> =
                RowCursor::new(self.owner_index_prefix(&consumer).into_prefix_range());
            while let Some(run) = owned_runs.next_value(cx.store)? {
                self.release_pending(cx, run.ids, run.delivery_count)?;
            }
            self.delete_consumer(cx, &consumer)?;
        }
        self.policy_mut().expiry_check_due_ms = expiry_check_due_ms;
        Ok(())
    }

    /// Makes `ids` pending with no owner, for redelivery, or dead-letters them if at the limit.
    pub(super) fn release_pending(
        &mut self,
        cx: &mut Context<'_>,
        ids: IdRun,
        delivery_count: u64,
    ) -> Result<(), StoreError> {
        if self.is_at_delivery_limit(delivery_count) {
            return self.mark_dead_letter(cx, ids, delivery_count);
        }
        self.notify_readers(cx);
        self.assign_pending(cx, ids, (None, Timestamp::default()), delivery_count)?;
        if self.is_ordered() {
            self.requeue_conflicting_entries(cx, ids)?;
        }
        Ok(())
    }

    /// Wakes the stream's blocked readers. A no-op without a policy, which stores the stream's key.
    pub(super) fn notify_readers(&self, cx: &mut Context<'_>) {
        self.policy.iter().for_each(|policy| cx.notify_readers(&policy.key));
    }

    /// Returns the maximum delay before a reader with an empty result must poll again. The poll
    /// also serves as the blocked consumer's heartbeat.
    pub(super) fn compute_poll_delay_ms(
        &self,
        cx: &Context<'_>,
    ) -> Result<Option<u64>, StoreError> {
        const MIN_HEARTBEAT_INTERVAL_MS: u64 = 10;
        let now_ms = Timestamp::from_leader_context(cx.leader_context).elapsed_ms;
        let ack_delay_ms = self
            .find_next_ack_deadline_ms(cx)?
            .map(|due_ms| (due_ms - now_ms).max(0).cast_unsigned());
        let expiry_ms = self.rules().and_then(|rules| rules.consumer_expiry_ms);
        Ok(ack_delay_ms
            .into_iter()
            .chain(expiry_ms.map(|ms| (ms / 4).max(MIN_HEARTBEAT_INTERVAL_MS)))
            .min())
    }

    /// Schedules a timer for the policy's next deadline, and registers any dead-letter route.
    pub(super) fn schedule_policy_timer(
        &mut self,
        cx: &mut Context<'_>,
        name: &[u8],
    ) -> Result<(), StoreError> {
        let released_count = self.released_count;
        self.policy.take_if(|policy| released_count == 0 && policy.rules == Rules::default());
        let ack_deadline_ms = self.find_next_ack_deadline_ms(cx)?;
        let Some(policy) = &mut *self.policy else { return Ok(()) };
        let needs_expiry_check =
            policy.rules.consumer_expiry_ms.is_some() && self.consumer_count > 0;
        if let Some(due_ms) = ack_deadline_ms
            .into_iter()
            .chain(needs_expiry_check.then_some(policy.expiry_check_due_ms))
            .min()
        {
            timers::schedule_timer_if_earlier(cx, &policy.key, &mut policy.timer_due_ms, due_ms)?;
        }
        self.register_dead_letter_route(cx, name)
    }

    fn find_next_ack_deadline_ms(&self, cx: &Context<'_>) -> Result<Option<i64>, StoreError> {
        let Some(policy) = self.policy.as_deref() else { return Ok(None) };
        let Some(timeout_ms) = policy.rules.ack_timeout_ms else { return Ok(None) };
        let oldest_indexed = cx
            .store
            .load_range::<PendingRow>(&self.owned_range(), 1)?
            .pop()
            .map(|(_, run)| run.delivered_at);
        let oldest = oldest_indexed
            .into_iter()
            .chain(policy.order_progress.unindexed.map(|unindexed| unindexed.oldest_time))
            .min();
        Ok(oldest.map(|delivered_at| delivered_at.elapsed_ms.saturating_add_unsigned(timeout_ms)))
    }
}
