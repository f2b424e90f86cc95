//! Reads a key's metadata and first items in one transaction, as a consistent snapshot.

use redis::Cmd;

use super::probe::KeyProbe;
use super::replies::{self, FieldMap};
use super::{AccessMode, MAX_PAGE_ITEMS, TARGET_PAGE_BYTES};
use crate::line::{
    Consumer, ConsumerGroup, GroupPolicy, KeyHeader, Line, StreamMetadata, StreamSettings,
    ValueType,
};
use crate::server::{Replies, build_command};
use crate::temporary_keys::{self, STAGING_KEY_TTL};
use crate::{Blob, Error, Result};

pub struct Snapshot {
    pub header: KeyHeader,
    pub stream: Option<StreamMetadata>,
    pub groups: Vec<GroupSnapshot>,
    pub contents: SequencePrefix,
}

pub struct GroupSnapshot {
    pub group: ConsumerGroup,
    pub pending: SequencePrefix,
    pub consumers: Vec<Consumer>,
}

/// The first items of a sequence, and its total length.
pub struct SequencePrefix {
    pub items: Vec<Line>,
    pub length: u64,
}

/// The method by which a key is read.
pub enum ReadStrategy {
    /// The transaction reads the entire key, which must be small.
    Direct,
    /// The transaction copies the key to this name, disables limits and policies, and reads it.
    Copy(Blob),
    /// For a stream that can't be copied. The transaction reads all mutable state, including the
    /// complete pending lists, and the first `entry_count` entries.
    Live { entry_count: usize },
}

impl ReadStrategy {
    pub fn copy_key(&self) -> Option<&Blob> {
        if let Self::Copy(copy_key) = self { Some(copy_key) } else { None }
    }
}

impl SequencePrefix {
    fn is_complete(&self) -> bool {
        self.items.len() as u64 == self.length
    }
}

impl Snapshot {
    pub fn build_commands(
        probe: &KeyProbe,
        access: AccessMode,
        strategy: &ReadStrategy,
    ) -> Vec<Cmd> {
        let copy_key = strategy.copy_key();
        let KeyProbe { name, value_type, groups, .. } = probe;
        let mut commands = vec![build_command("TYPE", name), build_command("PEXPIRETIME", name)];
        if *value_type == ValueType::Stream && access == AccessMode::Braid {
            commands.push(build_command("BRAID.STREAM", name));
            commands.extend(groups.iter().map(|group| build_command("BRAID.GROUP", (name, group))));
        }
        commands.extend(
            copy_key.map(|copy_key| build_copy_commands(probe, copy_key)).unwrap_or_default(),
        );
        let key = copy_key.unwrap_or(name);
        let count = match strategy {
            ReadStrategy::Live { entry_count } => *entry_count,
            _ if probe.size_bytes <= TARGET_PAGE_BYTES => MAX_PAGE_ITEMS,
            _ => 1,
        };
        commands.extend(match value_type {
            ValueType::Stream => {
                vec![build_command("XINFO", ("STREAM", key, "FULL", "COUNT", count))]
            }
            ValueType::String => vec![build_command("GET", key)],
            ValueType::List => {
                vec![build_command("LLEN", key), build_range_command(*value_type, key, 0, count)]
            }
            ValueType::Zset => {
                vec![build_command("ZCARD", key), build_range_command(*value_type, key, 0, count)]
            }
        });
        if let ReadStrategy::Live { .. } = strategy {
            // `XPENDING` returns idle times, and Redis's clock is frozen during a transaction.
            commands.push(redis::cmd("TIME"));
            let list_pending = |group| build_command("XPENDING", (name, group, "-", "+", i64::MAX));
            commands.extend(groups.iter().map(list_pending));
        }
        commands
    }

    /// Parses the reply to [`Self::build_commands`]. Returns `None` if `probe` is stale.
    pub fn parse(
        pipeline_replies: &mut Replies,
        probe: &KeyProbe,
        access: AccessMode,
        db: u16,
        strategy: &ReadStrategy,
    ) -> Result<Option<Self>> {
        let (mut replies, value_type) =
            (pipeline_replies.take_transaction_replies()?, probe.value_type);
        if ValueType::from_type_name(&replies.parse_next::<String>()?) != Some(value_type) {
            return Ok(None);
        }
        let expires_at = replies.parse_next::<i64>()?.try_into().ok();
        let header = KeyHeader { db, name: probe.name.clone(), kind: value_type, expires_at };
        let (mut settings, mut policies) = (None, Vec::new());
        if value_type == ValueType::Stream && access == AccessMode::Braid {
            settings = Some(replies.parse_next::<FieldMap>()?.into_settings()?);
            for _ in &probe.groups {
                match replies.parse_next::<FieldMap>() {
                    Err(Error::Rejected(message)) if message.starts_with("NOGROUP ") => {
                        return Ok(None);
                    }
                    policy => policies.push(policy?.into_policy()?),
                }
            }
        }
        if strategy.copy_key().is_some() {
            build_copy_commands(probe, &Blob::default())
                .iter()
                .try_for_each(|_| replies.parse_next::<()>())?;
        }
        if value_type == ValueType::Stream {
            let snapshot =
                Self::from_stream_info(header, replies.parse_next()?, settings, policies)?;
            return match (snapshot, strategy) {
                (Some(snapshot), ReadStrategy::Live { .. }) => {
                    snapshot.complete_pending_lists(replies, probe)
                }
                (snapshot, _) => Ok(snapshot),
            };
        }
        let length = if probe.has_pages() { replies.parse_next()? } else { 1 };
        let contents = SequencePrefix {
            length,
            items: replies::parse_items(value_type, replies.take_raw_reply())?,
        };
        Ok(Some(Self { header, stream: None, groups: Vec::new(), contents }))
    }

