//! The cluster metadata: members, placement, the slot table and users.
//!
//! Bootstrap creates version 0. Each later version is committed in full in the catalog's Raft
//! group, so equal versions of one cluster's catalog are identical, and any peer can supply them.

pub(crate) mod balance;
pub(crate) mod change;
pub(crate) mod encoded;
pub(crate) mod placement;
pub(crate) mod recovery;
pub(crate) mod topology;
pub(crate) mod users;

use std::collections::{BTreeMap, BTreeSet};

use braid_protocol::{ClusterVersion, Extra, NodeId, ShardId};
use braid_storage::RaftGroupId;
use serde::{Deserialize, Serialize};

use crate::identity::RaftId;
use crate::{Topology, Users};
use placement::{REPLICATION_FACTOR, place_shards};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Serialize, Deserialize)]
pub(crate) struct ClusterId(pub u64);

impl std::fmt::Display for ClusterId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Catalog {
    /// Selects the commands, records and messages that nodes may use.
    pub cluster_version: ClusterVersion,
    pub cluster_id: ClusterId,
    /// Increases with every change to the catalog.
    pub version: u64,
    pub members: BTreeMap<NodeId, Member>,
    /// The slot table, in the form that [`Topology::new`] takes.
    pub homes: Vec<ShardId>,
    pub groups: BTreeMap<RaftGroupId, ReplicaSet>,
    pub membership: Extra<MembershipState>,
}

/// State added after bootstrap: membership changes, the replica move in progress, and the users.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MembershipState {
    pub zones: BTreeMap<NodeId, String>,
    pub decommissions: BTreeMap<NodeId, Decommission>,
    /// Removed node IDs are never reused, because their disks may hold old votes.
    pub removed: BTreeSet<NodeId>,
    /// A node has joined or been removed, so a peer list may differ from the current members.
    pub has_changed: bool,
    pub current_move: Option<ReplicaMove>,
    pub extension: Extra<MembershipExtension>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MembershipExtension {
    pub users: Users,
    /// The fence from each group's last recovery after a loss of majority.
    pub fences: Extra<BTreeMap<RaftGroupId, RecoveryFence>>,
}

/// Invalidates the replicas that predate it and are not in `survivors`, whose logs may diverge.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RecoveryFence {
    /// The first catalog version that includes this fence.
    pub version: u64,
    /// The token of the recovery plan.
    pub plan_token: u64,
    pub survivors: Vec<RaftId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Decommission {
    /// The node's replicas are moved away, but it remains a member.
    Drain,
    Remove,
}

/// The one group whose Raft membership is being changed to match its replica set. If `from` and
/// `to` are both `None`, the group is being created.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ReplicaMove {
    pub group: RaftGroupId,
    /// No longer in the replica set, but keeps its replica until the move finishes.
    pub from: Option<NodeId>,
    pub to: Option<NodeId>,
}

impl std::fmt::Display for ReplicaMove {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let group = self.group;
        match (self.from, self.to) {
            (Some(from), Some(to)) => write!(f, "moving {group} from node {from} to node {to}"),
            (None, Some(to)) => write!(f, "copying {group} to node {to}"),
            (Some(from), None) => write!(f, "removing {group} from node {from}"),
            (None, None) => write!(f, "creating {group}"),
        }
    }
}

/// The current and removed members, against which peer lists are validated.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct MemberList {
    pub members: Vec<NodeId>,
    pub removed: BTreeSet<NodeId>,
    has_changed: bool,
}

