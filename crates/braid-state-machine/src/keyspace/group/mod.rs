//! A consumer group's state row, and the commands that manage it.

mod claim;
mod consumers;
mod dead_letters;
mod deliver;
mod invariants;
mod lag;
mod ordered;
mod pending;
mod policy;
mod redelivery;
mod report;

use std::ops::ControlFlow::{Break, Continue};

use braid_protocol::command::{GroupOp, Position};
use braid_protocol::{CommandError, EntryId, ErrorCode, Extra, Key, Output, Reply};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub(crate) use dead_letters::list_dead_letter_routes;
pub(super) use dead_letters::pop_dead_letters;
pub(super) use deliver::Delivery;
pub(super) use redelivery::run_group_timers;

use self::policy::Policy;
use super::stream::{Stream, StreamHeader, removal};
use super::{
    Lookup, build_error, build_no_such_key_error, deletion, join_message_parts, to_integer_reply,
};
use crate::StoreError;
use crate::context::{Context, ExecutionError};
use crate::rows::objects::{ObjectId, ObjectTable};
use crate::rows::{CachedRow, CachedRows, RowKey, TypedStore};

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ConsumerGroup {
    pub object: ObjectId,
    /// The cursor. In an `ORDERED` group, entries below it may still be held back.
    last_delivered: EntryId,
    /// Set when the row is loaded, because a copy of the stream has a different object ID.
    #[serde(skip)]
    stream: ObjectId,
    entries_read: Option<u64>,
    consumer_count: u64,
    pending_count: u64,
    /// The number of pending entries that have no owner.
    released_count: u64,
    /// An upper bound on the pending IDs, so that a first delivery can skip the index lookup.
    max_pending_id: EntryId,
    /// Orders the deliveries within one millisecond.
    next_serial: u64,
    /// If `None`, the group behaves as in Redis.
    policy: Extra<Option<Box<Policy>>>,
}

impl CachedRow for ConsumerGroup {
    fn heap_bytes(&self) -> usize {
        let dead_letter_bytes = self.dead_letter_key().map_or(0, |key| key.name.len());
        let get_policy_bytes = |it: &Policy| size_of::<Policy>() + it.key.name.len();
        self.policy.as_deref().map_or(0, get_policy_bytes) + dead_letter_bytes
    }
}

/// The result of looking up the stream and the group of a command.
pub(super) enum GroupTarget<'k> {
    Existing(Stream<'k>, ConsumerGroup),
    /// For `XGROUP CREATE`, which may also have to create the stream.
    New(&'k Key, Option<Stream<'k>>),
}

impl ConsumerGroup {
    pub fn load(
        cx: &Context<'_>,
        stream: &Stream<'_>,
        name: &[u8],
    ) -> Result<Option<Self>, StoreError> {
        let group: Option<Self> =
            cx.store.load_cached(&build_group_key(stream.header.object, name))?;
        Ok(group.map(|group| group.with_stream(stream)))
    }

    /// Loads all groups of `stream`, sorted by name.
    pub fn load_all(
        cx: &Context<'_>,
        stream: &Stream<'_>,
    ) -> Result<Vec<(Bytes, Self)>, StoreError> {
        Self::load_page(cx, stream, None, usize::MAX)
    }

    /// Loads the first `limit` groups whose names sort after `after`.
    pub fn load_page(
        cx: &Context<'_>,
        stream: &Stream<'_>,
        after: Option<&Bytes>,
        limit: usize,
    ) -> Result<Vec<(Bytes, Self)>, StoreError> {
        let group_range = stream.header.object.table_prefix(ObjectTable::Group).into_prefix_range();
        let start = after.map_or(group_range.start, |name| {
            build_group_key(stream.header.object, name).with_bytes(&[0])
        });
        let rows = cx.store.load_range::<Self>(&(start..group_range.end), limit)?;
        let groups = rows.into_iter().map(|(row, group)| {
            (ObjectId::extract_key_suffix(row.as_ref()), group.with_stream(stream))
        });
        Ok(groups.collect())
    }

    /// Loads all groups and indexes their deliveries, for a caller that reads their pending lists.
    pub fn load_all_indexed(
        cx: &mut Context<'_>,
        stream: &Stream<'_>,
    ) -> Result<Vec<(Bytes, Self)>, StoreError> {
        let mut groups = Self::load_all(cx, stream)?;
        groups.iter_mut().try_for_each(|(name, group)| group.index_deliveries(cx, name))?;
        Ok(groups)
    }

