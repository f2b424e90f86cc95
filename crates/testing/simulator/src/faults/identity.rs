//! Reproduces cases where a replica that lost state could be confused with its earlier incarnation.

use anyhow::{Context, Result};
use braid_checker::Tag;
use braid_cluster::{CatalogChange, Shards};
use braid_protocol::{Command, Key, LogIndex, NodeId, Query, QueryResult, ShardId};
use braid_router::Request;
use rand::RngExt;

use super::membership::REPLICA_COUNT;
use crate::coverage::Event;
use crate::streams::{EVENTS, Stream};
use crate::world::World;

const PADDING_ENTRY_BYTES: usize = 64 << 10;
/// The padding entries exceed the 1 MiB limit of one append, so a replay takes several appends.
const PADDING_ENTRY_COUNT: u32 = 24;
const REPLAY_BYTES_PER_MS: u64 = 4 << 10;
const REBALANCE_TIMEOUT_MS: u64 = 20_000;

impl World {
    /// The initial member of a one-node cluster loses a replica and regains it. The leader crashes
    /// when that node has replayed only the start of the log, where it is the only voter.
    pub(super) fn crash_leader_during_replay(&mut self) -> Result<()> {
        self.replace_damaged_disk()?;
        let (initial_member, key) = (self.members[0], Key::new(0, "padding"));
        let (shard, padding_stream) =
            (self.get_topology()?.home_shard(&key), Stream::from_key(key.clone()));
        for serial in 0..PADDING_ENTRY_COUNT {
            let tags = [Tag { writer: 0, serial }];
            let build_request = || padding_stream.build_xadd(&tags, PADDING_ENTRY_BYTES, false);
            self.retry_until_ok(100, |world| world.send_pipeline(vec![build_request()]))?;
        }
        self.grow_cluster(REPLICA_COUNT)?;
        self.wait_until_recovered()?;
        self.change_catalog(CatalogChange::Drain(initial_member))?;
        self.wait_until_drained(initial_member)?;

        self.network.lock().faults.ingress_bytes_per_ms.insert(initial_member, REPLAY_BYTES_PER_MS);
        // Replies to this node's clients queue behind the replay traffic.
        self.state.lock().allow_outage(Some(initial_member));
        self.change_catalog(CatalogChange::CancelDecommission(initial_member))?;
        let is_replaying =
            |world: &Self| world.get_applied_index(initial_member, shard) > Some(LogIndex(0));
        let leader =
            self.run_until(REBALANCE_TIMEOUT_MS, is_replaying)?.then(|| self.find_leader(shard));
        self.network.lock().faults.ingress_bytes_per_ms.clear();
        if let Some(leader) = leader.flatten() {
            self.state.lock().count_event(Event::LeaderDiedDuringReplay);
            // The shard has only two voters.
            self.state.lock().allow_outage(None);
            self.cut_power(leader);
            self.reset_node_connections(leader);
            self.hold_fault(2500)?;
            self.start_node(leader)?;
        }
        let build_request = || Request::Command(Command::Delete(vec![key.clone()]));
        self.retry_until_ok(100, |world| world.send_pipeline(vec![build_request()])).map(drop)
    }

    fn get_applied_index(&self, node: NodeId, shard: ShardId) -> Option<LogIndex> {
        match self.machines[&node]
            .cluster()?
            .query_local_replica(shard, &Query::Requests(Vec::new()))?
        {
            QueryResult::Requests(applied_index, _) => Some(applied_index),
            _ => None,
        }
    }

    /// A shard moves off one node and back while another voter is down and being removed. That
    /// voter restarts with the old membership, in a network partition with the new, empty replica.
    pub(super) fn restart_stale_voter(&mut self) -> Result<()> {
        self.replace_damaged_disk()?;
        // With one extra node, the shard can only move back to the node that it left.
        self.grow_cluster(REPLICA_COUNT + 1)?;
        while self.members.len() > REPLICA_COUNT + 1 {
            self.remove_node()?;
        }
        let drained_node = self.choose_data_loss_target()?;
        self.change_catalog(CatalogChange::Drain(drained_node))?;
        let is_moving =
            |world: &Self| world.find_shard_leaving(drained_node, drained_node).is_some();
        self.run_until(REBALANCE_TIMEOUT_MS, is_moving)?;
        let Some(shard) = self.find_shard_leaving(drained_node, drained_node) else {
            return self.change_catalog(CatalogChange::CancelDecommission(drained_node));
        };
        let topology = self.machines[&drained_node]
            .cluster()
            .context("the drained node is not running")?
            .topology();
        let stale_voter = topology.replicas(shard)[self.rng.random_range(0..2)];
        self.cut_power(stale_voter);
        self.change_catalog(CatalogChange::CancelDecommission(drained_node))?;
        self.begin_removal(stale_voter)?;

        let is_moving_back =
            |world: &Self| world.find_shard_leaving(stale_voter, drained_node) == Some(shard);
        if self.run_until(REBALANCE_TIMEOUT_MS, is_moving_back)? {
            self.state.lock().count_event(Event::StaleVoterMetEmptyReplica);
            let mut links =
                [self.list_node_links(stale_voter), self.list_node_links(drained_node)].concat();
            links.retain(|&link| {
                link != (stale_voter, drained_node) && link != (drained_node, stale_voter)
            });
            self.state.lock().allow_outage(None);
            self.with_blocked_links(links, |world| {
                world.start_node(stale_voter)?;
                world.run_for(4000)
            })?;
        }
        self.finish_removal(stale_voter)
    }

    /// Finds the shard that is moving off `source`, according to the catalog of `observer`.
    fn find_shard_leaving(&self, source: NodeId, observer: NodeId) -> Option<ShardId> {
        let topology = self.machines[&observer].cluster()?.topology();
        topology
            .shards()
            .find(|&shard| topology.replicas(shard).get(REPLICA_COUNT) == Some(&source))
    }

    /// Rolls back a follower that acknowledged entries, and restarts it with the follower that
    /// never received them. The two must not elect a leader.
    pub(super) fn roll_back_voter(&mut self) -> Result<()> {
        self.replace_damaged_disk()?;
        let shard = self.get_home_shard(EVENTS)?;
        let mut replicas = self.get_topology()?.replicas(shard).to_vec();
        let restored_node = replicas.remove(self.rng.random_range(1..REPLICA_COUNT));
        let backup = self.back_up_stopped_node(restored_node)?;
        self.wait_until_recovered()?;
        let (leader, lagging_node) = (replicas[0], replicas[1]);
        self.cut_power(lagging_node);
        self.run_for(2000)?;

        self.state.lock().allow_outage(None);
        self.cut_power(leader);
        self.restore_backup(restored_node, backup);
        self.start_node(lagging_node)?;
        self.start_node(restored_node)?;
        self.run_for(4000)?;
        self.start_node(leader)?;
        self.wait_until_rollback_detected(restored_node)
    }
}
