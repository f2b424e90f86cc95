//! The catalog changes that an operator or a joining node can request. Each is idempotent.

use std::ops::RangeInclusive;

use braid_protocol::{ClusterVersion, NodeId};
use serde::{Deserialize, Serialize};

use crate::{RecoveryPlan, UserChange};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CatalogChange {
    /// If `node` is `None`, uses the ID of the member at `address`, or else assigns a new ID.
    Join {
        node: Option<NodeId>,
        disk_id: u64,
        address: String,
        supported_versions: RangeInclusive<ClusterVersion>,
    },
    Drain(NodeId),
    Remove(NodeId),
    /// Cancels a drain, or a removal that has not finished.
    CancelDecommission(NodeId),
    User(Box<UserChange>),
    /// Fences the lost replicas of the plan's groups.
    Recover(Box<RecoveryPlan>),
}
