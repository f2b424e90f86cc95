//! The cluster's status, the placement of partitions, and changes to the catalog.

use braid_cluster::{CatalogChange, CatalogChangeError, ClusterStatus, Permission, ReplicaDigest};
use braid_protocol::reply::Usage;
use braid_protocol::{Key, Layout, NodeId, ShardId};

use super::Router;
use crate::error::Error;

pub type Status = ClusterStatus;

/// One row of `BRAID.PARTITIONS`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partition {
    pub partition: u16,
    pub shard: ShardId,
    pub leader: Option<NodeId>,
    pub replicas: Vec<NodeId>,
    pub usage: Usage,
}

/// Why the catalog was not changed.
#[derive(Debug, thiserror::Error)]
pub enum AdminError {
    #[error(transparent)]
    Denied(#[from] Error),
    #[error(transparent)]
    Catalog(#[from] CatalogChangeError),
}

impl Router {
    pub async fn get_status(&self) -> Result<Status, Error> {
        self.caller.0.require_status_access()?;
        Ok(self.shards().get_status().await)
    }

    pub async fn change_catalog(&self, change: CatalogChange) -> Result<(), AdminError> {
        self.require_permission(Permission::Admin)?;
        Ok(self.shards().change_catalog(change).await?)
    }

    pub async fn get_replica_digests(&self) -> Result<Vec<ReplicaDigest>, Error> {
        self.require_permission(Permission::Admin)?;
        Ok(self.shards().compute_digests().await)
    }

    /// The number of storage nodes, which is the partition count of a stream with default settings.
    pub fn storage_node_count(&self) -> u16 {
        self.shards().topology().storage_node_count()
    }

    /// Expands a `Reply::Partitions`. A partition beyond `layout` is listed until it is empty.
    pub fn list_partitions(&self, key: &Key, layout: &Layout, usage: &[Usage]) -> Vec<Partition> {
        let topology = self.shards().topology();
        let used_partition_count = usage
            .iter()
            .rposition(|usage| usage.entries > 0)
            .map_or(0, |last_index| last_index + 1);
        let partition_count = layout
            .partitions
            .unwrap_or(topology.storage_node_count())
            .max(used_partition_count as u16);
        (0..partition_count)
            .zip(topology.compute_partition_shards(key, partition_count))
            .map(|(partition, shard)| Partition {
                partition,
                shard,
                leader: self.shards().leader(shard),
                replicas: topology.replicas(shard).to_vec(),
                usage: usage.get(usize::from(partition)).copied().unwrap_or_default(),
            })
            .collect()
    }
}
