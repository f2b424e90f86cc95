//! The `CreateGroup`, `Ack` and `ListGroups` calls.

use braid_api::v1::{
    AckRequest, AckResponse, CreateGroupRequest, CreateGroupResponse, Group, ListGroupsRequest,
    ListGroupsResponse,
};
use braid_router::MAX_PAGE_ITEMS;

use crate::context::CallContext;
use crate::messages;
use crate::status::Result;

pub async fn create_group(
    context: CallContext,
    request: CreateGroupRequest,
) -> Result<CreateGroupResponse> {
    let after = messages::parse_optional_id("after", request.after)?;
    let (key, group) = messages::parse_group(request.stream, request.group)?;
    context.router.create_group(key, group, after).await?;
    Ok(CreateGroupResponse {})
}

pub async fn ack_entries(context: CallContext, request: AckRequest) -> Result<AckResponse> {
    let ids = messages::parse_ids("ids", request.ids)?.into_iter().collect();
    let (key, group) = messages::parse_group(request.stream, request.group)?;
    Ok(AckResponse { count: context.router.acknowledge(key, group, ids).await? })
}

pub async fn list_groups(
    context: CallContext,
    request: ListGroupsRequest,
) -> Result<ListGroupsResponse> {
    let (key, count) = (
        messages::parse_key(request.stream)?,
        messages::parse_count("count", request.count, MAX_PAGE_ITEMS)?,
    );
    let listing = context.router.list_groups(&key, request.cursor, count).await?;
    let groups = listing.items.into_iter().map(|group| Group {
        name: messages::format_name(&group.name),
        consumers: group.consumer_count,
        pending: group.pending_count,
        lag: group.lag,
        lag_is_partial: !group.is_lag_exact,
        last_delivered_id: group.last_delivered.to_string(),
    });
    Ok(ListGroupsResponse { groups: groups.collect(), next: listing.next_cursor })
}
