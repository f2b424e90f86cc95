//! Lists and sorted sets. Each is a tree of items under a key, which exists while it is non-empty.

pub(super) mod list;
mod page;
pub(super) mod sorted_set;
mod tree;

use std::ops::{ControlFlow, Range};

use braid_protocol::command::{End, Pop, ValueType};
use braid_protocol::{CommandError, Key, Reply};
use bytes::Bytes;

pub(super) use self::tree::{TreeHeader, delete_detached_pages};

use self::tree::{Tree, TreePosition};
use super::directory::{self, KeyMetadata, KeyRecord, Value};
use super::{build_wrong_type_error, deletion, split_store_error};
use crate::context::{Context, ExecutionError};
use crate::rows::Timestamp;
use crate::rows::objects::ObjectId;
use crate::{Direction, StoreError, release_0_1};

/// Bounds a reply, which passes through the log and between nodes without chunking.
const MAX_REPLY_BYTES: usize = 64 << 20;
/// The overhead per item that counts towards [`MAX_REPLY_BYTES`].
const ITEM_OVERHEAD_BYTES: usize = 16;
/// A range removal of more items than this detaches subtrees.
const MAX_EAGER_ITEMS: u64 = 256;

/// A list or sorted set that is open for commands. A missing key is an empty collection.
pub(super) struct Collection<'k> {
    key: &'k Key,
    value_type: ValueType,
    tree: Tree,
    stored_metadata: Option<KeyMetadata>,
    expiry: Option<Timestamp>,
    is_modified: bool,
}

/// An operation on a list or a sorted set.
trait CollectionOp {
    fn execute(
        &self,
        cx: &mut Context<'_>,
        collection: &mut Collection<'_>,
    ) -> Result<Reply, ExecutionError>;

    /// Returns the end to pop from, if this is a pop without a count.
    fn as_single_pop(&self) -> Option<End>;

    /// Executes up to `count` single pops as one operation, and returns one reply per popped item.
    fn execute_single_pops(
        cx: &mut Context<'_>,
        collection: &mut Collection<'_>,
        end: End,
        count: u64,
    ) -> Result<Vec<Reply>, ExecutionError>;
}

impl<'k> Collection<'k> {
    fn open(
        cx: &mut Context<'_>,
        key: &'k Key,
        value_type: ValueType,
    ) -> Result<Self, ExecutionError> {
        let (stored_metadata, header) = match directory::find_record(cx, key)? {
            None => (None, TreeHeader::default()),
            Some(KeyRecord { metadata, value: Value::List(header) })
                if value_type == ValueType::List =>
            {
                (Some(metadata), header)
            }
            Some(KeyRecord { metadata, value: Value::SortedSet(header) })
                if value_type == ValueType::SortedSet =>
            {
                (Some(metadata), header)
            }
            Some(_) => return Err(build_wrong_type_error()),
        };
        let (mut tree, expiry) = (
            Tree::new(header, value_type == ValueType::SortedSet),
            stored_metadata.and_then(|metadata| metadata.expiry),
        );
        tree.refresh_detached_state(cx.store)?;
        Ok(Self { key, value_type, tree, stored_metadata, expiry, is_modified: false })
    }

    /// Executes `ops` in order. Each page is read and written once for the whole sequence.
    fn execute_ops<O: CollectionOp>(
        mut self,
        cx: &mut Context<'_>,
        ops: &[O],
    ) -> Result<Reply, ExecutionError> {
        let mut results: Vec<Result<Reply, CommandError>> = Vec::with_capacity(ops.len());
        for op_group in ops.chunk_by(|previous, next| {
            previous.as_single_pop().is_some() && previous.as_single_pop() == next.as_single_pop()
        }) {
            let result_count = results.len();
            // If the combined reply exceeds `MAX_REPLY_BYTES`, the pops are executed individually.
            if let (Some(end), 2..) = (op_group[0].as_single_pop(), op_group.len())
                && let Ok(replies) = split_store_error(O::execute_single_pops(
                    cx,
                    &mut self,
                    end,
                    op_group.len() as u64,
                ))?
            {
                results.extend(replies.into_iter().map(Ok));
            }
            for op in &op_group[results.len() - result_count..] {
                results.push(split_store_error(op.execute(cx, &mut self))?);
            }
        }
        self.save(cx)?;
        Ok(if ops.len() == 1 { results.swap_remove(0)? } else { Reply::PerCommand(results) })
    }

    fn len(&self) -> u64 {
        self.tree.header.length
    }

    /// Must be called before each modification.
    fn mark_modified(&mut self, cx: &mut Context<'_>) -> Result<(), StoreError> {
        if !self.is_modified && cx.volatile.is_some() {
            return Err(StoreError::WouldWrite);
        }
        if !self.is_modified && self.stored_metadata.is_none() {
            self.tree.header.object = ObjectId::allocate(cx.store)?;
        }
        self.is_modified = true;
        Ok(())
    }

    fn insert(
        &mut self,
        cx: &mut Context<'_>,
        position: &TreePosition,
        item: &[u8],
    ) -> Result<(), StoreError> {
        self.mark_modified(cx)?;
        self.tree.insert(cx.store, position, item)
    }

    fn remove(&mut self, cx: &mut Context<'_>, ranks: Range<u64>) -> Result<(), StoreError> {
        if !ranks.is_empty() {
            self.mark_modified(cx)?;
            self.tree.remove(cx.store, ranks)?;
            self.expiry = self.expiry.filter(|_| self.len() > 0);
        }
        Ok(())
    }

