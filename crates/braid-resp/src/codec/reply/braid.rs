//! Encodes the replies to `BRAID.*` commands. Each record is a map, so fields can be added later.

use braid_protocol::command::{GroupSetting, StreamSetting};
use braid_router::{Partition, RecoveryPlan, ReplicaDigest, Status};

use crate::codec::Writer;

pub fn write_stream_settings(
    out: &mut Writer,
    settings: &[StreamSetting],
    storage_node_count: u16,
) {
    out.begin_map(settings.len() + 1);
    for setting in settings {
        match setting {
            StreamSetting::Partitions(count) => {
                out.write_bulk("partitions").write_integer(count.unwrap_or(storage_node_count))
            }
            StreamSetting::PartitionBy(field) => {
                out.write_bulk("partition-by").write_bulk_or_null(field.as_ref())
            }
            StreamSetting::MaxAgeMs(ms) => out.write_bulk("max-age").write_integer_or_null(*ms),
            StreamSetting::MaxBytes(bytes) => {
                out.write_bulk("max-bytes").write_integer_or_null(*bytes)
            }
            StreamSetting::KeepUnread(keeps_unread) => {
                out.write_bulk("keep-unread").write_bulk(format_yes_no(*keeps_unread))
            }
        };
    }
    out.write_bulk("auto-partitions")
        .write_bulk(format_yes_no(settings.contains(&StreamSetting::Partitions(None))));
}

pub fn write_group_policy(out: &mut Writer, settings: &[GroupSetting]) {
    out.begin_map(settings.len());
    for setting in settings {
        match setting {
            GroupSetting::Ordered(ordered) => {
                out.write_bulk("ordered").write_bulk(format_yes_no(*ordered))
            }
            GroupSetting::AckTimeoutMs(ms) => {
                out.write_bulk("ack-timeout").write_integer_or_null(*ms)
            }
            GroupSetting::MaxDeliveries(count) => {
                out.write_bulk("max-deliveries").write_integer_or_null(*count)
            }
            GroupSetting::DeadLetter(key) => {
                out.write_bulk("dead-letter").write_bulk_or_null(key.as_ref().map(|key| &key.name))
            }
            GroupSetting::ConsumerExpiryMs(ms) => {
                out.write_bulk("consumer-expiry").write_integer_or_null(*ms)
            }
        };
    }
}

fn format_yes_no(is_enabled: bool) -> &'static str {
    if is_enabled { "yes" } else { "no" }
}

pub fn write_partition<'a>(out: &'a mut Writer, partition: &Partition) -> &'a mut Writer {
    out.begin_map(6).write_bulk("partition").write_integer(partition.partition);
    out.write_bulk("shard").write_integer(partition.shard.0);
    out.write_bulk("leader").write_integer_or_null(partition.leader.map(|node| node.0));
    out.write_bulk("replicas")
        .write_array(&partition.replicas, |out, node| out.write_integer(node.0));
    out.write_bulk("entries").write_integer(partition.usage.entries);
    out.write_bulk("bytes").write_integer(partition.usage.bytes)
}

pub fn write_cluster_status(out: &mut Writer, status: &Status) {
    out.begin_map(6).write_bulk("cluster").write_bulk(&status.cluster_id);
    out.write_bulk("node").write_integer(status.this_node.0);
    out.write_bulk("nodes").write_array(&status.nodes, |out, node| {
        out.begin_map(6).write_bulk("id").write_integer(node.id.0);
        out.write_bulk("address").write_bulk(&node.peer_address);
        out.write_bulk("reachable").write_integer(u8::from(node.is_reachable));
        out.write_bulk("zone").write_bulk_or_null(node.zone.as_ref());
        out.write_bulk("state").write_bulk(node.state.as_str());
        out.write_bulk("max-version")
            .write_integer_or_null(node.max_version.map(|version| version.0))
    });
    out.write_bulk("shards").write_array(&status.shards, |out, shard| {
        out.begin_map(5).write_bulk("id").write_integer(shard.id.0);
        out.write_bulk("leader").write_integer_or_null(shard.leader.map(|node| node.0));
        out.write_bulk("term").write_integer(shard.term);
        out.write_bulk("applied").write_integer(shard.applied.0);
        out.write_bulk("replicas").write_array(&shard.replicas, |out, (node, lag)| {
            out.begin_map(2)
                .write_bulk("node")
                .write_integer(node.0)
                .write_bulk("lag")
                .write_integer_or_null(*lag)
        });
        out
    });
    out.write_bulk("rebalancing");
    match &status.rebalancing {
        None => out.write_null(),
        Some(progress) => {
            out.begin_map(3).write_bulk("steps-left").write_integer(progress.steps_left);
            out.write_bulk("activity").write_bulk(&progress.activity);
            out.write_bulk("receiver").write_integer_or_null(progress.receiver.map(|node| node.0))
        }
    };
    out.write_bulk("version").write_integer(status.cluster_version.0);
}

pub fn write_recovery_plan(out: &mut Writer, plan: &RecoveryPlan) {
    out.begin_map(2).write_bulk("confirmation").write_bulk(format!("{:016x}", plan.token));
    out.write_bulk("groups").write_array(&plan.groups, |out, group| {
        out.begin_map(4)
            .write_bulk("shard")
            .write_integer_or_null(group.shard().map(|shard| shard.0));
        out.write_bulk("survivor").write_integer_or_null(group.source_node().map(|node| node.0));
        out.write_bulk("lost-nodes")
            .write_array(&group.list_lost_nodes(), |out, node| out.write_integer(node.0));
        out.write_bulk("last-write-ms").write_integer_or_null(group.last_write_unix_ms)
    });
}

pub fn write_replica_digest<'a>(out: &'a mut Writer, replica: &ReplicaDigest) -> &'a mut Writer {
    out.begin_map(3).write_bulk("shard").write_integer(replica.shard.0);
    out.write_bulk("applied").write_integer(replica.applied.0);
    out.write_bulk("digest").write_bulk(format!("{:016x}", replica.digest))
}
