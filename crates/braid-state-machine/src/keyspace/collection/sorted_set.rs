//! Implements the sorted set commands.
//!
//! Each tree item is a score followed by a member, encoded so that byte order equals the set's
//! order. Each member also has a separate row that stores its score. While the tree has
//! detached pages, that row counts only if the tree contains the item.

use std::collections::BTreeSet;
use std::ops::{ControlFlow, Range};

use braid_protocol::command::{AddIf, End, Interval, Selection, SortedBound, SortedOp, ValueType};
use braid_protocol::{Key, Reply};
use bytes::Bytes;
use smallvec::SmallVec;

use super::tree::Tree;
use super::{Collection, CollectionOp};
use crate::context::{Context, ExecutionError};
use crate::keyspace::{build_error, to_integer_reply};
use crate::rows::objects::{ObjectId, ObjectTable};
use crate::rows::{RowKey, TypedStore};
use crate::{Direction, Store, StoreError};

const SCORE_BYTES: usize = 8;
const SIGN_BIT: u64 = 1 << 63;

type ScoredMember = (Bytes, f64);

pub(in crate::keyspace) fn execute_sorted_set_ops(
    cx: &mut Context<'_>,
    key: &Key,
    ops: &[SortedOp],
) -> Result<Reply, ExecutionError> {
    Collection::open(cx, key, ValueType::SortedSet)?.execute_ops(cx, ops)
}

impl CollectionOp for SortedOp {
    fn execute(
        &self,
        cx: &mut Context<'_>,
        set: &mut Collection<'_>,
    ) -> Result<Reply, ExecutionError> {
        execute_sorted_set_op(cx, set, self)
    }

    fn as_single_pop(&self) -> Option<End> {
        if let Self::Pop { end, count: None } = self { Some(*end) } else { None }
    }

    fn execute_single_pops(
        cx: &mut Context<'_>,
        set: &mut Collection<'_>,
        end: End,
        count: u64,
    ) -> Result<Vec<Reply>, ExecutionError> {
        Ok(pop_members(cx, set, end, count)?
            .into_iter()
            .map(|it| Reply::Array(to_reply_pair(it).into()))
            .collect())
    }
}

fn execute_sorted_set_op(
    cx: &mut Context<'_>,
    set: &mut Collection<'_>,
    op: &SortedOp,
) -> Result<Reply, ExecutionError> {
    let length = set.len();
    let mut get_score_reply = |member: &Bytes| {
        Ok::<_, StoreError>(read_member_score(cx, set, member)?.map_or(Reply::Nil, Reply::Score))
    };
    Ok(match op {
        SortedOp::Len => to_integer_reply(length),
        SortedOp::Score(member) => get_score_reply(member)?,
        SortedOp::Scores(members) => {
            Reply::Array(members.iter().map(get_score_reply).collect::<Result<_, _>>()?)
        }
        SortedOp::Add { options, members } => add_members(cx, set, *options, members)?,
        SortedOp::Pop { end, count: None } => SortedOp::execute_single_pops(cx, set, *end, 1)?
            .pop()
            .unwrap_or(Reply::Array(Vec::new())),
        SortedOp::Pop { end, count: Some(count) } => {
            Reply::Scored(pop_members(cx, set, *end, *count)?)
        }
        SortedOp::Count(interval) => {
            let ranks = resolve_interval(cx, set, interval, false)?;
            to_integer_reply(ranks.end - ranks.start)
        }
        SortedOp::Rank { member, descending, with_score } => {
            let Some(score) = read_member_score(cx, set, member)? else {
                return Ok(if *with_score { Reply::NilArray } else { Reply::Nil });
            };
            let rank = find_member_rank(cx, set, score, member)?;
            let rank = to_integer_reply(if *descending { length - 1 - rank } else { rank });
            if *with_score { Reply::Array(vec![rank, Reply::Score(score)]) } else { rank }
        }
        SortedOp::Range { selection, with_scores } => {
            let members = select_items(cx, set, selection)?.into_iter().map(decode_item);
            match with_scores {
                true => Reply::Scored(members.collect()),
                false => Reply::Strings(members.map(|(member, _)| member).collect()),
            }
        }
        SortedOp::Remove(members) => {
            for member in members {
                let Some(score) = read_member_score(cx, set, member)? else { continue };
                let rank = find_member_rank(cx, set, score, member)?;
                set.remove(cx, rank..rank + 1)?;
                cx.store.remove_row(&make_member_key(&set.tree, member))?;
            }
            to_integer_reply(length - set.len())
        }
        SortedOp::RemoveRange(interval) => {
            let ranks = resolve_interval(cx, set, interval, false)?;
            let (ranks, mut member_keys) = (set.detach_items(cx, ranks)?, Vec::new());
            let key_prefix = make_member_key(&set.tree, &[]);
            set.tree.scan_ranks(cx.store, ranks.clone(), Direction::Forward, |_, item| {
                member_keys.push(key_prefix.clone().with_bytes(&item[SCORE_BYTES..]));
                ControlFlow::Continue(())
            })?;
            set.remove(cx, ranks)?;
            member_keys.iter().try_for_each(|row_key| cx.store.remove_row(row_key))?;
            to_integer_reply(length - set.len())
        }
    })
}

