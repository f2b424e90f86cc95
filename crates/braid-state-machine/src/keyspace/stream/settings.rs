//! `BRAID.STREAM`: reads, validates and updates a stream's settings.

use braid_protocol::command::StreamSetting;
use braid_protocol::{CommandError, EntryId, Layout, MAX_PARTITIONS, Reply};
use serde::{Deserialize, Serialize};

use super::{Stream, StreamHeader, retention};
use crate::context::{Context, ExecutionError};
use crate::keyspace::build_error;
use crate::keyspace::group::ConsumerGroup;

/// The stream options that usually have their default values.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::keyspace) struct Options {
    pub max_age_ms: Option<u64>,
    pub max_bytes: Option<u64>,
    pub keep_unread: bool,
    /// The deadline of the next retention timer.
    pub timer_due_ms: Option<i64>,
    /// Key hashes up to this ID may be from a field other than the current `PARTITION-BY` field.
    pub stale_hashes_through: EntryId,
}

pub(super) fn validate_setting(change: &StreamSetting) -> Result<(), CommandError> {
    match change {
        StreamSetting::Partitions(Some(count)) if !(1..=MAX_PARTITIONS).contains(count) => {
            Err(CommandError::from_message(format!(
                "PARTITIONS must be between 1 and {MAX_PARTITIONS}, got {count}"
            )))
        }
        StreamSetting::PartitionBy(Some(field)) if field.len() > Layout::MAX_FIELD_BYTES => {
            let max_bytes = Layout::MAX_FIELD_BYTES;
            Err(CommandError::from_message(format!(
                "PARTITION-BY field name exceeds {max_bytes} bytes"
            )))
        }
        StreamSetting::Partitions(_)
        | StreamSetting::PartitionBy(_)
        | StreamSetting::MaxAgeMs(_)
        | StreamSetting::MaxBytes(_)
        | StreamSetting::KeepUnread(_) => Ok(()),
    }
}

pub(super) fn get_settings(header: &StreamHeader) -> Reply {
    Reply::StreamSettings(vec![
        StreamSetting::Partitions(header.layout.partitions),
        StreamSetting::PartitionBy(header.layout.partition_by.clone()),
        StreamSetting::MaxAgeMs(header.extension.options.max_age_ms),
        StreamSetting::MaxBytes(header.extension.options.max_bytes),
        StreamSetting::KeepUnread(header.extension.options.keep_unread),
    ])
}

pub(super) fn update_settings(
    cx: &mut Context<'_>,
    stream: &mut Stream<'_>,
    changes: &[StreamSetting],
) -> Result<(), ExecutionError> {
    let header = &mut *stream.header;
    let previous_field = header.layout.partition_by.clone();
    for change in changes {
        match change {
            StreamSetting::Partitions(count) => header.layout.partitions = *count,
            StreamSetting::PartitionBy(field) => header.layout.partition_by.clone_from(field),
            StreamSetting::MaxAgeMs(ms) => header.extension.options.max_age_ms = *ms,
            StreamSetting::MaxBytes(bytes) => header.extension.options.max_bytes = *bytes,
            StreamSetting::KeepUnread(keep_unread) => {
                header.extension.options.keep_unread = *keep_unread
            }
        }
    }
    if header.layout.partition_by != previous_field {
        header.extension.options.stale_hashes_through = header.last_generated;
        if ConsumerGroup::load_all(cx, stream)?.iter().any(|(_, group)| group.is_ordered()) {
            return Err(build_error(
                "PARTITION-BY can't change while one of the stream's groups is ORDERED",
            ));
        }
    }
    Ok(retention::enforce_limits(cx, stream)?)
}
