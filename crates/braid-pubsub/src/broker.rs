//! A storage node's broker: each node's subscription counts, and its queue of undelivered messages.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use braid_protocol::matches_glob;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout};

use crate::protocol::{
    BrokerRequest, Message, MessageBatch, Topic, TopicKind, encode_payload, iter_topics_of_kind,
};

const MAX_MESSAGE_BATCH_BYTES: usize = 1 << 20;
const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(1);
/// The subscribers of a node that has sent no request for this long are excluded from counts.
const INACTIVITY_TIMEOUT: Duration = Duration::from_secs(3);
/// A node that has sent no request for this long is evicted.
const EVICTION_TIMEOUT: Duration = Duration::from_secs(30);
/// A new broker has no subscriptions, so it delays publishes and queries while nodes re-register.
const STARTUP_DELAY: Duration = Duration::from_secs(1);

pub(crate) struct Broker {
    incarnation_id: u64,
    ready_at: Instant,
    /// A node whose queue exceeds this size is evicted.
    max_queue_bytes: usize,
    nodes: Mutex<HashMap<u64, RegisteredNode>>,
}

struct RegisteredNode {
    subscriber_counts: BTreeMap<Topic, u64>,
    queue: VecDeque<Message>,
    queue_bytes: usize,
    notify: Arc<Notify>,
    last_request_at: Instant,
}

impl RegisteredNode {
    fn is_active(&self) -> bool {
        self.last_request_at.elapsed() < INACTIVITY_TIMEOUT
    }
}

impl Broker {
    pub fn new(max_queue_bytes: usize) -> Self {
        Self {
            incarnation_id: rand::random(),
            ready_at: Instant::now() + STARTUP_DELAY,
            max_queue_bytes,
            nodes: Mutex::default(),
        }
    }

    pub async fn handle_request(self: Arc<Self>, encoded_request: Bytes) -> Option<Bytes> {
        let request: BrokerRequest = postcard::from_bytes(&encoded_request).ok()?;
        if !matches!(
            request,
            BrokerRequest::UpdateSubscriptions { .. } | BrokerRequest::Poll { .. }
        ) && Instant::now() < self.ready_at
        {
            sleep_until(self.ready_at).await;
        }
        Some(match request {
            BrokerRequest::UpdateSubscriptions { incarnation_id, is_full_sync, counts } => {
                encode_payload(&self.update_subscriptions(incarnation_id, is_full_sync, counts))
            }
            BrokerRequest::Poll { incarnation_id } => encode_payload(&MessageBatch {
                broker_incarnation_id: self.incarnation_id,
                messages: self.poll_messages(incarnation_id).await,
            }),
            BrokerRequest::Publish(message) => encode_payload(&self.publish(&message)),
            BrokerRequest::CountSubscribers(kind, names) => {
                encode_payload(&self.count_subscribers(kind, names))
            }
            BrokerRequest::ListTopicNames(kind, pattern) => {
                encode_payload(&self.list_topic_names(kind, pattern.as_deref()))
            }
        })
    }

    fn update_subscriptions(
        &self,
        incarnation_id: u64,
        is_full_sync: bool,
        counts: Vec<(Topic, u64)>,
    ) -> bool {
        let mut nodes = self.nodes.lock();
        if is_full_sync {
            nodes.retain(|_, registered_node| {
                registered_node.last_request_at.elapsed() < EVICTION_TIMEOUT
            });
            let (subscriber_counts, queue, notify) = Default::default();
            let new_node = RegisteredNode {
                subscriber_counts,
                queue,
                queue_bytes: 0,
                notify,
                last_request_at: Instant::now(),
            };
            nodes.entry(incarnation_id).or_insert(new_node).subscriber_counts.clear();
        }
        let Some(registered_node) = nodes.get_mut(&incarnation_id) else { return false };
        registered_node.last_request_at = Instant::now();
        for (topic, count) in counts {
            match count {
                0 => registered_node.subscriber_counts.remove(&topic),
                _ => registered_node.subscriber_counts.insert(topic, count),
            };
        }
        true
    }

    async fn poll_messages(&self, incarnation_id: u64) -> Option<Vec<Message>> {
        let notify = {
            let mut nodes = self.nodes.lock();
            let registered_node = nodes.get_mut(&incarnation_id)?;
            registered_node.last_request_at = Instant::now();
            registered_node.queue.is_empty().then(|| registered_node.notify.clone())
        };
        if let Some(notify) = notify {
            let _ = timeout(LONG_POLL_TIMEOUT, notify.notified()).await;
        }
        let mut nodes = self.nodes.lock();
        let (registered_node, mut messages, mut bytes) =
            (nodes.get_mut(&incarnation_id)?, Vec::new(), 0);
        while let Some(message) =
            registered_node.queue.pop_front_if(|_| bytes < MAX_MESSAGE_BATCH_BYTES)
        {
            bytes += message.size_bytes();
            messages.push(message);
        }
        registered_node.queue_bytes -= bytes;
        Some(messages)
    }

    fn publish(&self, message: &Message) -> u64 {
        let mut receiver_count: u64 = 0;
        self.nodes.lock().retain(|_, registered_node| {
            let count: u64 = message
                .find_matching_topics(&registered_node.subscriber_counts)
                .map(|(_, count)| count)
                .sum();
            if count > 0 {
                receiver_count += if registered_node.is_active() { count } else { 0 };
                registered_node.queue.push_back(message.clone());
                registered_node.queue_bytes += message.size_bytes();
                registered_node.notify.notify_one();
            }
            registered_node.queue_bytes <= self.max_queue_bytes
                && registered_node.last_request_at.elapsed() < EVICTION_TIMEOUT
        });
        receiver_count
    }

    fn count_subscribers(&self, kind: TopicKind, names: Vec<Bytes>) -> Vec<u64> {
        let nodes = self.nodes.lock();
        let active_nodes: Vec<&RegisteredNode> =
            nodes.values().filter(|registered_node| registered_node.is_active()).collect();
        let count_for_topic = |topic: Topic| {
            active_nodes.iter().filter_map(|it| it.subscriber_counts.get(&topic)).sum()
        };
        names.into_iter().map(|name| count_for_topic(Topic { kind, name })).collect()
    }

    fn list_topic_names(&self, kind: TopicKind, pattern: Option<&[u8]>) -> BTreeSet<Bytes> {
        let nodes = self.nodes.lock();
        let active_nodes = nodes.values().filter(|registered_node| registered_node.is_active());
        let names = active_nodes
            .flat_map(|registered_node| {
                iter_topics_of_kind(&registered_node.subscriber_counts, kind)
            })
            .map(|(it, _)| &it.name);
        names.filter(|name| pattern.is_none_or(|it| matches_glob(it, name))).cloned().collect()
    }
}
