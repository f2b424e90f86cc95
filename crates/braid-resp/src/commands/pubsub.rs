//! Handlers for the pub/sub commands. All counts are cluster-wide.

use braid_pubsub::{Delivery, Message, Subscriber, Topic, TopicKind};
use braid_router::Permission;
use bytes::Bytes;
use tokio::time::timeout;

use super::{Call, HandlerResult};
use crate::client::ClientContext;
use crate::codec::Writer;

pub async fn subscribe(context: &mut ClientContext<'_>, call: Call<'_>) -> HandlerResult {
    change_subscriptions(context, call, TopicKind::Channel, true).await
}

pub async fn psubscribe(context: &mut ClientContext<'_>, call: Call<'_>) -> HandlerResult {
    change_subscriptions(context, call, TopicKind::Pattern, true).await
}

pub async fn ssubscribe(context: &mut ClientContext<'_>, call: Call<'_>) -> HandlerResult {
    change_subscriptions(context, call, TopicKind::ShardChannel, true).await
}

pub async fn unsubscribe(context: &mut ClientContext<'_>, call: Call<'_>) -> HandlerResult {
    change_subscriptions(context, call, TopicKind::Channel, false).await
}

pub async fn punsubscribe(context: &mut ClientContext<'_>, call: Call<'_>) -> HandlerResult {
    change_subscriptions(context, call, TopicKind::Pattern, false).await
}

pub async fn sunsubscribe(context: &mut ClientContext<'_>, call: Call<'_>) -> HandlerResult {
    change_subscriptions(context, call, TopicKind::ShardChannel, false).await
}

pub async fn publish(context: &mut ClientContext<'_>, call: Call<'_>) -> HandlerResult {
    publish_message(context, call, TopicKind::Channel).await
}

pub async fn spublish(context: &mut ClientContext<'_>, call: Call<'_>) -> HandlerResult {
    publish_message(context, call, TopicKind::ShardChannel).await
}

/// Handles `PUBSUB CHANNELS`.
pub async fn list_channels(context: &mut ClientContext<'_>, call: Call<'_>) -> HandlerResult {
    list_topics(context, call, TopicKind::Channel).await
}

/// Handles `PUBSUB SHARDCHANNELS`.
pub async fn list_shard_channels(context: &mut ClientContext<'_>, call: Call<'_>) -> HandlerResult {
    list_topics(context, call, TopicKind::ShardChannel).await
}

/// Handles `PUBSUB NUMSUB`.
pub async fn count_subscribers(context: &mut ClientContext<'_>, call: Call<'_>) -> HandlerResult {
    count_topic_subscribers(context, call, TopicKind::Channel).await
}

/// Handles `PUBSUB SHARDNUMSUB`.
pub async fn count_shard_subscribers(
    context: &mut ClientContext<'_>,
    call: Call<'_>,
) -> HandlerResult {
    count_topic_subscribers(context, call, TopicKind::ShardChannel).await
}

/// Replies only after the brokers confirm the change, so a later `PUBLISH` has an accurate count.
async fn change_subscriptions(
    context: &mut ClientContext<'_>,
    call: Call<'_>,
    kind: TopicKind,
    is_subscribe: bool,
) -> HandlerResult {
    let command_name = call.command.name;
    let mut topics: Vec<Topic> =
        collect_names(&call).into_iter().map(|name| Topic { kind, name }).collect();
    for topic in topics.iter().filter(|_| is_subscribe) {
        context.session.caller.require_channel_access(
            Permission::Read,
            &topic.name,
            kind == TopicKind::Pattern,
        )?;
    }
    let (subscriber, out) = context.get_subscriber_and_output();
    if is_subscribe {
        subscriber.check_capacity(&topics)?;
    } else if topics.is_empty() {
        topics = subscriber.list_topics(kind);
    }
    if topics.is_empty() {
        out.begin_push(3)
            .write_bulk(command_name)
            .write_null()
            .write_integer(count_subscriptions(subscriber, kind));
    }
    for topic in &topics {
        if is_subscribe {
            subscriber.subscribe(topic)
        } else {
            subscriber.unsubscribe(topic)
        }
        out.begin_push(3)
            .write_bulk(command_name)
            .write_bulk(&topic.name)
            .write_integer(count_subscriptions(subscriber, kind));
    }
    subscriber.wait_until_synced().await;
    Ok(())
}

