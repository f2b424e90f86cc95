//! Checks writes and reads against real-time order. The log order is known, so no search is needed.

use braid_protocol::EntryId;

use crate::running_max::RunningMax;
use crate::stream::StreamHistory;
use crate::{Action, Call, Check, CheckResults, Entry};

pub(crate) fn check_real_time_order(stream: &StreamHistory, results: &mut CheckResults) {
    let stream_index = stream.index;
    let mut max_lengths = Vec::new();
    for (position, entry) in stream.log.iter().enumerate() {
        let Some(sent_at) = stream.find_first_send_time(entry) else { continue };
        let (id, observed_id) = (entry.id, stream.max_observed_id.get_max_before(sent_at));
        results.check_condition(Check::NothingLate, id > observed_id, || {
            format!(
                "{id} was added to stream {stream_index} after a reply had returned {observed_id}"
            )
        });
        max_lengths.push((sent_at, position as u64 + 1));
    }
    let max_lengths = RunningMax::new(max_lengths);

    for call in &stream.calls {
        match &call.action {
            Action::Read { after, count, outcome: Ok(entries) } => {
                check_no_gap(stream, call, *after, results);
                check_freshness(stream, call, *after, entries.len() < *count, results);
            }
            Action::Length { outcome: Ok(length) } if !stream.is_trimmed() => {
                let min_length = stream
                    .count_entries_through(stream.max_observed_id.get_max_before(call.sent_at))
                    as u64;
                let max_length = max_lengths.get_max_at(call.completed_at);
                results.check_condition(
                    Check::NothingStale,
                    (min_length..=max_length).contains(length),
                    || format!("{call} returned {length}, expected {min_length} to {max_length}"),
                );
            }
            _ => {}
        }
    }

    let (first, trim_bound) =
        (stream.final_state.entries.first(), stream.confirmed_trim_bound.get_final_max());
    if let Some(Entry { id, .. }) = first.filter(|entry| entry.id < trim_bound) {
        results.record_violation(Check::NothingLate, || {
            format!("{id} exists in stream {stream_index} after being trimmed")
        });
    }
}

/// The reply must be the contiguous log entries after `after`, except any that may be trimmed.
pub(crate) fn check_no_gap(
    stream: &StreamHistory,
    call: &Call,
    after: EntryId,
    results: &mut CheckResults,
) {
    let entries = call.action.entries();
    let Some(first) = entries.first() else { return };
    let trimmed_through = stream
        .possible_trim_bound
        .get_max_at(call.completed_at)
        .min(first.id)
        .checked_previous()
        .unwrap_or_default();
    let expected = &stream.log[stream.count_entries_through(after.max(trimmed_through))..];
    // `check_entries` reports an entry that is not in the log as lost.
    let actual_entries = entries.iter().filter(|entry| stream.find_entry(entry.id).is_some());
    let expected_ids = expected.iter().map(|entry| Some(entry.id)).chain([None]);
    let mismatch = actual_entries
        .zip(expected_ids)
        .find(|(actual, expected_id)| Some(actual.id) != *expected_id);
    results.add_examined(Check::NothingLate, 1);
    if let Some((actual, expected_id)) = mismatch {
        let expected_id = expected_id.map_or("no entry".to_owned(), |id| id.to_string());
        results.record_violation(Check::NothingLate, || {
            format!("{call} returned {}, expected {expected_id}", actual.id)
        });
    }
}

fn check_freshness(
    stream: &StreamHistory,
    call: &Call,
    after: EntryId,
    is_short_reply: bool,
    results: &mut CheckResults,
) {
    let entries = call.action.entries();
    let last_id = entries.last().map_or(after, |entry| entry.id);
    let observed_id = stream.max_observed_id.get_max_before(call.sent_at);
    let is_stale = is_short_reply
        && observed_id > last_id
        && observed_id >= stream.possible_trim_bound.get_max_at(call.completed_at);
    results.check_condition(Check::NothingStale, !is_stale, || {
        format!("{call} ended at {last_id}, but an earlier reply had returned {observed_id}")
    });
    if let Some(first) = entries
        .first()
        .filter(|first| first.id < stream.confirmed_trim_bound.get_max_before(call.sent_at))
    {
        results.record_violation(Check::NothingStale, || {
            format!("{call} returned {}, which was already trimmed", first.id)
        });
    }
}
