//! Detects a replica whose state has diverged from its shard's other replicas with valid checksums.
//!
//! The leader logs one bounded range of the state at a time. Each replica hashes that range when it
//! applies the entry, so all hash the same version. A replica whose digest differs from the
//! majority's is replaced.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use braid_protocol::{Action, LogIndex};
use braid_storage::{DigestCursor, RaftGroupId, RangeDigest};
use futures_util::future::join_all;
use metrics::counter;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::call_replica;
use crate::encoding::encode_value;
use crate::identity::RaftId;
use crate::messages::MaintenanceOperation;
use crate::node::Node;
use crate::replica::Replica;

/// Throttles a comparison pass, because each step commits a log entry.
const STEP_INTERVAL: Duration = Duration::from_millis(100);
/// A replica that has not applied the step's entry within this timeout is excluded from the step.
const APPLY_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) async fn compare_replicas_periodically(node: Arc<Node>) {
    let (completed_passes, mismatches) = (
        counter!("braid_replica_comparisons_total"),
        counter!("braid_replica_digest_mismatches_total"),
    );
    // A pass that is interrupted by a loss of leadership resumes from its cursor.
    let mut cursors: BTreeMap<RaftGroupId, DigestCursor> = BTreeMap::new();
    loop {
        sleep(node.config.comparison_interval).await;
        for group in node.topology().shards().map(RaftGroupId::Shard) {
            while let Some(step) =
                compare_range(&node, group, cursors.entry(group).or_default()).await
            {
                mismatches.increment(step.has_mismatch.into());
                let Some(next_cursor) = step.next_cursor else {
                    cursors.remove(&group);
                    completed_passes.increment(1);
                    break;
                };
                cursors.insert(group, next_cursor);
                sleep(STEP_INTERVAL).await;
            }
        }
    }
}

struct ComparisonStep {
    has_mismatch: bool,
    /// `None` after the last range of the state.
    next_cursor: Option<DigestCursor>,
}

/// Returns `None` unless this node leads `group`, which must have a single set of 2 or more voters.
async fn compare_range(
    node: &Arc<Node>,
    group: RaftGroupId,
    start: &DigestCursor,
) -> Option<ComparisonStep> {
    let replica = node.replica(group)?;
    let membership = replica.metrics().membership_config;
    let [voters] = &membership.get_joint_config()[..] else { return None };
    if voters.len() < 2 {
        return None;
    }
    let (sender, result_receiver) = oneshot::channel();
    let action = encode_value(&Action::Digest(encode_value(start)));
    replica.propose(action, Vec::new(), |result| drop(sender.send(result)));
    timeout(APPLY_TIMEOUT, result_receiver).await.ok()?.ok()?.ok()?;
    let (index, local_digest) = replica.state.last_digest.lock().clone()?;

    let reads = voters.iter().map(async |&id| {
        Some((id, call_replica(node, group, id, MaintenanceOperation::ReadDigest(index)).await?))
    });
    let digests: Vec<(RaftId, RangeDigest)> = join_all(reads).await.into_iter().flatten().collect();
    let has_mismatch = digests.iter().any(|(_, digest)| *digest != local_digest);
    if has_mismatch {
        let hashes: Vec<_> = digests.iter().map(|(id, digest)| (id.node.0, digest.hash)).collect();
        tracing::error!(
            "the replicas of {group} differ at entry {}: (node, digest) {hashes:x?}",
            index.0
        );
        let count_matching =
            |expected: &RangeDigest| digests.iter().filter(|it| it.1 == *expected).count();
        let majority_digest =
            digests.iter().map(|it| &it.1).find(|it| count_matching(it) > voters.len() / 2);
        for (id, _) in
            digests.iter().filter(|it| majority_digest.is_some_and(|digest| it.1 != *digest))
        {
            call_replica::<()>(node, group, *id, MaintenanceOperation::Replace).await;
        }
    }
    Some(ComparisonStep { has_mismatch, next_cursor: local_digest.next })
}

pub(super) async fn read_digest(replica: &Replica, index: LogIndex) -> Option<RangeDigest> {
    timeout(APPLY_TIMEOUT, replica.wait_until_applied(index)).await.ok()?;
    let (digest_index, digest) = replica.state.last_digest.lock().clone()?;
    (digest_index == index).then_some(digest)
}
