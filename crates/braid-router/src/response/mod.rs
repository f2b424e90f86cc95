//! A typed reply, and the entries that it references.

mod accessors;
mod entries;
mod feed_slice;

use braid_protocol::{EntryId, Fields, Reply};

pub(crate) use self::accessors::{ReplyAccessors, take_last_result};
pub(crate) use self::entries::ChunkedRead;
pub use self::entries::Entries;
pub(crate) use self::feed_slice::Chunk;
pub use self::feed_slice::{FeedSlice, Format, Protocol};

#[derive(Debug)]
pub struct Response {
    pub reply: Reply,
    /// The entries that `reply` refers to, in reply order.
    pub entries: Entries,
    /// Holds the entries instead if feeds served a blocking read. No slice spans two streams.
    pub feed_slices: Vec<FeedSlice>,
}

impl Response {
    /// Iterates over the entries in `entries` and `feed_slices`.
    pub fn iter(&self) -> impl Iterator<Item = (EntryId, Fields<'_>)> {
        self.entries.iter().chain(self.feed_slices.iter().flat_map(FeedSlice::iter))
    }

    pub(crate) fn new(reply: Reply, entries: Entries) -> Self {
        Self { reply, entries, feed_slices: Vec::new() }
    }
}

impl From<Reply> for Response {
    fn from(reply: Reply) -> Self {
        Self::new(reply, Entries::default())
    }
}
