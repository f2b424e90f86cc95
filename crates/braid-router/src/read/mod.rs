//! The read path: lists a stream's extents at its home shard, and fetches their entries.

mod chunked_read;
mod extents;
mod fetch;

pub use self::chunked_read::ChunkedReadError;
pub(crate) use self::chunked_read::{
    CHUNK_BYTES, ReadLimit, estimate_memory_bytes, fetch_next_chunk, select_chunk_bytes,
    split_first_chunk,
};
pub(crate) use self::extents::read_extents;
pub use self::fetch::PartitionError;
pub(crate) use self::fetch::{resolve_outputs, resolve_read_output};
