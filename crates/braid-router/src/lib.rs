//! The router: runs the front ends' typed requests on the shards, and returns typed replies.
//!
//! No module imports from a line above its own.
//!
//! ```text
//! operations, consumer   typed methods and the streaming consumer, for front ends
//! router                 the handle, which creates and connects the components
//! client, maintenance    one connection's requests, in order; periodic tasks of a shard's leader
//! fanout, transaction    one read for all of a stream's live readers; two-phase commit
//! pipeline, blocking     one shard request per home shard; wait queues of blocked readers
//! write, read            batch, stage and order appended entries; fetch the entries of extents
//! shard_client           each shard's session and query batcher, with retries
//! request, response, error, timeout
//! ```
//!
//! The queues between these stages have no limits of their own. Each client has one pipeline in
//! flight, so the front ends' limits on connections and pipeline size bound them.

mod blocking;
mod client;
pub mod consumer;
mod error;
mod fanout;
mod maintenance;
pub mod operations;
mod pipeline;
mod read;
mod request;
mod response;
mod router;
mod shard_client;
mod timeout;
mod transaction;
mod write;

pub use braid_auth::{
    AccessError, DEFAULT_USER, LoginError, LoginSource, LoginThrottle, Password, Revocation, Rule,
    UserId,
};
pub use braid_cluster::{
    CatalogChange, CatalogChangeError, Permission, RecoveryPlan, ReplicaDigest, User,
};

pub use client::{Caller, Client};
pub use error::Error;
pub use fanout::{FeedSubscriber, Gap, Page, PartitionReader, Start};
pub use read::{ChunkedReadError, PartitionError};
pub use request::{Append, BlockTimeout, Request};
pub use response::{Entries, FeedSlice, Format, Protocol, Response};
pub use router::{
    AdminError, GroupSummary, Listing, MAX_PAGE_ITEMS, Options, Partition, ReadinessError, Router,
    Status, StreamSummary,
};
pub use timeout::{RequestTimeout, RequestTimeoutError};
