//! A client for Braid's gRPC API that fails over when its node crashes or stops responding.
//!
//! ```no_run
//! # async fn example() -> Result<(), braid_client::Error> {
//! use braid_client::{Client, Event, Field, Options, Start};
//!
//! let client = Client::connect(["10.0.0.1:6380", "10.0.0.2:6380"], Options::default()).await?;
//! let mut subscription = client.subscribe("orders", Start::Now).await?;
//! let id = client.producer("orders").send([Field::new("item", "tea")]).await?.await?;
//! if let Event::Entry(entry) = subscription.next().await? {
//!     assert_eq!(entry.id, id);
//! }
//! # Ok(())
//! # }
//! ```

mod client;
mod consumer;
mod error;
mod node_pool;
mod options;
mod producer;
mod streaming_call;
mod subscription;

pub use braid_api::v1::{
    Cluster, Entry, Field, Gap, Group, GroupSettings, Node, Partition, RangeRequest, RangeResponse,
    Rebalancing, Replica, Shard, Stream, StreamSettings,
};
pub use tonic::Code;

pub use crate::client::Client;
pub use crate::consumer::Consumer;
pub use crate::error::Error;
pub use crate::options::{Options, Tls};
pub use crate::producer::{Producer, Receipt};
pub use crate::subscription::{Event, Start, Subscription};
