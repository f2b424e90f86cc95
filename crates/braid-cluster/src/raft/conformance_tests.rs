//! Runs openraft's conformance suite against the log store and the state machine.

use std::sync::Arc;

use braid_protocol::{NodeId, ShardId};
use braid_storage::{Options, RaftGroupId, RealDisk, Storage};
use openraft::StorageError;
use openraft::testing::log::{StoreBuilder, Suite};
use tempfile::TempDir;

use super::{LogStore, ReplicaStateMachine};
use crate::blocking::BlockingExecutor;
use crate::identity::RaftId;
use crate::messages::raft_types::TypeConfig;

impl From<u64> for RaftId {
    fn from(node: u64) -> Self {
        Self { node: NodeId(node as u32), incarnation: 0 }
    }
}

struct DiskStoreBuilder;

impl StoreBuilder<TypeConfig, LogStore, ReplicaStateMachine, TempDir> for DiskStoreBuilder {
    async fn build(
        &self,
    ) -> Result<(TempDir, LogStore, ReplicaStateMachine), StorageError<TypeConfig>> {
        let directory = TempDir::new().unwrap();
        let disk = Arc::new(RealDisk::new(directory.path().to_owned()));
        let storage = Storage::open(disk, Options::new(NodeId(0), 0)).unwrap();
        let (group, blocking) = (RaftGroupId::Shard(ShardId(0)), BlockingExecutor::Threads);
        let result = ReplicaStateMachine::open(
            storage,
            group,
            RaftId::default(),
            blocking,
            Default::default(),
        )
        .await;
        let (state_machine, replica_state) = result.unwrap();
        Ok((directory, LogStore::new(replica_state), state_machine))
    }
}

#[tokio::test]
async fn log_store_and_state_machine_pass_openraft_suite() {
    Suite::test_all(DiskStoreBuilder).await.unwrap();
}
