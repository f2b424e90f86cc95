//! Defines the streams of a run, builds the clients' requests and parses the replies.

use braid_checker::{Entry, Tag};
use braid_protocol::command::{
    AddOptions, AutoClaim, GroupOp, Idempotency, Position, Precision, Read, ReadFrom, Reader,
    References, Source, StreamOp, StreamSetting, Threshold, Trim,
};
use braid_protocol::{BatchBuilder, Command, EntryId, Key};
use braid_router::{Append, Request, Response};

/// The stream with a fixed partition count and no key. Only it receives idempotent writes.
pub const EVENTS: usize = 0;
/// The stream that is partitioned by key, and trimmed.
pub const JOBS: usize = 1;
/// The stream with the default layout, to which consumers write their results.
pub const RESULTS: usize = 2;
/// The stream that has the same home shard as `RESULTS`, and shares batches with it.
pub const AUDIT: usize = 3;
pub const STREAM_COUNT: usize = 4;

pub const GROUP: &str = "g";
pub const VALUE_FIELD: &[u8] = b"v";
pub const PARTITION_KEY: &[u8] = b"k";

#[derive(Clone)]
pub struct Stream {
    pub index: usize,
    key: Key,
}

/// Builds the streams. `salt` varies their home shards per seed.
pub fn build_streams(salt: u16) -> [Stream; STREAM_COUNT] {
    let format_name = |index| match index {
        AUDIT => format!("{{{salt}:{RESULTS}}}{index}"),
        _ => format!("{salt}:{index}"),
    };
    std::array::from_fn(|index| Stream { index, key: Key::new(0, format_name(index)) })
}

pub fn parse_entries(response: &Response) -> Vec<Entry> {
    response
        .iter()
        .map(|(id, fields)| Entry {
            id,
            tag: fields.find_value(VALUE_FIELD).and_then(Tag::from_payload),
        })
        .collect()
}

impl Stream {
    /// Builds a stream with no index, for calls that are not recorded in the stream history.
    pub fn from_key(key: Key) -> Self {
        Self { index: usize::MAX, key }
    }

    pub fn key(&self) -> &Key {
        &self.key
    }

    pub fn build_command(&self, op: StreamOp) -> Command {
        Command::Stream { key: self.key.clone(), op }
    }

    pub fn build_group_command(&self, op: GroupOp) -> Command {
        Command::Group { key: self.key.clone(), group: GROUP.into(), op }
    }

    pub fn build_setup_commands(&self, partition_count: u16) -> Vec<Command> {
        let create_group = self.build_create_group();
        // Use the maximum idempotency window, so that every retry is deduplicated.
        let idempotency_config =
            StreamOp::SetIdempotency { duration_s: Some(86_400), max_size: Some(10_000) };
        match self.index {
            EVENTS => vec![
                create_group,
                self.build_set_partitions(partition_count),
                self.build_command(idempotency_config),
            ],
            JOBS => vec![
                create_group,
                self.build_set_partitions(partition_count),
                self.build_partition_by_key(),
            ],
            _ => vec![create_group],
        }
    }

    pub fn build_create_group(&self) -> Command {
        let position = Position::Id(EntryId::MIN);
        self.build_group_command(GroupOp::Create {
            position,
            entries_read: None,
            create_stream: true,
        })
    }

    pub fn build_partition_by_key(&self) -> Command {
        let setting = StreamSetting::PartitionBy(Some(PARTITION_KEY.into()));
        self.build_command(StreamOp::Settings(vec![setting]))
    }

    pub fn build_set_partitions(&self, partition_count: u16) -> Command {
        self.build_command(StreamOp::Settings(vec![StreamSetting::Partitions(Some(
            partition_count,
        ))]))
    }

    /// Builds an append with one entry per tag. If `is_idempotent`, `tags` must have one element.
    pub fn build_xadd(&self, tags: &[Tag], value_bytes: usize, is_idempotent: bool) -> Request {
        let mut entries = BatchBuilder::default();
        for tag in tags {
            let (key, value) = ([(tag.serial % 7) as u8], tag.to_payload(value_bytes));
            entries.push([PARTITION_KEY, &key, VALUE_FIELD, &value].into_iter());
        }
        let idempotency = tags.first().filter(|_| is_idempotent).map(|Tag { writer, serial }| {
            let (producer, key) = (writer.to_string().into(), serial.to_string().into());
            Box::new(Idempotency { producer, key })
        });
        let options = AddOptions { idempotency, ..AddOptions::default() };
        Request::Append(Append { key: self.key.clone(), options, entries })
    }

    fn build_read(&self, from: ReadFrom, count: usize, reader: Option<Reader>) -> Command {
        let (sources, count) = (vec![Source { key: self.key.clone(), from }], Some(count as u64));
        Command::Read(Box::new(Read { sources, count, reader, has_blocked: false }))
    }

    pub fn build_xread(&self, after: EntryId, count: usize) -> Command {
        self.build_read(ReadFrom::After(after), count, None)
    }

    pub fn build_xreadgroup(&self, consumer: u32, count: usize) -> Command {
        let consumer = consumer.to_string().into();
        let reader = Reader { group: GROUP.into(), consumer, ..Reader::default() };
        self.build_read(ReadFrom::Undelivered, count, Some(reader))
    }

    pub fn build_xautoclaim(&self, consumer: u32) -> Command {
        self.build_group_command(GroupOp::AutoClaim(Box::new(AutoClaim {
            consumer: consumer.to_string().into(),
            min_idle_ms: 300,
            start: EntryId::MIN,
            count: 20,
            just_ids: false,
        })))
    }

    pub fn build_xtrim(&self, min_id: EntryId) -> Command {
        let (threshold, precision) = (Threshold::MinId(min_id), Precision::Exact);
        self.build_command(StreamOp::Trim(Trim {
            threshold,
            precision,
            references: References::Keep,
        }))
    }

    pub fn build_full_xrange(&self) -> Command {
        let (low, high) = (EntryId::MIN, EntryId::MAX);
        self.build_command(StreamOp::Range { low, high, count: None, descending: false })
    }
}
