//! A ring buffer of a shard's recent change notifications, which wake blocked readers.
//!
//! The buffer is bounded. A poll from an index older than the buffer reports all keys as changed.

use std::collections::VecDeque;

use braid_protocol::{KeyDigest, LogIndex};
use braid_state_machine::ChangeNotifications;

use crate::Changes;

const MAX_KEYS: usize = 16 << 10;

#[derive(Debug, Default)]
pub(crate) struct NotificationRing {
    keys: VecDeque<(LogIndex, KeyDigest)>,
    /// `keys` is complete for the entries after this index.
    evicted_index: LogIndex,
    applied_index: LogIndex,
}

impl NotificationRing {
    /// Records the `notifications` of the entry at `index`. Returns whether there are any.
    pub fn record_entry(&mut self, index: LogIndex, notifications: ChangeNotifications) -> bool {
        self.applied_index = index;
        let ChangeNotifications::Keys(keys) = notifications else {
            self.keys.clear();
            self.evicted_index = index;
            return true;
        };
        for &key in &keys {
            if self.keys.len() == MAX_KEYS
                && let Some((evicted_index, _)) = self.keys.pop_front()
            {
                self.evicted_index = evicted_index;
            }
            self.keys.push_back((index, key));
        }
        !keys.is_empty()
    }

    pub fn has_changes_after(&self, after: LogIndex) -> bool {
        after < self.evicted_index || self.keys.back().is_some_and(|&(index, _)| index > after)
    }

    pub fn get_changes_after(&self, after: LogIndex) -> Changes {
        let index = self.applied_index.max(after);
        if after < self.evicted_index {
            return Changes { index, notifications: ChangeNotifications::AllKeys };
        }
        let recent = self.keys.iter().rev().take_while(|&&(index, _)| index > after);
        let mut keys: Vec<KeyDigest> = recent.map(|&(_, key)| key).collect();
        keys.sort_unstable();
        keys.dedup();
        Changes { index, notifications: ChangeNotifications::Keys(keys) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn poll_from_evicted_index_reports_all_keys_changed() {
        let (mut ring, last_index) = (NotificationRing::default(), MAX_KEYS as u64 + 5);
        for index in 1..=last_index {
            ring.record_entry(
                LogIndex(index),
                ChangeNotifications::Keys(vec![KeyDigest(index % 2)]),
            );
        }
        assert_eq!(ring.get_changes_after(LogIndex(4)).notifications, ChangeNotifications::AllKeys);
        assert_eq!(
            ring.get_changes_after(LogIndex(5)).notifications,
            ChangeNotifications::Keys(vec![KeyDigest(0), KeyDigest(1)])
        );
        assert!(!ring.has_changes_after(LogIndex(last_index)));
    }
}
