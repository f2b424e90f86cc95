//! The tail read for feeds and subscribers: the entries after an ID, plus removal watermarks.

use braid_protocol::command::{Tail, TailSelection};
use braid_protocol::reply::TailInfo;
use braid_protocol::{Extent, Output, Reply};

use super::{StreamHeader, sum_entry_counts};
use crate::context::Context;
use crate::rows::runs::Span;
use crate::{Direction, StoreError};

pub(super) fn read_tail(
    cx: &Context<'_>,
    header: &StreamHeader,
    tail: &Tail,
) -> Result<Output, StoreError> {
    let span = Span::from_exclusive_low(tail.after);
    let direction = if tail.selection == TailSelection::Oldest {
        Direction::Forward
    } else {
        Direction::Backward
    };
    let mut extents = header.select_extents(cx, span, direction, tail.count)?;
    truncate_to_size(&mut extents, tail.max_bytes, direction);
    let mut start = tail.after;
    if direction == Direction::Backward {
        extents.reverse();
        let high =
            extents.first().map_or(span.high, |first| Span::from_exclusive_high(first.first).high);
        let preceding = header.select_extents(cx, Span { high, ..span }, Direction::Backward, 1)?;
        start = preceding.first().map_or(start, Extent::last_id);
    }
    if tail.selection == TailSelection::PositionOnly {
        extents.clear();
    }
    let info = TailInfo {
        count: sum_entry_counts(&extents),
        start,
        lineage: Some(header.lineage()),
        last_generated: header.last_generated,
        removed_through: header.removed_through,
        trimmed_through: header.trimmed_through,
    };
    Ok(Output { reply: Reply::Tail(Box::new(info)), extents })
}

/// Truncates `extents` to about `remaining_bytes` in `direction`, always keeping the first entry.
fn truncate_to_size(extents: &mut Vec<Extent>, mut remaining_bytes: u64, direction: Direction) {
    for (position, extent) in extents.iter_mut().enumerate() {
        let bytes = extent.size_bytes();
        if bytes <= remaining_bytes {
            remaining_bytes -= bytes;
            continue;
        }
        let count = extent.entry_count();
        let retained_count =
            ((u64::from(count) * remaining_bytes / bytes) as u32).max((position == 0).into());
        if retained_count > 0 {
            *extent = extent.slice(if direction == Direction::Forward {
                0..retained_count
            } else {
                count - retained_count..count
            });
        }
        return extents.truncate(position + usize::from(retained_count > 0));
    }
}
