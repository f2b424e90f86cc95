//! A consumer's view of its pending entries: which of them it has sent to its client.

use std::collections::BTreeSet;

use braid_protocol::EntryId;
use braid_protocol::command::IdRun;

pub(super) struct DeliveryWindow {
    max_in_flight: usize,
    /// Entries that have been sent and not yet acknowledged.
    in_flight: BTreeSet<EntryId>,
    /// Entries that are pending for this consumer but have not been sent yet.
    unsent: BTreeSet<EntryId>,
    /// The last reconciliation did not reach the end of the pending list.
    has_more_pending: bool,
}

impl DeliveryWindow {
    pub(super) fn new(max_in_flight: usize, held_ids: Vec<EntryId>) -> Self {
        let in_flight = BTreeSet::from_iter(held_ids);
        Self { max_in_flight, in_flight, unsent: BTreeSet::new(), has_more_pending: false }
    }

    pub(super) fn count_free_slots(&self) -> usize {
        self.max_in_flight.saturating_sub(self.in_flight.len())
    }

    /// Whether the rest of the pending list must be read before any new entry is delivered.
    pub(super) fn needs_more_pending(&self) -> bool {
        self.has_more_pending && self.unsent.is_empty() && self.count_free_slots() > 0
    }

    /// Returns the oldest unsent entries that have consecutive IDs, at most `max_count` of them.
    pub(super) fn find_unsent_run(&self, max_count: usize) -> Option<IdRun> {
        IdRun::from_ids(self.unsent.iter().take(max_count)).first().copied()
    }

    pub(super) fn mark_sent(&mut self, id: EntryId) {
        self.unsent.remove(&id);
        self.in_flight.insert(id);
    }

    /// Records the entries that the group has just delivered to this consumer.
    pub(super) fn record_delivery(
        &mut self,
        sent_ids: Vec<EntryId>,
        unsent_ids: impl Iterator<Item = EntryId>,
    ) {
        self.in_flight.extend(sent_ids);
        self.unsent.extend(unsent_ids);
    }

    pub(super) fn remove_ids(&mut self, ids: &[EntryId]) {
        for id in ids {
            self.in_flight.remove(id);
            self.unsent.remove(id);
        }
    }

    /// How many of the oldest pending entries [`Self::reconcile`] needs.
    pub(super) fn pending_query_count(&self) -> usize {
        self.in_flight.len() + self.max_in_flight
    }

    /// Recomputes the unsent entries from the oldest `pending` IDs. Removes and returns the
    /// in-flight IDs that are known to be no longer pending.
    pub(super) fn reconcile(&mut self, pending: BTreeSet<EntryId>) -> Vec<EntryId> {
        self.has_more_pending = pending.len() == self.pending_query_count();
        let last_checked_id =
            pending.last().copied().filter(|_| self.has_more_pending).unwrap_or(EntryId::MAX);
        self.unsent = &pending - &self.in_flight;
        self.in_flight.extract_if(..=last_checked_id, |id| !pending.contains(id)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_ids<C: FromIterator<EntryId>>(sequences: &[u64]) -> C {
        sequences.iter().map(|&sequence| EntryId::new(1, sequence)).collect()
    }

    #[test]
    fn reconciliation_reports_lost_entries_and_queues_unsent_ones() {
        let mut window = DeliveryWindow::new(4, build_ids(&[1, 2]));
        assert_eq!(window.reconcile(build_ids(&[2, 3, 4, 7])), [EntryId::new(1, 1)]);
        assert_eq!(window.count_free_slots(), 3);
        let run = window.find_unsent_run(3).unwrap();
        assert_eq!((run.first, run.count), (EntryId::new(1, 3), 2));
    }

    #[test]
    fn entry_beyond_a_truncated_pending_list_is_not_reported_lost() {
        let mut window = DeliveryWindow::new(2, build_ids(&[9]));
        assert!(window.reconcile(build_ids(&[1, 2, 3])).is_empty());
        assert!(!window.needs_more_pending());
        window.remove_ids(&build_ids::<Vec<_>>(&[1, 2, 3]));
        assert!(window.needs_more_pending());
        assert_eq!(window.reconcile(BTreeSet::new()), [EntryId::new(1, 9)]);
        assert!(!window.needs_more_pending());
    }
}
