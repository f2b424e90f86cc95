//! Batch reference counts, the garbage queue, and the fences that make garbage final.
//!
//! A home shard counts the entries of each batch that its extents reference. A batch is queued as
//! garbage when its count reaches zero, or when a fence finds that it was never referenced. Garbage
//! collection therefore visits each batch at most twice, regardless of its lifetime.
//!
//! Invariant: garbage is returned only from below its shard's fence, where no order record can
//! reference it again.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::time::Duration;

use braid_protocol::{BatchName, EntryPlacement, Fence, LogIndex, ShardId};
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::rows::{CachedRow, CachedRows, RowKey, Table, TypedStore};
use crate::{Direction, Store, StoreError};

/// The time for which garbage stays readable, and a staged batch is exempt from fencing. A delivery
/// can race with a trim, so this must exceed the request timeout.
pub const GARBAGE_GRACE_PERIOD: Duration = Duration::from_secs(20);

/// The maximum number of batches that one garbage collection step processes.
const MAX_BATCHES_PER_GC_STEP: usize = 4096;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum BatchState {
    Referenced(u32),
    Garbage { since_ms: u64 },
}

impl CachedRow for BatchState {}

/// Batches that a shard stores for a home shard, and that no fence covers yet.
#[derive(Serialize, Deserialize)]
struct UnfencedBatches {
    first: BatchName,
    count: u32,
    staged_ms: u64,
}

/// Increments the reference count of each batch in `placement` by its number of entries.
pub(crate) fn retain_batches(
    cx: &mut Context<'_>,
    placement: &EntryPlacement,
) -> Result<(), StoreError> {
    for slice in &placement.slices {
        let state_key = build_state_key(slice.batch);
        let reference_count = match cx.store.load_cached(&state_key)? {
            Some(BatchState::Referenced(reference_count)) => reference_count,
            Some(BatchState::Garbage { since_ms }) => {
                cx.store.remove_row(&build_garbage_key(slice.batch, since_ms))?;
                0
            }
            None => 0,
        };
        debug_assert!(
            reference_count > 0 || !is_fenced(cx.store, slice.batch)?,
            "batch {} is below its fence, and may have been freed",
            slice.batch
        );
        cx.store.save_cached(&state_key, BatchState::Referenced(reference_count + slice.count))?;
    }
    Ok(())
}

/// Reverses [`retain_batches`] for `placement`, which may be any slice of a retained placement.
pub(crate) fn release_batches(
    cx: &mut Context<'_>,
    placement: &EntryPlacement,
) -> Result<(), StoreError> {
    for slice in &placement.slices {
        let state_key = build_state_key(slice.batch);
        match cx.store.load_cached(&state_key)? {
            Some(BatchState::Referenced(reference_count)) if reference_count > slice.count => {
                cx.store.save_cached(
                    &state_key,
                    BatchState::Referenced(reference_count - slice.count),
                )?;
            }
            Some(BatchState::Referenced(reference_count)) if reference_count == slice.count => {
                enqueue_garbage(cx, slice.batch)?
            }
            _ => {
                let batch = slice.batch;
                return Err(StoreError::Damaged(format!("batch {batch} was released twice")));
            }
        }
    }
    Ok(())
}

/// Queues `batch` as garbage if no extent has ever referenced it.
pub(crate) fn discard_if_unreferenced(
    cx: &mut Context<'_>,
    batch: BatchName,
) -> Result<(), StoreError> {
    match cx.store.load_cached::<BatchState>(&build_state_key(batch))? {
        Some(_) => Ok(()),
        None => enqueue_garbage(cx, batch),
    }
}

fn enqueue_garbage(cx: &mut Context<'_>, batch: BatchName) -> Result<(), StoreError> {
    let since_ms = cx.leader_context.elapsed_ms;
    cx.store.save_row(&build_state_key(batch), &BatchState::Garbage { since_ms })?;
    cx.store.insert_row(&build_garbage_key(batch, since_ms), &batch)
}

pub(crate) fn is_fenced(store: &dyn Store, batch: BatchName) -> Result<bool, StoreError> {
    Ok(batch.index < load_fence(store, batch.shard)?)
}

/// Returns whether an extent or a prepared step references `batch`, so that it cannot be freed.
pub(crate) fn is_referenced(cx: &Context<'_>, batch: BatchName) -> Result<bool, StoreError> {
    Ok(matches!(cx.store.load_cached(&build_state_key(batch))?, Some(BatchState::Referenced(_))))
}

/// Advances the fence, and returns the garbage below it whose grace period has elapsed.
pub(crate) fn advance_fence(
    cx: &mut Context<'_>,
    fence: &Fence,
) -> Result<Vec<BatchName>, StoreError> {
    let previous_fence = load_fence(cx.store, fence.shard)?;
    let below = previous_fence.max(fence.below);
    cx.store.save_row(&RowKey::new(Table::Fence).with_number(fence.shard.0), &below)?;
    for &batch in fence.staged.iter().filter(|batch| batch.index >= previous_fence) {
        discard_if_unreferenced(cx, batch)?;
    }
    let mut garbage = list_due_garbage(cx, fence.shard, MAX_BATCHES_PER_GC_STEP)?;
    garbage.retain(|batch| batch.index < below);
    Ok(garbage)
}

