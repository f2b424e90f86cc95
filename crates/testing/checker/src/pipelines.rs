//! Checks that one connection's commands take effect in the order sent.

use std::collections::{BTreeMap, BTreeSet};

use crate::stream::StreamHistory;
use crate::{Action, Check, CheckResults, Tag};

pub(crate) fn check_pipelines(streams: &[StreamHistory], results: &mut CheckResults) {
    let mut written_tags: BTreeSet<Tag> = BTreeSet::new();
    for stream in streams {
        written_tags.extend(stream.log.iter().filter_map(|entry| entry.tag));
        if stream.is_trimmed() {
            // An in-doubt write may have been applied and trimmed before any client read it.
            let possible_writes =
                stream.attempts.iter().filter(|(_, calls)| !calls[0].action.is_rejected());
            written_tags.extend(possible_writes.map(|(tag, _)| tag));
        }
    }
    for stream in streams {
        check_single_key_order(stream, results);
        check_acks(stream, &written_tags, results);
    }
}

/// Checks the order of calls on one key. An in-doubt write must not apply after a later write.
fn check_single_key_order(stream: &StreamHistory, results: &mut CheckResults) {
    let tagged_ids = stream.log.iter().filter_map(|entry| Some((entry.tag?, entry.id)));
    let id_by_tag: BTreeMap<_, _> = tagged_ids.collect();
    let mut last_id_by_connection = BTreeMap::new();
    for call in &stream.calls {
        let previous_id =
            last_id_by_connection.get(&call.connection_id).copied().unwrap_or_default();
        let is_ordered = match &call.action {
            // With several attempts, it is unknown which one took effect.
            Action::Add { tag, .. } if stream.attempts[tag].len() == 1 => {
                let Some(&id) = id_by_tag.get(tag) else { continue };
                last_id_by_connection.insert(call.connection_id, id);
                id > previous_id
            }
            Action::Length { outcome: Ok(length) } if !stream.is_trimmed() => {
                *length >= stream.count_entries_through(previous_id) as u64
            }
            _ => continue,
        };
        results.check_condition(Check::Pipelines, is_ordered, || {
            format!("{call} took effect before {previous_id}, which its connection sent earlier")
        });
    }
}

/// In a pipeline of `XADD out` and `XACK in`, the `XACK` must not apply without the `XADD`.
fn check_acks(stream: &StreamHistory, written_tags: &BTreeSet<Tag>, results: &mut CheckResults) {
    let mut ack_validity = BTreeMap::new();
    for call in stream.calls.iter().filter(|call| !call.action.is_rejected()) {
        let Action::Ack { ids, preceding_writes, outcome } = &call.action else { continue };
        let has_all_writes = preceding_writes.iter().all(|tag| written_tags.contains(tag));
        if outcome.is_ok() && !preceding_writes.is_empty() {
            results.check_condition(Check::Pipelines, has_all_writes, || {
                format!("{call} succeeded, but a write pipelined before it is missing")
            });
        }
        ids.iter().for_each(|id| *ack_validity.entry(*id).or_insert(false) |= has_all_writes);
    }
    let pending: BTreeSet<_> = stream.final_state.pending.iter().map(|(id, _)| *id).collect();
    for (id, _) in ack_validity
        .range(stream.possible_trim_bound.get_final_max()..)
        .filter(|(_, is_valid)| !**is_valid)
    {
        results.check_condition(Check::Pipelines, pending.contains(id), || {
            format!("{id} of stream {} is acknowledged without its preceding writes", stream.index)
        });
    }
}
