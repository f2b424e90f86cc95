//! The `Range`, `Subscribe` and `ReadPartition` calls.

use braid_api::server::{EncodedPage, EncodedRangeResponse, EncodedSubscribeResponse};
use braid_api::v1::subscribe_request::Start as RequestedStart;
use braid_api::v1::{
    self, RangeRequest, RangeResponse, ReadPartitionRequest, SubscribeRequest, SubscribeResponse,
};
use braid_protocol::EntryId;
use braid_router::operations::{MAX_RANGE_COUNT, RangeQuery};
use braid_router::{Format, Gap, Page, Protocol, Start};

use crate::context::CallContext;
use crate::messages;
use crate::status::Result;
use crate::streaming::{self, ResponseStream};

const ENTRY_FORMAT: Format = Format {
    protocol: Protocol::Grpc,
    encode_entry: |buffer, _, id, fields| messages::encode_entry(buffer, id, fields),
};

pub async fn read_range(
    context: CallContext,
    request: RangeRequest,
) -> Result<EncodedRangeResponse> {
    let key = messages::parse_key(request.stream)?;
    let query = RangeQuery {
        after: messages::parse_optional_id("after", request.after)?,
        before: messages::parse_optional_id("before", request.before)?,
        count: messages::parse_count("count", request.count, MAX_RANGE_COUNT)?,
        is_descending: request.descending,
    };
    let page = context.router.read_range(key, query).await?;
    let selected_entries = context.reservation.reserve_prefix(page.iter());
    let mut entries = Vec::with_capacity(selected_entries.last().map_or(0, |&(bytes, ..)| bytes));
    let last_entry = selected_entries.last().filter(|_| page.has_more_than(selected_entries.len()));
    let next = last_entry.map(|(_, id, _)| id.to_string()).unwrap_or_default();
    for (_, id, fields) in selected_entries {
        messages::encode_entry(&mut entries, id, fields);
    }
    Ok(EncodedPage { entries: entries.into(), rest: RangeResponse { entries: Vec::new(), next } })
}

pub async fn subscribe_to_stream(
    context: CallContext,
    request: SubscribeRequest,
) -> Result<ResponseStream<EncodedSubscribeResponse>> {
    let key = messages::parse_key(request.stream)?;
    let start = match request.start {
        Some(RequestedStart::After(after)) => Start::After(messages::parse_id("after", after)?),
        Some(RequestedStart::Last(count)) => Start::from_last_count(count.into())?,
        None => Start::Last(0),
    };
    let mut subscriber = context.router.subscribe(&key, start).await?;
    Ok(streaming::spawn_call(context.wait_for_termination(), async move |mut sender| {
        let mut page = Page::default();
        loop {
            sender.send(build_response(page, subscriber.position())).await?;
            sender.wait_for_capacity().await?;
            page = sender.run_until_terminated(subscriber.next_page(&ENTRY_FORMAT)).await?;
        }
    }))
}

pub async fn read_partition(
    context: CallContext,
    request: ReadPartitionRequest,
) -> Result<ResponseStream<EncodedSubscribeResponse>> {
    let key = messages::parse_key(request.stream)?;
    let after = messages::parse_optional_id("after", request.after)?;
    let partition = context.router.validate_partition(&key, request.partition).await?;
    let mut reader = context.router.read_partition(&key, partition, after).await?;
    Ok(streaming::spawn_call(context.wait_for_termination(), async move |mut sender| {
        let mut page = Page::default();
        loop {
            sender.send(build_response(page, reader.position())).await?;
            sender.wait_for_capacity().await?;
            page = sender.run_until_terminated(reader.next_page(&ENTRY_FORMAT)).await??;
        }
    }))
}

fn build_response(Page { gap, entries }: Page, position: EntryId) -> EncodedSubscribeResponse {
    // Advance past a gap with no entries, or a reader that resumes would receive the gap again.
    let resume_position = gap.filter(|_| entries.is_empty()).map_or(position, |gap| gap.through);
    let gap = gap.map(|Gap { after, through }| v1::Gap {
        after: after.to_string(),
        through: through.to_string(),
    });
    let position = position.max(resume_position).to_string();
    EncodedPage { entries, rest: SubscribeResponse { entries: Vec::new(), gap, position } }
}