    fn from_stream_info(
        header: KeyHeader,
        mut info: FieldMap,
        settings: Option<StreamSettings>,
        policies: Vec<GroupPolicy>,
    ) -> Result<Option<Self>> {
        let records: Vec<FieldMap> = info.take_field("groups")?;
        // Every probed group exists, so equal counts imply the same groups in the same order.
        if settings.is_some() && records.len() != policies.len() {
            return Ok(None);
        }
        let (mut policies, mut groups) = (policies.into_iter(), Vec::new());
        for mut record in records {
            let items = replies::parse_rows(record.take_field("pending")?)?
                .into_iter()
                .map(replies::build_pending_line);
            let consumers = record.take_field::<Vec<FieldMap>>("consumers")?.into_iter();
            groups.push(GroupSnapshot {
                group: record.parse_group(policies.next().unwrap_or_default())?,
                pending: SequencePrefix {
                    items: items.collect(),
                    length: record.take_field("pel-count")?,
                },
                consumers: consumers.map(FieldMap::into_consumer).collect::<Result<_>>()?,
            });
        }
        let items = replies::parse_items(ValueType::Stream, info.take_field("entries")?)?;
        let contents = SequencePrefix { items, length: info.take_field("length")? };
        Ok(Some(Self { header, stream: Some(info.parse_stream(settings)?), groups, contents }))
    }

    /// Parses the `TIME` and `XPENDING` replies. Returns `None` if the groups differ from `probe`.
    fn complete_pending_lists(
        mut self,
        mut replies: Replies,
        probe: &KeyProbe,
    ) -> Result<Option<Self>> {
        if !self.groups.iter().map(|it| &it.group.name).eq(&probe.groups) {
            return Ok(None);
        }
        let (seconds, micros): (i64, i64) = replies.parse_next()?;
        let now_ms = seconds * 1000 + micros / 1000;
        for GroupSnapshot { pending, .. } in &mut self.groups {
            let rows = replies::parse_rows(replies.take_raw_reply())?
                .into_iter()
                .skip(pending.items.len());
            pending
                .items
                .extend(rows.map(|row| replies::build_pending_line_from_idle_time(row, now_ms)));
        }
        Ok(Some(self))
    }

    /// Always false with an `ORDERED` group, because only a copy exposes its held-back entries.
    pub fn is_complete(&self) -> bool {
        self.contents.is_complete()
            && self.groups.iter().all(|it| it.pending.is_complete() && !it.group.policy.ordered)
    }

    pub fn count_items(&self) -> u64 {
        self.contents.length + self.groups.iter().map(|group| group.pending.length).sum::<u64>()
    }
}

/// Also disables limits and policies, or the copy would trim itself and emit dead letters.
fn build_copy_commands(probe: &KeyProbe, copy_key: &Blob) -> Vec<Cmd> {
    let mut commands = vec![build_command("COPY", (&probe.name, copy_key))];
    if probe.value_type == ValueType::Stream {
        commands.push(StreamSettings::default().build_retention_command(copy_key));
        commands.extend(
            probe.groups.iter().map(|group| GroupPolicy::default().build_command(copy_key, group)),
        );
    }
    commands.push(temporary_keys::build_expire_command(copy_key, STAGING_KEY_TTL));
    commands
}

/// Builds the command that reads a page of a list or a sorted set.
pub fn build_range_command(
    value_type: ValueType,
    key: &Blob,
    start_rank: u64,
    count: usize,
) -> Cmd {
    let last_rank = start_rank + count as u64 - 1;
    match value_type {
        ValueType::Zset => build_command("ZRANGE", (key, start_rank, last_rank, "WITHSCORES")),
        _ => build_command("LRANGE", (key, start_rank, last_rank)),
    }
}