pub(super) fn pop_members(
    cx: &mut Context<'_>,
    set: &mut Collection<'_>,
    end: End,
    count: u64,
) -> Result<Vec<ScoredMember>, ExecutionError> {
    let members: Vec<ScoredMember> =
        set.pop_items(cx, end, count)?.into_iter().map(decode_item).collect();
    members
        .iter()
        .try_for_each(|(member, _)| cx.store.remove_row(&make_member_key(&set.tree, member)))?;
    Ok(members)
}

pub(super) fn to_reply_pair((member, score): ScoredMember) -> [Reply; 2] {
    [Reply::Bytes(member), Reply::Score(score)]
}

fn add_members(
    cx: &mut Context<'_>,
    set: &mut Collection<'_>,
    options: AddIf,
    members: &[ScoredMember],
) -> Result<Reply, ExecutionError> {
    let (mut changed_count, mut last_reply): (u64, Reply) = (0, Reply::Nil);
    for &(ref member, mut score) in members {
        let old_score = read_member_score(cx, set, member)?;
        if if old_score.is_some() { options.only_missing } else { options.only_existing } {
            continue;
        }
        if let Some(old_score) = old_score {
            score += if options.is_increment { old_score } else { 0.0 };
            if score.is_nan() {
                return Err(build_error("resulting score is not a number (NaN)"));
            }
            if (options.only_greater && score <= old_score)
                || (options.only_less && score >= old_score)
            {
                continue;
            }
        }
        last_reply = Reply::Score(score);
        if old_score == Some(score) {
            continue;
        }
        changed_count += u64::from(old_score.is_none() || options.counts_changes);
        let item = encode_item(score, member);
        let position = set.tree.find_partition_point(cx.store, |other| other < &item[..])?;
        set.insert(cx, &position, &item)?;
        cx.store.put(
            make_member_key(&set.tree, member).as_ref(),
            Bytes::copy_from_slice(&item[..SCORE_BYTES]),
        )?;
        if let Some(old_score) = old_score {
            let rank = find_member_rank(cx, set, old_score, member)?;
            set.remove(cx, rank..rank + 1)?;
        }
    }
    Ok(if options.is_increment { last_reply } else { to_integer_reply(changed_count) })
}

fn select_items(
    cx: &Context<'_>,
    set: &mut Collection<'_>,
    selection: &Selection,
) -> Result<Vec<Bytes>, ExecutionError> {
    let Range { start, end } =
        resolve_interval(cx, set, &selection.interval, selection.descending)?;
    let skip_count = selection.skip.min(end - start);
    let count = selection.limit.min(end - start - skip_count);
    match selection.descending {
        false => {
            set.read_items(cx, start + skip_count..start + skip_count + count, Direction::Forward)
        }
        true => set.read_items(cx, end - skip_count - count..end - skip_count, Direction::Backward),
    }
}

/// Converts `interval` to ascending ranks. If `descending`, the ranks in an `Interval::Ranks` count
/// from the highest score.
fn resolve_interval(
    cx: &Context<'_>,
    set: &mut Collection<'_>,
    interval: &Interval,
    descending: bool,
) -> Result<Range<u64>, StoreError> {
    Ok(match interval {
        Interval::Ranks { start, stop } => {
            let (ranks, length) = (set.resolve_ranks(*start, *stop), set.len());
            if descending { length - ranks.end..length - ranks.start } else { ranks }
        }
        Interval::Between(low, high) => {
            let start = resolve_bound(cx, set, low)?;
            start..resolve_bound(cx, set, high)?.max(start)
        }
    })
}

