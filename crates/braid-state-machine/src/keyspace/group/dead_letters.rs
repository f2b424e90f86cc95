//! `MAX-DELIVERIES` and `DEAD-LETTER`: handles entries that have reached the delivery limit.
//!
//! Such an entry stays pending, with no owner, until one transaction appends it to the dead-letter
//! stream and acknowledges it. The shard leader runs that for each [`DeadLetterRoute`] row.

use braid_protocol::command::{DeadLetterRoute, IdRun};
use braid_protocol::{Extent, Key, Output, Reply};

use super::ConsumerGroup;
use super::pending::{DEAD_LETTER_TIMESTAMP, MAX_DELIVERY_COUNT, PendingRow};
use crate::context::Context;
use crate::keyspace::stream::Stream;
use crate::keyspace::{MAX_ROWS_PER_TICK, split_store_error};
use crate::rows::{RowCursor, RowKey, Table, TypedStore};
use crate::{Direction, StoreError};

/// [`pop_dead_letters`] stops once the popped entries reach this total size.
const MAX_POPPED_BYTES: u64 = 1 << 20;

pub(crate) fn list_dead_letter_routes(
    cx: &Context<'_>,
) -> Result<Vec<DeadLetterRoute>, StoreError> {
    let rows = cx
        .store
        .load_range(&RowKey::new(Table::DeadLetterRoute).into_prefix_range(), MAX_ROWS_PER_TICK)?;
    Ok(rows.into_iter().map(|(_, route)| route).collect())
}

pub(in crate::keyspace) fn pop_dead_letters(
    cx: &mut Context<'_>,
    route: &DeadLetterRoute,
    mut remaining_count: u64,
) -> Result<Output, StoreError> {
    cx.store.remove_row(&build_route_key(&route.key, &route.group))?;
    let (mut dead_letters, mut extents): (Vec<(IdRun, u64)>, Vec<Extent>) =
        (Vec::new(), Vec::new());
    if let Ok(Some(stream)) = split_store_error(Stream::open(cx, &route.key))?
        && let Some(mut group) = ConsumerGroup::load(cx, &stream, &route.group)?
        && let Some(target) = group.rules().and_then(|rules| rules.dead_letter.as_ref())
    {
        let (is_route_current, mut popped_bytes) = (*target == route.target, 0);
        while is_route_current
            && remaining_count > 0
            && popped_bytes < MAX_POPPED_BYTES
            && let Some((_, run)) =
                cx.store.load_range::<PendingRow>(&group.dead_letter_range(), 1)?.pop()
        {
            // Entries that have since been deleted are acknowledged but not returned.
            let mut ids = run.ids;
            if let Some(extent) = stream
                .header
                .select_extents(cx, ids.into(), Direction::Forward, remaining_count)?
                .into_iter()
                .next()
            {
                ids = extent.id_run();
                (remaining_count, popped_bytes) =
                    (remaining_count - ids.count, popped_bytes + extent.size_bytes());
                dead_letters.push((ids, run.delivery_count));
                extents.push(extent);
            }
            group.remove_pending(cx, &[ids])?;
        }
        let has_dead_letters =
            !cx.store.load_range::<PendingRow>(&group.dead_letter_range(), 1)?.is_empty();
        let policy = group.policy_mut();
        (policy.has_dead_letters, policy.is_route_registered) = (has_dead_letters, false);
        group.save(cx, &route.group)?;
    }
    Ok(Output { reply: Reply::DeadLetters(dead_letters), extents })
}

impl ConsumerGroup {
    /// Returns whether an entry with `delivery_count` deliveries has reached the delivery limit.
    pub(super) fn is_at_delivery_limit(&self, delivery_count: u64) -> bool {
        self.rules().is_some_and(|rules| {
            rules.dead_letter.is_some()
                && delivery_count >= rules.max_deliveries.unwrap_or(MAX_DELIVERY_COUNT)
        })
    }

    /// Dead-letters `ids` of `run` if at the delivery limit. If it returns true, do not redeliver.
    pub(super) fn dead_letter_if_exhausted(
        &mut self,
        cx: &mut Context<'_>,
        run: &PendingRow,
        ids: IdRun,
    ) -> Result<bool, StoreError> {
        let is_exhausted = self.is_at_delivery_limit(run.delivery_count);
        if is_exhausted && run.delivered_at != DEAD_LETTER_TIMESTAMP {
            self.mark_dead_letter(cx, ids, run.delivery_count)?;
        }
        Ok(is_exhausted)
    }

    pub(super) fn mark_dead_letter(
        &mut self,
        cx: &mut Context<'_>,
        ids: IdRun,
        delivery_count: u64,
    ) -> Result<(), StoreError> {
        self.policy_mut().has_dead_letters = true;
        self.assign_pending(cx, ids, (None, DEAD_LETTER_TIMESTAMP), delivery_count)
    }

    /// Releases the dead letters that are below the delivery limit after a policy change.
    pub(super) fn recheck_dead_letters(&mut self, cx: &mut Context<'_>) -> Result<(), StoreError> {
        let mut dead_letters: RowCursor<PendingRow> = RowCursor::new(self.dead_letter_range());
        while let Some(run) = dead_letters.next_value(cx.store)? {
            if !self.is_at_delivery_limit(run.delivery_count) {
                self.release_pending(cx, run.ids, run.delivery_count)?;
            }
        }
        Ok(())
    }

    pub(super) fn register_dead_letter_route(
        &mut self,
        cx: &mut Context<'_>,
        name: &[u8],
    ) -> Result<(), StoreError> {
        let policy = self.policy_mut();
        let needs_route = policy.has_dead_letters && !policy.is_route_registered;
        let Some(target) = policy.rules.dead_letter.clone().filter(|_| needs_route) else {
            return Ok(());
        };
        policy.is_route_registered = true;
        let route =
            DeadLetterRoute { key: policy.key.clone(), group: name.to_vec().into(), target };
        cx.store.save_row(&build_route_key(&policy.key, name), &route)
    }
}

fn build_route_key(key: &Key, group: &[u8]) -> RowKey {
    RowKey::new(Table::DeadLetterRoute).with_name_hash(group).with_key(key)
}
