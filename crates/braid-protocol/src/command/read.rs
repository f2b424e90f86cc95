//! The arguments of `XREAD` and `XREADGROUP`. The router implements `BLOCK`.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{EntryId, Key};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Read {
    pub sources: Vec<Source>,
    /// The maximum number of entries per stream. A `COUNT` of 0 or less is parsed as `None`.
    pub count: Option<u64>,
    /// Present for `XREADGROUP`.
    pub reader: Option<Reader>,
    /// The read is a retry after blocking. Only [`super::Command::prepare_retry`] sets this.
    pub has_blocked: bool,
}

impl Read {
    /// Pairs each source with its reader. As in Redis, the first history read disables `CLAIM`.
    pub fn iter_source_readers(&self) -> impl Iterator<Item = (&Source, Option<Reader>)> {
        self.sources.iter().scan(true, |can_claim, source| {
            *can_claim &= source.from.get_history_start().is_none();
            let reader = self.reader.clone().map(|reader| Reader {
                claim_idle_ms: reader.claim_idle_ms.filter(|_| *can_claim),
                ..reader
            });
            Some((source, reader))
        })
    }

    pub(super) fn split_by_source(&self) -> impl Iterator<Item = Self> {
        self.iter_source_readers().map(|(source, reader)| Self {
            sources: vec![source.clone()],
            reader,
            ..*self
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    pub key: Key,
    pub from: ReadFrom,
}

/// The home shard rejects a special ID that the command does not accept, so parsers need not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReadFrom {
    /// An ID. In a group it reads the consumer's pending entries.
    After(EntryId),
    /// `$`.
    End,
    /// `+`.
    LastEntry,
    /// `>`.
    Undelivered,
}

impl ReadFrom {
    /// For `XREADGROUP`, the ID after which to read pending entries. The maximum ID means `>`.
    pub fn get_history_start(self) -> Option<EntryId> {
        match self {
            Self::After(id) if id != EntryId::MAX => Some(id),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reader {
    pub group: Bytes,
    pub consumer: Bytes,
    pub no_ack: bool,
    /// `CLAIM`.
    pub claim_idle_ms: Option<u64>,
}
