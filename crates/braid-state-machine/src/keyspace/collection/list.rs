//! Implements the list commands.

use std::ops::ControlFlow;

use braid_protocol::command::{End, Find, ListOp, ValueType};
use braid_protocol::{Key, Reply};

use super::{Collection, CollectionOp};
use crate::context::{Context, ExecutionError};
use crate::keyspace::{build_error, build_no_such_key_error, to_integer_reply};
use crate::{Direction, StoreError};

pub(in crate::keyspace) fn execute_list_ops(
    cx: &mut Context<'_>,
    key: &Key,
    ops: &[ListOp],
) -> Result<Reply, ExecutionError> {
    Collection::open(cx, key, ValueType::List)?.execute_ops(cx, ops)
}

/// Returns the reply that `LINDEX` or `LSET` gives before validating its index, if there is one.
pub(in crate::keyspace) fn precheck_list_ops(
    cx: &mut Context<'_>,
    key: &Key,
    ops: &[ListOp],
) -> Result<Option<Reply>, ExecutionError> {
    match (Collection::open(cx, key, ValueType::List)?.len(), ops) {
        (0, [ListOp::Set { .. }]) => Err(build_no_such_key_error()),
        (length, _) => Ok((length == 0).then_some(Reply::Nil)),
    }
}

impl CollectionOp for ListOp {
    fn execute(
        &self,
        cx: &mut Context<'_>,
        list: &mut Collection<'_>,
    ) -> Result<Reply, ExecutionError> {
        execute_list_op(cx, list, self)
    }

    fn as_single_pop(&self) -> Option<End> {
        if let Self::Pop { end, count: None } = self { Some(*end) } else { None }
    }

    fn execute_single_pops(
        cx: &mut Context<'_>,
        list: &mut Collection<'_>,
        end: End,
        count: u64,
    ) -> Result<Vec<Reply>, ExecutionError> {
        Ok(list.pop_items(cx, end, count)?.into_iter().map(Reply::Bytes).collect())
    }
}

fn execute_list_op(
    cx: &mut Context<'_>,
    list: &mut Collection<'_>,
    op: &ListOp,
) -> Result<Reply, ExecutionError> {
    let length = list.len();
    Ok(match op {
        ListOp::Len => to_integer_reply(length),
        ListOp::Push { create: false, .. } | ListOp::Insert { .. } if length == 0 => {
            to_integer_reply(0)
        }
        ListOp::Push { end, items, .. } => {
            for item in items {
                insert_at_rank(cx, list, if *end == End::Front { 0 } else { list.len() }, item)?;
            }
            to_integer_reply(list.len())
        }
        ListOp::Pop { end, count: None } => {
            ListOp::execute_single_pops(cx, list, *end, 1)?.pop().unwrap_or(Reply::Nil)
        }
        ListOp::Pop { .. } if length == 0 => Reply::NilArray,
        ListOp::Pop { end, count: Some(count) } => {
            Reply::Strings(list.pop_items(cx, *end, *count)?)
        }
        ListOp::Range { start, stop } => Reply::Strings(list.read_items(
            cx,
            list.resolve_ranks(*start, *stop),
            Direction::Forward,
        )?),
        ListOp::Index(index) => {
            let item =
                list.read_items(cx, list.resolve_ranks(*index, *index), Direction::Forward)?.pop();
            item.map_or(Reply::Nil, Reply::Bytes)
        }
        ListOp::Set { .. } if length == 0 => return Err(build_no_such_key_error()),
        ListOp::Set { index, item } => {
            let rank = list
                .resolve_ranks(*index, *index)
                .next()
                .ok_or_else(|| build_error("index out of range"))?;
            insert_at_rank(cx, list, rank + 1, item)?;
            list.remove(cx, rank..rank + 1)?;
            Reply::Ok
        }
        ListOp::Insert { pivot, after, item } => {
            match find_matching_ranks(cx, list, pivot, Direction::Forward, (1, length))?.pop() {
                None => Reply::Integer(-1),
                Some(rank) => insert_at_rank(cx, list, rank + u64::from(*after), item)
                    .map(|()| to_integer_reply(length + 1))?,
            }
        }
        ListOp::Remove { count, item } => {
            let max_matches = map_zero_to_unlimited(count.unsigned_abs());
            let mut ranks = find_matching_ranks(
                cx,
                list,
                item,
                sign_to_direction(*count),
                (max_matches, length),
            )?;
            ranks.sort_unstable();
            ranks.iter().rev().try_for_each(|&rank| list.remove(cx, rank..rank + 1))?;
            to_integer_reply(ranks.len())
        }
        ListOp::Trim { start, stop } => {
            // As in Redis, a trim that removes nothing still invalidates `WATCH`.
            if length > 0 {
                list.mark_modified(cx)?;
            }
            let retained_ranks = list.resolve_ranks(*start, *stop);
            for ranks in [retained_ranks.end..length, 0..retained_ranks.start] {
                let remaining_ranks = list.detach_items(cx, ranks)?;
                list.remove(cx, remaining_ranks)?;
            }
            Reply::Ok
        }
        ListOp::Find(find) => find_positions(cx, list, find)?,
    })
}

fn find_positions(
    cx: &Context<'_>,
    list: &mut Collection<'_>,
    find: &Find,
) -> Result<Reply, StoreError> {
    let skip_count = find.rank.unsigned_abs().saturating_sub(1);
    let max_matches = skip_count.saturating_add(find.count.map_or(1, map_zero_to_unlimited));
    let ranks = find_matching_ranks(
        cx,
        list,
        &find.item,
        sign_to_direction(find.rank),
        (max_matches, map_zero_to_unlimited(find.max_len)),
    )?;
    let mut ranks = ranks.into_iter().skip(skip_count as usize).map(u64::cast_signed);
    Ok(match find.count {
        None => ranks.next().map_or(Reply::Nil, Reply::Integer),
        Some(_) => Reply::Integers(ranks.collect()),
    })
}

/// Returns the ranks of up to `max_matches` items that equal `target`. Scans at most
/// `max_scanned_items` items in `direction`.
fn find_matching_ranks(
    cx: &Context<'_>,
    list: &mut Collection<'_>,
    target: &[u8],
    direction: Direction,
    (max_matches, max_scanned_items): (u64, u64),
) -> Result<Vec<u64>, StoreError> {
    let (length, mut matching_ranks) = (list.len(), Vec::new());
    let max_scanned_items = max_scanned_items.min(length);
    let ranks = if direction == Direction::Forward {
        0..max_scanned_items
    } else {
        length - max_scanned_items..length
    };
    list.tree.scan_ranks(cx.store, ranks, direction, |rank, item| {
        matching_ranks.extend((item == target).then_some(rank));
        if (matching_ranks.len() as u64) < max_matches {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        }
    })?;
    Ok(matching_ranks)
}

fn insert_at_rank(
    cx: &mut Context<'_>,
    list: &mut Collection<'_>,
    rank: u64,
    item: &[u8],
) -> Result<(), StoreError> {
    let position = list.tree.locate_rank(cx.store, rank)?;
    list.insert(cx, &position, item)
}

fn sign_to_direction(sign: i64) -> Direction {
    if sign < 0 { Direction::Backward } else { Direction::Forward }
}

fn map_zero_to_unlimited(count: u64) -> u64 {
    if count == 0 { u64::MAX } else { count }
}
