//! Converts one key's lines to the commands that build it under a staging key. It does no I/O.

use braid_protocol::EntryId;
use redis::Cmd;

use crate::Blob;
use crate::line::{
    Consumer, ConsumerGroup, GroupPolicy, Id, KeyHeader, Line, PendingEntry, StreamMetadata,
    StreamSettings, ValueType,
};
use crate::server::build_command;
use crate::temporary_keys::{self, STAGING_KEY_TTL};

const MAX_BUFFERED_PENDING_ENTRIES: usize = 1000;
const ZERO_ID: Id = Id(EntryId::MIN);

/// A command, and the number of the archive line that produced it.
pub type LineCommand = (Option<u64>, Cmd);

/// A key that is being built, or has been built, under its staging key.
pub struct StagedKey {
    pub header: KeyHeader,
    pub line_number: Option<u64>,
    pub staging_key: Blob,
    /// Commands that enable trimming or group policies, which are deferred until the rename.
    pub deferred_commands: Vec<Cmd>,
    /// The dead-letter keys of the stream's groups.
    pub dead_letter_keys: Vec<Blob>,
}

pub struct KeyBuilder {
    pub key: StagedKey,
    commands: Vec<LineCommand>,
    line_count: u64,
    /// The `XSETID` that restores the counters, which must follow the entries.
    counters_command: Option<LineCommand>,
    /// The consumer group to which the current lines belong.
    current_group: Option<Blob>,
    pending_entries: Vec<(Option<u64>, PendingEntry)>,
    has_entries: bool,
}

impl KeyBuilder {
    pub fn new(header: KeyHeader, line_number: Option<u64>, staging_key: Blob) -> Self {
        let key = StagedKey {
            header,
            line_number,
            staging_key,
            deferred_commands: Vec::new(),
            dead_letter_keys: Vec::new(),
        };
        Self {
            key,
            commands: Vec::new(),
            line_count: 0,
            counters_command: None,
            current_group: None,
            pending_entries: Vec::new(),
            has_entries: false,
        }
    }

    /// Whether the commands returned so far create the staging key.
    pub fn has_staging_key(&self) -> bool {
        self.line_count > 0
    }

    /// Returns the commands that can be sent now, or an error that describes the invalid `line`.
    pub fn add_line(
        &mut self,
        line_number: Option<u64>,
        line: Line,
    ) -> Result<Vec<LineCommand>, String> {
        if !matches!(line, Line::Pending(_))
            || self.pending_entries.len() >= MAX_BUFFERED_PENDING_ENTRIES
        {
            self.restore_pending_entries();
        }
        let (key, is_first) = (&self.key.staging_key.clone(), self.line_count == 0);
        match (self.key.header.kind, line) {
            (_, Line::Close { lines, .. }) => return self.close_key(lines),
            (ValueType::Stream, Line::Stream(stream)) if is_first => {
                self.restore_stream(line_number, *stream)
            }
            (ValueType::Stream, _) if is_first => {
                return Err("a stream must start with a \"stream\" line".into());
            }
            (ValueType::Stream, Line::Group(group)) if !self.has_entries => {
                // The server can't detect this, because it sees only the staging key's name.
                if group.policy.dead_letter.as_ref() == Some(&self.key.header.name) {
                    return Err("DEAD-LETTER must differ from the stream's own key".into());
                }
                self.restore_group(line_number, *group)
            }
            (ValueType::Stream, Line::Pending(pending)) if self.current_group.is_some() => {
                self.pending_entries.push((line_number, pending))
            }
            (ValueType::Stream, Line::Consumer(Consumer { name, seen_at, active_at }))
                if self.current_group.is_some() =>
            {
                let active_at = active_at.map_or(-1, i128::from);
                self.push_command(
                    line_number,
                    "BRAID.SETSEEN",
                    (key, self.current_group.clone(), name, seen_at, active_at),
                );
            }
            (ValueType::Stream, Line::Entry { id, fields }) => {
                if fields.is_empty() || fields.len() % 2 == 1 {
                    return Err("\"fields\" must have alternating names and values".into());
                }
                (self.current_group, self.has_entries) = (None, true);
                self.push_command(line_number, "XADD", (key, id, fields));
            }
            (ValueType::String, Line::Value { value }) if is_first => {
                self.push_command(line_number, "SET", (key, value))
            }
            (ValueType::List, Line::Value { value }) => {
                self.push_command(line_number, "RPUSH", (key, value))
            }
            (ValueType::Zset, Line::Member { member, score }) => {
                self.push_command(line_number, "ZADD", (key, score, member))
            }
            _ => return Err("this line type is not valid at this position in the key".into()),
        }
        if is_first {
            self.commands.insert(
                1,
                (line_number, temporary_keys::build_expire_command(key, STAGING_KEY_TTL)),
            );
        }
        self.line_count += 1;
        Ok(std::mem::take(&mut self.commands))
    }

