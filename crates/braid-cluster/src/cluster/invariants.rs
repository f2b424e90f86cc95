//! Asserts the invariants of one node's catalog, replicas and storage, for the simulation.

use std::collections::BTreeSet;

use braid_storage::RaftGroupId;

use crate::Cluster;
use crate::catalog::Catalog;
use crate::catalog::placement::REPLICATION_FACTOR;

impl Cluster {
    /// Blocks while it reads all of this node's state.
    ///
    /// # Panics
    /// If an invariant is violated, or a row is undecodable although the storage has not failed.
    pub fn assert_invariants(&self) {
        self.node.catalog().iter().for_each(|catalog| assert_catalog_invariants(catalog));
        let Some(storage) = &self.node.storage else { return };
        // An error means that the storage is closed or has failed, which stops the node.
        if storage.assert_invariants().is_err() {
            return;
        }
        for replica in self.node.list_replicas() {
            let mut applied_state = replica.state.applied_state.lock();
            if let Some(applied_state) = &mut *applied_state
                && let Some(state_machine) = &mut applied_state.state_machine
                && let Err(error) = state_machine.assert_invariants(&applied_state.state)
            {
                assert!(storage.fatal_error().is_some(), "{}: {error}", replica.group_id);
            }
        }
    }
}

fn assert_catalog_invariants(catalog: &Catalog) {
    let is_member = |node| catalog.members.contains_key(node);
    assert!(!catalog.membership.removed.iter().any(is_member), "a removed node ID is in `members`");
    for &group in catalog.groups.keys() {
        let nodes: Vec<_> = catalog.iter_replica_nodes(group).collect();
        assert!(
            (1..=REPLICATION_FACTOR).contains(&catalog.get_assigned_nodes(group).len())
                && nodes.iter().all(|node| catalog.members.contains_key(node))
                && nodes.iter().collect::<BTreeSet<_>>().len() == nodes.len(),
            "{group} is placed on {nodes:?}, which are not 1 to {REPLICATION_FACTOR} distinct members"
        );
    }
    for &home in &catalog.homes {
        assert!(
            catalog.groups.contains_key(&RaftGroupId::Shard(home)),
            "home shard {home} is not in `groups`"
        );
    }
}
