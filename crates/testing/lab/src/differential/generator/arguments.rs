//! Picks keys, IDs and other arguments from small domains, so that commands often collide.

use std::ops::Range;

use rand::RngExt;
use rand::seq::IndexedRandom;

use super::data_types::DataTypes;
use super::{Generator, Scope};

/// The first keys usually hold streams. The first three of them share a hash tag.
pub const STREAM_KEY_COUNT: usize = 5;
const STRING_KEY_INDEX: usize = 5;
const UNPOPULATED_KEY_INDEX: usize = 6;
/// The first two list keys and the first two sorted set keys share the same hash tag.
pub const LIST_KEY_INDEXES: Range<usize> = 7..11;
pub const SORTED_SET_KEY_INDEXES: Range<usize> = 11..15;
/// A sorted set whose scores are all 0. No command sets another score or overwrites this key.
pub const LEX_KEY_INDEX: usize = 15;

/// A timestamp later than any clock value, after which `XADD *` only increments the sequence.
pub const FUTURE_MS: u64 = 9_000_000_000_000;

const BOUNDARY_IDS: &str = "0 0-0 0-1 1 18446744073709551615 18446744073709551615-18446744073709551615 \
    0-18446744073709551615 18446744073709551615-0";

/// The range of entry IDs that a script uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdRange {
    Small,
    Future,
    /// Every ID is generated from the server clock.
    Clock,
    /// Close enough to the maximum ID to reach it.
    NearMax,
}

impl IdRange {
    pub fn choose(rng: &mut impl RngExt) -> Self {
        match rng.random_range(0..20) {
            0..7 => Self::Small,
            7..17 => Self::Future,
            17 => Self::Clock,
            _ => Self::NearMax,
        }
    }
}

/// The generator's estimate of a key's state. An incorrect estimate only causes a command to miss.
pub struct KeyState {
    pub name: String,
    /// Whether a command may have deleted the key or changed its type.
    pub may_be_deleted: bool,
    /// An initial lower bound, followed by every ID passed to `XADD`.
    ids: Vec<(u64, u64)>,
}

pub fn create_key_states(seed: u64, id_range: IdRange, scope: Scope) -> Vec<KeyState> {
    let start_ms = match id_range {
        IdRange::Small | IdRange::Clock => 0,
        IdRange::Future => FUTURE_MS,
        IdRange::NearMax => u64::MAX - 12,
    };
    let format_tagged = |name| format!("{{{seed}}}{name}");
    let last_stream_key =
        if scope == Scope::WholeServer { "\"\"".into() } else { format!("v{seed}") };
    let binary_key = format_tagged("\\xff\\x0d\\x0a\\x20\\x00c");
    let format_untagged = |name| format!("{name}{seed}");
    [
        format_tagged("s"),
        format_tagged("t"),
        binary_key,
        format_untagged("u"),
        last_stream_key,
        format_tagged("text"),
        format_tagged("spare"),
    ]
    .into_iter()
    .chain([format_tagged("k"), format_tagged("l"), format_untagged("m"), format_untagged("n")])
    .chain([
        format_tagged("w"),
        format_tagged("x"),
        format_untagged("y"),
        format_untagged("z"),
        format_untagged("lex"),
    ])
    .map(|name| KeyState { name, may_be_deleted: false, ids: vec![(start_ms, 0)] })
    .collect()
}

impl Generator {
    pub(super) fn pick_stream_index(&mut self) -> usize {
        match self.rng.random_range(0..100) {
            0..2 => STRING_KEY_INDEX,
            2..4 => UNPOPULATED_KEY_INDEX,
            4..30 => self.rng.random_range(1..STREAM_KEY_COUNT),
            30..32 if self.data_types == DataTypes::All => {
                let key_index = self.rng.random_range(LIST_KEY_INDEXES.start..LEX_KEY_INDEX);
                self.keys[key_index].may_be_deleted = true;
                key_index
            }
            _ => 0,
        }
    }

    /// Picks a key for a stream command. Returns its index and name.
    pub(super) fn pick_stream(&mut self) -> (usize, String) {
        let key_index = self.pick_stream_index();
        (key_index, self.keys[key_index].name.clone())
    }

    /// Lists the indexes of the list and sorted set keys that `data_types` enables.
    pub(super) fn list_collection_indexes(&self) -> Vec<usize> {
        let lists = LIST_KEY_INDEXES.filter(|_| self.data_types.has_lists());
        let sorted_sets = SORTED_SET_KEY_INDEXES
            .chain([LEX_KEY_INDEX])
            .filter(|_| self.data_types.has_sorted_sets());
        lists.chain(sorted_sets).collect()
    }

    pub(super) fn pick_string_key(&mut self) -> String {
        if self.sample_bool(0.85) {
            self.keys[STRING_KEY_INDEX].name.clone()
        } else {
            self.pick_any_key()
        }
    }

    pub(super) fn pick_any_key(&mut self) -> String {
        let prefers_collection =
            self.sample_bool(if self.data_types.has_streams() { 0.5 } else { 0.75 });
        let key_index = match self.list_collection_indexes().choose(&mut self.rng) {
            Some(&key_index) if prefers_collection && key_index != LEX_KEY_INDEX => key_index,
            _ => [0, 0, 0, 1, 2, 3, 3, 4, STRING_KEY_INDEX, UNPOPULATED_KEY_INDEX]
                [self.rng.random_range(0..10)],
        };
        self.keys[key_index].name.clone()
    }

    /// Records that the command being generated may delete the key `name`, and returns `name`.
    pub(super) fn mark_possibly_deleted(&mut self, name: String) -> String {
        self.keys
            .iter_mut()
            .filter(|state| state.name == name)
            .for_each(|state| state.may_be_deleted = true);
        name
    }

