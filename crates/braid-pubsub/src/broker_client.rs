//! A node's client for one broker: one loop syncs subscriptions, and another polls for messages.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use braid_cluster::{CallError, Cluster, Shards};
use braid_protocol::NodeId;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::error::Error;
use crate::memory_limits::MemoryLimits;
use crate::protocol::{BrokerRequest, MessageBatch, Topic, encode_payload};
use crate::subscriptions::Subscriptions;

const RETRY_DELAY: Duration = Duration::from_millis(50);
/// With more changed topics than this, the broker gets a full sync instead.
const MAX_CHANGED_TOPICS: usize = 4096;

pub(crate) struct BrokerClient {
    pub broker: NodeId,
    /// The topics whose counts may be stale at the broker, or `None` if it needs a full sync.
    changed_topics: Mutex<Option<BTreeSet<Topic>>>,
    sync_requested: Notify,
    /// The last subscription version that the broker received, or that failed to reach it.
    synced_version: watch::Sender<u64>,
}

impl BrokerClient {
    pub fn new(broker: NodeId) -> Self {
        Self {
            broker,
            changed_topics: Mutex::default(),
            sync_requested: Notify::new(),
            synced_version: watch::Sender::new(0),
        }
    }

    pub fn mark_topic_changed(&self, topic: &Topic) {
        let mut changed_topics = self.changed_topics.lock();
        changed_topics.as_mut().map(|topics| topics.insert(topic.clone()));
        changed_topics.take_if(|topics| topics.len() > MAX_CHANGED_TOPICS);
        self.sync_requested.notify_one();
    }

    pub async fn wait_until_synced(&self, version: u64) {
        let _ = self
            .synced_version
            .subscribe()
            .wait_for(|&synced_version| synced_version >= version)
            .await;
    }

    fn request_full_sync(&self) {
        *self.changed_topics.lock() = None;
        self.sync_requested.notify_one();
    }
}

/// This node's subscriptions, and the clients that register them with every broker.
pub(crate) struct BrokerClients {
    cluster: Arc<Cluster>,
    /// A random ID that identifies this process to the brokers.
    incarnation_id: u64,
    pub subscriptions: Mutex<Subscriptions>,
    clients: Mutex<Arc<[Arc<BrokerClient>]>>,
    /// The broker that last served a request from this node.
    preferred_broker: Mutex<Option<NodeId>>,
}

impl BrokerClients {
    /// Starts one client per cluster member, and follows changes to the membership.
    pub fn start(cluster: Arc<Cluster>, limits: MemoryLimits) -> Arc<Self> {
        let mut member_changes = cluster.subscribe_member_changes();
        let state = Arc::new(Self {
            cluster,
            incarnation_id: rand::random(),
            subscriptions: Mutex::new(Subscriptions::new(limits)),
            clients: Mutex::default(),
            preferred_broker: Mutex::default(),
        });
        let (mut tasks, task_state) = (BTreeMap::new(), state.clone());
        reconcile_broker_clients(&state, &mut tasks);
        tokio::spawn(async move {
            while member_changes.changed().await.is_ok() {
                reconcile_broker_clients(&task_state, &mut tasks);
            }
        });
        state
    }

    pub fn list_clients(&self) -> Arc<[Arc<BrokerClient>]> {
        self.clients.lock().clone()
    }

    async fn call_broker<T: DeserializeOwned>(
        &self,
        broker: NodeId,
        request: &BrokerRequest,
    ) -> Result<T, CallError> {
        let reply = self.cluster.relay_request(broker, encode_payload(request)).await?;
        postcard::from_bytes(&reply).map_err(|_| CallError::NoResponse)
    }

