//! Per-stream timers, at which a tick enforces retention limits and consumer group policies.
//!
//! A stale timer is harmless: it only causes one redundant check.

use std::ops::Range;

use braid_protocol::Key;

use super::stream::{Stream, retention};
use super::{group, split_store_error};
use crate::context::Context;
use crate::rows::{RowKey, Table, Timestamp, TypedStore};
use crate::{StoreError, locks};

const MAX_STREAMS_PER_TICK: usize = 256;
/// Deadlines are rounded up to a multiple of this, so that a stream's timers coalesce.
const TIMER_RESOLUTION_MS: i64 = 50;

pub(super) fn schedule_timer(
    cx: &mut Context<'_>,
    key: &Key,
    due_ms: i64,
) -> Result<(), StoreError> {
    let due_ms =
        due_ms.saturating_add(TIMER_RESOLUTION_MS - 1) / TIMER_RESOLUTION_MS * TIMER_RESOLUTION_MS;
    cx.store.save_row(&RowKey::new(Table::Timer).with_signed_number(due_ms).with_key(key), key)
}

/// Schedules a timer at `due_ms`, unless the existing one at `timer_due_ms` fires by then.
pub(super) fn schedule_timer_if_earlier(
    cx: &mut Context<'_>,
    key: &Key,
    timer_due_ms: &mut Option<i64>,
    due_ms: i64,
) -> Result<(), StoreError> {
    if timer_due_ms.is_some_and(|timer_due_ms| timer_due_ms <= due_ms) {
        return Ok(());
    }
    *timer_due_ms = Some(due_ms);
    schedule_timer(cx, key, due_ms)
}

pub(super) fn run_due_timers(cx: &mut Context<'_>) -> Result<(), StoreError> {
    let queue = RowKey::new(Table::Timer);
    let due_range: Range<RowKey> = queue.clone()
        ..queue
            .with_signed_number(Timestamp::from_leader_context(cx.leader_context).elapsed_ms + 1);
    for (row, key) in cx.store.load_range::<Key>(&due_range, MAX_STREAMS_PER_TICK)? {
        if locks::is_locked(cx, &key)? {
            continue;
        }
        cx.store.remove_row(&row)?;
        if let Ok(Some(mut stream)) = split_store_error(Stream::open(cx, &key))? {
            group::run_group_timers(cx, &stream)?;
            retention::run_retention_timer(cx, &mut stream)?;
            stream.save_if_changed(cx)?;
        }
    }
    Ok(())
}