    /// Removes most items of a large range without reading them. Returns the new ranks of the other
    /// items of `ranks`, which the caller must remove.
    fn detach_items(
        &mut self,
        cx: &mut Context<'_>,
        ranks: Range<u64>,
    ) -> Result<Range<u64>, StoreError> {
        if ranks.end - ranks.start <= MAX_EAGER_ITEMS
            || release_0_1::deletes_rows_eagerly(cx.leader_context)
        {
            return Ok(ranks);
        }
        self.mark_modified(cx)?;
        let remaining_ranks = self.tree.detach_subtrees(cx, ranks)?;
        self.expiry = self.expiry.filter(|_| self.len() > 0);
        Ok(remaining_ranks)
    }

    fn read_items(
        &mut self,
        cx: &Context<'_>,
        ranks: Range<u64>,
        direction: Direction,
    ) -> Result<Vec<Bytes>, ExecutionError> {
        let (mut items, mut total_bytes): (Vec<Bytes>, usize) = (Vec::new(), 0);
        self.tree.scan_ranks(cx.store, ranks, direction, |_, item| {
            items.push(Bytes::copy_from_slice(item));
            total_bytes += item.len() + ITEM_OVERHEAD_BYTES;
            if total_bytes > MAX_REPLY_BYTES {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        })?;
        if total_bytes > MAX_REPLY_BYTES && items.len() > 1 {
            let max_mib = MAX_REPLY_BYTES >> 20;
            return Err(CommandError::from_message(format!(
                "the reply exceeds the limit of {max_mib} MiB; request fewer items"
            ))
            .into());
        }
        Ok(items)
    }

    /// Removes up to `count` items from `end`, and returns them in removal order.
    fn pop_items(
        &mut self,
        cx: &mut Context<'_>,
        end: End,
        count: u64,
    ) -> Result<Vec<Bytes>, ExecutionError> {
        let count = count.min(self.len());
        let (ranks, direction) = match end {
            End::Front => (0..count, Direction::Forward),
            End::Back => (self.len() - count..self.len(), Direction::Backward),
        };
        let items = self.read_items(cx, ranks.clone(), direction)?;
        self.remove(cx, ranks)?;
        Ok(items)
    }

    /// Converts the inclusive indexes `start` and `stop` to ranks. A negative index counts from the
    /// end.
    fn resolve_ranks(&self, start: i64, stop: i64) -> Range<u64> {
        let length = self.len().cast_signed();
        let to_absolute = |index: i64| if index < 0 { length + index } else { index };
        let end = to_absolute(stop).saturating_add(1).clamp(0, length);
        to_absolute(start).clamp(0, end).cast_unsigned()..end.cast_unsigned()
    }

    fn save(mut self, cx: &mut Context<'_>) -> Result<(), StoreError> {
        if !self.is_modified {
            return Ok(());
        }
        self.tree.save(cx.store)?;
        let header = self.tree.header;
        if header.length == 0 && *header.has_detached_pages {
            deletion::schedule_deletion(cx, header.object)?;
        }
        match (self.stored_metadata, header.length) {
            (Some(metadata), 0) => return directory::unlink_key(cx, self.key, metadata),
            (None, 0) => return directory::record_deletion(cx, self.key),
            // Clients block only on a missing key.
            (None, _) => cx.notify_readers(self.key),
            (Some(_), _) => {}
        }
        let value = if self.value_type == ValueType::List {
            Value::List(header)
        } else {
            Value::SortedSet(header)
        };
        let record = KeyRecord {
            metadata: KeyMetadata { expiry: self.expiry, modified_index: cx.index },
            value,
        };
        directory::write_record(cx, self.key, self.stored_metadata, record)
    }
}

pub(super) fn find_first_non_empty<'k>(
    cx: &mut Context<'_>,
    pop: &'k Pop,
) -> Result<Option<Collection<'k>>, ExecutionError> {
    for key in &pop.keys {
        match Collection::open(cx, key, pop.value_type) {
            Ok(collection) if collection.len() > 0 => return Ok(Some(collection)),
            Err(ExecutionError::Rejected(_)) if pop.has_blocked => {}
            other => drop(other?),
        }
    }
    Ok(None)
}

pub(super) fn pop_first_non_empty(
    cx: &mut Context<'_>,
    pop: &Pop,
) -> Result<Reply, ExecutionError> {
    let Some(mut collection) = find_first_non_empty(cx, pop)? else { return Ok(Reply::NilArray) };
    let (count, mut reply) =
        (pop.count.unwrap_or(1), vec![Reply::Bytes(collection.key.name.clone())]);
    match (pop.value_type, pop.count) {
        (ValueType::List, None) => {
            reply.extend(collection.pop_items(cx, pop.end, 1)?.pop().map(Reply::Bytes))
        }
        (ValueType::List, Some(_)) => {
            reply.push(Reply::Strings(collection.pop_items(cx, pop.end, count)?))
        }
        (_, None) => reply.extend(
            sorted_set::pop_members(cx, &mut collection, pop.end, 1)?
                .into_iter()
                .flat_map(sorted_set::to_reply_pair),
        ),
        (_, Some(_)) => {
            let members = sorted_set::pop_members(cx, &mut collection, pop.end, count)?.into_iter();
            reply.push(Reply::Array(
                members.map(|it| Reply::Array(sorted_set::to_reply_pair(it).into())).collect(),
            ));
        }
    }
    collection.save(cx)?;
    Ok(Reply::Array(reply))
}
