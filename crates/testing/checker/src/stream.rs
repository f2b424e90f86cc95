//! Indexes one stream's calls and its entry order, against which the checks compare the calls.

use std::collections::BTreeMap;
use std::time::Duration;

use braid_protocol::EntryId;

use crate::running_max::RunningMax;
use crate::{Action, Call, Entry, FinalState, History, Tag};

pub(crate) struct StreamHistory<'a> {
    pub index: usize,
    pub calls: Vec<&'a Call>,
    pub final_state: &'a FinalState,
    /// The final entries, preceded by those that were observed and then trimmed. Sorted by ID.
    pub log: Vec<Entry>,
    /// The `XADD` calls of each tag.
    pub attempts: BTreeMap<Tag, Vec<&'a Call>>,
    /// Over time, the ID below which entries may have been trimmed.
    pub possible_trim_bound: RunningMax<EntryId>,
    /// Over time, the ID below which entries have definitely been trimmed.
    pub confirmed_trim_bound: RunningMax<EntryId>,
    /// Over time, the highest ID that any reply has shown to exist.
    pub max_observed_id: RunningMax<EntryId>,
}

impl<'a> StreamHistory<'a> {
    pub fn new(history: &'a History, index: usize) -> Self {
        let calls: Vec<_> =
            history.calls.iter().filter(|call| call.stream_index == index).collect();
        let final_state = &history.final_states[index];
        let mut attempts = BTreeMap::<_, Vec<_>>::new();
        let (mut possible_trims, mut confirmed_trims) = (Vec::new(), Vec::new());
        for &call in &calls {
            match &call.action {
                Action::Add { tag, .. } => attempts.entry(*tag).or_default().push(call),
                Action::Trim { min_id, outcome } if !call.action.is_rejected() => {
                    possible_trims.push((call.sent_at, *min_id));
                    confirmed_trims.extend(outcome.is_ok().then_some((call.completed_at, *min_id)));
                }
                _ => {}
            }
        }
        let possible_trim_bound = RunningMax::new(possible_trims);
        let final_trim_bound = possible_trim_bound.get_final_max();
        let mut log = final_state.entries.clone();
        log.extend(
            calls
                .iter()
                .flat_map(|call| iter_observed_entries(call))
                .filter(|entry| entry.id < final_trim_bound),
        );
        log.sort_by_key(|entry| entry.id);
        log.dedup_by_key(|entry| entry.id);

        let get_max_id = |call: &Call| match call.action {
            // A length identifies the last entry only if the stream was never trimmed.
            Action::Length { outcome: Ok(length) } if final_trim_bound == EntryId::MIN => {
                Some(log.get(usize::try_from(length).ok()?.checked_sub(1)?)?.id)
            }
            _ => iter_observed_entries(call).map(|entry| entry.id).max(),
        };
        let observed_ids =
            calls.iter().filter_map(|call| Some((call.completed_at, get_max_id(call)?)));
        let (max_observed_id, confirmed_trim_bound) =
            (RunningMax::new(observed_ids.collect()), RunningMax::new(confirmed_trims));
        Self {
            index,
            calls,
            final_state,
            log,
            attempts,
            possible_trim_bound,
            confirmed_trim_bound,
            max_observed_id,
        }
    }

    /// Counts the log entries whose IDs are at most `id`.
    pub fn count_entries_through(&self, id: EntryId) -> usize {
        self.log.partition_point(|entry| entry.id <= id)
    }

    pub fn find_entry(&self, id: EntryId) -> Option<&Entry> {
        self.log.get(self.log.binary_search_by_key(&id, |entry| entry.id).ok()?)
    }

    /// Returns the send time of the first `XADD` that may have created `entry`.
    pub fn find_first_send_time(&self, entry: &Entry) -> Option<Duration> {
        let attempts = self.attempts.get(&entry.tag?)?.iter();
        attempts.filter(|call| !call.action.is_rejected()).map(|call| call.sent_at).min()
    }

    pub fn is_trimmed(&self) -> bool {
        self.possible_trim_bound.get_final_max() > EntryId::MIN
    }
}

/// Iterates over the entries that the reply to `call` shows to exist.
pub(crate) fn iter_observed_entries(call: &Call) -> impl Iterator<Item = Entry> {
    let added_entry = match call.action {
        Action::Add { tag, outcome: Ok(id) } => Some(Entry { id, tag: Some(tag) }),
        _ => None,
    };
    call.action.entries().iter().copied().chain(added_entry)
}
