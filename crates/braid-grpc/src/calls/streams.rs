//! The `GetStream` and `ListStreams` calls.

use braid_api::v1::{GetStreamRequest, ListStreamsRequest, ListStreamsResponse, Partition, Stream};
use braid_router::{MAX_PAGE_ITEMS, StreamSummary};

use crate::context::CallContext;
use crate::messages;
use crate::status::Result;

pub async fn get_stream(context: CallContext, request: GetStreamRequest) -> Result<Stream> {
    Ok(build_stream_message(
        context.router.get_stream_summary(&messages::parse_key(request.stream)?).await?,
    ))
}

pub async fn list_streams(
    context: CallContext,
    request: ListStreamsRequest,
) -> Result<ListStreamsResponse> {
    let pattern = Some(request.pattern).filter(|it| !it.is_empty()).map(Into::into);
    let count = messages::parse_count("count", request.count, MAX_PAGE_ITEMS)?;
    let listing = context.router.list_streams(0, pattern, request.cursor, count).await?;
    let streams = listing.items.into_iter().map(build_stream_message).collect();
    Ok(ListStreamsResponse { streams, next: listing.next_cursor.unwrap_or(0) })
}

fn build_stream_message(summary: StreamSummary) -> Stream {
    let [first_id, last_id] = [summary.first_id, summary.last_id]
        .map(|id| id.map(|id| id.to_string()).unwrap_or_default());
    let partitions = summary.partitions.into_iter().map(|partition| Partition {
        partition: partition.partition.into(),
        shard: partition.shard.0.into(),
        leader: partition.leader.map(|node| node.0),
        replicas: partition.replicas.iter().map(|node| node.0).collect(),
        entries: partition.usage.entries,
        bytes: partition.usage.bytes,
    });
    Stream {
        name: messages::format_name(&summary.name),
        length: summary.length,
        bytes: summary.bytes,
        entries_added: summary.entries_added,
        first_id,
        last_id,
        groups: summary.group_count,
        partitions: partitions.collect(),
    }
}
