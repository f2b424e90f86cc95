//! The key locks that transactions hold.
//!
//! Invariant: only its transaction modifies a locked key. The key does not expire, and no other
//! command on it runs. So a prepared step has the same result when it is applied.

mod queue;

use std::collections::BTreeMap;

use braid_protocol::{Key, LockSet, RequestOutcome, ShardRequest, Step};
use serde::{Deserialize, Serialize};

use crate::StoreError;
use crate::context::Context;
use crate::rows::{CachedRow, CachedRows, RowKey, Table, TypedStore};

/// One row per shard, so that a request needs only one lookup while nothing is locked.
#[derive(Clone, Default, Serialize, Deserialize)]
struct LockSummary {
    transaction_count: u64,
    is_shard_locked: bool,
}

impl CachedRow for LockSummary {}

#[derive(Serialize, Deserialize)]
struct Lock {
    /// A flush ran while the key was locked. It is serialized directly after the transaction.
    is_flushed: bool,
}

pub(crate) fn is_locked(cx: &Context<'_>, key: &Key) -> Result<bool, StoreError> {
    Ok(find_first_locked(cx, &load_lock_summary(cx)?, &[key])?.is_some())
}

/// Returns [`RequestOutcome::Locked`] if a lock blocks the non-transactional `request`.
pub(crate) fn check_request_locks(
    cx: &mut Context<'_>,
    request: &ShardRequest,
) -> Result<Option<RequestOutcome>, StoreError> {
    let summary = load_lock_summary(cx)?;
    if summary.transaction_count > 0 {
        let mut keys: Vec<&Key> =
            request.watched_keys.iter().map(|watched_key| &watched_key.key).collect();
        for step in &request.steps {
            match step {
                Step::Order(order) => keys.push(&order.key),
                Step::Run(command) => {
                    let properties = command.properties();
                    if summary.is_shard_locked || properties.conflicts_with_all_locks {
                        return reject_as_locked(cx, request, None, None);
                    }
                    keys.extend(properties.keys.iter());
                }
                Step::Stage { .. } | Step::Transaction(_) | Step::Multi | Step::Ticket(_) => {}
            }
        }
        if let Some(locked_key) = find_first_locked(cx, &summary, &keys)? {
            return reject_as_locked(cx, request, Some(locked_key), Some(&keys));
        }
    }
    if let ticket @ Some(_) = request.lock_ticket() {
        queue::dequeue_waiter(cx, ticket, Some(&[]))?;
    }
    Ok(None)
}

/// Returns [`RequestOutcome::Locked`] if the transaction of `request` cannot lock `keys` yet.
pub(crate) fn check_lock_conflict(
    cx: &mut Context<'_>,
    request: &ShardRequest,
    keys: &LockSet,
) -> Result<Option<RequestOutcome>, StoreError> {
    let (summary, keys) = (load_lock_summary(cx)?, borrow_lock_set(keys));
    let keys = keys.as_deref();
    let locked_key = find_first_locked(cx, &summary, keys.unwrap_or_default())?;
    let has_conflict =
        if keys.is_some() { locked_key.is_some() } else { summary.transaction_count > 0 };
    if has_conflict || queue::has_earlier_waiter(cx, request.lock_ticket(), keys)? {
        return reject_as_locked(cx, request, locked_key, keys);
    }
    queue::dequeue_waiter(cx, request.lock_ticket(), keys).map(|()| None)
}

fn reject_as_locked(
    cx: &mut Context<'_>,
    request: &ShardRequest,
    locked_key: Option<&Key>,
    keys: Option<&[&Key]>,
) -> Result<Option<RequestOutcome>, StoreError> {
    Ok(Some(RequestOutcome::Locked(
        locked_key.cloned(),
        queue::enqueue_waiter(cx, request.lock_ticket(), keys)?,
    )))
}

pub(crate) fn expire_waiters_if_unlocked(cx: &mut Context<'_>) -> Result<(), StoreError> {
    if load_lock_summary(cx)?.transaction_count == 0 {
        queue::remove_expired_waiters(cx)
    } else {
        Ok(())
    }
}

pub(crate) fn acquire_locks(cx: &mut Context<'_>, keys: &LockSet) -> Result<(), StoreError> {
    let summary = LockSummary {
        transaction_count: load_lock_summary(cx)?.transaction_count + 1,
        is_shard_locked: keys.is_none(),
    };
    cx.store.save_row(&RowKey::new(Table::LockSummary), &summary)?;
    keys.iter()
        .flatten()
        .try_for_each(|key| cx.store.save_row(&build_lock_key(key), &Lock { is_flushed: false }))
}

