//! Checks liveness after the faults end: every shard has a leader, all replicas are up to date and
//! identical, and no lock or garbage remains.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use braid_checker::Replica;
use braid_cluster::{Cluster, FetchError, FetchRange, NodeState, Shards};
use braid_protocol::{
    BatchName, LogIndex, NodeId, Query, QueryResult, RequestOutcome, ShardId, ShardRequest, Step,
    TransactionStep,
};

use crate::streams::Stream;
use crate::world::{GRACE_EXPIRY_DELAY_MS, World};

impl World {
    pub fn wait_until_recovered(&mut self) -> Result<()> {
        let mut synced_replicas = BTreeSet::new();
        self.retry_until_ok(100, |world| world.check_recovered(&mut synced_replicas))
            .context("the cluster did not recover")
    }

    /// Under load, replicas rarely all have zero lag at once, so `synced_replicas` accumulates.
    fn check_recovered(&mut self, synced_replicas: &mut BTreeSet<(ShardId, NodeId)>) -> Result<()> {
        for node in self.list_nodes() {
            let status =
                self.run_on_node(node, |cluster| async move { cluster.get_status().await })?;
            ensure!(status.rebalancing.is_none(), "node {node} reports {:?}", status.rebalancing);
            let members = status.nodes.iter().map(|it| (it.id, it.state));
            ensure!(
                members.eq(self.members.iter().map(|&member| (member, NodeState::Active))),
                "node {node} lists {:?}, expected {:?}",
                status.nodes,
                self.members
            );
            for shard in status.shards {
                ensure!(shard.leader.is_some(), "node {node} has no leader for shard {}", shard.id);
                let up_to_date = shard.replicas.iter().filter(|(_, lag)| *lag == Some(0));
                synced_replicas.extend(up_to_date.map(|&(replica, _)| (shard.id, replica)));
            }
        }
        let topology = self.get_topology()?;
        for shard in topology.shards() {
            let replica_count = topology.replicas(shard).len();
            ensure!(
                replica_count == self.members.len().min(3),
                "shard {shard} has {replica_count} replicas"
            );
            for &node in topology.replicas(shard) {
                ensure!(
                    synced_replicas.contains(&(shard, node)),
                    "node {node} lags in shard {shard}"
                );
            }
        }
        Ok(())
    }

    /// Returns each replica's digest. Fails unless each shard's replicas have one applied index.
    pub fn collect_replica_digests(&mut self) -> Result<Vec<Replica>> {
        let mut replicas = Vec::new();
        for node in self.members.clone() {
            let digests =
                self.run_on_node(node, |cluster| async move { cluster.compute_digests().await })?;
            replicas.extend(digests.into_iter().map(|it| Replica {
                shard: it.shard,
                node,
                applied_index: it.applied.0,
                digest: format!("{:016x}", it.digest),
            }));
        }
        let topology = self.get_topology()?;
        for shard in topology.shards() {
            let applied_indexes =
                replicas.iter().filter(|it| it.shard == shard).map(|it| it.applied_index);
            let applied_indexes: Vec<_> = applied_indexes.collect();
            let is_converged = applied_indexes.iter().all(|&index| index == applied_indexes[0]);
            ensure!(
                is_converged && applied_indexes.len() == topology.replicas(shard).len(),
                "the replicas of shard {shard} have not converged: applied indexes are {applied_indexes:?}"
            );
        }
        Ok(replicas)
    }

    /// Waits until no shard holds a lock or a commit decision for another shard.
    pub fn wait_until_unlocked(&mut self) -> Result<()> {
        let check_shards =
            |world: &mut Self| world.run_on_node(world.members[0], check_no_transactions)?;
        self.retry_until_ok(500, check_shards).context("an orphaned transaction remains")
    }