    /// Uses the same broker until it fails, and then tries the others in order.
    pub async fn call_any_broker<T: DeserializeOwned>(
        &self,
        request: &BrokerRequest,
        is_idempotent: bool,
    ) -> Result<T, Error> {
        let mut brokers: Vec<NodeId> =
            self.list_clients().iter().map(|broker_client| broker_client.broker).collect();
        let preferred = self.preferred_broker.lock().unwrap_or(self.cluster.local_node_id());
        let first_index = brokers.iter().position(|&broker| broker == preferred);
        let first_index =
            first_index.unwrap_or(self.incarnation_id as usize % brokers.len().max(1));
        brokers.rotate_left(first_index);
        for broker in brokers {
            match self.call_broker(broker, request).await {
                Ok(reply) => {
                    *self.preferred_broker.lock() = Some(broker);
                    return Ok(reply);
                }
                Err(CallError::NoResponse) if !is_idempotent => return Err(Error::Unknown),
                Err(_) => {}
            }
        }
        Err(Error::Unreachable)
    }
}

/// Starts and stops broker clients, so that there is one for each cluster member.
fn reconcile_broker_clients(
    state: &Arc<BrokerClients>,
    tasks: &mut BTreeMap<NodeId, (Arc<BrokerClient>, JoinHandle<()>)>,
) {
    let brokers = state.cluster.list_members();
    for (_, (broker_client, task)) in tasks.extract_if(.., |broker, _| !brokers.contains(broker)) {
        task.abort();
        broker_client.synced_version.send_replace(u64::MAX);
    }
    // This lock prevents subscription changes between a new client's first sync and its insertion
    // into `clients`.
    let _subscriptions = state.subscriptions.lock();
    for broker in brokers {
        tasks.entry(broker).or_insert_with(|| {
            let (state, broker_client) = (state.clone(), Arc::new(BrokerClient::new(broker)));
            (
                broker_client.clone(),
                tokio::spawn(async move {
                    tokio::join!(
                        sync_subscriptions(&state, &broker_client),
                        poll_messages(&state, &broker_client)
                    );
                }),
            )
        });
    }
    *state.clients.lock() =
        tasks.values().map(|(broker_client, _)| broker_client.clone()).collect();
}

async fn sync_subscriptions(state: &BrokerClients, broker_client: &BrokerClient) {
    loop {
        let (version, request) = {
            let subscriptions = state.subscriptions.lock();
            let request = state.cluster.is_reachable(broker_client.broker).then(|| {
                let changed_topics = broker_client.changed_topics.lock().replace(BTreeSet::new());
                let (is_full_sync, counts) =
                    (changed_topics.is_none(), subscriptions.count_subscribers(changed_topics));
                BrokerRequest::UpdateSubscriptions {
                    incarnation_id: state.incarnation_id,
                    is_full_sync,
                    counts,
                }
            });
            (subscriptions.version, request)
        };
        let response = match request {
            Some(request) => state.call_broker(broker_client.broker, &request).await.ok(),
            None => None,
        };
        if response != Some(true) {
            *broker_client.changed_topics.lock() = None;
        }
        if response != Some(false) {
            broker_client
                .synced_version
                .send_modify(|synced_version| *synced_version = version.max(*synced_version));
            let wait_timeout = if response.is_some() { Duration::MAX } else { RETRY_DELAY };
            let _ = timeout(wait_timeout, broker_client.sync_requested.notified()).await;
        }
    }
}

async fn poll_messages(state: &BrokerClients, broker_client: &BrokerClient) {
    let mut registered_incarnation_id: Option<u64> = None;
    loop {
        match state
            .call_broker(
                broker_client.broker,
                &BrokerRequest::Poll { incarnation_id: state.incarnation_id },
            )
            .await
        {
            Ok(MessageBatch { broker_incarnation_id, messages: Some(messages) }) => {
                registered_incarnation_id = Some(broker_incarnation_id);
                for message in messages {
                    state.subscriptions.lock().deliver_message(&message);
                    tokio::task::consume_budget().await;
                }
            }
            Ok(MessageBatch { broker_incarnation_id, messages: None }) => {
                if registered_incarnation_id.take() == Some(broker_incarnation_id) {
                    tracing::warn!(
                        "the broker on node {} dropped messages for this node's subscribers",
                        broker_client.broker
                    );
                    state.subscriptions.lock().discard_all_messages();
                }
                broker_client.request_full_sync();
                sleep(Duration::from_millis(1)).await;
            }
            Err(_) => sleep(RETRY_DELAY).await,
        }
    }
}
