//! Populates a stream with keyed entries, and verifies per-key ordering in an `ORDERED` group.

use anyhow::{Context, Result, ensure};
use braid_harness::wire::{self, Token};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, RngExt, SeedableRng};

use super::consumers::GROUP_NAME;
use super::driver::Target;
use super::ids::{EntryId, parse_id};

const KEY_COUNT: usize = 1000;
/// Each entry has a key field followed by a value field.
pub const FIELD_COUNT: u8 = 2;
const KEY_FIELD: &str = "k";
const PIPELINE_DEPTH: u64 = 500;
const ENTRIES_PER_PAGE: usize = 5000;

/// How keys are assigned to entries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeyDistribution {
    RoundRobin,
    Random,
}

/// Populates the stream over one connection, so that keys are stored in generation order.
pub struct KeyedProducer {
    distribution: KeyDistribution,
    rng: Xoshiro256PlusPlus,
    added_count: usize,
}

impl KeyedProducer {
    /// Creates the stream with `PARTITION-BY` set to the key field.
    pub async fn new(target: &Target, distribution: KeyDistribution) -> Result<Self> {
        let command = format!("BRAID.STREAM {} PARTITION-BY {KEY_FIELD}", target.key);
        target.connect(0).await?.run_command(&command).await?;
        Ok(Self { distribution, rng: Xoshiro256PlusPlus::seed_from_u64(1), added_count: 0 })
    }

    /// Appends at least `min_entries` entries. Returns the number appended.
    pub async fn fill_stream(&mut self, target: &Target, min_entries: u64) -> Result<u64> {
        let (mut client, mut commands) = (target.connect(0).await?, Vec::new());
        let mut value = vec![0; target.value_bytes];
        for _ in 0..min_entries.div_ceil(PIPELINE_DEPTH) {
            for _ in 0..PIPELINE_DEPTH {
                let key = match self.distribution {
                    KeyDistribution::RoundRobin => self.added_count % KEY_COUNT,
                    KeyDistribution::Random => self.rng.random_range(0..KEY_COUNT),
                };
                self.added_count += 1;
                self.rng.fill_bytes(&mut value);
                let key = key.to_string();
                let leading_args =
                    ["XADD", &target.key, "*", KEY_FIELD, &key, "f"].map(str::as_bytes);
                wire::encode_command(&mut commands, &[&leading_args[..], &[&value]].concat());
            }
            target.send_writes(&mut client, &mut commands, PIPELINE_DEPTH, |_| ()).await?;
        }
        Ok(min_entries.next_multiple_of(PIPELINE_DEPTH))
    }
}

/// Extracts each entry's ID and key from a RESP2 reply.
#[derive(Default)]
pub struct KeyedEntryCollector {
    /// `None` for an entry whose ID or key is invalid.
    entries: Vec<Option<(EntryId, usize)>>,
    current_id: Option<EntryId>,
    string_count: usize,
}

impl KeyedEntryCollector {
    /// One string for the ID, plus a name and a value for each field.
    const STRINGS_PER_ENTRY: usize = 1 + 2 * FIELD_COUNT as usize;

    /// Creates a collector for a reply in which `skip_count` strings precede the first ID.
    pub fn new(skip_count: usize) -> Self {
        Self { string_count: Self::STRINGS_PER_ENTRY - skip_count, ..Self::default() }
    }

    pub fn visit_token(&mut self, token: Token) {
        let Token::Blob(_, text) = token else { return };
        match self.string_count % Self::STRINGS_PER_ENTRY {
            0 => self.current_id = parse_id(text),
            2 => {
                let key = str::from_utf8(text).ok().and_then(|key| key.parse().ok());
                self.entries.push(self.current_id.zip(key.filter(|&key| key < KEY_COUNT)));
            }
            _ => {}
        }
        self.string_count += 1;
    }

    pub fn into_entries(self) -> Result<Vec<(EntryId, usize)>> {
        self.entries
            .into_iter()
            .collect::<Option<_>>()
            .context("read returned an entry with an invalid ID or key")
    }
}