    pub fn save(&mut self, cx: &mut Context<'_>, name: &[u8]) -> Result<(), StoreError> {
        self.schedule_policy_timer(cx, name)?;
        cx.store.save_cached(&build_group_key(self.stream, name), self.clone())
    }

    fn with_stream(mut self, stream: &Stream<'_>) -> Self {
        self.stream = stream.header.object;
        if let Some(policy) = &mut *self.policy {
            policy.key = stream.key.clone();
        }
        self
    }

    fn set_cursor(&mut self, header: &StreamHeader, position: Position, entries_read: Option<u64>) {
        self.last_delivered = match position {
            Position::Id(id) => id,
            Position::End => header.last_generated,
        };
        self.entries_read = entries_read.map(|read_count| read_count.min(header.entries_added));
    }
}

pub(super) fn build_no_group_error(
    key: &Key,
    group: &[u8],
    suffix: &'static str,
) -> ExecutionError {
    let parts: [&[u8]; 6] =
        [b"No such key '", &key.name, b"' or consumer group '", group, b"'", suffix.as_bytes()];
    CommandError::new(ErrorCode::NoGroup, join_message_parts(&parts)).into()
}

pub(super) fn look_up_group<'k>(
    cx: &mut Context<'_>,
    key: &'k Key,
    name: &[u8],
    op: &GroupOp,
) -> Lookup<GroupTarget<'k>> {
    let stream = Stream::open(cx, key)?;
    let has_stream = stream.is_some();
    if let GroupOp::Create { create_stream, .. } = op
        && (has_stream || *create_stream)
    {
        return Ok(Continue(GroupTarget::New(key, stream)));
    }
    if let Some(stream) = stream
        && let Some(group) = ConsumerGroup::load(cx, &stream, name)?
    {
        return Ok(Continue(GroupTarget::Existing(stream, group)));
    }
    match op {
        GroupOp::Ack(_) => Ok(Break(to_integer_reply(0))),
        GroupOp::AckDelete { ids, .. } => {
            Ok(Break(Reply::Integers(vec![removal::MISSING; ids.len()])))
        }
        GroupOp::Nack(_)
        | GroupOp::PendingSummary
        | GroupOp::Pending(_)
        | GroupOp::Deliveries { .. }
        | GroupOp::SetSeen { .. }
        | GroupOp::Overview
        | GroupOp::Claim(_)
        | GroupOp::Policy(_)
        | GroupOp::AutoClaim(_) => Err(build_no_group_error(key, name, "")),
        GroupOp::Consumers if !has_stream => Err(build_no_such_key_error()),
        GroupOp::Create { .. }
        | GroupOp::SetId { .. }
        | GroupOp::Destroy
        | GroupOp::CreateConsumer(_)
        | GroupOp::DeleteConsumer(_)
            if !has_stream =>
        {
            Err(build_error(
                "The XGROUP subcommand requires the key to exist. Note that for CREATE you may want \
             to use the MKSTREAM option to create an empty stream automatically.",
            ))
        }
        GroupOp::Destroy => Ok(Break(to_integer_reply(0))),
        GroupOp::Create { .. }
        | GroupOp::SetId { .. }
        | GroupOp::CreateConsumer(_)
        | GroupOp::DeleteConsumer(_)
        | GroupOp::Consumers => {
            let parts: [&[u8]; 5] =
                [b"No such consumer group '", name, b"' for key name '", &key.name, b"'"];
            Err(CommandError::new(ErrorCode::NoGroup, join_message_parts(&parts)).into())
        }
    }
}

