//! Builds the listing replies for a stream and its consumer groups.
//!
//! Invariant: each command here reads a bounded number of rows, regardless of stream length.

use std::ops::ControlFlow;

use braid_protocol::reply::{GroupOverviews, Removals, StreamOverview};
use braid_protocol::{EntryId, Reply};
use bytes::Bytes;

use super::{Stream, StreamHeader};
use crate::context::Context;
use crate::keyspace::group::ConsumerGroup;
use crate::rows::runs::Span;
use crate::{Direction, StoreError};

/// The maximum number of index rows that one command counts.
const MAX_ROWS_PER_COMMAND: usize = 4096;
/// The maximum number of index rows counted on each side of one group's cursor.
const MAX_ROWS_PER_GROUP: usize = 256;

pub(super) fn build_stream_overview(
    cx: &Context<'_>,
    header: &StreamHeader,
) -> Result<Reply, StoreError> {
    Ok(Reply::Overview(Box::new(StreamOverview {
        length: header.length,
        entries_added: header.entries_added,
        bounds: header.find_last_entry(cx)?.map(|last| (header.first, last.first)),
        groups: header.group_count,
        layout: header.layout.clone(),
        usage: header.usage.clone(),
    })))
}

pub(super) fn list_group_overviews(
    cx: &Context<'_>,
    stream: &Stream<'_>,
    after: Option<&Bytes>,
    count: u16,
) -> Result<Reply, StoreError> {
    let groups = ConsumerGroup::load_page(cx, stream, after, usize::from(count) + 1)?;
    let (page, remaining_groups) = groups.split_at(groups.len().min(count.into()));
    stream.header.build_group_overviews(cx, page, !remaining_groups.is_empty())
}

pub(super) fn build_count_reply(
    cx: &Context<'_>,
    header: &StreamHeader,
    span: Span,
) -> Result<Reply, StoreError> {
    let (entry_count, uncounted_from) =
        header.count_entries(cx, span, &mut { MAX_ROWS_PER_COMMAND })?;
    Ok(Reply::Counted { entry_count, uncounted_from })
}

impl StreamHeader {
    pub fn build_group_overviews(
        &self,
        cx: &Context<'_>,
        groups: &[(Bytes, ConsumerGroup)],
        has_more: bool,
    ) -> Result<Reply, StoreError> {
        let mut row_budget = MAX_ROWS_PER_COMMAND;
        let groups = groups.iter().map(|(name, group)| {
            group.build_overview(self, name.clone(), |cursor| {
                self.count_entries_above(cx, cursor, &mut row_budget)
            })
        });
        Ok(Reply::GroupOverviews(Box::new(GroupOverviews {
            groups: groups.collect::<Result<_, _>>()?,
            has_more,
            last_generated: self.last_generated,
            removals: Removals {
                lineage: self.lineage(),
                count: self.entries_added.wrapping_sub(self.length),
                removed_through: self.removed_through,
            },
        })))
    }

    /// Counts the entries above `id` by scanning whichever side of it fits in `row_budget`.
    fn count_entries_above(
        &self,
        cx: &Context<'_>,
        id: EntryId,
        row_budget: &mut usize,
    ) -> Result<Option<u64>, StoreError> {
        if self.length == 0 || id >= self.last_generated {
            return Ok(Some(0));
        }
        if id < self.first {
            return Ok(Some(self.length));
        }
        let mut try_count_span = |span: Span| {
            let mut group_budget = MAX_ROWS_PER_GROUP.min(*row_budget);
            *row_budget -= group_budget;
            let (entry_count, uncounted_from) = self.count_entries(cx, span, &mut group_budget)?;
            *row_budget += group_budget;
            Ok::<_, StoreError>(uncounted_from.is_none().then_some(entry_count))
        };
        Ok(match try_count_span(Span::from_exclusive_low(id))? {
            Some(count_above) => Some(count_above),
            None => try_count_span(Span { high: id, ..Span::ALL })?
                .map(|count_through| self.length - count_through),
        })
    }

    /// Counts entries in `span` within `row_budget`. Also returns the first uncounted ID, if any.
    fn count_entries(
        &self,
        cx: &Context<'_>,
        span: Span,
        row_budget: &mut usize,
    ) -> Result<(u64, Option<EntryId>), StoreError> {
        let (mut entry_count, mut uncounted_from): (u64, Option<EntryId>) = (0, None);
        self.visit_extents(cx, span, Direction::Forward, u64::MAX, |extent| {
            if *row_budget == 0 {
                uncounted_from = Some(extent.first);
                return ControlFlow::Break(());
            }
            *row_budget -= 1;
            entry_count += u64::from(extent.entry_count());
            ControlFlow::Continue(())
        })?;
        Ok((entry_count, uncounted_from))
    }
}
