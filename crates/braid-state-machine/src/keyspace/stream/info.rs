//! Builds the replies of `XINFO STREAM` and `XINFO GROUPS`.

use braid_protocol::reply::{StreamDetail, StreamInfo};
use braid_protocol::{Extent, Output, Reply};

use super::{Stream, StreamHeader, idempotency, sum_entry_counts};
use crate::context::Context;
use crate::keyspace::group::ConsumerGroup;
use crate::rows::runs::Span;
use crate::{Direction, StoreError};

pub(super) fn build_summary_info(
    cx: &Context<'_>,
    header: &StreamHeader,
) -> Result<Output, StoreError> {
    let mut extents = header.select_extents(cx, Span::ALL, Direction::Forward, 1)?;
    extents.extend(header.find_last_entry(cx)?);
    build_info_output(cx, header, StreamDetail::Summary { groups: header.group_count }, extents)
}

pub(super) fn build_full_info(
    cx: &mut Context<'_>,
    stream: &Stream<'_>,
    count: u64,
) -> Result<Output, StoreError> {
    let header = &*stream.header;
    let limit = if count == 0 { u64::MAX } else { count };
    let extents = header.select_extents(cx, Span::ALL, Direction::Forward, limit)?;
    let groups = ConsumerGroup::load_all_indexed(cx, stream)?.into_iter();
    let groups = groups.map(|(name, group)| group.build_detail(cx, header, name, limit));
    let detail = StreamDetail::Full {
        entry_count: sum_entry_counts(&extents),
        groups: groups.collect::<Result<_, _>>()?,
    };
    build_info_output(cx, header, detail, extents)
}

pub(super) fn list_groups(cx: &Context<'_>, stream: &Stream<'_>) -> Result<Reply, StoreError> {
    let groups = ConsumerGroup::load_all(cx, stream)?.into_iter();
    Ok(Reply::Groups(groups.map(|(name, group)| group.build_info(&stream.header, name)).collect()))
}

fn build_info_output(
    cx: &Context<'_>,
    header: &StreamHeader,
    detail: StreamDetail,
    extents: Vec<Extent>,
) -> Result<Output, StoreError> {
    let info = StreamInfo {
        length: header.length,
        index_keys: header.extent_count,
        index_nodes: header.extent_count + 1,
        last_generated: header.last_generated,
        max_deleted: header.max_deleted,
        entries_added: header.entries_added,
        recorded_first: header.first,
        idempotency: idempotency::load_info(cx, header)?,
        detail,
    };
    Ok(Output { reply: Reply::StreamInfo(Box::new(info)), extents })
}
