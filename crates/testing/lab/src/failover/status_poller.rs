//! Polls the nodes for cluster status: shard leaders, replica lag and replica digests.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use braid_checker::Replica;
use braid_harness::{Client, Node, Value};
use braid_protocol::{NodeId, ShardId};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::clients::SharedState;
use crate::shard_status::{ShardStatus, query_shards};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Fetches the applied index and digest of each replica on `node`.
pub async fn fetch_digests(node: &Node) -> Result<Vec<Replica>> {
    let parse_replica = |record: &Value| {
        let (shard, applied_index) =
            (ShardId(record.get_number("shard")?), record.get_number("applied")?);
        let digest = record.get_field("digest")?.as_text()?.to_owned();
        Ok(Replica { shard, node: NodeId(node.id.into()), applied_index, digest })
    };
    node.connect()
        .await?
        .run_command("BRAID.DIGEST")
        .await?
        .as_array()?
        .iter()
        .map(parse_replica)
        .collect()
}

/// A shard's leader in one term, and when it was first observed.
#[derive(Clone, Copy, Debug)]
pub struct LeaderTerm {
    pub observed_at: Duration,
    pub term: u64,
    pub node: u16,
}

/// Each shard's leader terms, oldest first.
pub type LeaderTerms = BTreeMap<u16, Vec<LeaderTerm>>;

/// Polls every node for the shards that it leads.
pub struct LeaderPoller {
    leader_terms: watch::Sender<LeaderTerms>,
    _tasks: JoinSet<()>,
}

impl LeaderPoller {
    pub fn start(
        addresses: &[SocketAddr],
        initial_shards: &[ShardStatus],
        clock: &Arc<SharedState>,
    ) -> Self {
        let (leader_terms, mut tasks) = (watch::Sender::default(), JoinSet::new());
        record_leaders(&leader_terms, initial_shards, Duration::ZERO);
        for (node, &address) in (1..).zip(addresses) {
            let (leader_terms, clock) = (leader_terms.clone(), clock.clone());
            tasks.spawn(async move {
                loop {
                    if let Ok(mut client) = Client::connect(address).await {
                        while let Some(mut shards) = query_shards(&mut client).await {
                            // A follower may report an old leader with a new term.
                            shards.retain(|shard| shard.leader == Some(node));
                            record_leaders(&leader_terms, &shards, clock.elapsed());
                            sleep(POLL_INTERVAL).await;
                        }
                    }
                    sleep(POLL_INTERVAL).await;
                }
            });
        }
        Self { leader_terms, _tasks: tasks }
    }

    pub fn get_leader(&self, shard: u16) -> Option<u16> {
        Some(self.leader_terms.borrow().get(&shard)?.last()?.node)
    }

    pub fn leader_terms(&self) -> LeaderTerms {
        self.leader_terms.borrow().clone()
    }
}

fn record_leaders(
    leader_terms: &watch::Sender<LeaderTerms>,
    shards: &[ShardStatus],
    observed_at: Duration,
) {
    leader_terms.send_modify(|leader_terms| {
        for &ShardStatus { id, leader, term, .. } in shards {
            let shard_terms = leader_terms.entry(id).or_default();
            let is_new = shard_terms.last().is_none_or(|last| last.term < term);
            shard_terms.extend(leader.filter(|_| is_new).map(|node| LeaderTerm {
                observed_at,
                term,
                node,
            }));
        }
    });
}