    /// Generates an `XADD` ID that is likely to be accepted. `is_auto_id` requests `*` where the
    /// resulting ID is deterministic.
    pub(super) fn generate_next_id(&mut self, key_index: usize, is_auto_id: bool) -> String {
        if self.id_range == IdRange::Clock {
            return "*".into();
        }
        let ids = &self.keys[key_index].ids;
        let (ms, sequence) = ids[ids.len() - 1];
        let can_use_auto_id = self.id_range != IdRange::Small && ids.len() > 1;
        let next_id = match sequence.checked_add(1) {
            Some(next) => (ms, next),
            None => (ms.saturating_add(1), 0),
        };
        let later_ms = ms.saturating_add(self.rng.random_range(1..3));
        let (id, text) = match self.rng.random_range(0..20) {
            _ if is_auto_id && can_use_auto_id => (next_id, "*".into()),
            0..6 if can_use_auto_id => (next_id, "*".into()),
            _ if is_auto_id => (next_id, format!("{ms}-*")),
            0..8 => (next_id, format!("{}-{}", next_id.0, next_id.1)),
            8..11 => (next_id, format!("{ms}-*")),
            11..13 => ((later_ms, 0), format!("{later_ms}-*")),
            13..15 => ((later_ms, 0), later_ms.to_string()),
            15 if self.id_range == IdRange::NearMax || self.sample_bool(0.2) => {
                let sequence = u64::MAX - self.rng.random_range(0..4);
                ((later_ms, sequence), format!("{later_ms}-{sequence}"))
            }
            _ => {
                let sequence = self.rng.random_range(0..3);
                ((later_ms, sequence), format!("{later_ms}-{sequence}"))
            }
        };
        self.keys[key_index].ids.push(id);
        text
    }

    /// Picks one of the last `window` IDs generated for the key, or an adjacent ID.
    pub(super) fn pick_recent_id(&mut self, key_index: usize, window: usize) -> String {
        let ids = &self.keys[key_index].ids;
        let (ms, sequence) =
            ids[self.rng.random_range(ids.len().saturating_sub(window)..ids.len())];
        match self.rng.random_range(0..40) {
            0 => self.pick_word(BOUNDARY_IDS),
            1..4 => ms.to_string(),
            4..6 => format!("{ms}-{}", sequence.wrapping_add(1)),
            6 => format!("{ms}-{}", sequence.wrapping_sub(1)),
            7 => format!("{}-0", ms.saturating_add(1)),
            _ => format!("{ms}-{sequence}"),
        }
    }

    pub(super) fn pick_id(&mut self, key_index: usize) -> String {
        let window = if self.sample_bool(0.5) { 10 } else { usize::MAX };
        self.pick_recent_id(key_index, window)
    }

    pub(super) fn pick_ids(&mut self, key_index: usize) -> Vec<String> {
        let max_count = if self.sample_bool(0.15) { 14 } else { 4 };
        self.generate_many(max_count, |this| this.pick_id(key_index))
    }

    /// Generates the `IDS numids id...` arguments of `XDELEX`, `XACKDEL` and `XNACK`.
    pub(super) fn generate_ids_clause(&mut self, key_index: usize) -> String {
        let ids = self.pick_ids(key_index);
        format!("IDS {} {}", ids.len(), ids.join(" "))
    }

    /// Generates one bound of an ID range. `unbounded` is the argument that means no limit.
    pub(super) fn generate_id_bound(&mut self, key_index: usize, unbounded: &str) -> String {
        match self.rng.random_range(0..40) {
            0..20 => unbounded.into(),
            20 => self.pick_word("- + (- (+ $ ( 1-* (0-0 (0"),
            21..28 => format!("({}", self.pick_id(key_index)),
            _ => self.pick_id(key_index),
        }
    }

    pub(super) fn pick_group_name(&mut self) -> String {
        match self.rng.random_range(0..25) {
            0 => self.pick_word("\"\" G g\\x00\\xfe\\x0a"),
            1..6 => "h".into(),
            _ => "g".into(),
        }
    }

    pub(super) fn pick_consumer_name(&mut self) -> String {
        self.pick_word("x x x x x y y y y z z \"\" X \\xff\\x00x")
    }

    pub(super) fn pick_count(&mut self) -> String {
        self.pick_word("1 1 1 2 2 2 3 3 4 5 7 10 100 0 -1")
    }

    /// Picks a threshold at a half-hour offset, far from the values of [`Self::pick_idle_time`].
    pub(super) fn pick_min_idle_time(&mut self) -> String {
        self.pick_word("0 0 0 0 0 0 1800000 1800000 5400000 9000000 9000000000000 -1")
    }

    pub(super) fn pick_idle_time(&mut self) -> String {
        self.pick_word("3600000 3600000 7200000 10800000 0 -7200000 9000000000000")
    }

    pub(super) fn pick_deletion_policy(&mut self) -> String {
        self.pick_word("KEEPREF DELREF DELREF ACKED ACKED")
    }

    pub(super) fn generate_fields(&mut self) -> String {
        self.counter += 1;
        let counter = self.counter;
        match self.rng.random_range(0..20) {
            0 => format!("f {counter} f {counter} \"\" \"\""),
            1 => format!("\\x00\\xff \\x0d\\x0a{counter} f \"\""),
            2 => format!("other {counter:0>200}"),
            3 => format!("n -{counter} f k{} m 0{counter}", counter % 5),
            4..7 => self.pick_word("f\\x20same f") + " same",
            _ => format!("f {counter}"),
        }
    }
}
