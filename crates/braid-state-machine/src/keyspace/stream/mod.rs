//! A stream's header, and the dispatch of stream-level commands.

mod add;
mod idempotency;
mod index;
mod info;
mod invariants;
mod listing;
mod range;
mod read;
pub(super) mod removal;
pub(super) mod retention;
mod settings;
mod tail;
mod trim;

use std::ops::ControlFlow::{Break, Continue};

use braid_protocol::command::{SetId, Setting, StreamOp};
use braid_protocol::reply::Usage;
use braid_protocol::{EntryId, Extent, Extra, Key, Layout, Limits, Output, Reply};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub(crate) use add::add_entries;
pub(super) use idempotency::{expire_idempotency, schedule_producer_expiry};
pub use index::COMPACTION_DELAY;
pub(super) use index::{
    IndexRow, build_single_row_key, decode_index_rows, delete_detached_extents,
};
pub(crate) use index::{apply_compactions, list_compaction_tasks};
pub(super) use read::{read_streams, validate_read};

use super::config::Config;
use super::directory::{self, KeyMetadata, KeyRecord, Value};
use super::{
    Lookup, build_error, build_no_such_key_error, build_wrong_type_error, to_integer_reply,
};
use crate::StoreError;
use crate::context::{Context, ExecutionError};
use crate::rows::CopyOnWrite;
use crate::rows::objects::ObjectId;
use crate::rows::runs::Span;

/// The stream state that is stored in its key's directory row.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct StreamHeader {
    pub object: ObjectId,
    pub length: u64,
    /// The ID of the first entry, or 0-0 if the stream is empty.
    pub first: EntryId,
    pub last_generated: EntryId,
    pub max_deleted: EntryId,
    pub entries_added: u64,
    pub group_count: u64,
    /// The highest ID removed by any operation, and the highest removed by a trim.
    removed_through: EntryId,
    trimmed_through: EntryId,
    /// The number of times that `XSETID` has decreased the last ID.
    rewind_count: u64,
    extent_count: u64,
    /// The block offset after the last entry of the last block.
    tail: Option<index::BlockOffset>,
    idempotency_window: idempotency::IdempotencyWindow,
    pub layout: Layout,
    /// Indexed by partition.
    usage: Vec<Usage>,
    pub extension: Extra<HeaderExtension>,
}

/// The header fields that are not stored while they have their default values.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct HeaderExtension {
    pub options: settings::Options,
    index: Extra<index::IndexHeader>,
}

/// A stream opened by a command. Changes to `header` persist only if the stream is saved.
pub(super) struct Stream<'k> {
    pub key: &'k Key,
    pub header: CopyOnWrite<StreamHeader>,
    /// `None` until a new stream is saved.
    stored_metadata: Option<KeyMetadata>,
    /// The stream has a modification that is visible to `WATCH`.
    is_modified: bool,
    /// The header must be saved even if `is_modified` is false.
    is_dirty: bool,
}

impl StreamHeader {
    pub fn size_bytes(&self) -> u64 {
        const INDEX_ROW_BYTES: u64 = 64;
        self.entry_bytes() + (self.extent_count + self.group_count) * INDEX_ROW_BYTES
    }

    pub fn memory_bytes(&self) -> usize {
        let field_bytes = self.layout.partition_by.as_ref().map_or(0, Bytes::len);
        size_of::<Self>() + size_of_val(&self.usage[..]) + field_bytes + self.index().heap_bytes()
    }

    fn index(&self) -> &index::IndexHeader {
        &self.extension.index
    }

    fn index_mut(&mut self) -> &mut index::IndexHeader {
        &mut self.extension.index
    }

    pub fn can_have_timers(&self) -> bool {
        self.group_count > 0 || self.extension.options.timer_due_ms.is_some()
    }

    /// While this value is unchanged, new entries appear only above `last_generated`.
    fn lineage(&self) -> (u64, u64) {
        (self.object.to_number(), self.rewind_count)
    }

    fn entry_bytes(&self) -> u64 {
        self.usage.iter().map(|usage| usage.bytes).sum()
    }

    /// Returns the number of bytes by which adding `added_bytes` would exceed `MAX-BYTES`.
    fn compute_excess_bytes(&self, added_bytes: u64) -> u64 {
        self.extension
            .options
            .max_bytes
            .map_or(0, |max_bytes| (self.entry_bytes() + added_bytes).saturating_sub(max_bytes))
    }
}

impl<'k> Stream<'k> {
    pub fn open(cx: &mut Context<'_>, key: &'k Key) -> Result<Option<Self>, ExecutionError> {
        match directory::find_record(cx, key)? {
            None => Ok(None),
            Some(KeyRecord { metadata, value: Value::Stream(header) }) => Ok(Some(Self {
                key,
                header,
                stored_metadata: Some(metadata),
                is_modified: false,
                is_dirty: false,
            })),
            Some(_) => Err(build_wrong_type_error()),
        }
    }

