//! A FIFO cache that is bounded by total weight and by a TTL.
//!
//! It uses no randomized hashing and no ambient clock, so simulations are deterministic.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

/// How long an item stays cached after its insertion.
pub(crate) const CACHE_TTL: Duration = Duration::from_secs(30);

pub(crate) struct Cache<K, V> {
    items: BTreeMap<K, V>,
    /// The key, weight and insertion time of each item, oldest first. A removed item counts
    /// towards `total_weight` until it reaches the front, which bounds the queue's length.
    insertion_queue: VecDeque<(K, u64, Duration)>,
    total_weight: u64,
    capacity: u64,
    now: Duration,
}

impl<K: Ord + Copy, V> Cache<K, V> {
    pub fn new(capacity: u64) -> Self {
        let (items, insertion_queue) = Default::default();
        Self { items, insertion_queue, total_weight: 0, capacity, now: Duration::ZERO }
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.items.get(key)
    }

    pub fn insert(&mut self, key: K, value: V, weight: u64) {
        if weight <= self.capacity && self.items.insert(key, value).is_none() {
            self.insertion_queue.push_back((key, weight, self.now));
            self.total_weight += weight;
            while self.total_weight > self.capacity {
                self.evict_oldest();
            }
        }
    }

    pub fn remove(&mut self, key: &K) {
        self.items.remove(key);
    }

    pub fn retain(&mut self, predicate: impl Fn(&K) -> bool) {
        self.items.retain(|key, _| predicate(key));
    }

    pub fn evict_expired(&mut self, now: Duration) {
        self.now = now;
        while self
            .insertion_queue
            .front()
            .is_some_and(|&(_, _, inserted_at)| inserted_at + CACHE_TTL < now)
        {
            self.evict_oldest();
        }
        self.insertion_queue.shrink_to(self.insertion_queue.len() * 4);
    }

    fn evict_oldest(&mut self) {
        if let Some((key, weight, _)) = self.insertion_queue.pop_front() {
            self.items.remove(&key);
            self.total_weight -= weight;
        }
    }
}
