//! `XRANGE` and `XREVRANGE`. A query returns a bounded number of extents and counts the rest.

use std::ops::ControlFlow;

use braid_protocol::reply::{LongRange, UnlistedRange};
use braid_protocol::{Extent, Output, Reply};

use super::Stream;
use crate::context::Context;
use crate::rows::runs::Span;
use crate::{Direction, StoreError};

/// The approximate memory size of an extent, and of each of its key hashes.
const EXTENT_BYTES: u64 = 128;
const HASH_BYTES: u64 = 4;
const MAX_LISTED_BYTES: u64 = UnlistedRange::MAX_PAGE_ENTRIES * (EXTENT_BYTES + HASH_BYTES);

pub(super) fn read_range(
    cx: &Context<'_>,
    Stream { key, header, .. }: &Stream<'_>,
    span: Span,
    limit: u64,
    descending: bool,
) -> Result<Output, StoreError> {
    let direction = if descending { Direction::Backward } else { Direction::Forward };
    // A logged read returns all extents, because the next step may remove the unlisted entries.
    let mut remaining_bytes = if cx.volatile.is_some() { MAX_LISTED_BYTES } else { u64::MAX };
    let is_whole_stream =
        span.low <= header.first && span.high >= header.last_generated && limit >= header.length;
    let (mut extents, mut count, mut last_counted_id) = (Vec::<Extent>::new(), 0, None);
    header.visit_extents(cx, span, direction, limit, |extent| {
        count += u64::from(extent.entry_count());
        if remaining_bytes == 0 {
            last_counted_id = Some(if descending { extent.first } else { extent.last_id() });
            return if is_whole_stream {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            };
        }
        let hash_count = extent
            .placement
            .key_hashes
            .as_ref()
            .map_or(0, |key_hashes| key_hashes.hashes.len() as u64);
        remaining_bytes = remaining_bytes.saturating_sub(EXTENT_BYTES + hash_count * HASH_BYTES);
        extents.push(extent);
        ControlFlow::Continue(())
    })?;
    let (count, Span { low, high }) = match last_counted_id {
        None => return Ok(Output { reply: Reply::Entries { count, descending }, extents }),
        Some(_) if is_whole_stream => (header.length, header.id_span()),
        Some(low) if descending => (count, Span { low, ..span }),
        Some(high) => (count, Span { high, ..span }),
    };
    let (key, lineage) = ((*key).clone(), header.lineage());
    let mut unlisted = UnlistedRange { key, lineage, low, high, count, descending };
    unlisted.skip_extents(&extents);
    Ok(Output { reply: Reply::LongRange(Box::new(LongRange { count, unlisted })), extents })
}