pub(crate) fn list_due_garbage(
    cx: &Context<'_>,
    shard: ShardId,
    limit: usize,
) -> Result<Vec<BatchName>, StoreError> {
    let queue = RowKey::new(Table::Garbage).with_number(shard.0);
    let due_range: Range<RowKey> = queue.clone()..queue.with_number(compute_grace_cutoff_ms(cx));
    Ok(cx.store.load_range(&due_range, limit)?.into_iter().map(|(_, batch)| batch).collect())
}

/// Removes the rows of the garbage batches that their shard has `freed`.
pub(crate) fn remove_freed_batches(
    cx: &mut Context<'_>,
    freed: &[BatchName],
) -> Result<(), StoreError> {
    for &batch in freed {
        if let Some(BatchState::Garbage { since_ms }) =
            cx.store.load_row(&build_state_key(batch))?
        {
            cx.store.remove_row(&build_garbage_key(batch, since_ms))?;
            cx.store.remove_row(&build_state_key(batch))?;
        }
    }
    Ok(())
}

/// Records that this shard stores `count` batches for `home`, starting at `first`.
pub(crate) fn record_staged_batches(
    cx: &mut Context<'_>,
    home: ShardId,
    first: BatchName,
    count: u32,
) -> Result<(), StoreError> {
    let key = build_unfenced_prefix(home).with_number(first.index.0).with_number(first.ordinal);
    cx.store
        .save_row(&key, &UnfencedBatches { first, count, staged_ms: cx.leader_context.elapsed_ms })
}

/// Computes the fence that covers the batches staged for `home` before the grace period.
pub(crate) fn compute_next_fence(
    cx: &Context<'_>,
    shard: ShardId,
    home: ShardId,
) -> Result<Fence, StoreError> {
    let mut fence = Fence { shard, below: LogIndex(cx.index.0 + 1), staged: Vec::new() };
    cx.store.visit_rows(
        &build_unfenced_prefix(home).into_prefix_range(),
        Direction::Forward,
        |_, row: UnfencedBatches| {
            // A fence cannot split the batches of one log entry.
            let is_new_log_entry =
                fence.staged.last().is_none_or(|last| last.index != row.first.index);
            if is_new_log_entry
                && (row.staged_ms >= compute_grace_cutoff_ms(cx)
                    || fence.staged.len() >= MAX_BATCHES_PER_GC_STEP)
            {
                fence.below = row.first.index;
                return ControlFlow::Break(());
            }
            let ordinals = row.first.ordinal..row.first.ordinal + row.count;
            fence.staged.extend(ordinals.map(|ordinal| BatchName { ordinal, ..row.first }));
            ControlFlow::Continue(())
        },
    )?;
    Ok(fence)
}

/// Records that `home` has committed the fence `below`.
pub(crate) fn mark_fenced(
    cx: &mut Context<'_>,
    home: ShardId,
    below: LogIndex,
) -> Result<(), StoreError> {
    let fenced_range: Range<RowKey> =
        build_unfenced_prefix(home)..build_unfenced_prefix(home).with_number(below.0);
    let rows = cx.store.load_range::<UnfencedBatches>(&fenced_range, usize::MAX)?;
    rows.iter().try_for_each(|(key, _)| cx.store.remove_row(key))
}

/// Asserts that each batch either has its count in `entry_counts` or is queued as garbage once.
pub(crate) fn assert_invariants(
    store: &dyn Store,
    entry_counts: &BTreeMap<BatchName, u32>,
) -> Result<(), StoreError> {
    let mut states = BTreeMap::new();
    for (key, state) in store.load_all::<BatchState>(RowKey::new(Table::BatchState))? {
        states.insert(key.as_ref().to_vec(), state);
    }
    for (&batch, &count) in entry_counts {
        let state = states.remove(build_state_key(batch).as_ref());
        assert_eq!(state, Some(BatchState::Referenced(count)), "reference count of batch {batch}");
    }
    for (key, batch) in store.load_all(RowKey::new(Table::Garbage))? {
        let state = states.remove(build_state_key(batch).as_ref());
        assert!(
            matches!(state, Some(BatchState::Garbage { since_ms }) if key == build_garbage_key(batch, since_ms)),
            "batch {batch} is queued as garbage, but is referenced or has the state {state:?}"
        );
    }
    assert!(states.is_empty(), "batches are neither referenced nor queued as garbage: {states:?}");
    Ok(())
}

fn compute_grace_cutoff_ms(cx: &Context<'_>) -> u64 {
    cx.leader_context.elapsed_ms.saturating_sub(GARBAGE_GRACE_PERIOD.as_millis() as u64)
}

fn load_fence(store: &dyn Store, shard: ShardId) -> Result<LogIndex, StoreError> {
    Ok(store.load_row(&RowKey::new(Table::Fence).with_number(shard.0))?.unwrap_or_default())
}

fn build_state_key(batch: BatchName) -> RowKey {
    let shard = batch.shard.0.to_be_bytes();
    let key = RowKey::new(Table::BatchState).with_bytes(&shard).with_number(batch.index.0);
    key.with_bytes(&batch.ordinal.to_be_bytes())
}

fn build_garbage_key(batch: BatchName, since_ms: u64) -> RowKey {
    let queue = RowKey::new(Table::Garbage).with_number(batch.shard.0);
    queue.with_number(since_ms).with_number(batch.index.0).with_number(batch.ordinal)
}

fn build_unfenced_prefix(home: ShardId) -> RowKey {
    RowKey::new(Table::UnfencedBatches).with_number(home.0)
}
