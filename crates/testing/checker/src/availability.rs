//! Checks that calls fail only during allowed outages, and that replicas converge after recovery.

use std::collections::BTreeMap;
use std::fmt::Display;

use crate::{Check, CheckResults, Failure, History};

pub(crate) fn check_availability_and_convergence(history: &History, results: &mut CheckResults) {
    let mut check_call =
        |call: &dyn Display, (node, sent_at, completed_at), failure: Option<&Failure>| {
            let is_allowed = history.allowed_outages.iter().any(|outage| {
                let overlaps = outage.start <= completed_at && sent_at <= outage.end;
                overlaps && outage.node.is_none_or(|outage_node| outage_node == node)
            });
            if !is_allowed {
                results.check_condition(Check::OnlyAPause, failure.is_none(), || {
                    format!("{call} failed: {}", failure.map(Failure::message).unwrap_or_default())
                });
            }
        };
    for call in &history.calls {
        check_call(call, (call.node, call.sent_at, call.completed_at), call.action.failure());
    }
    for call in &history.queue_calls {
        check_call(call, (call.node, call.sent_at, call.completed_at), call.outcome.as_ref().err());
    }

    let mut first_by_shard = BTreeMap::new();
    for replica in &history.replicas {
        let first = *first_by_shard.entry(replica.shard).or_insert(replica);
        let is_equal =
            (first.applied_index, &first.digest) == (replica.applied_index, &replica.digest);
        results.check_condition(Check::ReplicasAgree, is_equal, || {
            let [first, other] = [first, replica].map(|it| {
                format!("node {} has {} at index {}", it.node, it.digest, it.applied_index)
            });
            format!("shard {}: {first}, and {other}", replica.shard)
        });
    }
}
