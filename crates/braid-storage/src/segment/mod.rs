//! Creates, reads and deletes the segment files, which hold log records and batches.

mod file;
mod location;
mod pack;
mod preallocation;
mod store;

pub(crate) use file::{SEGMENT_HEADER_BYTES, SegmentId, open_segment, verify_segment_header};
pub(crate) use location::{BatchLocation, LogPosition, Span, get_batch_checksum};
pub(crate) use pack::PackWriter;
pub(crate) use preallocation::{FILL_CHUNK_BYTES, PREALLOCATED_SEGMENT_FILE};
pub(crate) use store::{SegmentPin, SegmentStore};