pub(super) fn execute_group_op(
    cx: &mut Context<'_>,
    target: GroupTarget<'_>,
    name: &Bytes,
    op: &GroupOp,
) -> Result<Output, ExecutionError> {
    let (mut stream, mut group) = match target {
        GroupTarget::Existing(stream, group) => (stream, group),
        GroupTarget::New(key, stream) => create_group(cx, key, stream, name)?,
    };
    if needs_pending_index(op) {
        group.index_deliveries(cx, name)?;
    }
    let original_group = group.clone();
    let output: Output = match op {
        GroupOp::Create { position, entries_read, .. }
        | GroupOp::SetId { position, entries_read } => {
            group.set_cursor(&stream.header, *position, *entries_read);
            if group.is_ordered() {
                group.rebuild_ordering(cx, &stream.header)?;
            }
            group.save(cx, name)?;
            if matches!(op, GroupOp::Create { .. }) {
                stream.save(cx)?;
            }
            return Ok(Reply::Ok.into());
        }
        GroupOp::Destroy => {
            cx.store.remove_row(&build_group_key(stream.header.object, name))?;
            deletion::schedule_deletion(cx, group.object)?;
            cx.notify_readers(stream.key);
            stream.header.group_count -= 1;
            stream.save(cx)?;
            return Ok(to_integer_reply(1).into());
        }
        GroupOp::AckDelete { ids, references } => {
            let reply =
                removal::acknowledge_and_delete(cx, stream, (name, group), ids, *references);
            return Ok(reply?.into());
        }
        GroupOp::CreateConsumer(consumer) => {
            to_integer_reply(group.create_consumer(cx, consumer)?).into()
        }
        GroupOp::DeleteConsumer(consumer) => {
            to_integer_reply(group.delete_consumer(cx, consumer)?).into()
        }
        GroupOp::Ack(ids) => {
            let previous_count = group.pending_count;
            group.remove_pending(cx, ids.as_runs())?;
            to_integer_reply(previous_count - group.pending_count).into()
        }
        GroupOp::Nack(nack) => claim::nack_entries(cx, &stream, &mut group, nack)?.into(),
        GroupOp::Claim(claim) => claim::claim_entries(cx, &stream, &mut group, claim)?,
        GroupOp::AutoClaim(claim) => {
            claim::auto_claim_entries(cx, &stream.header, &mut group, claim)?
        }
        GroupOp::PendingSummary => group.summarize_pending(cx)?.into(),
        GroupOp::Pending(range) => group.list_pending_range(cx, range)?.into(),
        &GroupOp::Deliveries { low, count } => group.list_deliveries(cx, low, count)?.into(),
        GroupOp::SetSeen { consumer, seen_unix_ms, active_unix_ms } => {
            group.set_consumer_times(cx, consumer, *seen_unix_ms, *active_unix_ms)?;
            Reply::Ok.into()
        }
        GroupOp::Overview => {
            stream.header.build_group_overviews(cx, &[(name.clone(), group.clone())], false)?.into()
        }
        GroupOp::Consumers => group.list_consumers(cx)?.into(),
        GroupOp::Policy(changes) if changes.is_empty() => group.build_settings_reply().into(),
        GroupOp::Policy(changes) => {
            group.update_policy(cx, &stream, changes)?;
            Reply::Ok.into()
        }
    };
    if group != original_group {
        group.save(cx, name)?;
    }
    Ok(output)
}

/// Returns whether `op` reads the pending list, or modifies it other than by acknowledging.
fn needs_pending_index(op: &GroupOp) -> bool {
    match op {
        GroupOp::Policy(changes) => !changes.is_empty(),
        GroupOp::Create { .. }
        | GroupOp::Destroy
        | GroupOp::CreateConsumer(_)
        | GroupOp::Consumers
        | GroupOp::Overview
        | GroupOp::Ack(_)
        | GroupOp::AckDelete { .. } => false,
        GroupOp::SetId { .. }
        | GroupOp::DeleteConsumer(_)
        | GroupOp::Nack(_)
        | GroupOp::PendingSummary
        | GroupOp::Pending(_)
        | GroupOp::Claim(_)
        | GroupOp::AutoClaim(_)
        | GroupOp::Deliveries { .. }
        | GroupOp::SetSeen { .. } => true,
    }
}

/// Creates the group, and the stream if it is missing. The caller must save both.
fn create_group<'k>(
    cx: &mut Context<'_>,
    key: &'k Key,
    stream: Option<Stream<'k>>,
    name: &[u8],
) -> Result<(Stream<'k>, ConsumerGroup), ExecutionError> {
    let mut stream = stream.map_or_else(|| Stream::create(cx, key), Ok)?;
    if ConsumerGroup::load(cx, &stream, name)?.is_some() {
        return Err(
            CommandError::new(ErrorCode::BusyGroup, "Consumer Group name already exists").into()
        );
    }
    stream.header.group_count += 1;
    let group = ConsumerGroup {
        object: ObjectId::allocate(cx.store)?,
        stream: stream.header.object,
        ..ConsumerGroup::default()
    };
    Ok((stream, group))
}

fn build_group_key(stream: ObjectId, name: &[u8]) -> RowKey {
    stream.table_prefix(ObjectTable::Group).with_bytes(name)
}
