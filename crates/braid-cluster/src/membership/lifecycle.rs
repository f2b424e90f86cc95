//! Creates and deletes this node's replicas, as the catalog assigns them.
//!
//! Invariant: a Raft ID identifies one replica lifetime. A recreated replica gets a new ID.

use std::sync::Arc;

use braid_storage::{RaftGroupId, Storage};
use rand::RngExt;

use crate::catalog::{Catalog, ReplicaSet};
use crate::identity::RaftId;
use crate::identity::history::History;
use crate::node::Node;
use crate::replica::{Replica, ReplicaDependencies};
use crate::{FatalError, controller};

impl Node {
    fn get_stored_state(&self) -> Option<(&Storage, &History)> {
        self.storage.as_ref().zip(self.peers.history.as_deref())
    }

    /// Deletes the local replicas that `catalog` no longer assigns to this node.
    pub async fn delete_moved_replicas(&self, catalog: &Catalog) -> Result<(), FatalError> {
        let (Some(storage), local_node_id) = (&self.storage, self.config.node_id) else {
            return Ok(());
        };
        for group in storage.list_groups() {
            if catalog.iter_replica_nodes(group).all(|node| node != local_node_id) {
                self.delete_replica(group).await?;
                tracing::info!("deleted this node's replica of {group}, which has moved");
            }
        }
        if catalog.membership.removed.contains(&local_node_id) {
            Err(FatalError::Removed)
        } else {
            Ok(())
        }
    }

    /// Deletes the replicas fenced by a recovery after this node's current catalog version. Must
    /// run before `next_catalog` is stored, or they could survive a crash.
    pub async fn delete_fenced_replicas(&self, next_catalog: &Catalog) -> Result<(), FatalError> {
        let Some((storage, history)) = self.get_stored_state() else { return Ok(()) };
        let (node, local_version) =
            (self.config.node_id, self.catalog().map_or(0, |it| it.version));
        for (&group, fence) in next_catalog.membership.extension.fences.iter() {
            let id = history.get_incarnation(group).map(|incarnation| RaftId { node, incarnation });
            let is_survivor = id.is_some_and(|id| fence.survivors.contains(&id));
            if local_version < fence.version
                && !is_survivor
                && storage.list_groups().contains(&group)
            {
                self.delete_replica(group).await?;
                tracing::warn!(
                    "deleted this node's replica of {group}, which was rebuilt without it"
                );
            }
        }
        Ok(())
    }

    pub async fn start_replicas(self: &Arc<Self>, catalog: &Catalog) -> Result<(), FatalError> {
        let Some((storage, history)) = self.get_stored_state() else { return Ok(()) };
        for (group, replica_set) in catalog.iter_groups_on_node(self.config.node_id) {
            if self.replica(group).is_some() {
                continue;
            }
            let id = self.assign_raft_id(storage, history, group, replica_set).await?;
            let dependencies = ReplicaDependencies {
                storage: storage.clone(),
                peers: self.peers.clone(),
                blocking: self.blocking.clone(),
                committed_catalog: self.committed_catalog.clone(),
                fatal_error: self.fatal_error.clone(),
            };
            let replica = Arc::new(Replica::start(dependencies, group, id, replica_set).await?);
            self.replicas.insert(group, replica.clone());
            self.peers
                .update_status(|status| status.replicas.insert(group, id.incarnation).is_none());
            self.spawn(controller::run_replica_controller(self.clone(), replica));
        }
        Ok(())
    }

    /// Returns the stored replica's ID, or assigns a new one to a replica about to be created.
    async fn assign_raft_id(
        &self,
        storage: &Storage,
        history: &History,
        group: RaftGroupId,
        replica_set: &ReplicaSet,
    ) -> Result<RaftId, FatalError> {
        let node = self.config.node_id;
        if let Some(incarnation) = history.get_incarnation(group) {
            let id = RaftId { node, incarnation };
            let is_initial_member =
                replica_set.initial_members.contains(&id) && !history.has_incarnation_record(group);
            if is_initial_member || storage.list_groups().contains(&group) {
                return Ok(id);
            }
        }
        // Completes a deletion that a crash interrupted.
        self.delete_replica(group).await?;
        let incarnation = self.peers.random.lock().random();
        history.set_incarnation(group, Some(incarnation)).await?;
        Ok(RaftId { node, incarnation })
    }

    /// Stops the replica, if it is running, and keeps its data.
    pub async fn stop_replica(&self, group: RaftGroupId) {
        self.peers.update_status(|status| status.replicas.remove(&group).is_some());
        if let Some((_, replica)) = self.replicas.remove(&group) {
            replica.stop_token.cancel();
            let _ = replica.raft.shutdown().await;
        }
    }

    pub async fn delete_replica(&self, group: RaftGroupId) -> Result<(), FatalError> {
        let Some((storage, history)) = self.get_stored_state() else { return Ok(()) };
        self.stop_replica(group).await;
        history.set_incarnation(group, None).await?;
        let storage = storage.clone();
        Ok(self.blocking.run(move || storage.remove_group(group)).await?)
    }
}
