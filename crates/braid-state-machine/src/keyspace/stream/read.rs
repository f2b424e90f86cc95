//! Runs `XREAD` and `XREADGROUP` on each stream. `group::deliver` implements group delivery.

use braid_protocol::command::{Read, ReadFrom, Reader, Source};
use braid_protocol::reply::{ReplyRows, StreamRead, StreamReadResult};
use braid_protocol::{CommandError, EntryId, Extent, Output, Reply};

use super::{Stream, sum_entry_counts};
use crate::Direction;
use crate::context::{Context, ExecutionError};
use crate::keyspace::build_error;
use crate::keyspace::group::{self, ConsumerGroup, Delivery};
use crate::rows::runs::Span;

pub(in crate::keyspace) fn read_streams(
    cx: &mut Context<'_>,
    read: &Read,
) -> Result<Output, ExecutionError> {
    if read.reader.is_some() && read.sources.len() > 1 {
        validate_read(cx, read)?;
    }
    let limit = read.count.unwrap_or(u64::MAX);
    let (mut streams, mut extents): (Vec<StreamRead>, Vec<Extent>) = (Vec::new(), Vec::new());
    for (source, reader) in read.iter_source_readers() {
        let result = match &reader {
            None => {
                let stream = open_for_xread(cx, source, read.has_blocked)?;
                read_without_group(cx, stream, source.from, limit, &mut extents)?
            }
            Some(reader) => {
                let (stream, group) = open_for_xreadgroup(cx, source, reader)?;
                let delivery = Delivery::new(&stream.header, group, reader, limit, &mut extents);
                delivery.execute_read(cx, source.from.get_history_start())?
            }
        };
        streams.push(StreamRead { name: source.key.name.clone(), result });
    }
    Ok(Output { reply: Reply::Streams(streams), extents })
}

/// Validates every stream of `read`, so that it fails before delivering from any of them.
pub(in crate::keyspace) fn validate_read(
    cx: &mut Context<'_>,
    read: &Read,
) -> Result<(), ExecutionError> {
    read.sources.iter().try_for_each(|source| match &read.reader {
        None => open_for_xread(cx, source, read.has_blocked).map(drop),
        Some(reader) => open_for_xreadgroup(cx, source, reader).map(drop),
    })
}

fn open_for_xread<'k>(
    cx: &mut Context<'_>,
    source: &'k Source,
    has_blocked: bool,
) -> Result<Option<Stream<'k>>, ExecutionError> {
    let stream = match Stream::open(cx, &source.key) {
        // A blocked reader keeps waiting while its key has another type.
        Err(ExecutionError::Rejected(_)) if has_blocked => None,
        result => result?,
    };
    if source.from == ReadFrom::Undelivered {
        return Err(build_error(
            "The > ID can be specified only when calling XREADGROUP using the GROUP <group> \
             <consumer> option.",
        ));
    }
    Ok(stream)
}

fn open_for_xreadgroup<'k>(
    cx: &mut Context<'_>,
    source: &'k Source,
    reader: &Reader,
) -> Result<(Stream<'k>, ConsumerGroup), ExecutionError> {
    let build_missing_error = || {
        group::build_no_group_error(&source.key, &reader.group, " in XREADGROUP with GROUP option")
    };
    let stream = Stream::open(cx, &source.key)?.ok_or_else(build_missing_error)?;
    let group = ConsumerGroup::load(cx, &stream, &reader.group)?.ok_or_else(build_missing_error)?;
    let special_id = match source.from {
        ReadFrom::Undelivered | ReadFrom::After(_) => return Ok((stream, group)),
        ReadFrom::End => '$',
        ReadFrom::LastEntry => '+',
    };
    Err(ExecutionError::Rejected(CommandError::from_message(format!(
        "The {special_id} ID is meaningless in the context of XREADGROUP: you want to read the history \
         of this consumer by specifying a proper ID, or use the > ID to get new messages. The \
         {special_id} ID would just return an empty result set."
    ))))
}

fn read_without_group(
    cx: &Context<'_>,
    stream: Option<Stream<'_>>,
    from: ReadFrom,
    limit: u64,
    extents: &mut Vec<Extent>,
) -> Result<StreamReadResult, ExecutionError> {
    let header = stream.map(|stream| stream.header);
    let (after, selected_extents): (EntryId, Vec<Extent>) = match (from, header) {
        (ReadFrom::After(id), Some(header)) => (
            id,
            header.select_extents(cx, Span::from_exclusive_low(id), Direction::Forward, limit)?,
        ),
        (ReadFrom::After(id), None) => (id, Vec::new()),
        (ReadFrom::End, Some(header)) => (header.last_generated, Vec::new()),
        (_, Some(header)) => (EntryId::MIN, header.find_last_entry(cx)?.into_iter().collect()),
        (_, None) => (EntryId::MIN, Vec::new()),
    };
    if selected_extents.is_empty() {
        return Ok(StreamReadResult::Empty { after, retry_ms: None });
    }
    let rows = vec![ReplyRows::Entries(sum_entry_counts(&selected_extents))];
    extents.extend(selected_extents);
    Ok(StreamReadResult::Rows(rows))
}
