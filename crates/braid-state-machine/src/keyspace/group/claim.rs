//! Ownership changes of pending entries: `XCLAIM`, `XAUTOCLAIM` and `XNACK`.

use braid_protocol::command::{AutoClaim, Claim, DeliveryTime, IdRun, Nack, NackMode};
use braid_protocol::reply::AutoClaimed;
use braid_protocol::{EntryId, Extent, LeaderContext, Output, Reply};

use super::ConsumerGroup;
use super::pending::{MAX_DELIVERY_COUNT, PendingRow};
use crate::context::{Context, ExecutionError};
use crate::keyspace::stream::{Stream, StreamHeader, sum_entry_counts};
use crate::keyspace::{build_error, to_integer_reply};
use crate::rows::runs::{self, Span};
use crate::rows::{RowCursor, Timestamp};
use crate::{Direction, StoreError};

/// `XAUTOCLAIM` examines at most this many pending entries per unit of `COUNT`.
const MAX_ATTEMPTS_PER_CLAIM: u64 = 10;

pub(super) fn claim_entries(
    cx: &mut Context<'_>,
    stream: &Stream<'_>,
    group: &mut ConsumerGroup,
    claim: &Claim,
) -> Result<Output, ExecutionError> {
    validate_force_option(group, claim.force)?;
    group.last_delivered = group.last_delivered.max(claim.last_delivered.unwrap_or(EntryId::MIN));
    group.touch_consumer(cx, &claim.consumer, false)?;
    let assignment = (Some(&claim.consumer), resolve_delivery_time(claim.time, cx.leader_context));
    let mut claimed: Vec<IdRun> = Vec::new();
    for run in IdRun::from_ids(&claim.ids) {
        for (ids, extent) in stream.header.split_by_presence(cx, run)? {
            if extent.is_none() {
                group.remove_pending(cx, &[ids])?;
                continue;
            }
            for (ids, pending) in group.split_by_pending(cx, ids)? {
                let previous_count = match pending {
                    Some(run)
                        if run.compute_claim_delay_ms(claim.min_idle_ms, cx.leader_context) > 0 =>
                    {
                        continue;
                    }
                    Some(run)
                        if !claim.just_ids && group.dead_letter_if_exhausted(cx, &run, ids)? =>
                    {
                        continue;
                    }
                    Some(run) => run.delivery_count,
                    None if claim.force => 1,
                    _ => continue,
                };
                let incremented_count =
                    (previous_count + u64::from(!claim.just_ids)).min(MAX_DELIVERY_COUNT);
                group.assign_pending(
                    cx,
                    ids,
                    assignment,
                    claim.delivery_count.unwrap_or(incremented_count),
                )?;
                claimed.push(ids);
            }
        }
    }
    if !claimed.is_empty() {
        group.touch_consumer(cx, &claim.consumer, true)?;
        if claim.time.is_some() || claim.force {
            cx.notify_readers(stream.key);
        }
    }
    Ok(build_claim_output(cx, &stream.header, claimed, claim.just_ids)?)
}

