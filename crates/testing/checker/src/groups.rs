//! Checks a consumer group: each entry is undelivered, pending with one owner, or acknowledged.

use std::collections::{BTreeMap, BTreeSet};

use braid_protocol::EntryId;

use crate::order::check_no_gap;
use crate::running_max::RunningMax;
use crate::stream::StreamHistory;
use crate::{Action, Call, Check, CheckResults, Failure};

/// The calls that reference one entry.
#[derive(Default)]
struct EntryHistory<'a> {
    /// The deliveries and claims of the entry, each with its consumer ID.
    deliveries: Vec<(&'a Call, u32)>,
    /// The `XACK` calls that were not rejected.
    acks: Vec<&'a Call>,
}

impl EntryHistory<'_> {
    fn iter_successful_acks(&self) -> impl Iterator<Item = &&Call> {
        self.acks.iter().filter(|ack| ack.action.failure().is_none())
    }

    /// Finds the first successful `XACK` that was sent after a delivery of the entry completed.
    fn find_effective_ack(&self) -> Option<&Call> {
        let first_delivered_at = self.deliveries.iter().map(|(call, _)| call.completed_at).min()?;
        self.iter_successful_acks()
            .filter(|ack| ack.sent_at >= first_delivered_at)
            .min_by_key(|ack| ack.completed_at)
            .copied()
    }
}

type EntryHistories<'a> = BTreeMap<EntryId, EntryHistory<'a>>;

pub(crate) fn check_consumer_group(stream: &StreamHistory, results: &mut CheckResults) {
    let mut histories = EntryHistories::new();
    // Consumers that may own entries from a call with an unknown outcome.
    let mut in_doubt_consumers = BTreeSet::new();
    for &call in &stream.calls {
        match &call.action {
            Action::Deliver { consumer, outcome, .. } | Action::Claim { consumer, outcome } => {
                if let Err(Failure::Unknown(_)) = outcome {
                    in_doubt_consumers.insert(*consumer);
                }
                for entry in call.action.entries() {
                    histories.entry(entry.id).or_default().deliveries.push((call, *consumer));
                }
            }
            Action::Ack { ids, .. } if !call.action.is_rejected() => {
                ids.iter().for_each(|id| histories.entry(*id).or_default().acks.push(call));
            }
            _ => {}
        }
    }
    for (id, history) in &histories {
        check_redeliveries(*id, history, results);
    }
    check_deliveries(stream, results);
    check_ack_counts(stream, &histories, results);
    check_final_state(stream, &histories, &in_doubt_consumers, results);
}

fn check_redeliveries(id: EntryId, history: &EntryHistory, results: &mut CheckResults) {
    for &(call, _) in &history.deliveries {
        let is_new = matches!(call.action, Action::Deliver { .. });
        let conflicting_call = history.deliveries.iter().map(|(other, _)| *other).find(|other| {
            let is_other_new = matches!(other.action, Action::Deliver { .. });
            is_new
                && !std::ptr::eq(*other, call)
                && (is_other_new || other.completed_at < call.sent_at)
        });
        results.add_examined(Check::Groups, 1);
        if let Some(conflicting_call) = conflicting_call {
            results.record_violation(Check::Groups, || {
                format!("{call} returned {id} as new, but {conflicting_call} also returned it")
            });
        }
        if let Some(ack) =
            history.find_effective_ack().filter(|ack| ack.completed_at < call.sent_at)
        {
            results.record_violation(Check::Groups, || format!("{call} returned {id} after {ack}"));
        }
    }
}

