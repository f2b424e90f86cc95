//! The conditions that a request must meet before any of its steps runs.

use braid_protocol::{
    BatchRef, EntryPlacement, KeyDigest, Layout, OrderRecord, RequestOutcome, ShardRequest, Step,
};

use crate::context::Context;
use crate::{StoreError, batch_references, keyspace};

/// Checks watched keys, fences and layouts, but not locks, before any step has an effect.
pub(crate) fn check_preconditions(
    cx: &mut Context<'_>,
    request: &ShardRequest,
) -> Result<Option<RequestOutcome>, StoreError> {
    for watched_key in &request.watched_keys {
        if keyspace::is_modified_since(cx, &watched_key.key, watched_key.since)? {
            return Ok(Some(RequestOutcome::WatchedKeyModified));
        }
    }
    let (mut stale_layouts, mut previous_order): (Vec<(KeyDigest, Layout)>, Option<&OrderRecord>) =
        (Vec::new(), None);
    for step in &request.steps {
        let Step::Order(order) = step else { continue };
        if is_fenced(cx, &order.placement)? {
            return Ok(Some(RequestOutcome::Fenced));
        }
        if previous_order
            .replace(order)
            .is_some_and(|it| it.key == order.key && it.layout == order.layout)
        {
            continue;
        }
        let layout = keyspace::load_layout(cx, &order.key)?
            .unwrap_or(Layout { partitions: cx.default_partitions, partition_by: None });
        if layout != order.layout {
            stale_layouts.push((order.key.digest(), layout));
        }
    }
    stale_layouts.dedup();
    Ok((!stale_layouts.is_empty()).then_some(RequestOutcome::StaleLayouts(stale_layouts)))
}

pub(crate) fn is_fenced(
    cx: &Context<'_>,
    placement: &EntryPlacement<BatchRef>,
) -> Result<bool, StoreError> {
    for slice in &placement.slices {
        if let BatchRef::Staged(batch) = slice.batch
            && batch_references::is_fenced(cx.store, batch)?
        {
            return Ok(true);
        }
    }
    Ok(false)
}
