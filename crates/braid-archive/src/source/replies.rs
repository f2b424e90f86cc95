//! Parses server replies into archive types.

use std::collections::HashMap;

use redis::{FromRedisValue, ParsingError, Value};

use crate::line::{
    Consumer, ConsumerGroup, GroupPolicy, Id, Idempotency, Line, Owner, PendingEntry,
    StreamMetadata, StreamSettings, ValueType,
};
use crate::server::parse_reply;
use crate::{Blob, Error, Result};

/// A reply that maps field names to values.
pub struct FieldMap(HashMap<String, Value>);

/// A row of a pending list: the ID, the consumer, a time, and the delivery count.
pub type PendingRow = (Id, Blob, i64, u64);

impl FromRedisValue for FieldMap {
    fn from_redis_value(value: Value) -> Result<Self, ParsingError> {
        HashMap::from_redis_value(value).map(Self)
    }
}

impl FieldMap {
    /// Removes and parses the field `name`. A missing field is parsed as null.
    pub fn take_field<T: FromRedisValue>(&mut self, name: &str) -> Result<T> {
        let value = self.0.remove(name).unwrap_or_default();
        T::from_redis_value(value)
            .map_err(|_| Error::UnexpectedReply(format!("field {name} is missing or malformed")))
    }

    fn take_flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.take_field::<String>(name)? == "yes")
    }

    /// Parses the reply to `BRAID.STREAM`.
    pub fn into_settings(mut self) -> Result<StreamSettings> {
        Ok(StreamSettings {
            partitions: if self.take_flag("auto-partitions")? {
                None
            } else {
                self.take_field("partitions")?
            },
            partition_by: self.take_field("partition-by")?,
            max_age_ms: self.take_field("max-age")?,
            max_bytes: self.take_field("max-bytes")?,
            keep_unread: self.take_flag("keep-unread")?,
        })
    }

    /// Parses the reply to `BRAID.GROUP`.
    pub fn into_policy(mut self) -> Result<GroupPolicy> {
        Ok(GroupPolicy {
            ordered: self.take_flag("ordered")?,
            ack_timeout_ms: self.take_field("ack-timeout")?,
            max_deliveries: self.take_field("max-deliveries")?,
            dead_letter: self.take_field("dead-letter")?,
            consumer_expiry_ms: self.take_field("consumer-expiry")?,
        })
    }

    /// Parses the stream fields of `XINFO STREAM FULL`.
    pub fn parse_stream(&mut self, settings: Option<StreamSettings>) -> Result<StreamMetadata> {
        let idempotency = match self.take_field("idmp-duration")? {
            Some(duration_s) => Some(Idempotency {
                duration_s,
                max_size: self.take_field("idmp-maxsize")?,
                added: self.take_field("iids-added")?,
                duplicates: self.take_field("iids-duplicates")?,
            }),
            None => None,
        };
        Ok(StreamMetadata {
            last_id: self.take_field("last-generated-id")?,
            entries_added: self.take_field("entries-added")?,
            max_deleted_id: self.take_field("max-deleted-entry-id")?,
            idempotency,
            settings,
        })
    }

    /// Parses a group in `XINFO STREAM FULL`.
    pub fn parse_group(&mut self, policy: GroupPolicy) -> Result<ConsumerGroup> {
        Ok(ConsumerGroup {
            name: self.take_field("name")?,
            last_delivered_id: self.take_field("last-delivered-id")?,
            entries_read: self.take_field("entries-read")?,
            policy,
        })
    }

    /// Parses a consumer in `XINFO STREAM FULL`.
    pub fn into_consumer(mut self) -> Result<Consumer> {
        Ok(Consumer {
            name: self.take_field("name")?,
            seen_at: self.take_field("seen-time")?,
            active_at: self.take_field::<i64>("active-time")?.try_into().ok(),
        })
    }
}

/// Converts a row with a Unix time. A released entry has an empty consumer name and time 0.
pub fn build_pending_line((id, consumer, delivered_at, deliveries): PendingRow) -> Line {
    let is_released = consumer.0.is_empty() && delivered_at == 0;
    let owner = (!is_released).then_some(Owner { consumer, delivered_at });
    Line::Pending(PendingEntry { id, deliveries, owner })
}

/// Converts an `XPENDING` row, whose time is the idle time at `now_ms`, or -1 for a released entry.
pub fn build_pending_line_from_idle_time(row: PendingRow, now_ms: i64) -> Line {
    let (id, consumer, idle_ms, deliveries) = row;
    build_pending_line((id, consumer, if idle_ms < 0 { 0 } else { now_ms - idle_ms }, deliveries))
}

/// Parses each array element separately. The library would group flat elements into tuples.
pub fn parse_rows<T: FromRedisValue>(reply: Value) -> Result<Vec<T>> {
    parse_reply::<Vec<Value>>(reply)?.into_iter().map(parse_reply).collect()
}

/// Parses the reply to `XRANGE`, `GET`, `LRANGE` or `ZRANGE ... WITHSCORES`.
pub fn parse_items(value_type: ValueType, reply: Value) -> Result<Vec<Line>> {
    Ok(match value_type {
        ValueType::Stream => {
            parse_rows(reply)?.into_iter().map(|(id, fields)| Line::Entry { id, fields }).collect()
        }
        ValueType::String => vec![Line::Value { value: parse_reply(reply)? }],
        ValueType::List => {
            parse_rows(reply)?.into_iter().map(|value| Line::Value { value }).collect()
        }
        ValueType::Zset => {
            let members: Vec<(Blob, String)> = parse_reply(reply)?;
            members.into_iter().map(|(member, score)| Line::Member { member, score }).collect()
        }
    })
}
