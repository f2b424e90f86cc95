//! The plan for rebuilding groups that have lost their majority, and the fences that it adds.

use braid_protocol::{NodeId, ShardId};
use braid_storage::RaftGroupId;
use serde::{Deserialize, Serialize};

use super::{Catalog, RecoveryFence};
use crate::identity::RaftId;

/// The groups that have no majority. The catalog's group, if included, is first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecoveryPlan {
    pub groups: Vec<GroupRecovery>,
    /// A hash of the cluster ID and of each group's surviving and lost replicas.
    pub token: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupRecovery {
    pub(crate) group: RaftGroupId,
    /// The timestamp of the survivor's last applied write. Catalog writes have no timestamp.
    pub last_write_unix_ms: Option<u64>,
    /// The replicas that have a log, in descending order of last log ID.
    pub(crate) survivors: Vec<RaftId>,
    pub(crate) lost_replicas: Vec<RaftId>,
}

impl GroupRecovery {
    /// Returns `None` for the catalog's group.
    pub fn shard(&self) -> Option<ShardId> {
        match self.group {
            RaftGroupId::Shard(shard) => Some(shard),
            RaftGroupId::Catalog => None,
        }
    }

    /// Returns the node whose replica the group is rebuilt from. If `None`, it stays unavailable.
    pub fn source_node(&self) -> Option<NodeId> {
        self.survivors.first().map(|id| id.node)
    }

    pub fn list_lost_nodes(&self) -> Vec<NodeId> {
        let mut nodes: Vec<NodeId> = self.lost_replicas.iter().map(|id| id.node).collect();
        nodes.dedup();
        nodes
    }
}

impl RecoveryPlan {
    /// Reduces each group to its survivors, with a fence effective from `catalog.version + 1`.
    pub(crate) fn fence_lost_replicas(&self, catalog: &mut Catalog) {
        for GroupRecovery { group, survivors, .. } in &self.groups {
            let is_fenced = catalog
                .membership
                .extension
                .fences
                .get(group)
                .is_some_and(|it| it.plan_token == self.token);
            let replica_set = catalog.groups.get_mut(group);
            let Some(replica_set) = replica_set.filter(|_| !is_fenced && !survivors.is_empty())
            else {
                continue;
            };
            replica_set.nodes = survivors.iter().map(|id| id.node).collect();
            replica_set.initial_members.clear();
            catalog.membership.current_move.take_if(|current_move| current_move.group == *group);
            let (version, survivors) = (catalog.version + 1, survivors.clone());
            catalog
                .membership
                .extension
                .fences
                .insert(*group, RecoveryFence { version, plan_token: self.token, survivors });
        }
    }
}
