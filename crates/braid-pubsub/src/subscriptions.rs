//! This node's subscriptions, and a bounded delivery queue for each subscriber.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;

use crate::memory_limits::MemoryLimits;
use crate::protocol::{Message, Topic, TopicKind, iter_topics_of_kind};

/// A message and the topic that matched it. Shared by all subscribers of that topic.
#[derive(Debug)]
pub struct Delivery {
    pub topic: Topic,
    pub message: Message,
    total_queued_bytes: Arc<Mutex<usize>>,
}

impl Drop for Delivery {
    fn drop(&mut self) {
        *self.total_queued_bytes.lock() -= self.message.size_bytes();
    }
}

pub(crate) struct DeliveryQueue {
    /// The deliveries and their size in bytes, or `None` once any delivery was dropped.
    contents: Mutex<Option<(VecDeque<Arc<Delivery>>, usize)>>,
    waker: AtomicWaker,
    on_loss: Box<dyn Fn() + Send + Sync>,
}

impl DeliveryQueue {
    pub fn new(on_loss: Box<dyn Fn() + Send + Sync>) -> Self {
        Self { contents: Mutex::new(Some(Default::default())), waker: AtomicWaker::new(), on_loss }
    }

    pub fn poll_ready(&self, cx: &Context<'_>) -> Poll<()> {
        self.waker.register(cx.waker());
        let has_deliveries =
            self.contents.lock().as_ref().is_some_and(|(queue, _)| !queue.is_empty());
        if has_deliveries { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Pops the next delivery whose topic passes `is_subscribed`, and drops those before it.
    pub fn pop(&self, is_subscribed: impl Fn(&Topic) -> bool) -> Option<Arc<Delivery>> {
        let mut contents = self.contents.lock();
        let (queue, bytes) = contents.as_mut()?;
        loop {
            let delivery = queue.pop_front()?;
            *bytes -= delivery.message.size_bytes();
            if is_subscribed(&delivery.topic) {
                return Some(delivery);
            }
        }
    }

    fn push(&self, delivery: &Arc<Delivery>, limit_bytes: usize) {
        let is_over_limit = self.contents.lock().as_mut().is_some_and(|(queue, bytes)| {
            queue.push_back(delivery.clone());
            *bytes += delivery.message.size_bytes();
            *bytes > limit_bytes
        });
        if is_over_limit { self.discard_messages() } else { self.waker.wake() }
    }

    fn discard_messages(&self) {
        if self.contents.lock().take().is_some() {
            (self.on_loss)();
        }
    }
}

pub(crate) struct Subscriptions {
    limits: MemoryLimits,
    /// Incremented on each subscription change.
    pub version: u64,
    topics: BTreeMap<Topic, HashMap<u64, Arc<DeliveryQueue>>>,
    subscription_bytes: usize,
    total_queued_bytes: Arc<Mutex<usize>>,
    last_id: u64,
}

impl Subscriptions {
    pub fn new(limits: MemoryLimits) -> Self {
        Self {
            limits,
            version: 0,
            topics: BTreeMap::new(),
            subscription_bytes: 0,
            total_queued_bytes: Arc::default(),
            last_id: 0,
        }
    }

    pub fn allocate_subscriber_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Whether the subscriptions may grow by `bytes`.
    pub fn has_capacity(&self, bytes: usize) -> bool {
        self.subscription_bytes + bytes <= self.limits.max_subscription_bytes
    }

    pub fn insert(&mut self, topic: &Topic, subscriber_id: u64, queue: Arc<DeliveryQueue>) {
        self.version += 1;
        self.subscription_bytes += topic.size_bytes();
        self.topics.entry(topic.clone()).or_default().insert(subscriber_id, queue);
    }

    pub fn remove(&mut self, topic: &Topic, subscriber_id: u64) {
        self.version += 1;
        self.subscription_bytes -= topic.size_bytes();
        let subscribers = self.topics.entry(topic.clone()).or_default();
        subscribers.remove(&subscriber_id);
        if subscribers.is_empty() {
            self.topics.remove(topic);
        }
    }

    /// Returns the subscriber count for each of `topics`, or for all subscribed topics if `None`.
    pub fn count_subscribers(&self, topics: Option<BTreeSet<Topic>>) -> Vec<(Topic, u64)> {
        let topics = topics.unwrap_or_else(|| self.topics.keys().cloned().collect());
        let count = |topic: &Topic| {
            self.topics.get(topic).map_or(0, |subscribers| subscribers.len() as u64)
        };
        topics
            .into_iter()
            .map(|topic| (count(&topic), topic))
            .map(|(subscriber_count, it)| (it, subscriber_count))
            .collect()
    }

    pub fn count_topics_by_kind(&self) -> BTreeMap<TopicKind, usize> {
        let kinds = [TopicKind::Channel, TopicKind::ShardChannel, TopicKind::Pattern];
        kinds.map(|kind| (kind, iter_topics_of_kind(&self.topics, kind).count())).into()
    }

    pub fn deliver_message(&self, message: &Message) {
        for (topic, delivery_queues) in message.find_matching_topics(&self.topics) {
            let total_queued_bytes = self.total_queued_bytes.clone();
            let limit_bytes =
                self.limits.compute_queue_limit(*total_queued_bytes.lock(), message.size_bytes());
            *total_queued_bytes.lock() += message.size_bytes();
            let delivery = Arc::new(Delivery {
                topic: topic.clone(),
                message: message.clone(),
                total_queued_bytes,
            });
            delivery_queues
                .values()
                .for_each(|delivery_queue| delivery_queue.push(&delivery, limit_bytes));
        }
    }

    pub fn is_under_memory_pressure(&self) -> bool {
        *self.total_queued_bytes.lock() >= self.limits.pressure_bytes
    }

    pub fn discard_all_messages(&self) {
        self.topics
            .values()
            .flat_map(HashMap::values)
            .for_each(|delivery_queue| delivery_queue.discard_messages());
    }
}