/// Returns the keys that were flushed while locked. The caller must delete them.
pub(crate) fn release_locks(cx: &mut Context<'_>, keys: &LockSet) -> Result<Vec<Key>, StoreError> {
    match load_lock_summary(cx)?.transaction_count {
        0 | 1 => cx.store.remove_row(&RowKey::new(Table::LockSummary))?,
        transaction_count => cx.store.save_row(
            &RowKey::new(Table::LockSummary),
            &LockSummary { transaction_count: transaction_count - 1, is_shard_locked: false },
        )?,
    }
    let mut flushed_keys = Vec::new();
    for key in keys.iter().flatten() {
        if cx.store.load_row::<Lock>(&build_lock_key(key))?.is_some_and(|lock| lock.is_flushed) {
            flushed_keys.push(key.clone());
        }
        cx.store.remove_row(&build_lock_key(key))?;
    }
    queue::renew_waiters(cx, borrow_lock_set(keys).as_deref())?;
    Ok(flushed_keys)
}

/// Marks the locked keys of `db` for deletion on unlock, and returns their names.
pub(crate) fn defer_flush(cx: &mut Context<'_>, db: u8) -> Result<Vec<Vec<u8>>, StoreError> {
    let table = RowKey::new(Table::Lock).with_bytes(&[db]);
    let (name_offset, locks) = (
        table.as_ref().len(),
        cx.store.load_range::<Lock>(&table.into_prefix_range(), usize::MAX)?,
    );
    let mark_flushed = |(row, _): (RowKey, Lock)| {
        cx.store
            .save_row(&row, &Lock { is_flushed: true })
            .map(|()| row.as_ref()[name_offset..].to_vec())
    };
    locks.into_iter().map(mark_flushed).collect()
}

/// Lists the individually locked keys.
pub(crate) fn list_locked_keys(cx: &Context<'_>) -> Result<Vec<Key>, StoreError> {
    let decode_key =
        |(row, ()): (RowKey, ())| Key::new(row.as_ref()[1], row.as_ref()[2..].to_vec());
    Ok(cx.store.load_all(RowKey::new(Table::Lock))?.into_iter().map(decode_key).collect())
}

/// `lock_sets` has one element for each open transaction.
pub(crate) fn assert_invariants(cx: &Context<'_>, lock_sets: &[LockSet]) -> Result<(), StoreError> {
    let LockSummary { transaction_count, is_shard_locked } = load_lock_summary(cx)?;
    assert_eq!(
        (transaction_count, is_shard_locked),
        (lock_sets.len() as u64, lock_sets.contains(&None)),
        "transaction count, and whether the whole shard is locked"
    );
    assert!(
        !is_shard_locked || transaction_count == 1,
        "{transaction_count} transactions share a shard lock"
    );
    let mut owners = BTreeMap::new();
    for (owner, keys) in lock_sets.iter().enumerate() {
        for key in keys.iter().flatten() {
            let first_owner = *owners.entry(build_lock_key(key).as_ref().to_vec()).or_insert(owner);
            assert_eq!(first_owner, owner, "two transactions have locked {key:?}");
        }
    }
    let rows = cx.store.load_all::<()>(RowKey::new(Table::Lock))?;
    let rows = rows.iter().map(|(key, ())| key.as_ref());
    assert!(rows.eq(owners.keys()), "the lock rows differ from the lock sets {lock_sets:?}");
    Ok(())
}

fn find_first_locked<'k>(
    cx: &Context<'_>,
    summary: &LockSummary,
    keys: &[&'k Key],
) -> Result<Option<&'k Key>, StoreError> {
    for &key in keys.iter().take_while(|_| summary.transaction_count > 0) {
        if summary.is_shard_locked || cx.store.get(build_lock_key(key).as_ref())?.is_some() {
            return Ok(Some(key));
        }
    }
    Ok(None)
}

fn borrow_lock_set(keys: &LockSet) -> Option<Vec<&Key>> {
    keys.as_ref().map(|keys| keys.iter().collect())
}

fn load_lock_summary(cx: &Context<'_>) -> Result<LockSummary, StoreError> {
    Ok(cx.store.load_cached(&RowKey::new(Table::LockSummary))?.unwrap_or_default())
}

fn build_lock_key(key: &Key) -> RowKey {
    RowKey::new(Table::Lock).with_key(key)
}