impl MemberList {
    /// Whether the peer list `listed_nodes` is valid. It is empty for a node that used `--join`.
    pub fn is_compatible_with(&self, listed_nodes: &[NodeId]) -> bool {
        let is_known = |node: &NodeId| self.members.contains(node) || self.removed.contains(node);
        if self.has_changed || listed_nodes.is_empty() {
            listed_nodes.iter().all(is_known)
        } else {
            self.members == listed_nodes
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub disk_id: u64,
    pub address: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ReplicaSet {
    /// The nodes assigned to the group. The first is its preferred leader.
    pub nodes: Vec<NodeId>,
    /// The group's initial Raft membership. Any other replica starts as a learner. Cleared after
    /// the first move, so that an initial member that returns also starts as a learner.
    pub initial_members: BTreeSet<RaftId>,
}

impl Catalog {
    /// Whether `node` is a member with `disk_id`, which is `None` if the node is not connected.
    pub fn has_member_disk(&self, node: NodeId, disk_id: Option<u64>) -> bool {
        self.members.get(&node).is_some_and(|member| Some(member.disk_id) == disk_id)
    }

    pub fn bootstrap(
        cluster_version: ClusterVersion,
        cluster_id: ClusterId,
        members: BTreeMap<NodeId, Member>,
    ) -> Self {
        let nodes: Vec<NodeId> = members.keys().copied().collect();
        let shards = place_shards(&nodes);
        let homes = shards.keys().copied().collect();
        let groups = shards
            .into_iter()
            .map(|(shard, replica_nodes)| (RaftGroupId::Shard(shard), replica_nodes));
        let groups = groups
            .chain([(RaftGroupId::Catalog, nodes.into_iter().take(REPLICATION_FACTOR).collect())]);
        let groups = groups.map(|(group, nodes): (_, Vec<NodeId>)| {
            (group, ReplicaSet { initial_members: build_raft_ids(&members, &nodes), nodes })
        });
        let groups = groups.collect();
        Self {
            cluster_version,
            cluster_id,
            version: 0,
            members,
            homes,
            groups,
            membership: Extra::default(),
        }
    }

    pub fn get_assigned_nodes(&self, group: RaftGroupId) -> &[NodeId] {
        self.groups.get(&group).map_or(&[], |replica_set| &replica_set.nodes)
    }

    /// Returns the Raft IDs that the nodes of `group` use if they are its initial members.
    pub fn compute_initial_members(&self, group: RaftGroupId) -> BTreeSet<RaftId> {
        build_raft_ids(&self.members, self.get_assigned_nodes(group))
    }

    /// Yields the nodes that have a replica of `group` or are receiving one.
    pub fn iter_replica_nodes(&self, group: RaftGroupId) -> impl Iterator<Item = NodeId> {
        let source_node =
            self.membership.current_move.filter(|it| it.group == group).and_then(|it| it.from);
        self.get_assigned_nodes(group).iter().copied().chain(source_node)
    }

    /// Lists the members that are not being drained or removed.
    pub fn list_active_nodes(&self) -> Vec<NodeId> {
        self.members
            .keys()
            .copied()
            .filter(|node| !self.membership.decommissions.contains_key(node))
            .collect()
    }

    pub fn is_being_removed(&self, node: NodeId) -> bool {
        self.membership.decommissions.get(&node) == Some(&Decommission::Remove)
    }

    pub fn list_addresses(&self) -> BTreeMap<NodeId, String> {
        self.members.iter().map(|(&node, member)| (node, member.address.clone())).collect()
    }

    pub fn to_member_list(&self) -> MemberList {
        let (members, removed) =
            (self.members.keys().copied().collect(), self.membership.removed.clone());
        MemberList { members, removed, has_changed: self.membership.has_changed }
    }

    pub fn iter_groups_on_node(
        &self,
        node: NodeId,
    ) -> impl Iterator<Item = (RaftGroupId, &ReplicaSet)> {
        let groups = self
            .groups
            .iter()
            .filter(move |(group, _)| self.iter_replica_nodes(**group).any(|it| it == node));
        groups.map(|(&group, replica_set)| (group, replica_set))
    }

    pub fn to_topology(&self) -> Topology {
        let shards = self.groups.keys().filter_map(|&group| match group {
            RaftGroupId::Shard(shard) => Some((shard, self.iter_replica_nodes(group).collect())),
            RaftGroupId::Catalog => None,
        });
        Topology::new(self.homes.clone(), shards.collect(), self.list_active_nodes().len() as u16)
    }
}

fn build_raft_ids(members: &BTreeMap<NodeId, Member>, nodes: &[NodeId]) -> BTreeSet<RaftId> {
    nodes
        .iter()
        .filter_map(|&node| Some(RaftId { node, incarnation: members.get(&node)?.disk_id }))
        .collect()
}