    fn push_command(
        &mut self,
        line_number: Option<u64>,
        name: &str,
        args: impl redis::ToRedisArgs,
    ) {
        self.commands.push((line_number, build_command(name, args)));
    }

    fn restore_stream(&mut self, line_number: Option<u64>, stream: StreamMetadata) {
        let key = &self.key.staging_key.clone();
        // Clear the server's default retention limits, so that they don't trim the stream.
        self.commands.push((line_number, StreamSettings::default().build_retention_command(key)));
        if let Some(settings) = stream.settings {
            let partitions = settings.partitions.map_or("AUTO".into(), |count| count.to_string());
            let field = settings.partition_by.clone().unwrap_or_default();
            self.push_command(
                line_number,
                "BRAID.STREAM",
                (key, "PARTITIONS", partitions, "PARTITION-BY", field),
            );
            self.key.deferred_commands.push(settings.build_retention_command(key));
        }
        if let Some(idempotency) = stream.idempotency {
            self.push_command(
                line_number,
                "XCFGSET",
                (
                    key,
                    "IDMP-DURATION",
                    idempotency.duration_s,
                    "IDMP-MAXSIZE",
                    idempotency.max_size,
                ),
            );
            self.push_command(
                line_number,
                "BRAID.SETIIDS",
                (key, idempotency.added, idempotency.duplicates),
            );
        }
        // Set `entries_added` first, because a new group's `entries_read` can't exceed it.
        let entries_added_args = ("ENTRIESADDED", stream.entries_added);
        self.push_command(line_number, "XSETID", (key, ZERO_ID, entries_added_args));
        let counter_args =
            (key, stream.last_id, entries_added_args, "MAXDELETEDID", stream.max_deleted_id);
        self.counters_command = Some((line_number, build_command("XSETID", counter_args)));
    }

    fn restore_group(
        &mut self,
        line_number: Option<u64>,
        ConsumerGroup { name, last_delivered_id, entries_read, policy }: ConsumerGroup,
    ) {
        let key = &self.key.staging_key.clone();
        let entries_read_args = entries_read.map(|count| ("ENTRIESREAD", count));
        self.push_command(
            line_number,
            "XGROUP",
            ("CREATE", key, &name, last_delivered_id, entries_read_args),
        );
        if !policy.is_default() {
            // Validate the policy now, because an error does not abort the rename transaction.
            let set_policy = policy.build_command(key, &name);
            self.commands.extend([
                (line_number, set_policy.clone()),
                (line_number, GroupPolicy::default().build_command(key, &name)),
            ]);
            self.key.deferred_commands.push(set_policy);
            self.key.dead_letter_keys.extend(policy.dead_letter);
        }
        self.current_group = Some(name);
    }

    /// Only an existing entry can be made pending, and some pending entries were deleted. So this
    /// adds a placeholder for each to the still empty stream, claims it, and resets the stream.
    fn restore_pending_entries(&mut self) {
        let pending = std::mem::take(&mut self.pending_entries);
        let (Some(&(last_line_number, _)), Some(group)) =
            (pending.last(), &self.current_group.clone())
        else {
            return;
        };
        let key = &self.key.staging_key.clone();
        pending.iter().for_each(|(line_number, entry)| {
            self.push_command(*line_number, "XADD", (key, entry.id, "", ""))
        });
        for run in
            pending.chunk_by(|(_, a), (_, b)| a.owner == b.owner && a.deliveries == b.deliveries)
        {
            let ids: Vec<Id> = run.iter().map(|(_, entry)| entry.id).collect();
            let (line_number, PendingEntry { owner, deliveries, .. }) = &run[0];
            let force_args = ("RETRYCOUNT", deliveries, "FORCE");
            match owner {
                Some(owner) => {
                    let time_args = ("TIME", owner.delivered_at);
                    self.push_command(
                        *line_number,
                        "XCLAIM",
                        (key, group, &owner.consumer, 0, ids, time_args, force_args, "JUSTID"),
                    );
                }
                None => self.push_command(
                    *line_number,
                    "XNACK",
                    (key, group, "FAIL", "IDS", ids.len(), ids, force_args),
                ),
            }
        }
        self.push_command(last_line_number, "XTRIM", (key, "MAXLEN", 0));
        self.push_command(last_line_number, "XSETID", (key, ZERO_ID));
    }

    fn close_key(&mut self, expected_line_count: u64) -> Result<Vec<LineCommand>, String> {
        if expected_line_count != self.line_count {
            return Err(format!(
                "the key should have {expected_line_count} lines, but has {}",
                self.line_count
            ));
        }
        if expected_line_count == 0 {
            return Err("the key has no contents".into());
        }
        self.commands.extend(self.counters_command.take());
        Ok(std::mem::take(&mut self.commands))
    }
}
