//! Selects the data types that a script uses. Fewer types make commands interact more often.

use rand::RngExt;

use super::{
    CommandGenerator, Generator, SequenceEmitter, groups, keys, lists, sorted_sets, streams,
};

const COMMON_EMITTERS: &[(u32, SequenceEmitter)] = &[
    (60, Generator::emit_random_command),
    (8, Generator::emit_random_pipeline),
    (5, Generator::emit_transaction),
    (1, Generator::emit_client_unblock),
    (1, Generator::emit_database_switch),
];
const STREAM_EMITTERS: &[(u32, SequenceEmitter)] = &[
    (4, Generator::emit_xadd_pipeline),
    (6, Generator::emit_blocking_reads),
    (1, Generator::emit_partitioning_change),
];
const QUEUE_EMITTERS: &[(u32, SequenceEmitter)] =
    &[(3, Generator::emit_queue_pipeline), (6, Generator::emit_blocking_pops)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataTypes {
    Streams,
    Lists,
    SortedSets,
    All,
}

impl DataTypes {
    pub fn choose(rng: &mut impl RngExt) -> Self {
        match rng.random_range(0..20) {
            0..9 => Self::Streams,
            9..12 => Self::Lists,
            12..16 => Self::SortedSets,
            _ => Self::All,
        }
    }

    pub fn has_streams(self) -> bool {
        matches!(self, Self::Streams | Self::All)
    }

    pub fn has_lists(self) -> bool {
        matches!(self, Self::Lists | Self::All)
    }

    pub fn has_sorted_sets(self) -> bool {
        matches!(self, Self::SortedSets | Self::All)
    }

    pub(super) fn list_command_generators(self) -> Vec<(u32, CommandGenerator)> {
        concat_enabled_tables(&[
            (self.has_streams(), streams::GENERATORS),
            (self.has_streams(), groups::GENERATORS),
            (self.has_lists(), lists::GENERATORS),
            (self.has_sorted_sets(), sorted_sets::GENERATORS),
            (true, keys::GENERATORS),
        ])
    }

    pub(super) fn list_emitters(self) -> Vec<(u32, SequenceEmitter)> {
        concat_enabled_tables(&[
            (true, COMMON_EMITTERS),
            (self.has_streams(), STREAM_EMITTERS),
            (self != Self::Streams, QUEUE_EMITTERS),
        ])
    }
}

fn concat_enabled_tables<T: Copy>(tables: &[(bool, &[T])]) -> Vec<T> {
    tables
        .iter()
        .filter(|(is_enabled, _)| *is_enabled)
        .flat_map(|(_, table)| *table)
        .copied()
        .collect()
}
