//! Blocked readers, and the one long poll per shard that wakes them.
//!
//! A wake-up is only a hint: the woken reader repeats its read at the home shard. A reader is ready
//! when its key changed at a later log index than that of its last empty result. Readers in one
//! wait queue retry one at a time in FIFO order, so one new entry costs one read however many wait.

mod wait_queue;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use braid_cluster::Shards;
use braid_protocol::command::{WaitPosition, WaitQueueKey};
use braid_protocol::{Command, Key, KeyDigest, LogIndex, ShardId};
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use self::wait_queue::{QueueEntry, ShardWatch, WaitQueue, iter_ready_waiters, wake_next_waiter};
use crate::shard_client::ObservedIndexes;
use crate::timeout::{RETRY_DELAY, SHARD_CALL_TIMEOUT};

#[derive(Clone)]
pub(crate) struct Waiters {
    shards: Arc<dyn Shards>,
    state: Arc<Mutex<WaiterRegistry>>,
}

#[derive(Default)]
struct WaiterRegistry {
    /// Has an entry for each shard whose long poll is running.
    watches: HashMap<ShardId, ShardWatch>,
    next_ticket: u64,
}

/// One blocked reader. Dropping it removes it from its wait queues.
pub(crate) struct Waiter {
    state: Arc<Mutex<WaiterRegistry>>,
    ticket: u64,
    queue_key: Option<WaitQueueKey>,
    keys: SmallVec<(ShardId, KeyDigest), 1>,
    notify: Arc<Notify>,
}

impl Waiters {
    pub fn new(shards: Arc<dyn Shards>) -> Self {
        Self { shards, state: Arc::default() }
    }

    /// Returns the number of blocked clients, and the keys that they wait on.
    pub fn summarize_blocked_clients(&self) -> (usize, BTreeSet<KeyDigest>) {
        let state = self.state.lock();
        let (mut tickets, mut keys) = (BTreeSet::new(), BTreeSet::new());
        for (&key, key_waiters) in state.watches.values().flat_map(|watch| &watch.keys) {
            for (&ticket, _) in key_waiters.queues.values().flatten().filter(|(_, it)| it.is_client)
            {
                tickets.insert(ticket);
                keys.insert(key);
            }
        }
        (tickets.len(), keys)
    }

    pub fn count_keys_with_group_waiters(&self) -> usize {
        let state = self.state.lock();
        let keys = state.watches.values().flat_map(|watch| watch.keys.values());
        keys.filter(|key_waiters| {
            key_waiters
                .queues
                .keys()
                .any(|queue_key| matches!(queue_key, Some(WaitQueueKey::Group(_))))
        })
        .count()
    }

    /// Registers a waiter for `read`, whose result was empty at `observed_indexes`.
    pub fn register_read(&self, read: &Command, observed_indexes: &ObservedIndexes) -> Waiter {
        self.register_waiter(
            &read.get_awaited_keys(),
            read.get_wait_position(),
            observed_indexes,
            true,
        )
    }

    /// Whether other readers are waiting in a queue in which `command` would compete.
    pub fn has_wait_queue(&self, command: &Command) -> bool {
        let (topology, queue_key) = (
            self.shards.topology(),
            command.get_wait_position().map(|wait_position| wait_position.queue_key),
        );
        let state = self.state.lock();
        command.get_awaited_keys().into_iter().any(|key| {
            let key_waiters = state
                .watches
                .get(&topology.home_shard(key))
                .and_then(|it| it.keys.get(&key.digest()));
            key_waiters.is_some_and(|key_waiters| key_waiters.queues.contains_key(&queue_key))
        })
    }

    /// Resolves once every earlier waiter in the wait queues of `command` has retried at or after
    /// `observed_indexes`.
    pub async fn wait_for_earlier_waiters(
        &self,
        command: &Command,
        observed_indexes: &ObservedIndexes,
    ) {
        let wait_position = command
            .get_wait_position()
            .map(|wait_position| WaitPosition { can_claim: true, ..wait_position });
        let waiter = self.register_waiter(
            &command.get_awaited_keys(),
            wait_position,
            &ObservedIndexes::new(),
            false,
        );
        for &(shard, key) in &waiter.keys {
            let mut state = self.state.lock();
            let key_waiters =
                state.watches.get_mut(&shard).and_then(|watch| watch.keys.get_mut(&key));
            key_waiters.into_iter().for_each(|key_waiters| {
                key_waiters.wake(get_observed_index(observed_indexes, shard))
            });
        }
        waiter.wait_until_ready().await;
    }

    pub fn register_feed(&self, key: &Key, observed_indexes: &ObservedIndexes) -> Waiter {
        self.register_waiter(&[key], None, observed_indexes, false)
    }