    pub fn create(cx: &mut Context<'_>, key: &'k Key) -> Result<Self, StoreError> {
        let (config, Limits { max_age_ms, max_bytes }) = (Config::load(cx)?, cx.default_limits);
        let header = StreamHeader {
            object: ObjectId::allocate(cx.store)?,
            length: 0,
            first: EntryId::MIN,
            last_generated: EntryId::MIN,
            max_deleted: EntryId::MIN,
            entries_added: 0,
            group_count: 0,
            removed_through: EntryId::MIN,
            trimmed_through: EntryId::MIN,
            rewind_count: 0,
            extent_count: 0,
            tail: None,
            idempotency_window: idempotency::IdempotencyWindow {
                duration_s: config.get_value(Setting::IdmpDuration),
                max_size: config.get_value(Setting::IdmpMaxSize),
            },
            layout: Layout { partitions: cx.default_partitions, partition_by: None },
            usage: Vec::new(),
            extension: Extra(HeaderExtension {
                options: settings::Options { max_age_ms, max_bytes, ..Default::default() },
                ..HeaderExtension::default()
            }),
        };
        Ok(Self {
            key,
            header: CopyOnWrite::new(header),
            stored_metadata: None,
            is_modified: true,
            is_dirty: true,
        })
    }

    pub fn save(self, cx: &mut Context<'_>) -> Result<(), StoreError> {
        let expiry = self.stored_metadata.and_then(|metadata| metadata.expiry);
        let metadata = self.stored_metadata.filter(|_| !self.is_modified);
        let metadata = metadata.unwrap_or(KeyMetadata { expiry, modified_index: cx.index });
        let record = KeyRecord { metadata, value: Value::Stream(self.header) };
        directory::write_record(cx, self.key, self.stored_metadata, record)
    }

    /// Replaces the key's value with a placeholder, so that the row cache no longer shares the
    /// header and modifying it copies nothing. The stream must be saved afterwards.
    fn unshare_header(&self, cx: &mut Context<'_>) -> Result<(), StoreError> {
        let Some(metadata) = self.stored_metadata else { return Ok(()) };
        let placeholder = KeyRecord { metadata, value: Value::String(Bytes::new()) };
        directory::write_record(cx, self.key, self.stored_metadata, placeholder)
    }

    pub fn save_if_changed(self, cx: &mut Context<'_>) -> Result<(), StoreError> {
        if self.is_modified || self.is_dirty { self.save(cx) } else { Ok(()) }
    }
}

/// Returns the layout of the stream at `key`, if there is one.
pub(crate) fn load_layout(cx: &mut Context<'_>, key: &Key) -> Result<Option<Layout>, StoreError> {
    Ok(match directory::find_record(cx, key)? {
        Some(KeyRecord { value: Value::Stream(header), .. }) => Some(header.layout.clone()),
        _ => None,
    })
}

/// Returns whether `KEEP-UNREAD` is set, which a stream needs in order to be full. Groups are not
/// checked, because the same request may create one.
pub(crate) fn has_keep_unread(cx: &mut Context<'_>, key: &Key) -> Result<bool, StoreError> {
    let record = directory::find_record(cx, key)?;
    Ok(
        matches!(record, Some(KeyRecord { value: Value::Stream(header), .. }) if header.extension.options.keep_unread),
    )
}

pub(super) fn describe_partitions(
    cx: &mut Context<'_>,
    key: &Key,
) -> Result<Reply, ExecutionError> {
    let header = Stream::open(cx, key)?.ok_or_else(build_no_such_key_error)?.header;
    Ok(Reply::Partitions { layout: header.layout.clone(), usage: header.usage.clone() })
}

pub(super) fn look_up_stream<'k>(
    cx: &mut Context<'_>,
    key: &'k Key,
    op: &StreamOp,
) -> Lookup<Stream<'k>> {
    if let StreamOp::Settings(changes) = op {
        changes.iter().try_for_each(settings::validate_setting)?;
    }
    if let Some(stream) = Stream::open(cx, key)? {
        return Ok(Continue(stream));
    }
    Ok(Break(match op {
        StreamOp::Len | StreamOp::Delete(_) | StreamOp::Trim(_) => to_integer_reply(0),
        StreamOp::Range { descending, .. } => Reply::Entries { count: 0, descending: *descending },
        StreamOp::Tail(_) => Reply::Tail(Box::default()),
        StreamOp::DeleteEach { ids, .. } => Reply::Integers(vec![removal::MISSING; ids.len()]),
        StreamOp::Settings(changes) if !changes.is_empty() => {
            return Ok(Continue(Stream::create(cx, key)?));
        }
        StreamOp::OpenProducer(_) => return Ok(Continue(Stream::create(cx, key)?)),
        StreamOp::SetId(_)
        | StreamOp::Info
        | StreamOp::FullInfo { .. }
        | StreamOp::Groups
        | StreamOp::SetIdempotency { .. }
        | StreamOp::RecordIdempotency { .. }
        | StreamOp::Settings(_)
        | StreamOp::SetIdempotencyCounts { .. }
        | StreamOp::Overview
        | StreamOp::GroupOverviews { .. }
        | StreamOp::Count { .. } => return Err(build_no_such_key_error()),
    }))
}