fn resolve_bound(
    cx: &Context<'_>,
    set: &mut Collection<'_>,
    bound: &SortedBound,
) -> Result<u64, StoreError> {
    let (probe, prefix_length) = match bound {
        SortedBound::Start => return Ok(0),
        SortedBound::End => return Ok(set.len()),
        SortedBound::BeforeScore(score) | SortedBound::AfterScore(score) => {
            (encode_item(*score, &[]), SCORE_BYTES)
        }
        SortedBound::BeforeName(name) | SortedBound::AfterName(name) => {
            let mut common_score = 0.0;
            set.tree.scan_ranks(cx.store, 0..set.len(), Direction::Forward, |_, first_item| {
                common_score = decode_score(first_item);
                ControlFlow::Break(())
            })?;
            (encode_item(common_score, name), usize::MAX)
        }
    };
    let is_after = matches!(bound, SortedBound::AfterScore(_) | SortedBound::AfterName(_));
    let is_before = |item: &[u8]| {
        let ordering = item[..item.len().min(prefix_length)].cmp(&probe);
        ordering.is_lt() || (is_after && ordering.is_eq())
    };
    Ok(set.tree.find_partition_point(cx.store, is_before)?.rank)
}

fn find_member_rank(
    cx: &Context<'_>,
    set: &mut Collection<'_>,
    score: f64,
    member: &[u8],
) -> Result<u64, StoreError> {
    let item = encode_item(score, member);
    Ok(set.tree.find_partition_point(cx.store, |other| other < &item[..])?.rank)
}

fn read_member_score(
    cx: &Context<'_>,
    set: &mut Collection<'_>,
    member: &[u8],
) -> Result<Option<f64>, StoreError> {
    if set.len() == 0 {
        return Ok(None);
    }
    let row = cx.store.get(make_member_key(&set.tree, member).as_ref())?;
    let Some(score) = row.map(|score| decode_score(&score)) else { return Ok(None) };
    let is_member = !*set.tree.header.has_detached_pages
        || set.tree.contains(cx.store, &encode_item(score, member))?;
    Ok(is_member.then_some(score))
}

/// Removes the member row of a detached `item`, unless the member was added to `tree` again.
pub(super) fn remove_detached_member(
    store: &mut dyn Store,
    tree: &mut Tree,
    item: &[u8],
) -> Result<(), StoreError> {
    let (score, member) = item.split_at(SCORE_BYTES);
    let member_key = make_member_key(tree, member);
    let has_same_score = store.get(member_key.as_ref())?.as_deref() == Some(score);
    if has_same_score && !tree.contains(store, item)? {
        store.remove_row(&member_key)?;
    }
    Ok(())
}

/// Asserts that each of `items` has a member row, and that the other rows are of `detached_items`.
pub(super) fn assert_member_rows(
    store: &dyn Store,
    object: ObjectId,
    items: &[Vec<u8>],
    detached_items: &[Vec<u8>],
) -> Result<(), StoreError> {
    let rows = store.load_all::<[u8; SCORE_BYTES]>(object.table_prefix(ObjectTable::Member))?;
    let mut unmatched_items: BTreeSet<Vec<u8>> = rows
        .iter()
        .map(|(row, score)| [&score[..], &ObjectId::extract_key_suffix(row.as_ref())].concat())
        .collect();
    for item in items {
        assert!(unmatched_items.remove(item), "{item:?} of {object:?} has no member row");
    }
    for item in detached_items {
        unmatched_items.remove(item);
    }
    assert!(unmatched_items.is_empty(), "{object:?} has extra member rows: {unmatched_items:?}");
    Ok(())
}

fn encode_item(score: f64, member: &[u8]) -> SmallVec<u8, 128> {
    // Adding 0.0 normalizes -0.0 to +0.0.
    let bits = (score + 0.0).to_bits();
    let mut item =
        SmallVec::from(&if bits & SIGN_BIT == 0 { bits | SIGN_BIT } else { !bits }.to_be_bytes());
    item.extend_from_slice_copy(member);
    item
}

fn decode_score(item: &[u8]) -> f64 {
    let bits = item.first_chunk().map_or(SIGN_BIT, |bits| u64::from_be_bytes(*bits));
    f64::from_bits(if bits & SIGN_BIT == 0 { !bits } else { bits ^ SIGN_BIT })
}

fn decode_item(mut item: Bytes) -> ScoredMember {
    let score = decode_score(&item);
    bytes::Buf::advance(&mut item, SCORE_BYTES);
    (item, score)
}

fn make_member_key(tree: &Tree, member: &[u8]) -> RowKey {
    tree.header.object.table_prefix(ObjectTable::Member).with_bytes(member)
}
