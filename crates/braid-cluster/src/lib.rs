//! Raft-replicated shards, the peer transport, the catalog and replica placement.
//!
//! Each layer imports only the layers below it:
//!
//! | Layer | Modules |
//! |---|---|
//! | The public handle, and starting a node | `cluster`, `startup` |
//! | Serving peers | `service` |
//! | Background work | `maintenance`, `membership`, `controller` |
//! | The state that a node's tasks share | `node`, `platform` |
//! | One Raft group on one node | `replica`, `raft` |
//! | Communication between nodes | `messages`, `transport` |
//! | Metadata | `shards`, `catalog`, `identity` |

mod blocking;
mod catalog;
mod clock;
mod cluster;
mod config;
mod controller;
mod encoding;
mod error;
#[cfg(test)]
mod format_tests;
mod identity;
mod legacy;
mod maintenance;
mod membership;
mod messages;
mod node;
mod platform;
mod raft;
mod replica;
mod service;
mod shards;
mod startup;
mod trace;
mod transport;

pub use braid_protocol::Permission;
pub use catalog::change::CatalogChange;
pub use catalog::recovery::{GroupRecovery, RecoveryPlan};
pub use catalog::topology::Topology;
pub use catalog::users::{User, UserChange, Users};
pub use clock::WallClock;
pub use cluster::Cluster;
pub use config::{Config, JoinConfig};
pub use error::{CatalogChangeError, FatalError, PeerMismatch, StartError, VersionError};
pub use node::Relay;
pub use platform::Platform;
pub use shards::{
    CallError, Changes, ClusterStatus, FetchError, FetchRange, NodeState, NodeStatus,
    RebalancingStatus, ReplicaDigest, ShardStatus, Shards,
};
pub use transport::{AcceptHandler, Envelope, EnvelopeStream, Network, Resolver};

/// A `tracing` directive for the default log filter. It disables openraft, which logs every failed
/// attempt to reach a peer. This crate logs each state change once.
pub const OPENRAFT_LOG_FILTER: &str = "openraft=off";
