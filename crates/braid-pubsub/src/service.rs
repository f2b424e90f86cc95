//! The pub/sub API of a node.

use std::collections::BTreeMap;
use std::sync::Arc;

use braid_cluster::Cluster;
use braid_memory::MemoryBudget;
use bytes::Bytes;

use crate::broker::Broker;
use crate::broker_client::BrokerClients;
use crate::error::Error;
use crate::memory_limits::MemoryLimits;
use crate::protocol::{BrokerRequest, MAX_MESSAGE_BYTES, Message, TopicKind};
use crate::subscriber::Subscriber;

/// A handle on this node's pub/sub service. Cheap to clone.
#[derive(Clone)]
pub struct PubSub(Arc<BrokerClients>);

impl PubSub {
    /// Whether so many messages are queued that stalled subscribers should be disconnected.
    pub fn is_under_memory_pressure(&self) -> bool {
        self.0.subscriptions.lock().is_under_memory_pressure()
    }

    /// Starts the broker and the broker clients. Their tasks run until the runtime shuts down.
    pub fn start(cluster: Arc<Cluster>, memory: &MemoryBudget) -> Self {
        let limits = MemoryLimits::from_budget(memory);
        let broker = Arc::new(Broker::new(limits.max_broker_queue_bytes));
        cluster.set_relay_handler(Box::new(move |request| {
            Box::pin(broker.clone().handle_request(request))
        }));
        Self(BrokerClients::start(cluster, limits))
    }

    /// Creates a subscriber. `on_loss` is called when messages are dropped, which ends delivery.
    pub fn create_subscriber(&self, on_loss: impl Fn() + Send + Sync + 'static) -> Subscriber {
        Subscriber::new(self.0.clone(), Box::new(on_loss))
    }

    /// Returns the number of subscriptions in the cluster that received `message`.
    pub async fn publish(&self, message: Message) -> Result<u64, Error> {
        if message.size_bytes() > MAX_MESSAGE_BYTES {
            return Err(Error::MessageTooLarge);
        }
        self.0.call_any_broker(&BrokerRequest::Publish(message), false).await
    }

    /// Returns the cluster-wide subscriber count for each of `names`.
    pub async fn count_subscribers(
        &self,
        kind: TopicKind,
        names: Vec<Bytes>,
    ) -> Result<Vec<u64>, Error> {
        self.0.call_any_broker(&BrokerRequest::CountSubscribers(kind, names), true).await
    }

    /// Returns the sorted topic names that match `pattern` and have a subscriber in the cluster.
    pub async fn list_topic_names(
        &self,
        kind: TopicKind,
        pattern: Option<Bytes>,
    ) -> Result<Vec<Bytes>, Error> {
        self.0.call_any_broker(&BrokerRequest::ListTopicNames(kind, pattern), true).await
    }

    /// Counts the topics of each kind that this node's clients subscribe to.
    pub fn count_local_topics(&self) -> BTreeMap<TopicKind, usize> {
        self.0.subscriptions.lock().count_topics_by_kind()
    }
}
