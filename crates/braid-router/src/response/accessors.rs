//! Typed accessors for the replies to commands that the router itself sends.
//!
//! The command determines the reply's variant, so any other variant is an unexpected reply.

use braid_protocol::command::{IdRun, TransferPage};
use braid_protocol::reply::{GroupOverviews, StreamOverview, TailInfo};
use braid_protocol::{EntryId, Reply};
use bytes::Bytes;

use crate::error::Error;

macro_rules! extract_variant {
    ($reply:expr, $pattern:pat => $value:expr) => {
        match $reply {
            $pattern => Ok($value),
            _ => Err(Error::from_unexpected_reply()),
        }
    };
}

pub(crate) trait ReplyAccessors {
    /// The first ID, and the number of entries added.
    fn try_into_added(self) -> Result<(EntryId, u32), Error>;
    /// The entry count, and the first ID that was not counted.
    fn try_into_counted(self) -> Result<(u64, Option<EntryId>), Error>;
    /// Runs of IDs, each with its delivery count.
    fn try_into_dead_letters(self) -> Result<Vec<(IdRun, u64)>, Error>;
    fn try_into_group_overviews(self) -> Result<GroupOverviews, Error>;
    fn try_into_integer(self) -> Result<i64, Error>;
    fn try_into_overview(self) -> Result<StreamOverview, Error>;
    /// The next cursor, and the key names.
    fn try_into_scanned(self) -> Result<(u64, Vec<Bytes>), Error>;
    fn try_into_tail(self) -> Result<TailInfo, Error>;
    fn try_into_transfer_page(self) -> Result<TransferPage, Error>;
}

impl ReplyAccessors for Reply {
    fn try_into_added(self) -> Result<(EntryId, u32), Error> {
        extract_variant!(self, Self::Added { first, count } => (first, count))
    }

    fn try_into_counted(self) -> Result<(u64, Option<EntryId>), Error> {
        extract_variant!(self, Self::Counted { entry_count, uncounted_from } => (entry_count, uncounted_from))
    }

    fn try_into_dead_letters(self) -> Result<Vec<(IdRun, u64)>, Error> {
        extract_variant!(self, Self::DeadLetters(runs) => runs)
    }

    fn try_into_group_overviews(self) -> Result<GroupOverviews, Error> {
        extract_variant!(self, Self::GroupOverviews(page) => *page)
    }

    fn try_into_integer(self) -> Result<i64, Error> {
        extract_variant!(self, Self::Integer(value) => value)
    }

    fn try_into_overview(self) -> Result<StreamOverview, Error> {
        extract_variant!(self, Self::Overview(overview) => *overview)
    }

    fn try_into_scanned(self) -> Result<(u64, Vec<Bytes>), Error> {
        extract_variant!(self, Self::Scanned { cursor, names } => (cursor, names))
    }

    fn try_into_tail(self) -> Result<TailInfo, Error> {
        extract_variant!(self, Self::Tail(tail_info) => *tail_info)
    }

    fn try_into_transfer_page(self) -> Result<TransferPage, Error> {
        extract_variant!(self, Self::TransferPage(page) => *page)
    }
}

/// Returns the result of the last request, which is often the only one.
pub(crate) fn take_last_result<T>(mut results: Vec<T>) -> Result<T, Error> {
    results.pop().ok_or_else(Error::from_unexpected_reply)
}