fn count_subscriptions(subscriber: &Subscriber, kind: TopicKind) -> usize {
    match kind {
        TopicKind::ShardChannel => subscriber.topic_count(kind),
        _ => {
            subscriber.topic_count(TopicKind::Channel) + subscriber.topic_count(TopicKind::Pattern)
        }
    }
}

async fn publish_message(
    context: &mut ClientContext<'_>,
    mut call: Call<'_>,
    kind: TopicKind,
) -> HandlerResult {
    if context.router_client.has_failed_write() {
        return Err(braid_router::Error::EarlierWriteFailed.into());
    }
    let channel = Topic { kind, name: call.take_bytes() };
    context.session.caller.require_channel_access(Permission::Write, &channel.name, false)?;
    let message = Message { channel, payload: call.take_bytes() };
    context.check_timeout([])?;
    let request_timeout = context.server.router.request_timeout().duration();
    let result = timeout(request_timeout, context.server.pubsub.publish(message)).await;
    let receiver_count = result.unwrap_or(Err(braid_pubsub::Error::Unknown))?;
    context.output.write_integer(receiver_count);
    Ok(())
}

async fn list_topics(
    context: &mut ClientContext<'_>,
    call: Call<'_>,
    kind: TopicKind,
) -> HandlerResult {
    if call.len() > 1 {
        return Err(call.build_usage_error().into());
    }
    context.session.caller.require_permission(Permission::Read)?;
    let mut channels =
        context.server.pubsub.list_topic_names(kind, collect_names(&call).pop()).await?;
    channels.retain(|name| check_channel_permission(context, name).is_ok());
    context.output.write_array(&channels, |out, name| out.write_bulk(name));
    Ok(())
}

async fn count_topic_subscribers(
    context: &mut ClientContext<'_>,
    call: Call<'_>,
    kind: TopicKind,
) -> HandlerResult {
    context.session.caller.require_permission(Permission::Read)?;
    collect_names(&call).iter().try_for_each(|name| check_channel_permission(context, name))?;
    let counts = context.server.pubsub.count_subscribers(kind, collect_names(&call)).await?;
    let out = context.output.begin_array(2 * counts.len());
    for (name, count) in call.iter().zip(counts) {
        out.write_bulk(name).write_integer(count);
    }
    Ok(())
}

/// Handles `PUBSUB NUMPAT`.
pub async fn count_patterns(context: &mut ClientContext<'_>, _: Call<'_>) -> HandlerResult {
    context.session.caller.require_permission(Permission::Read)?;
    let patterns = context.server.pubsub.list_topic_names(TopicKind::Pattern, None).await?;
    context.output.write_integer(patterns.len());
    Ok(())
}

pub fn write_delivery(out: &mut Writer, Delivery { topic, message, .. }: &Delivery) {
    match topic.kind {
        TopicKind::Channel => out.begin_push(3).write_bulk("message"),
        TopicKind::ShardChannel => out.begin_push(3).write_bulk("smessage"),
        TopicKind::Pattern => out.begin_push(4).write_bulk("pmessage").write_bulk(&topic.name),
    };
    out.write_bulk(&message.channel.name).write_bulk(&message.payload);
}

fn collect_names(call: &Call<'_>) -> Vec<Bytes> {
    call.iter().map(Bytes::copy_from_slice).collect()
}

fn check_channel_permission(
    context: &ClientContext<'_>,
    channel: &Bytes,
) -> Result<(), braid_router::Error> {
    context.session.caller.require_channel_access(Permission::Read, channel, false)
}
