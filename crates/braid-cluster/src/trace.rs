//! Structured trace events, from which the simulation checks the invariants that span nodes.
//!
//! They are at the `TRACE` level, which release builds compile out.

use braid_storage::{Entry, RaftGroupId};
use bytes::Bytes;
use tracing::trace;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::catalog::Catalog;
use crate::identity::RaftId;
use crate::messages::raft_types::Vote;

/// Identifies the replica that an event describes.
#[derive(Clone, Copy)]
pub(crate) struct ReplicaLabel {
    pub group: RaftGroupId,
    pub raft_id: RaftId,
}

macro_rules! trace_replica {
    ($replica:expr, $event:literal, $($fields:tt)*) => {
        trace!(event = $event, group = %$replica.group, replica = %$replica.raft_id, $($fields)*)
    };
}

pub(crate) fn record_open(replica: ReplicaLabel, has_voted: bool) {
    trace_replica!(replica, "open", has_voted);
}

/// The state machine was loaded from a checkpoint or a snapshot, and applies `next_index` next.
pub(crate) fn record_restore(replica: ReplicaLabel, next_index: u64) {
    trace_replica!(replica, "restore", index = next_index);
}

/// Must be called only after `vote` is durable.
pub(crate) fn record_vote(replica: ReplicaLabel, vote: &Vote) {
    let is_elected = vote.committed && vote.leader_id.node_id == replica.raft_id;
    trace_replica!(replica, "vote", term = vote.leader_id.term, is_elected);
}

/// The entries below `next_index` are committed.
pub(crate) fn record_commit(replica: ReplicaLabel, next_index: u64) {
    trace_replica!(replica, "commit", index = next_index);
}

pub(crate) fn record_truncate(replica: ReplicaLabel, from_index: u64) {
    trace_replica!(replica, "truncate", index = from_index);
}

/// `encode_entry` is called only if the event is enabled.
pub(crate) fn record_apply(
    replica: ReplicaLabel,
    index: u64,
    term: u64,
    encode_entry: impl FnOnce() -> Entry,
) {
    trace_replica!(replica, "apply", index, term, hash = hash_entry(&encode_entry()));
}

pub(crate) fn record_catalog(catalog: &Catalog) {
    let (cluster, index) = (catalog.cluster_id.0, catalog.version);
    trace!(event = "catalog", cluster, index, hash = xxh3_64(&Bytes::from(catalog.encode())));
}

fn hash_entry(entry: &Entry) -> u64 {
    let batches = entry.batches.iter();
    batches.fold(xxh3_64(&entry.data), |hash, batch| xxh3_64_with_seed(batch.as_bytes(), hash))
}
