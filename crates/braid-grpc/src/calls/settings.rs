//! The calls that read and update stream and group settings. 0 or an empty string means "unset".

use braid_api::v1::{
    GetGroupSettingsRequest, GetStreamSettingsRequest, GroupSettings, StreamSettings,
    UpdateGroupSettingsRequest, UpdateStreamSettingsRequest,
};
use braid_protocol::Key;
use braid_protocol::command::{GroupSetting, StreamSetting};

use crate::context::CallContext;
use crate::messages;
use crate::status::Result;

pub async fn get_stream_settings(
    context: CallContext,
    request: GetStreamSettingsRequest,
) -> Result<StreamSettings> {
    update_stream_settings(
        context,
        UpdateStreamSettingsRequest { stream: request.stream, settings: None },
    )
    .await
}

pub async fn get_group_settings(
    context: CallContext,
    request: GetGroupSettingsRequest,
) -> Result<GroupSettings> {
    let GetGroupSettingsRequest { stream, group } = request;
    update_group_settings(context, UpdateGroupSettingsRequest { stream, group, settings: None })
        .await
}

pub async fn update_stream_settings(
    context: CallContext,
    request: UpdateStreamSettingsRequest,
) -> Result<StreamSettings> {
    let (key, requested) =
        (messages::parse_key(request.stream)?, request.settings.unwrap_or_default());
    // Saturate, so that the router rejects an oversized count instead of seeing a truncated one.
    let partition_count = requested.partitions.map(|it| u16::try_from(it).unwrap_or(u16::MAX));
    let changes = [
        partition_count.map(|count| StreamSetting::Partitions(filter_non_default(count))),
        requested
            .partition_by
            .map(|field| StreamSetting::PartitionBy(filter_non_default(field.into()))),
        requested.max_age_ms.map(|ms| StreamSetting::MaxAgeMs(filter_non_default(ms))),
        requested.max_bytes.map(|bytes| StreamSetting::MaxBytes(filter_non_default(bytes))),
        requested.keep_unread.map(StreamSetting::KeepUnread),
    ];
    let changes = changes.into_iter().flatten().collect();
    let settings = context.router.update_stream_settings(key, changes).await?;
    let mut current = StreamSettings::default();
    for setting in settings {
        match setting {
            StreamSetting::Partitions(count) => {
                current.partitions = Some(count.unwrap_or(0).into())
            }
            StreamSetting::PartitionBy(field) => {
                current.partition_by = Some(messages::format_name(&field.unwrap_or_default()));
            }
            StreamSetting::MaxAgeMs(ms) => current.max_age_ms = ms.or(Some(0)),
            StreamSetting::MaxBytes(bytes) => current.max_bytes = bytes.or(Some(0)),
            StreamSetting::KeepUnread(keeps_unread) => current.keep_unread = Some(keeps_unread),
        }
    }
    Ok(current)
}

pub async fn update_group_settings(
    context: CallContext,
    request: UpdateGroupSettingsRequest,
) -> Result<GroupSettings> {
    let (key, group) = messages::parse_group(request.stream, request.group)?;
    let requested = request.settings.unwrap_or_default();
    let changes = [
        requested.ordered.map(GroupSetting::Ordered),
        requested.ack_timeout_ms.map(|ms| GroupSetting::AckTimeoutMs(filter_non_default(ms))),
        requested
            .max_deliveries
            .map(|count| GroupSetting::MaxDeliveries(filter_non_default(count))),
        requested
            .dead_letter
            .map(|it| GroupSetting::DeadLetter(filter_non_default(it).map(|it| Key::new(0, it)))),
        requested
            .consumer_expiry_ms
            .map(|ms| GroupSetting::ConsumerExpiryMs(filter_non_default(ms))),
    ];
    let changes = changes.into_iter().flatten().collect();
    let settings = context.router.update_group_settings(key, group, changes).await?;
    let mut current = GroupSettings::default();
    for setting in settings {
        match setting {
            GroupSetting::Ordered(ordered) => current.ordered = Some(ordered),
            GroupSetting::AckTimeoutMs(ms) => current.ack_timeout_ms = ms.or(Some(0)),
            GroupSetting::MaxDeliveries(count) => current.max_deliveries = count.or(Some(0)),
            GroupSetting::DeadLetter(key) => {
                current.dead_letter = Some(messages::format_name(&key.unwrap_or_default().name));
            }
            GroupSetting::ConsumerExpiryMs(ms) => current.consumer_expiry_ms = ms.or(Some(0)),
        }
    }
    Ok(current)
}

fn filter_non_default<T: Default + PartialEq>(value: T) -> Option<T> {
    Some(value).filter(|value| *value != T::default())
}
