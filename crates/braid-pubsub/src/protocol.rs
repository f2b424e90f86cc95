//! The wire protocol between nodes and brokers, and matching of messages to topics.

use std::collections::BTreeMap;

use braid_protocol::matches_glob;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub(crate) const MAX_MESSAGE_BYTES: usize = 16 << 20;
/// The bookkeeping overhead that is counted per stored message or topic.
const OVERHEAD_BYTES: usize = 96;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum TopicKind {
    Channel,
    /// `SSUBSCRIBE` channels have a separate namespace, which patterns do not match.
    ShardChannel,
    Pattern,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Topic {
    pub kind: TopicKind,
    pub name: Bytes,
}

impl Topic {
    pub(crate) fn size_bytes(&self) -> usize {
        self.name.len() + OVERHEAD_BYTES
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message {
    /// Never a pattern.
    pub channel: Topic,
    pub payload: Bytes,
}

impl Message {
    pub(crate) fn size_bytes(&self) -> usize {
        self.channel.size_bytes() + self.payload.len()
    }

    /// Returns the entries of `table` whose topics match this message: its channel, then patterns.
    pub(crate) fn find_matching_topics<'a, T>(
        &self,
        table: &'a BTreeMap<Topic, T>,
    ) -> impl Iterator<Item = (&'a Topic, &'a T)> {
        let patterns = iter_topics_of_kind(table, TopicKind::Pattern)
            .take_while(|_| self.channel.kind == TopicKind::Channel)
            .filter(|(pattern, _)| matches_glob(&pattern.name, &self.channel.name));
        table.get_key_value(&self.channel).into_iter().chain(patterns)
    }
}

pub(crate) fn iter_topics_of_kind<T>(
    table: &BTreeMap<Topic, T>,
    kind: TopicKind,
) -> impl Iterator<Item = (&Topic, &T)> {
    table.range(Topic { kind, name: Bytes::new() }..).take_while(move |(it, _)| it.kind == kind)
}

#[derive(Serialize, Deserialize)]
pub(crate) enum BrokerRequest {
    /// Sets a node's subscriber counts for some topics, or with `is_full_sync` for all. The reply
    /// is false if the broker requires a full sync.
    UpdateSubscriptions {
        incarnation_id: u64,
        is_full_sync: bool,
        counts: Vec<(Topic, u64)>,
    },
    /// Long-polls for a node's next [`MessageBatch`].
    Poll {
        incarnation_id: u64,
    },
    Publish(Message),
    CountSubscribers(TopicKind, Vec<Bytes>),
    ListTopicNames(TopicKind, Option<Bytes>),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct MessageBatch {
    /// Identifies the broker's process, and changes when it restarts.
    pub broker_incarnation_id: u64,
    /// `None` if the node is not registered with the broker, or has been evicted.
    pub messages: Option<Vec<Message>>,
}

pub(crate) fn encode_payload(value: &impl Serialize) -> Bytes {
    postcard::to_vec(value).expect("postcard encodes every derived type").into()
}
