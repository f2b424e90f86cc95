//! A client's handle on its subscriptions and its delivery queue.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::join_all;

use crate::broker_client::BrokerClients;
use crate::error::Error;
use crate::protocol::{Topic, TopicKind, iter_topics_of_kind};
use crate::subscriptions::{Delivery, DeliveryQueue, Subscriptions};

/// One client's subscriptions. Dropping it unsubscribes from all of its topics.
pub struct Subscriber {
    broker_clients: Arc<BrokerClients>,
    id: u64,
    delivery_queue: Arc<DeliveryQueue>,
    topics: BTreeMap<Topic, ()>,
    /// The number of subscribed topics, indexed by [`TopicKind`].
    topic_counts: [usize; 3],
}

impl Subscriber {
    pub(crate) fn new(
        broker_clients: Arc<BrokerClients>,
        on_loss: Box<dyn Fn() + Send + Sync>,
    ) -> Self {
        let id = broker_clients.subscriptions.lock().allocate_subscriber_id();
        let delivery_queue = Arc::new(DeliveryQueue::new(on_loss));
        Self { broker_clients, id, delivery_queue, topics: BTreeMap::new(), topic_counts: [0; 3] }
    }

    pub fn topic_count(&self, kind: TopicKind) -> usize {
        self.topic_counts[kind as usize]
    }

    pub fn list_topics(&self, kind: TopicKind) -> Vec<Topic> {
        iter_topics_of_kind(&self.topics, kind).map(|(topic, ())| topic.clone()).collect()
    }

    /// Fails if subscribing to `topics` would exceed the node's limit on the size of subscriptions.
    pub fn check_capacity(&self, topics: &[Topic]) -> Result<(), Error> {
        let requested_bytes: usize = topics.iter().map(Topic::size_bytes).sum();
        let has_capacity = self.broker_clients.subscriptions.lock().has_capacity(requested_bytes);
        has_capacity.then_some(()).ok_or(Error::TooManySubscriptions)
    }

    pub fn subscribe(&mut self, topic: &Topic) {
        if self.topics.insert(topic.clone(), ()).is_none() {
            self.topic_counts[topic.kind as usize] += 1;
            self.update_subscriptions(topic, |subscriptions| {
                subscriptions.insert(topic, self.id, self.delivery_queue.clone());
            });
        }
    }

    pub fn unsubscribe(&mut self, topic: &Topic) {
        if self.topics.remove(topic).is_some() {
            self.topic_counts[topic.kind as usize] -= 1;
            self.update_subscriptions(topic, |subscriptions| subscriptions.remove(topic, self.id));
        }
    }

    fn update_subscriptions(&self, topic: &Topic, update: impl FnOnce(&mut Subscriptions)) {
        let mut subscriptions = self.broker_clients.subscriptions.lock();
        update(&mut subscriptions);
        self.broker_clients
            .list_clients()
            .iter()
            .for_each(|broker_client| broker_client.mark_topic_changed(topic));
    }

    /// Waits until every reachable broker has received all subscription changes so far.
    pub async fn wait_until_synced(&self) {
        let version = self.broker_clients.subscriptions.lock().version;
        let clients = self.broker_clients.list_clients();
        join_all(clients.iter().map(|broker_client| broker_client.wait_until_synced(version)))
            .await;
    }

    pub fn poll_ready(&self, cx: &Context<'_>) -> Poll<()> {
        self.delivery_queue.poll_ready(cx)
    }

    /// Pops the next delivery, skipping those for topics that are no longer subscribed.
    pub fn pop_delivery(&self) -> Option<Arc<Delivery>> {
        self.delivery_queue.pop(|topic| self.topics.contains_key(topic))
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        let topics: Vec<Topic> = self.topics.keys().cloned().collect();
        topics.iter().for_each(|topic| self.unsubscribe(topic));
    }
}
