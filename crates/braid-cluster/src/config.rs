//! A node's startup configuration and its validation.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use braid_protocol::{ClusterVersion, NodeId};
use braid_tls::Tls;

use crate::StartError;

/// The number of heartbeats and peer liveness checks per election timeout.
pub(crate) const TICKS_PER_TIMEOUT: u32 = 5;
/// A leader serves for this long after sending a heartbeat that a majority acknowledged. Only one
/// is in flight at a time, so this must cover two round trips at the highest tolerated latency.
pub(crate) const LEASE_TICKS: u32 = 3 * TICKS_PER_TIMEOUT;

#[derive(Clone)]
pub struct Config {
    /// Ignored by an edge, which is not a member.
    pub node_id: NodeId,
    /// Unused by an edge.
    pub data_dir: PathBuf,
    /// The peer address (`host:port`) of each storage node, including this one. An edge needs only
    /// a subset.
    pub peers: BTreeMap<NodeId, String>,
    /// The shared secret with which peers authenticate each other.
    pub secret: Option<String>,
    /// If set, peers also authenticate each other with mutual TLS.
    pub tls: Option<Tls>,
    /// Run as an edge: store no replicas, and fetch the topology from any peer.
    pub is_edge: bool,
    /// A leader that sends no heartbeat for this long is replaced. Must be equal on all nodes.
    pub election_timeout: Duration,
    /// The interval between two digest comparisons of a shard's replicas.
    pub comparison_interval: Duration,
    /// The data directory counts as full near this size, regardless of free disk space.
    pub quota_bytes: Option<u64>,
    /// Join a running cluster, and never bootstrap one. `peers` then only supplies addresses, and
    /// if `node_id` is [`Self::EDGE_NODE_ID`], the cluster assigns the ID.
    pub join: Option<JoinConfig>,
    /// A group's replicas are placed in distinct zones where possible.
    pub zone: Option<String>,
    /// The cluster versions under which this node runs. Defaults to all that this build supports.
    /// Tests set it to simulate other releases.
    pub supported_versions: RangeInclusive<ClusterVersion>,
}

#[derive(Clone)]
pub struct JoinConfig {
    /// The peer address of any member.
    pub contact: String,
    /// This node's advertised peer address.
    pub address: String,
}

impl Config {
    /// The node ID that all edges share. No storage node has it.
    pub const EDGE_NODE_ID: NodeId = NodeId(0);

    /// Configures a storage node with no secret and default timeouts.
    pub fn new(node_id: NodeId, data_dir: PathBuf, peers: BTreeMap<NodeId, String>) -> Self {
        Self {
            node_id,
            data_dir,
            peers,
            secret: None,
            tls: None,
            is_edge: false,
            election_timeout: Duration::from_millis(500),
            comparison_interval: Duration::from_mins(15),
            quota_bytes: None,
            join: None,
            zone: None,
            supported_versions: ClusterVersion::MIN..=ClusterVersion::MAX,
        }
    }

    pub(crate) fn tick_interval(&self) -> Duration {
        self.election_timeout / TICKS_PER_TIMEOUT
    }

    /// Startup also calls this. It is public so that a caller can validate before binding a port.
    pub fn validate(&self) -> Result<(), StartError> {
        if self.secret.as_deref() == Some("") {
            return Err(StartError::EmptySecret);
        }
        if !(Duration::from_millis(100)..=Duration::from_secs(60)).contains(&self.election_timeout)
        {
            return Err(StartError::ElectionTimeout(self.election_timeout));
        }
        if self.supported_versions.is_empty() {
            return Err(StartError::EmptyVersionRange(self.supported_versions.clone()));
        }
        let is_valid_zone = |zone: &str| {
            (1..=64).contains(&zone.len())
                && zone.bytes().all(|it| it.is_ascii_alphanumeric() || b".-_".contains(&it))
        };
        if let Some(zone) = self.zone.as_ref().filter(|zone| !is_valid_zone(zone)) {
            return Err(StartError::Zone(zone.clone()));
        }
        let mut addresses = self.join.iter().flat_map(|join| [&join.contact, &join.address]);
        if let Some(address) = addresses.find(|address| !is_host_and_port(address)) {
            return Err(StartError::JoinAddress(address.clone()));
        }
        if self.is_edge && self.peers.is_empty() && self.join.is_none() {
            return Err(StartError::EdgeWithoutPeers);
        }
        if !self.is_edge && self.join.is_none() && !self.peers.contains_key(&self.node_id) {
            return Err(StartError::NotInPeers(self.node_id));
        }
        if self.peers.contains_key(&Self::EDGE_NODE_ID) {
            return Err(StartError::ReservedNodeId);
        }
        let mut address_owners = BTreeMap::new();
        for (&node, address) in &self.peers {
            if !is_host_and_port(address) {
                return Err(StartError::InvalidAddress { node, address: address.clone() });
            }
            if let Some(first) = address_owners.insert(address, node) {
                let address = address.clone();
                return Err(StartError::DuplicateAddress { first, second: node, address });
            }
        }
        Ok(())
    }
}

fn is_host_and_port(address: &str) -> bool {
    let authority = address.parse::<http::uri::Authority>();
    authority.is_ok_and(|it| it.port().is_some() && !it.host().is_empty() && !address.contains('@'))
}
