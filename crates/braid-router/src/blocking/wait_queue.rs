//! The wait queues of one shard's keys, and the log indexes at which those keys last changed.

use std::collections::BTreeMap;
use std::sync::Arc;

use braid_cluster::Changes;
use braid_protocol::command::WaitQueueKey;
use braid_protocol::{KeyDigest, LogIndex};
use braid_state_machine::ChangeNotifications;
use tokio::sync::Notify;

const WAKE_BUCKET_COUNT: usize = 256;

pub(super) struct ShardWatch {
    pub cursor: LogIndex,
    /// For each bucket of key digests, an upper bound on the log index of its last notification. It
    /// tells a new waiter whether the long poll has already passed a change to its key.
    wake_index_by_bucket: Box<[LogIndex; WAKE_BUCKET_COUNT]>,
    pub keys: BTreeMap<KeyDigest, KeyWaiters>,
}

pub(super) struct KeyWaiters {
    pub wake_index: LogIndex,
    /// Readers that do not compete for entries are under `None`, and are all woken together.
    pub queues: BTreeMap<Option<WaitQueueKey>, WaitQueue>,
}

/// Keyed by ticket, which gives the order of arrival.
pub(super) type WaitQueue = BTreeMap<u64, QueueEntry>;

pub(super) struct QueueEntry {
    pub observed_index: LogIndex,
    pub can_claim: bool,
    pub is_client: bool,
    pub notify: Arc<Notify>,
}

impl ShardWatch {
    pub fn new(cursor: LogIndex) -> Self {
        Self { cursor, wake_index_by_bucket: Box::new([cursor; _]), keys: BTreeMap::new() }
    }

    pub fn get_or_create_key_waiters(&mut self, key: KeyDigest) -> &mut KeyWaiters {
        let wake_index = self.wake_index_by_bucket[get_bucket_index(key)];
        self.keys.entry(key).or_insert(KeyWaiters { wake_index, queues: BTreeMap::new() })
    }

    pub fn apply_changes(&mut self, Changes { index, notifications }: Changes) {
        self.cursor = self.cursor.max(index);
        match notifications {
            ChangeNotifications::AllKeys => {
                self.wake_index_by_bucket.fill(self.cursor);
                self.keys.values_mut().for_each(|key_waiters| key_waiters.wake(self.cursor));
            }
            ChangeNotifications::Keys(keys) => {
                for key in keys {
                    self.wake_index_by_bucket[get_bucket_index(key)] = self.cursor;
                    self.keys
                        .get_mut(&key)
                        .into_iter()
                        .for_each(|key_waiters| key_waiters.wake(self.cursor));
                }
            }
        }
    }
}

impl KeyWaiters {
    pub fn wake(&mut self, index: LogIndex) {
        if index > self.wake_index {
            self.wake_index = index;
            for (queue_key, queue) in &self.queues {
                let wake_count = if queue_key.is_some() { 1 } else { usize::MAX };
                iter_ready_waiters(queue, index)
                    .take(wake_count)
                    .for_each(|(_, entry)| entry.notify.notify_one());
            }
        }
    }
}

pub(super) fn iter_ready_waiters(
    queue: &WaitQueue,
    wake_index: LogIndex,
) -> impl Iterator<Item = (&u64, &QueueEntry)> {
    queue.iter().filter(move |(_, entry)| entry.observed_index < wake_index)
}

pub(super) fn wake_next_waiter(queue: &WaitQueue, wake_index: LogIndex) {
    iter_ready_waiters(queue, wake_index).take(1).for_each(|(_, entry)| entry.notify.notify_one());
}

fn get_bucket_index(key: KeyDigest) -> usize {
    key.0 as usize % WAKE_BUCKET_COUNT
}