    fn register_waiter(
        &self,
        keys: &[&Key],
        wait_position: Option<WaitPosition>,
        observed_indexes: &ObservedIndexes,
        is_client: bool,
    ) -> Waiter {
        let topology = self.shards.topology();
        let keys = keys.iter().map(|key| (topology.home_shard(key), key.digest()));
        let notify = Arc::new(Notify::new());
        let can_claim = wait_position.as_ref().is_some_and(|wait_position| wait_position.can_claim);
        let mut state = self.state.lock();
        state.next_ticket += 1;
        let (ticket, queue_key) =
            (state.next_ticket, wait_position.map(|wait_position| wait_position.queue_key));
        let waiter =
            Waiter { state: self.state.clone(), ticket, queue_key, keys: keys.collect(), notify };
        for &(shard, key) in &waiter.keys {
            let observed_index = get_observed_index(observed_indexes, shard);
            let watch = state.watches.entry(shard).or_insert_with(|| {
                tokio::spawn(self.clone().poll_shard(shard, observed_index));
                ShardWatch::new(observed_index)
            });
            let key_waiters = watch.get_or_create_key_waiters(key);
            let entry =
                QueueEntry { observed_index, can_claim, is_client, notify: waiter.notify.clone() };
            key_waiters.queues.entry(waiter.queue_key.clone()).or_default().insert(ticket, entry);
        }
        waiter
    }

    async fn poll_shard(self, shard: ShardId, mut after_index: LogIndex) {
        loop {
            let changes =
                timeout(SHARD_CALL_TIMEOUT, self.shards.wait_for_changes(shard, after_index)).await;
            let changes = changes.ok().and_then(Result::ok);
            if changes.is_none() {
                sleep(RETRY_DELAY).await;
            }
            let mut state = self.state.lock();
            match state.watches.get_mut(&shard) {
                Some(watch) if !watch.keys.is_empty() => {
                    changes.into_iter().for_each(|changes| watch.apply_changes(changes));
                    after_index = watch.cursor;
                }
                _ => {
                    state.watches.remove(&shard);
                    return;
                }
            }
        }
    }
}

impl Waiter {
    /// Resolves when the read may return data and no earlier waiter in its queue is due to retry.
    pub async fn wait_until_ready(&self) {
        loop {
            let mut is_ready = false;
            self.for_each_queue(|_, wake_index, queue| {
                is_ready |= match self.queue_key {
                    Some(_) => iter_ready_waiters(queue, wake_index)
                        .next()
                        .is_some_and(|(ticket, _)| *ticket == self.ticket),
                    None => queue
                        .get(&self.ticket)
                        .is_some_and(|entry| entry.observed_index < wake_index),
                };
            });
            if is_ready {
                return;
            }
            self.notify.notified().await;
        }
    }

    pub fn record_empty_result(&self, observed_indexes: &ObservedIndexes) {
        self.for_each_queue(|shard, wake_index, queue| {
            let advance = |entry: &mut QueueEntry| {
                entry.observed_index =
                    entry.observed_index.max(get_observed_index(observed_indexes, shard))
            };
            queue.get_mut(&self.ticket).into_iter().for_each(advance);
            if self.queue_key.is_some() {
                // The empty result also holds for the queue's other waiters, unless they can claim.
                queue.values_mut().filter(|entry| !entry.can_claim).for_each(advance);
                wake_next_waiter(queue, wake_index);
            }
        });
    }

    fn for_each_queue(&self, mut visit: impl FnMut(ShardId, LogIndex, &mut WaitQueue)) {
        let mut state = self.state.lock();
        for &(shard, key) in &self.keys {
            if let Some(watch) = state.watches.get_mut(&shard)
                && let Some(key_waiters) = watch.keys.get_mut(&key)
                && let Some(queue) = key_waiters.queues.get_mut(&self.queue_key)
            {
                visit(shard, key_waiters.wake_index, queue);
                if queue.is_empty() {
                    key_waiters.queues.remove(&self.queue_key);
                }
                if key_waiters.queues.is_empty() {
                    watch.keys.remove(&key);
                }
            }
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.for_each_queue(|_, wake_index, queue| {
            queue.remove(&self.ticket);
            if self.queue_key.is_some() {
                wake_next_waiter(queue, wake_index);
            }
        });
    }
}

fn get_observed_index(observed_indexes: &ObservedIndexes, shard: ShardId) -> LogIndex {
    observed_indexes
        .iter()
        .find(|(home, _)| *home == shard)
        .map(|(_, index)| *index)
        .unwrap_or_default()
}
