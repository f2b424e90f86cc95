//! Encodes each typed `Reply` in RESP, except those that a connection sends in chunks.

mod braid;
mod group;

use braid_protocol::command::{IdRun, ValueType};
use braid_protocol::{Key, Reply};
use braid_router::Router;
use bytes::Bytes;

pub use self::braid::{write_cluster_status, write_recovery_plan, write_replica_digest};
pub use self::group::write_read_progress;
use super::Writer;

/// Encodes a reply that contains no stream entries. `key` is the argument of `BRAID.PARTITIONS`.
pub fn write_reply(out: &mut Writer, reply: &Reply, router: &Router, key: Option<&Key>) {
    match (reply, key) {
        (Reply::Ok, _) => _ = out.write_ok(),
        (Reply::Nil, _) => _ = out.write_null(),
        (Reply::NilArray, _) => _ = out.write_null_array(),
        (Reply::Integer(value), _) => _ = out.write_integer(*value),
        (Reply::Bytes(bytes), _) => _ = out.write_bulk(bytes),
        (Reply::ValueType(kind), _) => _ = out.write_status(kind.map_or("none", ValueType::as_str)),
        (Reply::Integers(values), _) => {
            out.write_array(values, |out, value| out.write_integer(*value))
        }
        (Reply::Ids(runs), _) => write_ids(out, runs),
        (Reply::Strings(strings), _) => write_strings(out, strings),
        (Reply::Score(score), _) => _ = out.write_score(*score),
        (Reply::Scored(members), _) => write_scored_members(out, members),
        (Reply::Array(parts), _) => {
            out.begin_array(parts.len());
            parts.iter().for_each(|part| write_reply(out, part, router, None));
        }
        (Reply::Policy(settings), _) => braid::write_group_policy(out, settings),
        (Reply::Scanned { cursor, names: strings }, _) => {
            write_strings(out.begin_array(2).write_decimal(*cursor), strings)
        }
        (Reply::PendingSummary(summary), _) => group::write_pending_summary(out, summary),
        (Reply::Groups(group_infos), _) => out.write_array(group_infos, group::write_group_info),
        (Reply::Consumers(consumers), _) => out.write_array(consumers, group::write_consumer_info),
        (Reply::StreamSettings(settings), _) => {
            braid::write_stream_settings(out, settings, router.storage_node_count())
        }
        (Reply::Partitions { layout, usage }, Some(key)) => {
            out.write_array(&router.list_partitions(key, layout, usage), braid::write_partition);
        }
        _ => _ = out.write_error("UNKNOWN", b"unexpected reply type from the shard"),
    }
}

fn write_strings(out: &mut Writer, strings: &[Bytes]) {
    out.write_array(strings, |out, name| out.write_bulk(name));
}

/// Writes one `[member, score]` pair per member in RESP3, and a flat array in RESP2.
fn write_scored_members(out: &mut Writer, members: &[(Bytes, f64)]) {
    let is_nested = out.is_resp3();
    out.begin_array(if is_nested { members.len() } else { 2 * members.len() });
    for (member, score) in members {
        if is_nested {
            out.begin_array(2);
        }
        out.write_bulk(member).write_score(*score);
    }
}

pub fn write_ids(out: &mut Writer, runs: &[IdRun]) {
    out.begin_array(runs.iter().map(|run| run.count as usize).sum());
    for id in runs.iter().flat_map(|run| run.iter_ids()) {
        out.write_id(id);
    }
}
