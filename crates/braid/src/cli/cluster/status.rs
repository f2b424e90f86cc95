//! Parses the reply to `BRAID.CLUSTER` and formats it as tables.

use std::collections::HashMap;
use std::fmt;

use anyhow::{Context, Result};
use redis::{FromRedisValue, Value};

use crate::escape::EscapedLine;

pub type ReplyMap = HashMap<String, Value>;

pub struct ClusterStatus {
    pub responder_id: u32,
    cluster_version: u32,
    nodes: Vec<NodeStatus>,
    shards: Vec<ShardStatus>,
    /// The number of remaining steps, and a description of the current one.
    rebalancing: Option<(u32, String)>,
}

struct NodeStatus {
    id: u32,
    address: String,
    zone: Option<String>,
    is_reachable: bool,
    state: String,
    /// The newest cluster version that the node supports, if it is reachable.
    max_version: Option<u32>,
}

struct ShardStatus {
    id: u16,
    leader: Option<u32>,
    /// Each replica's node ID, and its lag if known.
    replicas: Vec<(u32, Option<u64>)>,
}

pub fn parse_field<T: FromRedisValue>(map: &ReplyMap, name: &str) -> Result<T> {
    let value = map.get(name).with_context(|| format!("the reply has no field {name:?}"))?;
    Ok(T::from_redis_value_ref(value)?)
}

pub fn parse_list<T>(
    map: &ReplyMap,
    name: &str,
    parse_item: fn(&ReplyMap) -> Result<T>,
) -> Result<Vec<T>> {
    parse_field::<Vec<ReplyMap>>(map, name)?.iter().map(parse_item).collect()
}

impl ClusterStatus {
    pub fn from_reply(reply: ReplyMap) -> Result<Self> {
        let parse_node = |it: &ReplyMap| {
            let (id, address, zone) =
                (parse_field(it, "id")?, parse_field(it, "address")?, parse_field(it, "zone")?);
            Ok(NodeStatus {
                id,
                address,
                zone,
                is_reachable: parse_field(it, "reachable")?,
                state: parse_field(it, "state")?,
                max_version: parse_field(it, "max-version")?,
            })
        };
        let parse_shard = |it: &ReplyMap| {
            let replicas = parse_list(it, "replicas", |it| {
                Ok((parse_field(it, "node")?, parse_field(it, "lag")?))
            })?;
            Ok(ShardStatus {
                id: parse_field(it, "id")?,
                leader: parse_field(it, "leader")?,
                replicas,
            })
        };
        let parse_progress = |it: ReplyMap| {
            anyhow::Ok((parse_field(&it, "steps-left")?, parse_field(&it, "activity")?))
        };
        Ok(Self {
            responder_id: parse_field(&reply, "node")?,
            cluster_version: parse_field(&reply, "version")?,
            nodes: parse_list(&reply, "nodes", parse_node)?,
            shards: parse_list(&reply, "shards", parse_shard)?,
            rebalancing: parse_field::<Option<ReplyMap>>(&reply, "rebalancing")?
                .map(parse_progress)
                .transpose()?,
        })
    }

    pub fn find_node_state(&self, node: u32) -> Option<&str> {
        self.nodes.iter().find(|it| it.id == node).map(|it| &it.state[..])
    }

    pub fn format_progress(&self) -> String {
        match &self.rebalancing {
            None => "no rebalancing is in progress".to_owned(),
            Some((step_count, activity)) => {
                format!("{}; steps left: {step_count}", EscapedLine(format_args!("{activity}")))
            }
        }
    }
}

impl fmt::Display for ClusterStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let write_row =
            |f: &mut fmt::Formatter<'_>,
             [id, health, state, replicas, leads, zone, address]: [&str; 7]| {
                let line = format_args!(
                    "{id:<6}{health:<8}{state:<10}{replicas:<10}{leads:<7}{zone:<12} {address}"
                );
                writeln!(f, "{}", EscapedLine(line))
            };
        write_row(f, ["NODE", "HEALTH", "STATE", "REPLICAS", "LEADS", "ZONE", "ADDRESS"])?;
        for node in &self.nodes {
            let replicas =
                self.shards.iter().flat_map(|it| &it.replicas).filter(|it| it.0 == node.id);
            let led_shards = self.shards.iter().filter(|it| it.leader == Some(node.id));
            let [id, replica_count, leader_count] =
                [node.id as usize, replicas.count(), led_shards.count()].map(|it| it.to_string());
            let (health, zone) = (
                if node.is_reachable { "up" } else { "down" },
                node.zone.as_deref().unwrap_or("-"),
            );
            write_row(
                f,
                [&id, health, &node.state, &replica_count, &leader_count, zone, &node.address],
            )?;
        }
        writeln!(f, "\nSHARD  LEADER  REPLICAS (LAG)")?;
        for ShardStatus { id, leader, replicas } in &self.shards {
            let leader = leader.map_or("none".to_owned(), |node| node.to_string());
            let format_replica = |(node, lag): &(u32, Option<u64>)| {
                format!("{node} ({})", lag.map_or("?".to_owned(), |it| it.to_string()))
            };
            writeln!(
                f,
                "{id:<7}{leader:<8}{}",
                replicas.iter().map(format_replica).collect::<Vec<_>>().join("  ")
            )?;
        }
        write!(f, "\ncluster version {}", self.cluster_version)?;
        for node in &self.nodes {
            if let Some(version) = node.max_version.filter(|&it| it > self.cluster_version) {
                write!(f, "; node {} supports {version}", node.id)?;
            }
        }
        writeln!(f, "\n{}", self.format_progress())
    }
}