pub(super) fn auto_claim_entries(
    cx: &mut Context<'_>,
    header: &StreamHeader,
    group: &mut ConsumerGroup,
    claim: &AutoClaim,
) -> Result<Output, StoreError> {
    group.touch_consumer(cx, &claim.consumer, false)?;
    let assignment = (Some(&claim.consumer), Timestamp::from_leader_context(cx.leader_context));
    let (mut remaining_count, mut remaining_attempts) =
        (claim.count, claim.count.saturating_mul(MAX_ATTEMPTS_PER_CLAIM));
    let (mut claimed, mut deleted): (Vec<IdRun>, Vec<IdRun>) = (Vec::new(), Vec::new());
    let mut remaining_span = Span { low: claim.start, ..Span::ALL };
    let mut pending: RowCursor<PendingRow> =
        RowCursor::new(runs::build_key_range(&group.id_index_prefix(), claim.start));
    while remaining_count.min(remaining_attempts) > 0
        && let Some(run) = pending.next_value(cx.store)?
        && let Some(unscanned_ids) = remaining_span.intersect_run(run.ids)
    {
        let is_idle = run.compute_claim_delay_ms(claim.min_idle_ms, cx.leader_context) == 0;
        for (ids, extent) in
            header.split_by_presence(cx, unscanned_ids.with_max_count(remaining_attempts))?
        {
            if remaining_count == 0 {
                break;
            }
            let is_counted = is_idle || extent.is_none();
            let ids = if is_counted { ids.with_max_count(remaining_count) } else { ids };
            (remaining_attempts, remaining_span) =
                (remaining_attempts - ids.count, Span::from_exclusive_low(ids.last_id()));
            remaining_count -= if is_counted { ids.count } else { 0 };
            if extent.is_none() {
                group.remove_pending(cx, &[ids])?;
                deleted.push(ids);
            } else if is_idle
                && (claim.just_ids || !group.dead_letter_if_exhausted(cx, &run, ids)?)
            {
                let delivery_count =
                    if claim.just_ids { run.delivery_count } else { run.next_delivery_count() };
                group.assign_pending(cx, ids, assignment, delivery_count)?;
                claimed.push(ids);
            }
        }
    }
    if !claimed.is_empty() {
        group.touch_consumer(cx, &claim.consumer, true)?;
    }
    let next_run = runs::find_first_run::<PendingRow>(
        cx.store,
        &group.id_index_prefix(),
        remaining_span,
        Direction::Forward,
    )?;
    let next_id = next_run.map_or(EntryId::MIN, |run| run.ids.first);
    let Output { reply: claimed, extents } =
        build_claim_output(cx, header, claimed, claim.just_ids)?;
    let reply = Reply::AutoClaimed(Box::new(AutoClaimed { next: next_id, claimed, deleted }));
    Ok(Output { reply, extents })
}

/// Implements `XNACK`.
pub(super) fn nack_entries(
    cx: &mut Context<'_>,
    stream: &Stream<'_>,
    group: &mut ConsumerGroup,
    nack: &Nack,
) -> Result<Reply, ExecutionError> {
    validate_force_option(group, nack.force)?;
    let mut released_count: u64 = 0;
    for run in IdRun::from_ids(&nack.ids) {
        for (ids, pending) in group.split_by_pending(cx, run)? {
            let (previous_count, runs): (u64, Vec<IdRun>) = match pending {
                Some(run) => (run.delivery_count, vec![ids]),
                None if nack.force => {
                    let parts = stream.header.split_by_presence(cx, ids)?.into_iter();
                    (0, parts.filter_map(|(ids, extent)| extent.map(|_| ids)).collect())
                }
                None => continue,
            };
            let delivery_count = nack.delivery_count.unwrap_or(match nack.mode {
                NackMode::Silent => previous_count.saturating_sub(1),
                NackMode::Fail => previous_count,
                NackMode::Fatal => MAX_DELIVERY_COUNT,
            });
            for ids in runs {
                group.release_pending(cx, ids, delivery_count)?;
                released_count += ids.count;
            }
        }
    }
    if released_count > 0 {
        cx.notify_readers(stream.key);
    }
    Ok(to_integer_reply(released_count))
}

fn validate_force_option(group: &ConsumerGroup, force: bool) -> Result<(), ExecutionError> {
    match force && group.is_ordered() {
        true => Err(build_error(
            "FORCE is not allowed in an ORDERED group, because it could violate per-key ordering",
        )),
        false => Ok(()),
    }
}

fn resolve_delivery_time(time: Option<DeliveryTime>, leader_context: LeaderContext) -> Timestamp {
    let now = Timestamp::from_leader_context(leader_context);
    let requested_time = time.map(|time| match time {
        DeliveryTime::IdleMs(ms) => now.saturating_add_ms(ms.saturating_neg()),
        DeliveryTime::UnixMs(ms) => Timestamp::from_unix_ms(ms, leader_context),
    });
    requested_time
        .filter(|requested_time| (0..=now.unix_ms).contains(&requested_time.unix_ms))
        .unwrap_or(now)
}

fn build_claim_output(
    cx: &Context<'_>,
    header: &StreamHeader,
    claimed: Vec<IdRun>,
    just_ids: bool,
) -> Result<Output, StoreError> {
    if just_ids {
        return Ok(Reply::Ids(claimed).into());
    }
    let mut extents: Vec<Extent> = Vec::new();
    for ids in claimed {
        extents.extend(header.select_extents(cx, ids.into(), Direction::Forward, ids.count)?);
    }
    Ok(Output {
        reply: Reply::Entries { count: sum_entry_counts(&extents), descending: false },
        extents,
    })
}