/// Tracks the deliveries to a consumer group, per key.
pub struct DeliveryTracker(Vec<KeyDeliveryState>);

#[derive(Clone, Default)]
struct KeyDeliveryState {
    last_id: EntryId,
    delivery_count: u64,
    /// Whether the key's last delivery is unacknowledged.
    is_pending: bool,
}

impl DeliveryTracker {
    pub fn new() -> Self {
        Self(vec![KeyDeliveryState::default(); KEY_COUNT])
    }

    pub fn record_deliveries(&mut self, entries: &[(EntryId, usize)]) -> Result<()> {
        for &(id, key) in entries {
            let KeyDeliveryState { last_id, delivery_count, is_pending } = self.0[key];
            ensure!(!is_pending, "key {key} received {id:?} while {last_id:?} was unacknowledged");
            ensure!(last_id < id, "key {key} received {id:?} after {last_id:?}");
            self.0[key] = KeyDeliveryState {
                last_id: id,
                delivery_count: delivery_count + 1,
                is_pending: true,
            };
        }
        Ok(())
    }

    /// Call before sending `XACK`, because a key's next entry may arrive before the `XACK` reply.
    pub fn release_keys(&mut self, entries: &[(EntryId, usize)]) {
        entries.iter().for_each(|&(_, key)| self.0[key].is_pending = false);
    }

    /// Verifies that no entry was skipped for any key, and that no entry is pending.
    pub async fn verify_deliveries(mut self, target: &Target) -> Result<()> {
        let (mut client, stream_key) = (target.connect(0).await?, &target.key);
        let pending =
            client.run_command(&format!("XPENDING {stream_key} {GROUP_NAME} - + 1")).await?;
        ensure!(pending.as_array()?.is_empty(), "{pending:?} is still pending");
        let (mut cursor, max_delivered_id) =
            ((0, 0), self.0.iter().map(|state| state.last_id).max().unwrap_or_default());
        while cursor < max_delivered_id {
            let (start, count) =
                (format!("({}-{}", cursor.0, cursor.1), ENTRIES_PER_PAGE.to_string());
            client.queue_command(&["XRANGE", stream_key, &start, "+", "COUNT", &count]);
            client.flush().await?;
            let mut collector = KeyedEntryCollector::new(0);
            client.scan_replies(1, |token| collector.visit_token(token)).await?;
            let page = collector.into_entries()?;
            let page_last_id = page.last().map(|&(id, _)| id).filter(|&id| id > cursor);
            cursor = page_last_id.context("the stream ends before the last delivered ID")?;
            for (id, key) in page {
                let state = &mut self.0[key];
                let remaining_count =
                    state.delivery_count.checked_sub(u64::from(id <= state.last_id));
                state.delivery_count = remaining_count
                    .with_context(|| format!("an entry of key {key} was skipped"))?;
            }
        }
        let unmatched_key = self.0.iter().position(|state| state.delivery_count > 0);
        ensure!(
            unmatched_key.is_none(),
            "key {unmatched_key:?} received an entry that is not in the stream"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delivery_for_pending_key_or_repeated_id_is_rejected() {
        let (mut tracker, first_batch) = (DeliveryTracker::new(), [((2, 0), 7), ((3, 0), 8)]);
        tracker.record_deliveries(&first_batch).unwrap();
        let pending_error = tracker.record_deliveries(&[((4, 0), 7)]).unwrap_err();
        assert_eq!(
            pending_error.to_string(),
            "key 7 received (4, 0) while (2, 0) was unacknowledged"
        );
        tracker.release_keys(&first_batch);
        let duplicate_error = tracker.record_deliveries(&[((3, 0), 8)]).unwrap_err();
        assert_eq!(duplicate_error.to_string(), "key 8 received (3, 0) after (3, 0)");
        tracker.record_deliveries(&[((4, 0), 7)]).unwrap();
    }
}