pub(super) fn execute_stream_op(
    cx: &mut Context<'_>,
    mut stream: Stream<'_>,
    op: &StreamOp,
) -> Result<Output, ExecutionError> {
    let reply = match op {
        StreamOp::Len => to_integer_reply(stream.header.length),
        StreamOp::Range { count: Some(0), .. } => Reply::NilArray,
        &StreamOp::Range { low, high, count, descending } => {
            let limit = count.unwrap_or(u64::MAX);
            return Ok(range::read_range(cx, &stream, Span { low, high }, limit, descending)?);
        }
        StreamOp::Tail(tail_request) => {
            return Ok(tail::read_tail(cx, &stream.header, tail_request)?);
        }
        StreamOp::Info => return Ok(info::build_summary_info(cx, &stream.header)?),
        StreamOp::FullInfo { count } => return Ok(info::build_full_info(cx, &stream, *count)?),
        StreamOp::Groups => info::list_groups(cx, &stream)?,
        StreamOp::Overview => listing::build_stream_overview(cx, &stream.header)?,
        StreamOp::GroupOverviews { after, count } => {
            listing::list_group_overviews(cx, &stream, after.as_ref(), *count)?
        }
        &StreamOp::Count { low, high } => {
            listing::build_count_reply(cx, &stream.header, Span { low, high })?
        }
        StreamOp::Delete(ids) => {
            to_integer_reply(removal::delete_entries(cx, &mut stream, ids.as_runs())?)
        }
        StreamOp::DeleteEach { ids, references } => {
            removal::delete_with_statuses(cx, &mut stream, ids, *references)?
        }
        StreamOp::Trim(trim) => {
            to_integer_reply(trim::trim_stream(cx, &mut stream, trim, &Config::load(cx)?)?)
        }
        StreamOp::RecordIdempotency { name: idempotency_key, id } => {
            idempotency::record_existing_entry(cx, &stream.header, idempotency_key, *id)?
        }
        StreamOp::OpenProducer(producer) => {
            to_integer_reply(idempotency::open_producer(cx, &stream.header, producer)?)
        }
        StreamOp::Settings(changes) if changes.is_empty() => settings::get_settings(&stream.header),
        StreamOp::Settings(changes) => {
            settings::update_settings(cx, &mut stream, changes)?;
            return save_and_reply_ok(cx, stream);
        }
        StreamOp::SetId(arguments) => {
            set_last_id(cx, &mut stream.header, arguments)?;
            return save_and_reply_ok(cx, stream);
        }
        &StreamOp::SetIdempotencyCounts { added, duplicates } => {
            idempotency::set_counts(cx, &stream.header, added, duplicates)?;
            return save_and_reply_ok(cx, stream);
        }
        StreamOp::SetIdempotency { duration_s, max_size } => {
            idempotency::configure_window(cx, &mut stream.header, *duration_s, *max_size)?;
            return save_and_reply_ok(cx, stream);
        }
    };
    stream.save_if_changed(cx)?;
    Ok(reply.into())
}

pub(super) fn sum_entry_counts(extents: &[Extent]) -> u64 {
    extents.iter().map(|extent| u64::from(extent.entry_count())).sum()
}

fn save_and_reply_ok(cx: &mut Context<'_>, stream: Stream<'_>) -> Result<Output, ExecutionError> {
    stream.save(cx)?;
    Ok(Reply::Ok.into())
}

fn set_last_id(
    cx: &mut Context<'_>,
    header: &mut StreamHeader,
    arguments: &SetId,
) -> Result<(), ExecutionError> {
    if arguments.last < header.max_deleted {
        return Err(build_error(
            "The ID specified in XSETID is smaller than current max_deleted_entry_id",
        ));
    }
    if header.find_last_entry(cx)?.is_some_and(|last| arguments.last < last.first) {
        return Err(build_error(
            "The ID specified in XSETID is smaller than the target stream top item",
        ));
    }
    if arguments.entries_added.is_some_and(|added| added < header.length) {
        return Err(build_error(
            "The entries_added specified in XSETID is smaller than the target stream length",
        ));
    }
    if arguments.last < header.last_generated {
        header.rewind_index(cx, arguments.last)?;
        header.rewind_count += 1;
        header.index_mut().first_trim_block = index::TrimBlockBounds::default();
        header.extension.options.stale_hashes_through =
            header.extension.options.stale_hashes_through.min(arguments.last);
        header.removed_through = header.removed_through.min(arguments.last);
        header.trimmed_through = header.trimmed_through.min(arguments.last);
    }
    header.last_generated = arguments.last;
    header.entries_added = arguments.entries_added.unwrap_or(header.entries_added);
    header.max_deleted =
        arguments.max_deleted.filter(|&id| id != EntryId::MIN).unwrap_or(header.max_deleted);
    Ok(())
}
