//! Checks that a stream contains exactly the written entries: none lost, duplicated or modified.

use std::collections::BTreeMap;

use crate::stream::{StreamHistory, iter_observed_entries};
use crate::{Check, CheckResults};

pub(crate) fn check_entries(stream: &StreamHistory, results: &mut CheckResults) {
    let stream_index = stream.index;
    for call in &stream.calls {
        for observed in iter_observed_entries(call) {
            let (id, stored) = (observed.id, stream.find_entry(observed.id));
            results.check_condition(Check::NothingLost, stored.is_some(), || {
                format!("{call} returned {id}, which is missing from the final stream")
            });
            results.check_condition(
                Check::NothingChanged,
                stored.is_none_or(|stored| *stored == observed),
                || format!("{call} observed a payload for {id} that differs from the final stream"),
            );
        }
    }

    let mut id_by_tag = BTreeMap::new();
    for entry in &stream.log {
        let id = entry.id;
        let tag = entry.tag.filter(|tag| stream.attempts.contains_key(tag));
        results.check_condition(Check::NothingChanged, tag.is_some(), || {
            format!("entry {id} of stream {stream_index} matches no write")
        });
        let Some(tag) = tag else { continue };
        let first_id = *id_by_tag.entry(tag).or_insert(id);
        results.check_condition(Check::NothingDoubled, first_id == id, || {
            format!("stream {stream_index} contains write {tag} twice, as {first_id} and {id}")
        });
    }
    for pair in stream.final_state.entries.windows(2).filter(|pair| pair[0].id >= pair[1].id) {
        results.record_violation(Check::NothingDoubled, || {
            format!("final stream {stream_index} has {} before {}", pair[0].id, pair[1].id)
        });
    }

    for (tag, attempts) in &stream.attempts {
        if attempts.iter().all(|call| call.action.is_rejected()) {
            results.check_condition(
                Check::RefusedNeverAppears,
                !id_by_tag.contains_key(tag),
                || {
                    format!(
                        "{} was rejected, but its entry exists as {}",
                        attempts[0], id_by_tag[tag]
                    )
                },
            );
        }
    }
}