    /// Waits until garbage collection has freed every batch that no extent references.
    ///
    /// An orphaned batch needs two grace periods: one to be fenced, and one as garbage. They pass
    /// with all machines off, which is cheap to simulate and exposes writes that were not durable.
    pub fn wait_for_garbage_collection(&mut self) -> Result<()> {
        for _ in 0..2 {
            let nodes = self.list_nodes();
            nodes.iter().for_each(|&node| self.cut_power(node));
            self.run_for(GRACE_EXPIRY_DELAY_MS)?;
            nodes.iter().try_for_each(|&node| self.start_node(node))?;
            self.run_for(2500)?;
        }
        self.wait_until_recovered()?;
        self.retry_until_ok(2000, Self::check_no_garbage)
            .context("garbage collection did not finish")
    }

    fn check_no_garbage(&mut self) -> Result<()> {
        let (streams, topology) = (
            [&self.workload.streams[..], &self.workload.queues.list_streams()].concat(),
            self.get_topology()?,
        );
        let referenced = self
            .run_on_node(self.members[0], |cluster| list_referenced_batches(cluster, streams))??;
        let ordinal_count = self.state.lock().interceptor.max_batch_count as u32;
        for shard in topology.shards() {
            let node = self.choose_node(topology.replicas(shard));
            let stored = self.run_on_node(node, |cluster| {
                list_stored_batches(cluster, shard, ordinal_count)
            })??;
            if let Some(batch) = stored.difference(&referenced).next() {
                bail!("node {node} stores batch {batch}, which no extent references");
            }
        }
        Ok(())
    }
}

async fn check_no_transactions(cluster: Arc<Cluster>) -> Result<()> {
    for shard in cluster.topology().shards() {
        // Any lock conflicts with locking the whole shard. As a query, this acquires no lock.
        let lock_all =
            Step::Transaction(TransactionStep::Begin { keys: None, participants: Vec::new() });
        let request = ShardRequest { steps: vec![lock_all], ..ShardRequest::default() };
        let result = cluster.query(shard, Arc::new(Query::Requests(vec![request]))).await?;
        let is_unlocked =
            matches!(&result, QueryResult::Requests(_, it) if it[..] == [RequestOutcome::NeedsLog]);
        ensure!(is_unlocked, "locking all of shard {shard} returned {result:?}");
        let result = cluster.query(shard, Arc::new(Query::OrphanedTransactions)).await?;
        ensure!(
            result == QueryResult::OrphanedTransactions(Vec::new()),
            "shard {shard} has orphaned transactions: {result:?}"
        );
    }
    Ok(())
}

async fn list_referenced_batches(
    cluster: Arc<Cluster>,
    streams: impl IntoIterator<Item = Stream>,
) -> Result<BTreeSet<BatchName>> {
    let mut referenced = BTreeSet::new();
    for stream in streams {
        let request = ShardRequest {
            steps: vec![Step::Run(stream.build_full_xrange())],
            ..ShardRequest::default()
        };
        let home = cluster.topology().home_shard(stream.key());
        let result = cluster.query(home, Arc::new(Query::Requests(vec![request]))).await?;
        let QueryResult::Requests(_, outcomes) = &result else {
            bail!("unexpected query result: {result:?}")
        };
        let [RequestOutcome::Executed(results)] = &outcomes[..] else {
            bail!("unexpected query result: {result:?}")
        };
        let extents = results.iter().flatten().flat_map(|output| &output.extents);
        referenced.extend(extents.flat_map(|it| &it.placement.slices).map(|slice| slice.batch));
    }
    Ok(referenced)
}

/// Lists the stored batches of `shard` by fetching every possible batch name.
async fn list_stored_batches(
    cluster: Arc<Cluster>,
    shard: ShardId,
    ordinal_count: u32,
) -> Result<BTreeSet<BatchName>> {
    let Some(QueryResult::Requests(applied_index, _)) =
        cluster.query_local_replica(shard, &Query::Requests(Vec::new()))
    else {
        bail!("a replica of shard {shard} can't be read");
    };
    let mut stored = BTreeSet::new();
    for index in (1..=applied_index.0).map(LogIndex) {
        for batch in (0..ordinal_count).map(|ordinal| BatchName { shard, index, ordinal }) {
            match cluster.fetch_batches(shard, vec![FetchRange { batch, positions: 0..1 }]).await {
                Err(FetchError::Freed) => {}
                fetch_result => drop(fetch_result.map(|_| stored.insert(batch))?),
            }
        }
    }
    Ok(stored)
}