/// The group's cursor is monotonic, and a short reply advances it past all observed entries.
fn check_deliveries(stream: &StreamHistory, results: &mut CheckResults) {
    let deliveries = stream.calls.iter().filter_map(|&call| match &call.action {
        Action::Deliver { count, outcome: Ok(entries), .. } => Some((call, *count, entries)),
        _ => None,
    });
    let cursor_points = deliveries.clone().map(|(call, count, entries)| {
        let last_id = entries.last().map(|entry| entry.id).unwrap_or_default();
        let drained_through =
            (entries.len() < count).then(|| stream.max_observed_id.get_max_before(call.sent_at));
        (call.completed_at, last_id.max(drained_through.unwrap_or_default()))
    });
    let cursors = RunningMax::new(cursor_points.collect());
    for (call, _, entries) in deliveries {
        let Some(first) = entries.first() else { continue };
        let cursor = cursors.get_max_before(call.sent_at);
        results.check_condition(Check::Groups, first.id > cursor, || {
            format!(
                "{call} returned {} as new, after the group's cursor had reached {cursor}",
                first.id
            )
        });
        check_no_gap(stream, call, first.id.checked_previous().unwrap_or_default(), results);
    }
}

/// An `XACK` count includes entries that only it acknowledged, and excludes those acknowledged
/// earlier.
fn check_ack_counts(
    stream: &StreamHistory,
    histories: &EntryHistories,
    results: &mut CheckResults,
) {
    for &call in &stream.calls {
        let Action::Ack { ids, outcome: Ok(count), .. } = &call.action else { continue };
        let (mut min_count, mut max_count) = (0, 0);
        for (id, history) in ids.iter().map(|id| (id, &histories[id])) {
            let effective_ack = history.find_effective_ack();
            // A claim removes a trimmed entry from the pending list.
            let is_retained = *id >= stream.possible_trim_bound.get_max_at(call.completed_at);
            min_count +=
                u64::from(effective_ack.is_some() && history.acks.len() == 1 && is_retained);
            max_count +=
                u64::from(effective_ack.is_none_or(|ack| ack.completed_at >= call.sent_at));
        }
        results.check_condition(Check::Groups, (min_count..=max_count).contains(count), || {
            format!("{call} returned {count}, expected {min_count} to {max_count}")
        });
    }
}

fn check_final_state(
    stream: &StreamHistory,
    histories: &EntryHistories,
    in_doubt_consumers: &BTreeSet<u32>,
    results: &mut CheckResults,
) {
    let (stream_index, cursor) = (stream.index, stream.final_state.last_delivered);
    let mut owners = BTreeMap::new();
    for &(id, owner) in &stream.final_state.pending {
        let exists =
            stream.find_entry(id).is_some() || id < stream.possible_trim_bound.get_final_max();
        results.check_condition(
            Check::Groups,
            owners.insert(id, owner).is_none() && exists,
            || format!("{id} of stream {stream_index} is pending twice, or does not exist"),
        );
    }
    if stream.calls.iter().all(|call| !matches!(call.action, Action::Deliver { .. }))
        && cursor == EntryId::MIN
    {
        return;
    }
    let empty_history = EntryHistory::default();
    for id in stream.log.iter().map(|entry| entry.id) {
        let history = histories.get(&id).unwrap_or(&empty_history);
        let last_sent_at =
            history.deliveries.iter().map(|(call, _)| call.sent_at).max().unwrap_or_default();
        let may_own = |owner: &u32| {
            let is_last_recipient = |(call, recipient): &(&Call, u32)| {
                recipient == owner && call.completed_at >= last_sent_at
            };
            in_doubt_consumers.contains(owner) || history.deliveries.iter().any(is_last_recipient)
        };
        let violation = match owners.get(&id) {
            None if id > cursor && history.deliveries.is_empty() => None,
            _ if id > cursor => Some("was delivered, but is above the group's cursor"),
            Some(_) if history.find_effective_ack().is_some() => {
                Some("was acknowledged, but is pending again")
            }
            Some(owner) if !may_own(owner) => Some("is pending with the wrong consumer"),
            None if history.acks.is_empty() && id >= stream.possible_trim_bound.get_final_max() => {
                Some("is neither undelivered, pending nor acknowledged")
            }
            _ => None,
        };
        results.check_condition(Check::Groups, violation.is_none(), || {
            format!("{id} of stream {stream_index} {}", violation.unwrap_or_default())
        });
    }
}
