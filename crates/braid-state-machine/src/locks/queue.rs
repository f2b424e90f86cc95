//! The lock queue: a FIFO order for the requests that had a lock conflict.
//!
//! Such a request gets a ticket and waits in its router. A transaction cannot lock a key that an
//! earlier ticket waits for, which prevents starvation on a contended key. The queue affects only
//! fairness: losing a ticket does not affect correctness.

use braid_protocol::{Key, KeyDigest};
use serde::{Deserialize, Serialize};

use crate::StoreError;
use crate::context::Context;
use crate::rows::objects::ObjectId;
use crate::rows::{RowKey, Table, TypedStore};

/// The time for which an unlocked key stays reserved for a waiter. It covers two slow round trips.
const TICKET_TTL_MS: u64 = 1000;
const MAX_WAITERS: usize = 256;
const MAX_KEYS_PER_WAITER: usize = 32;

#[derive(Serialize, Deserialize)]
struct Waiter {
    ticket: u64,
    /// The awaited keys. `None` means the whole shard.
    keys: Option<Vec<KeyDigest>>,
    deadline_ms: u64,
}

impl Waiter {
    fn is_waiting_for_any(&self, keys: Option<&[&Key]>) -> bool {
        let key_sets = self.keys.as_ref().zip(keys);
        key_sets.is_none_or(|(awaited_digests, keys)| {
            keys.iter().any(|key| awaited_digests.contains(&key.digest()))
        })
    }
}

/// Returns whether an unexpired waiter ahead of `ticket` is waiting for any of `keys`.
pub(super) fn has_earlier_waiter(
    cx: &Context<'_>,
    ticket: Option<u64>,
    keys: Option<&[&Key]>,
) -> Result<bool, StoreError> {
    let is_earlier = |waiter: &&Waiter| ticket.is_none_or(|ticket| waiter.ticket < ticket);
    Ok(load_waiters(cx)?
        .iter()
        .filter(is_earlier)
        .any(|it| it.deadline_ms > cx.leader_context.elapsed_ms && it.is_waiting_for_any(keys)))
}

/// Enqueues a waiter for `keys` and returns its ticket. A query is not issued a new ticket.
pub(super) fn enqueue_waiter(
    cx: &mut Context<'_>,
    ticket: Option<u64>,
    keys: Option<&[&Key]>,
) -> Result<Option<u64>, StoreError> {
    if cx.volatile.is_some() {
        return Ok(ticket);
    }
    let ticket =
        ticket.map_or_else(|| ObjectId::allocate(cx.store).map(ObjectId::to_number), Ok)?;
    let keys =
        keys.map(|keys| keys.iter().take(MAX_KEYS_PER_WAITER).map(|key| key.digest()).collect());
    let deadline_ms = cx.leader_context.elapsed_ms + TICKET_TTL_MS;
    update_waiters(cx, |waiters| {
        waiters.retain(|it| it.ticket != ticket);
        waiters.extend((waiters.len() < MAX_WAITERS).then_some(Waiter {
            ticket,
            keys,
            deadline_ms,
        }));
    })?;
    Ok(Some(ticket))
}

/// Removes the waiter with `ticket`, and the expired waiters for any of `locked_keys`.
pub(super) fn dequeue_waiter(
    cx: &mut Context<'_>,
    ticket: Option<u64>,
    locked_keys: Option<&[&Key]>,
) -> Result<(), StoreError> {
    let now_ms = cx.leader_context.elapsed_ms;
    update_waiters(cx, |waiters| {
        waiters.retain(|it| {
            Some(it.ticket) != ticket
                && (it.deadline_ms > now_ms || !it.is_waiting_for_any(locked_keys))
        });
    })
}

/// Restarts the ticket TTL of the waiters for `keys`, which have just been unlocked.
pub(super) fn renew_waiters(cx: &mut Context<'_>, keys: Option<&[&Key]>) -> Result<(), StoreError> {
    let deadline_ms = cx.leader_context.elapsed_ms + TICKET_TTL_MS;
    update_waiters(cx, |waiters| {
        waiters
            .iter_mut()
            .filter(|it| it.is_waiting_for_any(keys))
            .for_each(|it| it.deadline_ms = deadline_ms)
    })
}

/// Removes expired waiters. A tick calls this while no key is locked.
pub(super) fn remove_expired_waiters(cx: &mut Context<'_>) -> Result<(), StoreError> {
    let has_expired =
        load_waiters(cx)?.iter().any(|it| it.deadline_ms <= cx.leader_context.elapsed_ms);
    if has_expired { dequeue_waiter(cx, None, None) } else { Ok(()) }
}

fn update_waiters(
    cx: &mut Context<'_>,
    update: impl FnOnce(&mut Vec<Waiter>),
) -> Result<(), StoreError> {
    let mut waiters = load_waiters(cx)?;
    let was_empty = waiters.is_empty();
    update(&mut waiters);
    match waiters.is_empty() {
        true if was_empty => Ok(()),
        true => cx.store.remove_row(&RowKey::new(Table::LockQueue)),
        false => cx.store.save_row(&RowKey::new(Table::LockQueue), &waiters),
    }
}

fn load_waiters(cx: &Context<'_>) -> Result<Vec<Waiter>, StoreError> {
    Ok(cx.store.load_row(&RowKey::new(Table::LockQueue))?.unwrap_or_default())
}
