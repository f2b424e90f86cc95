//! Cluster-wide publish and subscribe. Messages are not persisted.
//!
//! ```text
//! publisher -> its node's broker (on an edge, any one broker) -> the nodes that have a subscriber
//! ```
//!
//! Every storage node runs a broker. Each node sends its subscriptions to every broker, and polls
//! them all. So any one broker can count the receivers, and a publisher's messages stay in order.

mod broker;
mod broker_client;
mod error;
mod memory_limits;
mod protocol;
mod service;
mod subscriber;
mod subscriptions;

pub use error::Error;
pub use protocol::{Message, Topic, TopicKind};
pub use service::PubSub;
pub use subscriber::Subscriber;
pub use subscriptions::Delivery;
